"""Measures each tool on each problem, in a process that has run nothing else."""

import ctypes
import gc
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from measure import best_time, progress, timed
from rivals import problems, tools
from rivals.scalars import count_operations

ROUNDS, QUICK_SECONDS = 3, 6.0


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def settle():
    """Returns freed memory to the system and resets the peak. The resident bytes, on Linux."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    return status_bytes("VmRSS")


def trial(key, name, libraries, is_small):
    os.environ["FLATTAPE_CACHE_DIR"] = tempfile.mkdtemp(dir=".")
    prepare, problem = tools.load(key, libraries), problems.problem(name, is_small)
    # A small case first brings in the tool's code, which is then not counted as memory.
    warming = timed(lambda: prepare(problems.problem(name, True))())[1]
    before = settle()
    call, setup = timed(prepare, problem)
    results, first = timed(call)
    first += setup + (warming if tools.TOOLS[key].is_numba else 0.0)
    if hasattr(call, "checkable"):
        results = call.checkable(results)
    np.savez("results.npz", *results)  # on disk, they take no part in the memory
    del results
    settle()
    once = timed(call)[1]
    peak = None if before is None else max(0, status_bytes("VmHWM") - before)
    seconds = once if once > 1.0 else best_time(call, budget=0.01 if is_small else 0.4)
    if hasattr(call, "own_bytes"):
        peak = call.own_bytes()
    return {"seconds": min(once, seconds), "first": first, "bytes": peak}


def in_child(f, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(f, *args).result()


def check(results, wanted, label):
    for got, expected in zip(results, wanted, strict=True):
        assert got.shape == expected.shape, label
        atol = 1e-10 * np.abs(expected).max()
        np.testing.assert_allclose(got, expected, 1e-8, atol, equal_nan=False, err_msg=label)


def run(plan_file):
    """Runs the plan, whose first tool is the reference, and writes figures.json beside it."""
    keys, names, libraries, is_small = json.loads(Path(plan_file).read_text())
    for key in keys:
        tools.load(key, libraries)  # imports are done once, and are not part of a first call
    os.chdir(Path(plan_file).parent)  # whatever a tool writes goes with this folder
    gc.freeze()
    cells = [(n, k) for n in names for k in keys if tools.TOOLS[k].only in (None, n)]
    figures = {name: {} for name in names}
    quick = []
    for name, key in progress(cells, "workloads and peers"):
        figures[name][key], seconds = timed(in_child, trial, key, name, libraries, is_small)
        quick += [(name, key)] * (seconds < QUICK_SECONDS and not is_small)
        with np.load("results.npz") as file:
            results = list(file.values())
        if key == keys[0]:
            wanted = results
        check(results, wanted, f"{key} differs from {keys[0]} on {name}")
    # A shared machine is slow for seconds at a time, which could hit one tool and not the next.
    for name, key in progress(quick * (ROUNDS - 1), "further rounds"):
        again = in_child(trial, key, name, libraries, is_small)["seconds"]
        figures[name][key]["seconds"] = min(figures[name][key]["seconds"], again)
    operations = {name: count_operations(problems.problem(name, is_small)) for name in names}
    Path("figures.json").write_text(json.dumps([figures, operations]))
