"""`by_differences`."""

import copy
import math
import pickle
import warnings
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.special
from numba import njit

import flattape as ft
from tests.support.checks import close, same
from tests.support.searches import (
    cube_root,
    cube_root_slope,
    partly_searched,
    partly_searched_gradient,
)

X = np.array([0.3, -1.2, 2.0])
SETTINGS = SimpleNamespace(target=None)


@ft.by_differences
def waves(x, scale=2.0):
    """Its docstring."""
    assert type(x) is np.ndarray and type(scale) in (float, np.float64)
    return scale * np.sin(x) * x.sum()


def exact_waves(x, scale=2.0):
    return scale * np.sin(x) * x.sum()


@ft.by_differences(step=1e-3)
def anomaly(mean, eccentricity):
    return scipy.optimize.brentq(lambda e: e - eccentricity * math.sin(e) - mean, -9.0, 9.0)


def refused(f, *args, match, error=ft.DifferencesError, **options):
    with pytest.raises(error, match=match) as caught:
        ft.grad(ft.by_differences(f, **options))(*args)
    assert __file__ in str(caught.value)


# Derivatives


def test_a_plain_call_is_the_functions_own():
    calls = []
    f = ft.by_differences(lambda *args, **kwargs: calls.append((args, kwargs)) or calls)
    assert f(X, self=1) is calls and calls[0][0][0] is X
    ft.grad(lambda x: x * len(f("no traced value")))(1.0)
    assert len(calls) == 2
    assert (waves.__name__, waves.__doc__) == ("waves", "Its docstring.")


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: ft.value_and_grad(lambda x, s: np.sum(f(x**2, scale=s) ** 2), (0, 1))(X, 1.5),
        lambda f: ft.jacobian(f, (0, 1))(X, 1.5),
        lambda f: ft.jacobian(f, sparse=True)(X).toarray(),
        lambda f: ft.jvp(f, (X, 1.5), (X[::-1], 0.5)),
        lambda f: ft.vjp(f, X)[1](X),
        lambda f: ft.grad(lambda x: f(np.array([x, 1.0, x * x]))[2])(0.7),
        lambda f: ft.grad(ft.checkpoint(lambda x: f(x).sum()))(X),
        lambda f: ft.grad(lambda s: ft.root(lambda y, s: f(y, s) - 1.0, np.ones(1), s)[0])(1.5),
        lambda f: ft.grad(lambda s: ft.parallel_sum(lambda x, s: f(x, s)[0], [X, -X], s))(1.5),
    ],
)
def test_transforms(transform):
    same(transform(waves), transform(exact_waves), rtol=1e-7)


@pytest.mark.slow
def test_jit_and_vmap():
    def loss(x, f):
        return np.sum(f(x * x, scale=x[0]) ** 2) + ft.by_differences(step=1e-3)(math.erf)(x[1])

    def exact(x):
        return np.sum(exact_waves(x * x, x[0]) ** 2) + scipy.special.erf(x[1])

    jitted, rows = ft.jit(ft.grad(lambda x: loss(x, waves))), np.array([X, X / 2])
    for x in rows:
        close(jitted(x), ft.grad(exact)(x), rtol=1e-7)
        close(ft.grad(ft.jit(lambda x: loss(x, waves)))(x), ft.grad(exact)(x), rtol=1e-7)
    assert (jitted.cache.n_traces, jitted.cache.obstacle) == (1, None)
    close(ft.vmap(waves)(rows), ft.vmap(exact_waves)(rows))
    close(ft.vmap(ft.jacobian(waves))(rows), ft.vmap(ft.jacobian(exact_waves))(rows), rtol=1e-7)
    kinked = ft.jit(ft.grad(ft.by_differences(math.fabs)))
    close(kinked(-2.0), -1.0)
    with pytest.raises(ft.DifferencesError):
        kinked(0.0)


def test_second_order():
    def of(f):
        return lambda x: np.sum(np.cos(f(x, x[0]))) + f(x)[1]

    close(ft.hessian(of(waves))(X), ft.hessian(of(exact_waves))(X), rtol=1e-5)
    close(ft.hvp(of(waves))(X, X), ft.hvp(of(exact_waves))(X, X), rtol=1e-5)
    mixed = [
        ft.grad(lambda s, f=f: ft.jvp(lambda x: f(x, s)[0], (X,), (X,))[1])
        for f in (waves, exact_waves)
    ]
    close(mixed[0](1.5), mixed[1](1.5), rtol=1e-5)
    e = anomaly(1.0, 0.3)
    curvature = -0.3 * np.sin(e) / (1 - 0.3 * np.cos(e)) ** 3
    close(ft.grad(ft.grad(anomaly))(1.0, 0.3), curvature, rtol=1e-5)


def test_second_order_is_refused_where_only_the_first_is_good():
    f = ft.by_differences(lambda x: x + x * math.fabs(x), step=1e-4)
    close(ft.grad(f)(0.0), 1.0, rtol=1e-3)
    with pytest.raises(ft.DifferencesError, match="order 2"):
        ft.hessian(f)(0.0)


def test_the_rest_of_the_program_stays_exact():
    value, (by_mean, by_factor) = ft.value_and_grad(lambda m, c: c * anomaly(m, 0.3), (0, 1))(
        1.0, 2.0
    )
    assert (value, by_factor) == (2.0 * anomaly(1.0, 0.3), anomaly(1.0, 0.3))
    close(by_mean, 2 / (1 - 0.3 * np.cos(by_factor)), rtol=1e-8)


def test_a_noisy_result_is_only_refused_if_it_is_needed():
    quad = ft.by_differences(scipy.integrate.quad)

    def integral(rate, end):
        return quad(lambda t: math.exp(-rate * t), 0.0, end)[0]

    close(ft.grad(integral, (0, 1))(2.0, 1.0), (0.75 * np.exp(-2) - 0.25, np.exp(-2)), rtol=1e-7)
    pair = ft.by_differences(lambda x: (math.sin(x), math.fabs(x)))
    close(ft.grad(lambda x: pair(x)[0])(0.0), 1.0, rtol=1e-9)
    for needs_both in (ft.jacobian(pair), lambda x: ft.jvp(pair, (x,), (1.0,))):
        with pytest.raises(ft.DifferencesError, match="number 1 of its results"):
            needs_both(0.0)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (math.log, 1e-12, 1e12),
        (math.log, 1e-300, 1e300),
        (math.log, 1e200, 1e-200),
        (math.exp, 1e-17, 1.0),
        (lambda x: math.exp(x) - 1, 1e-17, 1.0),
        (math.exp, 300.0, math.exp(300.0)),
        (lambda x: math.sin(1e4 * x), 0.3, 1e4 * math.cos(3e3)),
        (lambda x: x + 1e-5 * math.sin(1e5 * x), 0.3, 1 + math.cos(3e4)),
        (lambda x: math.exp(-((x - 6563) ** 2)), 6563.5, -math.exp(-0.25)),
        (lambda x: math.fabs(x - 1.00001), 1.0, -1.0),
        (lambda x: x * x + (x > 1.00001), 1.0, 2.0),
        (lambda x: 1e9 + x, 1.0, 1.0),
        (lambda x: x + math.sqrt(x) ** 4, 0.0, 1.0),  # on a bound, beyond which it raises
        (lambda x: x * x + 0 * np.sqrt(1 - x), 1.0, 2.0),  # and here it warns
        (lambda x: np.sin(np.float32(x)), 1.0, math.cos(1.0)),
        (lambda x: math.cos(x - 1), 1.0, 0.0),
        (lambda x: x**4, 0.0, 0.0),
        (lambda x: 5.0 + max(x, 0.0), -1e-4, 0.0),
        (lambda x: 1 + math.exp(-x), 40.0, 0.0),
    ],
)
def test_the_default_step_suits_hard_scales(f, x, slope):
    with warnings.catch_warnings(action="error"):
        found, error = ft.by_differences(f).estimate(x)
        assert ft.grad(ft.by_differences(f))(x) == found
    assert abs(found - slope) <= error <= (1e-4 * abs(slope) or 1e-9)


# Searches


@pytest.mark.parametrize(("tolerance", "step"), [(1e-12, 1e-4), (1e-6, 1e-2), (1e-4, None)])
def test_a_bisection(tolerance, step):
    f = ft.by_differences(cube_root, step)
    for p in (5.0, 8.0):
        close(ft.grad(f)(p, tolerance), cube_root_slope(p), rtol=2e-3)


def test_a_compiled_search_that_hides_part_of_a_slope():
    f, x = njit(partly_searched), np.array([2.7, 3.5, 1.3])
    for step in (None, 5e-3):
        close(ft.grad(ft.by_differences(f, step))(x, 1e-6), partly_searched_gradient(x), rtol=1e-3)
    refused(f, x, 1e-6, step=1e-9, match=r"(?s)x\[0\] = 2.7 .*staircase.*step=\S+ would do")


@pytest.mark.parametrize(("tolerance", "step"), [(1e-2, None), (1e-2, 1e-4), (1e-4, 1e-7)])
def test_a_staircase_is_refused(tolerance, step):
    refused(cube_root, 5.0, tolerance, step=step, match="staircase")
    refused(lambda p: p + cube_root(p, tolerance), 5.0, step=step, match="staircase")


def test_a_staircase_on_a_bound():
    def f(p):
        assert p >= 5.0
        return cube_root(p, 1e-7)

    close(ft.grad(ft.by_differences(f))(5.0), cube_root_slope(5.0), rtol=1e-3)
    refused(f, 5.0, step=1e-9, match="staircase")


def test_the_error_covers_the_truth_for_random_searches():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        p, tolerance = rng.uniform(2, 30), 10 ** rng.uniform(-12, -3)
        f = ft.by_differences(cube_root, rng.choice([None, 10 ** rng.uniform(-9, -1)]))
        found, error = f.estimate(p, tolerance)
        covered.append(abs(found - cube_root_slope(p)) / error)
    assert np.quantile(covered, 0.95) <= 1.0 and max(covered) < 3.0


# What is refused


@pytest.mark.parametrize("step", [None, 1e-5])
def test_kinks_jumps_noise_and_poles_are_refused(step):
    for f in (math.fabs, lambda x: max(x, 0.0), lambda x: x + (x > 0), math.sqrt, math.cbrt):
        refused(f, 0.0, step=step, match="kink, a jump or noise")
    refused(
        lambda x: x + np.random.default_rng(hash(x) % 997).normal(), 1.0, step=step, match="noise"
    )
    refused(lambda x: math.sqrt(-x * x), 0.0, step=step, match="both sides.*ValueError")


def test_steps_that_do_not_suit_the_function():
    refused(lambda x: math.sin(1e3 * x), 1.0, step=0.01, match="bends too much")
    refused(lambda x: 1e3 + math.sin(x), 1.0, step=1e6, match="bends too much")
    refused(lambda x: 1e3 + x, 1.0, step=1e-14, match="rounding")
    refused(math.exp, 1.0, step=1e-20, match="rounding")


def test_tolerances():
    refused(cube_root, 5.0, 1e-6, rtol=1e-8, match="raise rtol or atol")
    close(ft.grad(ft.by_differences(cube_root, rtol=0.5))(5.0, 1e-2), cube_root_slope(5.0), 0.1)
    close(ft.grad(ft.by_differences(math.fabs, atol=2.0))(0.0), 0.0, atol=1e-12)


def test_a_value_that_is_not_finite_has_a_nan_slope():
    f = ft.by_differences(lambda x: np.array([x if x > 0 else np.nan, 2 * x]))
    np.testing.assert_allclose(ft.jacobian(f)(-1.0), [np.nan, 2.0])


def test_a_function_that_does_not_repeat_itself():
    rng, state = np.random.default_rng(0), np.zeros(1)
    for f in (lambda x: x + 1e-6 * rng.normal(), lambda x: np.add(state, x, out=state)[0]):
        refused(f, 1.0, error=ft.NotRepeatableError, match="run again")


def test_the_users_own_exceptions_and_interrupts_arrive():
    def interrupted(x):
        if x != 1.0:
            raise KeyboardInterrupt
        return x

    filters = list(warnings.filters)
    with pytest.raises(KeyboardInterrupt):
        ft.grad(ft.by_differences(interrupted))(1.0)
    with pytest.raises(ZeroDivisionError):
        ft.grad(ft.by_differences(lambda x: 1 / x))(0.0)
    assert warnings.filters == filters


@pytest.mark.parametrize("f", [complex, lambda x: SimpleNamespace(x=x), np.ma.array])
def test_results_without_differences(f):
    with pytest.raises(ft.OutputTypeError, match="has no differences"):
        ft.grad(ft.by_differences(f))(1.0)


def test_a_result_that_is_only_kept_in_an_attribute():
    model = SimpleNamespace()
    refused(lambda x: setattr(model, "y", x), 1.0, error=ft.OutputTypeError, match="nothing")


# Arguments and results

Curve = namedtuple("Curve", "values count label")


def test_pytrees():
    def f(params, *, power, name):
        grid = np.asfortranarray(params["grid"] ** power * params["pair"][1])
        return {"curve": Curve(grid, 3, name), "total": float(grid.sum()), "none": None}

    def loss(params, power, f):
        result = f(params, power=power, name="rayleigh")
        assert result["curve"][1:] == (3, "rayleigh") and result["curve"][0].flags.f_contiguous
        return result["curve"].values[0, 1] * result["total"]

    params = {"grid": np.arange(1.0, 7.0).reshape(2, 3), "pair": [0.5, 2.0]}
    gradient = ft.grad(loss, (0, 1))
    same(gradient(params, 1.5, ft.by_differences(f)), gradient(params, 1.5, f), rtol=1e-7)


def test_results_without_entries_or_floats():
    f = ft.by_differences(lambda x: (x[:0], len(x)))
    close(ft.grad(lambda x: f(x)[0].sum() + f(x)[1] * x[0])(X), [3.0, 0.0, 0.0])


def test_only_traced_entries_are_varied():
    seen = []

    @ft.by_differences(step=1e-3)
    def f(x, data, factor):
        seen.append((x[1], *data, factor))
        return x @ data * factor

    def loss(a):
        x = np.ones(3)
        x[0] = a
        return f(x, X, 2.0)

    close(ft.grad(loss)(1.0), 2 * X[0], rtol=1e-9)
    assert set(seen) == {(1.0, *X, 2.0)} and len(seen) <= 20


@pytest.mark.parametrize(
    "step",
    [
        (1e-4, {"rates": np.array([1e-5, 1e-6])}),
        {"a": 1e-4, "b": {"rates": np.array([1e-5, 1e-6])}},
    ],
)
def test_a_step_for_each_argument_and_entry(step):
    seen = []

    def f(a, b):
        seen.append([a, *b["rates"]])
        return a * b["rates"].sum()

    g = ft.by_differences(f, step)
    ft.grad(lambda x: g(x[0], b={"rates": x[1:]}))(np.zeros(3))
    assert all(x in np.array(seen)[:, i] for i, x in enumerate([1e-4, 1e-5, 1e-6]))


@pytest.mark.parametrize("step", [0, -1e-3, np.nan, np.inf, "small", True, 1j, (1e-3, 0.0), math])
def test_bad_steps(step):
    with pytest.raises(ft.ArgumentError, match="A step cannot be"):
        ft.by_differences(step=step)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ([1e-3] * 3, "3 items"),
        ({"y": 1e-3}, "no parameter"),
        (np.ones(2), r"shape \(2,\), but x has shape \(3,\)"),
        (([1e-3] * 3,), "structure"),
    ],
)
def test_steps_that_do_not_fit_the_arguments(step, message):
    refused(lambda x: x.sum(), X, step=step, error=ft.ArgumentError, match=message)


def test_other_bad_options():
    with pytest.raises(ft.ArgumentError, match="rtol cannot be -1"):
        ft.by_differences(math.sin, rtol=-1)
    with pytest.raises(ft.InputTypeError, match="needs a function"):
        ft.by_differences(1e-3)


def test_the_estimate_is_shaped_like_a_jacobian():
    found, exact = waves.estimate(X, 1.5, argnums=(0, 1)), ft.jacobian(exact_waves, (0, 1))(X, 1.5)
    same(found.derivative, exact, rtol=1e-7)
    for derivative, error, truth in zip(*found, exact, strict=True):
        assert (abs(derivative - truth) <= error).all() and (error < 1e-5).all()
    assert 1.0 <= ft.by_differences(math.fabs).estimate(0.0).error < 2.0
    with pytest.raises(ft.ArgumentError, match="cannot be differentiated"):
        ft.grad(lambda x: waves.estimate(x).error.sum())(X)


# Captured values


@dataclass
class Model:
    target: float

    @ft.by_differences
    def solved(self, factor=1.0):
        return factor * cube_root(self.target, 1e-12)


def through_a_work_array(p):
    work = np.zeros(2)
    work[1] = p
    return ft.by_differences(lambda: cube_root(work[1], 1e-12))()


@pytest.mark.parametrize(
    "f",
    [
        lambda p: ft.by_differences(lambda: cube_root(p, 1e-12))(),
        lambda p: ft.by_differences(lambda q: cube_root((p + q) / 2, 1e-12))(p),
        lambda p: Model(p).solved(),
        lambda p: ft.checkpoint(ft.by_differences(lambda: cube_root(p, 1e-12)))(),
        through_a_work_array,
    ],
)
def test_captured_values_are_varied_too(f):
    close(ft.grad(f)(5.0), cube_root_slope(5.0), rtol=1e-6)


def test_values_that_cannot_be_varied_are_refused(monkeypatch):
    def through_a_global(p):
        monkeypatch.setattr(SETTINGS, "target", p)
        return ft.by_differences(lambda q: q + cube_root(SETTINGS.target, 1e-12))(p)

    def through_objects(p):
        return ft.by_differences(lambda box: cube_root(box[0], 1e-12))(np.array([p, None]))

    for f in (through_a_global, through_objects):
        with pytest.raises(ft.LostDerivativeError, match="cannot vary"):
            ft.grad(f)(5.0)


# Writes


def test_writes_to_arguments_happen_once_and_have_derivatives():
    def step(state, counts, rate):
        state *= np.exp(-rate * state)
        counts += 1
        return state

    def loss(rate, step):
        state, counts = np.array([1.0, 2.0]), np.zeros(1, int)
        assert step(state, counts, rate) is state
        step(state, counts, rate)
        assert counts[0] == 2
        return state @ state

    gradient = ft.value_and_grad(loss)
    same(gradient(0.3, ft.by_differences(step)), gradient(0.3, step), rtol=1e-7)


def test_a_fortran_routine_that_overwrites_its_argument():
    def loss(x):
        y = np.ones(3)
        ft.by_differences(scipy.linalg.blas.daxpy)(x, y, a=x[0])
        return y.sum()

    close(ft.grad(loss)(X), X[0] + np.array([X.sum(), 0, 0]), rtol=1e-9)


def test_an_output_array_that_already_holds_the_result():
    out, sine = np.zeros(3), ft.by_differences(lambda x, out: np.copyto(out, np.sin(x)))

    def loss(x):
        sine(x, out)
        return out.sum()

    for _ in range(2):
        close(ft.grad(loss)(X), np.cos(X), rtol=1e-7)
        close(out, np.sin(X))


def test_a_reused_buffer():
    buffer = np.zeros(3)
    sine = ft.by_differences(lambda x: np.sin(x, out=buffer))
    close(
        ft.grad(lambda x: sine(x).sum() * sine(x)[0])(X),
        ft.grad(lambda x: np.sin(x).sum() * np.sin(x[0]))(X),
        1e-7,
    )
    close(buffer, np.sin(X))


def test_writes_that_cannot_be_passed_on():
    refused(lambda p: p.pop(), [1.0, 2.0], error=ft.ArgumentError, match="changed a list")
    scaled = ft.by_differences(lambda a, b: np.multiply(a, 2.0, out=a) @ b)
    with pytest.raises(ft.ArgumentError, match="shares memory"):
        ft.grad(lambda x: scaled(x[:2], x[1:]))(X.copy())


@pytest.mark.parametrize("again", [lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy])
def test_pickles_and_copies(again):
    assert again(waves) is waves
    f = again(ft.by_differences(cube_root, {"p": 1e-9}))
    close(ft.grad(f)(5.0, 1e-15), cube_root_slope(5.0), rtol=1e-3)
    with pytest.raises(ft.DifferencesError, match="step=1e-09"):
        ft.grad(f)(5.0, 1e-6)
