"""Every row of the op table, on every path, against high-precision derivatives."""

import dataclasses
import math
from functools import cache

import mpmath as mp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numba import njit, types
from numba.core.errors import TypingError
from numba.extending import intrinsic

import flattape as ft
from flattape.eager.dispatch import RULES
from flattape.eager.elementwise import apply
from flattape.native import marks
from flattape.ops.table import BY_NAME, OPS
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


def identity(x, y=None):
    return x


def constant(x, y=None):
    return mp.mpf(0)


EXACT = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "chain": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    "negative": lambda x: -x,
    "positive": identity,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "remainder": lambda x, y: x - y * mp.floor(x / y),
    "fmod": lambda x, y: x - y * trunc(x / y),
    "ieee_remainder": lambda x, y: x - y * mp.nint(x / y),
    "floor_divide": lambda x, y: mp.floor(x / y),
    "trunc": trunc,
    "rint": mp.nint,
    "fraction": lambda x: x - trunc(x),
    "absolute": abs,
    "copysign": lambda x, y: abs(x) * mp.sign(y),
    "heaviside": lambda x, y: mp.mpf(x > 0),
    "maximum": max,
    "minimum": min,
    "fmax": max,
    "fmin": min,
    "ldexp": lambda x, y: x * 2**y,
    "mantissa": lambda x: mp.frexp(x)[0],
    "nextafter": identity,
    "spacing": constant,
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "log2": lambda x: mp.log(x, 2),
    "expit": lambda x: 1 / (1 + mp.exp(-x)),
    "logaddexp": lambda x, y: mp.log(mp.exp(x) + mp.exp(y)),
    "logaddexp2": lambda x, y: mp.log(2**x + 2**y, 2),
    "sinc": mp.sincpi,
    "lgamma": lambda x: mp.log(abs(mp.gamma(x))),
    "polygamma": lambda x, y: mp.polygamma(int(x), y),
    "i0": lambda x: mp.besseli(0, x),
    "bessel_i": lambda x, y: mp.besseli(int(x), y),
}
SLOW = {"gamma", "lgamma", "digamma", "polygamma", "i0", "bessel_i"}
CROSSES_ZERO = {"sinc", "gamma", "lgamma"}  # their derivatives do, away from the origin


def exact(op):
    return EXACT.get(op.name) or getattr(mp, op.name.replace("arc", "a"))


def floats_in(interval):
    low, high = max(interval.low, -1e9), min(interval.high, 1e9)
    if interval.whole:
        return st.integers(int(low), int(high)).map(float)
    near = st.floats(max(low, -30.0), min(high, 30.0))
    return (near | st.floats(low, high)).filter(lambda x: abs(x) > 1e-9 and low < x < high)


def derivative(op, args, orders):
    """Both one-sided derivatives must agree, which leaves out kinks, jumps and poles."""
    with mp.workdps(40 if op.name in SLOW else 330):  # enough for the smallest float64
        try:
            left, right = (mp.diff(exact(op), args, orders, direction=d) for d in (-1, 1))
        except (ValueError, ZeroDivisionError):
            assume(False)
        assume(abs(left - right) <= 1e-20 * abs(left) + mp.mpf("1e-310"))
        return float(left)


def variables(op):
    return [i for i, interval in enumerate(op.domain) if not interval.whole]


def scalar_path(op):
    return lambda args: ft.grad(lambda *a: apply(op, *a), variables(op))(*args)


def one_at_a_time_path(op):
    return lambda args: [ft.grad(lambda *a: apply(op, *a), i)(*args) for i in variables(op)]


def array_path(op):
    gradient = ft.grad(lambda *a: np.sum(apply(op, *a)), variables(op))
    return lambda args: [g[1] for g in gradient(*[np.full(3, x) for x in args])]


def nested_path(op):
    """The partials as an inner level computes them, with traced values."""
    return lambda args: ft.vjp(lambda *a: scalar_path(op)(a), *args)[0]


@cache
def compiled_path(op):
    """The row's LLVM partials, whether or not Numba has a function for it."""

    @intrinsic
    def row(typing_context, out, operands):
        def emit(context, builder, signature, args):
            parts = [builder.extract_value(args[1], i) for i in range(len(operands))]
            return marks.attach(builder, op, args[0], parts)

        return types.float64(out, operands), emit

    gradient = ft.grad(njit(lambda operands, out: row(out, operands)))
    return lambda args: [gradient(tuple(args), op.numpy(*args))[i] for i in variables(op)]


def check_partials(op, partials, data):
    args = [data.draw(floats_in(interval)) for interval in op.domain]
    assume(np.isfinite(op.numpy(*args)))
    orders = np.eye(len(args), dtype=int)[variables(op)].tolist()
    wanted = [derivative(op, args, order) for order in orders]
    if op.name in CROSSES_ZERO and abs(args[0]) > 0.5:
        assume(
            abs(wanted[0]) > 0.05 * min(abs(derivative(op, args, [2])), abs(op.numpy(*args)) + 1)
        )
    for got, want in zip(partials(args), wanted, strict=True):
        assert got == pytest.approx(want, rel=1e-13, abs=1e-300)


every_row = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
PATHS = [scalar_path, one_at_a_time_path, array_path, nested_path, compiled_path]


@every_row
@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=20)
@given(data=st.data())
def test_partials_match_high_precision(op, path, data):
    check_partials(op, path(op), data)


NAMED = [
    pytest.param(op, f, id=f"{getattr(f, '__module__', None) or 'ufunc'}.{f.__name__}")
    for op in OPS
    for f in op.functions
    if getattr(f, "__module__", None) not in ("flattape.ops.table", "scipy.special._ufuncs")
]


def caller(op, function):
    if op.name == "ldexp":
        return lambda x, y: function(x, np.int32(y))
    return (lambda x, y: function(x, y)) if len(op.operands) == 2 else lambda x: function(x)


@cache
def compiled(op, function):
    f = njit(caller(op, function))
    try:
        f(*[1.0] * len(op.operands))
    except TypingError:
        return None
    return f


@pytest.mark.parametrize(("op", "function"), NAMED)
@settings(max_examples=15)
@given(data=st.data())
def test_each_name_of_a_row_has_its_derivative_and_the_plain_value(op, function, data):
    callables = [compiled(op, function)]
    if getattr(function, "__module__", None) != "math":  # math's functions convert to float
        callables.append(caller(op, function))
    for f in filter(None, callables):

        def partials(args, f=f):
            value, gradient = ft.value_and_grad(f, variables(op))(*args)
            assert value == f(*args)
            return gradient

        check_partials(op, partials, data)


@every_row
def test_second_derivatives_come_from_the_same_rows(op):
    args = [
        2.0 if part.whole else max(part.low, 0.0) + 0.3 + 0.4 * i
        for i, part in enumerate(op.domain)
    ]
    for i in variables(op):
        for j in variables(op):
            got = ft.grad(ft.grad(lambda *a: apply(op, *a), i), j)(*args)
            orders = [(k == i) + (k == j) for k in range(len(args))]
            with mp.workdps(50):
                want = float(mp.diff(exact(op), args, orders))
            assert got == pytest.approx(want, rel=1e-11, abs=1e-14)


@pytest.mark.parametrize("x", [0.01, 0.7, 3.0, 25.0, 1e6, -0.3, -2.5, -41.7])
def test_compiled_gamma_functions_to_third_order(x):
    second = ft.grad(ft.grad(LGAMMA))
    close(second(x), float(mp.polygamma(1, x)), rtol=1e-13)
    close(ft.grad(second)(x), float(mp.polygamma(2, x)), rtol=1e-13, atol=1e-13)


LGAMMA = njit(lambda x: math.lgamma(x))


def test_every_real_ufunc_of_numpy_has_a_rule():
    ufuncs = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}
    real = {f for f in ufuncs if any(loop.startswith("d") for loop in f.types)}
    assert len(real) > 60
    assert not {f.__name__ for f in real if f not in RULES}


@pytest.mark.parametrize("path", PATHS)
def test_a_broken_partial_is_caught(path, monkeypatch):
    broken = dataclasses.replace(
        BY_NAME["tanh"], partials=["1 - out * out"]
    )  # cancels in the tails
    monkeypatch.setitem(BY_NAME, "tanh", broken)

    @settings(max_examples=20, report_multiple_bugs=False)
    @given(data=st.data())
    def check(data):
        check_partials(broken, path(broken), data)

    with pytest.raises(AssertionError):
        check()
