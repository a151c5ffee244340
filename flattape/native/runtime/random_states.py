"""The states of Numba's own generators in this thread."""

import ctypes

from numba import _helperlib

_BYTES = 2516


def get() -> list[bytes]:
    return [ctypes.string_at(address, _BYTES) for address in _addresses()]


def put(states: list[bytes]) -> None:
    for address, state in zip(_addresses(), states, strict=True):
        ctypes.memmove(address, state, _BYTES)


def _addresses() -> tuple[int, int]:
    return _helperlib.rnd_get_np_state_ptr(), _helperlib.rnd_get_py_state_ptr()
