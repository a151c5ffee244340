"""Replaces Numba's `np.dot`, `@`, `np.vdot` and the length of a vector."""

import operator

import numpy as np
from numba.core import types
from numba.np import linalg

from flattape.native.frontend.detaching import without_derivative
from flattape.native.frontend.probes import may_be_active
from flattape.native.frontend.substitutes.common import (
    MOST_TERMS,
    Implementation,
    are_words,
    block_for,
    numbas,
    private,
    substitute,
)
from flattape.native.runtime.routines import Routine

_TINY = 64  # terms, up to which loops beat BLAS even on passive numbers


@private
def _inner(a: np.ndarray, b: np.ndarray) -> float | complex:
    total = a.dtype.type(0)
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@private
def _vector_matrix(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    _matrix_vector(b.T, a, out)


@private
def _matrix_vector(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(a.shape[0]):
        out[i] = _inner(a[i], b)


@private
def _matrix_matrix(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            out[i, j] = _inner(a[i], b[:, j])


_BY_LOOPS = {(1, 2, 1): _vector_matrix, (2, 1, 1): _matrix_vector, (2, 2, 2): _matrix_matrix}


@substitute(np.dot, operator.matmul)
def _of_vectors(a: types.Type, b: types.Type) -> Implementation | None:
    """Multiply two vectors by a recorded loop, or by BLAS if they are long and passive.

    For matrices, Numba makes room for the result and calls `np.dot(a, b, out)`.
    """
    if not (are_words(a, b) and a.dtype == b.dtype and a.ndim == b.ndim == 1):
        return None
    by_blas = numbas(linalg.dot_2, a, b)

    def of_vectors(a: np.ndarray, b: np.ndarray) -> float | complex:
        if len(a) != len(b):
            return by_blas(without_derivative(a), without_derivative(b))  # it raises
        return _inner(a, b) if len(a) <= _TINY or may_be_active((a, b)) else by_blas(a, b)

    return of_vectors


@substitute(np.dot)
def _into(a: types.Type, b: types.Type, out: types.Type) -> Implementation | None:
    """Multiply into `out`: by loops if small, else by BLAS if passive, or as a block if large."""
    by_loops = are_words(a, b, out) and _BY_LOOPS.get((a.ndim, b.ndim, out.ndim))
    if not (by_loops and a.dtype == b.dtype == out.dtype):
        return None
    by_blas, (has_block, block) = numbas(linalg.dot_3, a, b, out), block_for(a)

    def into(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
        if a.shape[-1] != len(b) or out.shape != a.shape[:-1] + b.shape[1:]:
            by_blas(without_derivative(a), without_derivative(b), without_derivative(out))  # raises
        terms = out.size * len(b)
        if terms > _TINY and not may_be_active((a, b)):
            out.fill(0)  # of any handles, which the handle check before BLAS would find
            return by_blas(a, b, out)
        if has_block and terms > MOST_TERMS:
            block(Routine.matmul.value, (a, b), (out,))
        else:
            by_loops(a, b, out)
        return out

    return into


@substitute(np.vdot)
def _conjugate_product(a: types.Type, b: types.Type) -> Implementation | None:
    is_known = are_words(a, b) and a.ndim == b.ndim == 1
    return (lambda a, b: np.dot(np.conj(a), b)) if is_known else None


@substitute(linalg._oneD_norm_2)
def _length(a: types.Type) -> Implementation | None:
    """Compute a vector's 2-norm by a recorded loop, scaled against overflow and underflow."""

    def length(a: np.ndarray) -> float:
        largest, total = 0.0, 0.0
        for entry in a:
            largest = max(largest, abs(without_derivative(entry)))
        scale = largest if 0.0 < largest < np.inf and not 1e-140 < largest < 1e140 else 1.0
        for entry in a:
            scaled = entry / scale
            total += (scaled * np.conj(scaled)).real
        return scale * np.sqrt(total)

    return length if are_words(a) else None
