"""`jit` and `vmap`: tables, and their speed targets.

CasADi, JAX and PyTorch are shown as skipped if they are not installed. Run it on an idle machine.
"""

import argparse
import math
import os
import types
import warnings
from functools import partial
from statistics import geometric_mean

import numpy as np
from scipy import special

import flattape as ft
import networks
import workloads
from measure import best_time, in_turns, peer, print_table, print_targets, progress, timed

close = partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-9)


def in_python(f, **names):
    """The workload and its helper without `@njit`."""
    names = {"math": math, "np": np, "rates": workloads.rates.py_func} | names
    return types.FunctionType(f.py_func.__code__, names)


def with_casadi(casadi, f, x, args):
    """Its SX graph, evaluated in its own buffers, and the seconds that building it took."""

    def build():
        symbols = casadi.SX.sym("x", len(x))
        entries = np.empty(len(x), object)
        entries[:] = casadi.vertsplit(symbols)
        arrays = types.SimpleNamespace(empty=lambda n: np.empty(n, object))
        data = [a.astype(object) if isinstance(a, np.ndarray) else a for a in args]
        value = in_python(f, math=casadi, np=arrays)(entries, *data)
        return casadi.Function("f", [symbols], [value, casadi.gradient(value, symbols)])

    function, seconds = timed(build)
    buffers, evaluate = function.buffer()
    results = np.empty(1), np.empty(len(x))
    buffers.set_arg(0, memoryview(x))
    for i, result in enumerate(results):
        buffers.set_res(i, memoryview(result))
    return lambda keep=(function, buffers): (evaluate(), results[1])[1], seconds


def scalar_loops(best, smoke):
    casadi, rows = peer("casadi"), []
    for name, (compiled, x, args) in progress(workloads.WORKLOADS.items(), "scalar loops"):
        if smoke:
            x = x[:60]
            args = [a // 100 if isinstance(a, int) else a[:100] for a in args]
        eager = ft.value_and_grad(in_python(compiled))
        wanted = eager(x, *args)[1]
        ft.jit(eager)(x, *args)  # loads the kernels
        firsts = [timed(replayed := ft.jit(eager), x, *args)[1] for _ in range(2)]
        close(replayed(x, *args)[1], wanted)
        slow, calls, build = best(eager, x, *args), [(replayed, x, *args)], None
        if casadi:
            evaluate, build = with_casadi(casadi, compiled, x, args)
            close(evaluate(), wanted)
            calls.append((evaluate,))
        fast, theirs, *_ = *(1e6 * seconds for seconds in in_turns(best, *calls)), None
        rows.append([name, 1e6 * slow, fast, theirs, min(firsts), build, min(firsts) / slow])
    header = ["workload", "eager (us)", "replay (us)", "CasADi (us)", "first call (s)"]
    print_table("Scalar loops", [*header, "CasADi's build (s)", "first / eager"], rows)
    least = [("loops: eager / replay", geometric_mean(r[1] / r[2] for r in rows), 50)]
    if casadi:
        least.append(("loops: CasADi / replay", geometric_mean(r[3] / r[2] for r in rows), 2))
    return least, [("loops: first call / eager, at worst", max(row[-1] for row in rows), 5)]


def rosenbrock(x, xp=np, special=special):
    return xp.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


def logistic(w, features, labels, xp=np, special=special):
    z = features @ w
    return xp.sum(labels * z - xp.log(1.0 + xp.exp(z)))


def mixture(p, data, xp=np, special=special):
    means, log_scales, logits = p.reshape(3, -1)
    z = (data[:, None] - means) * xp.exp(-log_scales)
    terms = logits - special.logsumexp(logits) - log_scales - 0.5 * z**2
    return xp.sum(special.logsumexp(terms, axis=1))


def vector_problems(size):
    """The largest array of each has `size` elements."""
    wave = workloads.wave
    yield rosenbrock, wave(size), ()
    yield logistic, 0.1 * wave(20), (wave(size, 0.7).reshape(-1, 20), 1.0 * (wave(size // 20) > 0))
    yield mixture, wave(15), (3.0 * wave(size // 5, 0.3),)


def vectorised(best, sizes):
    jax, rows = peer("jax"), []
    for size in sizes:
        for f, x, args in progress(vector_problems(size), f"arrays of {size:,}", 3):
            eager = ft.value_and_grad(f)
            replayed, wanted, theirs = ft.jit(eager), eager(x, *args)[1], None
            close(replayed(x, *args)[1], wanted)
            if jax:
                jax.config.update("jax_enable_x64", True)
                g = jax.jit(jax.value_and_grad(partial(f, xp=jax.numpy, special=jax.scipy.special)))
                resident = jax.device_put((x, *args))
                close(g(*resident)[1], wanted)
                theirs = 1e6 * best(lambda g=g, a=resident: g(*a)[1].block_until_ready())
            times = 1e6 * best(eager, x, *args), 1e6 * best(replayed, x, *args)
            rows.append([f.__name__, f"{size:,}", *times, theirs, theirs and times[1] / theirs])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    header = ["function", "elements", "eager (us)", "replay (us)", "jax.jit (us)", "replay / JAX"]
    print_table(f"Vectorised NumPy, with {cores} core(s) for each", header, rows)
    ratios = [row[-1] for row in rows]
    return (
        [(f"vectorised: replay / JAX, {cores} core(s)", geometric_mean(ratios), 2)] if jax else []
    )


def two_branches(x):
    if x > 0.0:
        return x * math.sin(x) + x**2
    return math.exp(x) - 0.5 * x


def lanes(best, count):
    xs, gradient = 2.0 * workloads.wave(count), ft.grad(two_branches)
    mapped = ft.vmap(gradient)

    def loop():
        return [gradient(x) for x in xs]

    close(mapped(xs), loop())
    slow, fast = best(loop), best(mapped, xs)
    print_table(
        "Per-example gradients",
        ["lanes", "loop (ms)", "vmap (ms)"],
        [[f"{count:,}", 1e3 * slow, 1e3 * fast]],
    )
    return [("lanes: loop / vmap", slow / fast, 20)]


def with_torch(torch, f, params):
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}

    def gradient(*args):
        found = torch.autograd.grad(f(tensors, *args, xp=torch), list(tensors.values()))
        return dict(zip(tensors, found, strict=True))

    return gradient


def recurrent(best, count, width):
    params, *data = networks.recurrent_problem(count, width, longest=40)
    steps, targets = networks.packed(*data)
    by_hand = ft.grad(networks.recurrent_by_hand)
    wanted = by_hand(params, steps, targets)["W"]
    calls = {"by hand, eager": partial(by_hand, params, steps, targets)}
    calls["by hand, jit"] = partial(ft.jit(by_hand), params, steps, targets)
    if torch := peer("torch"):
        gradient = with_torch(torch, networks.recurrent_by_hand, params)
        calls["by hand, PyTorch"] = partial(
            gradient, [*map(torch.tensor, steps)], torch.tensor(targets)
        )
    for batching in ("off", "depth", "agenda", "auto", "timed"):
        replayed = ft.jit(ft.grad(networks.recurrent), batching=batching)
        calls[f'batching="{batching}"'] = partial(replayed, params, *data)
    times = {}
    for name, call in progress(calls.items(), "recurrent network"):
        close(call()["W"], wanted)
        times[name] = best(call)
    rows = [[name, 1e3 * time] for name, time in times.items()]
    print_table(
        f"A recurrent network: {count} sequences, width {width}", ["", "gradient (ms)"], rows
    )
    ours, theirs = times['batching="auto"'], min(t for name, t in times.items() if "hand" in name)
    least = ("recurrent: off / auto", times['batching="off"'] / ours, 5)
    return [least], [("recurrent: auto / the best by hand", ours / theirs, 1.5)]


def trees(best, count, widths):
    torch, rows, rs = peer("torch"), [], np.random.RandomState(1)
    for width in widths:
        params, eager = networks.tree_parameters(width), ft.grad(networks.tree_network)
        calls = [partial(eager, params), partial(ft.jit(eager), params)]
        calls += [with_torch(torch, networks.tree_network, params)] if torch else []
        times = [[] for _ in calls]
        for _ in progress(range(count // 3 + 1), f"trees of width {width}"):
            forest = [networks.random_tree(rs, rs.randint(10, 30)) for _ in range(count)]
            with warnings.catch_warnings(action="ignore", category=ft.ReplayWarning):
                results, seconds = zip(*[timed(call, forest) for call in calls], strict=True)
            for result, own, time in zip(results, times, seconds, strict=True):
                close(result["W"], results[0]["W"])
                own.append(1e3 * time)
        rows.append([str(width), *[*map(np.median, times), None][:3]])
    header = ["width", "eager (ms)", "jit (ms)", "PyTorch (ms)"]
    print_table(f"A tree network: {count} new trees at each call, median time", header, rows)
    return [(f"trees: PyTorch / jit, width {r[0]}", r[3] / r[2], 1) for r in rows if torch]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small sizes, to see that it runs")
    parser.add_argument("--only", choices=["loops", "vectorised", "lanes", "recurrent", "trees"])
    options = parser.parse_args()
    smoke, least, most = options.smoke, [], []
    best = partial(best_time, budget=0.01 if smoke else 1.0)
    if options.only in (None, "loops"):
        least, most = scalar_loops(best, smoke)
    if options.only in (None, "vectorised"):
        most += vectorised(best, [1000] if smoke else [10**4, 10**6])
    if options.only in (None, "lanes"):
        least += lanes(best, 100 if smoke else 10_000)
    if options.only in (None, "recurrent"):
        more = recurrent(best, *((8, 16) if smoke else (64, 256)))
        least, most = least + more[0], most + more[1]
    if options.only in (None, "trees"):
        least += trees(best, *((3, [16]) if smoke else (32, [32, 256])))
    for targets, bound in ((least, "at least"), (most, "at most")):
        if targets:
            print_targets(targets, bound)


if __name__ == "__main__":
    main()
