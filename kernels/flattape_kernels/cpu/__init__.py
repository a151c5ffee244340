"""Holds the Numba kernels that write, sweep and search a tape, and the decorators for them.

Start with `sweeps`, then `append`. `plain_sweep` and `runs` are their faster special cases, and
`replay` works on graphs and not on tapes. Indices are unsigned, which spares Numba's fix-up of
negative ones.
"""

from collections.abc import Callable, Hashable
from functools import partial
from hashlib import sha256
from typing import Any

from numba import njit
from numba.core.caching import IndexDataCacheFile
from numba.core.dispatcher import Dispatcher


class _NamedByKey(IndexDataCacheFile):
    """Numba's cache of a function, with each file named by a hash of its key.

    Numba numbers the files in turn. Two processes can then take the same number for different
    argument types, and leave an index that points to the wrong machine code.
    """

    def save(self, key: Hashable, data: object) -> None:
        name = self._data_name(int.from_bytes(sha256(repr(key).encode()).digest()[:8]))
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


def kernel(function: Callable[..., object], **more: object) -> Dispatcher:
    """Compile `function` to run without the GIL, cached on disk wherever that is possible."""
    options: dict[str, object] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    options |= more
    try:
        compiled = njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return njit(**options)(function)
    if hasattr(compiled, "_cache"):  # not so under NUMBA_DISABLE_JIT
        compiled._cache._cache_file.__class__ = _NamedByKey
    return compiled


def bare(**more: object) -> Callable[[Callable[..., object]], Dispatcher]:
    """Return a decorator for a kernel that allocates nothing, and so need not count references.

    Unless `more` says otherwise, such a kernel does not fuse multiplications with additions.
    """
    options: dict[str, Any] = {"_nrt": False, "fastmath": False} | more
    return partial(kernel, **options)


inlined = njit(inline="always")  # for a helper whose call would cost more than its work
