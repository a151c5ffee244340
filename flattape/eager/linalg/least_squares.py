"""Differentiates `lstsq` and the pseudo-inverse, at the rank that the plain call found."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.linalg.common import EPSILON, refuse_option
from flattape.eager.linalg.entries import Symmetric
from flattape.eager.linalg.qr import has_dependent_columns, qr
from flattape.eager.linalg.solve import triangular_solve
from flattape.eager.linalg.svd import svd, svdvals
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, innermost, plain, with_value
from flattape.eager.values.stand_in import ArrayOperand, RealArray, RealScalar


class _PseudoInverse(BlockOp):
    """The pseudo-inverse of a tall matrix.

    The other operands are the matrix's plain SVD, and a 1 for each singular value that is kept.
    """

    cores = 2, 2, 1, 2, 1

    def __init__(self) -> None:
        super().__init__(lambda _, u, s, vh, kept: vh.mT * _inverted(s, kept)[..., None, :] @ u.mT)

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        # The map from a change of the matrix to that of the transposed result is its own adjoint.
        return _transposed_change(call, cotangent.mT), None, None, None, None

    def pushforward(self, call: Call, da: RealArray, *_: None) -> Derivatives:
        return [_transposed_change(call, da).mT]


def _inverted(s: RealArray, kept: np.ndarray) -> RealArray:
    return 1.0 / np.where(kept > 0, s, np.inf)


def _transposed_change(call: Call, da: RealArray) -> RealArray:
    """Return the tangent of the transposed pseudo-inverse, given that of the matrix."""
    a, u, s, vh, kept = call.operands
    if innermost([a]) is not None:
        if ((kept > 0) | (s <= 4 * EPSILON * a.shape[-2] * s[..., :1])).all():
            return _change_at_exact_rank(a, call.results[0], da).mT
        u, s, vh = svd(a, full_matrices=False)
    # Only the gaps between a kept and a dropped value enter, so other ties do no harm.
    is_across, inverted = kept[..., :, None] != kept[..., None, :], _inverted(s, kept)
    gaps = np.where(is_across, s[..., None, :] - s[..., :, None], 1.0)
    row, column = inverted[..., None, :], inverted[..., :, None]
    sums = np.where(is_across, s[..., None, :] + s[..., :, None], 1.0)
    of_symmetric = np.where(is_across, (row - column) / gaps, -row * column)
    of_skew = np.where(is_across, (row + column) / sums, row * column)
    moved = product(da, vh.mT)
    inner = product(u.mT, moved)
    change = product(u, 0.5 * ((inner + inner.mT) * of_symmetric + (inner - inner.mT) * of_skew))
    if u.shape[-2] > u.shape[-1]:
        change = change + (moved - product(u, inner)) * row * row
    return product(change, vh)


def _change_at_exact_rank(a: RealArray, p: RealArray, da: RealArray) -> RealArray:
    """Return the tangent of the pseudo-inverse `p`, where the dropped values are zero.

    This needs no singular vectors, and so has higher derivatives even at ties.
    """
    inner = product(p, da)
    outside, turned = da.mT - product(product(da.mT, a), p), product(inner.mT, p)
    change = product(product(p, p.mT), outside) - product(inner, p)
    return change + turned - product(product(p, a), turned)


def _pseudo_inverse_times(a: RealArray, rank: Any, b: RealArray | None = None) -> RealArray:
    """Return the pseudo-inverse of `a` at `rank`, times `b` if that is given."""
    is_wide, rank = a.shape[-2] < a.shape[-1], np.asarray(rank)
    tall = a.mT if is_wide else a
    if (rank == tall.shape[-1]).all():
        q, r = qr(tall)  # unlike the SVD, it loses nothing to the scales of the columns
        if not has_dependent_columns(q, r).any():
            if b is None:
                inverse = triangular_solve(r, q.mT, lower=False)
                return inverse.mT if is_wide else inverse
            stack = np.broadcast_shapes(r.shape[:-2], b.shape[:-2])
            r, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (r, b))
            if is_wide:
                return q @ triangular_solve(r, b, lower=False, transposed=True)
            return triangular_solve(r, q.mT @ b, lower=False)
    u, s, vh = np.linalg.svd(plain(tall), full_matrices=False)
    kept = np.broadcast_to(np.arange(s.shape[-1]) < rank[..., None], s.shape)
    inverse = _PseudoInverse()(tall, u, s, vh, kept.astype(float))
    inverse = inverse.mT if is_wide else inverse
    return inverse if b is None else inverse @ b


def _least_squares(
    a: RealArray, b: RealArray, result: tuple[Any, ...] | list[Any]
) -> Sequence[object]:
    """Give derivatives to the plain `result` of `lstsq`."""
    x, residuals, rank, singular_values = result
    if not a.size or not b.size:
        return result
    columns = b[:, None] if b.ndim == 1 else b
    solution = _pseudo_inverse_times(a, rank, columns)
    if np.size(residuals):
        squares = np.sum(np.square(columns - a @ solution), axis=-2)
        residuals = with_value(squares, residuals)
    if singular_values is not None and innermost([a]) is not None:
        singular_values = with_value(svdvals(a), singular_values)
    return type(result)([with_value(solution, x), residuals, rank, singular_values])


@rule(np.linalg.lstsq)
def _numpy_lstsq(
    a: ArrayOperand, b: ArrayOperand, rcond: ArrayLike | None = None
) -> Sequence[object]:
    a, b = as_real(a), as_real(b)
    return _least_squares(a, b, np.linalg.lstsq(plain(a), plain(b), plain(rcond)))


@rule(scipy.linalg.lstsq)
def _scipy_lstsq(
    a: ArrayOperand,
    b: ArrayOperand,
    cond: RealScalar | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Sequence[object]:
    a, b = as_real(a), as_real(b)
    options = plain(cond), False, False, check_finite, lapack_driver
    result = scipy.linalg.lstsq(plain(a), plain(b), *options)
    if lapack_driver == "gelsy" and np.any(result[2] < min(a.shape[-2:])):
        fix = "Leave out lapack_driver."  # it truncates a QR decomposition and not the SVD
        refuse_option("scipy.linalg.lstsq with gelsy, for a matrix of deficient rank", fix)
    return _least_squares(a, b, result)


@rule(np.linalg.pinv)
def _numpy_pinv(
    a: ArrayOperand, rcond: ArrayLike | None = None, hermitian: bool = False, **options: Any
) -> RealArray:
    a, options = as_real(a), {name: plain(option) for name, option in options.items()}
    value = np.linalg.pinv(plain(a), plain(rcond), hermitian, **options)
    if not value.size:
        return value
    cutoff = options.get("rtol", 1e-15) if rcond is None else plain(rcond)
    cutoff = max(a.shape[-2:]) * EPSILON if cutoff is None else cutoff
    s = np.linalg.svd(plain(a), full_matrices=False, hermitian=hermitian).S  # as NumPy found them
    rank = np.sum(s > np.asarray(cutoff)[..., None] * s[..., :1], axis=-1)
    matrix = Symmetric(lower=True).expand(a) if hermitian else a
    return with_value(_pseudo_inverse_times(matrix, rank), value)


@rule(scipy.linalg.pinv)
def _scipy_pinv(
    a: ArrayOperand, *, return_rank: bool = False, **options: object
) -> RealArray | tuple[RealArray, int | np.integer | np.ndarray]:
    a, options = as_real(a), {name: plain(option) for name, option in options.items()}
    value, rank = scipy.linalg.pinv(plain(a), return_rank=True, **options)
    if value.size:
        value = with_value(_pseudo_inverse_times(a, rank), value)
    return (value, rank) if return_rank else value
