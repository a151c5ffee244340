"""Notices that C code has read a handle through a pointer that it kept, which no search can see.

A handle is a signalling NaN, so any arithmetic or comparison on it sets the processor's flag for
invalid operations. A copy does not, so the call's arguments and result are searched too.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from flattape.eager.values.addresses import is_raw
from flattape.eager.values.borrowed import borrower, loans
from flattape.errors import LostDerivativeError, describe, qualified_name_of
from flattape.introspect.search import hides_handles, is_long
from flattape.lifting.bytecode.tables import Callee
from flattape.tape import float_flags
from flattape.tape.recording import refused, running
from flattape.tape.words import TAG_MASK, tags_in_use, to_bits

__tracebackhide__ = True


def _count_handles(items: Iterable[Any]) -> int:
    """Count the handles in the floats, arrays and C buffers among `items`, or in short lists."""
    count, tags = 0, list(tags_in_use)
    for item in items:
        if type(item) in (float, np.float64):
            count += to_bits(item) & TAG_MASK in tags
        elif type(item) in (tuple, list) and not is_long(item):
            count += _count_handles(x for x in item if type(x) not in (tuple, list))
        elif type(item) is np.ndarray:
            if item.dtype == np.float64 and not borrower(item):
                bits = item[np.isnan(item)].view(np.int64)
                count += np.count_nonzero(np.isin(bits & TAG_MASK, tags)) if bits.size else 0
        elif is_raw(type(item)):
            count += _count_handles(_memory_behind(item))
    return count


def _memory_behind(item: Any) -> list[object]:
    """Return the array that an object of ctypes lies in or was made from, if there is one."""
    item = getattr(item, "_obj", item)  # the result of `byref`
    if (array := getattr(item, "_arr", None)) is not None:
        return [array]
    with suppress(TypeError, ValueError):
        return [np.frombuffer(item)]
    return []


def call_watched(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Call C code, and raise if it may have used a handle, or has copied or returned one."""
    given = *args, *kwargs.values()
    before = _count_handles(given)  # an array from np.empty may have old ones
    float_flags.clear(float_flags.INVALID)
    result = function(*args, **kwargs)
    is_invalid = float_flags.test(float_flags.INVALID)
    may_have_read = is_invalid or _count_handles([result]) or _count_handles(given) > before
    if (
        may_have_read
        and running.get()
        and hides_handles([x.array() for x in loans.copy().values()])
    ):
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
