"""The fused log-densities: SciPy's values, exact derivatives, one node, and clear errors."""

import itertools
import math
import subprocess
import sys
import tracemalloc

import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from scipy import special

import flattape as ft
from flattape import stats
from flattape.stats.summation import SLAB
from tests.support.checks import check_function, close


def located(log_density):
    return lambda x, *rest: log_density((x - rest[-2]) / rest[-1], *rest[:-2]) - mp.log(rest[-1])


def student(z, df):
    return -mp.log(mp.sqrt(df) * mp.beta(0.5, df / 2)) - (df + 1) / 2 * mp.log1p(z * z / df)


def bernoulli_logit(k, logit):
    return scipy.stats.bernoulli.logpmf(k, special.expit(logit))


# For each: an ordinary point, how many of its leading arguments are counts, and mpmath's version.
UNIVARIATE = {
    "norm_logpdf": ([0.7, 0.2, 1.3], 0, located(lambda z: mp.log(mp.npdf(z)))),
    "lognorm_logpdf": (
        [0.9, 0.6, 0.2, 1.3],
        0,
        located(lambda z, s: mp.log(mp.npdf(mp.log(z), 0, s) / z)),
    ),
    "t_logpdf": ([1.7, 3.5, 0.2, 1.3], 0, located(student)),
    "gamma_logpdf": (
        [0.9, 2.5, 0.2, 1.3],
        0,
        located(lambda z, a: (a - 1) * mp.log(z) - z - mp.loggamma(a)),
    ),
    "beta_logpdf": (
        [0.7, 2.5, 0.6, 0.2, 1.3],
        0,
        located(lambda z, a, b: mp.log(z ** (a - 1) * (1 - z) ** (b - 1) / mp.beta(a, b))),
    ),
    "expon_logpdf": ([0.9, 0.2, 1.3], 0, located(lambda z: -z)),
    "poisson_logpmf": ([3, 1.7], 1, lambda k, mu: k * mp.log(mu) - mu - mp.loggamma(k + 1)),
    "bernoulli_logit_logpmf": ([1, 0.4], 1, lambda k, t: -mp.log1p(mp.exp(-t if k else t))),
    "binom_logpmf": (
        [3, 7, 0.35],
        2,
        lambda k, n, p: mp.log(mp.binomial(n, k) * p**k * (1 - p) ** (n - k)),
    ),
    "nbinom_logpmf": (
        [3, 2.5, 0.35],
        1,
        lambda k, n, p: mp.log(mp.binomial(n + k - 1, k) * p**n * (1 - p) ** k),
    ),
}
every_univariate = pytest.mark.parametrize("name", UNIVARIATE)


def scipys(name):
    family, _, method = name.rpartition("_")
    if family == "bernoulli_logit":
        return bernoulli_logit
    return getattr(getattr(scipy.stats, family), method)


def exact_derivative(name, args, *which):
    with mp.workdps(60):
        orders = [which.count(i) for i in range(len(args))]
        return float(mp.diff(UNIVARIATE[name][2], [*map(mp.mpf, args)], orders))


def continuous(name):
    point, counts, _ = UNIVARIATE[name]
    return tuple(range(counts, len(point)))


def spread_out(name, shapes):
    """The ordinary point, varied over arrays of the given shapes."""
    rng, (point, counts, _) = np.random.default_rng(0), UNIVARIATE[name]
    return [
        x - rng.integers(2, size=shape) if i < counts else x * rng.uniform(0.8, 1.2, shape)
        for i, (x, shape) in enumerate(zip(point, shapes, strict=False))
    ]


SHAPES = [
    [()] * 5,
    [(7,), (), (), (), ()],
    [(), (4,), (), (1,), ()],
    [(3, 1), (4,), (2, 1, 1), (), (3, 4)],
    [(0,), (), (1,), (), ()],
    [(2 * SLAB + 1,), (), (2 * SLAB + 1,), (1,), ()],
    [(SLAB + 1, 1), (2,), (3, 1, 1), (SLAB + 1, 2), ()],
    [(2, SLAB + 1), (2, 1), (SLAB + 1,), (), ()],
]


@every_univariate
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_arguments_broadcast_and_the_value_is_scipys_sum(name, shapes):
    f, args, which = getattr(stats, name), spread_out(name, shapes), continuous(name)
    assert type(f(*args)) is float
    close(f(*args), np.sum(scipys(name)(*args)))
    value, gradient = ft.value_and_grad(f, which)(*args)
    assert value == f(*args)
    for i, slope in zip(which, gradient, strict=True):
        # The same sum, with each entry passed separately.
        def entrywise(x, i=i):
            return f(*map(np.ravel, np.broadcast_arrays(*args[:i], x, *args[i + 1 :])))

        close(slope, ft.grad(entrywise)(args[i]), rtol=1e-11, atol=1e-13)


@every_univariate
def test_derivatives_to_third_order(name):
    point, which = UNIVARIATE[name][0], continuous(name)
    f = getattr(stats, name)
    for i in which:
        close(ft.grad(f, i)(*point), exact_derivative(name, point, i), rtol=1e-13)
        for j in which:
            second = ft.grad(ft.grad(f, i), j)
            close(second(*point), exact_derivative(name, point, i, j), atol=1e-14)
            third = ft.grad(second, which[-1])(*point)
            close(third, exact_derivative(name, point, i, j, which[-1]), rtol=1e-11, atol=1e-13)


@every_univariate
@pytest.mark.parametrize("shapes", [SHAPES[3], SHAPES[5]], ids=str)
def test_second_order_through_arrays(name, shapes):
    args, which = spread_out(name, shapes), continuous(name)

    def mean(factors):
        scaled = [args[i] * factor for i, factor in zip(which, factors, strict=True)]
        return getattr(stats, name)(*args[: which[0]], *scaled) / np.broadcast(*args).size

    check_function(mean, np.ones(len(which)))


def test_the_value_of_an_inner_gradient_has_outer_derivatives():
    def outer(scale):
        value, slope = ft.value_and_grad(lambda loc: stats.norm_logpdf([1, 3], loc, scale))(0.0)
        return value + slope

    close(ft.grad(outer)(2.0), (10 / 8 - 1) - 1)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("norm_logpdf", [1e8, 0.0, 1e-3]),
        ("lognorm_logpdf", [1e-200, 0.5, 0.0, 2.0]),
        ("t_logpdf", [1e100, 2.5, 0.0, 1.0]),
        ("t_logpdf", [1.3, 49.0, 0.0, 2.0]),
        ("t_logpdf", [1.3, 51.0, 0.0, 2.0]),
        ("t_logpdf", [1.3, 1e12, 0.0, 2.0]),
        ("gamma_logpdf", [1e-200, 1e-3, 0.0, 2.0]),
        ("beta_logpdf", [1 - 2.0**-40, 1e9, 1e-3, 0.0, 1.0]),
        ("poisson_logpmf", [2, 1e-200]),
        ("bernoulli_logit_logpmf", [1, 700.0]),
        ("bernoulli_logit_logpmf", [0, 1e4]),
        ("binom_logpmf", [0, 10, 1e-18]),
        ("nbinom_logpmf", [3, 1e9, 1 - 2.0**-30]),
    ],
)
def test_slopes_keep_their_relative_accuracy_in_the_tails(name, point):
    for i in continuous(name):
        with mp.workdps(250):
            orders = [j == i for j in range(len(point))]
            want = float(mp.diff(UNIVARIATE[name][2], [*map(mp.mpf, point)], orders))
        close(ft.grad(getattr(stats, name), i)(*point), want)


def test_values_in_the_tails():
    close(stats.bernoulli_logit_logpmf(1, 50.0), -math.exp(-50.0))
    close(stats.bernoulli_logit_logpmf(0, 1e4), -1e4)
    close(stats.categorical_logit_logpmf(0, [50.0, 0.0]), -math.exp(-50.0))
    for df in (49.0, 51.0, 1e4, 1e12):
        close(stats.t_logpdf(1.3, df), exact_derivative("t_logpdf", [1.3, df, 0, 1]), rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "args", "i", "slope"),
    [
        ("poisson_logpmf", [0, 0.0], 1, -1.0),
        ("poisson_logpmf", [2, 0.0], 1, math.inf),
        ("binom_logpmf", [0, 5, 0.0], 2, -5.0),
        ("binom_logpmf", [5, 5, 1.0], 2, 5.0),
        ("binom_logpmf", [0, 0, 1.0], 2, 0.0),
        ("binom_logpmf", [4, 5, 1.0], 2, -math.inf),
        ("nbinom_logpmf", [0, 2.5, 1.0], 2, 2.5),
        ("nbinom_logpmf", [0, 2.5, 1.0], 1, 0.0),
        ("bernoulli_logit_logpmf", [1, math.inf], 1, 0.0),
        ("gamma_logpdf", [0.0, 1.0, 0.0, 2.0], 0, -0.5),
        ("gamma_logpdf", [0.0, 1.0, 0.0, 2.0], 3, -0.5),
        ("gamma_logpdf", [0.0, 0.5, 0.0, 2.0], 0, -math.inf),
        ("expon_logpdf", [0.0, 0.0, 2.0], 2, -0.5),
        ("beta_logpdf", [0.0, 1.0, 3.0], 0, -2.0),
        ("beta_logpdf", [1.0, 3.0, 1.0], 1, 1 / 3),
        ("t_logpdf", [1.5, math.inf], 0, -1.5),
        ("t_logpdf", [1.5, math.inf], 1, 0.0),
    ],
)
def test_boundaries(name, args, i, slope):
    value, gradient = ft.value_and_grad(getattr(stats, name), i)(*args)
    close(value, scipys(name)(*args), atol=1e-15)
    close(gradient, slope)


def test_curvature_at_a_boundary():
    close(ft.grad(ft.grad(stats.binom_logpmf, 2), 2)(0, 5, 0.0), -5.0)
    close(ft.grad(ft.grad(stats.poisson_logpmf, 1), 1)(0, 0.0), 0.0)


@pytest.mark.parametrize(
    ("name", "datum"),
    [
        ("norm_logpdf", math.inf),
        ("lognorm_logpdf", 0.2),
        ("t_logpdf", -math.inf),
        ("gamma_logpdf", 0.1),
        ("beta_logpdf", 1.6),
        ("expon_logpdf", 0.1),
        ("poisson_logpmf", -1),
        ("bernoulli_logit_logpmf", 2),
        ("binom_logpmf", 8),
        ("nbinom_logpmf", -1),
    ],
)
def test_data_outside_the_support_gives_minus_infinity_and_no_slope(name, datum):
    inside, *parameters = UNIVARIATE[name][0]
    args = [inside, datum], *parameters
    assert np.sum(scipys(name)(*args)) == -math.inf
    assert ft.value_and_grad(getattr(stats, name), len(parameters))(*args) == (-math.inf, 0.0)


EXTREMES = [np.nan, np.inf, -np.inf, 0.0, -1.5, 2.5]


def extreme_points(name):
    """The ordinary point, with each one or two of its arguments at each extreme."""
    point = UNIVARIATE[name][0]
    for i, j in itertools.combinations_with_replacement(range(len(point)), 2):
        for a, b in itertools.product(EXTREMES, EXTREMES if i != j else [None]):
            yield [a if k == i else b if k == j else float(x) for k, x in enumerate(point)]


@every_univariate
def test_the_value_is_not_finite_where_scipys_is_not(name):
    f, which = getattr(stats, name), continuous(name)
    for point in extreme_points(name):
        with np.errstate(all="ignore"):
            expected = scipys(name)(*point)
        if name == "gamma_logpdf" and np.isnan(expected) and f(*point) == -np.inf:
            assert np.isinf(point[0] - point[2])  # SciPy's formula is inf - inf there
            continue
        value, slopes = ft.value_and_grad(f, which)(*point)
        np.testing.assert_allclose([f(*point), value], expected, 1e-12, 1e-15, err_msg=str(point))
        assert np.isnan(slopes).all() or not np.isnan(value)


@pytest.mark.parametrize("size", [3, 2 * SLAB + 1])
def test_a_nan_outweighs_a_point_outside_the_support(size):
    x = np.ones(size)
    x[0], x[-1] = -1.0, np.nan
    assert np.isnan([stats.expon_logpdf(x), stats.expon_logpdf(x[::-1])]).all()
    x[-1] = 0.0  # where the density is infinite
    assert np.isnan(stats.gamma_logpdf(x, 0.5))
    assert stats.expon_logpdf([], 0.0, -1.0) == 0.0


DIVERGING = [
    lambda u: stats.norm_logpdf([0.5, 1.5], 0.0, np.exp(u)),
    lambda u: stats.poisson_logpmf([1, 2], np.exp(u)),
    lambda u: stats.dirichlet_logpdf(SHARES, ALPHA * np.exp(u)),
    lambda u: stats.dirichlet_logpdf(ALPHA * np.exp(u) / np.sum(ALPHA * np.exp(u)), ALPHA),
    lambda u: stats.categorical_logit_logpmf(0, MEAN * np.exp(u * u)),
    lambda u: normal(POINTS, MEAN * np.exp(u * u), COV),
    lambda u: normal(POINTS, MEAN, COV * np.exp(u)),
    lambda u: normal(POINTS, MEAN, np.exp(u)),
    lambda u: normal(POINTS, MEAN, cholesky=FACTOR * np.exp(u)),
]


@pytest.mark.parametrize("f", DIVERGING)
@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
def test_a_sampler_lives_through_a_divergent_step(f, wrap):
    both = wrap(ft.value_and_grad(f))
    for u in (0.1, 800.0, 0.1, -800.0, np.nan, 0.1):
        with np.errstate(all="ignore"):
            value, slope = both(u)
        assert np.isfinite([value, slope]).all() if u == 0.1 else not value > -np.inf


def test_a_nan_has_nan_derivatives_unless_it_is_not_selected():
    def f(scale):
        return stats.norm_logpdf([0.5, 1.5], 0.0, scale)

    assert np.isnan(ft.grad(ft.grad(f))(-1.0))
    assert ft.grad(lambda s: np.where(s > 0, f(s), 3.0 * s))(-1.0) == 3.0
    with ft.config(debug_nans=True), pytest.raises(ft.NonFiniteError, match="norm_logpdf"):
        ft.grad(f)(-1.0)


def added_to_the_tape(f, *values):
    with ft.Tape() as tape:
        arguments = [tape.var(value) for value in values]
        nodes, edges = tape.n_nodes, tape.n_edges
        f(*arguments)
        return tape.n_nodes - nodes, tape.n_edges - edges


def test_a_million_points_take_one_node_two_edges_and_little_memory():
    data = np.random.default_rng(0).normal(size=10**6)

    def f(loc, scale):
        return stats.norm_logpdf(data, loc, scale)

    assert added_to_the_tape(f, 0.5, 2.0) == (1, 2)
    tracemalloc.start()
    added_to_the_tape(f, 0.5, 2.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 4


POINTS = np.random.default_rng(1).normal(size=(5, 3))
MEAN = np.array([0.3, -0.2, 0.5])
FACTOR = np.array([[1.2, 0.0, 0.0], [0.4, 0.9, 0.0], [-0.3, 0.2, 1.5]])
COV = FACTOR @ FACTOR.T
SHARES = np.random.default_rng(2).dirichlet([3, 4, 5], size=4).T
ALPHA = np.array([0.7, 2.0, 3.5])
normal = stats.multivariate_normal_logpdf


@pytest.mark.parametrize(
    ("f", "values", "edges"),
    [
        (lambda x: stats.gamma_logpdf(x, 2.0), [ALPHA], 3),
        (lambda s: stats.norm_logpdf(POINTS, [0.0, s, 1.0]), [1.0], 1),
        (lambda t: stats.categorical_logit_logpmf([0, 2, 2, 1, 0], t), [MEAN], 3),
        (lambda a: stats.dirichlet_logpdf(SHARES, a), [ALPHA], 3),
        (lambda m, c: normal(POINTS, m, c), [MEAN, COV], 3 + 6),
        (lambda c: normal(POINTS, cholesky=c), [FACTOR], 6),
        (lambda c: normal(POINTS, cov=c), [ALPHA], 3),
    ],
)
def test_one_node_with_edges_to_active_entries_only(f, values, edges):
    assert added_to_the_tape(f, *values) == (1, edges)


@pytest.mark.parametrize(
    "args",
    [
        (POINTS, MEAN, COV),
        (POINTS[0], MEAN, COV),
        (np.stack([POINTS, -POINTS]), None, COV),
        (POINTS, MEAN),
        (POINTS, MEAN, 2.5),
        (POINTS, MEAN, ALPHA),
        (MEAN, 0.5, 2.0),
        (0.3,),
        (POINTS.tolist(), MEAN.tolist(), COV.tolist()),
    ],
)
def test_multivariate_normal_values(args):
    close(normal(*args), np.sum(scipy.stats.multivariate_normal.logpdf(*args)))


def test_a_vector_of_variances_makes_no_matrix():
    x, gradient = np.linspace(1.0, 2.0, 2000), ft.grad(lambda v: normal(x, cov=v))
    close(gradient(x), 0.5 - 0.5 / x, atol=1e-15)
    tracemalloc.start()
    gradient(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * x.nbytes


def test_multivariate_normal_by_its_factor_and_with_a_mean_for_each_point():
    close(normal(POINTS, MEAN, cholesky=FACTOR), normal(POINTS, MEAN, COV))
    close(normal(POINTS, POINTS[::-1], COV), normal(POINTS - POINTS[::-1], cov=COV))
    assert normal([0.0, np.inf, 0.0], MEAN, COV) == -math.inf
    assert normal(np.empty((0, 3)), MEAN, COV) == 0.0


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: normal(x, MEAN, COV), POINTS),
        (lambda m: normal(POINTS, m, COV), MEAN),
        (lambda m: normal(POINTS[0], m, COV), POINTS),
        (lambda c: normal(POINTS, MEAN, c + c.T), COV),
        (lambda c: normal(POINTS, MEAN, cholesky=c), FACTOR),
        (lambda v: normal(POINTS, v[0], v), ALPHA),
        (lambda v: normal(POINTS * v, v, cholesky=v), ALPHA),
        (lambda v: normal(POINTS[0], POINTS * v, v[0]), ALPHA),
        (lambda v: normal(v, v[1], cholesky=v[0]), ALPHA),
        (lambda w: normal(w[:2], w[2], w @ w.T), FACTOR),
        (lambda a: stats.dirichlet_logpdf(SHARES, a), ALPHA),
        (lambda x: stats.dirichlet_logpdf(x, ALPHA), SHARES[:2]),
        (lambda a: stats.dirichlet_logpdf(a / a.sum(), a), ALPHA),
        (lambda t: stats.categorical_logit_logpmf([0, 2, 2, 1, 0], t), POINTS),
        (lambda t: stats.categorical_logit_logpmf([[0, 2], [2, 2]], t), MEAN),
        (lambda t: stats.categorical_logit_logpmf(1, t), POINTS),
    ],
)
def test_derivatives_of_vector_densities(f, x):
    check_function(f, x)
    check_function(ft.grad(f), x)  # whose second order is the third


def test_only_the_lower_triangle_of_a_covariance_is_read():
    slope = ft.grad(normal, 2)(POINTS, MEAN, COV)
    inverse, residuals = np.linalg.inv(COV), POINTS - MEAN
    symmetric = 0.5 * (inverse @ residuals.T @ residuals @ inverse - len(POINTS) * inverse)
    close(slope, np.tril(symmetric) + np.tril(symmetric, -1))


def test_dirichlet_and_categorical_values():
    for x in (SHARES, SHARES[:, 0], SHARES[:2], [0.5, 0.5, 0.0]):
        close(stats.dirichlet_logpdf(x, ALPHA), np.sum(scipy.stats.dirichlet.logpdf(x, ALPHA)))
    close(ft.grad(stats.dirichlet_logpdf)(np.array([0.0, 1.0]), [1.0, 3.0]), [0.0, 2.0])
    k = [0, 2, 2, 1, 0]
    expected = special.log_softmax(POINTS, axis=1)[range(5), k].sum()
    close(stats.categorical_logit_logpmf(k, POINTS), expected)


def test_categorical_with_a_masked_and_a_nearly_certain_class():
    logits, tiny = np.array([50.0, 0.0, -np.inf]), math.exp(-50.0)
    gradient = ft.grad(lambda t: stats.categorical_logit_logpmf(0, t))
    close(gradient(logits), [tiny, -tiny, 0.0])
    close(ft.jacobian(gradient)(logits), [[-tiny, tiny, 0], [tiny, -tiny, 0], [0, 0, 0]])
    assert stats.categorical_logit_logpmf(2, logits) == -math.inf


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("norm_logpdf", [[1, 2], [1, 2, 3]], r"the shapes of x \(2,\) and loc \(3,\) do not"),
        ("categorical_logit_logpmf", [[1, 3], MEAN], r"k\[1\] is 3.0, .* from 0 to 2"),
        ("categorical_logit_logpmf", [0, 1.0], r"logits has shape \(\)"),
        ("categorical_logit_logpmf", [[0, 1], POINTS], r"the shapes of k \(2,\)"),
        ("dirichlet_logpdf", [SHARES, -ALPHA], r"alpha\[0\] is -0.7"),
        ("dirichlet_logpdf", [SHARES, 1.0], r"alpha has shape \(\)"),
        ("dirichlet_logpdf", [[0.5, 0.25, 0.5], ALPHA], r"x.sum\(axis=0\) is 1.25"),
        ("dirichlet_logpdf", [SHARES.T, ALPHA], r"x has shape \(4, 3\)"),
        ("multivariate_normal_logpdf", [POINTS, MEAN, FACTOR], r"cov\[0, 1\] is 0.0 .* symmetric"),
        (
            "multivariate_normal_logpdf",
            [[0, 0], None, [[1, 2], [2, 1]]],
            "cov has the eigenvalue -1,",
        ),
        ("multivariate_normal_logpdf", [POINTS, MEAN, -ALPHA], r"cov\[0\] is -0.7"),
        ("multivariate_normal_logpdf", [POINTS, MEAN, POINTS], r"cov has shape \(5, 3\)"),
        ("multivariate_normal_logpdf", [POINTS.T, MEAN, COV], r"x has shape \(3, 5\)"),
        ("multivariate_normal_logpdf", [COV, MEAN[:, None], 2.0], r"x has shape \(3, 3\)"),
        ("multivariate_normal_logpdf", [POINTS, [0, 0], COV], r"mean has shape \(2,\)"),
    ],
)
def test_a_domain_error_names_the_argument_its_value_and_the_line(name, args, message):
    def f(last):
        return getattr(stats, name)(*args[:-1], last)

    for attempt in (f, ft.grad(f)):
        with pytest.raises(ft.ArgumentError, match=f"{name}: {message}") as caught:
            attempt(np.array(args[-1], float))
        assert "return getattr(stats, name)" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cholesky": FACTOR.T}, "upper triangular"),
        ({"cholesky": -FACTOR}, r"cholesky\[0, 0\] is -1.2"),
        ({"cholesky": FACTOR, "cov": COV}, "both"),
    ],
)
def test_a_wrong_factor_is_an_error(options, message):
    with pytest.raises(ft.ArgumentError, match=message):
        normal(POINTS, **options)


def test_a_domain_error_can_be_caught_inside_a_gradient():
    def f(scale):
        try:
            return normal(0.0, 0.0, scale)
        except ValueError:
            return 3.0 * scale

    assert ft.grad(f)(-1.0) == 3.0


def test_an_argument_that_is_not_real_is_named():
    with pytest.raises(ft.InputTypeError, match="norm_logpdf: loc is of type NoneType"):
        stats.norm_logpdf(1.0, None)


def test_a_count_has_no_derivative():
    with pytest.raises(ft.NoRuleError, match="count n of binom_logpmf"):
        ft.grad(stats.binom_logpmf, 1)(1, 3.0, 0.5)
    with pytest.raises(ft.NoRuleError, match="class k"):
        ft.grad(stats.categorical_logit_logpmf)(1.0, MEAN)


def test_data_may_be_a_pandas_series():
    series = pytest.importorskip("pandas").Series([3, 0, 2], index=list("abc"))
    close(ft.grad(lambda mu: stats.poisson_logpmf(series, mu))(2.0), -0.5)


def test_scipy_stats_is_not_imported():
    check = "import sys, flattape.stats; sys.exit('scipy.stats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
