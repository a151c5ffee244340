"""Computes the slopes of random draws in their shapes, by implicit reparameterisation.

A draw x keeps its quantile as a shape a moves, so its slope is -(dF/da) / (dF/dx), where F is the
distribution function (Figurnov, Mohamed and Mnih, 2018). That depends on the draw alone, and not on
the sampler. The tails' common factor cancels, so nothing underflows. Start with `slope`.
"""

import math

import numpy as np

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.special import polygamma_step

# The kinds of slope. SHARE is that of an entry of a Dirichlet draw, divided by one less the entry.
GAMMA, CHI_SQUARE, BETA_A, BETA_B, F_NUMERATOR, F_DENOMINATOR, STUDENT, SHARE = map(float, range(8))
BETA, F = (BETA_A, BETA_B), (F_NUMERATOR, F_DENOMINATOR)

_TANGENT = 1e-20  # an imaginary part of this size carries a derivative, exactly to rounding
_NEGLIGIBLE = 1e-17


def _expansion(orders: int, degree: int) -> np.ndarray:
    """Return the coefficients of a * d(log x)/da for a gamma draw, in 1 / a and w = log(x / a).

    The differential equation of the slope gives (exp(w) - 1) h[k] = h[k - 1]'(w) - h[k - 1]'(0).
    """
    size = degree + 2 * orders
    exprel = 1.0 / np.cumprod(np.arange(1.0, size + 1))
    rows = [first := np.ones(size)]  # w / (exp(w) - 1)
    for n in range(1, size):
        first[n] = -np.sum(first[:n] * exprel[n:0:-1])
    for _ in range(1, orders):
        quotient = (rows[-1] * np.arange(len(rows[-1])))[2:]
        rows.append(np.convolve(quotient, first)[: len(quotient)])
    return np.array([row[:degree] for row in rows])


_EXPANSION = _expansion(13, 26)


@kernel
def slope(kind: float, draw: float, p: float, q: float) -> float:
    """Return the slope of this `kind` for a draw with the shapes `p` and, if it has two, `q`."""
    if draw == 0.0:  # it has underflowed, or its shape is 0
        return 0.0
    if not (0.0 < p < math.inf and 0.0 <= q < math.inf and abs(draw) < math.inf):
        return math.nan
    if kind == GAMMA:
        return _gamma(p, draw)
    if kind == CHI_SQUARE:
        return _gamma(0.5 * p, 0.5 * draw)
    if kind == STUDENT:
        return _student(p, draw)
    if kind in F:
        odds = max(p / q * draw, 5e-324)
        x, y = odds / (1.0 + odds), 1.0 / (1.0 + odds)
        if kind == F_NUMERATOR:
            return draw * (0.5 * _logit(0.5 * p, 0.5 * q, x, y) - 1.0 / p)
        return draw * (1.0 / q - 0.5 * _logit(0.5 * q, 0.5 * p, y, x))
    rest = 1.0 - draw
    if kind == SHARE:
        return draw * _logit(p, q, draw, max(rest, 0.0)) if q else 0.0
    if rest == 0.0:
        return 0.0
    return draw * rest * (_logit(p, q, draw, rest) if kind == BETA_A else -_logit(q, p, rest, draw))


@kernel
def slopes(kind: float, draws: np.ndarray, ps: np.ndarray, qs: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = slope(kind, draws[i], ps[i], qs[i])


@kernel
def _gamma(a: float, x: float) -> float:
    """Return dx/da for a standard gamma draw: by `_expansion`, or from the tail that x is in."""
    w = math.log(x / a)
    if a >= 20.0 and abs(w) <= 1.0:
        total, weight = 0.0, 1.0
        for k in range(len(_EXPANSION)):
            term = 0.0
            for coefficient in _EXPANSION[k, ::-1]:
                term = term * w + coefficient
            total, weight = total + weight * term, weight / a
            if weight < _NEGLIGIBLE:
                break
        return x / a * total
    gap = polygamma_step(0.0, 1.0, a) - np.euler_gamma - math.log(x)  # digamma(a + 1) - log(x)
    if x >= a + 1.0:
        tail = _fraction(True, complex(a, _TANGENT), 0j, x, 0.0)
        return x * (tail.real * (1.0 / a - gap) + tail.imag / _TANGENT)
    total, weight, n = 0.0, 1.0, 0.0
    while weight > _NEGLIGIBLE:
        total, n = total + weight * gap, n + 1.0
        weight, gap = weight * x / (a + n), gap + 1.0 / (a + n)
    return x / a * total


@kernel
def _student(df: float, t: float) -> float:
    """Return dt/d(df), for which t**2 is an F draw."""
    square = t * t
    if df > 1e6:  # the terms below cancel
        return -t * (0.25 * (square + 1.0) + square * (1.0 - square) / (12.0 * df)) / df / df
    x, y = 1.0 / (1.0 + square / df), 1.0 / (1.0 + df / square)
    return 0.5 * t * (1.0 / df - 0.5 * _logit(0.5 * df, 0.5, x, y))


@kernel
def _logit(a: float, b: float, x: float, y: float) -> float:
    """Return d(log(x / y))/da for a beta draw x, where y is 1 - x."""
    if min(a, b) > 1e10:  # the first term of the expansion is then as good as the fraction
        excess = (b * x - a * y) / a
        return (math.log1p(excess) / excess if excess else 1.0) / a
    score = (math.log(x) if x < y else math.log1p(-y)) + polygamma_step(0.0, a, b)
    moving = complex(a, _TANGENT * a)
    if x * (b + 1.0) < y * (a + 1.0):
        tail = -_fraction(False, moving, complex(b), x, y)
    else:
        tail = _fraction(False, complex(b), moving, y, x)
    return tail.real * score + tail.imag / moving.imag


@kernel
def _fraction(is_gamma: bool, a: complex, b: complex, x: float, y: float) -> complex:
    """Return a tail over its leading factor, as a continued fraction, by Steed's method.

    It is the upper tail of a gamma variate or the lower one of a beta variate.
    """
    gap = (x - a if is_gamma else a * y - b * x) + 1.0
    total = gap if is_gamma else a * gap / (a + 1.0)
    ratio, change, m = 0j, 0j, 0.0
    while True:
        m += 1.0
        if is_gamma:
            above, below = m * (a - m), gap + 2.0 * m
        else:
            middle = a + (2.0 * m - 1.0)
            part = m * x * (b - m) / middle
            above = part * x * ((a + (m - 1.0)) / middle) * (a + b + (m - 1.0))
            below = m + part + (a + m) / (middle + 2.0) * (gap + m * (1.0 + y))
        following = 1.0 / (below + above * ratio)
        change = above * following * (-change * ratio if m > 1.0 else 1.0)
        total, ratio = total + change, following
        if not (
            abs(change.real) > _NEGLIGIBLE * abs(total.real)
            or abs(change.imag) > _NEGLIGIBLE * abs(total.imag)
        ):
            return 1.0 / total
