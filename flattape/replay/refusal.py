"""Giving up a trace. Nothing outside it has been changed by then, so the call starts afresh."""

import sys
import traceback
from types import FrameType

from flattape.errors import user_line
from flattape.lifting.bytecode.tables import tracer

Line = tuple[str, int]
OUT_OF_DOMAIN = "An operation failed, or left its domain."
_STANDARD = sys.stdlib_module_names


class Unreplayable(BaseException):
    """It is no `Exception`, and is remembered, so that no code in between can hide it.

    One that `may_pass` depends on this call's numbers, and need not stop the next from tracing.
    """

    def __init__(self, cause: str, may_pass: bool = False, line: Line | None = None) -> None:
        super().__init__(cause)
        self.cause, self.may_pass, self.line = cause, may_pass, line or user_line()
        tracing = tracer.get()
        if tracing is not None and tracing.refusal is None:
            tracing.refusal = self


def _is_traced(frame: FrameType) -> bool:
    """The user's traced code is known by its globals, which are no plain dict."""
    return type(frame.f_globals) is not dict and frame.f_globals.get("__name__") not in _STANDARD


def traced_line() -> Line | None:
    """The line that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_traced(frame):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)


def traced_line_in(error: BaseException) -> Line | None:
    """The one that raised it."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if _is_traced(frame)]
    return lines[-1] if lines else None
