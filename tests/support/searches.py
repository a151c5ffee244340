"""Searches, whose results are staircases in their parameters."""

import numpy as np


def cube_root(p, tolerance):
    low, high = 0.0, 4.0
    while high - low > tolerance:
        middle = 0.5 * (low + high)
        if middle**3 < p:
            low = middle
        else:
            high = middle
    return 0.5 * (low + high)


def cube_root_slope(p):
    return p ** (-2 / 3) / 3


def partly_searched(x, tolerance):
    """Its bracket moves with x[0], so that a stair's slope in that is wrong, and the others 0."""
    total = 0.0
    for weight in (0.5, 1.0, 2.0):
        low, target = 0.3 * x[0], x[0] + weight * x[1] + x[2] ** 2
        high = low + 4.0
        while high - low > tolerance:
            middle = 0.5 * (low + high)
            if middle**3 < target:
                low = middle
            else:
                high = middle
        total += low
    return total


def partly_searched_gradient(x):
    slopes = {weight: cube_root_slope(x[0] + weight * x[1] + x[2] ** 2) for weight in (0.5, 1, 2)}
    return sum(slope * np.array([1.0, weight, 2 * x[2]]) for weight, slope in slopes.items())
