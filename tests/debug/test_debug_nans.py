import math

import numpy as np
import pytest
from numba import njit
from scipy import special

import flattape as ft
from flattape import stats
from tests.support.checks import both_recorders, close, same

X = np.array([3.0, 0.25])


def blamed(call, *args):
    """The message, which must give a line that is marked as the culprit."""
    raises = pytest.raises(ft.NonFiniteError)
    with ft.config(debug_nans=True), np.errstate(all="ignore"), raises as caught:
        call(*args)
    place = str(caught.value).splitlines()[1]
    assert __file__ in place and place.endswith("# here"), caught.value
    return str(caught.value)


def outside_the_domain(x):
    unused = np.log(-x[0])
    total = x[0] if unused else x[1]
    for i in range(len(x)):
        total += np.log(2.0 * x[i] - 1.0)  # here
    return np.sin(total) * 2.0


def infinite_slope(x):
    masked = np.sqrt(x[0] - 3.0) * 0.0
    radius = np.sqrt((x[1] - 0.25) * x[0])  # here
    return masked + np.exp(radius)


def overflow(x):
    large = np.exp(x * 400.0)  # here
    return np.sum(large / (1.0 + large))


def bad_data(x, data):
    total = 0.0
    for y in data:
        residual = x[0] - y  # here
        total += residual**2
    return total


@both_recorders
@pytest.mark.parametrize(
    ("f", "args", "words"),
    [
        (outside_the_domain, (), "log(-0.5) gave nan, which reaches the result"),
        (infinite_slope, (), "sqrt(0.0) gave 0.0, but its slope is inf"),
        (overflow, (), "exp(1200.0)"),
        (bad_data, (np.array([1.0, np.nan]),), "subtract(3.0, nan)"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_operation_its_operands_and_its_line(jit, f, args, words):
    assert words in blamed(ft.grad(jit(f)), X, *args)


@both_recorders
@pytest.mark.parametrize(
    "transform",
    [
        ft.value_and_grad,
        ft.jacobian,
        ft.hessian,
        lambda f: ft.jacobian(f, sparse=True),
        lambda f: lambda x: ft.jvp(f, (x,), (x,)),
        lambda f: lambda x: ft.vjp(f, x)[1](1.0),
        lambda f: lambda x: ft.hvp(f)(x, x),
        lambda f: ft.jit(ft.grad(f)),
        lambda f: lambda x: ft.vmap(ft.grad(f))(np.array([x + 1, x])),
        lambda f: ft.grad(lambda x: 2.0 * f(x)),
        lambda f: ft.grad(ft.checkpoint(f)),
        lambda f: ft.grad(lambda x: ft.parallel_sum(lambda s, x: f(x + s), [1.0, 0.0], x)),
        lambda f: ft.interop.for_minimize(f)["jac"],
    ],
)
def test_every_transform(jit, transform, functions={}):  # noqa: B006
    for f, words in ((outside_the_domain, "log(-0.5)"), (infinite_slope, "sqrt")):
        assert words in blamed(transform(functions.setdefault((jit, f), jit(f))), X)


def test_a_helper_of_a_compiled_function():
    @njit
    def helper(a, b):
        return a**b  # here

    assert "power(-3.0, 0.25)" in blamed(ft.grad(njit(lambda x: helper(-x[0], x[1]) + 1.0)), X)


def in_an_array(x):
    return np.sum(np.arcsin(np.outer(x[::-1], x)))  # here


def special_function(x):
    return special.gammaln(x[0] - 3.0)  # here


def in_math(x):
    return math.acos(4.0 * x[1])  # here


def in_a_product(x):
    return np.sum(np.full((20, 2), 1e308) @ x)  # here


def in_a_density(x):
    return stats.gamma_logpdf(x[1] - 0.25, x[0], 1.0)  # here


@ft.custom_vjp
def broken(x):
    return x


broken.defvjp(lambda x: (x, None), lambda _, g: (g * np.nan,))


def in_a_rule(x):
    return np.sum(broken(x))  # here


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (in_an_array, "arcsin(9.0) at index (1, 0) gave nan"),
        (special_function, "gammaln, gave inf"),
        (in_math, "arccos(1.0) gave 0.0, but its slope is -inf"),
        (in_a_product, "matmul("),
        (in_a_density, "gamma_logpdf"),
        (in_a_rule, "The derivative of broken([3. , 0.25]) is not finite"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_kinds_of_operation(f, words):
    assert words.replace(" ", "") in blamed(ft.grad(f), X).replace(" ", "")


def test_before_and_beside_a_parallel_sum():
    def before(x):
        logs = np.log(x - 0.5)  # here
        return ft.parallel_sum(np.dot, [X, X], logs)

    assert "log(-0.25)" in blamed(ft.grad(before), X)
    with ft.config(debug_nans=True), np.errstate(all="ignore"):
        unused = ft.grad(lambda x: ft.parallel_sum(lambda s, x: s * np.log(x - 1), [1, 3], x)[0])
        close(unused(X), [2.0, 0.0])


def test_a_tape():
    def by_hand():
        with ft.Tape() as tape:
            tape.backward(np.sqrt(tape.var(0.0)))  # here

    assert "its slope is inf" in blamed(by_hand)


def test_a_bad_input_and_an_overflow_of_the_chain_rule():
    with ft.config(debug_nans=True):
        with pytest.raises(ft.NonFiniteError, match=r"Entry 1 .* is nan to begin with"):
            ft.grad(np.sum)(np.array([1.0, np.nan]))
        with pytest.raises(ft.NonFiniteError, match="overflow"):
            ft.grad(lambda x: np.sin(1e200 * np.sin(1e200 * x)))(1.0)


@both_recorders
def test_what_does_not_reach_the_result_is_no_error(jit):
    def f(x):
        logs = np.where(x > 1.0, np.log(x - 1.0), 0.0)
        return logs.sum() + 1.0 / np.exp(x[1] * 10.0) + np.sqrt(x[1] - 0.25) * 0.0

    f = jit(f)
    with np.errstate(all="ignore"):
        wanted = ft.value_and_grad(f)(X)
        with ft.config(debug_nans=True):
            same(ft.value_and_grad(f)(X), wanted)
    assert np.isfinite(wanted[1]).all()


@both_recorders
def test_it_is_off_afterwards(jit):
    gradient = ft.grad(jit(infinite_slope))
    blamed(gradient, X)
    close(gradient(X), [0.0, np.inf])
    with pytest.raises(ft.ArgumentError, match="True or False"), ft.config(debug_nans="yes"):
        pass
