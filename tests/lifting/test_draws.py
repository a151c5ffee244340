"""Random draws in Python code: the plain call's values, and the slopes of their distributions."""

import random

import numpy as np
import pytest
from scipy import special, stats

import flattape as ft
from tests.support.checks import close

P = np.array([0.7, 2.5])


def quantile_slopes(distribution, p, draws):
    """Differences of the quantile function, at the draws' own quantiles."""
    u, steps = distribution(p).cdf(draws), 1e-5 * np.eye(len(p))
    return (
        np.stack([distribution(p + h).ppf(u) - distribution(p - h).ppf(u) for h in steps], -1)
        / 2e-5
    )


DRAWS = {
    "standard_gamma": (lambda g, p: g.standard_gamma(p[0], 5), lambda p: stats.gamma(p[0])),
    "shape_of_1": (lambda g, p: g.gamma(p[0] / P[0]), lambda p: stats.gamma(p[0] / P[0])),
    "gamma": (lambda g, p: g.gamma(*p, size=(2, 2)), lambda p: stats.gamma(p[0], scale=p[1])),
    "scales": (lambda g, p: g.gamma(3, scale=p), lambda p: stats.gamma(3, scale=p)),
    "broadcast": (lambda g, p: g.gamma(p[:, None], p), lambda p: stats.gamma(p[:, None], 0, p)),
    "chisquare": (lambda g, p: g.chisquare(df=p), stats.chi2),
    "standard_t": (lambda g, p: g.standard_t(p[1], 4), lambda p: stats.t(p[1])),
    "beta": (lambda g, p: g.beta(p[0], b=p[1], size=4), lambda p: stats.beta(*p)),
    "small_beta": (lambda g, p: g.beta([p[0], 0.9], 0.8), lambda p: stats.beta([p[0], 0.9], 0.8)),
    "f": (lambda g, p: g.f(*p), lambda p: stats.f(*p)),
    "scipy_gamma": (
        lambda g, p: stats.gamma.rvs(p[0], 1.0, p[1], 3, random_state=g),
        lambda p: stats.gamma(p[0], 1.0, p[1]),
    ),
    "scipy_beta": (lambda g, p: stats.beta(*p).rvs(3, g), lambda p: stats.beta(*p)),
    "scipy_chi": (lambda g, p: stats.chi.rvs(p[1], random_state=g), lambda p: stats.chi(p[1])),
}


def global_generator(seed):
    np.random.seed(seed)
    return np.random


def check_draw(draw, distribution, make):
    ours, theirs = make(1), None
    value, following = ft.vjp(lambda p: draw(ours, p), P)[0], ours.random()
    wanted = draw(theirs := make(1), P)
    assert np.array_equal(value, wanted) and following == theirs.random()
    found = ft.jacobian(lambda p: draw(make(1), p))(P)
    close(found, quantile_slopes(distribution, P, wanted), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_moves_with_its_quantile(name, make):
    check_draw(*DRAWS[name], make)


def test_the_global_generators_and_the_standard_library():
    check_draw(*DRAWS["gamma"], global_generator)
    check_draw(lambda g, p: g.gammavariate(*p), DRAWS["gamma"][1], random.Random)
    check_draw(lambda g, p: g.betavariate(*p), DRAWS["beta"][1], lambda s: random.seed(s) or random)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("alpha", [[0.7, 2.5, 1.0], [0.05, 0.08, 0.09]])
def test_dirichlet_draws_have_the_slopes_of_their_moments(alpha, make):
    def moments(alpha):
        x = make(0).dirichlet(alpha, 20_000)
        return np.append(np.mean(x, axis=0), np.mean(x[:, 0] * x[:, 1]))

    def exact(alpha):
        total = np.sum(alpha)
        return np.append(alpha / total, alpha[0] * alpha[1] / total / (total + 1))

    alpha = np.array(alpha)
    assert np.array_equal(ft.vjp(moments, alpha)[0], moments(alpha))
    wanted = ft.jacobian(exact)(alpha)
    close(ft.jacobian(moments)(alpha), wanted, rtol=0.03, atol=0.01 * wanted.max())  # the noise


def test_the_mean_logarithm_of_draws_with_a_small_shape():
    slope = ft.grad(lambda a: np.mean(np.log(np.random.default_rng(0).gamma(a, size=20_000))))
    close(slope(0.05), special.polygamma(1, 0.05), rtol=0.03)


def test_second_derivatives_are_right_in_the_scale_and_refused_in_the_shape():
    def draw(shape, scale):
        return np.random.default_rng(0).gamma(shape, scale)

    close(ft.hessian(lambda scale: draw(2.0, scale) ** 2)(3.0), 2 * draw(2.0, 1.0) ** 2)
    for i in range(2):
        close(ft.grad(ft.grad(draw, i), 1 - i)(2.0, 3.0), ft.grad(draw)(2.0, 1.0))
    for second in (
        lambda: ft.hessian(draw)(2.0, 3.0),
        lambda: ft.hvp(lambda p: np.random.dirichlet(p)[0])(P, P),
        lambda: ft.grad(ft.grad(lambda a, b: np.random.beta(a, b)), 1)(2.0, 3.0),
    ):
        with pytest.raises(ft.NoRuleError, match="second derivative"):
            second()


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
def test_jit_and_vmap_keep_the_slopes():
    gradient = ft.grad(lambda a: np.random.default_rng(0).gamma(a))
    wanted = [gradient(a) for a in P]
    close(ft.vmap(gradient)(P), wanted)
    close(list(map(ft.jit(gradient), P)), wanted)


REFUSED = [
    lambda p: np.random.poisson(p),
    lambda p: np.random.default_rng(0).binomial(5, p=p),
    lambda p: np.random.default_rng(0).choice(2, p=[p, 1 - p]),
    lambda p: np.random.multinomial(3, np.array([p, 1 - p]))[0],
    lambda p: np.random.wald(p, 1.0),
    lambda p: np.random.vonmises(0.0, p),
    lambda p: np.random.noncentral_chisquare(0.5, p),
    lambda p: random.vonmisesvariate(0.0, p),
    lambda p: random.choices([1.0, 2.0], {"a": p, "b": 1.0}.values())[0],
    lambda p: random.choices([1.0, 2.0], cum_weights=np.array([p, 1.0]))[0],
    lambda p: stats.poisson(p).rvs(),
    lambda p: stats.boltzmann.rvs(p, 9),
    lambda p: stats.geninvgauss.rvs(1.0, b=p),
    lambda p: stats.argus.rvs(p),
    lambda p: stats.vonmises_fisher(np.eye(4)[0], p).rvs()[0, 0],
    lambda p: np.random.default_rng(0).standard_gamma(p, dtype=np.float32),
    lambda p: np.random.default_rng(0).standard_gamma(p, out=np.empty(1))[0],
]
if hasattr(random, "binomialvariate"):
    REFUSED.append(lambda p: random.binomialvariate(5, p))


@pytest.mark.parametrize("draw", REFUSED)
def test_a_draw_without_a_slope_is_refused_and_the_fix_works(draw):
    with pytest.raises(ft.FlattapeError, match="stop_gradient") as caught:
        ft.grad(lambda p: p * draw(p))(0.4)
    assert __file__ in str(caught.value)
    value, slope = ft.value_and_grad(lambda p: p * draw(ft.stop_gradient(p)))(0.4)
    close(0.4 * slope, value, rtol=1e-6)


def test_what_is_smooth_in_such_draws_is_not_refused():
    assert ft.grad(lambda mu: random.Random(0).vonmisesvariate(mu, 2.0))(1.0) == 1.0
    assert ft.grad(lambda x: random.choices([x, 2 * x], [0.0, 1.0])[0])(1.0) == 2.0
    picks = np.random.default_rng(0).choice(2, 9, p=[0.3, 0.7])
    found = ft.jacobian(lambda x: np.random.default_rng(0).choice(x, 9, p=[0.3, 0.7]))(P)
    close(found, np.eye(2)[picks])


def test_a_bad_parameter_raises_as_in_the_plain_call():
    for draw in (lambda p: np.random.gamma(1.0, p), np.random.chisquare):
        with pytest.raises(ValueError, match="<"):
            ft.grad(lambda p, draw=draw: draw(p))(-1.0)
