"""Saves and restores the states of Numba's own random generators in this thread."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite.ir import IRBuilder, Value
from numba import _helperlib
from numba.core import cgutils

from flattape.native.llvm.emitting import INTEGER

_BYTES = 2516


def get() -> list[bytes]:
    """Return copies of the states behind compiled code's `np.random` and `random`."""
    return [ctypes.string_at(address, _BYTES) for address in _addresses()]


def put(states: list[bytes]) -> None:
    """Restore the states that `get` returned."""
    for address, state in zip(_addresses(), states, strict=True):
        ctypes.memmove(address, state, _BYTES)


def emit_copy(builder: IRBuilder) -> Value:
    """Emit a copy of both states to the stack, and return its address."""
    from numba.cpython.randomimpl import get_state_ptr  # a slow import

    copy = cgutils.alloca_once(builder, cgutils.int8_t, size=2 * _BYTES)
    for i, name in enumerate(("np", "py")):
        target = builder.gep(copy, [INTEGER(i * _BYTES)])
        cgutils.raw_memcpy(builder, target, get_state_ptr(None, builder, name), INTEGER(_BYTES), 1)
    return builder.ptrtoint(copy, INTEGER)


@contextmanager
def as_copied(address: int) -> Iterator[None]:
    """Have the states from `emit_copy` hold within a `with` statement, unless `address` is 0."""
    now = get()
    try:
        put([ctypes.string_at(address + i * _BYTES, _BYTES) for i in range(2)] if address else now)
        yield
    finally:
        put(now)


def _addresses() -> tuple[int, int]:
    return _helperlib.rnd_get_np_state_ptr(), _helperlib.rnd_get_py_state_ptr()
