"""Ill-conditioned matrix problems, in both modes, against references of higher precision.

A backward-stable derivative loses about as many digits as the condition number has. One that
multiplies by an inverse, or squares the condition number, loses up to twice as many.
"""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as nl

import flattape as ft
from flattape import stats
from tests.support.checks import close

EPSILON = np.finfo(float).eps
DIGITS, STEP = 100, mp.mpf("1e-30")


def check_slope(f, at, expected, rtol):
    close(ft.grad(f)(at), expected, rtol)
    close(ft.jvp(f, (at,), (1.0,))[1], expected, rtol)


def exact_slope(f, at=0.0):
    with mp.workdps(DIGITS):
        return float((f(at + STEP) - f(at - STEP)) / (2 * STEP))


def exact(array):
    return mp.matrix(array.tolist())


# Gaussian-process likelihoods


def half_log(diagonal):
    return 0.5 * np.sum(np.log(np.abs(diagonal)))


def by_cho_solve(k, y):
    factor = sl.cho_factor(k)
    return 0.5 * y @ sl.cho_solve(factor, y) + 2 * half_log(np.diag(factor[0]))


def by_solve_triangular(k, y):
    factor = nl.cholesky(k)
    whitened = sl.solve_triangular(factor, np.outer(y, np.full(16, 0.25)), lower=True)
    return 0.5 * np.sum(whitened**2) + 2 * half_log(np.diag(factor))


def by_a_stack(k, y):
    factor = nl.cholesky(k[None])[0]
    return 0.5 * y @ sl.cho_solve((factor, True), y) + 2 * half_log(np.diag(factor))


def by_solve(k, y):
    return 0.5 * y @ nl.solve(k, y) + 0.5 * nl.slogdet(k)[1]


def by_lu(k, y):
    lu = sl.lu_factor(k)
    return 0.5 * y @ sl.lu_solve(lu, y) + half_log(np.diag(lu[0]))


def by_qr(k, y):
    q, r = nl.qr(k)
    return 0.5 * y @ sl.solve_triangular(r, y @ q) + half_log(np.diag(r))


def by_spectra(k, y):
    logarithm = half_log(nl.eigvalsh(k)) + half_log(nl.svdvals(k))
    return 0.5 * y @ sl.solve(k, y, assume_a="pos") + 0.5 * logarithm


def by_bands(k, y):
    bands = np.stack([np.append(np.diagonal(k, -i), np.zeros(i)) for i in range(len(k))])
    return 0.5 * y @ sl.solveh_banded(bands, y, lower=True) + 0.5 * nl.slogdet(k)[1]


def by_lstsq(k, y):
    return 0.5 * y @ nl.lstsq(k, y, rcond=1e-17)[0] + 0.5 * nl.slogdet(k)[1]


def by_the_density(k, y):
    return -stats.multivariate_normal_logpdf(y, cov=k)


@cache
def slope_of_the_likelihood(size, jitter):
    """By a complex step through Cholesky's algorithm, in extended precision."""
    x = np.linspace(0.0, 5.0, size)
    y, length = np.sin(x).astype(np.clongdouble), np.clongdouble(1 + 1e-40j)
    k, total = np.exp(-0.5 * ((x[:, None] - x.astype(np.longdouble)) / length) ** 2), 0.0
    k += jitter * np.eye(size)
    for j in range(size):
        column = k[j:, j] / np.sqrt(k[j, j])
        whitened = y[j] / column[0]
        k[j:, j:] -= np.outer(column, column)
        y[j:] -= whitened * column
        total += 0.5 * whitened**2 + np.log(column[0])
    return float(total.imag * 1e40)


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
@pytest.mark.parametrize(
    "likelihood",
    [by_cho_solve, by_solve_triangular, by_a_stack, by_solve, by_lu, by_qr, by_spectra, by_bands,
     by_lstsq, by_the_density],
)  # fmt: skip
@pytest.mark.parametrize("jitter", [1e-10, 1e-12])
@pytest.mark.parametrize("size", [16, 50, 200])
def test_a_gaussian_process_with_little_noise(likelihood, jitter, size):
    x = np.linspace(0.0, 5.0, size)

    def f(length):
        kernel = np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + jitter * np.eye(size)
        return likelihood(kernel, np.sin(x))

    check_slope(f, 1.0, slope_of_the_likelihood(size, jitter), rtol=10 * EPSILON / jitter)


# Small problems, which may take edges

HILBERT = sl.hilbert(8)  # its condition number is 1.5e10
SMOOTH = HILBERT @ np.ones(8)


@pytest.mark.parametrize(
    "solve",
    [
        nl.solve,
        sl.solve,
        lambda a, b: sl.solve(a.T, b, transposed=True),
        lambda a, b: sl.lu_solve(sl.lu_factor(a), b),
        lambda a, b: sl.cho_solve(sl.cho_factor(a), b),
        lambda a, b: nl.lstsq(a, b)[0],
    ],
)
def test_a_well_determined_function_of_an_ill_determined_solution(solve):
    change = np.outer(np.arange(8.0), np.arange(8.0))

    def reference(s):
        a = exact(HILBERT) + s * exact(change)
        return (exact(SMOOTH).T * mp.lu_solve(a, exact(SMOOTH)))[0]

    def f(s):
        return SMOOTH @ solve(HILBERT + s * change, SMOOTH)

    check_slope(f, 0.0, exact_slope(reference), rtol=1e-9)


@pytest.mark.parametrize(
    ("f", "reference"),
    [
        (lambda a: nl.inv(a)[2, 5], lambda a: (a**-1)[2, 5]),
        (lambda a: nl.pinv(a)[2, 5], lambda a: (a**-1)[2, 5]),
        (nl.det, mp.det),
        (lambda a: nl.eigh(a)[1][3, 0] ** 2, lambda a: mp.eigsy(a)[1][3, 0] ** 2),
        (lambda a: nl.svd(a)[0][3, 7] ** 2, lambda a: mp.svd_r(a)[0][3, 7] ** 2),
        (lambda a: nl.qr(a)[0][3, 6] ** 2, lambda a: mp.qr(a)[0][3, 6] ** 2),
        (lambda a: nl.cholesky(a)[7, 6], lambda a: mp.cholesky(a)[7, 6]),
    ],
)
def test_factors_of_a_hilbert_matrix(f, reference):
    change = np.cos(np.outer(np.arange(8.0), np.arange(8.0)))
    expected = exact_slope(lambda s: reference(exact(HILBERT) + s * exact(change)))
    check_slope(lambda s: f(HILBERT + s * change), 0.0, expected, EPSILON * nl.cond(HILBERT))


@pytest.mark.parametrize(
    "fit",
    [
        lambda a, y: nl.lstsq(a, y)[0],
        lambda a, y: sl.lstsq(a, y)[0],
        lambda a, y: nl.pinv(a) @ y,
        lambda a, y: y @ sl.pinv(a.T),
    ],
)
def test_least_squares_with_badly_scaled_columns(fit):
    t = np.linspace(0.0, 10.0, 30)

    def reference(s):
        a = mp.matrix([[(x + s * x * x) ** k for k in range(10, -1, -1)] for x in t.tolist()])
        return mp.lu_solve(a.T * a, a.T * exact(np.sin(t)))[9]

    def f(s):
        return fit(np.vander(t + s * t * t, 11), np.sin(t))[9]

    check_slope(f, 0.0, exact_slope(reference), rtol=1e-6)


@pytest.mark.parametrize("shape", [(5, 7), (7, 5)])
def test_least_squares_of_deficient_rank_with_a_wide_spectrum(shape):
    """The rows of `right` span those of the matrix, so its pseudo-inverse has a closed form."""
    rng = np.random.default_rng(0)
    left, change = rng.normal(size=(2, shape[0], 3)) * [1.0, 1e-4, 1e-8]
    right, y = rng.normal(size=(3, shape[1])), rng.normal(size=shape[0])

    def reference(s):
        c, r = exact(left) + s * exact(change), exact(right)
        return (r.T * (r * r.T) ** -1 * (c.T * c) ** -1 * c.T * exact(y))[0]

    def f(s):
        return nl.lstsq((left + s * change) @ right, y, rcond=1e-12)[0][0]

    check_slope(f, 0.0, exact_slope(reference), rtol=1e-6)


@pytest.mark.parametrize("rates", [(0.3, 0.8, 0.1 + 0.2), (0.3, 0.1 + 0.2, 0.3 + 1e-13)])
@pytest.mark.parametrize("is_lower", [True, False])
def test_a_decay_chain_whose_rates_nearly_coincide(rates, is_lower):
    def generator(k0, k1, k2):
        return [[-k0, 0, 0], [k0, -k1, 0], [0, k1, -k2]]

    def f(k):
        a = 24 * np.array(generator(*k))
        return sl.expm(a)[2, 0] if is_lower else sl.expm(a.T)[0, 2]

    def expected(*which):
        def reference(*k):
            return mp.expm(24 * mp.matrix(generator(*k)))[2, 0]

        with mp.workdps(40):
            return float(mp.diff(reference, rates, [which.count(i) for i in range(3)]))

    k, axes = np.array(rates), np.eye(3)
    close(ft.grad(f)(k), [expected(i) for i in range(3)], 1e-11)
    close([ft.jvp(f, (k,), (v,))[1] for v in axes], [expected(i) for i in range(3)], 1e-11)
    close(ft.hvp(f)(k, axes[0]), [expected(0, i) for i in range(3)], 1e-11)
    third = ft.grad(ft.grad(ft.grad(lambda s: f(k + s * axes[2]))))(0.0)
    close(third, expected(2, 2, 2), 1e-11)
