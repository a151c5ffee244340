"""Eager arrays: each function against the plain call and against differences."""

import copy

import numpy as np
import pytest

import flattape as ft
from tests.support.checks import check_function, close

pytestmark = pytest.mark.filterwarnings("ignore:numpy.fix", "ignore:Setting the shape")
X = np.random.default_rng(1).uniform(0.5, 2.0, (2, 3, 4))
DATA = np.random.default_rng(2).normal(size=(3, 4))
MASK = DATA > -0.3


def partly_passive(x):
    return np.where(MASK, x, DATA)


EXPRESSIONS = """
x * DATA + x[0, :, :1] / x[:, :1] - 2 ** x + x ** x[0, 0, 0]
DATA @ x[0].T + np.float32(2) * x[0, 0, 0] + [1, 2, 3]
x[0, 0] * [x[1, 1, 1], 2.0, 3, x[0, 0, 1]]
partly_passive(x) * partly_passive(x[::-1]) + np.exp(partly_passive(x))
np.stack(np.divmod(x, 0.37) + np.modf(x) + np.frexp(x)[:1])
np.multiply.outer(x[0, 0], x[1]) + np.ldexp(x[0, 0, 0], 3)
np.add(x, x * x, where=MASK, out=x * 3)
np.sin(x[0], out=np.zeros_like(x))
np.log(x - 1, where=x > 1.1, out=np.ones_like(x))
x[1, ::-2, None, 1:] * x[..., 2][[0, 1], [2, 2]][:, None, None]
x[x > 1] ** 2
(x[0, 0] * x[1, 1])[-1] * (x[0, 1] * 2)[np.int64(1)] * (x[0, 2] * 2)[3]
x.flat[3:9] * x.item(5) + sum(x[0, 0]) + x.tolist()[1][2][3]
(x.T * 2).ravel("K") + (x * x).transpose(1, 0, 2).reshape(-1, order="F")
np.concatenate([x[0] ** 2, DATA, np.ones((1, 4), int)]) + np.hstack([x[0, 0, 0], 1.0, x[1, 1, :2]])
np.vstack([x[0], x[1, 0]]) @ np.column_stack([x[0, 0], DATA[0]])
np.roll(x, 2, axis=1) * np.flip(x, -1) + np.tile(x[0, 0], (3, 1)) + np.repeat(x[:1], 2, 0)
np.take(x, [3, 3, 0], axis=2) * np.split(x, [3], axis=2)[0] + np.delete(x, 1, 2)
np.append(x[0, 0], 2.0) * np.insert(DATA[0], 1, x[0, 0, 0])
np.pad(x[0], 1) * np.pad(x[1], 1, "reflect")
np.triu(x[0]) + np.diag(x[0, 0])[1:] + np.diagonal(x[1])[:, None] + np.trace(x[0] * x[1])
np.broadcast_to(x[0, 0], (5, 4)) * np.atleast_2d(x[0, 0, 0]) + np.full_like(x[0, 0], x[1, 1, 1])
np.sum(np.broadcast_to(partly_passive(x[0])[0], (5, 4)) ** 3)
np.sort(x, axis=1) * DATA + np.sort(x, None)[:4]
np.pad(x[0], 1, constant_values=x[1, 1, 1]) ** 2
np.block([[x[0], DATA], [x[1] ** 2, x[0]]]) * np.prod(np.stack(np.meshgrid(x[0, 0], x[1, 1, :2])))
np.cumulative_sum(x * x, axis=1, include_initial=True) * np.cumulative_prod(x[0, 0])
x.sum()[..., None] * x[0, 0, 0][()] * np.compress(x[0, 0] - 9, DATA[0]) * np.sin(np.i0(x[0, 1, 1]))
np.clip(x, 0.8, x[0, 0] + 0.3) + x.clip(max=1.2) + np.round(x, 1) * np.fix(x) * np.nan_to_num(x)
np.diff(x * x, 2, prepend=x[0, 0, 0]) + np.diff(x, axis=-1, append=1.0)[..., 1:]
np.var(x, axis=(0, 2), ddof=1) + x.std() + np.std(x, where=MASK)
np.dot(x, x[0].T) + np.dot(x[0, 0], x[1, 1]) + np.dot(x[0, 0, 0], 2.0)
np.dot(x, np.swapaxes(x, 1, 2))
x @ x.mT + partly_passive(x) @ DATA.T
x[0, 0] @ x.mT + x @ x[1, 1] + x[0].dot(DATA[0])
np.outer(x[0, 0], x[1, 1]) * np.inner(x[0, 0], x[1, 0]) * np.vdot(x, x)
np.add.reduce(x * x) + np.multiply.accumulate(x)[1] + np.maximum.reduce(x, 0)
np.sum(x * x, 1, where=MASK, initial=2.0) + np.mean(x * x, 1, where=MASK)
np.prod(x, 2, where=MASK, initial=2.0) + np.max(x * x, 2, where=MASK, initial=1.5)
np.sum(x[:, :0], 1) + np.prod(x[:, :0], 1) + x[:, :0].cumsum().sum() + np.dot(x[0, 0, :0], [])
np.sum(x[0, 0, 0]) * x[0, 0, 1].mean() * np.max(x[0, 0, 2], keepdims=True) * x[0, 0, 0, ...]
copy.deepcopy(x) * copy.copy(x).astype(float) * x.astype(int) + np.sinc(x) + np.i0(x)
""".strip().splitlines()


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_expression(source):
    check_function(eval(f"lambda x: {source}", globals() | {"copy": copy}), X)


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize("axis", [None, 0, -1, (2, 0), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reduction(name, axis, keepdims):
    check_function(lambda x: getattr(np, name)(x, axis, keepdims=keepdims), X**0.3)
    check_function(lambda x: getattr(partly_passive(x), name)(axis=axis, keepdims=keepdims), X)


@pytest.mark.parametrize("scan", [np.cumsum, np.cumprod])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_scan(scan, axis):
    check_function(lambda x: scan(partly_passive(x), axis), X)


def test_cumprod_across_a_zero():
    close(ft.jacobian(np.cumprod)(np.array([2.0, 0.0, 3.0])), [[1, 0, 0], [0, 2, 0], [0, 6, 0]])


def test_writes_and_views():
    def f(x):
        y = x * 1.0
        row, corner = y[0, 1], y[1, :2, :2]
        row *= row[::-1]
        corner[...] = [[x[0, 0, 0], 1.0], [2.0, x[0, 0, 1]]]
        y[y > 2.5] = 0.0
        y[0, 0, [1, 1]] += x[1, 0, :2]
        y[1, 2].fill(x[0, 2, 2] ** 2)
        y[0, 2].sort()
        y.flat[5] = np.sin(y.flat[4])
        np.fill_diagonal(y[1], x[0, 0, :3])
        np.copyto(y[0], x[1], where=MASK)
        np.cumsum(x[0, 0], out=y[1, 0])
        y.shape = (6, 4)
        return y * y

    check_function(f, X)


def test_results_are_laid_out_as_numpy_does():
    def f(x):
        y = x.T * x.T
        y.T.reshape(-1)[0] = 7.0  # a view, since y is in Fortran order
        return y

    check_function(f, X)
    check_function(lambda x: x.ravel("K") ** 2, np.asfortranarray(X[0])[:1], second_order=False)
    assert ft.vjp(lambda x: x.ravel("K"), X.T)[0].tolist() == X.ravel().tolist()


LAYOUTS = [
    "X[0, 0, ::2]",
    "X[0, :, :3]",
    "X[0, ::-1]",
    "X.T",
    "X[:, :2].transpose(1, 2, 0)",
    "X[:1]",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "step",
    ["x", "x * x", "np.cumsum(x, 0)", "np.sort(x, 0)", "np.round(x)", "x.sum(0, keepdims=True)"],
)
@pytest.mark.parametrize("flat", ["y.ravel()", "y.reshape(-1)", "y.T.reshape(-1)", "y.ravel('K')"])
def test_views_and_copies_fall_as_in_numpy(layout, step, flat):
    def f(x):
        y = eval(step)
        eval(flat)[-1] = 100.0
        return y

    ours, theirs = (eval(layout, {"X": X.copy()}) for _ in range(2))
    close(ft.vjp(f, ours)[0], f(theirs))
    close(ours, theirs)


def test_a_scalar_defers_to_the_users_own_classes():
    class Vector:
        def __rmul__(self, scale):
            return scale * 3.0

    assert ft.grad(lambda v: getattr(v, "value", v) * Vector())(1.0) == 3.0


def test_a_copy_does_not_see_later_writes():
    def f(x):
        y = x * x
        z = y.copy()
        y[0] = 0.0
        return y + z

    check_function(f, X)


def counts(f, x):
    with ft.Tape() as tape:
        traced = tape.var(x)
        nodes = tape.n_nodes
        f(traced)
        return tape.n_nodes - nodes, tape.n_edges


def test_sizes_on_the_tape():
    assert counts(np.sum, X) == (1, 24)
    assert counts(lambda x: np.mean(x, axis=1), X) == (8, 24)
    assert counts(lambda x: np.max(x, axis=2), X) == (6, 6)
    assert counts(lambda x: x[0] @ DATA.T, X) == (9, 36)
    assert counts(lambda x: np.dot(x[0, 0], x[1, 1]), X) == (1, 8)
    assert counts(np.cumprod, np.ones(1000)) == (1000, 1999)
    assert counts(lambda x: x * DATA, X) == (24, 24)
    assert counts(lambda x: partly_passive(x) * 2, X) == (2 * MASK.sum(), 2 * MASK.sum())
    assert counts(lambda x: np.floor(np.roll(x.T, 1)[::2]), X) == (0, 0)


def test_traced_values_pass_for_plain_ones():
    def f(x, s):
        assert isinstance(x, np.ndarray) and isinstance(s, float) and np.isscalar(x[0, 0, 0])
        assert (np.shape(x), np.ndim(s), x.size, len(x), x.dtype) == (X.shape, 0, 24, 2, float)
        assert type(x > 1) is np.ndarray and np.argmax(x) == X.argmax() and f"{s:.1f}" == "2.0"
        return s

    assert ft.grad(f, (0, 1))(X, 2.0)[1] == 1.0


def test_repr():
    with ft.Tape() as tape:
        x = tape.var([[1.0, 2.5], [3.0, 4.0]])
        y = x[0, 1] * 2
        assert repr(x) == "Array([[1. , 2.5],\n       [3. , 4. ]])"
        assert (repr(y), str(y), str(x[0])) == ("Var(5.0)", "5.0", "[1.  2.5]")
    assert (repr(x), repr(y)) == ("Array(shape=(2, 2), tape ended)", "Var(5.0, tape ended)")


@pytest.mark.parametrize(
    "source",
    ["x + x.T", "x[5]", "x[0, 0][-5]", "(x[0, 0] * 2)[-5]", "x.sum(3)", "x @ x", "x[:0].max()"],
)
def test_numpys_own_errors_arrive_unchanged(source):
    f = eval(f"lambda x: {source}")
    with pytest.raises((ValueError, IndexError)) as plain:
        f(X)
    with pytest.raises(plain.type) as traced:
        ft.jacobian(f)(X)
    assert str(traced.value) == str(plain.value)


def test_a_function_without_a_rule_runs_on_passive_arrays():
    assert ft.grad(lambda x: x[0] * np.median(np.floor(x)))(np.array([1.5, 2.5, 9.0]))[0] == 2.0
