"""Giving up a trace. Nothing outside it has been changed by then, so the call starts afresh."""

import sys
from types import FrameType

from flattape.errors import user_line
from flattape.lifting.hooks import watcher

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
        tracing = watcher.get()
        if tracing is not None and tracing.refusal is None:
            tracing.refusal = self


def traced_line() -> Line | None:
    """The line that is running. Traced code is known by its globals, which are no plain dict."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (type(frame.f_globals) is dict or frame.f_globals.get("__name__") in _STANDARD):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)
