"""Fit a drug's absorption and elimination to a simulated trial, with the patients on all cores.

Elimination saturates, so each patient's levels come from time steps. `parallel_sum` adds up the
likelihood over groups of patients, and its gradient and Hessian likewise.
"""

import math
import sys

import numpy as np
from matplotlib.figure import Figure
from numba import njit
from scipy.optimize import minimize
from tqdm import tqdm

import flattape as ft

NAMES = "absorption, 1/h", "volume, L", "top rate, mg/h", "half-rate level, mg/L", "noise"
TRUTH = np.array([1.2, 35.0, 30.0, 4.0, 0.15])
DOSES, HOURS = (100.0, 300.0, 600.0), np.array([0.5, 1.0, 2.0, 4.0, 8.0, 12.0, 18.0, 24.0])


@njit
def levels(log_p, dose, weight, hours):
    """The level in the blood at each hour after a tablet, by the midpoint rule."""
    absorption, half = math.exp(log_p[0]), math.exp(log_p[3])
    volume = math.exp(log_p[1]) * weight / 70.0
    top = math.exp(log_p[2]) * (weight / 70.0) ** 0.75

    def rate(level, t):
        absorbed = dose * absorption * math.exp(-absorption * t)
        return (absorbed - top * level / (half + level)) / volume

    found, level, t = np.empty(len(hours)), 0.0, 0.0
    for i in range(len(hours)):
        steps = math.ceil((hours[i] - t) / 0.05)
        step = (hours[i] - t) / steps
        for _ in range(steps):
            level += step * rate(level + 0.5 * step * rate(level, t), t + 0.5 * step)
            t += step
        found[i] = level
    return found


@njit
def of_group(patients, log_p):
    """A row holds a dose, a weight, and the measured levels, whose errors are log-normal."""
    total = 0.0
    for row in patients:
        expected = levels(log_p, row[0], row[1], HOURS)
        for i in range(len(HOURS)):
            z = math.log(row[2 + i] / expected[i]) / math.exp(log_p[4])
            total += 0.5 * z * z + log_p[4]
    return total


def negative_log_likelihood(log_p, groups):
    return ft.parallel_sum(of_group, groups, log_p)


def simulate(size):
    rng = np.random.default_rng(0)
    given = np.column_stack([np.resize(DOSES, size), rng.uniform(55.0, 90.0, size)])
    exact = np.array([levels(np.log(TRUTH), dose, weight, HOURS) for dose, weight in given])
    return np.hstack([given, exact * rng.lognormal(0.0, TRUTH[4], exact.shape)])


def plot(log_p, patients, path):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    hours = np.linspace(0.1, 24.0, 240)
    for i, dose in enumerate(DOSES):
        rows = patients[patients[:, 0] == dose][:40]
        expected = np.array([levels(log_p, dose, weight, HOURS) for weight in rows[:, 1]])
        dots = {"color": f"C{i}", "marker": ".", "linestyle": "", "markersize": 3, "alpha": 0.5}
        left.plot(HOURS, rows[:, 2:].T, **dots)
        left.plot(hours, levels(log_p, dose, 70.0, hours), color=f"C{i}", label=f"{dose:.0f} mg")
        right.semilogx(expected, np.log(rows[:, 2:] / expected), **dots)
    left.set(title="Simulated patients, and the fit at 70 kg", xlabel="hours", ylabel="mg/L")
    left.legend()
    right.axhline(0.0, color="black")
    right.set(title="Residuals", xlabel="fitted level, mg/L", ylabel="log(measured / fitted)")
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="drug_trial.png", size=3000):
    patients = simulate(size)
    groups = np.array_split(patients, math.ceil(size / 100))
    with tqdm(desc="L-BFGS-B", disable=None) as bar:
        fit = minimize(
            x0=np.log([0.7, 50.0, 20.0, 6.0, 0.5]),
            args=(groups,),
            callback=lambda _: bar.update(),
            **ft.interop.for_minimize(negative_log_likelihood, "L-BFGS-B"),
        )
    if not fit.success:
        raise SystemExit(fit.message)
    hessian = ft.hessian(negative_log_likelihood)(fit.x, groups)
    estimates = np.exp(fit.x)
    errors = estimates * np.sqrt(np.diag(np.linalg.inv(hessian)))
    print(f"Fitted {size:,} patients in {len(groups)} groups, with {fit.njev} gradients.")
    print(f"{'':22}  estimate  standard error  truth")
    for row in zip(NAMES, estimates, errors, TRUTH, strict=True):
        print("{:22}{:10.3f}{:16.4f}{:7.2f}".format(*row))
    plot(fit.x, patients, path)
    return estimates, errors


if __name__ == "__main__":
    main(*sys.argv[1:2])
