"""Timing, memory and tables."""

import gc
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor


def best_time(f, *args, budget=0.5):
    """Seconds of the fastest call: of three or more, unless they take over 20 budgets together."""
    times = []
    gc.collect()
    gc.freeze()  # or a closure tape would pay for collections that visit all the imported modules
    while sum(times) < budget or (len(times) < 3 and sum(times) < 20 * budget):
        start = time.perf_counter()
        f(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def peak_bytes(f, *args):
    """The most that a call has allocated at once. A new thread starts with an empty tape pool."""
    gc.collect()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        tracemalloc.start()
        thread.submit(f, *args).result()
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
