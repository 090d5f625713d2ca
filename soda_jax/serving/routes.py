"""The HTTP routes."""

import asyncio
import contextlib
import importlib.metadata
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, override

import pydantic
import pydantic_core
from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

from soda_jax.errors import SodaError, require
from soda_jax.retrieval.buckets import SERVING_BATCH_SIZES
from soda_jax.serving import schemas
from soda_jax.serving.batcher import RequestBatcher
from soda_jax.serving.middleware import ApiKeyMiddleware, MetricsMiddleware
from soda_jax.serving.reloader import ModelReloader
from soda_jax.serving.schemas import RecommendRequest, SimilarRequest

MAX_QUEUE_SIZE, MAX_SLOW_QUEUE_SIZE = 1024, 64
MAX_SEARCH_SECONDS = 60
# A second thread prepares a batch while the device runs another.
_SEARCH_THREAD_COUNT, _MAX_BATCH_WAIT_SECONDS = 2, 0.015
_MAX_BATCHED_ALLOW_LENGTH = 1000
_MAX_COMMA_COUNT, _MAX_DETAIL_LENGTH = 2**19, 400
_PROBE_PATHS = "/health", "/live", "/ready"
_PUBLIC_PATHS = *_PROBE_PATHS, "/", "/docs", "/openapi.json"
_LABELED_PATHS = *_PROBE_PATHS, "/recommend", "/similar", "/metrics"
_JSON_MEDIA_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_NOT_AN_OBJECT = "Send a JSON object, with the header Content-Type: application/json."


def _create_error_response(detail: str) -> JSONResponse:
    # `detail` may quote the request, so limit its length and replace lone surrogates.
    detail = detail[:_MAX_DETAIL_LENGTH].encode(errors="replace").decode()
    return JSONResponse({"detail": detail}, 422)


def _parse_body(schema: type[pydantic.BaseModel], body: bytes) -> pydantic.BaseModel:
    # Parsing holds the GIL for a time proportional to the number of values.
    require(
        body.count(b",") <= _MAX_COMMA_COUNT,
        f"The body has over {_MAX_COMMA_COUNT:,} commas; send shorter lists.",
    )
    try:
        return schema.model_validate_json(body)
    except pydantic.ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
    require(first_error["type"] != "model_type", _NOT_AN_OBJECT)
    location = ".".join(["body", *map(str, first_error["loc"][:2])])
    raise SodaError(f"{location}: {first_error['msg']}.")


class _SearchRoute(APIRoute):
    """Converts between bytes and models in one step each, without FastAPI's dependency solver."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        schema = self.endpoint.__annotations__["request"]

        async def handle_request(request: Request) -> Response:
            try:
                # A web page can send other media types without a CORS preflight.
                media_type = request.headers.get("content-type", "")
                require(_JSON_MEDIA_TYPE.prefixmatch(media_type), _NOT_AN_OBJECT)
                fields = await self.endpoint(_parse_body(schema, await request.body()))
            except SodaError as error:
                return _create_error_response(str(error))
            except asyncio.QueueFull:
                raise HTTPException(503, "The request queue is full; retry later.") from None
            except ClientDisconnect:
                return Response(status_code=408)  # Only the metrics see it.
            content = pydantic_core.to_json(fields, inf_nan_mode="null")
            return Response(content, media_type="application/json")

        return handle_request


def create_app(reloader: ModelReloader, api_key: str | None = None) -> FastAPI:
    """Return the ASGI application, whose lifespan runs the threads of `reloader`."""
    metrics = reloader.metrics

    def process_batch(requests: Sequence[Any]) -> Sequence[Any]:
        metrics.batch_size.observe(len(requests))
        if isinstance(requests[0], SimilarRequest):
            return [reloader.model.find_similar_items(requests[0])]
        return reloader.model.recommend_items(requests)

    batcher = RequestBatcher(
        process_batch,
        max_queue_size=MAX_QUEUE_SIZE,
        max_batch_size=SERVING_BATCH_SIZES[-1],
        max_wait_seconds=_MAX_BATCH_WAIT_SECONDS,
        thread_count=_SEARCH_THREAD_COUNT,
    )
    # Slow requests have their own thread, so that they cannot occupy all of `batcher`'s.
    slow_batcher = RequestBatcher(process_batch, max_queue_size=MAX_SLOW_QUEUE_SIZE)
    metrics.queued_requests.set_function(lambda: batcher.queue_size + slow_batcher.queue_size)

    @contextlib.asynccontextmanager
    async def run_threads(_: FastAPI) -> AsyncIterator[None]:
        with reloader.run_threads(), batcher.run_workers(), slow_batcher.run_workers():
            yield

    app = FastAPI(
        title="soda-jax",
        version=importlib.metadata.version("soda-jax"),
        description="Recommends items for a user or a history. "
        f"The body limit is {schemas.MAX_BODY_BYTES:,} bytes.",
        lifespan=run_threads,
        redoc_url=None,
    )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=schemas.MAX_BODY_BYTES)
    if api_key:
        app.add_middleware(ApiKeyMiddleware, api_key=api_key, public_paths=_PUBLIC_PATHS)
    app.add_middleware(MetricsMiddleware, metrics=metrics, paths=_LABELED_PATHS)

    async def recommend_items(request: RecommendRequest) -> Any:
        await _wait_until_loaded(reloader)
        if request.explain or _has_long_allow_list(request):
            return await slow_batcher.submit_request(request)
        return await batcher.submit_request(request, reloader.model.get_batch_key(request))

    async def find_similar_items(request: SimilarRequest) -> Any:
        await _wait_until_loaded(reloader)
        selected_batcher = slow_batcher if _has_long_allow_list(request) else batcher
        return await selected_batcher.submit_request(request)

    error: dict[str, Any] = {"model": schemas.ErrorResponse}
    responses: dict[Any, Any] = {413: {}, 422: error, 503: error}
    responses |= {401: error} if api_key else {}
    for name, endpoint, response_model in (
        ("recommend", recommend_items, schemas.RecommendResponse),
        ("similar", find_similar_items, schemas.SimilarResponse),
    ):
        app.router.add_api_route(
            f"/{name}",
            endpoint,
            methods=["POST"],
            name=name,  # It determines the operation id, which generated clients depend on.
            response_model=response_model,
            responses=responses,
            dependencies=[Security(HTTPBearer())] if api_key else [],  # Only describes the key.
            route_class_override=_SearchRoute,
        )
    _add_monitoring_routes(app, reloader, (batcher, slow_batcher))
    return app


def _has_long_allow_list(request: RecommendRequest | SimilarRequest) -> bool:
    return len(request.allow or ()) > _MAX_BATCHED_ALLOW_LENGTH


def _is_loaded(reloader: ModelReloader) -> bool:
    return reloader.first_load.done() and not reloader.first_load.exception()


async def _wait_until_loaded(reloader: ModelReloader) -> None:
    if not reloader.first_load.done():
        with contextlib.suppress(Exception):
            await asyncio.wrap_future(reloader.first_load)
    if reloader.first_load.exception():
        raise HTTPException(503, "The server cannot load the run; see its log.")


def _add_monitoring_routes(
    app: FastAPI, reloader: ModelReloader, batchers: Sequence[RequestBatcher]
) -> None:
    responses: dict[Any, Any] = {503: {"model": schemas.ErrorResponse}}

    @app.get("/", include_in_schema=False)
    async def redirect_to_docs() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.get("/health", name="health")
    async def get_health() -> dict[str, Any]:
        await _wait_until_loaded(reloader)
        return {"status": "ok", "items": len(reloader.model.recommender.item_ids)}

    @app.get("/live", name="live", responses=responses)
    async def get_liveness() -> dict[str, Any]:
        if any(batcher.get_busy_seconds() > MAX_SEARCH_SECONDS for batcher in batchers):
            raise HTTPException(503, f"A search has run for over {MAX_SEARCH_SECONDS} s.")
        return {"status": "ok"}

    @app.get("/ready", name="ready", responses=responses)
    async def get_readiness() -> dict[str, Any]:
        if not _is_loaded(reloader):
            raise HTTPException(503, "The run is not loaded yet.")
        return await get_health() | {"version": reloader.model.version}

    @app.get("/metrics", include_in_schema=False)
    async def get_metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(reloader.metrics.registry), headers={"Content-Type": content_type})
