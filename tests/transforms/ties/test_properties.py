"""Functions built at random from kinks and shortcuts, and differentiated on their ties."""

import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit
from numba.extending import register_jitable

import flattape as ft

POINT = np.array([0.0, 1.5, -2.0])
SMOOTH = [
    lambda t: mpmath.log1p(mpmath.exp(t)),
    lambda t: 1 / (1 + mpmath.exp(-t)),
    lambda t: t,
    lambda t: 3 * t,
    lambda t: mpmath.hyp1f1(1, 2, t),
    lambda t: t * t + t,
    lambda t: mpmath.cos(t) + t,
    lambda t: mpmath.sinh(t),
    mpmath.sinc,
]


@register_jitable
def smooth(which, t):
    """Compute `SMOOTH[which]` as people write it."""
    if which == 0:
        return max(t, 0.0) + math.log1p(math.exp(-abs(t)))
    if which == 1:
        e = math.exp(-abs(t))
        return 1.0 / (1.0 + e) if t >= 0.0 else e / (1.0 + e)
    if which == 2:
        return max(t, 0.0) + min(t, 0.0)
    if which == 3:
        return 0.0 if t == 0.0 else 3.0 * t
    if which == 4:
        return 1.0 if t == 0.0 else math.expm1(t) / t
    if which == 5:
        return abs(t) ** 2 + t
    if which == 6:
        return math.cos(math.sqrt(t * t)) + t
    if which == 7:
        return np.sign(t) * math.sinh(abs(t))
    return 1.0 if abs(t) < 1e-12 else math.sin(t) / t


@register_jitable
def kinked(which, t):
    if which == 0:
        return abs(t)
    if which == 1:
        return max(t, 0.0)
    if which == 2:
        return np.maximum(t, 0.0)
    if which == 3:
        return 1.0 if t > 0.0 else 0.0
    if which == 4:
        return float(np.floor(t))
    return 2.0 * t if t < 0.0 else -t


def in_arrays(which, t):
    """Compute `SMOOTH[which]` of an array."""
    e, safe = np.exp(-np.abs(t)), np.where(t == 0.0, 1.0, t)
    return [
        lambda: np.clip(t, 0.0, None) + np.log1p(e),
        lambda: np.where(t >= 0.0, 1.0, e) / (1.0 + e),
        lambda: t * (t > 0.0) + np.where(t < 0.0, t, 0.0),
        lambda: np.where(t != 0.0, 3.0 * t, 0.0),
        lambda: np.where(t == 0.0, 1.0, np.expm1(safe) / safe),
        lambda: np.linalg.norm(t) ** 2 + t,
        lambda: np.cos(np.hypot(t, 0.0)) + t,
        lambda: np.sign(t) * np.sinh(np.abs(t)),
        lambda: np.where(np.abs(t) < 1e-12, 1.0, np.sin(safe) / safe),
    ][which]()


def program_of(piece):
    def f(x, choices, rows):
        total = 1.0
        for k in range(len(choices)):
            t = 0.0
            for j in range(3):
                t += rows[k, j] * (x[j] - POINT[j])
            total = total * (1.0 + 0.5 * piece(choices[k], t)) + x[k % 3]
        return total

    return f


def with_arrays(x, choices, rows):
    total, margins = 1.0, rows @ (x - POINT)
    for k, which in enumerate(choices.tolist()):
        total = total * (1.0 + 0.5 * in_arrays(which, margins[k : k + 1])[0]) + x[k % 3]
    return total


def within_njit(f):
    gradient = ft.grad(f)
    return njit(lambda x, choices, rows: gradient(x, choices, rows))


def in_lanes(transformed):
    mapped = ft.vmap(transformed, in_axes=(0, None, None))
    return lambda x, *args: mapped(np.array([x + 0.25, x]), *args)[1]


def by_products(f):
    return lambda x, *args: np.array([ft.hvp(f)(x, v, *args) for v in np.eye(3)])


def by_tangents(f):
    return lambda x, *args: [ft.jvp(lambda x: f(x, *args), (x,), (v,))[1] for v in np.eye(3)]


def recorders(f):
    compiled = njit(f)
    return {
        "scalars": (ft.grad(f), ft.hessian(f)),
        "forward": (by_tangents(f), by_products(f)),
        "twin": (ft.grad(compiled), by_products(compiled)),
        "within njit": (within_njit(compiled), ft.hessian(compiled)),
        "plan": (ft.jit(ft.grad(f)), ft.jit(ft.hessian(f))),
        "lanes": (in_lanes(ft.grad(f)), in_lanes(ft.hessian(f))),
    }


def names(table):
    slow = ("twin", "within njit")
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in table]


def programs(count):
    row = st.tuples(*[st.integers(-2, 2)] * 3).filter(any)
    pieces = st.lists(st.tuples(st.integers(0, count - 1), row), min_size=1, max_size=4)
    return pieces.map(lambda x: (np.array([a for a, _ in x]), np.array([b for _, b in x], float)))


OF_SMOOTH = recorders(program_of(smooth)) | {
    "arrays": (ft.grad(with_arrays), ft.hessian(with_arrays)),
    "plan of arrays": (ft.jit(ft.grad(with_arrays)), ft.jit(ft.hessian(with_arrays))),
}
OF_KINKED = recorders(program_of(kinked))


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize("name", names(OF_SMOOTH))
@settings(max_examples=15)
@given(programs(len(SMOOTH)))
def test_a_smooth_function_has_its_derivatives_on_its_ties(name, program):
    precise = program_of(lambda which, t: SMOOTH[which](t))

    def derivative(*entries):
        orders = [entries.count(j) for j in range(3)]
        return float(mpmath.diff(lambda *x: precise(x, *program), POINT.tolist(), orders))

    gradient, hessian = (f(POINT.copy(), *program) for f in OF_SMOOTH[name])
    np.testing.assert_allclose(gradient, [derivative(i) for i in range(3)], 1e-6, 1e-7)
    expected = [[derivative(i, j) for j in range(3)] for i in range(3)]
    np.testing.assert_allclose(hessian, expected, 1e-6, 1e-6 * max(1, np.abs(expected).max()))


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize("name", names(OF_KINKED))
@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.permutations(range(3)))
def test_true_kinks_and_steps_are_neither_refused_nor_changed(name, choices, order):
    rows = np.array([[1.0, 1.0, 0.0], [1.0, -2.0, 0.0], [0.5, 0.0, 3.0]])[order]
    args = POINT.copy(), np.array(choices), rows
    with ft.config(probe=False):
        as_run = OF_KINKED[name][0](*args)
    np.testing.assert_allclose(OF_KINKED[name][0](*args), as_run, 1e-14)


def count_below(p, draws):
    count = 0
    for draw in draws:
        if draw < p:
            count += 1
    return p + count / len(draws)


COUNTS = {
    "scalars": ft.grad(count_below),
    "arrays": ft.grad(lambda p, draws: p + np.mean(draws < p)),
    "logged": ft.grad(lambda p, draws: p + np.mean(draws < p) + 0 * len(f"{p}")),
    "twin": ft.grad(njit(count_below)),
    "plan": ft.jit(ft.grad(lambda p, draws: p + np.mean(draws < p))),
}


@pytest.mark.parametrize("name", names(COUNTS))
@settings(max_examples=25)
@given(
    st.integers(0, 1000),
    st.sampled_from([10, 1000, 20_000]),
    st.sampled_from([1.0, 1e-3]),
    st.sampled_from(["between", "on a draw", "on many draws"]),
)
def test_a_monte_carlo_count_is_flat(name, seed, size, spread, where):
    draws = 1.0 + spread * np.random.default_rng(seed).normal(size=size)
    draws[: size // 5 * (where == "on many draws")] = draws[0]
    assert COUNTS[name](1.0 if where == "between" else float(draws[0]), draws) == 1.0
