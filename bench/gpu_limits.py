"""The GPU's times as each of its limits is varied alone. The column "x 1" has the default."""

import argparse
from functools import partial
from unittest.mock import patch

import numpy as np
from scipy import special

import flattape as ft
from flattape.device import device_named
from flattape.replay.plans.cuda import plan
from flattape.tape.schedule import schedule_of
from flattape.transforms.sweep.device_sweep import LIMITS, ResidentTape
from gpu import describe_machine, layered
from gpu_plans import field, in_a_loop, pendulum
from measure import best_time, print_table, progress

FACTORS = 1, 1 / 8, 1 / 4, 1 / 2, 2, 4, 8


def hubs(n_levels, width, uses):
    """Each node reads `uses` of the layer before, so that is about the length of a segment."""
    across = np.random.default_rng(0).integers(width, size=(n_levels, width, uses))
    expr_index = 1 + width * np.arange(n_levels)[:, None, None] + across
    first_edge = np.concatenate([np.zeros(width + 1), uses * np.arange(n_levels * width + 1)])
    partials = np.full(expr_index.size, 1 / uses)
    return first_edge.astype(np.uint32), expr_index.astype(np.uint32).ravel(), partials


def sweep_time(device, tape, limits, budget):
    resident = ResidentTape(device, schedule_of(*tape[:2], [], limits), tape[2])
    nodes = np.arange(len(tape[0]) - 1)
    adjoints = resident.seeded(nodes, np.ones(len(nodes)))

    def sweep():
        resident.run(adjoints, 0, resident.n_levels)
        device.wait()

    return best_time(sweep, budget=budget)


def plan_time(device, case, limits, budget):
    f, x, has_lanes = case
    with patch.object(plan, "LIMITS", limits):
        gradient = ft.jit(ft.grad(f), device="cuda")
        gradient, (x,) = ft.vmap(gradient) if has_lanes else gradient, device.upload(x)
        gradient(x)
        return best_time(gradient, x, budget=budget)


def tapes():
    """A limit, and a tape on which it matters."""
    for width in (128, 256, 512, 1024, 2048, 4096):
        yield "narrow", f"200 levels of {2 * width} edges", layered(200, width, is_scattered=True)
    for uses in (8, 16, 32, 64, 128):
        for width in (200, 20_000):
            yield (
                "thread",
                f"{width} segments of {uses}",
                hubs(4 if width > 200 else 40, width, uses),
            )
    for uses in (200, 700, 3000):
        for width in (10, 1500):
            yield "warp", f"{width} segments of {uses}", hubs(2 if width > 10 else 40, width, uses)
    for width, uses in ((1, 6000), (1, 15_000), (1, 100_000), (1, 1_000_000), (100, 30_000)):
        yield "block", f"{width} segments of {uses}", hubs(3, width, uses)


def softmaxes(x):
    for _ in range(5):
        x = np.sin(x) - special.logsumexp(x, axis=1, keepdims=True)
    return x.sum()


def functions():
    """A limit, and a function, its argument and whether that has lanes."""
    draw = partial(np.random.default_rng(0).uniform, 0.5, 1.0)
    wide, deep = partial(field, np, in_a_loop, 15), partial(pendulum, np, in_a_loop, 100)
    for size in (500, 1000, 2000, 4000, 8000):
        yield "narrow", f"{size} entries", (wide, draw(size), False)
    for lanes in (1000, 10_000, 30_000, 100_000):
        yield "full", f"{lanes} scalar lanes", (deep, draw((lanes, 4)), True)
    for lanes, size in ((1000, 1000), (10_000, 100), (100_000, 30)):
        yield "full", f"{lanes} lanes of {size}", (wide, draw((lanes, size)), True)
    for shape in ((100, 100), (30, 30_000), (10_000, 100)):
        yield "fan", f"softmaxes of {shape}", (softmaxes, draw(shape), False)
    for shape in ((1000, 300), (200, 2000)):
        yield "long_row", f"softmaxes of {shape}", (softmaxes, draw(shape), False)
    yield "most_thread_blocks", "3,000,000 entries", (wide, draw(3_000_000), False)
    yield "most_lanes", "1,000,000 scalar lanes", (deep, draw((1_000_000, 4)), True)


def varied(title, cases, limits, seconds):
    rows = []
    for limit, name, case in progress(cases, title):
        value = getattr(limits, limit)
        changed = [limits._replace(**{limit: max(int(value * k), 1)}) for k in FACTORS]
        rows.append([f"{limit} = {value}", name, *(1e3 * seconds(case, x) for x in changed)])
    print_table(f"{title} (ms)", ["limit", "case", *(f"x {k:g}" for k in FACTORS)], rows)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = device_named("cuda")
    describe_machine(device)
    varied("Sweeps", tapes(), LIMITS, partial(sweep_time, device, budget=0.02))
    varied("Plans", functions(), plan.LIMITS, partial(plan_time, device, budget=0.02))


if __name__ == "__main__":
    main()
