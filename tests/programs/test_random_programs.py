"""Random programs with loops, branches and array writes, on both recorders."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numba import njit

import flattape as ft
from flattape.eager.values import dispatch
from flattape_kernels.cpu import plain_sweep, sweeps
from tests.support.checks import close, directional

N = 4
# Each form is defined for all inputs, and `store` keeps values bounded.
UNARY = ["np.sin({})", "np.tanh({})", "np.exp(np.cos({}))", "np.log(1.5 + ({}) ** 2)", "-({})"]
UNARY += ["abs({} - 0.123)", "np.sqrt(1.0 + ({}) ** 2)", "({}) % 1.77", "np.arctan({})"]
BINARY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} / (2.0 + np.cos({})))",
    "np.hypot({}, {} + 9)",
]
BINARY += ["np.maximum({}, 0.1 + {})", "min({}, {} - 0.1)", "np.logaddexp({}, {})"]
BINARY += ["(2.0 + np.sin({})) ** np.tanh({})"]
ARRAY = [
    "w += 0.5 * np.sin(w * {})",
    "w = np.tanh(w[::-1] + x * {})",
    "view = w[1:]; view *= np.cos({})",
]
ARRAY += ["w = np.sin(np.cumsum(w) + {})", "w = np.where(x > 0.05, w, np.sin({}))"]

index = st.sampled_from([*map(str, range(N)), f"i % {N}", f"(2 * i + 1) % {N}"])
place = st.sampled_from("abc") | index.map("w[{}]".format)
leaf = place | index.map("x[{}]".format) | st.sampled_from(["0.7", "2", "w.sum()", "np.prod(x)"])


def filled(forms, *parts):
    return st.builds(str.format, st.sampled_from(forms), *parts)


expression = st.recursive(leaf, lambda e: filled(UNARY, e) | filled(BINARY, e, e), max_leaves=6)
store = filled(["{} = 2.0 * np.sin({})", "{} += np.tanh({})"], place, expression)


def block(statements):
    lines = st.lists(statements, min_size=1, max_size=3).map("\n".join)
    return lines.map(lambda text: "    " + text.replace("\n", "\n    "))


def compound(inner):
    branch = filled(
        ["if {} > {} + 0.0123:\n{}\nelse:\n{}"], expression, leaf, block(inner), block(inner)
    )
    return branch | filled(["for i in range({}):\n{}"], st.integers(0, 5), block(inner))


statement = st.recursive(store | filled(ARRAY, expression), compound, max_leaves=4)
TEMPLATE = """
def f(x):
    a, b, c, i = x[0] * x[1], 0.3, np.sin(x[2]), 0
    w = np.zeros_like(x)
    w[1] = x[3]
{}
{}
    return a * b + np.sin(c) + np.sum(w * w * x)
"""
programs = st.builds(TEMPLATE.format, block(statement), block(statement))
seeds = st.integers(0, 1000)


def build(source, seed):
    names = {"np": np}
    exec(source, names)
    return names["f"], *np.random.default_rng(seed).uniform(-1.5, 1.5, (2, N))


def check_against_differences(source, seed):
    f, x, v = build(source, seed)
    value, gradient = ft.value_and_grad(f)(x)
    assert value == f(x)
    expected = directional(f, x, v, 1e-5)
    assume(np.isclose(expected, directional(f, x, v, 1e-4), rtol=1e-7, atol=1e-8))  # no kink nearby
    close(gradient @ v, expected, rtol=1e-6, atol=1e-7)
    close(ft.jvp(f, (x,), (v,))[1], gradient @ v, rtol=1e-10, atol=1e-12)
    close(ft.vjp(f, x)[1](2.0)[0], 2 * gradient)
    close(ft.jacobian(lambda x: np.full(2, f(x)))(x), [gradient] * 2, atol=1e-14)


@pytest.mark.slow
@settings(max_examples=200)
@given(programs, seeds)
def test_eager_matches_differences_and_its_sweeps_agree(source, seed):
    check_against_differences(source, seed)


@settings(max_examples=40)
@given(programs, seeds)
def test_eager_hvp_matches_differences_of_the_gradient(source, seed):
    f, x, v = build(source, seed)
    expected = directional(ft.grad(f), x, v, 1e-5)
    assume(np.allclose(expected, directional(ft.grad(f), x, v, 1e-4), rtol=1e-7, atol=1e-8))
    close(ft.hvp(f)(x, v), expected, rtol=1e-6, atol=1e-6)


@settings(max_examples=40)
@given(programs, seeds)
def test_hessians_are_symmetric_and_all_their_forms_agree(source, seed):
    f, x, v = build(source, seed)
    hessian = ft.hessian(f)(x)
    close(hessian, hessian.T, rtol=1e-9, atol=1e-11)
    close(ft.hessian(f, sparse=True)(x).toarray(), hessian, rtol=1e-9, atol=1e-11)
    close(ft.hvp(f)(x, v), hessian @ v, rtol=1e-9, atol=1e-11)
    close(ft.hessian(ft.checkpoint(f))(x), hessian, rtol=1e-9, atol=1e-11)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@given(programs, seeds)
def test_native_equals_eager_and_the_plain_call(source, seed):
    f, x, v = build(source, seed)
    compiled = njit(f)
    value, gradient = ft.value_and_grad(compiled)(x)
    assert value == compiled(x)
    close(gradient, ft.grad(f)(x), rtol=1e-9, atol=1e-12)
    close(ft.jvp(compiled, (x,), (v,))[1], gradient @ v, rtol=1e-10, atol=1e-12)
    if seed % 4 == 1:
        close(ft.hvp(compiled)(x, v), ft.hvp(f)(x, v), rtol=1e-8, atol=1e-11)


def assert_caught():
    check = given(programs, seeds)(lambda source, seed: check_against_differences(source, seed))
    with pytest.raises(AssertionError):
        settings(max_examples=50, phases=[Phase.generate])(check)()


def test_a_broken_partial_is_caught(monkeypatch):
    sin = dispatch.RULES[np.sin]

    def slope_slightly_off(x):
        return sin(x) + 1e-4 * (x - ft.stop_gradient(x))

    monkeypatch.setattr(dispatch, "RULES", dispatch.RULES | {np.sin: slope_slightly_off})
    assert_caught()


@pytest.mark.parametrize("name", ["reverse", "forward", "reverse_directions"])
def test_a_broken_sweep_is_caught(name, monkeypatch):
    kernels = plain_sweep if name == "reverse" else sweeps
    sweep = getattr(kernels, name)

    def loses_an_edge(first_edge, expr_index, partial, *rest):
        partial = partial.copy()
        partial[0] = 0.0
        sweep(first_edge, expr_index, partial, *rest)

    monkeypatch.setattr(kernels, name, loses_an_edge)
    assert_caught()
