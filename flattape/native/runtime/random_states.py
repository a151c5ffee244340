"""Saves and restores the states of Numba's own random generators in this thread."""

import ctypes

from numba import _helperlib

_BYTES = 2516


def get() -> list[bytes]:
    """Return copies of the states behind compiled code's `np.random` and `random`."""
    return [ctypes.string_at(address, _BYTES) for address in _addresses()]


def put(states: list[bytes]) -> None:
    """Restore the states that `get` returned."""
    for address, state in zip(_addresses(), states, strict=True):
        ctypes.memmove(address, state, _BYTES)


def _addresses() -> tuple[int, int]:
    return _helperlib.rnd_get_np_state_ptr(), _helperlib.rnd_get_py_state_ptr()
