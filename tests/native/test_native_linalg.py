"""BLAS and LAPACK in compiled code: loops for small matrices, and eager code's blocks for large."""

import numpy as np
import pytest
from numba import njit

import flattape as ft
from tests.support.checks import by_differences, close

SMALL, LARGE = 3, 60


def products(a, b):
    out = np.empty(len(b))
    np.dot(a.T, b, out)
    return np.sin(a @ a.T).sum() + np.dot(b, a).dot(out) + np.vdot(b, a @ b)


def solves(a, b):
    return np.linalg.solve(a, b)[0] + np.linalg.solve(a.T, a * a)[1, 0] + np.linalg.inv(a)[0, 1]


def determinants(a, b):
    sign, logarithm = np.linalg.slogdet(-a)
    return np.linalg.det(a) + sign * logarithm


def cholesky(a, b):
    return np.sum(np.linalg.cholesky(a) * b)  # it reads the lower triangle alone


def symmetric(a, b):
    values, vectors = np.linalg.eigh(a)
    return np.sum((vectors * np.exp(values)) @ vectors.T * b) + np.linalg.eigvalsh(a)[0]


def norms(a, b):
    return np.linalg.norm(b) + np.linalg.norm(a) * np.linalg.norm(b, 1) + np.linalg.norm(a, 2)


def rectangular(a, b):
    tall = np.ascontiguousarray(a[:, :2])
    u, s, vt = np.linalg.svd(tall, False)
    fit = np.linalg.lstsq(tall, b)
    rest = np.abs(np.linalg.qr(tall)[1]).sum() + np.linalg.pinv(tall)[1, 0]
    return np.sum((u * s**2) @ vt) + fit[0][0] + fit[1][0] + rest


def operands(n):
    rng = np.random.default_rng(n)
    return np.eye(n) + rng.normal(size=(n, n)) / (4 * np.sqrt(n)), rng.normal(size=n)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [products, solves, determinants, cholesky, symmetric, norms, rectangular]
)
def test_against_eager_code(f):
    compiled = njit(f)
    for n in (SMALL, LARGE):
        a, b = operands(n)
        value, gradients = ft.value_and_grad(compiled, (0, 1))(a, b)
        close(value, f(a, b), rtol=1e-11)
        for got, expected in zip(gradients, ft.grad(f, (0, 1))(a, b), strict=True):
            close(got, expected, rtol=1e-8, atol=1e-10)
        close(ft.jvp(compiled, (a, b), (a.T, b))[1], ft.jvp(f, (a, b), (a.T, b))[1], rtol=1e-8)


@pytest.mark.slow
def test_second_derivatives():
    def f(a, b):
        return np.linalg.solve(a @ a, b)[0] + np.linalg.eigh(a)[1][0, 0] ** 2

    compiled = njit(f)
    for n in (SMALL, LARGE):
        a, b = operands(n)
        close(ft.hvp(compiled)(a, a.T, b), ft.hvp(f)(a, a.T, b), rtol=1e-8, atol=1e-10)


def test_a_large_product_is_one_block_and_a_passive_one_is_none():
    f = njit(lambda a, c: a @ (c @ c))
    a, _ = operands(200)
    with ft.Tape() as tape:
        x = tape.var(a)
        y = f(x, a)
        assert (tape.n_blocks, tape.n_edges, tape.n_nodes) == (1, 0, 1 + 2 * a.size)
        tape.backward(y[0, 1])
    close(tape.adjoint(x)[0], (a @ a)[:, 1])


def test_errors_are_numbas_and_can_be_caught():
    @njit
    def f(a):
        try:
            return np.linalg.cholesky(a)[0, 0]
        except Exception:
            return a[0, 0]

    assert [ft.grad(f)(np.eye(2) * s)[0, 0] for s in (4.0, -1.0)] == [0.25, 1.0]
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        ft.grad(njit(lambda a: np.linalg.inv(a)[0, 0]))(np.zeros((2, 2)))
    with pytest.raises(ValueError, match="incompatible array sizes"):
        ft.grad(njit(lambda a: (a @ a).sum()))(np.zeros((2, 3)))


def test_a_block_that_fails_leaves_the_next_call_working():
    f = ft.grad(njit(lambda a: np.linalg.eigh(a)[1][0, 0] ** 2))
    with pytest.raises(ft.NoRuleError, match="repeated"):
        f(np.eye(2))
    assert np.isfinite(f(np.array([[1.0, 0.3], [0.3, 2.0]]))).all()


@pytest.mark.slow
def test_complex_matrices():
    @njit
    def f(x):
        a = np.eye(3) + 0.2 * x.reshape(3, 3) * (1 + 2j) + 0.1j
        solution = np.linalg.solve(a @ a, a[0])
        return abs(np.vdot(solution, a[1]) + np.linalg.det(a)) + np.linalg.norm(solution)

    x = operands(3)[0].ravel()
    close(ft.grad(f)(x), by_differences(f, x), rtol=1e-7)


def test_the_length_at_zero_and_in_the_tails():
    f = ft.value_and_grad(njit(lambda x: np.linalg.norm(x)))
    close(f(np.zeros(2))[1], [0, 0])
    for scale in (1e-200, 1e200):
        value, gradient = f(np.array([3.0, 4.0]) * scale)
        close([value / scale, *gradient], [5, 0.6, 0.8])
