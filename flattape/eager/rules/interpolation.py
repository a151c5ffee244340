"""Differentiates `np.interp`, `np.convolve` and `np.correlate`, which NumPy has only in C."""

from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain, with_value
from flattape.eager.values.stand_in import ArrayOperand, Real, RealArray, RealScalar

_Mode = Literal["full", "same", "valid"]


@rule(np.interp)
def interp(
    x: ArrayLike,
    xp: Any,
    fp: Any,
    left: RealScalar | None = None,
    right: RealScalar | None = None,
    period: Any = None,
) -> Real:
    """Interpolate. A knot has the slope of the next piece, and the last that of the one before."""
    expected = np.interp(*plain((x, xp, fp, left, right, period)))  # with NumPy's checks
    x, xp, fp = as_real(x), as_real(xp), as_real(fp)
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    at, knots = np.asarray(plain(x)), plain(xp)
    if (np.diff(knots) < 0).any():
        for traced in (x, xp, fp):
            if hasattr(traced, "lack_rule"):
                traced.lack_rule("np.interp with xp out of order", "Sort xp, as NumPy requires.")
    below = np.clip(np.searchsorted(knots, at, "right") - 1, 0, len(knots) - 1)
    piece = np.maximum(np.minimum(below, len(knots) - 2), 0)
    after = np.minimum(piece + 1, len(knots) - 1)
    with np.errstate(all="ignore"):
        slope = (fp[after] - fp[piece]) / (xp[after] - xp[piece])
        result = slope * (x - xp[below]) + fp[below]
        if np.isnan(result).any():  # NumPy then works from the other knot, or does without a slope
            other = slope * (x - xp[after]) + fp[after]
            other = np.where(np.isnan(other) | (at == knots[below]), fp[below], other)
            result = np.where(np.isnan(result) & ~np.isnan(expected), other, result)
    result = np.where(at < knots[0], fp[0] if left is None else left, result)
    result = np.where(at > knots[-1], fp[-1] if right is None else right, result)
    return with_value(result, expected)


def _convolved(a: RealArray, v: RealArray, start: int, value: np.ndarray) -> RealArray:
    """Give derivatives to `value`, the part of the full convolution from `start` on."""
    a, v = (a, v) if len(a) >= len(v) else (v, a)
    margin = np.zeros(len(v) - 1)
    windows = sliding_window_view(np.concatenate([margin, a, margin]), len(v))
    with np.errstate(all="ignore"):  # the margins may meet an infinity
        return with_value(np.matmul(windows[start : start + len(value)], v[::-1]), value)


@rule(np.convolve)
def convolve(a: Any, v: Any, mode: _Mode = "full") -> RealArray:
    a, v = np.atleast_1d(as_real(a), as_real(v))
    value = np.convolve(plain(a), plain(v), mode)
    return _convolved(a, v, (len(a) + len(v) - 1 - len(value)) // 2, value)


@rule(np.correlate)
def correlate(a: ArrayOperand, v: ArrayOperand, mode: _Mode = "valid") -> RealArray:
    a, v = as_real(a), as_real(v)
    value = np.correlate(plain(a), plain(v), mode)
    left_out = len(a) + len(v) - 1 - len(value)
    return _convolved(a, v[::-1], (left_out + (len(a) < len(v))) // 2, value)
