"""Fit El Niño's cycles by maximum likelihood, from an unchanged `@njit` function.

The model is a mean, the annual cycle, and two cycles of unknown period. Its errors are correlated
from month to month, so the likelihood is a loop. The data and their source are in enso.txt.
"""

import math
import sys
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
def model(p, month):
    annual = p[0] + cycle(month, 12.0, p[1], p[2])
    return annual + cycle(month, p[3], p[4], p[5]) + cycle(month, p[6], p[7], p[8])


@njit
def negative_log_likelihood(p, pressure):
    memory, noise = math.tanh(p[9]), math.exp(p[10])
    total, previous = 0.0, 0.0
    for t in range(len(pressure)):
        error = pressure[t] - model(p, t + 1)
        spread = noise if t > 0 else noise / math.sqrt(1.0 - memory**2)
        total += 0.5 * ((error - memory * previous) / spread) ** 2 + math.log(spread)
        previous = error
    return total


def plot(p, pressure, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return print("For a plot, install matplotlib.")
    months = np.arange(1, len(pressure) + 1)
    fitted = np.array([model(p, month) for month in months])
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(months, pressure, ".", color="0.4", label="observed")
    top.plot(months, fitted, label=f"cycles of 12, {p[6]:.1f} and {p[3]:.1f} months")
    top.set(title="Air pressure, Easter Island minus Darwin", ylabel="difference", ylim=(-1, 21))
    top.legend(ncols=2, loc="upper left")
    bottom.axhline(0.0)
    bottom.plot(months, pressure - fitted, ".", color="0.4")
    bottom.set(xlabel="month", ylabel="residual")
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="fit_enso.png"):
    pressure = np.loadtxt(Path(__file__).with_name("enso.txt")).ravel()
    start = np.array([11.0, 3.0, 0.5, 44.0, -1.5, 0.5, 26.0, -0.1, 1.5, 0.0, 1.0])
    derivatives = ft.interop.for_minimize(negative_log_likelihood, "trust-ncg")
    fit = minimize(x0=start, args=(pressure,), **derivatives)
    if not fit.success:
        raise SystemExit(fit.message)

    hessian = ft.hessian(negative_log_likelihood)(fit.x, pressure)
    errors = np.sqrt(np.diag(np.linalg.inv(hessian)))
    print(f"Fitted {len(start)} parameters to {len(pressure)} months in {fit.nit} Newton steps.")
    for name, i in [
        ("mean pressure difference", 0),
        ("long period, months", 3),
        ("short period, months", 6),
    ]:
        print(f"{name:25} {fit.x[i]:6.2f} +- {errors[i]:.2f}")
    plot(fit.x, pressure, path)
    return fit


if __name__ == "__main__":
    main(*sys.argv[1:2])
