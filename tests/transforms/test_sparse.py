"""`sparse=True`: the entries are the dense derivative's, and the work is not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit
from scipy import sparse

import flattape as ft
from flattape.transforms.sweep import directions
from tests.support.checks import both_recorders, close
from workloads import rosenbrock, wave


@pytest.fixture
def lanes_used(monkeypatch):
    counts, swept = [], directions.swept

    def counting(linear, is_forward, colours):
        counts.append(colours.max(initial=-1) + 1)
        return swept(linear, is_forward, colours)

    monkeypatch.setattr(directions, "swept", counting)
    return counts


def check_sparse(transform, f, x, is_tight=True):
    found, dense = transform(f, sparse=True)(x), transform(f)(x).reshape(-1, x.size)
    assert type(found) is sparse.csr_array and found.has_canonical_format
    close(found.toarray(), dense, rtol=1e-11, atol=1e-13)
    assert not is_tight or found.nnz == np.count_nonzero(dense)
    return found


@pytest.mark.parametrize("f", [rosenbrock, rosenbrock.py_func], ids=["native", "eager"])
def test_a_banded_hessian_takes_three_lanes(f, lanes_used):
    assert check_sparse(ft.hessian, f, wave(50)).nnz == 148
    assert sum(lanes_used[:2]) == 3
    assert ft.hessian(f, sparse=True)(np.zeros(50)).nnz == 148  # zeros by chance are kept


@settings(max_examples=60)
@given(data=st.data())
def test_any_pattern(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    shape = rng.integers(1, data.draw(st.sampled_from([4, 30, 150])), 2)
    mask = rng.random(shape) < data.draw(st.sampled_from([0.0, 0.02, 0.2, 0.9]))
    mask[rng.integers(shape[0], size=data.draw(st.integers(0, 3)))] = True
    mask[:, rng.integers(shape[1], size=data.draw(st.integers(0, 3)))] = True
    weights, x = rng.uniform(1, 2, shape) * mask, rng.uniform(0, 1, shape[1])

    def f(x):
        return np.array(
            [np.sum(np.sin(x[row]) * w[row]) for row, w in zip(mask, weights, strict=True)]
        )

    with ft.config(index_dtype=data.draw(st.sampled_from([np.int32, np.int64]))):
        found = ft.jacobian(f, sparse=True)(x)
    assert found.nnz == mask.sum() and found.has_canonical_format
    close(found.toarray(), weights * np.cos(x))


def arrow_energy(x):
    total, drift = 0.0, x[0]
    for i in range(3, len(x)):
        drift = 0.999 * drift + x[0] * x[1]
        total += (x[i] - x[i - 1]) ** 2 * drift + np.sin(x[i] * x[2])
    return total


def steering(x):
    """Both dense rows end one coupled recurrence, and the dense column is a chain too."""
    out, u, v, t = np.empty(len(x) + 1), 1.0, 0.0, 0.0
    for i in range(1, len(x)):
        u, v, t = u + 1e-5 * v * x[i], v - 1e-5 * u + 1e-5 * x[i] ** 2, t + x[0]
        out[i + 1] = t * x[i]
    out[0], out[1] = u, v
    return out


@both_recorders
def test_arrows_equal_the_dense_derivative(jit):
    check_sparse(ft.hessian, jit(arrow_energy), wave(200))
    check_sparse(ft.jacobian, jit(steering), wave(200))


def wide_rows(x):
    rows = np.sum(x[1:].reshape(300, -1) ** 2, axis=1) * x[0]
    return np.append(rows, np.sum(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "f", "most"),
    [
        (ft.hessian, njit(arrow_energy), 9),
        (ft.jacobian, njit(steering), 4),
        (ft.jacobian, wide_rows, 3),
    ],
)
def test_a_few_dense_rows_and_columns_are_not_dense_work(transform, f, most, lanes_used):
    x = wave(300_001)  # quadratic work would take minutes, and quadratic memory is not there
    found = transform(f, sparse=True)(x)
    assert sum(lanes_used) <= most and found.nnz < 10 * len(x)
    wanted = ft.jvp(ft.grad(f) if transform is ft.hessian else f, (x,), (x,))[1]
    close(found @ x, wanted, rtol=1e-8, atol=1e-6)


def test_a_long_history_of_many_parameters():
    @njit
    def path(p):
        out, y = np.empty(20_000), 0.0
        for i in range(len(out)):
            out[i] = y = 0.99 * y + np.sin(p[i % len(p)])
        return out

    check_sparse(ft.jacobian, path, wave(100))


BANDS = sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(90, 90)).tocsr()[:80]
DENSE_BANDS, FULL = BANDS.toarray(), wave(6400).reshape(80, 80)


@ft.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x**2 * g,))


@pytest.mark.parametrize(
    ("f", "size"),
    [
        (lambda x: BANDS @ np.sin(x), 90),
        (lambda x: np.sin(x).reshape(2, 80) @ BANDS, 160),
        (lambda x: DENSE_BANDS @ np.sin(x), 90),
        (lambda x: np.sin(x).reshape(2, 80) @ DENSE_BANDS, 160),
        (lambda x: FULL @ x.reshape(80, 3) ** 2, 240),
        (lambda x: x[:400].reshape(20, 20) @ x[400:].reshape(20, 20).T, 800),
        (lambda x: x[:24].reshape(4, 2, 3) @ x[24:], 27),
        (lambda x: np.linalg.solve(x.reshape(5, 3, 3) + 3 * np.eye(3), wave(3)), 45),
        (lambda x: np.array([cube(x[i]) * x[0] for i in range(20)]), 20),
        (lambda x: np.append(x[2:], ft.root(lambda y: y**3 + y - 1 - 0.5, 1.0) * x[:2]), 20),
    ],
)
def test_patterns_go_through_blocks(f, size):
    x = wave(size) + 0.1
    check_sparse(ft.jacobian, f, x)
    assert check_sparse(ft.hessian, lambda x: np.sum(np.exp(0.1 * f(x))), x, False).nnz


def test_a_block_that_tells_no_pattern_is_dense_within():
    def f(x):
        return np.concatenate([cube(x[:3]), ft.checkpoint(np.sin)(x[3:5]), x[5:] ** 2])

    assert check_sparse(ft.jacobian, f, wave(10), is_tight=False).nnz == 9 + 4 + 5


def test_the_pattern_belongs_to_the_path():
    jacobian = ft.jacobian(lambda x: x[0] if x[0] > x[1] else x[1] * x[2], sparse=True)
    assert jacobian(np.array([2.0, 1.0, 0.0])).indices.tolist() == [0]
    assert jacobian(np.array([0.0, 1.0, 0.0])).indices.tolist() == [1, 2]


def test_infinities_stay_in_their_own_entries():
    with np.errstate(all="ignore"):
        found = ft.jacobian(lambda x: np.sqrt(x), sparse=True)(np.array([0.0, 4.0, 0.0]))
    assert found.data.tolist() == [np.inf, 0.25, np.inf]


def test_shapes_pytrees_and_aux():
    def f(a, b):
        return {"each": a * b, "twice": np.stack([b, b, 1.0]), "none": np.empty(0)}, "aux"

    found, aux = ft.jacobian(f, (0, 1), True, sparse=True)(np.ones((2, 3), np.float32), 2.0)
    assert aux == "aux" and found["each"][0].dtype == np.float32
    close(found["each"][0].toarray(), 2 * np.eye(6))
    assert [part.shape for part in found["none"] + found["twice"]] == [
        (0, 6),
        (0, 1),
        (3, 6),
        (3, 1),
    ]
    close(found["twice"][1].toarray(), [[1.0], [1.0], [0.0]])
    blocks, aux = ft.hessian(lambda a, b: (b * a @ a, b), (0, 1), True, sparse=True)(
        np.ones(2), 3.0
    )
    assert aux == 3.0 and blocks[1][1].nnz == 0
    close(blocks[0][1].toarray(), [[2.0], [2.0]])
    assert ft.hessian(np.sum, sparse=True)(np.ones(3)).nnz == 0
    assert ft.jacobian(lambda x: 1.0, sparse=True)(np.empty(0)).shape == (1, 0)


def test_bad_input():
    with pytest.raises(ft.NonScalarOutputError):
        ft.hessian(np.sin, sparse=True)(np.ones(3))
    with pytest.raises(ft.LostDerivativeError, match="leave out sparse=True"):
        ft.grad(lambda x: ft.jacobian(np.sin, sparse=True)(x).sum())(np.ones(3))
    with ft.config(max_bytes=10**6), pytest.raises(ft.TapeMemoryError, match="too many entries"):
        ft.jacobian(lambda x: x * np.sum(x), sparse=True)(np.ones(1000))
    assert ft.grad(lambda a: a * ft.jacobian(np.sin, sparse=True)(np.zeros(3)).sum())(2.0) == 3.0
