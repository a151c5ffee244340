"""A fused normal log-density beside the same sum written in NumPy."""

import numpy as np

import flattape as ft
from flattape import stats
from measure import peak_bytes, print_table, progress


def unfused(loc, scale, data):
    z = (data - loc) / scale
    return -0.5 * np.sum(z * z) - len(data) * np.log(scale * np.sqrt(2 * np.pi))


def fused(loc, scale, data):
    return stats.norm_logpdf(data, loc, scale)


def added_to_the_tape(f, data):
    with ft.Tape() as tape:
        loc, scale = tape.var(0.5), tape.var(2.0)
        nodes, edges = tape.n_nodes, tape.n_edges
        f(loc, scale, data)
        return tape.n_nodes - nodes, tape.n_edges - edges


def report(time, smoke):
    """Print the table, and return the targets as rows of (name, measured, at least)."""
    data = np.random.default_rng(0).normal(size=10**4 if smoke else 10**6)
    args, rows, results, seconds, sizes = (0.5, 2.0, data), [], [], {}, {}
    forms = {"NumPy expression": unfused, "stats.norm_logpdf": fused}
    for name, f in progress(forms.items(), "densities"):
        gradient = ft.value_and_grad(f, (0, 1))
        results.append(np.hstack(gradient(*args)))
        seconds[f], sizes[f] = time(gradient, *args), added_to_the_tape(f, data)
        counts = [f"{count:,}" for count in sizes[f]]
        times = [1e3 * time(f, *args), 1e3 * seconds[f]]
        rows.append([name, *counts, *times, peak_bytes(gradient, *args) / 1e6])
    np.testing.assert_allclose(*results, rtol=1e-9)
    header = ["", "nodes", "edges", "plain call, ms", "gradient, ms", "peak MB"]
    print_table(f"Normal log-density of {len(data):,} points, in loc and scale", header, rows)
    return [
        ("fused density is one node and two edges", float(sizes[fused] == (1, 2)), 1.0),
        ("fused density's gradient, speed-up over NumPy's", seconds[unfused] / seconds[fused], 2.0),
    ]
