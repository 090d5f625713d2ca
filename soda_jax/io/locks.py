"""File locks between processes. The OS releases a lock when its process exits."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout


@contextlib.contextmanager
def acquire_lock(path: Path, blocking: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock on the file `path`, and yield whether it was acquired."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # A cluster's leader acquires locks in a worker thread, and releases them in the main one.
        with contextlib.suppress(Timeout):
            stack.enter_context(lock := FileLock(path, blocking=blocking, thread_local=False))
        yield lock.is_locked
