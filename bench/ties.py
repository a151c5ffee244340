"""What a gradient costs on a tie, in gradients of the same function at a point close by."""

import argparse
import math
from functools import partial

import numpy as np
from numba import njit
from scipy import special

import flattape as ft
from measure import best_time, in_turns, print_table, print_targets, progress

MOST_FOR_NETWORK, MOST_IF_PROBED = 2, 8
RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(size=(2000, 20)), RNG.integers(2, size=2000).astype(float)


def network(layers):
    hidden = FEATURES
    for weights, biases in layers[:-1]:
        hidden = np.maximum(hidden @ weights + biases, 0.0)
    z = (hidden @ layers[-1][0] + layers[-1][1])[:, 0]
    return np.sum(np.maximum(z, 0.0) - z * LABELS + np.log1p(np.exp(-np.abs(z))))


def zeroed_layers(width):
    shapes = [(20, width), (width, width), (width, width)]
    hidden = [(RNG.normal(size=x) / math.sqrt(x[0]), np.zeros(width)) for x in shapes]
    return [*hidden, (np.zeros((width, 1)), np.zeros(1))]


def clipped_loss(w, features, labels):
    z = features @ w
    return np.sum(np.clip(z, 0.0, None) - z * labels + np.log1p(np.exp(-np.abs(z))))


def looped_loss(w, features, labels):
    total = 0.0
    for i in range(len(labels)):
        z = 0.0
        for j in range(len(w)):
            if w[j] != 0.0:
                z += w[j] * features[i, j]
        total += max(z, 0.0) - z * labels[i] + math.log1p(math.exp(-abs(z)))
    return total


def mixture(weights):
    with np.errstate(divide="ignore"):
        return np.sum(special.logsumexp(np.log(weights) - FEATURES**2, axis=1))


def warm_start(rates, x):
    while np.max(np.abs(residual := x * np.exp(x) - rates)) > 1e-12:
        x = x - residual / ((1.0 + x) * np.exp(x))
    return np.sum(x)


def cases():
    """By name: the function, the tie, further arguments, and the target."""
    zeros, rates = np.zeros(20), np.linspace(1.0, 2.0, 20_000)
    many = np.tile(FEATURES, (50, 1)), np.tile(LABELS, 50)
    probed = {
        "logistic loss, arrays": (clipped_loss, zeros, many),
        "skipped zeros, Python loop": (
            looped_loss,
            np.eye(20)[0] + 0.1 * (np.arange(20) > 1),
            (FEATURES[:200], LABELS[:200]),
        ),
        "skipped zeros, @njit": (njit(looped_loss), 0.1 * np.arange(20.0), many),
        "mixture weight of 0": (mixture, np.arange(20.0) / 190, ()),
        "Newton, warm start": (warm_start, rates, (special.lambertw(rates).real,)),
    }
    return {
        f"ReLU network, width {x}": (network, zeroed_layers(x), (), MOST_FOR_NETWORK)
        for x in (8, 64)
    } | {name: (*case, MOST_IF_PROBED) for name, case in probed.items()}


def nudged(x):
    if isinstance(x, np.ndarray):
        return x + 1e-3 * RNG.uniform(0.5, 1.0, x.shape)
    return type(x)(map(nudged, x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="short timings, to see that it runs")
    best = partial(best_time, budget=0.001 if parser.parse_args().smoke else 0.3)
    rows, targets = [], []
    for name, (f, x, args, most) in progress(cases().items(), "Ties"):
        gradient = ft.grad(f)
        near, tied = in_turns(best, (gradient, nudged(x), *args), (gradient, x, *args))
        rows.append([name, 1e3 * near, 1e3 * tied, tied / near])
        targets.append((f"{name}: on a tie / close by", tied / near, most))
    print_table("Gradients on ties", ["function", "ms close by", "ms on the tie", "ratio"], rows)
    print_targets(targets, "at most")


if __name__ == "__main__":
    main()
