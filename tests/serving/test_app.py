"""Tests of `serve` and its command."""

import contextlib
import gc
import logging
import re
import signal
import socket

import httpx
import pytest
import uvicorn
from processes import TIMEOUT_SECONDS, start_process

from soda_jax import SodaError, serve


@pytest.fixture(autouse=True)
def unset_api_key(monkeypatch):
    monkeypatch.delenv("SODA_JAX_API_KEY", raising=False)


@pytest.fixture
def record_freeze_counts(monkeypatch):
    """Stub the server loop, and return the `gc` freeze counts that the loop sees."""
    freeze_counts = []
    monkeypatch.setattr(
        uvicorn.Server, "run", lambda *_: freeze_counts.append(gc.get_freeze_count())
    )
    return freeze_counts


def test_serve_freezes_gc_only_while_running(record_freeze_counts):
    serve("run", port=0)
    assert record_freeze_counts[0] > 0
    assert gc.get_freeze_count() == 0


@pytest.mark.usefixtures("record_freeze_counts")
def test_serve_preserves_gc_freeze_of_caller():
    with contextlib.ExitStack() as stack:
        gc.freeze()
        stack.callback(gc.unfreeze)
        serve("run", port=0)
        assert gc.get_freeze_count() > 0


@pytest.mark.usefixtures("record_freeze_counts")
def test_serve_preserves_logging_configuration():
    def get_configuration():
        loggers = map(logging.getLogger, ("", "uvicorn", "uvicorn.error", "uvicorn.access"))
        states = [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers]
        return states, logging.getLevelNamesMapping()

    expected = get_configuration()
    serve("run", port=0)
    assert get_configuration() == expected


class SocketCreatedError(Exception):
    pass


@pytest.fixture
def forbid_sockets(monkeypatch):
    def raise_error(*_):
        raise SocketCreatedError

    monkeypatch.setattr(socket, "socket", raise_error)


@pytest.mark.usefixtures("forbid_sockets")
@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "::"])
def test_serve_rejects_public_address_without_api_key_before_binding(host, monkeypatch):
    monkeypatch.setenv("SODA_JAX_API_KEY", " ")
    with pytest.raises(SodaError, match="SODA_JAX_API_KEY"):
        serve("run", host, 0)


@pytest.mark.usefixtures("forbid_sockets")
def test_serve_accepts_public_address_with_api_key():
    with pytest.raises(SocketCreatedError):
        serve("run", "0.0.0.0", 0, api_key="secret")


def test_serve_rejects_api_key_that_no_header_can_hold():
    with pytest.raises(SodaError, match="printable ASCII"):
        serve("run", port=0, api_key="two words")


def test_serve_command_listens_on_loopback_until_sigterm(default_run):
    script = """
import soda_jax.serving.protocol
soda_jax.serving.protocol.SHUTDOWN_TIMEOUT_SECONDS = 0
soda_jax.serving.protocol.BODY_TIMEOUT_SECONDS = 10**6
import soda_jax.__main__
"""
    arguments = "serve", "--run", default_run, "--port=0"
    with start_process(*arguments, script=script, SODA_JAX_API_KEY="secret") as server:
        line = next(line for line in server.stderr if not line.startswith("Compiling"))
        url, port = re.search(r"(http://127\.0\.0\.1:(\d+))", line).groups()
        with (
            httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_SECONDS) as client,
            socket.create_connection(("127.0.0.1", int(port))) as stalled_client,
        ):
            stalled_client.sendall(
                b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
                b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
            )
            assert client.get("/health").json() == {"status": "ok", "items": 900}
            assert client.get("/health", headers={"Host": "shop.example"}).status_code == 400
            assert client.post("/recommend", json={"history": ["P001"]}).status_code == 401
            client.headers["Authorization"] = "Bearer secret"
            assert len(client.post("/recommend", json={"history": ["P001"]}).json()["titles"]) == 10
            server.terminate()
            assert server.wait(TIMEOUT_SECONDS) in (0, -signal.SIGTERM)
        assert (server.stdout.read(), server.stderr.read()) == ("", "")


def test_serve_command_rejects_directory_that_is_no_run(run_failing_command, tmp_path):
    assert str(tmp_path) in run_failing_command("serve", "--run", tmp_path, "--port=0")


def test_serve_command_rejects_port_in_use(run_failing_command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "--port" in run_failing_command("serve", "--run", "run", "--port", port)
