"""Dynamic batching: requests that arrive during one search share the next."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

# A longer queue, or a running batch, means that more requests are about to arrive.
_MAX_IDLE_QUEUE_LENGTH = 2

type BatchFunction = Callable[[Sequence[Any]], Sequence[Any]]
"""Returns a result or an exception for each request. It may also raise."""


class _PendingRequest(NamedTuple):
    request: Any
    future: asyncio.Future[Any]
    arrival_time: float


class RequestBatcher:
    """Runs `process_batch` in worker threads, on requests with equal keys.

    An idle batcher starts a request at once. Under load, a batch that is not full waits up to
    `max_wait_seconds` from its first request, because a padded row costs as much as a real one.
    """

    def __init__(
        self,
        process_batch: BatchFunction,
        *,
        max_queue_size: int,
        max_batch_size: int = 1,
        max_wait_seconds: float = 0,
        thread_count: int = 1,
    ):
        self._process_batch, self._thread_count = process_batch, thread_count
        self._max_queue_size, self._max_batch_size = max_queue_size, max_batch_size
        self._max_wait_seconds = max_wait_seconds
        self._condition = threading.Condition()
        self._queues: dict[Hashable, list[_PendingRequest]] = {}
        self._start_times: dict[int, float] = {}
        self._is_stopped = False
        self.queue_size = 0

    @contextlib.contextmanager
    def run_workers(self) -> Iterator[None]:
        self._is_stopped = False
        for _ in range(self._thread_count):
            threading.Thread(target=self._run_worker, name="soda-jax-search", daemon=True).start()
        try:
            yield
        finally:
            with self._condition:
                self._is_stopped = True
                self._condition.notify_all()

    def get_busy_seconds(self) -> float:
        """Return how long the oldest unfinished batch has run."""
        with self._condition:
            now = time.monotonic()
            return now - min(self._start_times.values(), default=now)

    def submit_request(self, request: Any, key: Hashable | None = None) -> asyncio.Future[Any]:
        """Enqueue `request`. Without a `key`, it is processed alone.

        Raises:
            asyncio.QueueFull: If `max_queue_size` requests are pending.
        """
        future = asyncio.get_running_loop().create_future()
        with self._condition:
            if self.queue_size >= self._max_queue_size:
                raise asyncio.QueueFull
            queue = self._queues.setdefault(future if key is None else key, [])
            queue.append(_PendingRequest(request, future, time.monotonic()))
            self.queue_size += 1
            if len(queue) in (1, self._max_batch_size):
                self._condition.notify()
        return future

    def _get_wait_seconds(self) -> float | None:
        """Return 0 if the first queue is due, and None if there is no queue."""
        if not self._queues:
            return None
        queue = next(iter(self._queues.values()))
        if len(queue) >= self._max_batch_size or len(self._queues) > 1:
            return 0
        if not self._start_times and len(queue) <= _MAX_IDLE_QUEUE_LENGTH:
            return 0
        return max(queue[0].arrival_time + self._max_wait_seconds - time.monotonic(), 0)

    def _take_batch(self) -> list[_PendingRequest]:
        """Block until a batch is due. It is empty once the workers are to stop."""
        with self._condition:
            self._start_times.pop(threading.get_ident(), None)
            while not self._is_stopped and (wait_seconds := self._get_wait_seconds()) != 0:
                self._condition.wait(wait_seconds)
            if self._is_stopped:
                return []
            key = next(iter(self._queues))
            queue = self._queues.pop(key)
            batch, remainder = queue[: self._max_batch_size], queue[self._max_batch_size :]
            if remainder:
                self._queues[key] = remainder
            if self._queues:
                self._condition.notify()
            self.queue_size -= len(batch)
            self._start_times[threading.get_ident()] = time.monotonic()
            return batch

    def _run_worker(self) -> None:
        while batch := self._take_batch():
            outcomes = self._compute_outcomes([pending.request for pending in batch])
            futures = [pending.future for pending in batch]
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                futures[0].get_loop().call_soon_threadsafe(_resolve_futures, futures, outcomes)
            del batch, outcomes, futures  # An idle worker must not keep an old model alive.

    def _compute_outcomes(self, requests: Sequence[Any]) -> Sequence[Any]:
        """Bisect a failing batch, so that an exception reaches only the requests that cause it."""
        try:
            return self._process_batch(requests)
        except BaseException as error:
            if len(requests) == 1:
                return [_wrap_exception(error)]
        middle = len(requests) // 2
        halves = map(self._compute_outcomes, (requests[:middle], requests[middle:]))
        return list(itertools.chain.from_iterable(halves))


def _wrap_exception(error: BaseException) -> Exception:
    """`SystemExit` would stop the event loop, and a future rejects `StopIteration`."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapper = RuntimeError(f"A search raised {error!r}.")
    wrapper.__cause__ = error
    return wrapper


def _resolve_futures(futures: list[asyncio.Future[Any]], outcomes: Sequence[Any]) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
