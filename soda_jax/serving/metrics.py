"""The server's Prometheus metrics. No label value comes from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10


class ServerMetrics:
    """Has its own registry, since the default one belongs to the calling application."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict = {"namespace": "soda_jax", "registry": self.registry}
        self.requests = Counter("requests", "HTTP responses.", ["route", "status"], **common)
        self.request_seconds = Histogram(
            "request_duration_seconds",
            "From the end of the header to the response.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            **common,
        )
        self.batch_size = Histogram(
            "batch_size", "Requests per search.", buckets=(1, 2, 4, 8, 12, 16), **common
        )
        self.queued_requests = Gauge("queued_requests", "Requests that await a search.", **common)
        self.request_compilations = Counter(
            "request_compilations", "Compilations that a request waited for.", **common
        )
        self.reloads = Counter("reloads", "Reloads, by outcome.", ["outcome"], **common)
        self.successful_reloads = self.reloads.labels("success")
        self.failed_reloads = self.reloads.labels("failure")
        self.is_stale = Gauge("model_stale", "1 while the run has an unloaded change.", **common)
        self.version = Gauge("model_version", "The served version of the run.", **common)
        self.item_count = Gauge("model_items", "Items, withdrawn ones included.", **common)
        self.load_time = Gauge(
            "model_loaded_timestamp_seconds", "When the latest change took effect.", **common
        )
