"""Progress bars on standard error."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

_LOG_INTERVAL_SECONDS = 60
# Trials that train in lockstep show one bar, that of the first.
_display_lock = threading.RLock()


def format_duration(seconds: float) -> str:
    """Format `seconds` as `H:MM:SS`.

    >>> format_duration(3725)
    '1:02:05'
    """
    minutes, remaining_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remaining_seconds:02}"


@contextlib.contextmanager
def show_progress(
    description: str, total: int, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar, or prints a line per minute without a TTY."""
    if not _display_lock.acquire(blocking=False):
        yield lambda amount: None
        return
    try:
        with _show_bar(description, total, completed) as advance_progress:
            yield advance_progress
    finally:
        _display_lock.release()


@contextlib.contextmanager
def _show_bar(description: str, total: int, completed: int) -> Iterator[Callable[[int], None]]:
    columns = (
        progress.TextColumn(description, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    task_id = bar.add_task(description, total=total, completed=completed)
    last_log_time = time.monotonic()

    def advance_progress(amount: int) -> None:
        nonlocal last_log_time
        bar.advance(task_id, amount)
        if bar.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time, task = time.monotonic(), bar.tasks[0]
            remaining_time = format_duration(task.time_remaining or 0)
            console.print(f"{description}: {task.percentage:.0f}%, {remaining_time} left")

    with bar.live if console.is_terminal else contextlib.nullcontext():
        yield advance_progress
