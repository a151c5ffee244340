"""`custom_vjp`."""

import array
import ctypes
import ctypes.util
import math
import threading
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from numba import njit

import flattape as ft
from tests.support.checks import check_function, close

X = np.array([0.3, -1.2, 2.0])


def with_rule(f, fwd, bwd, nondiff_argnums=()):
    custom = ft.custom_vjp(f, nondiff_argnums)
    custom.defvjp(fwd, bwd)
    return custom


@ft.custom_vjp
def scaled_sine(x, scale=2.0):
    """Its docstring."""
    return scale * np.sin(x)


scaled_sine.defvjp(
    lambda x, scale: (scaled_sine(x, scale), (x, scale)),
    lambda saved, g: (g * saved[1] * np.cos(saved[0]), np.sum(g * np.sin(saved[0]))),
)


def test_outside_a_transform_it_is_the_plain_function():
    close(scaled_sine(X, scale=3.0), 3 * np.sin(X))
    assert ft.custom_vjp(len)("abc") == 3
    assert (scaled_sine.__name__, scaled_sine.__doc__) == ("scaled_sine", "Its docstring.")


@pytest.mark.parametrize(
    "f",
    [
        scaled_sine,
        lambda x: scaled_sine(scale=x[0], x=x * x) * x,
        lambda x: scaled_sine(X, x[1]),
        lambda x: scaled_sine(np.where(X > 0, x, 1.0), 3)[::2],
        lambda x: scaled_sine(x[0]) * np.outer(x, x),
        lambda x: scaled_sine(np.outer(x, X).T),
    ],
)
def test_every_sweep_and_the_second_order(f):
    check_function(f, X)


def test_the_rule_is_used_and_not_the_body():
    clipped = with_rule(lambda x: x, lambda x: (x, None), lambda _, g: (np.clip(g, -1.0, 1.0),))
    close(ft.grad(lambda x: np.sum(clipped(x) * X))(X), [0.3, -1.0, 1.0])
    with ft.Tape() as t:
        x = t.var(1.0)
        t.backward(5 * clipped(x))
    assert t.adjoint(x) == 1.0


def test_higher_orders_lift_the_rule():
    def fwd(x):
        saved = np.zeros(1)
        saved[0] = math.cos(x)
        return math.sin(x), saved

    sine = with_rule(math.sin, fwd, lambda saved, g: (float(g) * saved[0],))
    close(ft.grad(ft.grad(ft.grad(sine)))(0.7), -math.cos(0.7))
    close(ft.jvp(lambda x: ft.jvp(sine, (x,), (1.0,))[1], (0.7,), (1.0,))[1], -math.sin(0.7))


def test_compiled_code_in_both_halves():
    triangle = np.triu(np.outer(X, X)) + np.eye(3)

    @ft.custom_vjp
    def solve(b):
        return scipy.linalg.blas.dtrsv(triangle, b, overwrite_x=True)

    solve.defvjp(
        lambda b: (solve(b), None),
        lambda _, g: (scipy.linalg.blas.dtrsv(triangle, g, trans=1, overwrite_x=True),),
    )
    check_function(lambda x: solve(x * x) * x, X, second_order=False)
    cube = njit(lambda x: x**3)
    rule = njit(lambda x: (x**3, x)), njit(lambda x, g: (3 * x**2 * g,))
    close(ft.grad(with_rule(cube, *rule))(2.0), 12.0)


@pytest.mark.skipif(not ctypes.util.find_library("m"), reason="needs the C maths library")
def test_a_c_function_has_a_second_derivative_if_its_rule_calls_it():
    c_exp = ctypes.CDLL(ctypes.util.find_library("m")).exp
    c_exp.argtypes, c_exp.restype = [ctypes.c_double], ctypes.c_double
    exp = ft.custom_vjp(c_exp)
    exp.defvjp(lambda x: (y := exp(x), y), lambda y, g: (g * y,))
    close(ft.grad(ft.grad(lambda x: exp(2 * x)))(0.5), 4 * math.e)


def test_pytrees_counts_and_nondiff_arguments():
    seen = []

    @partial(ft.custom_vjp, nondiff_argnums=(2, 0))
    def f(function, tree, label, unused, repeats):
        return {"y": function(tree["a"]) * tree["b"][0], "rest": (tree["b"][1] * repeats, 7, "ok")}

    def fwd(function, tree, label, unused, repeats):
        seen.append([type(leaf) for leaf in (tree["a"], *tree["b"], unused, repeats)])
        return f(function, tree, label, unused, repeats), tree

    def bwd(function, label, tree, g):
        of_second, of_count, of_status = g["rest"]
        seen.append([label, of_second, of_count, of_status])
        of_b = [np.sum(g["y"] * function(tree["a"])), None]
        return {"a": g["y"] * function(tree["a"]) * tree["b"][0], "b": of_b}, None, None

    f.defvjp(fwd, bwd)

    def loss(a, b):
        result = f(np.exp, {"a": a, "b": [b, 2 * b]}, "label", a, 3)
        assert result["rest"][1:] == (7, "ok")
        return np.sum(result["y"])

    of_a, of_b = ft.grad(loss, (0, 1))(X, 2.0)
    close(of_a, 2 * np.exp(X))
    close(of_b, np.sum(np.exp(X)))
    assert seen == [[np.ndarray, float, float, np.ndarray, int], ["label", 0.0, None, None]]


def test_the_rule_owns_its_arrays():
    workspace, weights = np.zeros(3), np.ones(3)

    def fwd(w, x):
        workspace[:] = 2 * x
        return x * x * w, workspace

    def bwd(w, saved, g):
        saved *= w
        g *= saved
        return (g,)

    square = with_rule(lambda w, x: w * x * x, fwd, bwd, (0,))

    def f(x):
        first = square(weights, x)
        weights[:] = 2.0
        return square(weights, first) + x

    value, pullback = ft.vjp(f, X)
    close(value, 2 * X**4 + X)
    for _ in range(2):
        close(pullback(np.ones(3))[0], 8 * X**3 + 1)


def test_a_rule_may_take_gradients_itself():
    def body(x):
        return np.sum(np.exp(x) * x[::-1])

    f = with_rule(body, lambda x: (body(x), x), lambda x, g: (g * ft.grad(body)(x),))
    check_function(f, X)


def test_bwd_is_not_called_for_an_unused_result():
    f = with_rule(np.sin, lambda x: (np.sin(x), None), lambda *_: pytest.fail("called"))
    close(ft.grad(lambda x: (f(x), np.sum(x))[1])(X), np.ones(3))


def test_residuals_count_against_the_limit():
    f = with_rule(np.sum, lambda x: (x.sum(), np.ones(10**5)), lambda _, g: (np.full(3, g),))
    with ft.config(max_bytes=10**5), pytest.raises(ft.TapeMemoryError):
        ft.grad(f)(X)


def good_fwd(x, tree):
    return np.sum(x), None


@pytest.mark.parametrize(
    ("fwd", "bwd", "words"),
    [
        (lambda x, tree: x, None, "fwd rule of total must return a pair, not an array"),
        (lambda x, tree: (1j, None), None, "result of the fwd rule of total is complex"),
        (lambda x, tree: (pd.Series(x), None), None, "is a Series"),
        (lambda x, tree: (np.ma.masked_less(x, 0), None), None, "is a MaskedArray"),
        (lambda x, tree: (object(), None), None, "of type object"),
        (None, lambda _, g: g * X, "tuple of length 2, not an array"),
        (None, lambda _, g: (X,), "tuple of length 2, not a tuple of length 1"),
        (None, lambda _, g: (g, None), r"argument 0 has shape \(\), where \(3,\)"),
        (None, lambda _, g: (X, {"a": X}), r"argument 1 has shape \(3,\), where \(\)"),
        (None, lambda _, g: (X, {"b": g}), "structure .* in argument 1"),
        (None, lambda _, g: (1j * X, None), "argument 0 is complex"),
        (None, lambda _, g: ("no", None), "of type str"),
    ],
)
def test_what_a_rule_returns_is_checked(fwd, bwd, words):
    def total(x, tree):
        return np.sum(x)

    f = with_rule(total, fwd or good_fwd, bwd or print)
    with pytest.raises(ft.OutputTypeError, match=words) as error:
        ft.grad(lambda x: f(x, {"a": x[0]}))(X)
    assert f"{__file__}:{(fwd or bwd).__code__.co_firstlineno}:" in str(error.value)


def test_misuse():
    with pytest.raises(ft.NoRuleError, match="defvjp"):
        ft.grad(ft.custom_vjp(np.sin))(1.0)
    with pytest.raises(ft.InputTypeError, match="needs a function"):
        ft.custom_vjp(np.sin).defvjp(np.sin, None)
    for positions in (1, (-1,), (0, 0), ("a",)):
        with pytest.raises(ft.ArgnumsError):
            ft.custom_vjp(np.sin, positions)
    with pytest.raises(ft.ArgnumsError, match="1 arguments"):
        ft.grad(with_rule(lambda x: x, print, print, (1,)))(1.0)
    with pytest.raises(ft.InputTypeError, match="keyword 'k'"):
        ft.grad(with_rule(lambda x, *, k: x, print, print))(1.0, k=2)


@dataclass
class Box:
    value: float


def times_captured(c):
    return with_rule(lambda x: c * x, lambda x: (c * x, None), lambda _, g: (c * g,))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: times_captured(x)(x),
        lambda x: times_captured(x)(2.0),
        lambda x: with_rule(abs, lambda y: (y, x), lambda saved, g: (g,))(x),
        lambda x: with_rule(np.add, print, print, (0,))(x, x),
        lambda x: with_rule(lambda box: box.value, print, print)(Box(x)),
        lambda x: with_rule(np.add, lambda box, y: (box.value + y, None), print, (0,))(Box(x), x),
    ],
)
def test_a_traced_value_that_is_not_an_operand_raises(f):
    with pytest.raises(ft.LostDerivativeError, match=r"[Aa]rgument"):
        ft.grad(f)(1.0)


def test_a_traced_value_that_only_bwd_captures_raises():
    def outer(c):
        return ft.grad(with_rule(abs, lambda x: (x, None), lambda _, g: (c * g,)))(1.0)

    with pytest.raises(ft.LostDerivativeError, match="residuals"):
        ft.grad(outer)(2.0)


def test_an_outer_value_may_be_captured_by_fwd():
    close(ft.grad(lambda c: ft.grad(lambda x: times_captured(c)(x) ** 2)(3.0))(2.0), 24.0)


def test_a_method():
    class Spring:
        stiffness = 3.0

        @partial(ft.custom_vjp, nondiff_argnums=(0,))
        def energy(self, x):
            return self.stiffness * np.sum(x * x)

        energy.defvjp(
            lambda self, x: (self.energy(x), x), lambda self, x, g: (2 * self.stiffness * x * g,)
        )

    close(Spring.energy(Spring(), X), 3 * X @ X)
    check_function(Spring().energy, X)
    check_function(lambda x: Spring().energy(x=x * x), X)


def test_a_jacobian_does_not_need_bwd_to_be_linear():
    clipped = with_rule(lambda x: x, lambda x: (x, None), lambda _, g: (np.clip(g, -1.0, 1.0),))
    close(ft.jacobian(lambda x: clipped(x) * X)(1.0), [0.3, -1.0, 1.0])


# Writes to arguments


def sum_of_squares(a, work):
    work[:] = a * a
    return work.sum()


def with_workspace(nondiff):
    def bwd(*args):
        return (2 * args[-2] * args[-1], None)[: 2 - len(nondiff)]

    f = with_rule(sum_of_squares, lambda a, work: (f(a, work), a), bwd, nondiff)
    return f


def test_what_is_written_to_a_nondiff_array_reaches_the_caller_as_a_constant():
    f, work = with_workspace((1,)), np.zeros(6)
    value, gradient = ft.value_and_grad(lambda a: f(a, work[::2]) + work[0])(np.array([1.0, 2, 3]))
    assert (value, gradient.tolist(), work.tolist()) == (15, [2, 4, 6], [1, 0, 4, 0, 9, 0])
    close(ft.hvp(lambda a: f(a, work[::2]))(X, X), 2 * X)
    close(work[::2], X * X)


def test_a_status_array_and_arrays_in_pytrees_are_written_too():
    def fwd(status, x, tree):
        status[0], tree["out"][:] = 7, x
        return x, None

    f = with_rule(print, fwd, lambda status, _, g: (status[0] * g, None), (0,))
    status, tree = np.zeros(1, int), {"out": np.zeros(3)}
    close(ft.grad(lambda x: np.sum(f(status, x, tree)))(X), np.full(3, 7.0))
    assert status[0] == 7
    close(tree["out"], X)


@pytest.mark.parametrize("make", [lambda a: 0.0 * a, np.sin, lambda a: np.zeros(3)])
def test_an_array_may_be_scratch_but_its_contents_have_no_derivative(make):
    f = with_workspace(())

    def reuses(a):
        work = make(a)
        return f(a, work) * f(2 * a, work)

    def reads(a):
        work = make(a)
        return f(a, work) + work[0]

    check_function(reuses, X)
    value, pullback = ft.vjp(reads, X)
    close(value, reads(X))
    with pytest.raises(ft.NoRuleError, match="wrote to an argument"):
        pullback(1.0)
    assert np.isnan(ft.jvp(reads, (X,), (X,))[1])


def test_an_overwritten_argument_that_is_returned_has_the_derivative_of_the_result():
    def square(x):
        x *= x
        return x

    def fwd(x):
        slope = 2 * x
        return f(x), slope

    def loss(x):
        y = np.sin(x)
        f(y[:2])
        return y

    f = with_rule(square, fwd, lambda slope, g: (slope * g,))
    check_function(loss, X)


def test_a_plain_output_argument_that_is_returned_has_the_derivative_of_the_result():
    def square(x, out):
        return np.multiply(x, x, out=out)

    def loss(x):
        out = np.zeros(3)
        f(x, out)
        return out

    f = with_rule(square, lambda x, out: (f(x, out), 2 * x), lambda slope, g: (slope * g, None))
    check_function(loss, X)


def test_writes_that_cannot_be_passed_on_raise():
    with pytest.raises(ft.ArgumentError, match="shares memory"):
        ft.grad(lambda a: with_workspace(())(a, a[::-1]))(X.copy())
    with pytest.raises(ft.ArgumentError, match="changed a list or dict"):
        ft.grad(with_rule(print, lambda x, log: (x, log.append(x)), print))(1.0, [])


# Objects that change between fwd and bwd


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Tangled:
    def __init__(self, value):
        self.itself, self.lock, self.parts = self, threading.Lock(), [{"value": (value,)}]

    def get(self):
        return self.itself.parts[0]["value"][0]


@pytest.mark.parametrize(
    ("hide", "find"),
    [
        (Box, lambda box: box.value),
        (Frozen, lambda box: box.value),
        (lambda a: SimpleNamespace(value=a), lambda box: box.value),
        (Tangled, Tangled.get),
        (lambda a: Tangled(a).get, lambda get: get()),
        (lambda a: lambda: a, lambda get: get()),
        (lambda a: partial(np.multiply, a), lambda times: times(1.0)),
    ],
)
def test_a_workspace_inside_a_residual_object(hide, find):
    def loss(x):
        workspace = np.zeros(3)

        def fwd(x):
            workspace[:] = np.cos(x)
            return np.sin(x), hide(workspace)

        sine = with_rule(np.sin, fwd, lambda saved, g: (g * find(saved),))
        return sine(sine(x))

    check_function(loss, X)


@pytest.mark.parametrize("make", [ctypes.c_double * 1, partial(array.array, "d", [0.0])])
def test_a_c_buffer_among_the_residuals(make):
    buffer = make()

    def fwd(x):
        buffer[0] = 2 * x
        return x * x, buffer

    square = with_rule(np.square, fwd, lambda saved, g: (g * saved[0],))
    assert ft.grad(lambda x: square(square(x)))(3.0) == 108.0


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, scipy.sparse.dia_matrix, pd.DataFrame])
def test_a_matrix_in_nondiff_argnums_may_change_later(form):
    def apply(matrix, x):
        return np.asarray(matrix @ x)

    f = with_rule(apply, lambda m, x: (apply(m, x), None), lambda m, _, g: (apply(m.T, g),), (0,))

    def loss(x):
        matrix = form(np.diag(X))
        first = f(matrix, x)
        matrix *= 2.0
        return np.sum(f(matrix, first))

    close(ft.grad(loss)(X), 2 * X * X)


def test_an_attribute_may_be_rebound_and_an_unchanged_object_is_itself():
    seen, box = [], Box(2.0)

    def bwd(box, _, g):
        seen.append(box)
        return (box.value * g,)

    f = with_rule(print, lambda box, x: (box.value * x, None), bwd, (0,))

    def loss(x):
        first = f(box, x)
        box.value = 3.0
        return f(box, first)

    assert ft.grad(loss)(1.0) == 6.0
    assert seen[0] is box and box.value == 3.0


def test_objects_that_cannot_be_copied():
    lu = scipy.sparse.linalg.splu(scipy.sparse.csc_array(np.diag(X)))
    f = with_rule(lu.solve, lambda b: (lu.solve(b), Box(lu)), lambda r, g: (r.value.solve(g, "T"),))
    close(ft.grad(lambda b: np.sum(f(b)))(X), 1 / X)

    class Handle(Box):
        def __del__(self):
            pass

    handle = Handle(np.ones(1))
    f = with_rule(abs, lambda x: (x, handle), lambda saved, g: (g * saved.value[0],))
    _, pullback = ft.vjp(f, 1.0)
    assert pullback(1.0) == (1.0,)
    handle.value[0] = 2.0
    with pytest.raises(ft.ArgumentError, match="Handle that a derivative needs has changed"):
        pullback(1.0)
