"""Tests of the header limit and the timeouts. Only the timeout under test can expire."""

import contextlib
import socket
import threading

import pytest
import uvicorn
from processes import TIMEOUT_SECONDS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from soda_jax.serving import protocol

HEADER_START = b"POST / HTTP/1.1\r\nHost: localhost\r\n"


async def respond_with_body_length(scope, receive, send):
    with contextlib.suppress(ClientDisconnect):
        body = b"" if scope["path"] == "/early" else await Request(scope, receive).body()
        content = b"x" * 2**25 if scope["path"] == "/large" else b"length=%d" % len(body)
        await Response(content)(scope, receive, send)


@pytest.fixture
def connect_client(monkeypatch):
    """Return a function that sets the named timeouts to 0 and connects to a new server."""
    monkeypatch.setattr(protocol, "_CHECK_INTERVAL_SECONDS", 0.01)
    for name in ("HEADER", "BODY", "WRITE", "SHUTDOWN"):
        monkeypatch.setattr(protocol, f"{name}_TIMEOUT_SECONDS", 2 * TIMEOUT_SECONDS)
    closed_event = threading.Event()

    class ObservedProtocol(protocol.LimitedHttpProtocol):
        def connection_lost(self, exc):
            super().connection_lost(exc)
            closed_event.set()

    def connect(data, *expired_timeouts):
        for name in expired_timeouts:
            monkeypatch.setattr(protocol, f"{name}_TIMEOUT_SECONDS", 0.05)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        client = socket.create_connection(listener.getsockname(), TIMEOUT_SECONDS)
        client.sendall(data)  # Before the server starts, so no timeout expires first.
        options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": 2 * TIMEOUT_SECONDS}
        config = uvicorn.Config(respond_with_body_length, http=ObservedProtocol, **options)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return stack.enter_context(client), closed_event

    with contextlib.ExitStack() as stack:
        yield connect


def read_until_closed(client):
    parts = []
    with contextlib.suppress(ConnectionResetError):
        while part := client.recv(2**16):
            parts.append(part)
    return b"".join(parts)


@pytest.mark.parametrize(
    "start",
    [HEADER_START + b"A: ", b"GET /", HEADER_START + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: "],
)
def test_protocol_rejects_long_header_url_or_trailer(connect_client, monkeypatch, start):
    monkeypatch.setattr(protocol, "MAX_HEADER_BYTES", 1000)
    client, _ = connect_client(start + b"a" * 2000 + b"\r\n\r\n")
    assert read_until_closed(client).startswith(b"HTTP/1.1 431")


def test_protocol_limits_each_header_but_not_bodies(connect_client, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_HEADER_BYTES", 1000)
    request = HEADER_START + b"A: " + b"a" * 900 + b"\r\nContent-Length: 5000\r\n\r\n" + b"b" * 5000
    client, _ = connect_client(request + HEADER_START + b"Connection: close\r\n\r\n")
    responses = read_until_closed(client)
    assert b"length=5000" in responses
    assert responses.endswith(b"length=0")


@pytest.mark.parametrize(
    ("data", "timeout", "expected"),
    [
        (b"", "HEADER", b""),
        (HEADER_START, "HEADER", b"HTTP/1.1 408"),
        (HEADER_START + b"Content-Length: 2\r\n\r\na", "BODY", b"HTTP/1.1 408"),
        (b"POST /early HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\na", "BODY", b"HTTP/1.1 200"),
    ],
)
def test_protocol_closes_stalled_connection(connect_client, data, timeout, expected):
    responses = read_until_closed(connect_client(data, timeout)[0])
    assert responses[:12] == expected
    assert responses.count(b"HTTP/1.1") == bool(expected)


def test_protocol_aborts_client_that_does_not_read(connect_client):
    _, closed_event = connect_client(b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n", "WRITE")
    assert closed_event.wait(TIMEOUT_SECONDS)
