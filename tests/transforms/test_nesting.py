"""Transforms inside transforms, `hessian` and `hvp`."""

import itertools
import math

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape.tape import storage, words
from flattape.transforms.sweep import directions
from tests.support.checks import both_recorders, close, directional
from workloads import WORKLOADS, wave

# Each makes the derivative of a function of one number.
DERIVATIVES = {
    "grad": ft.grad,
    "jacobian": ft.jacobian,
    "jvp": lambda f: lambda x: ft.jvp(f, (x,), (x,))[1] / x,
    "vjp": lambda f: lambda x: ft.vjp(f, x)[1](x)[0] / x,
    "checkpoint": lambda f: ft.checkpoint(ft.grad(ft.checkpoint(f))),
}


@pytest.mark.parametrize("names", list(itertools.product(DERIVATIVES, repeat=3)), ids="-".join)
def test_three_levels_with_closures_confuse_no_perturbation(names):
    first, second, third = (DERIVATIVES[name] for name in names)

    def outer(x):
        def middle(y):
            return y * third(lambda z: x * y * z**3 + math.sin(x * z))(x * y)

        return x * second(middle)(x)

    # middle(y) = 3 x^3 y^4 + x y cos(x^2 y), so outer(x) = 12 x^7 + x^2 cos(x^3) - x^5 sin(x^3)
    x = 0.8
    cos, sin = math.cos(x**3), math.sin(x**3)
    close(first(outer)(x), 84 * x**6 + (2 * x - 3 * x**7) * cos - 8 * x**4 * sin)


def softened(x):
    return np.sum(np.exp(x[1:] * x[:-1])) + x[0] ** 4


COMPILED = njit(softened)


@pytest.mark.parametrize("f", [softened, COMPILED], ids=["eager", "native"])
def test_hessians_and_products_inside_and_around_other_transforms(f):
    x, v, w = wave(3), wave(3, 2.0), wave(3, 5.0)
    third = ft.jacobian(ft.hessian(f))(x)
    close(third @ v, directional(ft.hessian(f), x, v), rtol=1e-7, atol=1e-9)
    close(ft.hessian(ft.grad(f))(x), third)
    close(ft.jvp(ft.hessian(f), (x,), (v,))[1], third @ v)
    close(ft.grad(lambda x: w @ ft.hvp(f)(x, v))(x), third @ v @ w)
    close(ft.hvp(lambda x: w @ ft.grad(f)(x))(x, v), third @ v @ w)
    close(ft.jacobian(lambda v: ft.hvp(f)(x, v))(v), ft.hessian(f)(x))
    close(ft.jacobian(lambda x: ft.hvp(f)(x, x))(x), third @ x + ft.hessian(f)(x))


@ft.custom_vjp
def softplus(x):
    return np.log1p(np.exp(x))


softplus.defvjp(lambda x: (softplus(x), x), lambda x, g: (g / (1 + np.exp(-x)),))
DESIGN = wave(70 * 70).reshape(70, 70) / 70


def through_blocks(t):
    matrix = np.eye(70) + t * DESIGN @ DESIGN.T
    solution = np.linalg.solve(matrix, softplus(t * wave(70)))
    return np.sum(ft.stats.norm_logpdf(solution, t, 1 + t * t)) + np.linalg.slogdet(matrix)[1]


def test_third_order_through_blocks_densities_and_custom_rules():
    first = ft.grad(through_blocks)
    second = ft.hessian(through_blocks)
    close(second(0.4), directional(first, 0.4, 1.0), rtol=1e-8)
    close(ft.hvp(through_blocks)(0.4, 2.0), 2 * second(0.4))
    close(ft.grad(second)(0.4), directional(second, 0.4, 1.0), rtol=1e-8)
    close(ft.hvp(first)(0.4, 1.0), ft.grad(second)(0.4))


@both_recorders
def test_an_inner_recording_returns_its_memory_even_on_an_exception(jit):
    @jit
    def inner(y, x, fails):
        if fails:
            raise ValueError("no")
        return np.sum(np.sin(y * x))

    def outer(x):
        pool, total = storage._pools.by_index_bytes[4], 0.0
        total += ft.grad(inner)(wave(3), x, False).sum()
        before = list(pool), dict(words.tags_in_use)
        for fails in [True, False] * 5:
            try:
                total += ft.grad(inner)(wave(3), x, fails).sum()
            except ValueError:
                total += x
            assert (pool, words.tags_in_use) == before
        return total

    close(ft.grad(outer)(0.0), 5.0 + 6 * 3.0)


def test_an_inner_sweep_leaves_the_outer_adjoints_alone():
    with ft.Tape() as tape:
        x = tape.var(3.0)
        tape.backward(x * x)
        before = tape.adjoints.copy()
        curvature = ft.hessian(lambda y: x * y**3)(x)
        close(tape.adjoints[: len(before)], before)
        assert not tape.adjoints[len(before) :].any()
        tape.backward(curvature)
    assert tape.adjoint(x) == 36.0


def test_a_hessian_is_recorded_once_and_swept_in_lanes(monkeypatch):
    calls, sweeps, sweep = [], [], directions._sweep_on_host
    monkeypatch.setattr(
        directions, "_sweep_on_host", lambda *args: sweeps.append(sweep(*args) or args[1])
    )
    hessian = ft.hessian(lambda x: calls.append(None) or np.sum(x) ** 2)(np.ones(70))
    assert (len(calls), sweeps) == (1, [False] * 3) and (hessian == 2.0).all()


def test_products_at_one_point_share_a_recording():
    calls, x = [], wave(5)
    gradient, times_hessian = ft.vjp(ft.grad(lambda x: calls.append(None) or softened(x)), x)
    close([times_hessian(v)[0] for v in np.eye(5)], ft.hessian(softened)(x))
    close(gradient, ft.grad(softened)(x))
    assert len(calls) == 1


def test_a_hessian_follows_the_structure_of_its_arguments():
    def f(p, data, scale):
        return scale * p["a"] ** 2 * np.sum(p["b"] ** 3 * data), "aux"

    p = {"a": 2.0, "b": np.ones((1, 2), np.float32)}
    found, aux = ft.hessian(f, (0, 2), has_aux=True)(p, np.array([1.0, 2.0]), 1.0)
    assert aux == "aux" and found[0]["a"][0]["a"] == 6.0 and found[1][1] == 0.0
    close(found[0]["b"][0]["b"], np.diag([24.0, 48.0]).reshape(1, 2, 1, 2))
    close(found[1][0]["b"], [[12.0, 24.0]])
    assert found[0]["b"][0]["b"].dtype == np.float32
    assert ft.hessian(np.sin)(np.ones((2, 3))).shape == (2, 3) * 3
    close(ft.hvp(lambda p: f(p, 1.0, 1.0)[0])(p, {"a": 1.0, "b": np.zeros((1, 2))})["a"], 4.0)


@pytest.mark.parametrize("name", ["garch", "lennard_jones"])
def test_compiled_products_equal_those_through_python(name):
    f, x, args = WORKLOADS[name]
    v = wave(2 * x.size, 3.0)[::2]
    wanted = ft.vjp(lambda x: ft.grad(f)(x, *args), x)[1](v)[0]
    close(ft.hvp(f)(x, v, *args), wanted, rtol=1e-9, atol=1e-9)


@njit
def odd_cases(x, work, case):
    work[0] = x[0, 1] ** 2
    if case == 0:
        return 1.0
    if case == 1:
        return x[1, 0]
    if case == 2:
        raise ValueError("no such case")
    if case == 3:
        return np.sum((DESIGN * x[0, 1]) @ (DESIGN * x[1, 0])) * work[0]
    return x[0, 0] * work[0] + 0.0 * np.sqrt(x[1, 1] * 0.0)


@pytest.mark.slow
def test_compiled_products_at_the_edges():
    product, work = ft.hvp(odd_cases), np.zeros(1)
    x, v = np.asfortranarray([[1.0, 2.0], [3.0, 4.0]]), np.array([[1.0, 10.0], [100.0, 1000.0]])
    with pytest.raises(ValueError, match="no such case"):
        product(x, v, work, 2)
    assert not product(x, v, work, 0).any() and not product(x, v, work, 1).any()
    close(product(x, v, work, 3), np.sum(DESIGN @ DESIGN) * np.array([[0, 1560.0], [120.0, 0]]))
    close(product(x, v, work, 4), [[40.0, 24.0], [0.0, 0.0]])
    assert work[0] == 4.0
    with pytest.raises(ft.ArgumentError, match="The vector has shape"):
        product(x, v[0], work, 4)
    with pytest.raises(ft.NonScalarOutputError):
        ft.hvp(njit(lambda x: 2 * x))(x, v)


def test_a_compiled_product_notices_a_changed_global():
    scope = {"TABLE": np.ones(2)}
    f = njit(eval("lambda x: TABLE[0] * x[0] ** 2", scope))
    f(np.ones(1))
    scope["TABLE"][0] = 5.0
    with pytest.raises(ft.FrozenGlobalError):
        ft.hvp(f)(np.ones(1), np.ones(1))
    f.recompile()
    assert ft.hvp(f)(np.ones(1), np.ones(1)) == 10.0
