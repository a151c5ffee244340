"""Finds the *floor* of a thread's stack: the lowest address that a recursion in a twin may reach.

Each thread keeps its floor in Python's thread-specific storage, which compiled code can read
without the GIL.
"""

import ctypes
import sys
from ctypes import byref, c_size_t, c_void_p

from flattape.native.llvm import machine

KEY, READ = (
    "flattape_floor_key",
    "PyThread_tss_get",
)  # READ(KEY) is the floor, or 0 if not yet known
_RESERVE = 256 << 10  # bytes, for the innermost callees and for Python when a twin calls it

_key = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p)(("PyThread_tss_create", ctypes.pythonapi))(_key)
_write = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p, c_void_p)(("PyThread_tss_set", ctypes.pythonapi))
machine.add_symbol(KEY, _key)


def find_floor(position: int) -> int:
    """Return and keep the floor of this thread's stack, or 0 if `position` is in another stack."""
    low, size = _extent()
    if not low <= position < low + size:
        return 0
    floor = low + min(_RESERVE, size // 4)
    _write(_key, floor)
    return floor


def _extent() -> tuple[int, int]:
    """Return the lowest address and the size of this thread's stack, or zeros if none is told."""
    low, size = c_size_t(), c_size_t()
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetCurrentThreadStackLimits(byref(low), byref(high := c_size_t()))
        return low.value, high.value - low.value
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = c_void_p
    thread = c_void_p(libc.pthread_self())
    if sys.platform == "darwin":
        libc.pthread_get_stackaddr_np.restype = libc.pthread_get_stacksize_np.restype = c_size_t
        length = libc.pthread_get_stacksize_np(thread)
        return libc.pthread_get_stackaddr_np(thread) - length, length
    attributes = (c_size_t * 32)()  # larger than any `pthread_attr_t`
    if hasattr(libc, "pthread_getattr_np") and libc.pthread_getattr_np(thread, attributes) == 0:
        libc.pthread_attr_getstack(attributes, byref(low), byref(size))
        libc.pthread_attr_destroy(attributes)
    return low.value, size.value
