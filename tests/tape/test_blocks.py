"""Blocks on the tape: their size, their lifetime, and the sweeps across them."""

import gc
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import flattape as ft
import matrices
from tests.support.checks import check_function, close

N = 80
RNG = np.random.default_rng(0)
A, V = RNG.normal(size=(N, N)) / N**0.5, RNG.normal(size=N)


def test_a_large_product_has_nodes_and_no_edges():
    with ft.Tape() as t:
        a, b = t.var(A), t.var(A.T.copy())
        c = a @ b.T
        assert (t.n_blocks, t.n_nodes, t.n_edges) == (1, 1 + 3 * N * N, 0)
        assert 0 < t.nbytes - 20 * t.n_nodes < 2000  # the operands are read from the tape
        t.backward(c[2, 3])
    close(t.adjoint(a), np.outer(np.arange(N) == 2, A[:, 3]))
    assert t.adjoint(c).sum() == 1.0


def test_a_small_product_has_edges_and_no_block():
    with ft.Tape() as t:
        A[:3, :3] @ t.var(A[:3, :3])
        assert (t.n_blocks, t.n_edges) == (0, 27)
        assert t.nbytes == 20 * t.n_nodes + 12 * t.n_edges


def test_a_passive_operand_has_no_nodes_and_is_copied_once():
    with ft.Tape() as t:
        x = t.var(V)
        for _ in range(10):
            x = A.T @ x
        assert t.n_nodes == 1 + 11 * N
        assert A.nbytes < t.nbytes - 20 * t.n_nodes < 1.5 * A.nbytes


def test_passive_entries_keep_a_zero_adjoint():
    with ft.Tape() as t:
        x = np.where(V > 0, t.var(V), 1.0)
        t.backward(np.sum(A @ x))
    close(t.adjoint(x), np.where(V > 0, A.sum(axis=0), 0.0))


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, scipy.sparse.csr_array])
def test_later_writes_do_not_reach_a_block(form):
    def f(x):
        matrix = form(A.copy())
        first = matrix @ x
        matrix *= 2.0
        y = matrix @ first
        matrix *= 0.0
        first[:] = x[:] = 7.0
        return y

    close(ft.jacobian(f)(V.copy()), 2 * A @ A, atol=1e-14)


def test_writes_to_a_result_or_to_an_outer_operand_do_not_reach_a_block():
    def f(a):
        def inner(v):
            copy = a + 3 * np.eye(4)
            x = np.linalg.solve(copy, v * a[0])
            total = np.sum(x**2)
            x[:], copy[:] = 0.0, 0.0
            return total

        return ft.grad(inner)(V[:4])

    check_function(f, A[:4, :4].copy())


def test_saved_bytes_count_against_the_limit():
    def f(x):
        for k in range(10):
            x = (A + k) @ x
        return x[0]

    with ft.config(max_bytes=5 * A.nbytes), pytest.raises(ft.TapeMemoryError, match="blocks"):
        ft.grad(f)(V)
    with ft.config(max_bytes=12 * A.nbytes):
        assert np.isfinite(ft.grad(f)(V)).all()


def test_a_tape_with_blocks_never_exceeds_its_limit():
    limit = 200_000
    with ft.Tape(max_bytes=limit) as t, pytest.raises(ft.TapeMemoryError):
        x = t.var(V)
        while t.nbytes <= limit:
            x = np.sin(A @ x) + x
    assert 0.9 * limit < t.nbytes <= limit


def test_what_blocks_hold_is_freed_with_the_tape():
    big, leaked = np.ones((1000, 1000)), []

    def f(x):
        leaked.append(big @ x)
        return leaked[-1][0]

    ft.grad(f)(big[0])
    gc.disable()
    tracemalloc.start()
    try:
        ft.grad(f)(big[0])
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert now < 0.1 * big.nbytes < big.nbytes < peak


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("outputs", [40, 2 * N])
def test_lanes_cross_blocks_in_both_directions(index_dtype, outputs):
    def f(x):
        hidden = np.tanh(A @ (2 * x))
        return np.concatenate([A @ (A @ hidden), hidden])[:outputs]

    hidden = 2 * A / np.cosh(A @ (2 * V))[:, None] ** 2
    with ft.config(index_dtype=index_dtype):
        close(ft.jacobian(f)(V), np.vstack([A @ A @ hidden, hidden])[:outputs], atol=1e-13)


def test_backward_from_the_middle_of_a_tape_and_again():
    with ft.Tape() as t:
        x = t.var(V)
        y = A @ x
        z = A @ (y * y)
        t.backward(y[5])
        close(t.adjoint(x), A[5])
        t.backward(z[0])
        close(t.adjoint(x), 2 * (A[0] * (A @ V)) @ A, atol=1e-14)


def test_a_traced_adjoint_whose_value_is_zero_is_not_skipped():
    target = A @ V
    hessian = ft.jacobian(ft.grad(lambda x: 0.5 * np.sum((A @ x - target) ** 2)))
    close(hessian(V), A.T @ A, atol=1e-13)
    stack = np.stack([A[:3, :3], A[3:6, :3]])
    inverse = np.linalg.inv(stack)
    _, pullback = ft.vjp(lambda b: np.linalg.solve(stack, b), V[:3])
    close(ft.jacobian(lambda w: pullback(w)[0])(np.zeros((2, 3))), inverse.transpose(2, 0, 1))


def test_a_model_of_40000_variables_has_a_small_tape():
    assert matrices.tape_bytes(matrices.factor_model, *matrices.factor_model_data(200)) < 30e6


@pytest.mark.parametrize("program", matrices.PROGRAMS, ids=lambda program: program[1].__name__)
def test_the_benchmark_programs(program):
    _, f, _, make_data, _, _ = program
    (first, *others), data = make_data(6)
    check_function(lambda x: f(x, *others, *data), first)


@pytest.mark.parametrize("other", [(), (1,), (4,), (3, 1), (2, 1, 1), (2, 1, 4), (2, 1, 1, 1)])
def test_elementwise_operations_that_broadcast_a_run(other):
    def f(x):
        small = (2.0 + x.ravel()[: int(np.prod(other))]).reshape(other)[()]
        data = A[0, :24].reshape(2, 3, 4)
        return x * small + small / (2.0 + x) + small**x + small * data + x * np.full(other, 3.0)

    check_function(f, A[1, :24].reshape(2, 3, 4).copy())
