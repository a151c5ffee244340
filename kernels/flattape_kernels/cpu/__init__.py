"""Numba kernels. Indices are unsigned, which spares Numba's fix-up of negative ones."""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

from numba import njit
from numba.core.caching import IndexDataCacheFile


class _NamedByKey(IndexDataCacheFile):
    """Numba numbers a function's files in turn. Two processes can then take the same number for
    different argument types, and leave an index that points to the wrong machine code.
    """

    def save(self, key: Any, data: Any) -> None:
        name = self._data_name(int.from_bytes(sha256(repr(key).encode()).digest()[:8]))
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


def kernel(function: Callable[..., Any], **more: Any) -> Any:
    """Compile `function` to run without the GIL, cached on disk wherever that is possible."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    options |= more
    try:
        compiled = njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return njit(**options)(function)
    if hasattr(compiled, "_cache"):  # not so under NUMBA_DISABLE_JIT
        compiled._cache._cache_file.__class__ = _NamedByKey
    return compiled


def bare(**more: Any) -> Callable[..., Any]:
    """For a kernel that allocates nothing, and so need not count references to its arrays."""
    options: dict[str, Any] = {"_nrt": False, "fastmath": False} | more
    return partial(kernel, **options)


inlined = njit(inline="always")  # for a helper whose call would cost more than its work
