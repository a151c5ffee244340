"""Searches, caches and text are right or refused."""

import json
import math

import numpy as np
import pytest
from scipy import optimize

import flattape as ft


def cube_root(p, tolerance, polishes=False):
    low, high = 0.0, 4.0
    while high - low > tolerance:
        middle = (low + high) / 2
        if middle**3 - p > 0:
            high = middle
        else:
            low = middle
    return middle - (middle**3 - p) / (3 * middle**2) if polishes else middle


def by_signs(p):
    low, high = 0.0, 4.0
    while abs((middle := (low + high) / 2) ** 3 - p) > 1e-10:
        is_below = np.sign(middle**3 - p) == np.sign(low**3 - p)
        low, high = (middle, high) if is_below else (low, middle)
    return middle


def by_grids(p):
    x, width = 2.0, 2.0
    for _ in range(12):
        grid = np.linspace(x - width, x + width, 21)
        x, width = grid[np.argmin(abs(grid**3 - p))], width / 10
    return x


def cube_roots(p):
    low, high = 0 * p, 0 * p + 4
    for _ in range(40):
        middle = (low + high) / 2
        is_above = middle**3 > p
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return low.sum()


@pytest.mark.parametrize("tolerance", [1e-14, 1e-8, 1e-4, 1e-3])
@pytest.mark.parametrize("p", [2.0123, 5.0, 17.3])
def test_a_bisection_is_refused_at_its_comparison_unless_newton_ends_it(p, tolerance):
    with pytest.raises(ft.TieError, match=r"(?s)if middle\*\*3 - p > 0.*Newton step"):
        ft.grad(cube_root)(p, tolerance)
    slope = ft.grad(cube_root)(p, tolerance, True)
    assert slope == pytest.approx(p ** (-2 / 3) / 3, rel=2 * tolerance)


def test_a_slope_that_is_stopped_on_purpose_is_not_missed():
    assert ft.grad(lambda p: p * ft.stop_gradient(cube_root(p, 1e-12)))(5.0) == pytest.approx(
        5 ** (1 / 3)
    )
    assert ft.grad(lambda p: p + ft.stop_gradient(np.round(p, 8) - p))(0.1234) == 1


def test_a_tape_takes_a_bisection_only_with_a_newton_step():
    with ft.Tape() as t:
        p = t.var(5.0)
        with pytest.raises(ft.TieError):
            t.backward(0 * p + cube_root(p, 1e-12))
        t.backward(cube_root(p, 1e-12, True))
        assert t.adjoint(p) == pytest.approx(5 ** (-2 / 3) / 3)


def test_wide_stairs_are_true_steps():
    assert ft.grad(cube_root)(5.0, 0.1) == 0
    assert ft.grad(lambda x: x + round(x, 2) + float(f"{x:.1f}"))(0.312) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda p: cube_roots(p * np.arange(1.0, 4.0)),
        lambda p: optimize.golden(lambda x: np.exp(x) - p * x),
        lambda p: optimize.fmin(lambda x: (x[0] - p) ** 2, [1.0], disp=0)[0],
        lambda p: cube_roots(p * np.array([1.0, 100.0, 2.0])),
        by_signs,
        lambda p: by_signs(p + (8.0 - 2.537)),
        by_grids,
        lambda p: 1e3 * p + cube_root(p, 1e-12),
        lambda p: p * json.loads(json.dumps(p)),
        lambda p: float("%.6f" % p),  # noqa: UP031
        lambda p: float(repr(p)),
        lambda p: round(p, 9),
    ],
)
def test_a_staircase_is_refused(f):
    with pytest.raises(ft.TieError, match=r"test_searches\.py"):
        ft.grad(f)(2.537)


def test_a_cache_is_mended_and_left_as_it_was():
    cache = {}

    def f(x):
        if (key := f"{x:.9f}") not in cache:
            cache[key] = math.sin(x)
        return cache[key]

    for x in (0.3, 0.4):
        f(x)
        assert ft.grad(f)(x) == pytest.approx(math.cos(x), rel=1e-7)
    assert cache == {"0.300000000": math.sin(0.3), "0.400000000": math.sin(0.4)}


def test_text_that_is_only_shown_is_probed_once(capsys):
    def f(x):
        print(x)
        return x * x

    def g(x):
        print(f"at {x:.2f}")
        return x * x

    assert [ft.grad(h)(x) for h in (f, g) for x in (1.0, 2.0, 3.0)] == [2, 4, 6] * 2
    shown = capsys.readouterr().out.splitlines()
    assert shown == ["1.0", "2.0", "3.0", "at 1.00", "at 1.00", "at 1.00", "at 2.00", "at 3.00"]
