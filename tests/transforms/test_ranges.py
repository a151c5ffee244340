"""Slopes that leave float64's range on the way to a result inside it."""

import math

import numpy as np
import pytest
from numba import njit
from scipy import special

import flattape as ft
from flattape.transforms.sweep.rescaling import Rescaler
from tests.support.checks import close

TAIL = np.array([-720.0, -721.0])
WEIGHTS = special.softmax(TAIL)
SUBNORMAL = 1e-9  # exp(-721) has no more digits than this
RECORDERS = [
    pytest.param(lambda f: f, id="eager"),
    pytest.param(njit, id="native"),
    pytest.param(ft.jit, id="jit"),
]
slow = pytest.mark.slow


def log_sum_exp(x):
    return np.log(np.sum(np.exp(x)))


def log_sum_exp_of_scalars(x):
    return math.log(math.exp(x[0]) + math.exp(x[1]))


def there_and_back(x):
    return x * 1e300 * 1e-200 * 1e-200


def scaled(x, factors):
    for factor in factors:
        x = x * factor
    return x


def scaled_in_place(x, factors):
    y = x.copy()
    for factor in factors:
        for i in range(len(y)):
            y[i] *= factor
    return y.sum()


def log_sigmoids(x):
    total = 0.0
    for i in range(len(x)):
        total += np.log(1.0 / (1.0 + np.exp(x[i])))
    return total


# Each product is 1e-100 or 1e100, and leaves the range from one end or from the other.
FACTORS = [
    [1e300, 1e-200, 1e-200],
    [1e-200, 1e-200, 1e300],
    [1e-300, 1e200, 1e200],
    [1e200, 1e200, 1e-300],
    [1e10] * 30 + [1e-10] * 40,
    [1e-10] * 40 + [1e10] * 30,
    [1e-160, 1e-160, 1e220],
]


def product_of(factors):
    return 10.0 ** round(np.log10(factors).sum())


@pytest.fixture
def rescaled(monkeypatch):
    """Return a list that gets an item for each rescaled sweep."""
    calls, sweep = [], Rescaler.sweep
    monkeypatch.setattr(Rescaler, "sweep", lambda *args: calls.append(1) or sweep(*args))
    return calls


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("f", [log_sum_exp, pytest.param(log_sum_exp_of_scalars, marks=slow)])
def test_the_log_of_a_subnormal_sum(recorder, f):
    f = recorder(f)
    gradient = ft.grad(f)
    close(gradient(TAIL + 720), WEIGHTS)
    close(gradient(TAIL), WEIGHTS, SUBNORMAL)
    close(ft.jvp(f, (TAIL,), (np.array([1.0, 0.0]),))[1], WEIGHTS[0], SUBNORMAL)
    close(ft.vjp(f, TAIL)[1](2.0)[0], 2 * WEIGHTS, SUBNORMAL)


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_product_that_underflows_midway(recorder):
    close(ft.grad(recorder(there_and_back))(2.0), 1e-100)


@slow
@pytest.mark.parametrize("recorder", RECORDERS)
def test_products_in_a_loop(recorder):
    f = recorder(scaled)
    # A plan, which has no tape, needs a large number to warn it.
    for factors in map(np.array, [x for x in FACTORS if recorder is not ft.jit or max(x) > 1e100]):
        close(ft.grad(f)(0.0, factors), product_of(factors))
        close(ft.jvp(lambda x, c=factors: f(x, c), (0.0,), (1.0,))[1], product_of(factors))


@slow
@pytest.mark.parametrize("recorder", RECORDERS)
def test_the_slope_of_a_quotient_underflows(recorder):
    x = np.array([0.0, 400.0, -3.0, 700.0, 1.0, 2.0, 500.0, 3.0, 4.0])
    close(ft.grad(recorder(log_sigmoids))(x), -special.expit(x))


@slow
def test_a_fused_product_and_a_state_that_shrinks_with_its_slopes():
    fused = njit(lambda x, c: x * c[0] * c[1] * c[2])
    for factors in (np.array(x) for x in FACTORS if len(x) == 3):
        close(ft.grad(fused)(0.0, factors), product_of(factors))

    @njit
    def in_pairs(x, a, b):
        for i in range(len(a)):
            x = x * a[i] * b[i]
        return x

    close(
        ft.grad(in_pairs)(1.0, np.array([1e90, 1e90, 1e-200]), np.array([1e60, 1e60, 1e-200])),
        1e-100,
    )

    @njit
    def likelihood(p, count):
        a, b = p[0], p[0]
        for _ in range(count):
            a, b = 0.1 * b, 0.1 * a
        return np.log(a + b)

    close(ft.grad(likelihood)(np.array([1e90]), 390), [1e-90])


@slow
def test_repeats_and_a_gradient_within_compiled_code():
    gradient = ft.grad(njit(scaled_in_place))
    within = njit(lambda x, factors: gradient(x, factors))
    for factors in map(np.array, FACTORS):
        close(within(np.zeros(40), factors), np.full(40, product_of(factors)))


@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("size", [3, 3000])
def test_arrays(factors, size):
    gradient = ft.grad(lambda x: np.sum(scaled(x, factors)))(np.zeros(size))
    close(gradient, np.full(size, product_of(factors)))


@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=slow)])
def test_jacobians(factors, shape, sparse):
    matrix = np.arange(1.0, 7.0).reshape(shape)
    found = ft.jacobian(lambda x: scaled(matrix @ x, factors), sparse=sparse)(np.zeros(shape[1]))
    close(found.toarray() if sparse else found, matrix * product_of(factors))


@pytest.mark.parametrize("factors", FACTORS[:4])
def test_blocks(factors):
    def f(x):
        for factor in factors:
            x = (factor * np.eye(200)) @ x
        return x

    x, expected = np.zeros(200), np.full(200, product_of(factors))
    close(ft.grad(lambda x: f(x).sum())(x), expected)
    close(ft.jvp(f, (x,), (x + 1,))[1], expected)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (lambda x: np.log2(x * 2.0**-1070), 2.0, 0.5 / math.log(2)),
        (lambda x: np.log10(x * 2.0**-1070), 2.0, 0.5 / math.log(10)),
        (lambda x: np.log(1 / (x * 1e200)), 2.0, -0.5),
        (lambda x: np.log(np.reciprocal(x * 1e200)), 2.0, -0.5),
        (lambda x: np.log(1 / (x * 1e-200)), 2.0, -0.5),
        (lambda x: np.log((x * 1e100) ** -3), 2.0, -1.5),
        (lambda x: (x * 2.0**-1070) / 2.0**-1072, 2.0, 4.0),
        (lambda x: special.xlogy(1e-200, x * 1e200), 2.0, 0.5e-200),
    ],
)
def test_partials_out_of_range(f, x, slope):
    close(ft.grad(f)(x), slope)
    close(ft.grad(lambda x: f(x).sum())(np.full((2, 2), x)), np.full((2, 2), slope))
    partly_passive = ft.grad(lambda x: f(np.array([x, 2.0, x])).sum())
    close(partly_passive(x), 2 * slope)


def test_prod():
    close(ft.grad(lambda x: np.prod([x, 1e300, 1e-200, 1e-200]))(2.0), 1e-100)
    x = np.array([[1e200, 1e-250, 1e-150], [1.0, 2.0, 3.0]])
    close(ft.grad(lambda x: np.log(np.prod(x, axis=1)).sum())(x), 1 / x)


@slow
@pytest.mark.parametrize("recorder", RECORDERS)
def test_second_order(recorder):
    f, expected = recorder(log_sum_exp), np.diag(WEIGHTS) - np.outer(WEIGHTS, WEIGHTS)
    close(ft.hessian(f)(TAIL), expected, SUBNORMAL)
    close(ft.hvp(f)(TAIL, np.array([1.0, 0.0])), expected[0], SUBNORMAL)
    x = np.array([400.0, 1.0, 600.0])
    curvature = -special.expit(x) * special.expit(-x)
    close(ft.hvp(recorder(log_sigmoids))(x, np.ones(3)), curvature, atol=1e-15)
    close(ft.hessian(recorder(log_sigmoids))(x), np.diag(curvature), atol=1e-15)


@slow
def test_a_gradient_of_a_gradient_in_compiled_code():
    inner = ft.grad(njit(log_sum_exp))
    first = njit(lambda x: inner(x)[0])
    close(ft.grad(first)(TAIL), WEIGHTS[0] * WEIGHTS[1] * np.array([1, -1]), SUBNORMAL)


@slow
def test_a_jitted_function_on_a_tape_and_in_lanes():
    f = ft.jit(log_sum_exp)
    close(ft.grad(lambda x: 2 * f(x))(TAIL), 2 * WEIGHTS, SUBNORMAL)
    there = ft.jit(there_and_back)
    close(ft.grad(lambda x: 2 * there(x))(2.0), 2e-100)
    lanes = ft.vmap(ft.grad(log_sum_exp))(np.array([TAIL + 720, TAIL]))
    close(lanes, [WEIGHTS, WEIGHTS], SUBNORMAL)


def test_a_plan_replays_despite_harmless_underflow():
    gradient = ft.jit(ft.grad(lambda x: np.sum(np.exp(-x * x) * 0.3)))
    x = np.linspace(0.0, 40.0, 400)
    for _ in range(3):
        close(gradient(x), -0.6 * x * np.exp(-x * x), atol=1e-320)
    assert (gradient.cache.n_traces, gradient.cache.n_replays) == (1, 2)


def test_a_checkpoint():
    def f(x):
        return ft.checkpoint(lambda y: y * 1e-200)(ft.checkpoint(lambda y: y * 1e300)(x) * 1e-200)

    close(ft.grad(f)(2.0), 1e-100)


def test_tape():
    with ft.Tape() as tape:
        x = tape.var(2.0)
        y = there_and_back(x)
    tape.backward(y)
    close(tape.adjoint(x), 1e-100)


def test_on_a_gpu(cupy):
    with ft.config(device="cuda"):
        close(ft.grad(log_sum_exp)(TAIL), WEIGHTS, SUBNORMAL)
        close(ft.grad(there_and_back)(2.0), 1e-100)


def test_true_infinities_and_slopes_beyond_the_range_stay():
    assert ft.grad(np.sqrt)(0.0) == math.inf
    assert ft.grad(np.log)(1e-320) == math.inf
    assert ft.grad(scaled)(0.0, [-1e200, 1e200]) == -math.inf
    assert ft.grad(scaled)(0.0, [1e-200, 1e-200]) == 0.0
    assert ft.grad(scaled)(0.0, [0.0, 1e200, 1e200]) == 0.0


def test_harmless_underflow_is_not_swept_again(rescaled):
    def decaying(x):
        older = old = 0.0
        for entry in x:
            older, old = old, 0.9 * old - 0.4 * older + entry
        return old

    def kernel_sum(x):
        return np.sum(np.exp(-(np.subtract.outer(x, x) ** 2)) @ x)

    assert ft.grad(decaying)(np.ones(3000))[0] == pytest.approx(0.0, abs=1e-320)
    assert np.isfinite(ft.grad(kernel_sum)(np.linspace(0.0, 60.0, 200))).all()
    assert not rescaled
    ft.grad(there_and_back)(2.0)
    assert rescaled
