"""Computes special functions that SciPy does not have, or does not export to compiled code."""

import math

import numpy as np

from flattape_kernels.cpu import kernel

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@kernel
def polygamma(order: float, x: float) -> float:
    """Return the derivative of digamma of the given whole order, 1 or more."""
    sign = 1.0 if order % 2.0 else -1.0
    if x >= 0.0:
        return sign * math.gamma(order + 1.0) * hurwitz_zeta(order + 1.0, x)
    mirrored = math.gamma(order + 1.0) * hurwitz_zeta(order + 1.0, 1.0 - x)
    return -mirrored - math.pi ** (order + 1.0) * _cot_derivative(int(order), x - np.rint(x))


@kernel
def hurwitz_zeta(s: float, x: float) -> float:
    """Sum (x + k)**-s over k >= 0: the first terms, then Euler-Maclaurin's tail."""
    if not (s < math.inf and x > -1e9):  # the loop would not end
        return math.nan
    total = 0.0
    while x < 12.0 + s:
        total += x**-s
        x += 1.0
    tail, term = 1.0 / (s - 1.0) + 0.5 / x, 0.5 * s / (x * x)
    for k in range(len(BERNOULLI)):
        tail += BERNOULLI[k] * term
        term *= (s + 2 * k + 1) * (s + 2 * k + 2) / ((2 * k + 3) * (2 * k + 4) * x * x)
    return total + tail * x ** (1.0 - s)


@kernel
def polygamma_step(order: float, x: float, step: float) -> float:
    """Return polygamma(order, x + step) - polygamma(order, x), accurate for a small step too."""
    end = x + step
    if x > 0.0 and end > 0.0:
        return _rise(order, x, step) if step >= 0.0 else -_rise(order, end, -step)
    if x <= 0.0 and end <= 0.0:
        mirrored = _rise(order, 1.0 - x, -step) if step <= 0.0 else -_rise(order, 1.0 - end, step)
        if step == np.rint(step):  # the cotangents of the reflection formula cancel, even at poles
            return -mirrored if order % 2.0 else mirrored
        if order == 0.0:
            return mirrored + math.pi * _sin_pi(step) / (_sin_pi(x) * _sin_pi(end))
    if order > 0.0:
        return polygamma(order, end) - polygamma(order, x)
    return _digamma_above_one(end) - _digamma_above_one(x)


@kernel
def polygamma_steps(orders: np.ndarray, xs: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = polygamma_step(orders[i], xs[i], steps[i])


@kernel
def _rise(order: float, x: float, step: float) -> float:
    """Compute `polygamma_step` for positive arguments, by `hurwitz_zeta`'s series, term by term."""
    s, total = order + 1.0, 0.0
    while x < 12.0 + s:
        total += x**-s * _fall(s, x, step) if order else 1.0 / (x + x * (x / step))
        x += 1.0
    tail = _fall(order, x, step) / order if order else math.log1p(step / x)
    tail, term = tail + 0.5 / x * _fall(s, x, step), 0.5 * s / (x * x)
    # Each fall comes from the one before by sums of positive terms, which cannot cancel.
    fall, twice = _fall(s + 1.0, x, step), _fall(2.0, x, step)
    for k in range(len(BERNOULLI)):
        tail += BERNOULLI[k] * term * fall
        term *= (s + 2 * k + 1) * (s + 2 * k + 2) / ((2 * k + 3) * (2 * k + 4) * x * x)
        fall += (1.0 - fall) * twice
    return (-1.0 if order % 2.0 else 1.0) * math.gamma(s) * (total + tail * x**-order)


@kernel
def _fall(s: float, x: float, step: float) -> float:
    """Return the share of x**-s that is lost when x moves by `step`."""
    return -math.expm1(-s * math.log1p(step / x))


@kernel
def _digamma_above_one(x: float) -> float:
    """Return digamma(x) - digamma(1)."""
    if x > 0.0:
        return _rise(0.0, 1.0, x) - 1.0 / x
    return _rise(0.0, 1.0, -x) - math.pi / math.tan(math.pi * (x - np.rint(x)))


@kernel
def _sin_pi(x: float) -> float:
    """Return sin(pi * x), which stays accurate near its zeros."""
    nearest = np.rint(x)
    return math.sin(math.pi * (x - nearest)) * (-1.0 if nearest % 2.0 else 1.0)


@kernel
def _cot_derivative(order: int, turns: float) -> float:
    """Return a derivative of cot at pi * turns, as a polynomial in cot: cot' = -(1 + cot**2)."""
    coefficients = np.zeros(order + 3)
    coefficients[1] = 1.0
    for _ in range(order):
        previous = coefficients.copy()
        for k in range(order + 2):
            below = (k - 1) * previous[k - 1] if k else 0.0
            coefficients[k] = -(k + 1) * previous[k + 1] - below
    cot, total = 1.0 / math.tan(math.pi * turns), coefficients[order + 1]
    for k in range(order, -1, -1):
        total = total * cot + coefficients[k]
    return total
