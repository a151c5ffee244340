"""Ties, shortcuts, early exits and bounds in Python code."""

import math

import numpy as np
import pytest
from scipy import optimize, special

import flattape as ft

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-7)


def softplus(x):
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


def exprel(x):
    return math.expm1(x) / x if x else 1.0


def caught(x):
    try:
        return math.expm1(x) / x
    except ZeroDivisionError:
        return 1.0


def log_mean(is_close):
    return lambda x: x[0] if is_close(x[0], x[1]) else (x[0] - x[1]) / np.log(x[0] / x[1])


def between_neighbours(x):
    table, low, high = [0.0, 2.0, 4.0], math.floor(x), math.ceil(x)
    return table[low] + (x - low) * (table[high] - table[low])


def fixed_point(p, x, tolerance=1e-12):
    while abs((new := p * math.cos(x)) - x) >= tolerance:
        x = new
    return new


def mixture(weights):
    if abs(weights.sum() - 1.0) > 1e-8:
        raise ValueError("the weights must add up to 1")
    return special.logsumexp(np.log(weights) + np.log([0.9, 0.2]))


ROOT = fixed_point(0.9, 0.7, 1e-15)
SLOPES = {
    "softplus": (softplus, 0.0, 0.5),
    "with a lasso": (lambda w: softplus(w) + 0.1 * abs(w), 0.0, 0.5),
    "beside a clip": (lambda w: softplus(w[0]) + np.clip(w[1], 0, 1), np.zeros(2), [0.5, 1]),
    "nested kinks": (lambda x: abs(np.maximum(x, 0)) - abs(np.minimum(x, 0)), 0.0, 1),
    "cancellation": (lambda x: (math.exp(x) - 1 - x) / x**2 if x else 0.5, 0.0, 1 / 6),
    "Box-Cox": (lambda a: math.log(3) if abs(a) < 1e-8 else (3**a - 1) / a, 0.0, 0.603474480),
    "an annuity": (lambda r: (1 - (1 + r) ** -360) / r if r else 360.0, 0.0, -64980),
    "np.isclose": (log_mean(np.isclose), np.full(2, 2.0), [0.5, 0.5]),
    "math.isclose": (log_mean(math.isclose), np.full(2, 2.0), [0.5, 0.5]),
    "any": (lambda x: x @ [1.0, 2.0] if x.any() else 0.0, np.zeros(2), [1, 2]),
    "nonzero": (lambda x: np.sum(3 * x[np.nonzero(x)]), np.array([0.0, 1.0]), [3, 3]),
    "floor and ceil": (between_neighbours, 1.0, 2),
    "argmax and argmin": (lambda x: x[x.argmax()] + x[x.argmin()], np.ones(2), [1, 1]),
    "arccos": (lambda c: np.arccos(c) ** 2, 1.0, -2),
    "a Hill function": (lambda x: 1 / (1 + 2 / x), np.float64(0), 0.5),
    "resistors in parallel": (lambda w: 1 / np.sum(1 / w), np.arange(2.0), [1, 0]),
    "cbrt": (lambda x: np.cbrt(x) ** 3, 0.0, 1),
    "both bounds": (
        lambda x: np.sum(np.sqrt((x - [2, 3, 5]) * [1, -2, 1]) ** 2),
        np.array([2.0, 3.0, 5.0]),
        [1, -2, 1],
    ),
    "a checked simplex": (mixture, np.array([0.0, 1.0]), [4.5, 1]),
    "a warm start": (lambda p: fixed_point(p, ROOT), 0.9, 0.48871323),
    "SciPy's newton": (
        lambda p: optimize.newton(lambda x: x * x - p, 2.0, lambda x: 2 * x),
        4,
        0.25,
    ),
    "a fast rate": (lambda r: exprel(3e7 * r) / 3e7, 0.0, 0.5),
    "a date": (lambda t: exprel(t - 2451545.0), 2451545.0, 0.5),
    "a large feature": (lambda w: softplus(1e9 * w) / 1e9, 0.0, 0.5),
    "rounding noise": (lambda x: 1.0 if abs(x) < 1e-8 else math.expm1(x) / x, 1e-17, 0.5),
    "beside a step": (lambda x: exprel(x[0]) + np.sign(x[1]), np.zeros(2), [0.5, 0]),
    "a caught error": (caught, 0.0, 0.5),
    "astype": (lambda w: 3 * w[w.astype(bool)].sum(), np.arange(2.0), [3, 3]),
    "isin": (lambda w: 3 * w[~np.isin(w, [0])].sum(), np.arange(2.0), [3, 3]),
    "is_integer": (lambda n: 9.0 if n.is_integer() else n * n, 3.0, 6),
    "an inner gradient": (lambda a: ft.grad(lambda w: softplus(a * w))(0.0), 3.0, 0.5),
    "a checkpoint": (ft.checkpoint(softplus), 0.0, 0.5),
    "a loop": (
        lambda w: ft.checkpointed_loop(lambda i, s, w: s + w if w else s, 0.0, 5, w),
        0.0,
        5,
    ),
    "shards": (lambda w: ft.parallel_sum(lambda s, w: softplus(s * w), [1.0, 2.0], w), 0.0, 1.5),
    "a root": (lambda p: ft.root(lambda x, p: x - np.sign(p) * abs(p), 1.0, p), 0.0, 1),
}
CURVATURES = {
    "softplus": (softplus, 0.0, 0.25),
    "cancellation": (lambda x: (1 - math.cos(x)) / x**2 if x else 0.5, 0.0, -1 / 12),
    "a bound": (lambda v: np.cos(np.sqrt(v)), 0.0, 1 / 12),
    "a variance": (lambda x: np.std(x) ** 2, np.ones(2), [[0.5, -0.5], [-0.5, 0.5]]),
}
CONVENTIONS = {
    "two kinks": (lambda w: max(w[0] + w[1], 0.0) + max(w[0] - 2 * w[1], 0.0), np.zeros(2)),
    "a tie of five": (lambda w: np.max(w[:5]) + (w[5] ** 3 if w[5] else 0.0), np.zeros(6)),
    "a root at 0": (np.sqrt, 0.0),
    "a cusp": (lambda x: np.sqrt(abs(x)), 0.0),
    "a cone": (np.linalg.norm, np.zeros(3)),
    "a geometric mean": (lambda x: np.sqrt(x[0] * x[1]), np.zeros(2)),
    "an entropy": (lambda p: p * math.log(p) if p else 0.0, 0.0),
    "a count of zeros": (lambda x: (x[0] == 0) * x[1], np.array([0.0, 2.0])),
    "a dead zone": (lambda x: 0.0 if abs(x) <= 1e-4 else x - 1e-4 * np.sign(x), 0.0),
    "a narrow Huber loss": (lambda r: 5e3 * r * r if abs(r) < 1e-4 else abs(r) - 5e-5, 0.0),
    "a floor": (lambda p: np.log(max(p, 1e-12)), 0.0),
    "a squared hinge": (lambda x: np.maximum(x, 0) ** 2, 0.0),
}


@pytest.mark.parametrize(("f", "x", "expected"), SLOPES.values(), ids=SLOPES)
def test_the_gradient_is_the_limit_from_nearby(f, x, expected):
    close(ft.grad(f)(x), expected)


@pytest.mark.parametrize(("f", "x", "expected"), CURVATURES.values(), ids=CURVATURES)
def test_the_hessian_is_the_limit_from_nearby(f, x, expected):
    close(ft.hessian(f)(x), expected)


@pytest.mark.parametrize("transform", [ft.grad, ft.hessian])
@pytest.mark.parametrize(("f", "x"), CONVENTIONS.values(), ids=CONVENTIONS)
def test_where_there_is_no_derivative_the_convention_stays(f, x, transform):
    with ft.config(probe=False):
        as_run = transform(f)(x)
    np.testing.assert_array_equal(transform(f)(x), as_run)


def test_a_loose_early_exit_is_as_good_as_its_tolerance_allows():
    assert ft.grad(fixed_point)(0.9, ROOT, 1e-4) == pytest.approx(0.48871323, rel=0.02)


def test_a_true_kink_does_not_hide_a_shortcut():
    gradient = ft.grad(lambda w: np.max(w[:5]) + (0.1 * w[5] if w[5] else 0.0))(np.zeros(6))
    close([gradient[:5].sum(), gradient[5]], [1.0, 0.1])


def test_each_result_is_judged_by_itself():
    def f(x):
        return [np.sign(x[0]), 10 * abs(x[0]), softplus(x[0]), np.clip(x[1], 0, 1)]

    close(ft.jacobian(f)(np.zeros(2)), [[0, 0], [0, 0], [0.5, 0], [0, 1]])


def test_every_transform_is_mended():
    def f(x):
        return np.sign(x) * np.abs(x)

    x, v = np.zeros(3), np.arange(3.0)
    close(ft.jvp(f, (x,), (v,))[1], v)
    close(ft.vjp(f, x)[1](v)[0], v)
    close(ft.hvp(lambda x: x @ f(x))(x, v), 2 * v)
    close(ft.interop.for_least_squares(f)["jac"](x), np.eye(3))
    close(ft.grad(ft.grad(ft.grad(ft.grad(softplus))))(0.0), -0.125)
    sparse = ft.jacobian(f, sparse=True)(x)
    assert sparse.nnz == 3
    close(sparse.toarray(), np.eye(3))
    (value, aux), tree = ft.value_and_grad(lambda p: (softplus(p["a"]), 7), has_aux=True)({"a": 0})
    assert (value, aux, tree) == (math.log(2), 7, {"a": 0.5})


def by_hand(f):
    with ft.Tape() as t:
        x = t.var(0.0)
        y = f(x) + 1
        assert y > 0 and y == y + 0 * x
        t.backward(y)
        return t.adjoint(x)


def test_a_tape_keeps_true_kinks_and_refuses_what_it_cannot_mend():
    assert [by_hand(f) for f in (abs, lambda x: max(x, 0.0), lambda x: np.sqrt(x * x))] == [0, 1, 0]
    with pytest.raises(ft.TieError, match=r"np.sqrt\(x\) \*\* 2"):
        by_hand(lambda x: np.sqrt(x) ** 2)
    with pytest.raises(ft.TieError, match="probe=False"):
        by_hand(lambda x: 3 * x if x else 0.0)
    with ft.config(probe=False):
        assert by_hand(lambda x: 3 * x if x else 0.0) == 0
