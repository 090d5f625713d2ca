"""User-facing exceptions and the validation helpers that raise them."""

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator

# TensorStore, DuckDB and NumPy report a full disk only in the text of their errors.
_NO_SPACE_PATTERN = re.compile(
    "|".join(re.escape(os.strerror(code)) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    + r"|(?P<short_write>^\d+ requested and \d+ written)"
)


class SodaError(Exception):
    """Signal an error that the caller can correct, such as invalid input or a corrupt file.

    The message is a single line with the cause and the remedy. It names Python parameters in
    backticks. If another library's exception caused the error, `__cause__` holds it.

    Args:
        *args: The message, as for `Exception`.

    Example:
        >>> try:
        ...     require(False, "`min_count` is 0; expected at least 1.")
        ... except SodaError as error:
        ...     print(error)
        `min_count` is 0; expected at least 1.
    """


class NoSpaceError(SodaError, OSError):
    """A write failed because of a full disk, a quota or a file size limit."""


class DataConflictError(SodaError):
    """Signal that a dataset's output directory holds something else."""


class Terminated(SystemExit):
    """Raised after SIGTERM, once a checkpoint is saved. Exits with SIGTERM's status, 143."""

    def __init__(self) -> None:
        super().__init__(143)


def require(condition: object, message: str) -> None:
    """Raise `SodaError(message)` if `condition` is false."""
    if not condition:
        raise SodaError(message)


def require_positive(settings: object, *names: str) -> None:
    """Check that the fields `names` of `settings` are positive integers."""
    for name in names:
        value = getattr(settings, name)
        require(
            isinstance(value, int) and value > 0,
            f"{type(settings).__name__}.{name} is {value!r}; set it to a positive integer.",
        )


def require_choice(settings: object, name: str, *choices: str) -> None:
    """Check that the field `name` of `settings` is one of `choices`."""
    value = getattr(settings, name)
    require(
        value in choices,
        f"{type(settings).__name__}.{name} is {value!r}; choose from {', '.join(choices)}.",
    )


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest match for `name`, or with all `valid_names` if none."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1)
    if matches:
        return f"Did you mean {names_by_lowercase[matches[0]]}?"
    return f"Choose from: {', '.join(sorted(names_by_lowercase.values()))}."


def find_no_space_cause(error: BaseException | None) -> str | None:
    """Return the system's message if `error` or one of its causes reports a lack of space."""
    while error:
        # The text of a `SodaError` may quote the user's data.
        if not isinstance(error, SodaError) and (match := _NO_SPACE_PATTERN.search(str(error))):
            return os.strerror(errno.ENOSPC) if match["short_write"] else match[0]
        error = error.__cause__
    return None


@contextlib.contextmanager
def wrap_no_space_errors(location: object, remedy: str = "free space there") -> Iterator[None]:
    """Convert any exception that a lack of space caused into a `NoSpaceError` about `location`."""
    try:
        yield
    except NoSpaceError:
        raise
    except Exception as error:
        if not (cause := find_no_space_cause(error)):
            raise
        raise NoSpaceError(
            f"Cannot write to {location} ({cause}); {remedy} and run the same command, which "
            "resumes from the last checkpoint if there is one."
        ) from error


def format_error(error: SodaError | OSError) -> str:
    """Return the message of `error`, with a remedy appended for an `OSError`."""
    remedy = "; check the path, its permissions and the free space."
    return str(error) if isinstance(error, SodaError) else f"{error}{remedy}"


def get_first_line(error: BaseException) -> str:
    """Return the first line of a third-party error, for embedding in a one-line message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
