"""`flattape.stats` inside `@njit` code, against its Python self."""

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape import stats
from tests.stats.test_stats import UNIVARIATE, extreme_points
from tests.support.checks import close

X = np.array([0.4, 1.5, 2.0, 0.7])
DATA, COUNTS = np.array([[0.2, 0.5, 0.9], [0.3, 0.1, 0.6]]), np.array([0, 1, 3])


def continuous(x):
    return (
        stats.norm_logpdf(DATA, x[:3], x[3])
        + stats.norm_logpdf(x)
        + stats.lognorm_logpdf(DATA, x[0], scale=x[1])
        + stats.t_logpdf(x, x[2], 1, x[3])
        + stats.gamma_logpdf(x[0], x[1], scale=x[2])
        + stats.beta_logpdf(DATA, x[1], x[2])
        + stats.expon_logpdf(DATA, scale=x[:3])
    )


def discrete(x):
    return (
        stats.poisson_logpmf(COUNTS, x[:3])
        + stats.bernoulli_logit_logpmf(COUNTS > 0, x[1])
        + stats.binom_logpmf(COUNTS, 5, x[0])
        + stats.nbinom_logpmf(COUNTS, x[1], x[3])
    )


def shares(x):
    points = DATA / (x[2] + x[3])
    return (
        stats.categorical_logit_logpmf(COUNTS, x)
        + stats.categorical_logit_logpmf(1, DATA * x[:3])
        + stats.dirichlet_logpdf(x / x.sum(), x * x)
        + stats.dirichlet_logpdf(points, x[:3])
    )


def multivariate(x):
    cov = np.outer(x[:3], x[:3]) + np.eye(3) * x[3]
    return (
        stats.multivariate_normal_logpdf(DATA, x[:3], cov)
        + stats.multivariate_normal_logpdf(x[:3], cholesky=cov)
        + stats.multivariate_normal_logpdf(DATA, cov=x[1:])
    )


def outcome(f, x):
    """The value, also under a gradient; or 0 if the arguments are refused."""
    try:
        with np.errstate(all="ignore"):
            value, gradient = ft.value_and_grad(f)(x)
            assert np.isnan(gradient).any() or not np.isnan(value)
            return [f(x), value]
    except ft.ArgumentError:
        return [0.0, 0.0]


@pytest.mark.slow
@pytest.mark.parametrize("f", [continuous, discrete, shares, multivariate])
def test_values_and_gradients(f):
    compiled = njit(f)
    value, gradient = ft.value_and_grad(compiled)(X)
    close([compiled(X), value], [f(X)] * 2)
    close(gradient, ft.grad(f)(X), rtol=1e-11)
    for far_out in (np.inf, np.nan, 0.0):
        for x in (np.where(np.arange(4) == i, far_out, X) for i in range(4)):
            np.testing.assert_allclose(outcome(compiled, x), outcome(f, x), rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNIVARIATE)
def test_extreme_arguments(name):
    density = getattr(stats, name)
    compiled = njit(lambda point: density(*point))
    for point in extreme_points(name):
        expected = density(*point)
        np.testing.assert_allclose(
            compiled(tuple(point)), expected, 1e-12, 1e-15, err_msg=str(point)
        )


def test_second_derivatives():
    def f(x):
        return stats.gamma_logpdf(x[:2], x[2], scale=x[3]) + stats.t_logpdf(DATA, x[0], x[:3])

    close(ft.hvp(njit(f))(X, X[::-1]), ft.hvp(f)(X, X[::-1]), rtol=1e-11)


def test_one_edge_for_each_parameter_however_many_points():
    f = njit(lambda data, loc, scale: stats.norm_logpdf(data, loc, scale))
    with ft.Tape() as tape:
        f(np.linspace(0, 1, 100_000), tape.var(0.0), tape.var(2.0))
    assert (tape.n_nodes, tape.n_edges) == (4, 2)


@pytest.mark.slow
def test_bad_arguments_raise_pythons_errors():
    f = njit(lambda x, k: stats.poisson_logpmf(k, x))
    for call in (f, ft.grad(f)):
        assert np.isnan(call(np.array([1.0, -1.0]), np.ones(2))).all()
        with pytest.raises(ft.ArgumentError, match="do not broadcast"):
            call(X, np.ones(3))
    assert ft.value_and_grad(f)(X, -np.ones(4))[0] == -np.inf
    with pytest.raises(ft.NoRuleError, match="the count k of poisson_logpmf"):
        ft.grad(f, 1)(X, np.ones(4))
    with pytest.raises(ft.ArgumentError, match="must be positive definite"):
        njit(lambda cov: stats.multivariate_normal_logpdf(X, None, cov))(-np.eye(4))
