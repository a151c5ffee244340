"""Timing, memory, progress bars and tables."""

import gc
import importlib
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import flattape as ft


def peer(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def progress(items, title, total=None):
    """`items`, with a bar on a terminal's stderr. It is drawn only between items."""
    tqdm = peer("tqdm") if sys.stderr.isatty() else None
    if tqdm is None:
        return items

    class Bar(tqdm.tqdm):
        monitor_interval = 0  # no thread that could wake within a timed call

    Bar.set_lock(threading.RLock())  # the default lock can start a helper process
    return Bar(items, title, total, leave=False, mininterval=0, miniters=1)


def timed(f, *args):
    start = time.perf_counter()
    return f(*args), time.perf_counter() - start


def best_time(f, *args, budget=0.5):
    """Seconds of the fastest call: of three or more, unless they take over 20 budgets together."""
    times, total = [], 0.0
    gc.collect()
    gc.freeze()  # or a closure tape would pay for collections that visit all the imported modules
    while total < budget or (len(times) < 3 and total < 20 * budget):
        start = time.perf_counter()
        f(*args)
        times.append(time.perf_counter() - start)
        total += times[-1]
    return min(times)


def in_turns(best, *calls, rounds=3):
    """The `best` time of each `(f, *args)`. A shared machine is slow for seconds at a time."""
    return np.min([[best(*call) for call in calls] for _ in range(rounds)], axis=0).tolist()


def peak_bytes(f, *args):
    """The most that a call has allocated at once. A new thread starts with an empty tape pool."""

    def call():
        with ft.config(max_bytes=None):  # with any setting, @njit code uses that pool too
            f(*args)

    gc.collect()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        tracemalloc.start()
        thread.submit(call).result()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def figure(number):
    """Three significant digits, or a dash for what was skipped."""
    if number is None:
        return "-"
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 99.95 else f"{number:#.3g}"


def print_table(title, header, rows):
    cells = [header, *([x if isinstance(x, str) else figure(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(map(str.rjust, row, widths)) + " |", flush=True)


def print_targets(targets, bound="at least"):
    """Each is a name, the measured ratio and its bound."""
    rows = []
    for name, got, limit in targets:
        is_met = got >= limit if bound == "at least" else got <= limit
        rows.append([name, got, figure(limit), "met" if is_met else "MISSED"])
    print_table("Targets", ["ratio", "measured", bound, ""], rows)
