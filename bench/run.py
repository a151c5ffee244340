"""Time and memory of gradients beside their peers: tables, a plot, and the speed targets.

Every peer is first checked to give the same gradient. Run it on an idle machine.
"""

import argparse
import gc
import os
import platform
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import autograd
import autograd.numpy as anp
import matplotlib.figure
import numpy as np

import closure_tapes
import densities
import flattape as ft
import matrices
import passive_loops
import workloads
from closure_tapes import Graph, Wengert
from measure import best_time, peak_bytes, print_table, print_targets, progress

NODES_PER_STEP = 10
EAGER, WENGERT, GRAPH = "flattape", "Wengert list", "micrograd style"
PLAIN, AUTOGRAD = "plain call", "autograd"
# Beyond these sizes a peer takes minutes, or tracing its allocations takes most of the memory.
MOST_NODES = {AUTOGRAD: 10**5}
MOST_TRACED = {WENGERT: 10**6, GRAPH: 10**6}


def scalar_loop(p, steps):
    """Euler steps of a damped Duffing oscillator, with a sum over its path."""
    stiffness, hardening, position, velocity, total = p[0], p[1], p[2], p[3], 0.0
    for _ in range(steps):
        square = position * position
        force = 1.0 - (stiffness + hardening * square) * position
        velocity = 0.9 * velocity + force
        position = position + velocity
        total = total + 0.001 * square
    return total


def rosenbrock(numpy, x):
    return numpy.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


P = np.array([0.2, 0.01, 0.5, 0.1])


def compare(peers, sizes, arguments, time, limits=({}, {})):
    """For each size and peer, the seconds and the peak bytes of a gradient; None if skipped."""
    seconds, memory = {}, {}
    for size in progress(sizes, "sizes"):
        args = arguments(size)
        expected = peers[EAGER](*args)
        for name, f in progress(peers.items(), f"peers at {size:,}"):
            seconds[size, name] = memory[size, name] = None
            if size <= limits[0].get(name, size):
                if name != PLAIN and size <= 10**5:
                    np.testing.assert_allclose(f(*args), expected, rtol=1e-9, atol=1e-12)
                seconds[size, name] = time(f, *args)
                if size <= limits[1].get(name, size):
                    memory[size, name] = peak_bytes(f, *args)
    return seconds, memory


def per_size(title, unit, results, scale):
    sizes, names = (list(dict.fromkeys(part)) for part in zip(*results, strict=True))
    rows = [
        [f"{n:,}", *(None if results[n, x] is None else scale * results[n, x] / n for x in names)]
        for n in sizes
    ]
    print_table(title, [unit, *names], rows)


def sweep_times(nodes, time):
    with ft.Tape() as tape:
        result = scalar_loop(tape.var(P), nodes // NODES_PER_STEP)
    assert tape.n_nodes == nodes + len(P) + 1
    ours = time(tape.backward, result)
    assert np.count_nonzero(tape.adjoints) > 0.99 * nodes  # the sweep has skipped nothing
    theirs = time(scalar_loop([Wengert(x) for x in P.tolist()], nodes // NODES_PER_STEP).sweep)
    Wengert.tape.clear()
    return ours, theirs


class Nodes(list):
    size = property(len)


def start_up_times(time):
    def python(code):
        # The peers have their bytecode from pip, where an editable install has to write its own.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([sys.executable, "-c", code], check=True, env=environment)

    first = (
        "import numpy, flattape; flattape.grad(lambda x: numpy.sum(x * x) * x[0])(numpy.ones(3))"
    )
    python(first)  # warms Numba's cache
    return time(python, first), time(python, "import numba, scipy.special")


def report_indexed_loop(size, time):
    """Closure tapes index a list of ready nodes, where flattape makes a value at each read."""
    f, x = workloads.rosenbrock.py_func, workloads.wave(size // 8)
    theirs, ours = closure_tapes.gradient(Wengert, f, Nodes), ft.grad(f)
    np.testing.assert_allclose(theirs(x), ours(x), rtol=1e-9)
    speed, memory = (measure(theirs, x) / measure(ours, x) for measure in (time, peak_bytes))
    print(f"On the Rosenbrock loop, {WENGERT} / flattape: time {speed:.2f}, memory {memory:.2f}")


def report_targets(loop_peers, loop, loop_bytes, vector, time, others):
    size = min(10**5, max(n for n, _ in loop))
    ours, theirs = sweep_times(size, time)
    gc.disable()
    without_gc = [time(loop_peers[x], P, size // NODES_PER_STEP) for x in (WENGERT, EAGER)]
    gc.enable()
    ratio = without_gc[0] / without_gc[1]
    print(f"\nWith the garbage collector off, {WENGERT} / flattape: {ratio:.2f}")
    report_indexed_loop(size, time)
    first_gradient, imports = start_up_times(partial(time, budget=10 * time.keywords["budget"]))
    closures = f"closure tape / flattape, {size:,} operations:"
    best_time_of, best_bytes = (min(x[size, WENGERT], x[size, GRAPH]) for x in (loop, loop_bytes))
    targets = [
        (f"{closures} gradient time", best_time_of / loop[size, EAGER], 3),
        (f"{closures} sweep time", theirs / ours, 50),
        (f"{closures} peak memory", best_bytes / loop_bytes[size, EAGER], 8),
        *(
            (f"autograd / flattape, Rosenbrock of {n:,}", vector[n, AUTOGRAD] / vector[n, EAGER], x)
            for n, x in [(10**2, 2), (10**4, 1), (10**6, 0.5)]
            if (n, EAGER) in vector
        ),
        ("importing Numba and SciPy / a first gradient", imports / first_gradient, 1 / 3),
        *others,
    ]
    print_targets(targets)


def draw(panels, path):
    plot = matplotlib.figure.Figure(figsize=(11, 7.5), layout="constrained")
    names = [EAGER, WENGERT, GRAPH, AUTOGRAD, PLAIN]
    for axes, (title, unit, label, results) in zip(plot.subplots(2, 2).flat, panels, strict=True):
        for i, name in enumerate(names):
            points = [(n, y) for (n, peer), y in results.items() if peer == name and y]
            if points:
                axes.loglog(*zip(*points, strict=True), "o-", color=f"C{i}", label=name)
        axes.set(title=title, xlabel=unit, ylabel=label)
        axes.grid(alpha=0.3)
        axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    plot.savefig(path, dpi=80)
    print(f"\nThe plot is in {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small sizes, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("out"))
    options = parser.parse_args()
    time = partial(best_time, budget=0.01 if options.smoke else 0.5)
    packages = ", ".join(f"{x} {version(x)}" for x in ("numpy", "numba", "autograd"))
    print(f"Python {platform.python_version()}, {packages}, {platform.machine()}")

    loop_peers = {
        PLAIN: lambda p, steps: scalar_loop(p.tolist(), steps),
        EAGER: ft.grad(scalar_loop),
        WENGERT: closure_tapes.gradient(Wengert, scalar_loop),
        GRAPH: closure_tapes.gradient(Graph, scalar_loop),
        AUTOGRAD: autograd.grad(scalar_loop),
    }
    sizes = [10**k for k in range(2, 5 if options.smoke else 8)]
    limits = MOST_NODES, MOST_TRACED
    loop, loop_bytes = compare(loop_peers, sizes, lambda n: (P, n // NODES_PER_STEP), time, limits)
    per_size("A scalar loop, nanoseconds per operation", "operations", loop, 1e9)
    per_size("A scalar loop, peak bytes per operation", "operations", loop_bytes, 1)

    peers = {
        PLAIN: partial(rosenbrock, np),
        EAGER: ft.grad(partial(rosenbrock, np)),
        AUTOGRAD: autograd.grad(partial(rosenbrock, anp)),
    }
    vector, vector_bytes = compare(peers, sizes[:5], lambda n: (workloads.wave(n),), time)
    per_size("Vectorised Rosenbrock, nanoseconds per variable", "variables", vector, 1e9)
    per_size("Vectorised Rosenbrock, peak bytes per variable", "variables", vector_bytes, 1)

    parts = (passive_loops, densities, matrices)
    others = [target for part in parts for target in part.report(time, options.smoke)]
    report_targets(loop_peers, loop, loop_bytes, vector, time, others)

    panels = [
        ("Scalar loop: time", "operations", "seconds", loop),
        ("Scalar loop: memory", "operations", "peak bytes", loop_bytes),
        ("Vectorised Rosenbrock: time", "variables", "seconds", vector),
        ("Vectorised Rosenbrock: memory", "variables", "peak bytes", vector_bytes),
    ]
    draw(panels, options.out / "benchmarks.png")


if __name__ == "__main__":
    main()
