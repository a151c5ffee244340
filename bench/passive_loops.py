"""What lifting costs Python loops that touch no traced value."""

import math
import random
from functools import partial

import numpy as np

import flattape as ft
from measure import best_time, print_table, progress

MOST_SLOWDOWN = 5


def arithmetic(n, data):
    total = 0.0
    for i in range(n):
        total += (i % 7) * 0.5 - 1.0
    return total


def floats(n, data):
    a, b, total = 0.3, 0.7, 0.0
    for _ in range(n):
        a = a * b + 0.1 * (1.0 - a * a)
        total += a * a - b * a
    return total


def math_calls(n, data):
    total = 0.0
    for i in range(n):
        total += math.sin(i) * math.exp(-0.001 * abs(i))
    return total


def lists_and_branches(n, data):
    kept, counts = [1], {}
    for i in range(n):
        if i % 3 and kept[-1] < i:
            kept.append(i)
        counts[i % 10] = counts.get(i % 10, 0) + len(kept)
    return counts[0]


def array_entries(n, data):
    out = np.zeros(n)
    for i in range(1, n):
        out[i] = 0.5 * out[i - 1] + data[i]
    return out[-1]


def random_draws(n, data):
    random.seed(0)
    generator, hits = np.random.default_rng(0), 0
    for _ in range(n):
        a, b = random.random(), generator.random()
        hits += a * a + b * b < 1.0
    return hits


def helper(a, b):
    return a * b + 1.0


def function_calls(n, data):
    total = 0.0
    for _ in range(n):
        total = helper(total, 0.5)
    return total


class Particle:
    def __init__(self):
        self.position, self.velocity = 0.0, 1.0

    def advance(self, dt):
        self.position += dt * self.velocity


def methods(n, data):
    particle = Particle()
    for _ in range(n):
        particle.advance(0.1)
    return particle.position


LOOPS = [
    arithmetic,
    floats,
    math_calls,
    lists_and_branches,
    array_entries,
    random_draws,
    function_calls,
    methods,
]


def around(loop, stores, x, *args):
    if stores:
        work = np.zeros(1)
        work[0] = x
    return x * loop(*args)


def report(time, smoke):
    n = 10**3 if smoke else 10**5
    args, rows = (n, np.linspace(0.0, 1.0, n)), []
    for loop in progress(LOOPS, "passive loops"):
        outside, ratios = time(loop, *args), []
        for stores in (False, True):
            gradient = ft.grad(partial(around, loop, stores))
            assert gradient(1.0, *args) == loop(*args)
            ratios.append(time(gradient, 1.0, *args) / outside)
        rows.append([loop.__name__, 1e9 * outside / n, *ratios])
    header = ["loop", "ns a step outside", "inside / outside", "after a store into a plain array"]
    print_table("Passive loops inside a differentiated function", header, rows)
    worst = max(max(row[2:]) for row in rows)
    return [("passive loop outside / inside, the worst", 1 / worst, 1 / MOST_SLOWDOWN)]


if __name__ == "__main__":
    report(partial(best_time, budget=0.3), smoke=False)
