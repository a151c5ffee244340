"""Notices that C code has read a handle through a pointer that it kept, which no search can see.

A handle is a signalling NaN, so any arithmetic or comparison on it sets the processor's flag for
invalid operations.
"""

import ctypes
import math
import sys
from functools import cache

from flattape.eager.values.borrowed import loans
from flattape.errors import LostDerivativeError, describe, qualified_name_of
from flattape.introspect.search import hides_handles
from flattape.lifting.bytecode.tables import Callee
from flattape.tape.recording import refused, running
from flattape.tape.words import TAG_MASK, tags_in_use, to_bits

__tracebackhide__ = True


@cache
def _flags() -> tuple[Callee, Callee, int]:
    """Return C's functions to clear and to test flags, and `FE_INVALID`, whose value varies."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    clear, test, infinity = library.feclearexcept, library.fetestexcept, math.inf
    clear(-1)
    infinity -= infinity
    return clear, test, test(-1)


def call_watched(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Call a function of a C library, and raise if it may have used or returned a handle."""
    clear, test, invalid = _flags()
    clear(invalid)
    result = function(*args, **kwargs)
    is_suspect = test(invalid) or (
        type(result) is float and to_bits(result) & TAG_MASK in tags_in_use
    )
    if is_suspect and running.get() and hides_handles([x.array() for x in loans.copy().values()]):
        cause = (
            f"{qualified_name_of(function)} met a NaN, and may have read it through a pointer that "
            "it keeps to a plain array that holds traced values."
        )
        fix = (
            "Give C code a derivative with custom_vjp. If it does not read that array, call it "
            "before the store, or build the array in one step, with np.array or np.stack."
        )
        raise refused(LostDerivativeError(describe(cause, fix)))
    return result
