"""The command line's logging configuration."""

import contextlib
import logging
from collections.abc import Iterator

lazy from absl import logging as absl_logging
lazy from uvicorn.logging import DefaultFormatter

from soda_jax.cli.messages import format_message
from soda_jax.runtime import progress
from soda_jax.runtime.coroutines import get_current_coroutine

# Importing Optuna resets the level of its top-level logger, but not those of its subpackages.
_OPTUNA_SUBPACKAGES = "pruners", "samplers", "storages", "study", "trial"


class _ConsoleHandler(logging.Handler):
    """Print on the progress console, which redraws bars and is silent on non-leader hosts."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = format_message(self.format(record), getattr(record, "multiline", False))
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            if trial := get_current_coroutine():
                prefix += f"[{trial.name}] "
            progress.console.print(prefix + message)
        except Exception:
            self.handleError(record)


class _BufferHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextlib.contextmanager
def _redirect_logger(name: str, handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the records of logger `name` to `handler` instead of its ancestors' handlers."""
    logger = logging.getLogger(name)
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False  # absl adds a root handler, which would print records again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def print_log_records() -> contextlib.AbstractContextManager[None]:
    """Print the library's records of level INFO and above for the duration of the context."""
    return _redirect_logger("soda_jax", _ConsoleHandler(), logging.INFO)


def print_uvicorn_warnings() -> contextlib.AbstractContextManager[None]:
    """Print uvicorn's warnings and errors, in its format, for the duration of the context."""
    handler = logging.StreamHandler()
    handler.setFormatter(DefaultFormatter("%(levelprefix)s %(message)s"))
    return _redirect_logger("uvicorn", handler, logging.WARNING)


@contextlib.contextmanager
def defer_data_records() -> Iterator[None]:
    """Buffer the records of `soda_jax.data`, and emit them only if the block succeeds.

    Rejected input then prints a single line. Other records, such as training progress, are not
    delayed.
    """
    buffer = _BufferHandler()
    with _redirect_logger("soda_jax.data", buffer, logging.NOTSET):
        yield
    for record in buffer.records:
        logging.getLogger("soda_jax").handle(record)


def _is_not_abandoned_write(record: logging.LogRecord) -> bool:
    """After one write of a save has failed, Orbax retrieves no other's exception."""
    message = record.getMessage()
    return not (message.startswith("Task exception was never retrieved") and "orbax" in message)


def silence_dependency_loggers() -> None:
    """Suppress the output of Orbax and Optuna that duplicates the library's messages."""
    # Orbax logs long tracebacks through absl for a failed save, which we report in one line.
    absl_logging.get_absl_logger().setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_not_abandoned_write)
    for subpackage in _OPTUNA_SUBPACKAGES:
        logging.getLogger(f"optuna.{subpackage}").setLevel(logging.ERROR)
