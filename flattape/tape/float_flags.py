"""Reads the processor's flags for floating-point errors, which stay set until they are cleared.

Each thread has its own. NumPy clears them before each of its operations.
"""

import ctypes
import math
import operator
import sys
from collections.abc import Callable

from flattape_kernels.cpu import IS_COMPILED

# These functions are too short for releasing the GIL to pay.
C_LIBRARY = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
clear, test = C_LIBRARY.feclearexcept, C_LIBRARY.fetestexcept


def _set_by(operation: Callable[[float, float], float], x: float, y: float) -> int:
    """Return the flags that an operation sets, since their values vary with the platform."""
    clear(-1)
    operation(x, y)
    return test(-1)


_INEXACT = _set_by(operator.truediv, 1.0, 3.0)
INVALID = _set_by(operator.sub, math.inf, math.inf)
OVERFLOW = _set_by(operator.mul, 1e300, 1e300) & ~_INEXACT
UNDERFLOW = _set_by(operator.mul, 1e-300, 1e-300) & ~_INEXACT
OUT_OF_RANGE = OVERFLOW | UNDERFLOW
_ASSUMED = 0 if IS_COMPILED else OUT_OF_RANGE  # kernels that run as Python compute with NumPy


def take_range_flags() -> int:
    """Return which of `OVERFLOW` and `UNDERFLOW` have been set since the last call."""
    if found := test(OUT_OF_RANGE):
        clear(found)
    return found | _ASSUMED
