"""Replays of arrays with many short rows, which a plan splits into their columns."""

import numpy as np
import pytest
from scipy import special

import flattape as ft
from flattape.replay.graph.columns import FEWEST_ROWS, WIDEST
from tests.support.checks import check_replays

RNG = np.random.default_rng(0)
ROWS = 2 * FEWEST_ROWS + 37

EXPRESSIONS = """
x * p
x[::-1] - p[::-1]
x[:, ::-1] * x[:, :1] + p
np.max(x * p, axis=1) + np.min(x + p, axis=1)
np.sum(np.sin(x + p), axis=0)
np.sum(np.sin(x + p), axis=1, keepdims=True) * x
special.logsumexp(x * p, axis=1)
special.softmax(np.outer(x[:, 0], p), axis=1) @ p
special.log_softmax(x @ np.outer(p, p), axis=1)
(x + p)[1:] * (x * p)[:-1] + p
(x + p)[:, 0] * (x - p)[5, 1]
(x + p).T * x[:, 0]
(x + p).ravel() * x.T.ravel()
(x * p)[np.arange(ROWS) ** 2 % ROWS] + p
np.where(x > p, x * x, p) + np.sort(x * p, axis=1)
np.concatenate([x * p, x + p]) * p
np.sum((x * p)[:, None] * p[:, None], axis=2)
special.gammaln(x * x + p * p) + special.sinc(x + p)
"""


def was_split(jitted):
    return any(step.name == "columns" for step in jitted.cache.paths[0].program.compiler.log)


def arguments(width, rows=ROWS):
    return [(RNG.normal(size=width), RNG.normal(size=(rows, width))) for _ in range(2)]


@pytest.mark.parametrize("width", [2, 5, WIDEST])
@pytest.mark.parametrize("text", EXPRESSIONS.strip().splitlines())
def test_values_and_gradients(text, width):
    f = eval(f"lambda p, x: {text}")
    check_replays(lambda p, x: (f(p, x), np.sum(x, axis=1)), *arguments(width))
    gradient = ft.value_and_grad(lambda p, x: np.sum(np.cos(f(p, x))), (0, 1))
    check_replays(gradient, *arguments(width))


def mixture(p, x):
    return np.sum(special.logsumexp(-((x - p) ** 2) * np.exp(p), axis=1))


def test_only_many_short_rows_are_split():
    gradient = ft.grad(mixture)
    assert was_split(check_replays(gradient, *arguments(3)))
    assert not was_split(check_replays(lambda p, x: x + p, *arguments(3)))
    assert not was_split(check_replays(gradient, *arguments(WIDEST + 1)))
    assert not was_split(check_replays(gradient, *arguments(3, FEWEST_ROWS - 1)))
    assert not was_split(check_replays(gradient, *arguments(3), optimize=False))


def test_second_derivatives_and_lanes():
    check_replays(ft.hessian(mixture), *arguments(3))
    (p, x), _ = arguments(3)
    found = ft.vmap(ft.grad(lambda p, row: mixture(p, row[None])), (None, 0))(p, x)
    np.testing.assert_allclose(found.sum(axis=0), ft.grad(mixture)(p, x), rtol=1e-10)


def test_special_values_are_the_plain_calls():
    def f(p, x):
        y = x * p
        return y, np.max(y, axis=1), np.sum(y, axis=1)

    values = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan]
    args, jitted = (np.ones(3), RNG.choice(values, (ROWS, 3))), ft.jit(f)
    with np.errstate(all="ignore"):
        for _ in range(3):
            found, wanted = jitted(*args), f(*args)
            np.testing.assert_equal(found, wanted)
            assert (np.signbit(found[0]) == np.signbit(wanted[0]))[wanted[0] == 0].all()
    assert was_split(jitted)


@pytest.mark.parametrize("width", [3, 40])
def test_the_adjoint_of_a_broadcast_row_does_not_grow_with_the_rows(width):
    def nodes(rows):
        jitted = check_replays(ft.grad(mixture), *arguments(width, rows))
        return len(jitted.cache.paths[0].program.graph.nodes)

    assert nodes(50) == nodes(400)
