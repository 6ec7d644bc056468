"""The command's own errors, and the words for everybody else's."""

import sys
import sysconfig
import traceback
from pathlib import Path

SUCCESS, FAILURE, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130

_OUR_PACKAGES = ("fxhlo", "fxhlo_maps", "fxhlo_tools")


class CommandError(Exception):
    """The work failed, for a cause that the message gives in full."""

    status = FAILURE


class UsageError(CommandError):
    """The call is wrong: a flag makes no sense, or what it names is not a model."""

    status = WRONG_CALL


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe(error: Exception) -> str:
    """Say what went wrong without a traceback, and where if it was in the user's code."""
    fxhlo = sys.modules.get("fxhlo")
    if isinstance(error, CommandError):
        return str(error)
    if fxhlo and isinstance(error, fxhlo.Error):
        # When torch.export fails in the user's code, only the cause knows the line.
        frame = _last_user_frame(error.__cause__) if error.__cause__ else None
        return str(error) if frame is None else _at(frame, str(error))
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    message = f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")
    frame = _last_user_frame(error)
    if frame is None:
        return f"{message}\n--debug shows the traceback."
    return _at(frame, message)


def _at(frame: traceback.FrameSummary, message: str) -> str:
    first, *rest = message.strip().splitlines()
    return "\n".join([f"{frame.filename}:{frame.lineno}: {first}", f"    {frame.line}", *rest])


def _last_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    libraries += [sys.modules[name].__path__[0] for name in _OUR_PACKAGES if name in sys.modules]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        # Generated code, such as a graph's forward, has no line to show.
        if (
            frame.line
            and Path(frame.filename).is_file()
            and not any(map(Path(frame.filename).is_relative_to, libraries))
        ):
            return frame
    return None
