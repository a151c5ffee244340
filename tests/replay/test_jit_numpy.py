"""Every row of the op table and every NumPy case, replayed, against the plain call and the tape."""

import warnings

import numpy as np
import optree
import pytest
from scipy import special

import flattape as ft
from flattape.eager.rules.elementwise import TRACED_ROWS
from flattape.ops.table import OPS
from flattape.replay.capture.substitutes.table import SUBSTITUTES
from flattape.replay.graph.op_codes import CODES
from flattape.replay.symbols.operands import as_operand, elementwise
from tests.eager.test_numpy_coverage import parametrize
from tests.ops.test_conventions import CASES as CONVENTIONS
from tests.ops.test_op_table import ordinary_point
from tests.support import numpy_cases as cases
from tests.support.checks import check_replays, same

X, Y = cases.X, 1.01 * cases.X
# They return an argument or an object, or want more than a symbol has.
NOT_REPLAYED = {"real_if_close", "require", "broadcast"}


@pytest.mark.parametrize("size", [1, 600])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_each_row_to_second_order(op, size, monkeypatch):
    def row(*operands):
        return TRACED_ROWS[op.name](*operands)

    def in_a_trace(*operands):
        return elementwise(CODES[op.name], np.dtype(float), *map(as_operand, operands))

    monkeypatch.setitem(SUBSTITUTES, row, in_a_trace)
    args = [np.full(size, x) for x in ordinary_point(op)]
    which = tuple(i for i in range(len(args)) if i not in op.without_rule)
    first = ft.grad(lambda *args: np.sum(row(*args)), which)
    second = ft.grad(lambda *args: np.sum(sum(first(*args))), which)
    check_replays(lambda *args: (row(*args), first(*args), second(*args)), args)


@pytest.mark.parametrize("case", CONVENTIONS)
@pytest.mark.parametrize("size", [(), (3,)])
def test_conventions_hold(case, size):
    f, point, expected = CONVENTIONS[case]
    args = [np.full(size, x)[()] for x in map(float, point)]
    try:
        with np.errstate(all="ignore"):
            f(*args)
    except (ValueError, TypeError):  # it is for scalars alone
        args = list(map(np.float64, point))
    found = ft.jit(ft.grad(lambda x, y: np.sum(f(x, y)), (0, 1)))(*args)
    np.testing.assert_allclose([np.mean(x) for x in found], expected, rtol=1e-12)


@parametrize(cases.WITH_DERIVATIVE + cases.MAKERS + cases.ONLY_IN_NEWER_NUMPY)
def test_values_and_gradients_of_numpy_functions(f, call):
    def loss(x):
        return sum(np.sum(np.sin(leaf)) for leaf in optree.tree_leaves(call(f, x)))

    for function in (lambda x: call(f, x), ft.grad(loss)):
        jitted = ft.jit(function)
        with warnings.catch_warnings(action="ignore", category=ft.ReplayWarning):
            for x in (X, Y):
                same(jitted(x), function(x))
        assert jitted.cache.obstacle is None or f.__name__ in NOT_REPLAYED


@parametrize(cases.WITHOUT_DERIVATIVE)
@pytest.mark.filterwarnings("ignore:numpy.fix is deprecated", "ignore::flattape.ReplayWarning")
def test_passive_results_are_the_plain_ones(f, call):
    jitted = ft.jit(lambda x: call(f, x))
    for x in (X, Y):
        np.testing.assert_equal(jitted(x), call(f, x))


def through_views(x):
    y = x.T * 2
    y.ravel()[0] = 5.0  # a copy, since y is in Fortran order
    rows = np.stack([x, x]).transpose(2, 1, 0).sum(axis=1)
    first, *_ = work = np.zeros((2, 4))
    first += x[0]
    work[1, ::-1] = work[0] ** 2
    np.multiply(work, x[1], out=work, where=x[:2] > 0)
    return y, rows.ravel("K"), work, (x[0] @ x[1]).T


def test_views_layouts_and_writes():
    check_replays(through_views, (X,), (-Y,))
    check_replays(through_views, (np.asfortranarray(X),), (np.asfortranarray(-Y),))
    check_replays(ft.jacobian(through_views), (X,), (-Y,))


@pytest.mark.parametrize("shape", [(5, 3), (700, 5), (3, 700), (41, 7, 13), (2100, 1)])
@pytest.mark.parametrize("optimize", [True, False])
def test_broadcasts_and_reductions_across_tiles(shape, optimize):
    def f(a, row, column):
        b = np.tanh(a * row + column)[::-1]
        parts = [
            reduce(b, axis) for reduce in (np.sum, np.max, special.logsumexp) for axis in (0, -1)
        ]
        return sum(np.sum(part**2) for part in parts) + np.var(b) + np.sum(b[1:] * b[:-1])

    rng = np.random.default_rng(0)
    shapes = shape, shape[-1:], (*shape[:-1], 1)
    calls = [tuple(rng.normal(size=x) for x in shapes) for _ in range(2)]
    check_replays(ft.value_and_grad(f, (0, 1, 2)), *calls, optimize=optimize)


@pytest.mark.parametrize("size", [3, 150])
@pytest.mark.parametrize(
    "text", ["a @ b", "a.T @ b", "a @ b.T", "a.T @ b.T", "a[0] @ b.T", "a.T @ b[0]"]
)
def test_products_of_each_layout_let_zero_win(text, size):
    f = eval(f"lambda a, b: np.sum(np.sin({text})[..., :1])")
    a, b = np.random.default_rng(0).normal(size=(2, size, size))
    spoilt = np.where(np.eye(size) * (np.arange(size) == size - 1), np.inf, b)
    with np.errstate(all="ignore"):
        check_replays(ft.grad(f, (0, 1)), (a, b), (a, spoilt))


def test_probabilities_near_one_keep_their_slopes():
    a, tiny = np.array([50.0, 0.0, -np.inf]), np.exp(-50.0)
    expected = np.array([[tiny, -tiny, 0], [-tiny, tiny, 0], [0, 0, 0]])
    for g in (
        ft.jacobian(lambda a: special.softmax(a)),
        ft.hessian(lambda a: special.logsumexp(a)),
    ):
        same(ft.jit(g)(a), expected, atol=0)
        same(ft.jit(g)(np.zeros(3)), g(np.zeros(3)))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("scale", [0.0, 1e-200, 1.0, 1e200])
def test_a_norm_keeps_its_slope_at_any_scale(scale):
    gradient = ft.grad(lambda x: np.linalg.norm(x))
    jitted = ft.jit(gradient)
    for x in (X[0], scale * X[0]):
        same(jitted(x), gradient(x))


def test_the_deviation_of_a_constant_has_no_nan():
    check_replays(ft.hvp(lambda x: x @ x + np.std(x)), (np.ones(4), X[0]))


@pytest.mark.parametrize("shape", [(5000,), (70, 90)])
def test_a_stencil_needs_no_index_for_each_entry(shape):
    def f(u):
        u, inner = u.copy(), (slice(1, -1),) * u.ndim
        for _ in range(3):
            u[inner] += 0.1 * np.sin(u[..., 2:] - u[..., :-2])[inner[1:]]
        return np.sum(np.roll(u, 1) * u)

    u = np.random.default_rng(0).normal(size=shape)
    assert ft.explain(check_replays(ft.value_and_grad(f), (u,), (-u,)), u).n_edges < 2 * u.size
