"""Other people's pure-Python code, imported and called unchanged."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy import polynomial as poly
from scipy import integrate, linalg, optimize, signal, special, stats
from scipy.spatial import distance
from statsmodels.miscmodels.tmodel import TLinearModel

import flattape as ft
from tests.support.checks import by_differences, check_function, close

X = np.array([0.7, 1.3, 2.1, 0.4])
DATA = np.array([0.9, 2.4, 1.1, 3.2, 1.7])
COUNTS = np.array([0, 3, 1, 2, 4])
GRID = np.linspace(0.0, 2.0, 9)


def decay(t, y, rate):
    return -rate * y


def distribution(name, method, n_shapes):
    f = getattr(getattr(stats, name), method)
    return lambda x: f(DATA, *x[1 : 1 + n_shapes], loc=x[3], scale=x[0])


DISTANCES = (
    "braycurtis canberra chebyshev cityblock correlation cosine euclidean jensenshannon sqeuclidean"
)
CALLS = {
    "rosen": optimize.rosen,
    "rosen_der": optimize.rosen_der,
    "rosen_hess": optimize.rosen_hess,
    "newton": lambda x: optimize.newton(lambda r: r**3 - x[1], 1.0, lambda r: 3 * r * r),
    "fixed_point": lambda x: optimize.fixed_point(
        lambda r: np.cos(x[3] * r), 1.0, xtol=1e-14, method="iteration"
    ),
    **{
        f"{name}.{method}": distribution(name, method, n)
        for name, n, methods in [
            ("norm", 0, "logpdf pdf cdf logcdf logsf"),
            *((name, 0, "logpdf") for name in ("expon", "cauchy", "laplace", "logistic")),
            *((name, 0, "logpdf") for name in ("gumbel_r", "rayleigh", "halfnorm")),
            *((name, 1, "logpdf") for name in ("t", "gamma", "lognorm", "weibull_min", "chi2")),
            *((name, 1, "logpdf") for name in ("invgamma", "skewnorm", "invgauss", "genpareto")),
            ("f", 2, "logpdf"),
        ]
        for method in methods.split()
    },
    "beta.logpdf": lambda x: stats.beta.logpdf(DATA / 4, x[0], x[1]),
    "uniform.logpdf": lambda x: stats.uniform.logpdf(DATA, x[3], 2 * x[2]),
    "frozen": lambda x: stats.norm(x[0], x[1]).logpdf(DATA),
    "norm.ppf": lambda x: stats.norm.ppf(x[3], x[0], x[1]),
    "poisson.logpmf": lambda x: stats.poisson.logpmf(COUNTS, x[1]),
    "binom.logpmf": lambda x: stats.binom.logpmf(COUNTS, 5, x[0]),
    "nbinom.logpmf": lambda x: stats.nbinom.logpmf(COUNTS, x[2], x[0]),
    "bernoulli.logpmf": lambda x: stats.bernoulli.logpmf(COUNTS % 2, x[0]),
    "dirichlet.logpdf": lambda x: stats.dirichlet.logpdf([0.1, 0.2, 0.3, 0.4], x),
    "multivariate_normal.logpdf": lambda x: stats.multivariate_normal.logpdf(
        DATA[:2], x[:2], [[x[2], x[3]], [x[3], x[1]]]
    ),
    "multinomial.logpmf": lambda x: stats.multinomial.logpmf(COUNTS[1:], 10, x / x.sum()),
    "entropy": stats.entropy,
    "gmean": stats.gmean,
    "skew": stats.skew,
    "kurtosis": stats.kurtosis,
    "zscore": stats.zscore,
    "trapezoid": lambda x: integrate.trapezoid(np.exp(x[0] * GRID), x[1] * GRID),
    "simpson": lambda x: integrate.simpson(np.exp(x[0] * GRID), x=x[1] * GRID),
    "romb": lambda x: integrate.romb(np.exp(x[0] * GRID), x[1]),
    "cumulative_trapezoid": lambda x: integrate.cumulative_trapezoid(x, x**2, initial=0),
    "cumulative_simpson": lambda x: integrate.cumulative_simpson(x, dx=0.3),
    "fixed_quad": lambda x: integrate.fixed_quad(lambda t: np.sin(x[0] * t), x[3], x[2])[0],
    "solve_ivp": lambda x: integrate.solve_ivp(decay, (0, 1), x[1:], args=(x[0],), rtol=1e-9).y[
        :, -1
    ],
    **{name: partial(getattr(distance, name), DATA[:4]) for name in DISTANCES.split()},
    "minkowski": lambda x: distance.minkowski(x, DATA[:4], 3),
    "mahalanobis": lambda x: distance.mahalanobis(x, DATA[:4], np.diag(x)),
    "seuclidean": lambda x: distance.seuclidean(x, DATA[:4], x),
    "Polynomial": lambda x: (poly.Polynomial(x) ** 2).deriv()(GRID),
    "Chebyshev": lambda x: poly.Chebyshev(x, domain=[0, 2]).integ()(GRID * x[0]),
    "Polynomial.fit": lambda x: poly.Polynomial.fit(DATA[:4], x, 2)(GRID),
    "legval": lambda x: poly.legendre.legval(x[0], x),
    "hermval": lambda x: poly.hermite.hermval(GRID, x),
    "lagvander": lambda x: poly.laguerre.lagvander(x, 3),
    "chebmul": lambda x: poly.chebyshev.chebmul(x, x[:2]),
    "polyfromroots": poly.polynomial.polyfromroots,
    "poly1d": lambda x: np.poly1d(x).deriv()(GRID),
    "block_diag": lambda x: linalg.block_diag(x[0], x.reshape(2, 2)),
    "toeplitz": linalg.toeplitz,
    "circulant": linalg.circulant,
    "detrend": lambda x: signal.detrend(x, type="constant"),
    "softmax": special.softmax,
    "sparse": lambda x: (
        scipy.sparse.csr_matrix(np.tri(4)) * x
        + scipy.sparse.coo_array(np.tri(4)).dot(x) * (x @ scipy.sparse.csc_array(np.tri(4)))
    ),
    "r_": lambda x: np.r_[x[0], 0.0, x[1:], np.c_[x, x**2][:, 1]],
}


@pytest.mark.parametrize("name", CALLS)
def test_against_differences(name):
    f = CALLS[name]
    close(ft.vjp(f, X.copy())[0], f(X.copy()))
    close(ft.jacobian(f)(X.copy()), by_differences(f, X), rtol=1e-6, atol=1e-7)


def test_a_density_that_works_in_complex_numbers_is_refused():
    with pytest.raises(ft.LostDerivativeError, match="complex"):
        ft.jacobian(lambda x: stats.truncnorm.logpdf(DATA, -x[0], 3 * x[1]))(X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.poly1d(x)(GRID),
        lambda x: np.polyval(np.polymul(x, x + 1), GRID),
        lambda x: (poly.Polynomial(x) * poly.Polynomial([1, 2]) + 1)(GRID),
        lambda x: stats.multivariate_normal.logpdf(DATA[:2], cov=np.eye(2) + x.reshape(2, 2)),
        lambda x: stats.multivariate_t.logpdf(DATA[:2], x[:2], (1 + x[2]) * np.eye(2), 4),
        lambda x: stats.matrix_normal.logpdf(X.reshape(2, 2), np.eye(2), (1 + x[2]) * np.eye(2)),
    ],
)
def test_the_usual_starting_point_is_not_special(f):
    check_function(f, np.zeros(4))


@pytest.mark.parametrize(
    "f",
    [
        *(
            partial(getattr(family, method), DATA)
            for family in (stats.skewnorm, stats.genpareto, stats.genextreme)
            for method in ("logpdf", "pdf")
        ),
        lambda a: stats.kappa4.logpdf(DATA / 4, 0.1, a),
        partial(stats.yeojohnson, DATA),
        lambda a: stats.yeojohnson_llf(a, DATA),
        lambda a: stats.boxcox_llf(a, DATA),
    ],
)
def test_a_formula_that_leaves_out_its_parameter_has_its_slope(f):
    close(ft.jacobian(f)(0.0), by_differences(f, np.array(0.0)), rtol=1e-6, atol=2e-7)
    close(ft.jacobian(f)(0.1), by_differences(f, np.array(0.1)), rtol=1e-6)


def test_a_model_whose_compiled_part_keeps_a_view_is_refused():
    model, params = sm.tsa.ARIMA(LEVELS, order=(1, 0, 0)), np.array([0.1, 0.3, 1.0])
    expected = model.loglike(params)
    with pytest.raises(ft.FlattapeError, match=__file__):
        ft.grad(lambda p: np.nansum(model.loglikeobs(p)))(params)
    assert model.loglike(params) == expected


def test_rosen_against_its_own_derivatives():
    close(ft.grad(optimize.rosen)(X), optimize.rosen_der(X))
    close(ft.hvp(optimize.rosen)(X, DATA[:4]), optimize.rosen_hess_prod(X, DATA[:4]))


_rng = np.random.default_rng(0)
EXOG = np.column_stack([np.ones(40), _rng.normal(size=(40, 2))])
EVENTS = _rng.poisson(1.5, 40)
LEVELS = _rng.normal(size=40)
BETA = np.array([0.2, -0.3, 0.1])
MODELS = {
    "Logit": (lambda: sm.Logit(EVENTS > 1, EXOG), BETA),
    "Probit": (lambda: sm.Probit(EVENTS > 1, EXOG), BETA),
    "Poisson": (lambda: sm.Poisson(EVENTS, EXOG), BETA),
    "NegativeBinomial": (lambda: sm.NegativeBinomial(EVENTS, EXOG), np.append(BETA, -0.5)),
    "NegativeBinomialP": (lambda: sm.NegativeBinomialP(EVENTS, EXOG), np.append(BETA, 0.5)),
    "GeneralizedPoisson": (lambda: sm.GeneralizedPoisson(EVENTS, EXOG), np.append(BETA, 0.1)),
    "MNLogit": (lambda: sm.MNLogit(EVENTS % 3, EXOG), np.append(BETA, -BETA)),
    "ZeroInflatedPoisson": (lambda: sm.ZeroInflatedPoisson(EVENTS, EXOG), np.append(-1.0, BETA)),
    "OLS": (lambda: sm.OLS(LEVELS, EXOG), BETA),
    "WLS": (lambda: sm.WLS(LEVELS, EXOG, weights=1.0 + EVENTS), BETA),
    "GLM": (lambda: sm.GLM(EVENTS, EXOG, family=sm.families.Poisson()), BETA),
    "PHReg": (lambda: sm.PHReg(np.exp(LEVELS), EXOG[:, 1:]), BETA[1:]),
    "TLinearModel": (lambda: TLinearModel(LEVELS, EXOG), np.append(BETA, [5.0, 1.1])),
}
WITH_SCORE = {"Logit", "Probit", "Poisson", "NegativeBinomialP", "MNLogit", "GLM", "PHReg"}


@pytest.mark.parametrize("name", MODELS)
def test_likelihoods_of_statsmodels(name):
    make, params = MODELS[name]
    model = make()
    value, gradient = ft.value_and_grad(model.loglike)(params.copy())
    close(value, model.loglike(params.copy()))
    close(gradient, by_differences(model.loglike, params), rtol=1e-7)
    if name in WITH_SCORE:
        close(gradient, model.score(params), rtol=1e-10)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: integrate.quad(lambda t: np.sin(x[0] * t), 0, 1)[0],
        lambda x: integrate.odeint(lambda y, t: -x[0] * y, 1.0, GRID)[-1],
        lambda x: optimize.brentq(lambda r: r**3 - x[1], 0, 2),
        lambda x: distance.cdist(x[None], DATA[None, :4]),
        lambda x: signal.lfilter(x[:2], [1.0, 0.5], DATA),
    ],
)
def test_compiled_routines_are_refused(f):
    with pytest.raises(ft.FlattapeError, match=rf"(?s){__file__}.*custom_vjp"):
        ft.jacobian(f)(X)
