"""Flattape's exceptions. Each message names the cause, the user's line and the fix."""

import linecache
import sys
from contextvars import ContextVar
from types import CodeType

from flattape.origins import is_installed, may_be_the_users

Line = tuple[str, int]  # a file's name and a line number

ON_PURPOSE = "To drop the derivative on purpose, use stop_gradient(x)."


class FlattapeError(Exception):
    """Base class of every error that flattape raises."""


class ArgnumsError(FlattapeError, TypeError, ValueError):
    """`argnums` does not select distinct positional arguments."""


class ArgumentError(FlattapeError, ValueError):
    """An option is invalid, or a tangent does not match what it belongs to."""


class InputTypeError(FlattapeError, TypeError):
    """A value that should be real is complex, a string or some other object."""


class OutputTypeError(FlattapeError, TypeError):
    """The function returned something that the transform cannot differentiate."""


class NonScalarOutputError(OutputTypeError, ValueError):
    """A gradient was asked of something that is not one number."""


class TapeEndedError(FlattapeError, ValueError):
    """A traced value was used after its recording ended."""


class TapeMismatchError(FlattapeError, ValueError):
    """A traced value was used on another tape, or in another thread."""


class LostDerivativeError(FlattapeError, TypeError):
    """A conversion or a store would drop a derivative."""


class NoRuleError(FlattapeError, TypeError, NotImplementedError):
    """An active value reached an operation that flattape cannot differentiate."""


class SolverError(FlattapeError, RuntimeError):
    """A solver did not converge, or its solution has a singular Jacobian."""


class DifferencesError(FlattapeError, RuntimeError):
    """The differences that `by_differences` took have too large an error."""


class TieError(FlattapeError, RuntimeError):
    """A search, a number's text or a tie has hidden a derivative, and probes cannot find it."""


class NotRepeatableError(FlattapeError, RuntimeError):
    """A function that a derivative ran again gave something else."""


class NonFiniteError(FlattapeError, FloatingPointError):
    """Under `debug_nans`, a NaN or an infinity has reached a result or a derivative."""


class GradientCheckError(FlattapeError, AssertionError):
    """`check_grad` has found entries that disagree with finite differences."""

    entries: list[str]  # the names of all those entries


class FrozenGlobalError(FlattapeError, ValueError):
    """An `@njit` function was compiled with a global that has since changed."""


class VersionError(FlattapeError, ImportError):
    """Numba is of an untested version, or a library that an adapter needs is missing."""


class IndexOverflowError(FlattapeError, OverflowError, MemoryError):
    """The tape has more nodes or edges than its `index_dtype` can count."""


class TapeMemoryError(FlattapeError, MemoryError):
    """The tape would outgrow `max_bytes`, or the machine's memory."""


class DeviceError(FlattapeError, RuntimeError):
    """A GPU was asked for, but CuPy, the driver or the device is missing, or has failed."""


class DeviceWarning(UserWarning):
    """The GPU was given work that the CPU does faster, or could not be given it."""


class ReplayWarning(UserWarning):
    """`jit` or `vmap` runs a function afresh at each call, because it cannot replay it."""


# In a worker: the line that gave it its task, and the code below which the stack is the pool's.
on_behalf_of: ContextVar[tuple[Line | None, CodeType | None]] = ContextVar(
    "flattape_on_behalf_of", default=(None, None)
)


def describe(cause: str, fix: str, line: Line | None = None) -> str:
    """Return an error's text: the cause, a line and the fix. The default is the user's line."""
    filename, number = line or user_line()
    source = linecache.getline(filename, number).strip()
    place = f"{filename}:{number}" + (f": {source}" if source else "")
    return f"{cause}\n  {place}\n{fix}"


def user_line() -> Line:
    """Return the innermost line that may be the user's, if possible in no installed package."""
    # This function's own frame would make a cycle, which keeps all the callers' arrays alive.
    frame, (line, worker) = sys._getframe(1), on_behalf_of.get()
    installed = None
    while True:
        if may_be_the_users(frame):
            if not is_installed(frame.f_code.co_filename):
                return frame.f_code.co_filename, frame.f_lineno
            installed = installed or frame
        if frame.f_back is None or frame.f_back.f_code is worker:
            break
        frame = frame.f_back
    frame = installed or frame
    return line or (frame.f_code.co_filename, frame.f_lineno)


def name_of(function: object) -> str:
    """Return what a message calls a function: its own name, or that of the one in a partial."""
    if not hasattr(function, "__name__"):
        function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def qualified_name_of(function: object) -> str:
    """Return a library function's name with that of its class. Text is returned as it is."""
    if type(function) is str:
        return function
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if type(name) is not str:
        return f"a {type(function).__name__}"
    return name.rpartition(".")[2] if name.startswith("pybind11") else name
