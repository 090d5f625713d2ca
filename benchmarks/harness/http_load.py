"""An open-loop HTTP client, cheap enough to share the server's cores.

Requests are sent on a fixed schedule, and latency is measured from the scheduled time, so that a
blocked client cannot hide a stall.
"""

import asyncio
import collections
import gc
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import uvloop

CONNECTION_COUNT, _DRAIN_TIMEOUT_SECONDS = 128, 30
_HEADERS = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


class LoadResult(NamedTuple):
    latencies: list[float]
    """Infinite for a request without a response of status 200."""
    responses: dict[int, bytes]
    """The first successful response to each body."""
    cpu_seconds: float


class _Connection(asyncio.Protocol):
    def __init__(self, on_response: Callable[[_Connection, bool, bytes], None]):
        self._on_response, self._buffer, self.request_index = on_response, b"", -1

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        headers, separator, body = self._buffer.partition(b"\r\n\r\n")
        if separator and len(body) >= int(_CONTENT_LENGTH.search(headers)[1]):
            self._buffer = b""
            self._on_response(self, headers.startswith(b"HTTP/1.1 200"), body)


def send_requests(
    port: int, bodies: Sequence[bytes], rate: int, is_finished: Callable[[float], bool]
) -> LoadResult:
    """Post `bodies` cyclically on loopback, until `is_finished(elapsed_seconds)`."""
    gc.disable()
    try:
        return uvloop.run(_send_requests(port, bodies, rate, is_finished))
    finally:
        gc.enable()


async def _send_requests(
    port: int, bodies: Sequence[bytes], rate: int, is_finished: Callable[[float], bool]
) -> LoadResult:
    requests = [b"%bContent-Length: %d\r\n\r\n%b" % (_HEADERS, len(x), x) for x in bodies]
    latencies, responses, unsent_indices = [], {}, collections.deque()

    def send_due_requests() -> None:
        while idle_connections and unsent_indices:
            connection = idle_connections.popleft()
            connection.request_index = index = unsent_indices.popleft()
            connection.transport.write(requests[index % len(requests)])

    def record_response(connection: _Connection, is_success: bool, body: bytes) -> None:
        if is_success:
            index = connection.request_index
            latencies[index] = time.perf_counter() - (start_time + index / rate)
            responses.setdefault(index % len(requests), body)
        idle_connections.append(connection)
        send_due_requests()

    connect, connections = asyncio.get_running_loop().create_connection, []
    for _ in range(CONNECTION_COUNT):
        _, connection = await connect(lambda: _Connection(record_response), "127.0.0.1", port)
        connections.append(connection)
    idle_connections = collections.deque(connections)
    start_time, start_cpu_seconds = time.perf_counter(), time.process_time()
    while not is_finished(elapsed_seconds := time.perf_counter() - start_time):
        while len(latencies) <= elapsed_seconds * rate:
            unsent_indices.append(len(latencies))
            latencies.append(float("inf"))
        send_due_requests()
        await asyncio.sleep(max(len(latencies) / rate - elapsed_seconds, 0.001))
    deadline = time.perf_counter() + _DRAIN_TIMEOUT_SECONDS
    while len(idle_connections) < CONNECTION_COUNT and time.perf_counter() < deadline:
        await asyncio.sleep(0.01)
    for connection in connections:
        connection.transport.close()
    return LoadResult(latencies, responses, time.process_time() - start_cpu_seconds)
