"""Kinks, ties, zeros and infinities, where both recorders must agree with the documentation."""

import math

import numpy as np
import pytest

import flattape as ft
from tests.support.checks import both_recorders, close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF, NAN = math.inf, math.nan

CASES = {
    "equality is not propagated": (lambda x, y: x * y if x == 1.0 else x, (1, 3), (3, 1)),
    "norm at the origin": (lambda x, y: np.sqrt(x * x + y * y), (0, 0), (0, 0)),
    "hypot at the origin": (lambda x, y: np.hypot(x, y) + np.arctan2(x, y), (0, 0), (0, 0)),
    "angle at infinity": (lambda x, y: np.arctan2(x, y), (1, INF), (0, 0)),
    "half power at zero": (lambda x, y: x**0.5 + math.sin(0.0) * y, (0, 1), (INF, 0)),
    "sqrt at zero": (lambda x, y: np.sqrt(x) + np.sqrt(y), (0, -0.0), (INF, INF)),
    "a root undone": (lambda x, y: np.sqrt(x) ** 2 + y, (0, 1), (1, 1)),
    "zero partial, infinite adjoint": (lambda x, y: np.sqrt(x * y), (0, 2), (INF, 0)),
    "constant zero factor": (lambda x, y: 0.0 * np.sqrt(x) + y, (0, 1), (0, 1)),
    "abs and sign at zero": (lambda x, y: abs(x) + np.sign(y), (0, 0), (0, 0)),
    "tied maximum": (lambda x, y: np.maximum(x, y), (2, 2), (0.5, 0.5)),
    "tied extrema sum to a plane": (lambda x, y: np.fmax(x, y) + np.minimum(x, y), (2, 2), (1, 1)),
    "maximum follows NaN": (lambda x, y: np.maximum(x, y), (1, NAN), (0, 1)),
    "fmin skips NaN": (lambda x, y: np.fmin(x, y), (NAN, 1), (0, 1)),
    "builtin max takes the first": (lambda x, y: max(x, y), (2, 2), (1, 0)),
    "logaddexp at a tie": (lambda x, y: np.logaddexp(x, y), (1e17, 1e17), (0.5, 0.5)),
    "logaddexp of nothing": (lambda x, y: np.logaddexp(x, y), (-INF, -INF), (0.5, 0.5)),
    "remainder at a multiple": (lambda x, y: np.sin(x % y), (6, 3), (1, -2)),
    "divmod": (lambda x, y: divmod(x, y)[0] + divmod(x, y)[1], (-6, 3), (1, 2)),
    "zeroth power of zero": (lambda x, y: x**0.0 + y**1.0, (0, 0), (0, 1)),
    "power of zero": (lambda x, y: x**y, (0, 1.5), (0, 0)),
    "whole powers": (lambda x, y: x**3 + y**-2, (-2, -2), (12, 0.25)),
    "cbrt at zero": (lambda x, y: np.cbrt(x) + np.cbrt(y), (0, -8), (INF, 1 / 12)),
    "sinc at zero": (lambda x, y: np.sinc(x) * y, (0, 2), (0, 1)),
    "saturated sigmoid": (lambda x, y: y / (1.0 + np.exp(-x)), (-800, 1), (0, 0)),
    "sign bit": (lambda x, y: x * y if np.signbit(x) else y, (-2, 3), (3, -2)),
    "rounding": (lambda x, y: round(x) * y + int(y) + math.floor(x), (2.6, 1.5), (0, 3)),
}


@both_recorders
@pytest.mark.parametrize("case", CASES)
def test_convention(case, jit):
    f, point, expected = CASES[case]
    f, point = jit(f), tuple(map(np.float64, point))
    close(ft.grad(f, (0, 1))(*point), expected)
    close([ft.jvp(f, point, v)[1] for v in [(1.0, 0.0), (0.0, 1.0)]], expected)


@pytest.mark.parametrize("case", ["norm at the origin", "tied maximum", "power of zero"])
def test_arrays_follow_the_same_conventions(case):
    f, point, expected = CASES[case]
    gradient = ft.grad(lambda x: np.sum(f(x[0], x[1])))(np.tile(point, (3, 1)).T)
    close(gradient, np.tile(expected, (3, 1)).T)


@both_recorders
@pytest.mark.parametrize("outputs", [1, 5])
def test_zero_wins_in_the_lanes(outputs, jit):
    jacobian = ft.jacobian(jit(lambda x, ones: np.sqrt(x[0] * x[1]) * ones))
    close(jacobian(np.array([0.0, 2.0]), np.ones(outputs)), [[INF, 0.0]] * outputs)


@both_recorders
def test_a_zero_adjoint_still_has_curvature(jit):
    f = jit(lambda x: x[0] ** 2.0 + x[1] ** 1.0 + np.prod(x) + np.sin(x[1]) ** 2)
    close(ft.hvp(f)(np.array([0.0, 0.0, 3.0]), np.array([1.0, 2.0, 4.0])), [8.0, 7.0, 0.0])


@both_recorders
def test_the_tip_of_a_cone_has_no_curvature(jit):
    f, v = jit(lambda x: np.sum(x * x) + np.std(x) + np.sqrt(np.sum(x * x))), np.arange(4.0)
    close(ft.hvp(f)(np.zeros(4), v), 2.0 * v)
    close(ft.hessian(f)(np.zeros(4)), 2.0 * np.eye(4))


@both_recorders
def test_infinite_curvature_stays(jit):
    assert ft.grad(ft.grad(jit(lambda x: x**1.5)))(0.0) == INF
    assert ft.grad(ft.grad(jit(lambda x: np.sqrt(x))))(0.0) == -INF


def test_scalars_keep_the_plain_calls_type():
    with pytest.raises(ZeroDivisionError):
        ft.grad(lambda x: 1 / x)(0.0)
    with pytest.raises(ZeroDivisionError):
        ft.grad(ft.grad(lambda x: 1 / x))(0.0)
    assert ft.grad(lambda x: 1 / x[0])(np.zeros(1)) == -INF
    assert ft.grad(lambda x: x[0] * ~(x[0] > 5))(np.ones(1)) == 1.0
    assert ft.grad(lambda x: x * ((x > 0) + (x > 0)))(1.0) == 2.0


@pytest.mark.filterwarnings("error")
def test_partials_never_warn():
    with np.errstate(all="raise"):
        assert ft.grad(lambda x: np.sqrt(x[0]) + np.sum(np.sqrt(x)))(np.zeros(2))[1] == INF
