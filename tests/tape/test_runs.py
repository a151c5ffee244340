"""Runs of nodes: their edges, and the sweep that takes a long one without reading them."""

import itertools

import numpy as np
import pytest
import scipy.linalg

import flattape as ft
from flattape.eager.rules import runs
from tests.support.checks import check_function, close

RNG = np.random.default_rng(0)
SHAPES = [(), (1,), (4,), (3, 1), (3, 4), (2, 1, 1), (2, 3, 1), (2, 1, 4), (2, 3, 4)]
SPECIAL = np.array([0.0, 1.0, -2.0, np.inf, -np.inf, np.nan])


@pytest.fixture
def all_noted(monkeypatch):
    monkeypatch.setattr(runs, "SHORTEST_NOTED", 1)


@pytest.mark.parametrize("op", [np.subtract, np.multiply, np.divide])
@pytest.mark.parametrize("which", [(0,), (1,), (0, 1)])
def test_every_broadcast(all_noted, op, which):
    for shapes in itertools.product(SHAPES, repeat=2):
        x, y = (RNG.uniform(1.0, 2.0, shape) for shape in shapes)
        weights = RNG.normal(size=np.broadcast_shapes(*shapes))
        slopes = {np.subtract: (1, -1), np.multiply: (y, x), np.divide: (1 / y, -x / y**2)}[op]
        swept = ft.grad(lambda x, y, w: np.sum(op(x, y) * w), which)(x, y, weights)
        for i, adjoint, matrix in zip(which, swept, ft.jacobian(op, which)(x, y), strict=True):
            wanted = np.zeros(shapes[i])
            places = np.broadcast_to(np.arange(wanted.size).reshape(wanted.shape), weights.shape)
            np.add.at(wanted.reshape(-1), places.ravel(), np.ravel(weights * slopes[i]))
            close(adjoint, wanted, atol=1e-14)
            close(np.tensordot(weights, matrix, weights.ndim), wanted, atol=1e-14)


def mixed(x):
    """Runs that overlap and read one operand twice, between scalars and a block."""
    y = x[1:] * x[:-1] - x[0] * x[1]
    z = np.outer(np.arange(900.0), np.ones(5)) / 900 @ (y * y)
    return np.stack([np.mean(np.sin(z) ** 2), np.exp(y)[2], np.sum(x**2)])


def test_runs_among_other_nodes(all_noted):
    check_function(mixed, RNG.uniform(0.5, 1.0, 6))


@pytest.mark.parametrize("entry", [0, 1000, runs.SHORTEST_NOTED - 1])
def test_a_sweep_may_start_within_a_run(entry):
    x = RNG.normal(size=runs.SHORTEST_NOTED)
    with ft.Tape() as tape:
        traced = tape.var(x)
        y = np.sin(3.0 * traced)
        np.exp(y)
        tape.backward(y[entry])
    close(tape.adjoint(traced), 3.0 * np.cos(3.0 * x) * (np.arange(len(x)) == entry))


@pytest.mark.parametrize("shape", [(6, 6), (6, 1), (6,)])
def test_zero_wins_as_in_the_general_sweep(monkeypatch, shape):
    def gradients():
        with np.errstate(all="ignore"):
            pullback = ft.vjp(lambda x, y: x * y * SPECIAL, np.ones(shape), factors)[1]
            return [pullback(np.full((6, 6), seed)) for seed in SPECIAL]

    factors = np.repeat(SPECIAL, 6).reshape(6, 6)
    wanted = gradients()
    monkeypatch.setattr(runs, "SHORTEST_NOTED", 1)
    np.testing.assert_equal(gradients(), wanted)


def test_empty_runs():
    found = ft.value_and_grad(lambda x: np.sum(x * x + x) + np.sum(x))(np.empty((0, 3)))
    assert (found[0], found[1].shape) == (0.0, (0, 3))


@pytest.mark.parametrize("shape", [(), (1,), (1001,), (37, 101)])
def test_the_mean_of_a_run_is_numpys(shape):
    x = RNG.normal(size=shape)
    value, gradient = ft.value_and_grad(lambda x: np.mean(x))(x)
    assert value == np.mean(x)
    close(gradient, np.full(shape, 1 / x.size), rtol=0)


@pytest.mark.parametrize(("lower", "unit", "trans"), list(itertools.product([0, 1], repeat=3)))
def test_a_triangular_solve_for_many_right_sides(lower, unit, trans):
    a, (b, weights) = RNG.normal(size=(75, 75)) / 9 + 2 * np.eye(75), RNG.normal(size=(2, 75, 20))
    a[np.triu_indices(75, 1) if lower else np.tril_indices(75, -1)] = np.nan  # never read
    options = {"lower": lower, "unit_diagonal": unit, "check_finite": False}

    def f(b):
        return np.sum(weights * scipy.linalg.solve_triangular(a, b, trans, **options))

    wanted = scipy.linalg.solve_triangular(a, weights, 1 - trans, **options)
    close(ft.grad(f)(b), wanted, atol=1e-13)


@pytest.mark.parametrize(
    "text",
    [
        "np.sin(x.T) * x.T - 2.0",
        "x.T * (x * x).T[0] + x[0].T[:, :1, None]",
        "x[0].T * x[1].reshape(4, 3) + x[1].T * np.arange(3.0)",
        "np.sum(x.T**2) + np.mean(x[1].T) + np.sum(x[1:]) * np.mean(x[:, 1])",
        "np.exp(x.T).ravel('K') + np.exp(x.T).ravel()",
    ],
)
def test_runs_in_fortrans_order(all_noted, text):
    check_function(eval(f"lambda x: {text}"), RNG.uniform(0.5, 1.0, (2, 3, 4)))


def test_a_transposed_run_has_the_plain_calls_layout_and_sum():
    def f(x):
        y = np.exp(x.T)
        return np.sum(y), (y.strides, y.base is None, np.mean(y))

    x = RNG.normal(size=(37, 101))
    assert ft.value_and_grad(f, has_aux=True)(x)[0] == f(x)
