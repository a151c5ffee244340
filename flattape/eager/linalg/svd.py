"""Differentiates the singular value decomposition."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call, Compute
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.blocks.stacks import is_seeded
from flattape.eager.linalg import degenerate
from flattape.eager.linalg.common import no_derivative, total
from flattape.eager.linalg.entries import EVERY, Entries, Symmetric, diagonal_of
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain, with_value
from flattape.eager.values.stand_in import Real, RealArray


def _is_degenerate(values: np.ndarray) -> np.ndarray:
    """Mark the singular values that are tied. A zero is tied with its negative."""
    return degenerate.tied(values) | (values <= degenerate.resolution(values))


def _inverses(values: RealArray) -> tuple[RealArray, RealArray]:
    """Return `1 / (s[i] + s[j])` and `1 / s[j]`, with 0 where the values are zero."""
    zero, row = degenerate.resolution(plain(values))[..., None], values[..., None, :]
    sums = row + values[..., :, None]
    return 1.0 / np.where(sums <= zero, np.inf, sums), 1.0 / np.where(row <= zero, np.inf, row)


class _Svd(BlockOp):
    """The SVD, with derivatives written for a tall `u * s @ v.T`. A wide matrix is transposed.

    Of the further columns of a full `u`, a single one is the null vector, and has a derivative.
    """

    unneeded = (0,)

    def __init__(self, compute: Compute, entries: Entries = EVERY) -> None:
        super().__init__(compute)
        self._entries, self._is_wide = entries, False

    def compute(self, a: np.ndarray) -> Sequence[np.ndarray]:
        result = super().compute(a)
        self._is_wide = a.shape[-2] < a.shape[-1]
        with np.errstate(all="ignore"):
            self.needs_read_masks = bool(_is_degenerate(result[1]).any())
        return result

    def _as_tall(self, u: Any, s: Any, vh: Any) -> tuple[Any, Any, Any]:
        """Return the `u`, `s` and `v` of the tall matrix, for results, cotangents or masks."""
        v = None if vh is None else vh.mT
        return (v, s, u) if self._is_wide else (u, s, v)

    def _check_ties(
        self, call: Call, seeded: degenerate.Flags, values_used: degenerate.Flags | None
    ) -> np.ndarray:
        """Raise if the vectors of tied values are needed, and else mark those values."""
        u_read, s_read, v_read = self._as_tall(*call.is_read)
        read = u_read[..., : s_read.shape[-1]].any(axis=-2) | v_read.any(axis=-2)
        is_tied = _is_degenerate(plain(call.results[1]))
        degenerate.check_unneeded(
            is_tied, seeded, s_read if values_used is None else values_used, read
        )
        return is_tied

    def pullback(self, call: Call, *cotangents: RealArray | None) -> Derivatives:
        full, s, v = self._as_tall(*call.results)
        of_full, of_s, of_v = self._as_tall(*cotangents)
        count = s.shape[-1]
        u, of_u = full[..., :count], None if of_full is None else of_full[..., :count]
        if self.needs_read_masks:
            seeded = degenerate.seeded_columns(of_u) | degenerate.seeded_columns(of_v)
            self._check_ties(call, seeded, of_s is not None and is_seeded(of_s))
        terms = [] if of_s is None else [u * of_s[..., None, :]]  # each still lacks `@ v.T`
        if of_u is not None or of_v is not None:
            over_sums, over_values = _inverses(s)
            zero = np.zeros(v.shape)
            left = zero if of_u is None else product(u.mT, of_u)
            right = zero if of_v is None else product(v.mT, of_v)
            together, apart = left + right, left - right
            inner = (together - together.mT) * degenerate.inverse_gaps(s) + (
                apart - apart.mT
            ) * over_sums
            terms.append(product(u, 0.5 * inner))
            if of_u is not None and u.shape[-2] > count:
                terms.append((of_u - product(u, left)) * over_values)
                of_rest, rest = of_full[..., count:], full[..., count:]
                if is_seeded(of_rest).any():
                    if (degenerate.seeded_columns(of_rest) & _is_arbitrary(rest, s)).any():
                        fix = "Pass full_matrices=False."
                        no_derivative("a basis of a null space from a full SVD", fix)
                    terms.append(-product(rest, product(of_rest.mT, u) * over_values))
        result = product(total(*terms), v.mT)
        return [self._entries.collect(result.mT if self._is_wide else result)]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        full, s, v = self._as_tall(*call.results)
        da, count = self._entries.expand(da), s.shape[-1]
        u, rest = full[..., :count], full[..., count:]
        moved = product(da.mT if self._is_wide else da, v)
        inner, (over_sums, over_values) = product(u.mT, moved), _inverses(s)
        together = 0.5 * (inner + inner.mT) * degenerate.inverse_gaps(s)
        apart = 0.5 * (inner - inner.mT) * over_sums
        du, dv = product(u, together + apart), product(v, together - apart)
        if u.shape[-2] > count:
            du = du + (moved - product(u, inner)) * over_values
        if self.needs_read_masks:
            is_tied = self._check_ties(call, False, None)[..., None, :]
            du, dv = np.where(is_tied, np.nan, du), np.where(is_tied, np.nan, dv)
        if rest.size:
            d_rest = -product(u * over_values, product(moved.mT, rest))
            d_rest = np.where(_is_arbitrary(rest, s)[..., None], np.nan, d_rest)
            du = np.concatenate([du, d_rest], axis=-1)
        ds = diagonal_of(inner)
        return (dv, ds, du.mT) if self._is_wide else (du, ds, dv.mT)


def _is_arbitrary(rest: RealArray, s: RealArray) -> np.ndarray:
    """Say for each member of the stack whether its null space has more than one dimension."""
    values = plain(s)
    return (values[..., -1:] <= degenerate.resolution(values)) | (rest.shape[-1] > 1)


def _values_only(compute: Compute, a: ArrayLike, entries: Entries = EVERY) -> RealArray:
    """Record the singular values of `compute`. The vectors are found too, for the derivatives."""

    def with_vectors(a: np.ndarray) -> "tuple[np.ndarray, ...]":
        values = compute(a)
        u, _, vh = np.linalg.svd(entries.expand(a), full_matrices=False)
        return u, values, vh

    return _Svd(with_vectors, entries)(a)[1]


@rule(np.linalg.svd)
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    def compute(a: np.ndarray) -> object:
        return np.linalg.svd(a, full_matrices, compute_uv, hermitian)  # type: ignore[call-overload]

    entries = Symmetric(lower=True) if hermitian else EVERY
    return _Svd(compute, entries)(a) if compute_uv else _values_only(compute, a, entries)


@rule(np.linalg.svdvals)
def svdvals(x: ArrayLike, /) -> RealArray:
    return _values_only(np.linalg.svdvals, x)


@rule(np.linalg.cond)
def _cond(x: ArrayLike, p: Any = None) -> Real:
    x = as_real(x)
    expected = np.linalg.cond(plain(x), p)
    if np.isinf(expected).any():
        no_derivative("the condition number of a singular matrix", "Keep the matrix regular.")
    if p in (None, 2, -2):
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        ratio = np.multiply(*[np.linalg.norm(a, p, (-2, -1)) for a in (x, np.linalg.inv(x))])
    return with_value(ratio, expected)


@rule(scipy.linalg.svd)
def _scipy_svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> RealArray | Sequence[RealArray]:
    def compute(a: np.ndarray) -> object:
        return scipy.linalg.svd(a, full_matrices, compute_uv, False, check_finite, lapack_driver)

    return _Svd(compute)(a) if compute_uv else _values_only(compute, a)


@rule(scipy.linalg.svdvals)
def _scipy_svdvals(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> RealArray:
    return _values_only(partial(scipy.linalg.svdvals, check_finite=check_finite), a)
