"""The GPU's tests and timings, from a checkout with no install step.

Without a GPU it measures what it can: the cost of scheduling, and the CPU's plans.
"""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(ROOT), str(ROOT / "kernels")]
sys.path[1:1] = SOURCES

import numba  # noqa: E402
import numpy as np  # noqa: E402

import flattape as ft  # noqa: E402
from flattape.device import device_named  # noqa: E402
from flattape.tape.schedule import schedule_of  # noqa: E402
from flattape.transforms.sweep.device_sweep import LIMITS, ResidentTape  # noqa: E402
from flattape_kernels.cpu import plain_sweep  # noqa: E402
from gpu_plans import break_even, plans  # noqa: E402
from measure import best_time, peer, print_table, print_targets, progress  # noqa: E402
from workloads import WORKLOADS  # noqa: E402


def layered(n_levels, width, is_scattered=False):
    """Each node reads two of the layer before: its neighbours, or any two."""
    rng = np.random.default_rng(0)
    shape = n_levels, width, 2
    across = rng.integers(width, size=shape) if is_scattered else np.indices(shape)[1:].sum(0)
    expr_index = 1 + width * np.arange(n_levels)[:, None, None] + across % width
    first_edge = np.concatenate([np.zeros(width + 1), 2 * np.arange(n_levels * width + 1)])
    partial = rng.uniform(0.4, 0.6, expr_index.size)
    return first_edge.astype(np.uint32), expr_index.astype(np.uint32).ravel(), partial


TAPED = ["rosenbrock", "logistic", "lennard_jones", "advection"]  # the others leave one node


def recorded(f, x, args):
    with ft.Tape() as tape:
        f(tape.var(x), *args)
    return tape.first_edge.astype(np.uint32), tape.expr_index.astype(np.uint32), tape.partial.copy()


def tapes(is_smoke):
    shrink = 1000 if is_smoke else 1
    yield "wide", layered(30, 167_000 // shrink)
    yield "wide, scattered", layered(30, 167_000 // shrink, is_scattered=True)
    yield "deep", layered(100_000 // shrink, 10)
    for width in () if is_smoke else (100, 500, 2500, 10_000):
        yield f"{2 * width:,} edges a level", layered(300, width)
    for name in () if is_smoke else TAPED:
        yield name, recorded(*WORKLOADS[name])


def timings(device, first_edge, expr_index, partial, budget):
    """Levels, and seconds for the CPU's sweep, the schedule, and the resident sweep."""
    n_nodes = len(first_edge) - 1
    seeds = 1.0 * (np.bincount(expr_index, minlength=n_nodes) == 0)
    adjoints = np.empty(n_nodes)

    def on_cpu():
        adjoints[:] = seeds
        plain_sweep.reverse(first_edge, expr_index, partial, adjoints, 0, n_nodes - 1)

    arguments = first_edge, expr_index, [], LIMITS
    schedule = schedule_of(*arguments)
    times = [best_time(on_cpu, budget=budget), best_time(schedule_of, *arguments, budget=budget)]
    if device is None:
        return schedule.n_levels, *times, None
    tape = ResidentTape(device, schedule, partial)
    resident = tape.seeded(np.arange(n_nodes), seeds)

    def on_gpu():  # repeats add to the adjoints, which is the same work
        tape.run(resident, 0, tape.n_levels)
        device.download(resident[:1])  # waits for it

    on_gpu()
    scale = abs(adjoints[1:]).max()
    assert abs(device.download(resident)[1:n_nodes] - adjoints[1:]).max() <= 1e-9 * scale
    return schedule.n_levels, *times, best_time(on_gpu, budget=budget)


def pullback_times(device, size, budget):
    """Seconds for a whole repeated call, copies included, on the CPU and on the GPU."""

    def f(x):
        for _ in range(15):
            x = np.sin(x) * np.roll(x, 1) + 0.5
        return x.sum()

    pullback = ft.vjp(f, np.linspace(0.0, 0.5, size))[1]
    expected, on_cpu = pullback(1.0), best_time(pullback, 1.0, budget=budget)
    if device is None:
        return on_cpu, None
    with ft.config(device="cuda"):
        np.testing.assert_allclose(pullback(1.0), expected, rtol=1e-9)
        return on_cpu, best_time(pullback, 1.0, budget=budget)


def describe_machine(device):
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, Numba {numba.__version__}")
    if device is not None:
        cupy = peer("cupy")
        runtime = cupy.cuda.runtime
        name = runtime.getDeviceProperties(device.number)["name"].decode()
        versions = f"driver {runtime.driverGetVersion()}, runtime {runtime.runtimeGetVersion()}"
        print(f"{name}, CuPy {cupy.__version__}, CUDA {versions}")
    for name in ("jax", "torch"):
        print(name, getattr(peer(name), "__version__", "is not installed"))


def run_device_tests():
    paths = filter(None, [*SOURCES, os.environ.get("PYTHONPATH")])
    variables = {"FLATTAPE_TEST_LEVELS": "device", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "-m", "on_gpu"]
    command += ["tests/transforms/test_cuda.py", "tests/replay/test_cuda_plans.py"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny tapes, and no tests")
    parser.add_argument("--no-tests", action="store_true", help="only the timings")
    options = parser.parse_args(arguments)
    is_smoke, runs_tests = options.smoke, not (options.smoke or options.no_tests)
    try:
        device = device_named("cuda")
    except ft.DeviceError as error:
        device = None
        print("GPU tests and timings SKIPPED:", str(error).splitlines()[0])
    describe_machine(device)
    status = run_device_tests() if device and runs_tests else 0

    rows, costs, gains, budget = [], [], [], 0.01 if is_smoke else 0.5
    count = 3 if is_smoke else 7 + len(TAPED)
    for name, tape in progress(tapes(is_smoke), "tapes", count):
        n_levels, cpu, scheduling, gpu = timings(device, *tape, budget)
        sizes = f"{len(tape[1]):,}", f"{n_levels:,}"
        rows.append([name, *sizes, 1e3 * cpu, 1e3 * scheduling, gpu and 1e3 * gpu])
        costs.append((f"schedule / CPU sweep, {name}", scheduling / cpu, 6))
        if gpu and name.startswith("wide"):
            gains.append((f"CPU / resident GPU sweep, {name}", cpu / gpu, 20))
    header = ["tape", "edges", "levels", "CPU sweep (ms)", "schedule (ms)", "GPU sweep (ms)"]
    print_table("Reverse sweeps", header, rows)
    cpu, gpu = pullback_times(device, 167 if is_smoke else 167_000, budget)
    print_table("A wide pullback", ["CPU (ms)", "GPU (ms)"], [[1e3 * cpu, gpu and 1e3 * gpu]])
    gains += plans(device, is_smoke, budget)
    if device is not None:
        break_even(is_smoke, budget / 5)
    print_targets(costs, "at most")
    if gains:
        print_targets(gains)
    return status


if __name__ == "__main__":
    sys.exit(main())
