"""Time and memory of each recorder at one size and at ten times that."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import flattape as ft
import workloads
from measure import best_time, peak_bytes, print_table, print_targets, progress

FACTOR, MOST_MEMORY, MOST_TIME = 10, 12, 15


def vectorised(x):
    return np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


def exact(x):
    a = x[1:] - x[:-1] ** 2
    return np.append(-400.0 * a * x[:-1] - 2.0 * (1.0 - x[:-1]), 0.0) + np.append(0.0, 200.0 * a)


# Each makes a gradient of Rosenbrock's function. At the smaller size it is already past the caches.
RECORDERS = {
    "eager scalars": (lambda: ft.grad(workloads.rosenbrock.py_func), 100_000),
    "eager arrays": (lambda: ft.grad(vectorised), 500_000),
    "native": (lambda: ft.grad(workloads.rosenbrock), 2_000_000),
    "replay": (lambda: ft.jit(ft.grad(vectorised)), 4_500_000),
}


def cost(make, size, budget):
    """The seconds of a warm call, and the peak bytes of a first one, which includes any trace."""
    x, gradient = workloads.wave(size), make()
    memory = peak_bytes(make(), x)
    with ThreadPoolExecutor(1) as thread:  # whose pool of tapes ends with it
        found = thread.submit(gradient, x).result()
        np.testing.assert_allclose(found[:999], exact(x[:1000])[:999], rtol=1e-9, atol=1e-9)
        return thread.submit(partial(best_time, gradient, x, budget=budget)).result(), memory


def scaling(smoke=False):
    """Prints the table. Returns the targets, whose bounds are upper ones."""
    rows, targets = [], []
    for name, (make, size) in progress(RECORDERS.items(), "Scaling"):
        sizes = [(5000 if smoke else size) * factor for factor in (1, FACTOR)]
        cost(make, 3000, 0.001)  # compiling is not part of it
        times, peaks = zip(*[cost(make, n, 0.001 if smoke else 1.0) for n in sizes], strict=True)
        for n, seconds, peak in zip(sizes, times, peaks, strict=True):
            rows.append([name, f"{n:,}", 1e3 * seconds, 1e9 * seconds / n, peak / 1e6, peak / n])
        title = f"{name}, {FACTOR} times the size"
        targets.append((f"{title}: memory", peaks[1] / peaks[0], MOST_MEMORY))
        targets.append((f"{title}: time", times[1] / times[0], MOST_TIME))
    header = ["recorder", "inputs", "ms", "ns an input", "peak MB", "bytes an input"]
    print_table("The gradient of Rosenbrock's function", header, rows)
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small sizes, to see that it runs")
    print_targets(scaling(parser.parse_args().smoke), "at most")


if __name__ == "__main__":
    main()
