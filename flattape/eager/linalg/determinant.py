"""Differentiates `det` and `slogdet`. A determinant's slopes are the cofactors, even at zero."""

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call, Operands
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.blocks.edges import are_few
from flattape.eager.linalg.common import times
from flattape.eager.linalg.solve import inv
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import append_nodes, plain
from flattape.eager.values.stand_in import Real, RealArray
from flattape.ops.op import PlainReal
from flattape.tape.recording import Recording

# `det * inv` and its derivatives lose about as many digits as the condition number has.
_WORST_CONDITION = 1e5
_SMALLEST_NORMAL = np.finfo(np.float64).tiny


def _cofactors(a: RealArray, determinant: RealArray) -> RealArray:
    """Return the cofactors, from the inverse where that is accurate, and else by slower means."""
    values, size = plain(a), np.abs(plain(determinant))
    is_hard = np.asarray(~((size >= _SMALLEST_NORMAL) & (size < np.inf)))
    identity = np.eye(a.shape[-1])
    try:
        inverse = inv(np.where(is_hard[..., None, None], identity, a) if is_hard.any() else a).mT
    except np.linalg.LinAlgError:  # rounding gave it a zero pivot that the determinant had not
        inverse, is_hard = a, np.ones_like(is_hard)
    # Scaling rows or columns does not change this condition number.
    is_hard |= np.abs(values * plain(inverse)).sum(axis=-1).max(axis=-1) > _WORST_CONDITION
    cofactors = determinant[..., None, None] * inverse
    if is_hard.any():
        cofactors[is_hard] = (_by_singular_values if values is a else _by_minors)(a[is_hard])
    return cofactors


def _by_singular_values(a: np.ndarray) -> np.ndarray:
    """Find plain cofactors from the SVD.

    Rows and columns are scaled first, by powers of two, so that small cofactors are accurate.
    """
    is_finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
    exponents = 0
    for axis in (-1, -2):
        own = np.frexp(np.abs(a).max(axis, keepdims=True))[1]
        a, exponents = np.ldexp(a, -own), exponents + own.sum((-2, -1), keepdims=True) - own
    left, values, right = np.linalg.svd(np.where(is_finite, a, 0.0))
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1.0, values[..., None, :]).prod(axis=-1)
    sign = np.sign(np.linalg.det(left) * np.linalg.det(right))
    scaled = (left * (sign[..., None] * others)[..., None, :]) @ right
    return np.where(is_finite, np.ldexp(scaled, exponents), np.nan)


def _by_minors(a: RealArray) -> RealArray:
    """Find cofactors from the minors, in n**4 of memory.

    Unlike singular vectors, these have derivatives of every order.
    """
    index = np.arange(a.shape[-1])
    others = index[:-1] + (index[:-1] >= index[:, None])
    signs = (-1.0) ** (index + index[:, None])
    return signs * det(a[..., others[:, None, :, None], others[None, :, None, :]])


class _Determinant(BlockOp):
    """The determinant of each matrix. A single small one becomes a node with edges."""

    def slopes(self, call: Call) -> RealArray:
        """Return the derivative of the result in each entry."""
        return _cofactors(call.operands[0], call.results[0])

    def record(self, recording: Recording, opened: Operands) -> Real:
        ((a, place),) = opened
        if recording.outer or not place or len(place.shape) != 2 or not are_few(a.value.size):
            return super().record(recording, opened)
        value = self.compute(a.value)
        with np.errstate(all="ignore"):
            slopes = self.slopes(Call([a.value], [np.asarray(value)], [True]))
        return append_nodes(recording, value, place.nodes().reshape(1, -1), slopes.reshape(1, -1))

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        return [times(cotangent[..., None, None], self.slopes(call))]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        return [np.sum(times(da, self.slopes(call)), axis=(-2, -1))]


class _LogDeterminant(_Determinant):
    """The logarithm of the determinant's size, whose slopes are infinite if that is zero."""

    def slopes(self, call: Call) -> RealArray:
        (a,), is_singular = call.operands, (call.results[0] == -np.inf)[..., None, None]
        if not is_singular.any():
            return inv(a).mT
        regular = inv(np.where(is_singular, np.eye(a.shape[-1]), a)).mT
        return np.where(is_singular, times(np.inf, _cofactors(a, det(a)[...])), regular)


@rule(np.linalg.det)
def det(a: ArrayLike) -> Any:
    return _Determinant(np.linalg.det)(a)


@rule(scipy.linalg.det)
def _scipy_det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Real:
    return _Determinant(partial(scipy.linalg.det, check_finite=check_finite))(a)


@rule(np.linalg.slogdet)
def _slogdet(a: ArrayLike) -> tuple[PlainReal, Real]:
    results = []

    def compute(a: np.ndarray) -> PlainReal:
        results.append(np.linalg.slogdet(a))
        return results[0].logabsdet

    logarithm = _LogDeterminant(compute)(a)
    return results.pop()._replace(logabsdet=logarithm)
