"""Banded systems. Entry (i, j) of the matrix is stored at `ab[above + i - j, j]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from flattape.eager.linalg.common import times
from flattape.eager.linalg.solve import Solve
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain


def _matrix_rows(ab: Any, above: int) -> tuple[np.ndarray, np.ndarray]:
    """The row of the matrix that each stored entry is in, and which entries are in it at all."""
    diagonals, size = ab.shape[-2:]
    rows = np.arange(size) + np.arange(-above, diagonals - above)[:, None]
    return rows.clip(0, size - 1), (rows >= 0) & (rows < size)


def _transposed(ab: Any, below: int) -> Any:
    """The storage of the transposed matrix. Each of its columns is a row of this one."""
    columns, inside = _matrix_rows(ab, below)
    return np.where(inside, ab[..., np.arange(ab.shape[-2])[::-1, None], columns], 0.0)


class _BandedSolve(Solve):
    def __init__(
        self, compute: Callable[..., Any] | None, below: int, above: int, is_vector: bool = False
    ) -> None:
        unchecked = partial(scipy.linalg.solve_banded, (below, above), check_finite=False)
        super().__init__(compute or unchecked, is_vector)
        self._below, self._above = below, above

    def solve(self, a: Any, b: Any, transposed: bool) -> Any:
        if transposed:
            return _BandedSolve(None, self._above, self._below)(_transposed(a, self._below), b)
        return _BandedSolve(None, self._below, self._above)(a, b)

    def change(self, a: Any, da: Any, x: Any) -> Any:
        columns, _ = _matrix_rows(da, self._below)
        return np.sum(times(_transposed(da, self._below)[..., None], x[..., columns, :]), axis=-3)

    def collect(self, a: Any, y: Any, x: Any) -> Any:
        rows, inside = _matrix_rows(a, self._above)
        return np.where(inside, np.sum(times(y[..., rows, :], x[..., None, :, :]), axis=-1), 0.0)


@rule(scipy.linalg.solve_banded)
def _solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    (below, above), b = l_and_u, as_real(b)
    compute = partial(scipy.linalg.solve_banded, l_and_u, check_finite=check_finite)
    return _BandedSolve(compute, int(below), int(above), np.ndim(b) == 1)(ab, b)


@rule(scipy.linalg.solveh_banded)
def _solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Any:
    ab, b = as_real(ab), as_real(b)
    solve = partial(scipy.linalg.solveh_banded, lower=lower, check_finite=check_finite)
    if np.ndim(ab) < 2 or not ab.size:
        return solve(plain(ab), plain(b))  # an error, or nothing to differentiate
    width = ab.shape[-2] - 1
    mirrored = _transposed(ab, width if lower else 0)
    parts = (mirrored[..., :-1, :], ab) if lower else (ab, mirrored[..., 1:, :])
    given = slice(width, None) if lower else slice(width + 1)
    kind = _BandedSolve(
        lambda full, b: solve(full[..., given, :], b), width, width, np.ndim(b) == 1
    )
    return kind(np.concatenate(parts, axis=-2), b)
