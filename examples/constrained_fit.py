"""A constrained fit by `trust-constr` with sparse derivatives, to a simulated noisy pendulum.

The unknowns are its stiffness, its damping and its angle at every time, and each time step is a
constraint. So the Jacobian is a band with two dense columns, and the Hessian is an arrow.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import flattape as ft

STEP, TRUTH = 0.01, np.array([9.0, 0.3])


def imbalance(x):
    (stiffness, damping), angle = x[:2], x[2:]
    acceleration = np.diff(angle, 2) / STEP**2
    velocity = (angle[2:] - angle[:-2]) / (2 * STEP)
    return STEP * (acceleration + damping * velocity + stiffness * np.sin(angle[1:-1]))


def observe(size):
    def swing(y, t):
        return [y[1], -TRUTH[0] * np.sin(y[0]) - TRUTH[1] * y[1]]

    angle = ft.odeint(swing, [2.0, 0.0], STEP * np.arange(size))[:, 0]
    return angle + 0.02 * np.random.default_rng(0).normal(size=size)


def plot(angle, data, path):
    times = STEP * np.arange(len(data))
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(times, data, ".", color="0.6", label="simulated observations")
    top.plot(times, angle, label="fit")
    top.set(title="A damped pendulum", ylabel="angle (rad)")
    top.legend(ncols=2)
    bottom.axhline(0.0)
    bottom.plot(times, data - angle, ".", color="0.4", markersize=2)
    bottom.set(xlabel="time (s)", ylabel="residual (rad)")
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="constrained_fit.png"):
    data = observe(1000)

    def misfit(x):
        return np.sum((x[2:] - data) ** 2)

    fit = minimize(
        x0=np.concatenate([[5.0, 0.0], data]),
        constraints=ft.interop.constraint(imbalance, 0.0, 0.0, "trust-constr", sparse=True),
        **ft.interop.for_minimize(misfit, "trust-constr", sparse=True),
    )
    matrix = ft.jacobian(imbalance, sparse=True)(fit.x)
    print(f"The Jacobian has {matrix.nnz:,} entries of {np.prod(matrix.shape):,}.")
    print(f"After {fit.nit} iterations, stiffness and damping are {fit.x[:2].round(3)}.")
    print(f"The truth is {TRUTH}, and the largest imbalance {fit.constr_violation:.0e}.")
    plot(fit.x[2:], data, path)
    return fit


if __name__ == "__main__":
    main(*sys.argv[1:2])
