"""The Greeks of an Asian option, from a Monte Carlo pricer in plain NumPy.

One gradient gives the slopes in all of the market's numbers, on the same simulated paths. The
average is geometric, so a formula gives the price too, and its gradient checks the simulation.
Gamma cannot be had in this way: on each path the payoff has a kink, and no curvature there.
"""

import math
import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm
from tqdm import tqdm

import flattape as ft

STRIKE, DATES, BATCHES = 100.0, 12, 20
GREEKS = {"spot": "Delta", "volatility": "Vega", "rate": "Rho"}


def simulated_price(market, draws):
    step, volatility = 1.0 / DATES, market["volatility"]
    moves = (market["rate"] - 0.5 * volatility**2) * step + volatility * math.sqrt(step) * draws
    average = market["spot"] * np.exp(np.cumsum(moves, axis=1).mean(axis=1))
    return math.exp(-market["rate"]) * np.maximum(average - STRIKE, 0.0).mean()


def exact_price(market):
    """The logarithm of the average is normal."""
    drift = (market["rate"] - 0.5 * market["volatility"] ** 2) * (DATES + 1) / (2 * DATES)
    spread = market["volatility"] * math.sqrt((DATES + 1) * (2 * DATES + 1) / 6) / DATES
    z = (math.log(market["spot"] / STRIKE) + drift) / spread
    forward = market["spot"] * math.exp(drift + 0.5 * spread**2)
    return math.exp(-market["rate"]) * (forward * norm.cdf(z + spread) - STRIKE * norm.cdf(z))


def greeks(price, spot, *args):
    slopes = ft.grad(price)({"spot": spot, "volatility": 0.25, "rate": 0.03}, *args)
    return [slopes[name] for name in GREEKS]


def plot(spots, found, errors, exact, path):
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    figure.suptitle("An Asian call with a strike of 100, over one year")
    columns = figure.subplots(2, 3, sharex=True, height_ratios=[2, 1]).T
    for i, (name, (top, bottom)) in enumerate(zip(GREEKS, columns, strict=True)):
        top.plot(spots, exact[:, i], label="formula")
        top.plot(spots, found[:, i], ".", color="black", label="Monte Carlo")
        top.set(title=f"{GREEKS[name]}: the slope in the {name}")
        bottom.axhline(0.0)
        bottom.errorbar(spots, (found - exact)[:, i], 2 * errors[:, i], fmt=".", color="black")
        bottom.set(xlabel="spot")
    columns[0, 0].legend()
    columns[0, 1].set(ylabel="error ± 2 s.e.")
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="option_greeks.png", paths=200_000):
    rng, spots = np.random.default_rng(0), np.linspace(75.0, 135.0, 13)
    shape = BATCHES, paths // BATCHES, DATES  # batches keep the tape small, and give the errors
    samples = [
        [greeks(simulated_price, spot, draws) for draws in rng.normal(size=shape)]
        for spot in tqdm(spots, desc="spots", disable=None)
    ]
    found, errors = np.mean(samples, axis=1), np.std(samples, axis=1, ddof=1) / math.sqrt(BATCHES)
    exact = np.array([greeks(exact_price, spot) for spot in spots])
    print(f"At a spot of {spots[5]:.0f}, from {paths:,} paths:")
    print("       Monte Carlo  standard error  formula")
    for row in zip(GREEKS.values(), found[5], errors[5], exact[5], strict=True):
        print("{:6}{:12.4f}{:16.4f}{:9.4f}".format(*row))
    plot(spots, found, errors, exact, path)
    return found, errors, exact


if __name__ == "__main__":
    main(*sys.argv[1:2])
