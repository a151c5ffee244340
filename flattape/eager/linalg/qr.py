"""Differentiates the QR decomposition."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.blocks.stacks import is_seeded
from flattape.eager.linalg.common import EPSILON, no_derivative, refuse_option
from flattape.eager.linalg.entries import STRICTLY_LOWER, UPPER, Symmetric, diagonal_of
from flattape.eager.linalg.solve import triangular_solve
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain
from flattape.eager.values.stand_in import RealArray


def has_dependent_columns(q: RealArray, square: RealArray) -> Any:
    """Say for each member of the stack whether a leading column is in the span of those before."""
    size = np.abs(plain(square))
    return (diagonal_of(size) <= 4 * EPSILON * q.shape[-2] * size.max(axis=-2)).any(axis=-1)


def _padded(matrix: RealArray, like: RealArray, axis: int, filler: float) -> RealArray:
    """Extend `matrix` with `filler` along `axis`, to the shape of `like`."""
    shape = list(like.shape)
    shape[axis] -= matrix.shape[axis]
    return np.concatenate([matrix, np.full(shape, filler)], axis) if shape[axis] else matrix


class _Qr(BlockOp):
    """The QR decomposition.

    `q` and the leading square of `r` depend on as many columns, and the rest of `r` follows.
    """

    def _parts(self, call: Call) -> tuple[int, RealArray, RealArray, RealArray]:
        """Return the count of leading columns, their `q` and `r`, and the other columns."""
        (a,), (q, r) = call.operands, call.results
        count = min(a.shape[-2:])
        return count, q[..., :count], r[..., :count, :count], a[..., count:]

    def pullback(self, call: Call, of_q: RealArray | None, of_r: RealArray | None) -> Derivatives:
        count, q, square, rest = self._parts(call)
        if of_q is not None and is_seeded(of_q[..., count:]).any():
            no_derivative("the further columns of a complete Q", "Use the reduced decomposition.")
        if has_dependent_columns(q, square).any():
            no_derivative("the QR decomposition of dependent columns", "Use svd or lstsq.")
        of_q = np.zeros(q.shape) if of_q is None else of_q[..., :count]
        of_r = UPPER.expand(np.zeros(call.results[1].shape) if of_r is None else of_r)
        of_square, of_rest = of_r[..., :count, :count], of_r[..., :count, count:]
        if rest.size:
            of_q = of_q + product(rest, of_rest.mT)
        inner = Symmetric(lower=True).expand(product(square, of_square.mT) - product(of_q.mT, q))
        leading = triangular_solve(square, (of_q + product(q, inner)).mT, lower=False).mT
        return [np.concatenate([leading, product(q, of_rest)], axis=-1) if rest.size else leading]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        count, q, square, rest = self._parts(call)
        is_deficient = has_dependent_columns(q, square)[..., None, None]
        square = np.where(is_deficient, np.eye(count), square)
        moved = triangular_solve(square, da[..., :count].mT, lower=False, transposed=True).mT
        inner = product(q.mT, moved)
        below = STRICTLY_LOWER.expand(inner)
        upper = UPPER.expand(inner) + below.mT
        dq, dr = moved - product(q, upper), product(upper, square)
        if rest.size:
            d_rest = product(dq.mT, rest) + product(q.mT, da[..., count:])
            dr = np.concatenate([dr, d_rest], axis=-1)
        dq, dr = np.where(is_deficient, np.nan, dq), np.where(is_deficient, np.nan, dr)
        full_q, full_r = call.results
        return _padded(dq, full_q, -1, np.nan), UPPER.expand(_padded(dr, full_r, -2, 0.0))


@rule(np.linalg.qr)
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    if mode == "r":
        return _Qr(np.linalg.qr)(a)[1]
    if mode not in ("reduced", "complete"):
        np.linalg.qr(np.eye(1), mode)  # type: ignore[call-overload]  # NumPy's own error
        refuse_option(f"np.linalg.qr in mode {mode!r}", 'Use "reduced", "complete" or "r".')
    return _Qr(partial(np.linalg.qr, mode=mode))(a)


@rule(scipy.linalg.qr)
def _scipy_qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> RealArray | Sequence[RealArray]:
    if mode == "raw":
        refuse_option("scipy.linalg.qr in mode 'raw'", 'Use "full", "economic" or "r".')
    a, options = as_real(a), {} if lwork is None else {"lwork": lwork}  # deprecated in 1.18
    plain_qr = partial(scipy.linalg.qr, pivoting=pivoting, check_finite=check_finite, **options)
    values = plain(a)
    result = plain_qr(values, mode=mode)
    parts = [result] if isinstance(result, np.ndarray) else list(result)
    if pivoting:
        a = np.take_along_axis(a, parts[-1][..., None, :], axis=-1)
    if mode == "r":
        q = plain_qr(values, mode="economic")[0]  # the derivatives need it
        parts[0] = _Qr(lambda _: (q, parts[0]))(a)[1]
    else:
        parts[:2] = _Qr(lambda _: parts[:2])(a)
    return parts[0] if isinstance(result, np.ndarray) else type(result)(parts)
