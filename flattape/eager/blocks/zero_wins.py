"""Plain matrix products in which zero times inf or NaN is zero, as it is along edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flattape_kernels.cpu.blocks import any_nan


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, where either may be sparse. Floating-point warnings must be off."""
    if a.ndim == b.ndim == 2 and a.shape[1] == 1 and type(a) is type(b) is np.ndarray:
        result = a * b  # matmul does not send an outer product to BLAS
    else:
        result = a @ b
    return _carefully(a, b) if any_nan(result.ravel("K")) else result


def _carefully(a: Any, b: Any) -> Any:
    """The finite terms by one product, and where the others land by products of masks."""

    def meet(left: Callable[[Any], Any], right: Callable[[Any], Any]) -> Any:
        p, q = _entrywise(a, left), _entrywise(b, right)
        return p @ q > 0 if p.sum() and q.sum() else False

    def finite(x: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(x), x, 0.0)

    def infinite_terms(sign: float) -> Any:
        found = meet(np.isposinf, lambda x: sign * x > 0)
        found = found | meet(np.isneginf, lambda x: sign * x < 0)
        found = found | meet(lambda x: sign * x > 0, np.isposinf)
        found = found | meet(lambda x: sign * x < 0, np.isneginf)
        return np.where(found, sign * np.inf, 0.0)

    result = _entrywise(a, finite) @ _entrywise(b, finite)
    has_nan = meet(np.isnan, lambda x: x != 0) | meet(lambda x: x != 0, np.isnan)
    return np.where(has_nan, np.nan, result + infinite_terms(1.0) + infinite_terms(-1.0))[()]


def _entrywise(matrix: Any, function: Callable[[Any], Any]) -> Any:
    """`function` must take zero to zero."""
    if isinstance(matrix, np.ndarray):
        return function(matrix).astype(np.float64, copy=False)
    mapped = matrix.copy()
    mapped.data = _entrywise(matrix.data, function)
    return mapped
