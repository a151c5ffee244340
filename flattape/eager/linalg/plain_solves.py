"""Solves plain systems for the sweeps, with a matrix that the plain call has solved with.

NumPy and SciPy each bring a BLAS with its own threads, which spin for a while after a call and
slow the other's. So a sweep gives its threaded work to NumPy wherever it can, like its products.
Every solve substitutes: a product with an inverse, even of a small matrix, is not backward stable.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.linalg import blas, lapack

from flattape.eager.blocks import zero_wins
from flattape.eager.linalg.entries import Entries, triangle
from flattape_kernels.cpu.blocks import any_nan
from flattape_kernels.cpu.triangular import substitute

_KEEP_LU_FROM = 64  # a smaller matrix is factored again faster than SciPy's threads wake
_THREADED_FROM = 1024  # entries of the right side, for OpenBLAS's triangular solve
_LEAF = 32


class Factored:
    """Solves with a general matrix, which it factors at most once more after the first solve."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        self._lu: list[np.ndarray] = []
        self._was_used = False

    def saved_bytes(self, a: np.ndarray) -> int:
        return a.nbytes if a.ndim == 2 and len(a) >= _KEEP_LU_FROM else 0

    def factor(self, a: np.ndarray) -> bool:
        """Keep the LU factors of the matrix, and return whether it is regular."""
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
    """Solves with a triangular matrix, so that zero wins over inf and NaN."""

    def __init__(self, lower: bool, unit: bool) -> None:
        self.entries = triangle(lower, strict=unit)
        self._lower, self._unit = lower, unit

    def saved_bytes(self, a: np.ndarray) -> int:
        return 0

    def solve(self, transposed: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, lower = a.mT if transposed else a, self._lower != transposed
        with np.errstate(all="ignore"):
            with suppress(np.linalg.LinAlgError):
                x = self._quickly(a, b, lower)
                if not any_nan(x.ravel("K")):
                    return x
            x = np.broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
            return self._by_halves(a, x.copy(), lower, 1, zero_wins.matmul)

    def _quickly(self, a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
        """Solve by the fastest means, in which zero times NaN is NaN."""
        if a.ndim > 2:
            return self._by_numpy(a, b, lower)
        if b.shape[1] > 1 and b.size >= _THREADED_FROM:
            return self._by_halves(a, b.copy(), lower, _LEAF, np.matmul)
        flip = not a.flags.f_contiguous  # BLAS then reads it where it lies
        a, lower = a.T if flip else a, lower != flip
        if b.shape[1] == 1:
            return blas.dtrsv(a, b[:, 0], lower=lower, trans=flip, diag=self._unit)[:, None]
        return blas.dtrsm(1.0, a, b, 0, lower, flip, self._unit)

    def _by_numpy(self, a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
        """Solve with NumPy, which does not pivot an upper triangle, or a reversed lower one."""
        if lower:
            return self._by_numpy(a[..., ::-1, ::-1], b[..., ::-1, :], False)[..., ::-1, :]
        rest = self._unit * np.eye(a.shape[-1])
        return np.linalg.solve(triangle(False, self._unit).expand(a, rest), b)

    def _by_halves(
        self,
        a: np.ndarray,
        x: np.ndarray,
        lower: bool,
        leaf: int,
        matmul: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Solve in the right side `x`, by halving down to diagonal squares of `leaf` rows."""
        size = a.shape[-1]
        if size > leaf:
            halves = slice(size // 2), slice(size // 2, None)
            first, second = halves if lower else halves[::-1]
            found = self._by_halves(a[..., first, first], x[..., first, :], lower, leaf, matmul)
            x[..., second, :] -= matmul(a[..., second, first], found)
            self._by_halves(a[..., second, second], x[..., second, :], lower, leaf, matmul)
        elif size > 1:
            substitute(a.copy(), x, lower, self._unit)
        elif not self._unit:
            np.divide(x, a, out=x, where=x != 0)
        return x
