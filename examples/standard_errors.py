"""Maximum likelihood with standard errors, for a GARCH model of simulated returns.

The Hessian of the negative log-likelihood drives Newton steps, and its inverse at the optimum is
the covariance of the estimates.
"""

import math

import numpy as np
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


def main():
    returns, hessian = simulate(20_000), ft.hessian(negative_log_likelihood)
    objective, start = ft.value_and_grad(negative_log_likelihood), [0.0, 0.3, 0.2, 0.5]
    fit = minimize(objective, start, (returns,), "trust-exact", jac=True, hess=hessian)
    errors = np.sqrt(np.diag(np.linalg.inv(hessian(fit.x, returns))))
    print("        estimate  standard error  truth")
    for row in zip(NAMES, fit.x, errors, TRUTH, strict=True):
        print("{:6}{:10.4f}{:16.4f}{:7.2f}".format(*row))
    return fit.x, errors


if __name__ == "__main__":
    main()
