"""The slopes of draws in their shapes, against mpmath."""

import math

import pytest
from scipy import special, stats

from flattape_kernels.cpu import draws
from tests.support import exact_draws
from tests.support.checks import close

slow = pytest.mark.slow
QUANTILES = [1e-12, 0.02, 0.5, 0.7, 0.98, 1 - 1e-12]


@pytest.mark.parametrize(
    "a",
    [1e-12, 1e-3, 0.3, 1.0, 2.0, 7.5, 19.99, 20.0, 1e3]
    + [pytest.param(a, marks=slow) for a in (1e-25, 45.0, 300.0, 1e7, 1e15, 1e30)],
)
def test_a_gamma_draw_is_right_to_rounding(a):
    points = [special.gammaincinv(a, u) for u in QUANTILES] + [a + 1.0, a + 0.999]
    points += [1e-200, 0.5, 0.36 * a, 0.37 * a, 2.7 * a, 2.8 * a] if a < 50 else []
    for x in filter(None, points):
        close(draws.slope(draws.GAMMA, x, a, a), exact_draws.gamma_slope(a, x), rtol=1e-14)


@pytest.mark.parametrize(
    ("a", "b"),
    [(2.0, 3.0)]
    + [
        pytest.param(*pair, marks=slow)
        for pair in [(0.05, 0.1), (1.0, 1.0), (0.5, 1e6), (300.0, 0.2), (1e5, 3e5), (1e12, 5e12)]
    ],
)
def test_a_beta_draw(a, b):
    for x in {special.betaincinv(a, b, u) for u in (1e-3, 0.5, 0.9)} - {0.0, 1.0}:
        found = [draws.slope(kind, x, a, b) for kind in draws.BETA]
        close(found, exact_draws.beta_slopes(a, b, x), rtol=1e-14 * (5 + math.sqrt(min(a, b))))


@slow
@pytest.mark.parametrize("df", [0.3, 30.0, 9e5, 2e6])
def test_student_and_f_draws(df):
    for u in (0.01, 0.6):
        t, f = stats.t.ppf(u, df), stats.f.ppf(u, 3.0, df)
        close(draws.slope(draws.STUDENT, t, df, df), exact_draws.student_slope(df, t), rtol=1e-7)
        for kind, want in zip(draws.F, exact_draws.f_slopes(3.0, df, f), strict=True):
            close(draws.slope(kind, f, 3.0, df), want, rtol=1e-12, atol=1e-13 * f / df)


@pytest.mark.parametrize("kind", [draws.GAMMA, draws.STUDENT, draws.SHARE, *draws.BETA, *draws.F])
def test_the_edges_of_the_domain(kind):
    assert draws.slope(kind, 0.0, 1e-3, 2.0) == 0.0
    assert math.isfinite(draws.slope(kind, 5e-324, 1e-3, 2.0))
    assert math.isfinite(draws.slope(kind, 1.0, 2.0, 1e-3))
    for bad in (math.nan, math.inf):
        assert math.isnan(draws.slope(kind, 0.5, bad, 2.0))
        assert math.isnan(draws.slope(kind, bad, 1.0, 2.0))
