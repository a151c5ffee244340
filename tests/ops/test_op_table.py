"""Every row of the op table, on every path, against high-precision derivatives."""

import dataclasses
import math
from functools import cache, partial

import mpmath as mp
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numba import njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

import flattape as ft
from flattape.eager.rules.elementwise import apply
from flattape.eager.values.dispatch import RULES
from flattape.native.llvm import emitting
from flattape.ops import elementary
from flattape.ops.table import BY_NAME, OPS
from tests.support.checks import close
from tests.support.exact_rows import derivative, exact

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def floats_in(interval):
    low, high = max(interval.low, -1e9), min(interval.high, 1e9)
    if interval.whole:
        return st.integers(int(low), int(high)).map(float)
    near = st.floats(max(low, -30.0), min(high, 30.0))
    return (near | st.floats(low, high)).filter(lambda x: abs(x) > 1e-9 and low < x < high)


def variables(op):
    return [
        i for i, interval in enumerate(op.domain) if not interval.whole and i not in op.without_rule
    ]


def scalar_path(op):
    return lambda args: ft.grad(lambda *a: apply(op, *a), variables(op))(*args)


def one_at_a_time_path(op):
    return lambda args: [ft.grad(lambda *a: apply(op, *a), i)(*args) for i in variables(op)]


def array_path(op):
    gradient = ft.grad(lambda *a: np.sum(apply(op, *a)), variables(op))
    return lambda args: [g[1] for g in gradient(*[np.full(3, x) for x in args])]


def nested_path(op):
    """The partials as an inner level computes them, with traced values."""

    def partials(args):
        def inner(*traced):
            swapped = dict(zip(variables(op), traced, strict=True))
            return scalar_path(op)([swapped.get(i, x) for i, x in enumerate(args)])

        return ft.vjp(inner, *[args[i] for i in variables(op)])[0]

    return partials


@cache
def compiled_rows(ops):
    """The rows' LLVM partials, whether or not Numba has functions for them, in one compilation."""

    @intrinsic
    def row(typing_context, which, out, operands):
        def emit(context, builder, signature, args):
            parts = cgutils.unpack_tuple(builder, args[2])
            result = cgutils.alloca_once_value(builder, args[1])
            for i, op in enumerate(ops):
                with builder.if_then(builder.icmp_signed("==", args[0], args[0].type(i))):
                    attached = emitting.attach(builder, op, args[1], parts[: len(op.operands)])
                    builder.store(attached, result)
            return builder.load(result)

        return types.float64(which, out, operands), emit

    return njit(lambda x, y, z, which, out: row(which, out, (x, y, z)))


def compiled_call(op, args):
    """A compiled function of three operands and two more arguments that acts as `op` at `args`."""
    start = OPS.index(op) // 12 * 12 if op in OPS else None
    group = (op,) if start is None else tuple(OPS[start : start + 12])
    unused = [0.0] * (3 - len(args))
    return compiled_rows(group), [*args, *unused, group.index(op), op.numpy(*args)]


def compiled_path(op):
    def partials(args):
        function, arguments = compiled_call(op, args)
        return ft.grad(function, variables(op))(*arguments)

    return partials


def orders_of(args, *which):
    return [which.count(k) for k in range(len(args))]


def allowance(op, args, i, want):
    """A special function's slope may cross zero or be steep, where 1e-13 of it is less than the
    effect of rounding an argument. It may be off by that effect, and by SciPy's error in the value.
    """
    if op in elementary.ROWS and op.name != "sinc":
        return 0.0
    with mp.workdps(30):
        value = exact(op)(*map(mp.mpf, args))
        error = float(abs(op.numpy(*args) / value - 1)) if value else 0.0
    curvatures = [derivative(op, args, orders_of(args, i, j)) or 0.0 for j in variables(op)]
    steepness = sum(abs(args[j] * c) for j, c in zip(variables(op), curvatures, strict=True))
    slack = 1e-15 * steepness + 2 * min(error, 1e-7) * abs(want)
    if op.name in ("ive", "kve") and args[1] <= 22 + args[0] ** 2:
        slack += 1e-13 * abs(float(value))  # a difference of SciPy's values, which are this good
    return slack


def check_partials(op, paths, data):
    args = [data.draw(floats_in(interval)) for interval in op.domain]
    assume(np.isfinite(op.numpy(*args)))
    wanted = [derivative(op, args, orders_of(args, i)) for i in variables(op)]
    assume(None not in wanted)
    for partials in paths:
        for i, got, want in zip(variables(op), partials(args), wanted, strict=True):
            if got != pytest.approx(want, rel=1e-13, abs=1e-300):
                slack = 1e-13 * abs(want) + allowance(op, args, i, want)
                assert abs(got - want) <= slack, (partials, args, i, got, want)


every_row = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
PATHS = [scalar_path, one_at_a_time_path, array_path, nested_path, compiled_path]


@pytest.mark.slow
@every_row
@settings(max_examples=30, phases=[Phase.generate])  # shrinking would take minutes in mpmath
@given(data=st.data())
def test_partials_match_high_precision(op, data):
    check_partials(op, [path(op) for path in PATHS], data)


NAMED = [
    pytest.param(op, f, id=f"{getattr(f, '__module__', None) or 'ufunc'}.{f.__name__}")
    for op in OPS
    for f in op.functions
    if getattr(f, "__module__", None) in ("math", "builtins", "_operator")
    or getattr(np, f.__name__, None) is f
]


def caller(op, function):
    if op.name == "ldexp":
        whole = np.int32 if function is np.ldexp else int  # math takes only its own integers
        return lambda x, y: function(x, whole(y))
    return (lambda x, y: function(x, y)) if len(op.operands) == 2 else lambda x: function(x)


@cache
def compiled(op, function):
    f = njit(caller(op, function))
    try:
        f(*[1.0] * len(op.operands))
    except TypingError:
        return None
    return f


@pytest.mark.slow
@pytest.mark.parametrize(("op", "function"), NAMED)
@settings(max_examples=15)
@given(data=st.data())
def test_each_name_of_a_row_has_its_derivative_and_the_plain_value(op, function, data):
    for f in filter(None, [compiled(op, function), caller(op, function)]):

        def partials(args, f=f):
            value, gradient = ft.value_and_grad(f, variables(op))(*args)
            assert value == f(*args)
            return gradient

        check_partials(op, [partials], data)


def ordinary_point(op):
    return [
        2.0 if part.whole else min(max(part.low, 0.0) + 0.3 + 0.4 * i, part.high - 0.2)
        for i, part in enumerate(op.domain)
    ]


@every_row
def test_second_derivatives_come_from_the_same_rows(op):
    args = ordinary_point(op)
    for i in variables(op):
        for j in variables(op):
            got = ft.grad(ft.grad(lambda *a: apply(op, *a), i), j)(*args)
            with mp.workdps(30):
                want = float(mp.diff(exact(op), [*map(mp.mpf, args)], orders_of(args, i, j)))
            assert got == pytest.approx(want, rel=1e-11, abs=1e-14)


def higher(f, which):
    for i in which:
        f = ft.grad(f, i)
    return f


@pytest.mark.slow
@every_row
@settings(max_examples=4, phases=[Phase.generate])
@given(data=st.data())
def test_higher_orders_match_high_precision(op, data):
    """Around an ordinary point, since the sums of higher orders may cancel in the tails."""
    shifts = st.floats(-0.1, 0.1).filter(lambda shift: abs(shift) > 1e-3)
    args = ordinary_point(op)
    args = [x + (data.draw(shifts) if i in variables(op) else 0.0) for i, x in enumerate(args)]
    which = data.draw(st.tuples(*[st.sampled_from(variables(op))] * 3))
    with mp.workdps(30):
        wanted = [
            mp.diff(exact(op), [*map(mp.mpf, args)], orders_of(args, *which[:k])) for k in (2, 3)
        ]

    def on_arrays(*a):
        return np.sum(apply(op, *[np.full(2, 1.0) * x for x in a])) / 2

    for k, want in zip((2, 3), wanted, strict=True):
        for f in (partial(apply, op), on_arrays):
            assert higher(f, which[:k])(*args) == pytest.approx(float(want), rel=1e-9, abs=1e-11)
    function, arguments = compiled_call(op, args)
    assert higher(function, which)(*arguments) == pytest.approx(float(want), rel=1e-9, abs=1e-11)


@pytest.mark.parametrize("op", [op for op in OPS if op.without_rule], ids=lambda op: op.name)
def test_an_active_parameter_without_a_rule_is_refused_on_every_path(op):
    args, last = ordinary_point(op), len(op.operands) - 1
    function, arguments = compiled_call(op, args)
    for i, parameter in op.without_rule.items():
        for attempt in (
            partial(ft.grad(partial(apply, op), i), *args),
            partial(ft.grad(lambda *a: np.sum(apply(op, *a)), i), *np.outer(args, np.ones(3))),
            partial(ft.grad(ft.grad(partial(apply, op), last), i), *args),
            partial(ft.grad(ft.grad(partial(apply, op), i), last), *args),
            partial(ft.grad(function, i), *arguments),
        ):
            with pytest.raises(ft.NoRuleError, match=parameter):
                attempt()


def test_a_compiled_row_nests_and_refuses_a_parameter_that_is_active_further_out():
    op = BY_NAME["gammainc"]
    function = compiled_rows((op,))
    arguments = 3.0, 1.5, 0.0, 0, op.numpy(3.0, 1.5)
    close(ft.grad(ft.grad(function, 1), 1)(*arguments), derivative(op, [3, 1.5], [0, 2]))
    with pytest.raises(ft.NoRuleError, match="parameter a of gammainc"):
        ft.grad(ft.grad(function, 1), 0)(*arguments)


def test_a_row_has_at_most_the_two_edges_that_a_scalar_can_stage():
    assert max(sum(tree is not None for tree in op.trees) for op in OPS) == 2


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
        check_partials(broken, [path(broken)], data)

    with pytest.raises(AssertionError):
        check()
