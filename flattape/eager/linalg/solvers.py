"""Plain solves for the sweeps, with a matrix that the plain call has already solved with.

NumPy and SciPy each bring a BLAS with its own threads, which spin for a while after a call and
slow the other's. So a sweep gives its threaded work to NumPy wherever it can, like its products.
"""

import numpy as np
from scipy.linalg import blas, lapack

from flattape.eager.linalg.entries import Entries, triangle

_KEEP_LU_FROM = 64  # a smaller matrix is factored again faster than SciPy's threads wake
_THREADED_FROM = 1024  # entries of the right side, for OpenBLAS's triangular solve
_LEAF = 64


class Factored:
    """A general matrix. It is factored once more at most, after the first solve."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        self._lu: list[np.ndarray] = []
        self._was_used = False

    def saved_bytes(self, a: np.ndarray) -> int:
        return a.nbytes if a.ndim == 2 and len(a) >= _KEEP_LU_FROM else 0

    def factor(self, a: np.ndarray) -> bool:
        """Returns whether the matrix is regular."""
        *self._lu, info = lapack.dgetrf(self.entries.expand(a))
        return info == 0

    def solve(self, transposed: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if self._was_used and not self._lu and self.saved_bytes(a):
            self.factor(a)
        self._was_used = True
        if self._lu:
            return lapack.dgetrs(*self._lu, b, int(transposed))[0]
        matrix = self.entries.expand(a)
        return np.linalg.solve(matrix.mT if transposed else matrix, b)


class Triangular:
    def __init__(self, lower: bool, unit: bool) -> None:
        self.entries = triangle(lower, strict=unit)
        self._lower, self._unit = lower, unit

    def saved_bytes(self, a: np.ndarray) -> int:
        return 0

    def solve(self, transposed: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, lower = a.mT if transposed else a, self._lower != transposed
        if a.ndim > 2:
            return _solve_stack(a, b, lower, self._unit)
        if b.shape[1] == 1 or b.size < _THREADED_FROM:
            flip = not a.flags.f_contiguous  # BLAS then reads it where it lies
            a, lower = a.T if flip else a, lower != flip
            if b.shape[1] == 1:
                return blas.dtrsv(a, b[:, 0], lower=lower, trans=flip, diag=self._unit)[:, None]
            return blas.dtrsm(1.0, a, b, 0, lower, flip, self._unit)
        x = b.copy()
        _solve_by_products(a, x, lower, self._unit)
        return x


def _solve_stack(a: np.ndarray, b: np.ndarray, lower: bool, unit: bool) -> np.ndarray:
    """NumPy's general solve does not pivot an upper triangle, and a reversed lower one is that."""
    if lower:
        return _solve_stack(a[..., ::-1, ::-1], b[..., ::-1, :], False, unit)[..., ::-1, :]
    return np.linalg.solve(triangle(False, unit).expand(a, unit * np.eye(a.shape[-1])), b)


def _solve_by_products(a: np.ndarray, x: np.ndarray, lower: bool, unit: bool) -> None:
    """Overwrite the right side `x`, by halving down to diagonal blocks that are inverted."""
    if len(a) <= _LEAF:
        inverse, is_singular = lapack.dtrtri(a, lower, unit)
        inverse = triangle(lower, unit).expand(inverse, unit * np.eye(len(a)))
        x[...] = np.nan if is_singular else inverse @ x
        return
    halves = slice(len(a) // 2), slice(len(a) // 2, None)
    first, second = halves if lower else halves[::-1]
    _solve_by_products(a[first, first], x[first], lower, unit)
    x[second] -= a[second, first] @ x[first]
    _solve_by_products(a[second, second], x[second], lower, unit)
