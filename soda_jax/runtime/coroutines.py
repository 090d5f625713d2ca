"""Coroutines on threads, so that an ordinary function can be suspended at any call depth."""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any

_current: contextvars.ContextVar[Coroutine | None] = contextvars.ContextVar("current", default=None)


class Coroutine:
    """Runs only within `resume`, so it shares devices and libraries with others without locks.

    Attributes:
        name: Precedes its log lines.
        request: What it passed to `suspend`; None before it starts and once it has finished.
        error: The exception that ended it, if any.
    """

    def __init__(self, name: str, function: Callable[[], object]):
        self.name, self._function = name, function
        self.request: Any = None
        self.error: BaseException | None = None
        self.is_finished = False
        self._responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_idle = threading.Event()
        self._is_idle.set()
        # A daemon, so that a second Ctrl-C exits without waiting for it.
        self._thread = threading.Thread(target=self._run_function, daemon=True)

    def _run_function(self) -> None:
        _current.set(self)
        try:
            self._function()
        except BaseException as error:
            self.error = error
        self.request, self.is_finished = None, True
        self._is_idle.set()

    def resume(self, response: Any = None) -> None:
        """Run until the next `suspend`. The last one returns `response`, or raises it."""
        self._is_idle.clear()
        if self._thread.ident:
            self._responses.put(response)
        else:
            self._thread.start()
        self._is_idle.wait()

    def suspend(self, request: Any) -> Any:
        self.request = request
        self._is_idle.set()
        response = self._responses.get()
        if isinstance(response, BaseException):
            raise response
        return response

    def cancel(self) -> None:
        """Unwind the function, which releases its locks and files."""
        self._is_idle.wait()
        while self._thread.ident and not self.is_finished:
            self.resume(GeneratorExit())


def get_current_coroutine() -> Coroutine | None:
    return _current.get()
