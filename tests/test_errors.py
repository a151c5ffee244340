"""Each mistake gets its own error, which names the user's line; and the next call is right."""

import cmath
import contextlib
import contextvars
import functools
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from numba import njit

import flattape as ft
from tests.support.checks import both_recorders, check_function, close

X = np.array([1.0, 2.0])


@pytest.fixture(autouse=True)
def next_gradient_is_right():
    yield
    close(ft.grad(lambda x: np.sum(x * x))(X), 2 * X)


def fails(error, custom, text, call):
    with pytest.raises(error, match=text) as caught:
        call()
    assert isinstance(caught.value, ft.FlattapeError) and isinstance(caught.value, custom)
    assert f"{__file__}:" in str(caught.value)
    return str(caught.value)


@both_recorders
def test_bad_outputs(jit):
    fails(ft.NonScalarOutputError, TypeError, r"shape \(2,\)", lambda: ft.grad(jit(lambda x: x))(X))
    fails(
        ft.NonScalarOutputError, TypeError, "has_aux", lambda: ft.grad(jit(lambda x: (x[0], 1)))(X)
    )
    fails(ft.NonScalarOutputError, TypeError, "None", lambda: ft.grad(jit(lambda x: None))(X))
    fails(ft.OutputTypeError, TypeError, "complex", lambda: ft.grad(jit(lambda x: 1j))(X))
    fails(ft.OutputTypeError, TypeError, "str", lambda: ft.grad(jit(lambda x: "1.0"))(X))
    fails(ft.OutputTypeError, TypeError, "pair", lambda: ft.grad(jit(lambda x: x[0]), 0, True)(X))


@both_recorders
@pytest.mark.parametrize(
    "x", [1j, X + 0j, "1.0", np.array(["1"]), X.astype(object), object(), np.ma.array(X), {1.0}]
)
def test_bad_inputs(jit, x):
    fails(ft.InputTypeError, TypeError, "argument", lambda: ft.grad(jit(lambda x: 1.0))(x))


@pytest.mark.parametrize("argnums", [2, -3, (0, 0), (0, -2), "0", 0.0, None, True, (0, "1")])
def test_bad_argnums(argnums):
    fails(ft.ArgnumsError, ValueError, "argnums", lambda: ft.grad(np.dot, argnums)(X, X))


def test_bad_arguments():
    fails(ft.InputTypeError, TypeError, "needs a function", lambda: ft.grad(2.0))
    fails(ft.InputTypeError, TypeError, "tuples", lambda: ft.jvp(np.sin, X, X))
    fails(ft.ArgumentError, ValueError, "shape", lambda: ft.jvp(np.sin, (X,), (1.0,)))
    fails(ft.ArgumentError, ValueError, "structure", lambda: ft.jvp(np.sin, (X,), (X, X)))
    fails(ft.ArgumentError, ValueError, "shape", lambda: ft.vjp(np.sin, X)[1](np.ones(3)))
    fails(ft.ArgumentError, ValueError, "shape", lambda: ft.hvp(np.sum)(X, np.ones(3)))
    fails(ft.ArgumentError, ValueError, "index_dtype", lambda: ft.Tape(np.int16))
    fails(ft.ArgumentError, ValueError, "max_bytes", lambda: ft.Tape(max_bytes=0))
    fails(ft.ArgumentError, ValueError, "max_bytes", lambda: ft.config(max_bytes="1").__enter__())


def store_in_plain_array(x):
    out = np.zeros(2)
    out[0] = x[0]
    return out[0]


def add_to_plain_array(x):
    out = np.zeros(2)
    out += x
    return out[0]


def swallow(x):
    try:
        return math.exp(x[0])
    except Exception:
        return 0.0


def write_after_asarray(x):
    out = np.zeros_like(x)
    alias = np.asarray(out)[:1]
    out[:] = x
    return alias[0]


LOSSES = [
    lambda x: x.astype(np.float32)[0],
    lambda x: np.sum(x, dtype=np.float32),
    lambda x: functools.cache(lambda v: v)(x[0]),
    lambda x: pickle.loads(pickle.dumps(x))[0],
]
LOSSES_UNLESS_LIFTED = [
    lambda x: float(x[0]),
    lambda x: math.exp(x[0]),
    lambda x: np.asarray(x)[0],
    lambda x: np.array([x[0], x[1]])[0],
    lambda x: np.float64(x[0]),
    lambda x: np.full(2, x[0])[0],
    store_in_plain_array,
    add_to_plain_array,
    swallow,
    write_after_asarray,
]


def unlifted(f):
    """The standard library calls it, and so it runs as it is."""
    return lambda x: contextvars.copy_context().run(f, x)


@pytest.mark.parametrize("f", [*LOSSES, *map(unlifted, LOSSES_UNLESS_LIFTED)])
def test_conversions_that_would_drop_a_derivative(f):
    fails(ft.LostDerivativeError, TypeError, "stop_gradient", lambda: ft.grad(f)(X))


@pytest.mark.parametrize("f", LOSSES_UNLESS_LIFTED)
def test_lifting_makes_them_right(f):
    check_function(f, X)


def test_the_error_shows_the_line_and_its_fix_works():
    message = fails(
        ft.LostDerivativeError,
        TypeError,
        "zeros_like",
        lambda: ft.grad(unlifted(store_in_plain_array))(X),
    )
    assert "out[0] = x[0]" in message and "not lifted" in message
    close(ft.grad(lambda x: x[0] * math.exp(ft.stop_gradient(x[1])))(X), [math.exp(2), 0])


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("numpy.fft.rfft", lambda x: np.fft.rfft(x)[0]),
        ("ellipk", lambda x: scipy.special.ellipk(x / 4)[0]),
        ("complex128", lambda x: njit(lambda v: v * 1j)(x).imag[0]),
        ("custom_vjp", lambda x: scipy.linalg.blas.dnrm2(x)),
        ("complex", lambda x: cmath.exp(x[0])),
        ("bits", lambda x: x.view(np.int64)[0]),
        ("complex", lambda x: njit(lambda v: v[0] + 1j)(x).real),
    ],
)
def test_operations_without_a_rule(name, f):
    fails(ft.NoRuleError, TypeError, name, lambda: ft.grad(f)(X.copy()))


def test_complex_arithmetic():
    fails(ft.InputTypeError, TypeError, "complex", lambda: ft.grad(lambda x: abs(x * 1j))(1.0))
    fails(ft.NoRuleError, TypeError, "complex", lambda: ft.grad(lambda x: x**0.5)(-1.0))


USES = [
    lambda v: v * 2.0,
    lambda v: v > 0,
    lambda v: np.sin(v),
    lambda v: np.floor(v),
    lambda v: np.sum(v),
    lambda v: np.stack([v, v]),
    lambda v: np.zeros_like(v),
    lambda v: ft.stop_gradient(v),
    lambda v: ft.grad(lambda x: np.sum(x * v))(1.0),
    lambda v: ft.jacobian(lambda x: v)(1.0),
    lambda v: ft.jacobian(lambda x: x)(v),
    lambda v: ft.grad(njit(lambda x, v: x))(1.0, v),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("x", [1.0, X], ids=["scalar", "array"])
def test_a_value_kept_after_its_tape_ended(use, x):
    kept = []
    ft.jacobian(lambda x: kept.append(x * x) or x)(x)
    fails(ft.TapeEndedError, ValueError, "ended", lambda: use(kept[0]))


def test_values_of_two_tapes():
    with ft.Tape() as one, ft.Tape() as two:
        a, b = one.var(1.0), two.var(X)
        for mix in (
            lambda: a * b[0],
            lambda: b + a,
            lambda: a < b,
            lambda: np.hstack([a, b]),
            lambda: b.fill(a),
            lambda: two.var(a),
            lambda: two.backward(a),
            lambda: two.adjoint(a),
        ):
            fails(ft.TapeMismatchError, ValueError, "tape", mix)
        fails(ft.NonScalarOutputError, TypeError, "shape", lambda: two.backward(b))
    fails(ft.TapeEndedError, ValueError, "ended", lambda: one.var(1.0))


def test_a_value_used_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        g = ft.grad(lambda x: pool.submit(lambda: np.sum(x * x)).result())
        fails(ft.TapeMismatchError, ValueError, "thread", lambda: g(X))


def test_an_inner_value_stored_in_an_outer_array():
    def f(x):
        return ft.grad(lambda y: x.fill(y) or y)(1.0)

    fails(ft.TapeMismatchError, ValueError, "inner", lambda: ft.grad(f)(X.copy()))
    with ft.Tape() as tape:
        fails(ft.TapeMismatchError, ValueError, "inner", lambda: ft.grad(tape.var)(1.0))


def test_no_kind_of_refusal_can_be_swallowed():
    with ft.Tape() as tape:
        stale = tape.var(1.0)
    for mistake in (lambda x: x * 1j, lambda x: np.fft.fft([x]), lambda x: stale * 2):

        def f(x, mistake=mistake):
            with contextlib.suppress(Exception):
                mistake(x)
            return x

        fails(ft.FlattapeError, Exception, "traced", lambda f=f: ft.grad(f)(1.0))


def test_a_store_in_a_plain_array_under_a_tape():
    def record():
        with ft.Tape() as tape:
            store_in_plain_array(tape.var(X))

    fails(ft.LostDerivativeError, TypeError, "zeros_like", record)


def test_traced_values_inside_objects_that_are_not_pytrees():
    g = ft.grad(lambda x: ft.stop_gradient(SimpleNamespace(a=[x])).a[0])
    fails(ft.InputTypeError, TypeError, "SimpleNamespace", lambda: g(1.0))
    h = ft.grad(lambda x: (x, SimpleNamespace(a=x)), has_aux=True)
    fails(ft.OutputTypeError, TypeError, "SimpleNamespace", lambda: h(1.0))


@both_recorders
@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
def test_a_write_to_memory_that_arguments_share(jit, argnums):
    @jit
    def f(a, b, scale):
        if scale != 1.0:
            a[0] *= scale
        return a[0] * b[0]

    x = X.copy()
    assert ft.value_and_grad(f, argnums)(x, x, 1.0)[0] == 1.0
    fails(ft.ArgumentError, ValueError, "share", lambda: ft.grad(f, argnums)(x, x, 2.0))
