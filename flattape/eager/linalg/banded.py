"""Differentiates banded solves. Entry (i, j) of the matrix is stored at `ab[above + i - j, j]`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import Compute
from flattape.eager.linalg.common import times
from flattape.eager.linalg.solve import Solve
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain
from flattape.eager.values.stand_in import ArrayOperand, RealArray


def _matrix_rows(ab: RealArray, above: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix's row for each stored entry, and a mask of the entries that are in it."""
    diagonals, size = ab.shape[-2:]
    rows = np.arange(size) + np.arange(-above, diagonals - above)[:, None]
    return rows.clip(0, size - 1), (rows >= 0) & (rows < size)


def _transposed(ab: RealArray, below: int) -> RealArray:
    """Return the storage of the transposed matrix, each of whose columns is a row of this one."""
    columns, inside = _matrix_rows(ab, below)
    return np.where(inside, ab[..., np.arange(ab.shape[-2])[::-1, None], columns], 0.0)


class _BandedSolve(Solve):
    """Solves with a matrix that has `below` and `above` diagonals beside the main one."""

    def __init__(
        self, compute: Compute | None, below: int, above: int, is_vector: bool = False
    ) -> None:
        unchecked = partial(scipy.linalg.solve_banded, (below, above), check_finite=False)
        super().__init__(compute or unchecked, is_vector)
        self._below, self._above = below, above

    def solve(self, a: RealArray, b: RealArray, transposed: bool) -> RealArray:
        if transposed:
            return _BandedSolve(None, self._above, self._below)(_transposed(a, self._below), b)
        return _BandedSolve(None, self._below, self._above)(a, b)

    def change(self, a: RealArray, da: RealArray, x: RealArray) -> RealArray:
        columns, _ = _matrix_rows(da, self._below)
        return np.sum(times(_transposed(da, self._below)[..., None], x[..., columns, :]), axis=-3)

    def collect(self, a: RealArray, y: RealArray, x: RealArray) -> RealArray:
        rows, inside = _matrix_rows(a, self._above)
        return np.where(inside, np.sum(times(y[..., rows, :], x[..., None, :, :]), axis=-1), 0.0)


@rule(scipy.linalg.solve_banded)
def _solve_banded(
    l_and_u: Sequence[int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> RealArray:
    (below, above), b = l_and_u, as_real(b)
    compute = partial(scipy.linalg.solve_banded, l_and_u, check_finite=check_finite)
    return _BandedSolve(compute, int(below), int(above), np.ndim(b) == 1)(ab, b)


@rule(scipy.linalg.solveh_banded)
def _solveh_banded(
    ab: ArrayOperand,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> RealArray:
    ab, b = as_real(ab), as_real(b)
    solve = partial(scipy.linalg.solveh_banded, lower=lower, check_finite=check_finite)
    if np.ndim(ab) < 2 or not ab.size:
        return solve(plain(ab), plain(b))  # an error, or nothing to differentiate
    width = ab.shape[-2] - 1
    mirrored = _transposed(ab, width if lower else 0)
    parts = (mirrored[..., :-1, :], ab) if lower else (ab, mirrored[..., 1:, :])
    given = slice(width, None) if lower else slice(width + 1)
    block_op = _BandedSolve(
        lambda full, b: solve(full[..., given, :], b), width, width, np.ndim(b) == 1
    )
    return block_op(np.concatenate(parts, axis=-2), b)
