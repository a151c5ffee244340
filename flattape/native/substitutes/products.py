"""`np.dot`, `@`, `np.vdot` and the length of a vector."""

import operator
import warnings
from typing import Any

import numpy as np
from numba.core import types
from numba.core.errors import NumbaPerformanceWarning
from numba.np import linalg

from flattape.native.detaching import without_derivative
from flattape.native.routines import Routine
from flattape.native.substitutes.common import (
    MOST_TERMS,
    are_words,
    may_be_active,
    numbas,
    private,
    record_block,
    substitute,
)

_TINY = 64  # terms, up to which loops beat BLAS even on passive numbers


@private
def _inner(a: Any, b: Any) -> Any:
    total = a.dtype.type(0)
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@private
def _vector_matrix(a: Any, b: Any) -> Any:
    return _matrix_vector(b.T, a)


@private
def _matrix_vector(a: Any, b: Any) -> Any:
    out = np.empty(a.shape[0], a.dtype)
    for i in range(a.shape[0]):
        out[i] = _inner(a[i], b)
    return out


@private
def _matrix_matrix(a: Any, b: Any) -> Any:
    out = np.empty((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            out[i, j] = _inner(a[i], b[:, j])
    return out


_BY_LOOPS = {(1, 1): _inner, (1, 2): _vector_matrix, (2, 1): _matrix_vector, (2, 2): _matrix_matrix}


def _quietly(choose: Any, *kinds: Any) -> Any:
    with warnings.catch_warnings():  # the plain function gives this advice
        warnings.simplefilter("ignore", NumbaPerformanceWarning)
        return numbas(choose, *kinds)


@substitute(np.dot, operator.matmul)
def _product(a: Any, b: Any) -> Any:
    if not (are_words(a, b) and a.dtype == b.dtype and (a.ndim, b.ndim) in _BY_LOOPS):
        return None
    by_loops, by_blas = _BY_LOOPS[a.ndim, b.ndim], _quietly(linalg.dot_2, a, b)

    def of_any_size(a: Any, b: Any) -> Any:
        if a.shape[-1] == len(b) and (a.size * b.size <= _TINY**2 or may_be_active((a, b))):
            return by_loops(a, b)
        return by_blas(a, b)  # which also raises Numba's errors

    def perhaps_as_block(a: Any, b: Any) -> Any:
        terms = a.size * (b.size // max(len(b), 1))
        if a.shape[-1] != len(b) or (terms > _TINY and not may_be_active((a, b))):
            return by_blas(a, b)
        if terms <= MOST_TERMS:
            return by_loops(a, b)
        out = np.empty(a.shape[:-1] + b.shape[1:])
        record_block(Routine.matmul.value, (a, b), (out,))
        return out

    return perhaps_as_block if a.dtype == types.float64 and a.ndim + b.ndim > 2 else of_any_size


@substitute(np.dot)
def _product_into(a: Any, b: Any, out: Any) -> Any:
    if not are_words(a, b, out):
        return None
    by_blas = _quietly(linalg.dot_3, a, b, out)

    def product_into(a: Any, b: Any, out: Any) -> Any:
        fits = a.shape[-1] == len(b) and out.shape == a.shape[:-1] + b.shape[1:]
        if not (fits and may_be_active((a, b))):
            return by_blas(a, b, out)
        out[...] = np.dot(a, b)
        return out

    return product_into


@substitute(np.vdot)
def _conjugate_product(a: Any, b: Any) -> Any:
    is_known = are_words(a, b) and a.ndim == b.ndim == 1
    return (lambda a, b: np.dot(np.conj(a), b)) if is_known else None


@substitute(linalg._oneD_norm_2)
def _length(a: Any) -> Any:
    def length(a: Any) -> float:
        largest, total = 0.0, 0.0
        for entry in a:
            largest = max(largest, abs(without_derivative(entry)))
        scale = largest if 0.0 < largest < np.inf and not 1e-140 < largest < 1e140 else 1.0
        for entry in a:
            scaled = entry / scale
            total += (scaled * np.conj(scaled)).real
        return scale * np.sqrt(total)

    return length if are_words(a) else None
