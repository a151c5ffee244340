"""Differentiates Cholesky factors, and solves with them."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call, Compute
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.linalg.common import at_least_2d
from flattape.eager.linalg.entries import LOWER, Symmetric, diagonal_of, triangle, with_diagonal
from flattape.eager.linalg.solve import Solve, triangular_solve
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real
from flattape.eager.values.stand_in import RealArray

_LARGEST_WHOLE = 128


def _half_lower(matrix: RealArray) -> RealArray:
    """Return the lower triangle, with half the diagonal."""
    return with_diagonal(LOWER.expand(matrix), 0.5 * diagonal_of(matrix))


def _lower_of_product(p: RealArray, q: RealArray) -> RealArray:
    """Compute `p.T @ q` of lower triangles on and below the diagonal, in a third of the work."""
    size = p.shape[-1]
    if size <= _LARGEST_WHOLE:
        return product(p.mT, q)
    head, tail = slice(size // 2), slice(size // 2, None)
    beside = product(p[..., tail, :].mT, q[..., tail, head])
    first = beside[..., head, :] + _lower_of_product(p[..., head, head], q[..., head, head])
    below, last = beside[..., tail, :], _lower_of_product(p[..., tail, tail], q[..., tail, tail])
    return np.block([[first, np.zeros(below.mT.shape)], [below, last]])


def _pulled_back(factor: RealArray, cotangent: RealArray) -> RealArray:
    """Return the symmetric matrix whose `_half_lower` is the operand's cotangent.

    Undoing the factor by halves would be less work, but is not stable.
    """
    inner = _half_lower(_lower_of_product(factor, LOWER.expand(cotangent)))
    half = triangular_solve(factor, inner, lower=True, transposed=True)
    whole = triangular_solve(factor, half.mT, lower=True, transposed=True)
    return whole + whole.mT


class _Cholesky(BlockOp):
    """The Cholesky factor, with derivatives written for a lower one. An upper is transposed."""

    is_transparent = True
    unneeded = (0,)

    def __init__(self, compute: Compute, lower: bool, keeps_rest: bool = False) -> None:
        """Set `keeps_rest` if the result's other triangle is the operand's and not zero."""
        super().__init__(compute)
        self._lower, self._keeps_rest = bool(lower), keeps_rest

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        factor, cotangent = self._factor(call), self._as_lower(cotangent)
        return [self._result(_half_lower(_pulled_back(factor, cotangent)), cotangent)]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        factor, da = self._factor(call), self._as_lower(da)
        half = triangular_solve(factor, Symmetric(lower=True).expand(da), lower=True)
        inner = _half_lower(triangular_solve(factor, half.mT, lower=True))
        return [self._result(product(factor, inner), da)]

    def _as_lower(self, matrix: RealArray) -> RealArray:
        return matrix if self._lower else matrix.mT

    def _factor(self, call: Call) -> RealArray:
        factor = self._as_lower(call.results[0])
        return LOWER.expand(factor) if self._keeps_rest else factor

    def _result(self, derivative: RealArray, seed: RealArray) -> RealArray:
        return self._as_lower(LOWER.expand(derivative, seed) if self._keeps_rest else derivative)


@rule(np.linalg.cholesky)
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> RealArray:
    return _Cholesky(partial(np.linalg.cholesky, upper=upper), not upper)(a)


@rule(scipy.linalg.cholesky)
def _scipy_cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> RealArray:
    compute = partial(scipy.linalg.cholesky, lower=lower, check_finite=check_finite)
    return _Cholesky(compute, lower)(at_least_2d(a))


@cache
def _cho_factor_keeps_rest() -> bool:
    """Say whether SciPy leaves the other triangle as it was. After 1.17 it clears it."""
    return bool(scipy.linalg.cho_factor(np.array([[4.0, 0.0], [1.0, 4.0]]))[0][1, 0])


@rule(scipy.linalg.cho_factor)
def _cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Sequence[object]:
    pairs = []

    def compute(a: np.ndarray) -> np.ndarray:
        pairs.append(scipy.linalg.cho_factor(a, lower, False, check_finite))
        return pairs[0][0]

    factor = _Cholesky(compute, lower, _cho_factor_keeps_rest())(at_least_2d(a))
    return type(pairs[0])([factor, pairs[0][1]])


class _CholeskySolve(Solve):
    """Solves with `L @ L.T`, for the lower triangle `L` of `a`, or its upper one transposed."""

    def __init__(self, compute: Compute, is_vector: bool, lower: bool) -> None:
        super().__init__(compute, is_vector)
        self._lower = lower

    def solve(self, a: RealArray, b: RealArray, transposed: bool) -> RealArray:
        half = triangular_solve(a, b, self._lower, transposed=not self._lower)
        return triangular_solve(a, half, self._lower, transposed=self._lower)

    def change(self, a: RealArray, da: RealArray, x: RealArray) -> RealArray:
        factor, tangent = self._factor(a), self._factor(da)
        return product(tangent, product(factor.mT, x)) + product(factor, product(tangent.mT, x))

    def collect(self, a: RealArray, y: RealArray, x: RealArray) -> RealArray:
        left = np.concatenate([y, x], axis=-1)
        right = product(np.concatenate([x, y], axis=-1).mT, self._factor(a))
        return triangle(self._lower).expand(
            product(left, right) if self._lower else product(right.mT, left.mT)
        )

    def _factor(self, a: RealArray) -> RealArray:
        factor = triangle(self._lower).expand(a)
        return factor if self._lower else factor.mT


@rule(scipy.linalg.cho_solve)
def _cho_solve(
    c_and_lower: Sequence[Any], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> RealArray:
    factor, lower = c_and_lower

    def compute(factor: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve((factor, lower), b, False, check_finite)

    b = as_real(b)
    return _CholeskySolve(compute, np.ndim(b) == 1, bool(np.all(lower)))(factor, b)
