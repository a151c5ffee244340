"""Recover a plate's conductivity in every cell, through an `@njit` simulator that works in place.

Each edge of the plate is heated in turn, and a grid of thermometers is read as the heat spreads.
The readings are simulated, with noise. One gradient gives the slopes in all the cells.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from numba import njit
from scipy.optimize import minimize
from tqdm import tqdm

import flattape as ft

NOISE, SMOOTHING, READINGS = 0.002, 10.0, 8
SPACING = 3  # cells from one thermometer to the next
RATE, LIMIT = 0.08, np.log(3.0)  # steps are stable while RATE * conductivity < 1/4


@njit
def readings(log_conductivity, edge):
    """Explicit steps of the heat equation, with one edge held at 1 and the others insulated."""
    n = len(log_conductivity)
    k, heat, change = np.exp(log_conductivity), np.zeros((n, n)), np.zeros((n, n))
    thermometers = heat[1::SPACING, 1::SPACING]
    found = np.empty((READINGS, *thermometers.shape))
    for reading in range(READINGS):
        for _ in range(n * n // 12):
            for i in range(n):
                if edge < 2:
                    heat[-edge, i] = 1.0
                else:
                    heat[i, 2 - edge] = 1.0
            for i in range(n):
                for j in range(n):
                    change[i, j] = 0.0
                    for a, b in ((i - 1, j), (i, j - 1)):
                        if a >= 0 and b >= 0:
                            flow = 0.5 * RATE * (k[i, j] + k[a, b]) * (heat[a, b] - heat[i, j])
                            change[i, j] += flow
                            change[a, b] -= flow
            for i in range(n):
                for j in range(n):
                    heat[i, j] += change[i, j]
        for i, j in np.ndindex(thermometers.shape):
            found[reading, i, j] = thermometers[i, j]
    return found


def misfit(x, data, size):
    """Plain NumPy around the simulator. The penalty fills in between the thermometers."""
    field = x.reshape(size, size)
    errors = sum(np.sum((readings(field, edge) - data[edge]) ** 2) for edge in range(4))
    roughness = np.sum(np.diff(field, axis=0) ** 2) + np.sum(np.diff(field, axis=1) ** 2)
    return 0.5 * errors / NOISE**2 + SMOOTHING * roughness


def true_field(size):
    """A patch that conducts well, and a slanting one that insulates."""
    y, x = (np.indices((size, size)) + 0.5) / size
    good = np.exp(-((x - 0.3) ** 2 + (y - 0.7) ** 2) / 0.03)
    poor = np.exp(-((x - y - 0.3) ** 2) / 0.03 - (x + y - 1.0) ** 2 / 0.2)
    return 0.9 * good - 0.9 * poor


def plot(truth, field, history, path):
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    titles = "Simulated plate, thermometers", "Recovered"
    for axes, values, title in zip(maps, (truth, field), titles, strict=True):
        image = axes.imshow(values, "RdBu_r", vmin=-1.0, vmax=1.0, origin="lower")
        axes.set(title=title, xticks=[], yticks=[])
    places = np.arange(1, len(truth), SPACING)
    maps[0].scatter(*np.meshgrid(places, places), s=4, color="black")
    figure.colorbar(image, ax=maps, label="log conductivity", shrink=0.9)
    curve.semilogy(np.arange(1, len(history) + 1), history)
    curve.set(title="Misfit", xlabel="iteration of L-BFGS-B")
    figure.savefig(path)
    print(f"The plot is in {path}")


def main(path="heat_field.png", size=24, iterations=100):
    truth, history = true_field(size), []
    data = np.array([readings(truth, edge) for edge in range(4)])
    data += NOISE * np.random.default_rng(0).normal(size=data.shape)
    with tqdm(total=iterations, desc="L-BFGS-B", disable=None) as bar:

        def report(intermediate_result):
            history.append(intermediate_result.fun)
            bar.update()

        fit = minimize(
            x0=np.zeros(size * size),
            args=(data, size),
            bounds=[(-LIMIT, LIMIT)] * size**2,
            callback=report,
            options={"maxiter": iterations},
            **ft.interop.for_minimize(misfit, "L-BFGS-B"),
        )
    field = fit.x.reshape(size, size)
    error = np.linalg.norm(field - truth) / np.linalg.norm(truth)
    print(f"Fitted {field.size} cells to {data.size:,} readings with {fit.njev} gradients.")
    print(f"The recovered field is within {error:.0%} of the true one, in the 2-norm.")
    plot(truth, field, history, path)
    return truth, field


if __name__ == "__main__":
    main(*sys.argv[1:2])
