"""Finds out whether the code that uses a traced value is lifted. Only such code may see handles."""

import sys
from collections.abc import Container
from types import CodeType, FrameType

from flattape.origins import is_ours, module_of_frame

_ERRSTATE = "numpy._core._ufunc_config"  # it wraps our rules in `np.errstate`
LIFTED = object()  # the last constant of every lifted code object
gateways: set[CodeType] = set()  # our own functions that stand where lifted code would
why_not_lifted: dict[tuple[str, int], str] = {}  # by a function's file and first line


def is_lifted(code: CodeType) -> bool:
    constants = code.co_consts
    return bool(constants) and constants[-1] is LIFTED


def caller(stop_at: Container[CodeType] = ()) -> FrameType:
    """Return the innermost frame that is not flattape's, or that runs code in `stop_at`."""
    frame = sys._getframe()
    while frame.f_back and (is_ours(module := module_of_frame(frame)) or module == _ERRSTATE):
        if frame.f_code in stop_at:
            break
        frame = frame.f_back
    return frame


def _unlifted_caller() -> FrameType | None:
    frame = caller(gateways)
    return None if frame.f_code in gateways or is_lifted(frame.f_code) else frame


def called_by_lifted_code() -> bool:
    return _unlifted_caller() is None


def note_if_unlifted() -> str:
    """Return a line for an error message that says why the caller was not lifted; "" if it was."""
    frame = _unlifted_caller()
    if frame is None:
        return ""
    code = frame.f_code
    reason = why_not_lifted.get(
        (code.co_filename, code.co_firstlineno),
        "only a transform's function and the Python code that it calls directly are, "
        "and not a Tape block, pandas, or a callback of compiled or standard-library code",
    )
    return f"\n{code.co_qualname} ran as it is, because it was not lifted: {reason}."
