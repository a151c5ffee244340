"""Replaces the eigenvalues, singular values, QR and least squares of Numba's `np.linalg`.

Numba's own version runs first, on values, and gives the results or the error. The derivatives then
come from a block or, for a small `eigh`, from one recorded step of refinement.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numba.np import linalg

from flattape.native.frontend.detaching import without_derivative as values_of
from flattape.native.frontend.probes import for_outer, may_be_active
from flattape.native.frontend.substitutes.common import (
    MOST_TERMS,
    Arrays,
    Implementation,
    Overload,
    are_real,
    attach_to,
    numbas,
    private,
    record_block,
    substitute,
    with_value,
)
from flattape.native.runtime.routines import Routine

_SMALLEST_GAP = 1e-6  # between eigenvalues, as a share of the largest; the block deals with ties


@private
def _can_refine(a: np.ndarray, values: np.ndarray) -> bool:
    """Say whether one step of refinement can give the derivatives of `eigh`, in place of a block.

    The matrix must be small, its eigenvalues apart, and no outer level may be active in it, because
    the step has the right first derivatives but no higher ones.
    """
    is_easy, scale = len(a) ** 4 // 4 <= MOST_TERMS, max(-values[0], values[-1])
    for i in range(len(a) if is_easy else 0):
        is_easy &= i == 0 or values[i] - values[i - 1] > _SMALLEST_GAP * scale
        for j in range(i + 1):
            is_easy &= not may_be_active(for_outer(a[i, j]))
    return is_easy


@private
def _coupling(a: np.ndarray, vectors: np.ndarray, i: int, j: int) -> float:
    """Return the entry `[i, j]` of `vectors.T @ a @ vectors`, from the lower triangle of `a`."""
    total = 0.0
    for p in range(len(a)):
        total += a[p, p] * (vectors[p, i] * vectors[p, j])
        for q in range(p):
            total += a[p, q] * (vectors[p, i] * vectors[q, j] + vectors[q, i] * vectors[p, j])
    return total


@substitute(np.linalg.eigh)
def _eigh(a: types.Type) -> Implementation | None:
    def eigh(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = plain(values_of(a))
        if not may_be_active(a):
            return values, vectors
        if not _can_refine(a, values):
            record_block(Routine.eigh.value, (a,), (values, vectors))
            return values, vectors
        refined = vectors.copy()
        for i in range(len(a)):
            for j in range(i):
                angle = _coupling(a, vectors, i, j) / (values[j] - values[i])
                for k in range(len(a)):
                    refined[k, j] += angle * vectors[k, i]
                    refined[k, i] -= angle * vectors[k, j]
        for i in range(len(a)):
            values[i] = with_value(_coupling(a, vectors, i, i), values[i])
        attach_to(vectors, refined)
        return values, vectors

    plain: Any = are_real(a) and numbas(linalg.eigh_impl, a)
    return eigh if plain else None


@substitute(np.linalg.eigvalsh)
def _eigvalsh(a: types.Type) -> Implementation | None:
    def eigvalsh(a: np.ndarray) -> np.ndarray:
        values = plain(values_of(a))
        if may_be_active(a):
            attach_to(values, np.linalg.eigh(a)[0])
        return values

    plain: Any = are_real(a) and numbas(linalg.eigvalsh_impl, a)
    return eigvalsh if plain else None


def _as_block(
    routine: Routine, function: Callable[..., object], choose: Overload, is_tuple: bool = False
) -> None:
    """Register a substitute that records `function`, of one real matrix, as a block.

    Its result is an array or, with `is_tuple`, a tuple of arrays.
    """
    number, as_tuple = routine.value, private(lambda x: x) if is_tuple else private(lambda x: (x,))

    @substitute(function)
    def _(a: types.Type) -> Implementation | None:
        def with_block(a: np.ndarray) -> np.ndarray | Arrays:
            result = plain(values_of(a))
            if may_be_active(a):
                record_block(number, (a,), as_tuple(result))
            return result

        plain: Any = are_real(a) and numbas(choose, a)
        return with_block if plain else None


_as_block(Routine.qr, np.linalg.qr, linalg.qr_impl, is_tuple=True)
_as_block(Routine.svdvals, linalg._compute_singular_values, linalg._compute_singular_values_impl)


@substitute(np.linalg.svd)
def _svd(a: types.Type, full_matrices: types.Type | int = 1) -> Implementation | None:
    def svd(a: np.ndarray, full_matrices: int = 1) -> Arrays:
        result = plain(values_of(a), full_matrices)
        if may_be_active(a):
            record_block(Routine.svd.value, (a, np.full(1, 1.0 if full_matrices else 0.0)), result)
        return result

    plain: Any = are_real(a) and numbas(linalg.svd_impl, a, full_matrices)
    return svd if plain else None


@substitute(np.linalg.pinv)
def _pinv(a: types.Type, rcond: types.Type | float = 1e-15) -> Implementation | None:
    def pinv(a: np.ndarray, rcond: float = 1e-15) -> np.ndarray:
        result = plain(values_of(a), values_of(rcond))
        if may_be_active(a):
            record_block(Routine.pinv.value, (a, np.full(1, float(values_of(rcond)))), (result,))
        return result

    plain: Any = are_real(a) and numbas(linalg.pinv_impl, a, rcond)
    return pinv if plain else None


@substitute(np.linalg.lstsq)
def _lstsq(a: types.Type, b: types.Type, rcond: types.Type | float = -1.0) -> Implementation | None:
    def lstsq(
        a: np.ndarray, b: np.ndarray, rcond: float = -1.0
    ) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
        x, residuals, rank, sizes = plain(values_of(a), values_of(b), values_of(rcond))
        if may_be_active((a, b)):
            operands = a, b, np.full(1, float(values_of(rcond)))
            record_block(Routine.lstsq.value, operands, (x, residuals, np.empty(0), sizes))
        return x, residuals, rank, sizes

    plain: Any = are_real(a, b) and numbas(linalg.lstsq_impl, a, b, rcond)
    return lstsq if plain else None
