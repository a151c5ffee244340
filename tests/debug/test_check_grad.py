import math
import re

import numpy as np
import pytest

import flattape as ft
from tests.support.checks import both_recorders, close
from tests.support.searches import (
    cube_root,
    cube_root_slope,
    partly_searched,
    partly_searched_gradient,
)


def with_slope(factor):
    """The identity, whose rule multiplies by `factor`."""
    rule = ft.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
    return rule


@both_recorders
def test_a_right_gradient_passes(jit):
    def f(x, power):
        x[0] *= 2.0
        return np.sum(np.sin(x) ** power)

    x = np.array([0.3, 0.0, -2.0])
    report = ft.check_grad(jit(f), x, 3)
    assert x.tolist() == [0.3, 0.0, -2.0] and not report.undecided
    close(report.differences, report.derivative, rtol=1e-6, atol=1e-9)
    assert str(report) == "3 entries agree with differences."


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (math.log, 1e-12),
        (math.sqrt, 1e-3),
        (math.exp, 300.0),
        (lambda x: math.sin(1e4 * x), 0.3),
        (lambda x: math.sin(x / 1e9), 1e9),
        (lambda x: abs(x - 1.001), 1.0),
        (lambda x: 1e6 + x * x, 1.0),
        (np.cos, np.float32(0.5)),
        (lambda x: x**3, 2),
    ],
)
def test_hard_scales(f, x):
    assert not ft.check_grad(f, x).undecided
    with pytest.raises(ft.GradientCheckError):
        ft.check_grad(lambda x: f(with_slope(1.001)(x)), x)


def test_the_wrong_entries_are_named():
    rule = with_slope(np.array([[1.0, 1.0], [1.0001, 1.0]]))

    def f(p):
        return np.sum(np.exp(rule(p["w"]))) + ft.stop_gradient(p["b"][1]) * p["b"][0]

    with pytest.raises(ft.GradientCheckError, match=r"2 of the 6 .* disagree") as caught:
        ft.check_grad(f, {"w": np.eye(2), "b": (1.0, 2.0)})
    assert sorted(caught.value.entries) == ["x['b'][1]", "x['w'][1, 0]"]
    assert "x['w'][1, 0]: 1.0001, but differences give 1 " in str(caught.value)


def test_jacobians():
    with pytest.raises(ft.GradientCheckError) as caught:
        ft.check_grad(lambda x: with_slope(np.array([1.0, 2.0]))(x) ** 2, np.ones(2))
    assert caught.value.entries == ["result[1] by x[1]"]


def test_what_differences_cannot_tell_is_said():
    report = ft.check_grad(lambda x: 1e17 + x[0] + 1e17 * x[1], np.ones(2))
    assert report.undecided == ["x[0]"] and "1 are undecided" in str(report)


def test_a_derivative_that_is_not_finite_fails():
    with pytest.raises(ft.GradientCheckError):
        ft.check_grad(with_slope(np.nan), 1.0)


def test_tolerances():
    assert not ft.check_grad(with_slope(1.001), 1.0, rtol=0.01).undecided
    with pytest.raises(ft.ArgumentError, match="rtol=-1"):
        ft.check_grad(np.sin, 1.0, rtol=-1)


@pytest.mark.parametrize(("centre", "width"), [(6563.0, 0.5), (656.3e-9, 1e-9)])
def test_a_narrow_feature_is_not_jumped(centre, width):
    def spectrum(x, through):
        return 0.1 * x + np.exp(-0.5 * ((through(x) - centre) / width) ** 2)

    assert not ft.check_grad(spectrum, centre + 0.8 * width, np.positive).undecided
    with pytest.raises(ft.GradientCheckError, match="differences give -"):
        ft.check_grad(spectrum, centre + 0.8 * width, ft.stop_gradient)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
        lambda x: np.sum((x - 1) ** 2 * np.exp(x)),
    ],
)
def test_at_a_minimum(f):
    assert not ft.check_grad(f, np.ones(4)).undecided


def test_at_a_point_of_inflection():
    assert not ft.check_grad(lambda x: x**3, 0.0).undecided


def test_a_kink_with_curved_sides_is_not_called_wrong():
    report = ft.check_grad(lambda x: (abs(x[0]) * np.exp(x[0]), x[1]), np.zeros(2))
    assert report.undecided == ["result[0] by x[0]"]


def test_a_check_of_nothing_fails():
    with np.errstate(all="ignore"), pytest.raises(ft.GradientCheckError, match="not finite"):
        ft.check_grad(np.log, -1.0)
    with pytest.raises(ft.GradientCheckError, match="too noisy"):
        ft.check_grad(lambda x: 1e17 + x, 1.0)


def test_other_arguments_are_left_alone():
    def f(x, state):
        state += x
        return state @ state

    state = np.ones(2)
    assert not ft.check_grad(f, 0.5, state).undecided and state.tolist() == [1.0, 1.0]


def one_stair(f, slope=lambda x: 0.0):
    """`f`, with a rule that gives it the slope within one of its stairs."""
    rule = ft.custom_vjp(f)
    rule.defvjp(lambda x: (f(x), x), lambda x, g: (g * slope(x),))
    return rule


@pytest.mark.parametrize("tolerance", [3e-2, 1e-2, 1e-4, 1e-7, 1e-11])
@pytest.mark.parametrize("p", [5.0, 8.0, 21.3])  # the root of 8 is on an edge
def test_a_bisection_is_reported_as_a_staircase(p, tolerance):
    with pytest.raises(ft.GradientCheckError, match=r"(?s)Newton step.*by_differences") as caught:
        ft.check_grad(one_stair(lambda p: cube_root(p, tolerance)), p)
    found = re.search(
        r"x: 0, but it is a staircase of slope (\S+) \(within (\S+)\)", str(caught.value)
    )
    assert abs(float(found[1]) - cube_root_slope(p)) < float(found[2]) < 0.2 * tolerance**0.5


@pytest.mark.parametrize("tolerance", [1e-3, 1e-6])
def test_a_slope_that_is_partly_lost_in_a_search(tolerance):
    f = one_stair(lambda x: partly_searched(x, tolerance), lambda x: np.array([0.9, 0.0, 0.0]))
    with pytest.raises(ft.GradientCheckError, match=r"x\[0\]: 0.9, but it is a stair") as caught:
        ft.check_grad(f, np.array([2.7, 3.5, 1.3]))
    assert caught.value.entries == ["x[0]", "x[1]", "x[2]"]


def test_stairs_on_a_curve_and_among_smooth_results():
    def f(x):
        return np.array([np.sin(x), 3 * np.exp(x) + np.floor(1e3 * x) / 1e3])

    with pytest.raises(ft.GradientCheckError, match="staircase") as caught:
        ft.check_grad(f, 1.2345)
    assert caught.value.entries == ["result[1] by x"]
    assert not ft.check_grad(f, 1.2345, rtol=0.2).undecided


def test_a_count_is_a_staircase():
    draws = np.random.default_rng(0).normal(size=100_000)
    with pytest.raises(ft.GradientCheckError, match=r"staircase of slope 0\.3"):
        ft.check_grad(lambda x: np.mean(draws < x), 0.5)


def test_a_rule_that_gives_a_staircase_its_trend_passes():
    f = one_stair(lambda x: partly_searched(x, 1e-7), partly_searched_gradient)
    assert not ft.check_grad(f, np.array([2.7, 3.5, 1.3]), rtol=1e-3).undecided


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + 1e-4 * np.sin(1e4 * x),
        lambda x: x - np.sin(1e3 * x) / 1e3,  # a smooth staircase
        lambda x: x + abs(np.sin(1e3 * x)) / 1e3,
        lambda x: abs(x - 1.0),
        lambda x: np.maximum(x - 1.0, 0.0),
        lambda x: np.maximum(x - 1.0001, 0.0),
        lambda x: np.sign(x - 1.0) * np.maximum(abs(x - 1.0) - 1e-4, 0.0),
        lambda x: np.exp(3 * x) + (x > 1.0001),
        lambda x: np.exp(9 * x) / 1e3 + 0.1 * (x > 1.001) - 0.1 * (x < 0.998),
        lambda x: x * np.floor(x + 0.4),
        lambda x: [x, x * x][int(x / 1.1) * 2],  # a coarse step raises IndexError
    ],
)
def test_ripples_kinks_and_isolated_jumps_are_no_staircase(f):
    assert not ft.check_grad(f, 1.0).undecided
