"""Gradients of realistic `@njit` programs beside their plain calls: run time and compile time.

Each program gets two processes of its own. The first has empty caches, and times the first plain
call and then the first gradient. The second only takes the gradient. Run it on an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from types import SimpleNamespace

import numpy as np
from numba import njit

import flattape as ft
from measure import best_time, print_table, print_targets, progress


@njit
def tiny(x):
    return x[0] * x[1] + x[2]


@njit
def tiny_scalar(x):
    return x * x


TINY = SimpleNamespace(name="tiny", f=tiny, x=np.array([1.0, 2.0, 3.0]), args=())


def programs():
    from compiled_programs import PROGRAMS  # it compiles, which `tiny` must not profit from

    return {program.name: program for program in PROGRAMS}


def seconds(f, *args):
    start = time.perf_counter()
    f(*args)
    return time.perf_counter() - start


def measure_here(name, is_cold):
    program = TINY if name == TINY.name else programs()[name]
    f, gradient, args = program.f, ft.value_and_grad(program.f), (program.x, *program.args)
    if not is_cold:
        return [seconds(gradient, *args)]
    first_calls = [seconds(f, *args), seconds(gradient, *args)]
    np.testing.assert_allclose(gradient(*args)[0], f(*args), rtol=1e-10)
    return [*first_calls, best_time(f, *args), best_time(gradient, *args)]


def measure(name):
    """Seconds of Numba's compilation, the cold gradient, the warm calls and the cached gradient."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"NUMBA_CACHE_DIR": folder, "FLATTAPE_CACHE_DIR": folder}
        commands = [[sys.executable, __file__, option, name] for option in ("--cold", "--warm")]
        return [x for c in commands for x in json.loads(subprocess.check_output(c, env=variables))]


def call_overhead(f, x):
    """In loops, because one reading of the clock costs as much as a call."""
    calls = f, ft.grad(f), ft.value_and_grad(f)
    timers = [timeit.Timer("g(x)", globals={"g": g, "x": x}) for g in calls]
    return [1e9 * min(timer.repeat(30, 5000)) / 5000 for timer in timers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs; by default, all")
    parser.add_argument("--cold", help=argparse.SUPPRESS)
    parser.add_argument("--warm", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if name := options.cold or options.warm:
        return print(json.dumps(measure_here(name, bool(options.cold))))

    rows, ratios, shares, warm_shares = [], [], [], []
    for name in progress(options.names or [*programs(), TINY.name], "programs"):
        numba, cold, plain, gradient, warm = measure(name)
        rows.append([name, 1e6 * plain, 1e6 * gradient, gradient / plain, numba, cold, warm])
        ratios += [gradient / plain] if name != TINY.name or options.names else []
        shares.append(cold / (3 * numba + 2))
        warm_shares.append(warm / cold)
    header = ["program", "plain, us", "gradient, us", "ratio", "Numba, s", "cold, s", "cached, s"]
    print_table("Realistic @njit programs", header, rows)
    calls = {"vector": call_overhead(tiny, TINY.x), "scalar": call_overhead(tiny_scalar, 2.0)}
    header = ["argument", "plain", "grad", "value_and_grad"]
    print_table("A tiny function, nanoseconds", header, [[k, *v] for k, v in calls.items()])
    targets = [
        ("gradient / plain call, geometric mean", statistics.geometric_mean(ratios), 10),
        ("cold / (3 Numba compilations + 2 s), worst", max(shares), 1),
        ("cached / cold, worst", max(warm_shares), 1 / 3),
        ("tiny gradient / plain call, worst", max(max(x) / x[0] for x in calls.values()), 10),
    ]
    print_targets(targets, "at most")


if __name__ == "__main__":
    main()
