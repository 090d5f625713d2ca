"""Import of the modules that `--import` names."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from pathlib import Path

from soda_jax.errors import SodaError, require


def import_user_module(module: str) -> None:
    """Import a dotted module name, or the path of a .py file under its stem.

    The working directory, or the file's directory, is appended to `sys.path`, so it cannot shadow
    an installed package.

    Raises:
        SodaError: If the module does not exist or raises an exception.
    """
    if module.endswith(".py"):
        name = _add_file_to_path(module)
    else:
        name = module
        require(
            all(name.split(".")) and "/" not in name,
            f"Cannot import {module!r}: expected a dotted module name or the path of a .py file.",
        )
        _append_to_path(Path.cwd())
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        # A missing dependency of the module is an exception in it, and has a location.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise SodaError(
                f"Cannot import {module}: no module named {error.name!r} on sys.path or in the "
                "working directory; check the name, or pass the path of a .py file."
            ) from None
        raise SodaError(f"Cannot import {module}: {_describe_exception(error)}") from error


def _append_to_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def _add_file_to_path(file: str) -> str:
    """Make `file` importable and return its module name."""
    path = Path(file).absolute()
    name = path.stem
    require(path.is_file(), f"Cannot import {file}: no such file; check the path.")
    require("." not in name, f"Cannot import {file}: {name!r} contains a dot; rename the file.")
    _append_to_path(path.parent)
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    require(
        origin and Path(origin).resolve() == path.resolve(),
        f"Cannot import {file}: the module name {name!r} already refers to "
        f"{origin or 'another module'}; rename the file.",
    )
    return name


def _describe_exception(error: BaseException) -> str:
    """Return the type, the location and the first line of the message of `error`."""
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        location, message = f" at {error.filename}, line {error.lineno}", error.msg
    else:
        frame = _find_user_frame(error)
        location, message = (
            f" at {frame.filename}, line {frame.lineno}" if frame else "",
            str(error),
        )
    first_line = message.strip().partition("\n")[0]
    return f"{type(error).__name__}{location}{': ' if first_line else ''}{first_line}"


def _find_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost frame in user code or, for an installed module, its top-level frame."""
    library_directories = [
        Path(__file__).parents[1],
        *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    ]
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = (
        frame
        for frame in reversed(frames)
        if not frame.filename.startswith("<")  # Frozen or generated code.
        and not any(map(Path(frame.filename).is_relative_to, library_directories))
    )
    module_frames = (frame for frame in frames if frame.name == "<module>")
    return next(user_frames, None) or next(module_frames, None)
