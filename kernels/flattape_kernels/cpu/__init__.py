"""Numba kernels. Indices are unsigned, which spares Numba's fix-up of negative ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any], **more: Any) -> Any:
    """Compile `function` to run without the GIL, cached on disk wherever that is possible."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    options |= more
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return njit(**options)(function)


def bare(**more: Any) -> Callable[..., Any]:
    """For a kernel that allocates nothing, and so need not count references to its arrays."""
    options: dict[str, Any] = {"_nrt": False, "fastmath": False} | more
    return partial(kernel, **options)


inlined = njit(inline="always")  # for a helper whose call would cost more than its work
