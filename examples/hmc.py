"""Hamiltonian Monte Carlo for a logistic regression, wholly inside `@njit`.

The data are simulated, so the posterior can be compared with the true coefficients.
"""

import sys
import time

import numpy as np
from matplotlib.figure import Figure
from numba import njit

import flattape as ft
from flattape import stats


@njit
def log_posterior(beta, features, outcomes):
    prior = stats.norm_logpdf(beta, 0.0, 2.5)
    return prior + stats.bernoulli_logit_logpmf(outcomes, features @ beta)


@njit
def sample(density_and_slope, position, data, draws, step, leaps):
    np.random.seed(0)
    chain, accepted = np.empty((draws, len(position))), 0
    density, slope = density_and_slope(position, *data)
    for draw in range(draws):
        momentum = np.random.standard_normal(len(position))
        energy = 0.5 * momentum @ momentum - density
        size = step * np.random.uniform(0.5, 1.5)
        proposal, new_density, new_slope = position, density, slope
        for _ in range(leaps):
            momentum = momentum + 0.5 * size * new_slope
            proposal = proposal + size * momentum
            new_density, new_slope = density_and_slope(proposal, *data)
            momentum = momentum + 0.5 * size * new_slope
        if np.log(np.random.random()) < energy - (0.5 * momentum @ momentum - new_density):
            position, density, slope = proposal, new_density, new_slope
            accepted += 1
        chain[draw] = position
    return chain, accepted / draws


def plot(chain, truth, path):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    figure.suptitle("Posterior of a logistic regression on simulated data, and the true values")
    columns = figure.subplots(2, len(truth), sharex="col", sharey="row", height_ratios=[2, 1]).T
    for i, (top, bottom) in enumerate(columns):
        top.hist(chain[:, i], bins=30, density=True)
        bottom.plot(chain[:, i], np.arange(len(chain)), linewidth=0.2)
        bottom.set(xlabel=f"coefficient {i}" if i else "intercept")
        for axes in (top, bottom):
            axes.axvline(truth[i], color="black", linestyle="--")
    columns[0, 0].set(ylabel="density")
    columns[0, 1].set(ylabel="draw")
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="hmc.png"):
    rng = np.random.default_rng(1)
    truth = np.array([-0.5, 1.0, 2.0, 0.0])
    features = np.column_stack([np.ones(400), rng.normal(size=(400, 3))])
    outcomes = rng.random(400) < 1 / (1 + np.exp(-features @ truth))
    problem = ft.value_and_grad(log_posterior), np.zeros(4), (features, outcomes)

    sample(*problem, 1, 0.08, 1)  # compiles
    draws, leaps, start = 4000, 8, time.perf_counter()
    chain, acceptance = sample(*problem, draws, 0.08, leaps)
    seconds = time.perf_counter() - start
    print(f"{draws * leaps:,} gradients in {seconds:.2f} s; {acceptance:.0%} of proposals accepted")
    print("true   posterior mean and sd")
    for true, column in zip(truth, chain[500:].T, strict=True):
        print(f"{true:5.2f}  {column.mean():5.2f} {column.std():5.2f}")
    plot(chain[500:], truth, path)
    return truth, chain[500:]


if __name__ == "__main__":
    main(*sys.argv[1:2])
