"""What the adapters for PyTorch and JAX wrap."""

import math

import numpy as np
from numba import njit


@njit
def swing(state, damping, steps):
    """It loops, branches and overwrites its argument."""
    angles = np.empty(steps)
    for t in range(steps):
        drag = damping * state[1] if state[1] > 0.0 else 2.0 * damping * state[1]
        state[1] -= 0.1 * (math.sin(state[0]) + drag)
        state[0] += 0.1 * state[1]
        angles[t] = state[0]
    return angles, state[1] ** 2


@njit
def log_posterior(p, t, y):
    """Of a line, with noise of deviation 0.5 and a standard normal prior."""
    total = -0.5 * (p[0] ** 2 + p[1] ** 2)
    for i in range(len(t)):
        total -= 2.0 * (y[i] - p[0] - p[1] * t[i]) ** 2
    return total
