"""Gradients by `jit` and `vmap` on a GPU, against the CPU's plans and peers. gpu.py runs this."""

import os
from functools import partial

import numpy as np

import flattape as ft
from measure import best_time, peer, print_table, progress, timed

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # three libraries share the GPU


def in_a_loop(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def field(xp, repeat, n_steps, x):
    return repeat(lambda x: xp.sin(x) * xp.roll(x, 1) + 0.5, x, n_steps).sum()


def pendulum(xp, repeat, n_steps, p):
    def step(state):
        angle, speed = state
        speed = speed - 0.01 * (p[2] * xp.sin(angle) + p[3] * speed)
        return angle + 0.01 * speed, speed

    angle, speed = repeat(step, (p[0], p[1]), n_steps)
    return angle * angle + speed * speed


def cases(is_smoke):
    """A name, a function, its steps, its argument, and whether that has lanes."""
    size, rng = 100 if is_smoke else 100_000, np.random.default_rng(0)
    yield "wide", field, 15, np.linspace(0.0, 0.5, 10 * size), False
    yield "deep", pendulum, size // 50, rng.uniform(0.5, 1.0, 4), False
    yield "many lanes", pendulum, 2 if is_smoke else 100, rng.uniform(0.5, 1.0, (size, 4)), True


def with_flattape(f, n_steps, has_lanes, device):
    gradient = ft.jit(ft.grad(partial(f, np, in_a_loop, n_steps)), device=device)
    return ft.vmap(gradient) if has_lanes else gradient


def jax_forms(f, n_steps, x, has_lanes, is_smoke):
    jax = peer("jax")
    if jax is None or not (is_smoke or jax.default_backend() == "gpu"):
        return
    jax.config.update("jax_enable_x64", True)
    x = jax.numpy.asarray(x)
    for unroll in (1, 20):

        def repeat(step, state, count, unroll=unroll):
            return jax.lax.fori_loop(0, count, lambda _, s: step(s), state, unroll=unroll)

        gradient = jax.grad(partial(f, jax.numpy, repeat, n_steps))
        compiled = jax.jit(jax.vmap(gradient) if has_lanes else gradient)
        yield lambda compiled=compiled: compiled(x).block_until_ready(), np.asarray


def torch_forms(f, n_steps, x, has_lanes, is_smoke):
    """Lanes are an axis of its arrays. A CUDA graph takes Python out of the repeats."""
    torch = peer("torch")
    if torch is None or not (is_smoke or torch.cuda.is_available()):
        return
    on_gpu = torch.cuda.is_available()
    x = torch.tensor(x.T.copy(), device="cuda" if on_gpu else "cpu", requires_grad=True)

    def gradient():
        entries = x.unbind() if f is pendulum else x
        return torch.autograd.grad(f(torch, in_a_loop, n_steps, entries).sum(), x)[0]

    def to_numpy(result):
        return result.cpu().numpy().T

    if not on_gpu:
        yield gradient, to_numpy
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture needs a warm-up on a side stream
        for _ in range(3):
            gradient()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gradient()
    yield lambda: (graph.replay(), torch.cuda.synchronize(), result)[-1], to_numpy


def fastest(forms, expected, budget):
    times = []
    for call, to_numpy in forms:
        np.testing.assert_allclose(to_numpy(call()), expected, rtol=1e-8, atol=1e-10)
        times.append(best_time(call, budget=budget))
    return min(times, default=None)


def plans(device, is_smoke, budget):
    """Prints the table, and returns the targets."""
    rows, targets = [], []
    for name, f, n_steps, x, has_lanes in progress(list(cases(is_smoke)), "plans"):
        on_cpu = with_flattape(f, n_steps, has_lanes, "cpu")
        expected, cpu = on_cpu(x), best_time(on_cpu, x, budget=budget)
        ours = [None] * 3
        if device is not None:
            on_gpu, (resident,) = with_flattape(f, n_steps, has_lanes, "cuda"), device.upload(x)
            first = timed(on_gpu, resident)[1]
            pair = x, 1.001 * x  # so that each call has to send its input
            ours = [
                first,
                fastest([(lambda g=on_gpu, x=resident: g(x), device.download)], expected, budget),
                best_time(lambda g=on_gpu, pair=pair: list(map(g, pair)), budget=budget) / 2,
            ]
            targets += [(f"CPU / GPU, {name}", cpu / ours[1], 50)] * has_lanes
        peers = [
            fastest(forms(f, n_steps, x, has_lanes, is_smoke), expected, budget)
            for forms in (jax_forms, torch_forms)
        ]
        rows.append([name, *(seconds and 1e3 * seconds for seconds in (cpu, *ours, *peers))])
    header = ["case", "CPU", "GPU, first call", "GPU, CuPy", "GPU, NumPy", "JAX", "PyTorch"]
    print_table("Gradients by plans (ms); the peers' arrays stay on the GPU", header, rows)
    return targets


def break_even(is_smoke, budget):
    """The wide function and the lanes at smaller sizes, from NumPy's arrays to NumPy's."""
    rows, draw = [], partial(np.random.default_rng(0).uniform, 0.5, 1.0)
    for size in progress([10] if is_smoke else [100, 1000, 3000, 10_000, 100_000], "sizes"):
        rows.append([f"{size:,}"])
        for f, n_steps, x in ((field, 15, draw(size)), (pendulum, 100, draw((size, 4)))):
            for device in ("cpu", "cuda"):
                gradient = with_flattape(f, 2 if is_smoke else n_steps, f is pendulum, device)
                gradient(x)
                pair = x, 1.001 * x
                seconds = best_time(lambda g=gradient, p=pair: list(map(g, p)), budget=budget) / 2
                rows[-1].append(1e3 * seconds)
    header = ["entries or lanes", "wide, CPU", "wide, GPU", "lanes, CPU", "lanes, GPU"]
    print_table("Smaller plans (ms)", header, rows)
