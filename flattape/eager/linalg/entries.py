"""Says which entries of a matrix a routine reads, and what matrix they then stand for."""

from functools import lru_cache
from typing import NamedTuple, overload

import numpy as np

from flattape.eager.values.operands import words_of
from flattape.eager.values.stand_in import Real, RealArray
from flattape.ops.op import PlainReal

_LARGEST_CACHED_MASK = 64


class Band(NamedTuple):
    """The diagonals from `low` to `high`, where 0 is the main one and None is no limit."""

    low: int | None = None
    high: int | None = None

    @overload
    def expand(self, a: np.ndarray, rest: PlainReal = 0) -> np.ndarray: ...
    @overload
    def expand(self, a: RealArray, rest: Real = 0) -> RealArray: ...
    def expand(self, a: RealArray, rest: Real = 0) -> RealArray:
        """Return the matrix that the routine sees in `a`, with `rest` outside the band.

        This also works on an array of nodes.
        """
        if self.low is None and self.high is None:
            return a
        if words_of(a).flags.fnc and a.ndim == 2:  # walk memory in order
            return self.transposed().expand(a.T, getattr(rest, "T", rest)).T
        make = _mask if max(a.shape[-2:]) > _LARGEST_CACHED_MASK else _cached_mask
        return np.where(make(self, *a.shape[-2:]), a, rest)

    def collect(self, cotangent: RealArray) -> RealArray:
        """Return the cotangent of `a`, given that of `expand(a)`."""
        return self.expand(cotangent)

    def transposed(self) -> "Band":
        return Band(self.high and -self.high, self.low and -self.low)


def _mask(band: Band, rows: int, columns: int) -> np.ndarray:
    if band.low is None:
        return np.tri(rows, columns, band.high or 0, bool)
    mask = ~np.tri(rows, columns, band.low - 1, bool)
    return mask if band.high is None else mask & np.tri(rows, columns, band.high, bool)


_cached_mask = lru_cache(maxsize=256)(_mask)

EVERY, DIAGONAL = Band(), Band(0, 0)
LOWER, STRICTLY_LOWER = Band(None, 0), Band(None, -1)
UPPER, STRICTLY_UPPER = Band(0, None), Band(1, None)


def triangle(lower: bool, strict: bool = False) -> Band:
    if strict:
        return STRICTLY_LOWER if lower else STRICTLY_UPPER
    return LOWER if lower else UPPER


class Symmetric(NamedTuple):
    """One triangle of a matrix, which the routine mirrors. Its methods match those of `Band`."""

    lower: bool

    @overload
    def expand(self, a: np.ndarray) -> np.ndarray: ...
    @overload
    def expand(self, a: RealArray) -> RealArray: ...
    def expand(self, a: RealArray) -> RealArray:
        return triangle(self.lower).expand(a, a.mT)

    def collect(self, cotangent: RealArray) -> RealArray:
        folded = triangle(self.lower).expand(cotangent + cotangent.mT)
        return with_diagonal(folded, diagonal_of(cotangent))


Entries = Band | Symmetric


def diagonal_of(matrix: RealArray) -> RealArray:
    return np.diagonal(matrix, 0, -2, -1)


def with_diagonal(matrix: RealArray, diagonal: RealArray) -> RealArray:
    """Overwrite the diagonal of a fresh square matrix, which is traced if `diagonal` is."""
    index = np.arange(matrix.shape[-1])
    words_of(matrix)[..., index, index] = words_of(diagonal)
    return matrix


def assumed(assume_a: str | None, lower: bool) -> Entries | None:
    """Return the entries that `scipy.linalg.solve` and `inv` read; None if they are not known."""
    if assume_a in ("pos", "positive definite", "sym", "symmetric", "her", "hermitian"):
        return Symmetric(bool(lower))
    # A structure that SciPy detects is a shortcut: any change of the other entries would count.
    known = dict.fromkeys((None, "gen", "general", "banded"), EVERY)
    known |= {"diagonal": DIAGONAL, "tridiagonal": Band(-1, 1)}
    known |= {"lower triangular": LOWER, "upper triangular": UPPER}
    return known.get(assume_a)
