"""Random draws in compiled code: the plain call's values, and the slopes of their distributions."""

import random

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape_kernels.cpu import draws
from tests.support.checks import close

POINTS = [np.array(p) for p in ([0.7, 0.9], [1.0, 2.0], [4.0, 30.0])]


def of_a_generator(p, g):
    return np.array(
        [
            g.standard_gamma(p[0]),
            g.gamma(p[0], p[1], 2)[1],
            g.beta(p[0], b=p[1]),
            g.chisquare(p[1]),
            g.f(p[0], p[1]),
            g.standard_t(p[1]),
        ]
    )


@pytest.mark.slow
def test_a_generator_gives_what_it_does_in_python():
    compiled = njit(of_a_generator)
    for p in POINTS:
        ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
        assert np.array_equal(ft.vjp(lambda p, g=ours: compiled(p, g), p)[0], compiled(p, theirs))
        assert ours.random() == theirs.random()
        close(*(ft.jacobian(f)(p, np.random.default_rng(1)) for f in (compiled, of_a_generator)))


@njit
def of_the_global_states(p):
    np.random.seed(2)
    random.seed(2)
    a, b = p
    gammas = np.random.gamma(a, b, 2)[1], random.gammavariate(a, b)
    betas = np.random.beta(a, b), random.betavariate(a, b)
    others = np.random.standard_gamma(a), np.random.chisquare(a), np.random.standard_t(a)
    return np.array([*(gammas + betas + others), np.random.f(a, b), np.random.random()])


@pytest.mark.slow
@pytest.mark.parametrize("p", POINTS)
def test_each_global_sampler_has_the_slopes_of_its_quantile(p):
    x, (a, b) = of_the_global_states(p), p
    assert np.array_equal(ft.vjp(of_the_global_states, p)[0], x)
    wanted = [[b * draws.slope(draws.GAMMA, y / b, a, a), y / b] for y in x[:2]]
    wanted += [[draws.slope(kind, y, a, b) for kind in draws.BETA] for y in x[2:4]]
    kinds = draws.GAMMA, draws.CHI_SQUARE, draws.STUDENT
    wanted += [[draws.slope(kind, y, a, a), 0] for kind, y in zip(kinds, x[4:7], strict=True)]
    wanted += [[draws.slope(kind, x[7], a, b) for kind in draws.F], [0, 0]]
    close(ft.jacobian(of_the_global_states)(p), wanted)


@njit
def mean_gamma(shape, scale):
    np.random.seed(0)
    total = 0.0
    for _ in range(20_000):
        total += np.random.gamma(shape, scale)
    return total / 20_000


def test_the_mean_of_gamma_draws():
    for shape in (0.3, 1.0, 50.0):
        close(ft.grad(mean_gamma, (0, 1))(shape, 2.0), [2.0, shape], rtol=0.04)


@pytest.mark.slow
def test_second_derivatives_are_right_in_the_scale_and_refused_in_the_shape():
    assert ft.hessian(mean_gamma, 1)(2.0, 3.0) == 0.0
    close(ft.grad(ft.grad(mean_gamma), 1)(2.0, 3.0), ft.grad(mean_gamma)(2.0, 1.0), rtol=1e-10)
    with pytest.raises(ft.NoRuleError, match="second derivative"):
        ft.hessian(mean_gamma)(2.0, 3.0)
    with pytest.raises(ft.NoRuleError, match="second derivative"):
        ft.hvp(njit(lambda p: np.random.gamma(p[0], 1.0)))(POINTS[0], POINTS[0])


@pytest.mark.slow
def test_draws_that_are_built_on_gamma_draws():
    @njit
    def means(p):
        np.random.seed(0)
        share = np.random.dirichlet(p, 40_000)[:, 0].mean()
        return np.array([share, np.random.noncentral_chisquare(p[1], p[0], 40_000).mean()])

    close(ft.jacobian(means)(POINTS[1]), [[2 / 9, -1 / 9], [1, 1]], rtol=0.03)


@njit
def without_slope(p, which, g):
    if which == 0:
        return np.random.poisson(30 * p, 2)[0]
    if which == 1:
        return np.random.logseries(p)
    if which == 2:
        return np.random.wald(1.0, p)
    if which == 3:
        return random.vonmisesvariate(0.0, p)
    if which == 4:
        return np.random.noncentral_chisquare(0.5, p)
    if which == 5:
        return g.noncentral_f(2.0, 3.0, p - 0.4)
    return g.geometric(p) if which == 6 else g.poisson(p)


@pytest.mark.slow
@pytest.mark.parametrize("which", range(8))
def test_a_draw_without_a_slope_is_refused_and_the_fix_works(which):
    g = np.random.default_rng(0)
    with pytest.raises(ft.NoRuleError, match=r"(?s)draw.*stop_gradient") as caught:
        ft.grad(without_slope)(0.4, which, g)
    assert __file__ in str(caught.value)
    value, slope = ft.value_and_grad(lambda p: p * without_slope(ft.stop_gradient(p), which, g))(
        0.4
    )
    close(0.4 * slope, value)
