"""Defines `Unreplayable`, which gives up a trace, and finds the user's line to blame for it.

Nothing outside the trace has been changed by then, so the plain call can start afresh.
"""

import sys
import traceback
from types import FrameType

from flattape.errors import Line, user_line
from flattape.lifting.bytecode.tables import tracer

OUT_OF_DOMAIN = "An operation failed, or left its domain."
_STANDARD = sys.stdlib_module_names


class Unreplayable(BaseException):
    """Ends a trace. It is no `Exception`, and the tracer keeps it, so no `except` can hide it.

    One that `may_pass` depends on this call's numbers, and need not stop the next from tracing.
    """

    def __init__(self, cause: str, may_pass: bool = False, line: Line | None = None) -> None:
        super().__init__(cause)
        self.cause, self.may_pass, self.line = cause, may_pass, line or user_line()
        tracing = tracer.get()
        if tracing is not None and tracing.refusal is None:
            tracing.refusal = self


def _is_traced(frame: FrameType) -> bool:
    """Say whether a frame runs the user's traced code, whose globals are no plain dict."""
    return type(frame.f_globals) is not dict and frame.f_globals.get("__name__") not in _STANDARD


def traced_frame() -> FrameType | None:
    """Return the frame of the user's traced code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_traced(frame):
        frame = frame.f_back
    return frame


def traced_line() -> Line | None:
    """Return the line of the user's traced code that is running."""
    frame = traced_frame()
    return frame and (frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)


def traced_line_in(error: BaseException) -> Line | None:
    """Return the innermost line of the user's traced code in an error's traceback."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if _is_traced(frame)]
    return lines[-1] if lines else None
