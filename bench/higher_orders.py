"""Second derivatives, sparse Hessians and checkpoints: tables, and their speed and memory targets.

JAX and CasADi are shown as skipped if they are not installed. Run it on an idle machine.
"""

import argparse
import math
import os
import subprocess
import sys
from functools import partial

import numpy as np
from numba import njit
from scipy import sparse

import flattape as ft
from measure import best_time, in_turns, peer, print_table, print_targets, progress, timed
from workloads import WORKLOADS, rosenbrock, wave

HVP_IN_GRADIENTS = 5.5


def products(best):
    rows = []
    for name, (f, x, args) in progress(WORKLOADS.items(), "Hessian-vector products"):
        gradient, product, v = ft.value_and_grad(f), ft.hvp(f), wave(x.size, 3.0)
        again = ft.vjp(lambda x, f=f, args=args: ft.grad(f)(x, *args), x)[1]
        wanted = product(x, v, *args)
        np.testing.assert_allclose(again(v)[0], wanted, atol=1e-9 * np.abs(wanted).max())
        gradient(x, *args)
        calls = (gradient, x, *args), (product, x, v, *args), (again, v)
        times = [1e6 * t for t in in_turns(best, *calls)]
        rows.append([name, *times[:2], times[1] / times[0], times[2]])
    header = ["workload", "gradient", "HVP", "ratio", "a further product at that point"]
    print_table("Hessian-vector products, microseconds", header, rows)
    mean = math.prod(row[3] for row in rows) ** (1 / len(rows))
    return [("HVP / gradient, geometric mean", mean, HVP_IN_GRADIENTS)]


def vectorised_terms(x):
    return 100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2


def with_flattape(size):
    os.environ["FLATTAPE_CACHE_BYTES"] = "0"  # the set-up then includes compiling
    return ft.hessian(njit(rosenbrock.py_func), sparse=True), lambda matrix: matrix


def with_casadi(symbols, size):
    """It finds the pattern once. The result goes to a buffer, which spares its slow conversions."""
    casadi = peer("casadi")
    x = getattr(casadi, symbols).sym("x", size)
    function = casadi.Function("h", [x], [casadi.hessian(casadi.sum1(vectorised_terms(x)), x)[0]])
    pattern, (buffer, evaluate) = function.sparsity_out(0), function.buffer()
    data = np.empty(pattern.nnz())
    buffer.set_res(0, memoryview(data))

    def hessian(x):
        buffer.set_arg(0, memoryview(x))
        evaluate()
        return data

    return hessian, lambda data: sparse.csc_array((data, pattern.row(), pattern.colind()))


def with_jax(size):
    """It has no sparse derivatives, so it is told the pattern: three products, compiled as one."""
    jax = peer("jax")
    jax.config.update("jax_enable_x64", True)
    gradient = jax.grad(lambda x: vectorised_terms(x).sum())
    seeds = jax.numpy.asarray(1.0 * (np.arange(size) % 3 == np.arange(3)[:, None]))
    product = jax.vmap(lambda x, v: jax.jvp(gradient, (x,), (v,))[1], (None, 0))
    compiled = jax.jit(product)

    def matrix(lanes):
        pattern = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(size, size)).tocoo()
        return sparse.csr_array((lanes[pattern.col % 3, pattern.row], (pattern.row, pattern.col)))

    return lambda x: np.asarray(compiled(x, seeds)), matrix


def sparse_hessians(best, sizes):
    ways = {
        "flattape": ("flattape", with_flattape),
        "CasADi, SX": ("casadi", partial(with_casadi, "SX")),
        "CasADi, MX": ("casadi", partial(with_casadi, "MX")),
        "JAX, given the pattern": ("jax", with_jax),
    }
    rows, ours = [], []
    for size in sizes:
        x, gradient = wave(size), ft.value_and_grad(rosenbrock)
        wanted = ft.hessian(rosenbrock, sparse=True)(x)
        gradient(x)
        unit = best(gradient, x)
        for name, (package, prepare) in progress(ways.items(), f"sparse Hessians of {size:,}"):
            if peer(package) is None or (name == "CasADi, SX" and size > 10**5):  # gigabytes
                rows.append([f"{size:,}", name, None, None, None])
                continue
            (hessian, as_matrix), preparing = timed(prepare, size)
            result, first = timed(hessian, x)
            assert abs(as_matrix(result) - wanted).max() < 1e-9
            seconds = best(hessian, x)
            rows.append([f"{size:,}", name, preparing + first, 1e3 * seconds, seconds / unit])
            ours += [rows[-1]] if package == "flattape" else []
    header = ["variables", "", "set-up and first call, s", "each call, ms", "flattape's gradients"]
    print_table("The sparse Hessian of Rosenbrock", header, rows)
    return [
        (f"sparse Hessian / gradient, n = {sizes[0]:,}", ours[0][4], 100),
        ("sparse Hessian, time for ten times the size", ours[1][3] / ours[0][3], 15),
    ]


@njit
def diffuse(i, u, p):
    """A step of a ring of reacting and diffusing cells."""
    new = np.empty_like(u)
    for k in range(u.size):
        flow = u[k - 1] - 2.0 * u[k] + u[k + 1 - u.size]
        new[k] = u[k] + 1e-6 * (p[0] * flow + p[1] * u[k] * (1.0 - u[k] * u[k]))
    return new


@njit
def whole(x, steps):
    u, p = x[2:], x[:2]
    for i in range(steps):
        u = diffuse(i, u, p)
    return np.sum(u * u)


def checkpointed(x, steps):
    u = ft.checkpointed_loop(diffuse, x[2:], steps, x[:2])
    return np.sum(u * u)


LOOPS = {"Python": checkpointed, "@njit": njit(checkpointed)}
START = np.concatenate([[1.0, 2.0], wave(100)])


def status_megabytes(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e3


def print_extra_memory(caller, steps):
    """The growth of this process's peak resident memory, once all is compiled."""
    gradient = ft.grad(LOOPS[caller])
    gradient(START, 3)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status_megabytes("VmRSS")
    gradient(START, steps)
    print(status_megabytes("VmHWM") - before)


def long_loops(best, steps, short=1000):
    reference = ft.grad(whole)
    wanted = reference(START, 20 * short)
    unit, rows, targets = best(reference, START, short) / short, [], []
    for caller, f in LOOPS.items():
        gradient = ft.grad(f)
        np.testing.assert_allclose(gradient(START, 20 * short), wanted, rtol=1e-9)
        for count in progress((steps // 100, steps // 10, steps), f"checkpoints from {caller}"):
            command = [sys.executable, __file__, "--memory", caller, str(count)]
            megabytes = float(subprocess.check_output(command)) if count > 1000 else None
            cost = best(gradient, START, count) / count
            rows.append([caller, f"{count:,}", 1e6 * cost, cost / unit, megabytes])
        targets += [
            (f"checkpointed / short run, a step, called from {caller}", cost / unit, 3),
            (f"extra MB of {steps:,} steps, called from {caller}", megabytes, 200),
        ]
    header = ["loop called from", "steps", "us a step", f"/ {short:,} steps unbroken", "extra MB"]
    print_table("The gradient of a checkpointed simulation of 100 variables", header, rows)
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small sizes, to see that it runs")
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory:
        return print_extra_memory(options.memory[0], int(options.memory[1]))
    best, scale = partial(best_time, budget=0.01 if options.smoke else 0.5), 100**options.smoke
    targets = products(best) + sparse_hessians(best, [10**5 // scale, 10**6 // scale])
    print_targets(targets + long_loops(best, 10**6 // scale), "at most")


if __name__ == "__main__":
    main()
