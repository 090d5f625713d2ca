"""Uvicorn's HTTP protocol, with the header limit and the timeouts that it lacks."""

import asyncio
import math
import time
from typing import override

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_HEADER_BYTES = 2**16
HEADER_TIMEOUT_SECONDS, BODY_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS = 10, 30, 30
SHUTDOWN_TIMEOUT_SECONDS = 5
_CHECK_INTERVAL_SECONDS = 0.5


class LimitedHttpProtocol(HttpToolsProtocol):
    """The timeouts apply to a whole header or body, so sending it slowly does not extend them."""

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes = 0  # Also counts chunk extensions and trailers.
        self._read_deadline = time.monotonic() + HEADER_TIMEOUT_SECONDS
        self._write_deadline = self._shutdown_deadline = math.inf
        self._is_reading_request = False
        self._timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_deadlines)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._read_deadline == math.inf:
            self._read_deadline = time.monotonic() + HEADER_TIMEOUT_SECONDS
        # The parser buffers an incomplete header, so it gets only what the limit still allows.
        data = memoryview(data)
        while data and not self.transport.is_closing():
            allowed_bytes = MAX_HEADER_BYTES - self._header_bytes
            part, data = data[:allowed_bytes], data[allowed_bytes:]
            self._header_bytes += len(part)
            super().data_received(part)
            if self._header_bytes >= MAX_HEADER_BYTES:
                self._reject_request(431)

    @override
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_reading_request = True
        self._read_deadline = time.monotonic() + HEADER_TIMEOUT_SECONDS

    @override
    def on_headers_complete(self) -> None:
        self._header_bytes, self._read_deadline = 0, time.monotonic() + BODY_TIMEOUT_SECONDS
        super().on_headers_complete()

    @override
    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._header_bytes, self._is_reading_request = 0, False
        # After an early response, such as 413, the keep-alive timeout is no longer running.
        is_idle = self.cycle.response_complete
        self._read_deadline = time.monotonic() + HEADER_TIMEOUT_SECONDS if is_idle else math.inf
        super().on_message_complete()

    @override
    def shutdown(self) -> None:
        self._shutdown_deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        super().shutdown()

    def _check_deadlines(self) -> None:
        """One periodic timer per connection costs less than three timers per request."""
        now = time.monotonic()
        if self.transport.get_write_buffer_size():
            self._write_deadline = min(self._write_deadline, now + WRITE_TIMEOUT_SECONDS)
        else:
            self._write_deadline = math.inf
        if now >= min(self._write_deadline, self._shutdown_deadline):
            self.transport.abort()  # `close` would wait for the client to read.
            return
        if now >= self._read_deadline and not self.pipeline:  # A pipeline pauses reading.
            self._reject_request(408)
        self._timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_deadlines)

    def _reject_request(self, status_code: int) -> None:
        """Close the connection, after a response if the client is waiting for this request's."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        if cycle is None or cycle.scope is not self.scope:  # The header is incomplete.
            can_respond = cycle is None or cycle.response_complete
        else:
            can_respond = not cycle.response_started
        if can_respond and self._is_reading_request:
            headers = b"content-length: 0\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status_code] + headers)
        self.transport.close()
