"""Finds the raw addresses in the objects of ctypes, cffi and PyTorch, which may hide an array."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

_CFFI = "_cffi_backend"
RAW_MODULES = ("ctypes", "_ctypes", _CFFI)  # their functions take an integer for a pointer
_DATA: type = ctypes.c_int.__mro__[-2]  # the base of all the types of ctypes
_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_NO_POINTERS = (ctypes.c_double, ctypes.c_float, ctypes.c_int, ctypes.c_char, ctypes.c_ubyte)


def is_raw(cls: type) -> bool:
    """Say whether a class is one of those with which ctypes and cffi reach C's memory and code."""
    return issubclass(cls, (_DATA, _REFERENCE, ctypes.CDLL)) or cls.__module__ == _CFFI


def addresses_in(item: Any) -> list[int]:
    """Return where a C value or a tensor lies, and what it may point to. Other objects give []."""
    cls = type(item)
    if cls is _REFERENCE:
        return addresses_in(item._obj)
    if issubclass(cls, _DATA):
        start, count = ctypes.addressof(item), ctypes.sizeof(item) // 8
        if issubclass(cls, ctypes.Array) and item._type_ in _NO_POINTERS:
            return [start]
        return [start, *np.frombuffer(ctypes.string_at(start, 8 * count), np.uintp).tolist()]
    with suppress(Exception):  # it has no address, as a C number or a sparse tensor
        if cls.__module__ == _CFFI and isinstance(item, _ffi().CData):
            is_whole = _ffi().typeof(item).kind in ("struct", "union")
            return [int(_ffi().cast("uintptr_t", _ffi().addressof(item) if is_whole else item))]
        if hasattr(cls, "data_ptr") and hasattr(cls, "untyped_storage"):
            return [item.data_ptr()]
    return []


@cache
def _ffi() -> Any:
    return sys.modules[_CFFI].FFI()
