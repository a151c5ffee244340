"""Has the CPU keep subnormal numbers in a thread where a library has it flush them to zero."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from flattape.errors import DeviceError, describe
from flattape.tape.float_flags import C_LIBRARY

_Environment = ctypes.c_uint64 * 32  # room for any platform's `fenv_t`


def _environment() -> "ctypes.Array[ctypes.c_uint64]":
    """Return this thread's floating-point settings."""
    found = _Environment()
    C_LIBRARY.fegetenv(found)
    return found


# glibc and musl have a name for the default. Elsewhere it is taken from the importing thread.
_DEFAULT = ctypes.c_void_p(-1) if sys.platform == "linux" else _environment()


def _flushes() -> bool:
    return sys.float_info.min / 2.0 * 2.0 == 0.0


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Compute as IEEE 754 asks within the `with` statement, and as before after it."""
    if not _flushes():
        yield
        return
    before = _environment()
    try:
        C_LIBRARY.fesetenv(_DEFAULT)
        if _flushes():
            cause = "This thread flushes subnormal numbers to zero, which could change the result."
            raise DeviceError(describe(cause, "Import flattape before anything turns that on."))
        yield
    finally:
        C_LIBRARY.fesetenv(before)
