"""Fit El Niño's cycles by maximum likelihood, from an unchanged `@njit` function.

The model is a mean, the annual cycle, and two cycles of unknown period. Its errors are correlated
from month to month, so the likelihood is a loop.
"""

import math
from pathlib import Path

import numpy as np
from numba import njit
from scipy.optimize import minimize

import flattape as ft


@njit
def cycle(month, period, cosine, sine):
    angle = 2.0 * math.pi * month / period
    return cosine * math.cos(angle) + sine * math.sin(angle)


@njit
def negative_log_likelihood(p, pressure):
    memory, noise = math.tanh(p[9]), math.exp(p[10])
    total, previous = 0.0, 0.0
    for t in range(len(pressure)):
        model = p[0] + cycle(t + 1, 12.0, p[1], p[2])
        model += cycle(t + 1, p[3], p[4], p[5]) + cycle(t + 1, p[6], p[7], p[8])
        error = pressure[t] - model
        spread = noise if t > 0 else noise / math.sqrt(1.0 - memory**2)
        total += 0.5 * ((error - memory * previous) / spread) ** 2 + math.log(spread)
        previous = error
    return total


pressure = np.loadtxt(Path(__file__).with_name("enso.txt")).ravel()
start = np.array([11.0, 3.0, 0.5, 44.0, -1.5, 0.5, 26.0, -0.1, 1.5, 0.0, 1.0])

hessian_times = ft.hvp(negative_log_likelihood)
fit = minimize(
    ft.value_and_grad(negative_log_likelihood),
    start,
    args=(pressure,),
    jac=True,
    hessp=hessian_times,
    method="trust-ncg",
)
if not fit.success:
    raise SystemExit(fit.message)

hessian = np.array([hessian_times(fit.x, v, pressure) for v in np.eye(len(start))])
errors = np.sqrt(np.diag(np.linalg.inv(hessian)))
print(f"Fitted {len(start)} parameters to {len(pressure)} months in {fit.nit} Newton steps.")
for name, i in [
    ("mean pressure difference", 0),
    ("long period, months", 3),
    ("short period, months", 6),
]:
    print(f"{name:25} {fit.x[i]:6.2f} +- {errors[i]:.2f}")
