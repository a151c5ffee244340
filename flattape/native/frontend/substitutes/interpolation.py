"""Replaces Numba's `np.interp`, which returns the table's entry at a knot, losing the slope."""

from typing import TYPE_CHECKING

import numpy as np
from numba.core import types
from numba.np import arraymath

from flattape.native.frontend.substitutes.common import Implementation, private, substitute

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@private
def _at(x: float, xp: np.ndarray, fp: np.ndarray, below: int) -> float | complex:
    """Interpolate at `x`, given the position `below` of the last knot that is not above it.

    As in eager code, a knot has the slope of the next piece, and the last has that of the previous.
    """
    if below < 0 or below == len(xp) or len(xp) == 1:
        return fp[0] if below < 0 else fp[-1]
    piece = min(below, len(xp) - 2)
    slope = (fp[piece + 1] - fp[piece]) / (xp[piece + 1] - xp[piece])
    result = slope * (x - xp[below]) + fp[below]
    if result != result:  # NumPy then does without a slope, or works from the other knot
        if x == xp[below]:
            return fp[below]
        result = slope * (x - xp[piece + 1]) + fp[piece + 1]
        if result != result and fp[piece] == fp[piece + 1]:
            return fp[piece]
    return result


@substitute(np.interp)
def _interp(x: types.Type, xp: types.Type, fp: types.Type) -> Implementation | None:
    if arraymath.np_interp(x, xp, fp) is None:  # it also raises Numba's errors for these types
        return None
    dtype = np.result_type(arraymath.determine_dtype(fp), np.float64)

    @private
    def tables(xp: "ArrayLike", fp: "ArrayLike") -> tuple[np.ndarray, np.ndarray]:
        knots, heights = np.asarray(xp, np.float64), np.asarray(fp, dtype)
        if len(knots) == 0:
            raise ValueError("array of sample points is empty")
        if len(knots) != len(heights):
            raise ValueError("fp and xp are not of the same size.")
        return knots, heights

    def of_number(x: float, xp: "ArrayLike", fp: "ArrayLike") -> float | complex:
        knots, heights = tables(xp, fp)
        if x != x and len(knots) > 1:
            return dtype.type(x)
        return _at(x, knots, heights, arraymath.binary_search_with_guess(x, knots, len(knots), 0))

    def of_array(x: "ArrayLike", xp: "ArrayLike", fp: "ArrayLike") -> np.ndarray:
        (knots, heights), points = tables(xp, fp), np.asarray(x, np.float64)
        out, below = np.empty(points.size, dtype), 0
        for i, point in enumerate(points.flat):
            if point != point and len(knots) > 1:
                out[i] = point
            else:
                below = arraymath.binary_search_with_guess(point, knots, len(knots), below)
                out[i] = _at(point, knots, heights, below)
        return out.reshape(points.shape)

    return of_number if isinstance(x, types.Number) else of_array
