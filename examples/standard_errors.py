"""Maximum likelihood with standard errors, for a GARCH model of simulated returns.

The Hessian of the negative log-likelihood drives Newton steps, and its inverse at the optimum is
the covariance of the estimates.
"""

import math
import sys

import numpy as np
from matplotlib.figure import Figure
from numba import njit
from scipy.optimize import minimize

import flattape as ft

NAMES = "mean", "omega", "alpha", "beta"
TRUTH = np.array([0.05, 0.1, 0.1, 0.8])


def simulate(size):
    mean, omega, alpha, beta = TRUTH
    variance, returns = omega / (1 - alpha - beta), []
    for noise in np.random.default_rng(0).normal(size=size):
        shock = math.sqrt(variance) * noise
        returns.append(mean + shock)
        variance = omega + alpha * shock**2 + beta * variance
    return np.array(returns)


@njit
def negative_log_likelihood(p, returns):
    mean, omega, alpha, beta = p
    if min(omega, alpha, beta) <= 0.0:
        return np.inf
    variance, total = returns.var(), 0.0
    for value in returns:
        total += 0.5 * (math.log(2 * math.pi * variance) + (value - mean) ** 2 / variance)
        variance = omega + alpha * (value - mean) ** 2 + beta * variance
    return total


def plot(p, returns, path):
    mean, omega, alpha, beta = p
    variances = [returns.var()]
    for value in returns[:-1]:
        variances.append(omega + alpha * (value - mean) ** 2 + beta * variances[-1])
    spread, z = np.sqrt(variances), np.linspace(-4.0, 4.0, 200)
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    low, high = mean - 2 * spread[:1000], mean + 2 * spread[:1000]
    left.fill_between(range(1000), low, high, alpha=0.3, label="fitted mean ± 2 sd")
    left.plot(returns[:1000], ".", color="0.3", markersize=2, label="simulated")
    left.set(title="GARCH fit, the first 1,000 days", xlabel="day", ylabel="return")
    left.legend(ncols=2)
    right.hist((returns - mean) / spread, bins=50, density=True, alpha=0.5)
    right.plot(z, np.exp(-0.5 * z**2) / math.sqrt(2 * math.pi), color="black", label="normal")
    right.set(title="Residuals, all days", xlabel="standard deviations", ylabel="density")
    right.legend(handlelength=1)
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="standard_errors.png"):
    returns = simulate(20_000)
    derivatives = ft.interop.for_minimize(negative_log_likelihood, "trust-exact")
    fit = minimize(x0=[0.0, 0.3, 0.2, 0.5], args=(returns,), **derivatives)
    hessian = ft.hessian(negative_log_likelihood)(fit.x, returns)
    errors = np.sqrt(np.diag(np.linalg.inv(hessian)))
    print("        estimate  standard error  truth")
    for row in zip(NAMES, fit.x, errors, TRUTH, strict=True):
        print("{:6}{:10.4f}{:16.4f}{:7.2f}".format(*row))
    plot(fit.x, returns, path)
    return fit.x, errors


if __name__ == "__main__":
    main(*sys.argv[1:2])
