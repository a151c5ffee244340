"""Threads, and what a gradient sends over a Dask cluster. Run it on two idle cores or more."""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from unittest import mock

import numpy as np
from numba import njit

import flattape as ft
import workloads
from flattape import threads
from measure import best_time, in_turns, peer, print_table, print_targets, progress

close = partial(np.testing.assert_allclose, rtol=1e-9)


@njit
def garch(returns, p):
    return workloads.garch(p, returns)


@njit
def regression(y, p):
    total = 0.0
    for i in range(len(y)):
        total += math.log1p((y[i] - p[i % len(p)]) ** 2)
    return total


def summed(p, f, shards, executor):
    return ft.parallel_sum(f, shards, p, executor=executor)


def likelihood(best, lengths):
    rows, p = [], workloads.WORKLOADS["garch"][1]
    gradient, of_one = ft.grad(summed), ft.grad(garch, 1)
    for length in progress(lengths, "threads"):
        shards = [workloads.wave(length, 1.0 + k) for k in range(16)]

        def loop(shards=shards):
            return sum(of_one(shard, p) for shard in shards)

        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(2) as two:
            for pool in (one, two):
                close(gradient(p, garch, shards, pool), loop())
            calls = [(gradient, p, garch, shards, pool) for pool in (one, two)]
            times = in_turns(best, (loop,), *calls)
        rows.append([f"{length:,}", *(1e3 * t for t in times), min(times[:2]) / times[2]])
    header = ["points in each", "a loop (ms)", "1 thread (ms)", "2 threads (ms)", "speed-up"]
    print_table("The gradient of a GARCH likelihood of 16 series", header, rows)
    return [("parallel_sum: one thread / two, the longest series", rows[-1][-1], 1.6)]


def lanes(best, scale):
    f, x, _ = workloads.WORKLOADS["lennard_jones"]
    series = workloads.wave(2000 * scale).reshape(-1, 2000)
    cases = {
        "Hessian, Lennard-Jones": (ft.hessian(f), x[: 3 * scale // 5]),
        "vmap of a gradient, GARCH": (
            ft.vmap(ft.grad(garch, 1), (0, None)),
            series,
            np.ones(4) / 4,
        ),
    }
    rows = []
    for name, call in progress(cases.items(), "lanes"):
        times = []
        for count in (1, 2):
            with mock.patch.object(threads, "count", lambda count=count: count):
                call[0](*call[1:])
                times.append(1e3 * best(*call))
        rows.append([name, *times, times[0] / times[1]])
    print_table("Lanes", ["", "1 thread (ms)", "2 threads (ms)", "speed-up"], rows)


def on_a_cluster(cases, repeats):
    if not (distributed := peer("distributed")):
        print("\nDask: skipped")
        return []
    from cluster import Traffic, local_client

    rows, gradient = [], ft.grad(summed)
    with local_client() as client:
        for count, length, size in progress(cases, "Dask"):
            shards = client.map(workloads.wave, [length] * count, range(1, count + 1))
            distributed.wait(shards)
            call, counts = partial(gradient, np.zeros(size), regression, shards, client), []
            close(call(), gradient(np.zeros(size), regression, client.gather(shards), None))
            for _ in range(repeats):
                with Traffic() as traffic:
                    call()
                counts.append(traffic.n_bytes / count)
            sizes = [f"{n:,}" for n in (count, length, size)]
            rows.append([*sizes, median(counts), 1e3 * best_time(call, budget=repeats / 5) / count])
    header = ["shards", "points in each", "parameters", "bytes a shard", "ms a shard"]
    print_table("One gradient on two Dask workers", header, rows)
    return [("Dask: bytes with the most data / the least", rows[1][3] / rows[0][3], 1.1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small sizes, to see that it runs")
    smoke = parser.parse_args().smoke
    best = partial(best_time, budget=0.01 if smoke else 1.0)
    least = likelihood(best, [1000] if smoke else [1000, 30_000, 300_000])
    lanes(best, 30 if smoke else 1000)
    cases = [(4, 1000, 10), (4, 1_000_000, 10), (100, 1000, 10), (100, 1000, 1000)]
    most = on_a_cluster(cases[:2] if smoke else cases, 1 if smoke else 7)
    print_targets(least)
    if most:
        print_targets(most, "at most")


if __name__ == "__main__":
    main()
