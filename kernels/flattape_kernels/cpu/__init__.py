"""Numba kernels. Indices are unsigned, which spares Numba's fix-up of negative ones."""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` to run without the GIL, cached on disk wherever that is possible."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return njit(**options)(function)


inlined = njit(inline="always")  # for a helper whose call would cost more than its work
