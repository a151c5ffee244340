"""Twins notice ties, and stay quiet about what only looks like one."""

import math
from collections import Counter

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.linearize import Purpose, linearize


def ties_of(f, *args):
    with linearize(f, args, FIRST, purpose=Purpose.TRANSFORM) as linear:
        return linear.recording.margins.unweighed if linear.recording.has_ties() else []


def noticed(f, *args):
    found = Counter()
    for ties in ties_of(f, *args):
        found[ties.type.name] += ties.number
    return dict(found)


@njit
def steps(x, which):
    a, b = x[0], x[1]
    if which == 0:
        return abs(a) + np.maximum(a, b)
    if which == 1:
        return max(a, b) + math.floor(a)
    if which == 2:
        return math.sqrt(a) + math.hypot(a, b) + a**0.7 + a**2.0
    if which == 3:
        return b if 2.0 * a < b else a * a
    return np.sign(a) * b if a != b else a + math.acos(a + 1.0)


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        (0, {"KINK": 2}),
        (1, {"CHOICE": 2}),
        (2, {"BOUND": 3}),
        (3, {"BRANCH": 1}),
        (4, {"EQUALITY": 1, "BOUND": 1}),
    ],
)
def test_each_type_is_noticed_at_its_tie_only(which, expected):
    found = noticed(steps, np.zeros(2), which)
    assert {name: found.get(name) for name in expected} == expected
    assert noticed(steps, np.array([0.3, 0.7]), which) == {}


@njit
def sums(x, data):
    total = 0.0
    for i in range(len(x)):  # in vectors
        total += abs(x[i] * data[i] - 1.0) + abs(data[i])
    level = x[0]
    for value in data:  # slopes in registers
        level = 0.5 * level + 0.1
        if value == 0.0 or level * value == 0.4:
            total += 1.0
    return total + level


def test_loops_notice_active_ties_and_no_passive_ones():
    x, data = np.linspace(0.11, 0.37, 40), np.tile([0.0, 1.5], 20)
    assert noticed(sums, x, data) == {}
    x[21], data[21] = 0.5, 2.0
    assert noticed(sums, x, data)["KINK"] == 1
    x[0] = 0.2
    assert noticed(sums, x, data) == {"KINK": 1, "EQUALITY": 1}


def test_slopes_in_registers_survive_a_report():
    def filtered(p, data):
        a, b, c, d, level = p[0], p[1], p[2], p[3], 0.0
        for value in data:
            level = a * level + b * value + c * level * value + d
            if level > 0.4:
                level *= 0.5
        return level

    args = np.array([0.9, 0.2, 0.1, 0.05]), np.sin(np.arange(20.0))
    np.testing.assert_allclose(ft.grad(njit(filtered))(*args), ft.grad(filtered)(*args), 1e-12)


@njit
def largest(x):
    found = x[0]
    for value in x[1:]:
        found = max(found, value)
    return found


def test_a_running_extremum_counts_once_in_each_call():
    assert noticed(largest, np.ones(30)) == {"CHOICE": 1}
    assert noticed(lambda x: largest(x) - largest(-x), np.ones(30)) == {"CHOICE": 2}


@njit
def newton(p, x):
    for _ in range(50):
        residual = x * math.exp(x) - p
        if abs(residual) < 1e-13:
            break
        x -= residual / ((1.0 + x) * math.exp(x))
    return x


@njit
def many_roots(p, starts):
    total = 0.0
    for start in starts:
        total += newton(p, start)
    return total


def test_only_a_warm_start_is_within_a_tolerance():
    starts = np.linspace(0.1, 3.0, 60)
    assert "TOLERANCE" not in noticed(many_roots, 2.0, starts)
    root = newton(2.0, 0.1) + 1e-15
    for position in (0, 50):
        warm = np.insert(starts, position, root)
        (ties,) = [x for x in ties_of(many_roots, 2.0, warm) if x.type.name == "TOLERANCE"]
        assert (ties.number, ties.distance) == (1, 1e-13)


@njit
def guarded(x):
    total = 0.0
    for value in x:
        total += 1.0 if abs(value) < 1e-8 else math.expm1(value) / value
    return total


@pytest.mark.parametrize("position", [9, 500])
def test_a_datum_within_a_tolerance_is_noticed(position):
    x = np.random.default_rng(1).normal(size=1000)
    assert noticed(guarded, x) == {}
    x[position] = 3e-9
    assert noticed(guarded, x) == {"TOLERANCE": 1}


@njit
def bisection(p, tolerance):
    low, high = 0.0, 1.0
    while high - low > tolerance:
        middle = 0.5 * (low + high)
        if middle**3 < p:
            low = middle
        else:
            high = middle
    return low


@pytest.mark.parametrize("tolerance", [1e-3, 1e-6, 1e-10])
def test_a_bisection_is_a_search_on_its_line(tolerance):
    found = [ties_of(bisection, p, tolerance) for p in np.linspace(0.1, 0.9, 23)]
    lines = [x.line for ties in found for x in ties if x.type.name == "SEARCH"]
    assert lines == [(__file__, bisection.py_func.__code__.co_firstlineno + 5)] * 23


@njit
def counts(scale, draws, table):
    found = 0
    for draw in draws:
        found += (scale * draw > 0.3) + np.searchsorted(table, scale * draw)
    for knot in table:
        if knot > scale:
            break
        found += 1
    return scale * found


def test_chance_scans_and_lookups_are_no_search():
    draws = np.random.default_rng(0).normal(size=100_000)
    assert noticed(counts, 1.2345, draws, np.linspace(-6.0, 6.0, 400)) == {}


def test_each_level_notices_its_own_ties():
    inner = []

    def slope(x):
        inner.extend(ties_of(steps, x, 0))
        return x[0]

    with ft.config(probe=False):
        assert noticed(slope, np.zeros(2)) == {"KINK": 2}
    assert sum(ties.number for ties in inner) == 2
