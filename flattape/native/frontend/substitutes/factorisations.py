"""Replaces the solvers and factorisations of Numba's `np.linalg`.

Numba's own version runs first, on values, and gives the results or the error. The derivatives
then come from a small elimination that is recorded, or from a block.
"""

import numpy as np
from numba.core import types
from numba.np import linalg

from flattape.native.frontend.detaching import without_derivative as values_of
from flattape.native.frontend.probes import may_be_active
from flattape.native.frontend.substitutes.common import (
    MOST_TERMS,
    Implementation,
    are_words,
    attach_to,
    block_for,
    numbas,
    private,
    substitute,
    with_value,
)
from flattape.native.runtime.routines import Routine

# Derivatives through an elimination lose digits to cancellation after a pivot that is this small.
_SMALLEST_PIVOT = 1e-5


@private
def _eliminate(a: np.ndarray, b: np.ndarray) -> tuple[float, bool]:
    """Make `a` upper triangular in place, and apply the same row operations to `b`.

    Returns the sign of the row swaps, and whether no pivot was too small for accurate derivatives.
    """
    n, sign, largest, smallest = len(a), 1.0, 0.0, np.inf
    for k in range(n):
        best, size = k, 0.0
        for i in range(k, n):
            if abs(values_of(a[i, k])) > size:
                best, size = i, abs(values_of(a[i, k]))
        largest, smallest = max(largest, size), min(smallest, size)
        if best != k:
            sign = -sign
            for j in range(k, n):
                a[k, j], a[best, j] = a[best, j], a[k, j]
            for j in range(b.shape[1]):
                b[k, j], b[best, j] = b[best, j], b[k, j]
        for i in range(k + 1, n if size else 0):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= factor * a[k, j]
            for j in range(b.shape[1]):
                b[i, j] -= factor * b[k, j]
    return sign, smallest > _SMALLEST_PIVOT * largest


@private
def _solve_in_place(a: np.ndarray, b: np.ndarray) -> None:
    """Overwrite `b` with the solution of `a @ x = b`. This spoils `a`."""
    _eliminate(a, b)
    for i in range(len(a) - 1, -1, -1):
        for j in range(b.shape[1]):
            rest = b[i, j]
            for k in range(i + 1, len(a)):
                rest -= a[i, k] * b[k, j]
            b[i, j] = rest / a[i, i]


@private
def _is_large(n: int, columns: int) -> bool:
    """Say whether an elimination of order `n`, with so many right-hand sides, calls for a block."""
    return n * n * (n // 3 + columns) > MOST_TERMS


@substitute(np.linalg.solve)
def _solve(a: types.Type, b: types.Type) -> Implementation | None:
    if not are_words(a, b):
        return None
    plain, (has_block, block) = numbas(linalg.solve_impl, a, b), block_for(a, b)

    def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        x = plain(values_of(a), values_of(b))
        if x.size and may_be_active((a, b)):
            if has_block and _is_large(len(a), b.size // len(b)):
                block(Routine.solve.value, (a, b), (x,))
            else:
                composed = b.copy()
                _solve_in_place(a.copy(), composed.reshape(len(b), -1))
                attach_to(x, composed)
        return x

    return solve


@substitute(np.linalg.inv)
def _inv(a: types.Type) -> Implementation | None:
    if not are_words(a):
        return None
    plain, (has_block, block) = numbas(linalg.inv_impl, a), block_for(a)

    def inv(a: np.ndarray) -> np.ndarray:
        inverse = plain(values_of(a))
        if may_be_active(a):
            if has_block and _is_large(len(a), len(a)):
                block(Routine.inv.value, (a,), (inverse,))
            else:
                composed = np.zeros(a.shape, a.dtype)
                for i in range(len(a)):
                    composed[i, i] = 1.0
                _solve_in_place(a.copy(), composed)
                attach_to(inverse, composed)
        return inverse

    return inv


@substitute(np.linalg.cholesky)
def _cholesky(a: types.Type) -> Implementation | None:
    if not are_words(a):
        return None
    plain, (has_block, block) = numbas(linalg.cho_impl, a), block_for(a)

    def cholesky(a: np.ndarray) -> np.ndarray:
        factor = plain(values_of(a))
        if may_be_active(a):
            if has_block and len(a) ** 3 // 6 > MOST_TERMS:
                block(Routine.cholesky.value, (a,), (factor,))
                return factor
            for i in range(len(a)):
                for j in range(i + 1):
                    rest = a[i, j]
                    for k in range(j):
                        rest -= factor[i, k] * np.conj(factor[j, k])
                    composed = np.sqrt(rest.real) if i == j else rest / factor[j, j].real
                    factor[i, j] = with_value(composed, factor[i, j])
        return factor

    return cholesky


@substitute(np.linalg.slogdet)
def _slogdet(a: types.Type) -> Implementation | None:
    if not are_words(a):
        return None
    plain, (has_block, block) = numbas(linalg.slogdet_impl, a), block_for(a)

    def slogdet(a: np.ndarray) -> tuple[float | complex, float]:
        sign, logarithm = plain(values_of(a))
        if not may_be_active(a):
            return sign, logarithm
        if sign and not (has_block and _is_large(len(a), 0)):
            upper, composed = a.copy(), 0.0
            phase = a.dtype.type(_eliminate(upper, np.empty((len(a), 0), a.dtype))[0])
            for i in range(len(a)):
                composed += np.log(abs(upper[i, i]))
                phase *= 1.0 if has_block else upper[i, i] / abs(upper[i, i])
            if composed > -np.inf:
                return with_value(phase, sign), with_value(composed, logarithm)
        out = np.empty(1)
        block(Routine.slogdet.value, (a,), (out,))
        return sign, with_value(out[0], logarithm)

    return slogdet


@substitute(np.linalg.det)
def _det(a: types.Type) -> Implementation | None:
    """Differentiate `det` as the product of the pivots, or as a block where that is not safe.

    Numba's version is the exponential of `slogdet`, which has no slope at a singular matrix.
    """
    if not are_words(a):
        return None
    plain, (has_block, block) = numbas(linalg.det_impl, a), block_for(a)

    def det(a: np.ndarray) -> float | complex:
        value = plain(values_of(a))
        if not may_be_active(a):
            return value
        if not (has_block and _is_large(len(a), 0)):
            upper = a.copy()
            sign, is_safe = _eliminate(upper, np.empty((len(a), 0), a.dtype))
            composed = a.dtype.type(sign)
            for i in range(len(a)):
                composed *= upper[i, i]
            if is_safe and 1e-290 < abs(values_of(composed)) < 1e290:
                return with_value(composed, value)
        out = np.empty(1)
        block(Routine.det.value, (a,), (out,))
        return with_value(out[0], value)

    return det
