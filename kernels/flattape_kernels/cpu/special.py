"""Special functions that compiled code needs and SciPy does not export to it."""

import math

import numpy as np

from flattape_kernels.cpu import kernel

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@kernel
def polygamma(order: float, x: float) -> float:
    """The derivative of digamma of the given whole order, 1 or more."""
    sign = 1.0 if order % 2.0 else -1.0
    if x >= 0.0:
        return sign * math.gamma(order + 1.0) * _hurwitz_zeta(order + 1.0, x)
    mirrored = math.gamma(order + 1.0) * _hurwitz_zeta(order + 1.0, 1.0 - x)
    return -mirrored - math.pi ** (order + 1.0) * _cot_derivative(int(order), x - np.rint(x))


@kernel
def _hurwitz_zeta(s: float, x: float) -> float:
    """The sum of (x + k)**-s over k >= 0: the first terms, then Euler-Maclaurin's tail."""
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
def _cot_derivative(order: int, turns: float) -> float:
    """That derivative of cot at pi * turns, as a polynomial in cot: cot' = -(1 + cot**2)."""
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
