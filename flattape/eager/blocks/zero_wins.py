"""Multiplies plain matrices so that zero times inf or NaN is zero, as it is along edges."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from flattape.ops.op import PlainReal
from flattape_kernels.cpu.blocks import any_nan

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

    Sparse: TypeAlias = sparray | spmatrix
    Matrix: TypeAlias = np.ndarray | Sparse

_Entrywise = Callable[[np.ndarray], np.ndarray]


def matmul(a: "Matrix", b: "Matrix") -> Any:
    """Return `a @ b`, where either may be sparse. Floating-point warnings must be off."""
    if a.ndim == b.ndim == 2 and a.shape[1] == 1 and type(a) is type(b) is np.ndarray:
        result = a * b  # matmul does not send an outer product to BLAS
    else:
        result = a @ b
    return _carefully(a, b) if any_nan(result.ravel("K")) else result


def _carefully(a: "Matrix", b: "Matrix") -> PlainReal:
    """Sum the finite terms by one product, and find where the others land by products of masks."""

    def meet(left: _Entrywise, right: _Entrywise) -> "np.ndarray | np.bool_ | bool":
        p, q = _entrywise(a, left), _entrywise(b, right)
        return p @ q > 0 if p.sum() and q.sum() else False

    def finite(x: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(x), x, 0.0)

    def infinite_terms(sign: float) -> np.ndarray:
        found = meet(np.isposinf, lambda x: sign * x > 0)
        found = found | meet(np.isneginf, lambda x: sign * x < 0)
        found = found | meet(lambda x: sign * x > 0, np.isposinf)
        found = found | meet(lambda x: sign * x < 0, np.isneginf)
        return np.where(found, sign * np.inf, 0.0)

    result = _entrywise(a, finite) @ _entrywise(b, finite)
    has_nan = meet(np.isnan, lambda x: x != 0) | meet(lambda x: x != 0, np.isnan)
    return np.where(has_nan, np.nan, result + infinite_terms(1.0) + infinite_terms(-1.0))[()]


def _entrywise(matrix: "Matrix", function: _Entrywise) -> "Matrix":
    """Apply `function`, which must take zero to zero, to a dense or sparse matrix's entries."""
    if isinstance(matrix, np.ndarray):
        return function(matrix).astype(np.float64, copy=False)
    mapped = matrix.copy()
    mapped.data = _entrywise(matrix.data, function)
    return mapped
