"""ASGI middleware that checks the API key and records request metrics."""

import hashlib
import hmac
import time
from collections.abc import Collection

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from soda_jax.serving.metrics import ServerMetrics


class ApiKeyMiddleware:
    """Rejects a request without the bearer token `api_key`, before reading its body."""

    def __init__(self, app: ASGIApp, api_key: str, public_paths: Collection[str]):
        self._app, self._public_paths = app, public_paths
        # Comparing digests hides the key's length too.
        self._expected_digest = hashlib.sha256(api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not self._is_authorized(scope):
            detail = "The API key is missing or wrong; send the header Authorization: Bearer KEY."
            app = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    def _is_authorized(self, scope: Scope) -> bool:
        if scope["path"] in self._public_paths:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(token.strip()).digest()
        return hmac.compare_digest(digest, self._expected_digest) and scheme.lower() == b"bearer"


class MetricsMiddleware:
    """A path outside `paths` gets the route label "other"."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics, paths: Collection[str]):
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, status_code = time.perf_counter(), 500

        async def send_message(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self._app(scope, receive, send_message)
        finally:
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.requests.labels(route, status_code).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)
