"""The transforms' arguments and results, on both recorders."""

from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flattape as ft
from flattape_kernels.cpu import sweeps
from tests.support.checks import both_recorders, by_differences, close

X = np.array([0.5, -1.5, 2.0])
Point = namedtuple("Point", "scale shift")


@both_recorders
def test_argnums_keywords_and_defaults(jit):
    f = jit(lambda a, b, c=2.0, d=1: np.sum(a * b) * c * d)
    close(ft.grad(f, 1)(X, 3.0), 2.0)
    close(ft.grad(f, -1)(X, 3.0, 5.0), 3.0)
    gb, ga = ft.grad(f, (1, 0))(X, 3.0, d=2)
    assert ft.grad(jit(lambda a, *, scale: a * scale))(1.0, scale=3.0) == 3.0
    assert ft.grad(jit(lambda a, *rest: a * rest[0] * rest[1]), 2)(2.0, 3.0, 4.0) == 6.0
    assert type(gb) is float and gb == 4.0
    close(ga, [12.0] * 3)


@both_recorders
def test_aux_comes_back_plain(jit):
    f = jit(lambda x: (np.sum(x * x), (x * 2, x[0] + 1, 7)))
    (value, aux), gradient = ft.value_and_grad(f, has_aux=True)(X)
    assert (type(value), type(aux[0]), type(aux[1]), aux[1:]) == (
        float,
        np.ndarray,
        float,
        (1.5, 7),
    )
    close(aux[0], gradient)
    for found in (
        ft.grad(f, has_aux=True)(X)[1],
        ft.jacobian(f, has_aux=True)(X)[1],
        ft.vjp(f, X, has_aux=True)[2],
        ft.jvp(f, (X,), (X,), has_aux=True)[2],
    ):
        close(found[0], 2 * X)


@both_recorders
def test_tuples_as_pytrees(jit):
    f = jit(lambda p, x: (p.scale * x, np.sum(p.shift * x)))
    scaled, total = ft.jacobian(f)(Point(2.0, np.ones(3)), X)
    close(scaled.scale, X)
    close(scaled.shift, np.zeros((3, 3)))
    assert total.scale == 0.0
    close(total.shift, X)


def test_dicts_and_lists_as_pytrees():
    def f(p):
        return p["w"][0] * np.sum(p["w"][1] ** 2) + p["b"] ** 2

    p = {"w": [2.0, X], "b": 3, "unused": None}
    gradient = ft.grad(f)(p)
    assert list(gradient) == list(p) and (gradient["w"][0], gradient["b"]) == (6.5, 6.0)
    product = ft.hvp(f)(p, {"w": [1.0, np.zeros(3)], "b": 1.0, "unused": None})
    close(product["w"][1], 2 * X)
    assert product["b"] == 2.0


def read_only(x):
    x.flags.writeable = False
    return x


INPUTS = {
    "int array": np.arange(3),
    "float32": X.astype(np.float32),
    "0-d": np.array(1.5),
    "empty": np.zeros((0, 3)),
    "empty vector": np.zeros(0),
    "read-only": read_only(X.copy()),
    "strided": np.arange(6.0)[::-2],
    "Fortran": np.arange(6.0).reshape(2, 3).T,
    "broadcast": np.broadcast_to(X, (2, 3)),
    "big-endian": X.astype(">f8"),
}


@pytest.mark.slow
@both_recorders
@pytest.mark.parametrize(
    "f", [lambda x: np.sum(np.asarray(x * x * 0.25)), lambda x: np.sum(x.flatten() ** 2 * 0.25)]
)
def test_unusual_inputs(jit, f):
    g = ft.grad(jit(f))
    for name, x in INPUTS.items():
        before, gradient = x.copy(), g(x)
        assert type(gradient) is np.ndarray, name
        assert gradient.dtype == (np.float32 if name == "float32" else np.float64), name
        close(gradient, 0.5 * x)
        close(x, before)
    h = ft.grad(jit(lambda x: 0.25 * x * x))
    assert [(type(r), r) for r in (h(3), h(np.float32(3)))] == [(float, 1.5), (np.float32, 1.5)]


@both_recorders
def test_results_that_depend_on_nothing_or_are_inputs(jit):
    value, gradient = ft.value_and_grad(jit(lambda x: 0))(X)
    assert (value, gradient.tolist()) == (0.0, [0, 0, 0])
    close(ft.grad(jit(lambda x: x[1]))(X), [0, 1, 0])
    close(ft.jacobian(jit(lambda x: x))(X), np.eye(3))
    close(ft.jacobian(jit(lambda x: np.ones(5)))(X), np.zeros((5, 3)))
    close(ft.hvp(jit(lambda x: np.sum(x)))(X, X), np.zeros(3))
    close(ft.vjp(jit(lambda x: (x[0], x[0])), X)[1]((1.0, 2.0))[0], [3, 0, 0])


@both_recorders
def test_an_argument_changed_in_place_ends_as_after_a_plain_call(jit):
    @jit
    def f(x):
        x[0] *= x[1]
        return x[0] * x[2]

    for transformed in (ft.grad(f), ft.jacobian(f), lambda x: ft.hvp(f)(x, X)):
        x = X.copy()
        transformed(x)
        close(x, [-0.75, -1.5, 2.0])
    close(ft.grad(f)(X.copy()), [-3.0, 1.0, -0.75])


@pytest.mark.parametrize(
    ("n", "m", "unused"),
    [(3, 70, "reverse_directions"), (70, 40, "forward_directions"), (40, 70, "reverse_directions")],
)
def test_jacobian_takes_the_cheaper_lanes(n, m, unused, monkeypatch):
    monkeypatch.delattr(sweeps, unused)
    matrix = np.random.default_rng(0).normal(size=(m, n))
    x = np.linspace(-1, 1, n)
    close(ft.jacobian(lambda x: np.sin(matrix @ x))(x), np.cos(matrix @ x)[:, None] * matrix)


@both_recorders
def test_stop_gradient(jit):
    f = jit(lambda x: np.sum(x * ft.stop_gradient(x * x)) + x[0] ** 2 * ft.stop_gradient(x[1]))
    close(f(X), np.sum(X**3) - 0.375)
    close(ft.grad(f)(X), X**2 + [-1.5, 0, 0])
    close(ft.hvp(f)(X, np.ones(3)), [-3.0, 0, 0])
    assert ft.stop_gradient(X) is X


@both_recorders
def test_hvp_with_data_and_a_jacobian_of_the_gradient(jit):
    f = jit(lambda x, data: np.sum(np.exp(x * data)) / np.sum(x * x))
    data = np.array([1.0, 2.0, 0.5])
    hessian = by_differences(lambda x: ft.grad(f)(x, data), X)
    close(ft.hvp(f)(X, data, data), hessian @ data, rtol=1e-8)
    close(ft.jacobian(ft.grad(f))(X, data), hessian, rtol=1e-8)
    close(ft.jacobian(ft.jacobian(f))(X, data), hessian, rtol=1e-8)


@both_recorders
def test_nesting_does_not_confuse_levels(jit):
    inner = jit(lambda y, x: 5.0 * x + x * y * y)
    close(ft.grad(lambda x: x * x * ft.grad(inner)(x, x))(1.5), 27.0)
    close(ft.grad(lambda x: x * ft.grad(inner)(1.0, x))(1.5), 6.0)
    close(ft.grad(lambda x: x * ft.grad(inner)(1.0, 2.0))(1.5), 4.0)
    close(
        ft.grad(ft.grad(ft.grad(jit(lambda x: np.sin(x) * x))))(0.7),
        -3 * np.sin(0.7) - 0.7 * np.cos(0.7),
    )


def test_an_inner_level_may_meet_the_outermost_first():
    def f(a):
        return ft.grad(lambda b: ft.grad(lambda c: (c * a) * (c * b) * b)(2.0))(3.0) * a

    close(ft.grad(f)(5.0), 240.0)  # f(a) = 24 a**2


@both_recorders
def test_threads(jit):
    f = jit(lambda x: np.sum(np.sin(x) * x))
    g, pullback = ft.grad(f), ft.vjp(f, np.ones(5000))[1]

    def work(k):
        x = np.full(5000, float(k))
        close(g(x), np.sin(x) + x * np.cos(x))
        close(pullback(float(k))[0], x * (np.sin(1) + np.cos(1)))
        return k

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == list(range(40))
