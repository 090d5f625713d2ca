"""The server's socket, its access rules and its lifetime."""

import contextlib
import gc
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from soda_jax.errors import SodaError, require
from soda_jax.io.filesystem import PathLike
from soda_jax.serving.protocol import SHUTDOWN_TIMEOUT_SECONDS, LimitedHttpProtocol
from soda_jax.serving.reloader import ModelReloader
from soda_jax.serving.routes import create_app

API_KEY_VARIABLE = "SODA_JAX_API_KEY"

_logger = logging.getLogger(__name__)


class _ServerConfig(uvicorn.Config):
    def configure_logging(self) -> None:
        """Leave the handlers, levels and level names of the calling application unchanged."""


@contextlib.contextmanager
def _freeze_gc() -> Iterator[None]:
    """Exempt existing objects from collection: a full pass over JAX's stalls every request."""
    if gc.get_freeze_count():  # `gc.unfreeze` would also undo the caller's `gc.freeze`.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _is_loopback(address: tuple[Any, ...]) -> bool:
    return ipaddress.ip_address(address[0]).is_loopback


@contextlib.contextmanager
def _open_listener(host: str, port: int, has_api_key: bool) -> Iterator[socket.socket]:
    """Resolve `host` once, so that the address that is checked is the one that is bound."""
    require(0 <= port < 2**16, f"`port` is {port}; expected a value from 0 to 65535.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as stack:
        try:
            address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
            require(
                has_api_key or _is_loopback(address),
                f"`host` is {host!r}, where other machines could read users' histories; "
                f"set the environment variable {API_KEY_VARIABLE} to a secret, or use 127.0.0.1.",
            )
            listener = stack.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except (OSError, UnicodeError) as error:
            raise SodaError(
                f"Cannot listen on {host} port {port} ({getattr(error, 'strerror', error)}); "
                "choose another `host` or `port`."
            ) from None
        yield listener


def serve(
    run: PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    exclude_seen: bool | None = None,
    api_key: str | None = None,
) -> None:
    """Serve recommendations over HTTP until SIGINT or SIGTERM, reloading `run` when it changes.

    The URL is logged at level INFO once the run is loaded. Uvicorn logs to its usual loggers,
    whose configuration is left to the caller.

    Args:
        run: Run directory written by `train`.
        host: Address to listen on. Any but a loopback address requires `api_key`.
        port: TCP port to listen on; 0 selects a free port.
        exclude_seen: The value for requests that omit it; by default, the run's.
        api_key: The bearer token that requests must send; by default, `$SODA_JAX_API_KEY`.

    Raises:
        SodaError: If the address cannot be bound or lacks `api_key`, or `run` cannot be loaded.
    """
    api_key = (api_key or os.environ.get(API_KEY_VARIABLE, "")).strip()
    require(
        re.fullmatch(r"[!-~]*", api_key),
        f"`api_key` or {API_KEY_VARIABLE} has a character that a bearer token cannot; "
        "use printable ASCII without spaces.",
    )
    with _open_listener(host, port, bool(api_key)) as listener:
        address = listener.getsockname()
        url_host = f"[{host}]" if ":" in host else host or address[0]
        reloader = ModelReloader(run, exclude_seen)
        app = create_app(reloader, api_key)
        if _is_loopback(address):
            # Otherwise any web page could read the responses through DNS rebinding.
            allowed_hosts = [url_host, address[0], "localhost"]
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)
        config = _ServerConfig(
            app,
            http=LimitedHttpProtocol,
            ws="none",
            log_config=None,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS + 2,
        )
        server, errors = uvicorn.Server(config), []

        def report_first_load(future: Future[None]) -> None:
            if server.should_exit:
                return
            if error := future.exception():
                errors.append(error)
                server.should_exit = True
            else:
                url = f"http://{url_host}:{address[1]}"
                _logger.info("Serving %s at %s; /docs describes it. Ctrl+C stops it.", run, url)

        reloader.first_load.add_done_callback(report_first_load)
        with _freeze_gc():  # Before any model exists: a frozen one could never be collected.
            server.run([listener])
    if errors:
        raise errors[0]
