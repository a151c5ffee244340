"""`scipy.special` as a user calls it: edges, tails, and the functions that are not rows."""

import math

import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from scipy import special

import flattape as ft
from flattape.eager.values.dispatch import dispatch
from flattape.ops.table import OPS
from tests.support.checks import check_function, close

X = np.array([0.3, 1.7, 2.4])
GRID = np.random.default_rng(0).normal(size=(2, 3, 4))
WEIGHTS = np.array([0.5, 0.0, 2.0, 1.5])
UFUNCS = [op for op in OPS if getattr(special, op.numpy.__name__, None) is op.numpy]


@pytest.mark.parametrize("op", UFUNCS, ids=lambda op: op.name)
def test_a_ufunc_broadcasts_and_gives_scipys_own_value(op):
    *fixed, domain = op.domain
    parameters = [[[2], [3]], 1.5][: len(fixed)]
    x = np.array([0.2, 0.45, 0.7]) - (domain.high == 0)

    def f(x):
        return op.numpy(*parameters, x)

    assert np.array_equal(ft.vjp(f, x)[0], f(x))
    check_function(f, x)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (lambda x: special.xlogy(x, 0.2), 0.0, math.log(0.2)),
        (lambda y: special.xlogy(0.0, y), 0.0, 0.0),
        (lambda y: special.xlog1py(0.0, y), -1.0, 0.0),
        (lambda y: special.rel_entr(0.0, y), 0.0, 0.0),
        (lambda y: special.kl_div(0.0, y), 0.0, 1.0),
        (lambda x: special.kl_div(x, 1e-300), 1e300, 600 * math.log(10)),
        (special.entr, 0.0, math.inf),
        (special.log_ndtr, -1e6, 1000000.000001),
        (special.log_ndtr, math.inf, 0.0),
        (special.ndtri, 0.0, math.inf),
        (special.ndtri, 1.0, math.inf),
        (special.ndtri, 1e-300, 2.697304465042612e298),
        (special.erfcinv, 0.0, -math.inf),
        (special.erfcx, math.inf, 0.0),
        (special.exprel, 0.0, 0.5),
        (lambda power: special.boxcox(math.e, power), 0.0, 0.5),
        (lambda power: special.boxcox(0.0, power), 2.0, 0.25),
        (lambda power: special.inv_boxcox(1.0, power), 0.0, -math.e / 2),
        (lambda x: special.inv_boxcox(x, 0.5), -2.0, 0.0),
        (lambda r: special.huber(1.0, r), 1.0, 1.0),
        (lambda r: special.pseudo_huber(0.0, r), 0.0, 0.0),
        (special.rgamma, 0.0, 1.0),
        (special.rgamma, -3.0, -6.0),
        (lambda x: special.poch(x, 3), 0.0, 2.0),
        (lambda x: special.poch(x, 2), -2.0, -3.0),
        (lambda n: special.binom(n, 2), 1.0, 0.5),
        (lambda n: special.binom(n, 2), -2.5, -3.0),
        (lambda k: special.binom(3, k), -1.0, 0.25),
        (lambda a: special.beta(a, 1), -2.5, -0.16),
        (lambda a: special.betaln(a, 1), 1e15, -1e-15),
        (special.j1, 0.0, 0.5),
        (special.i1e, 0.0, 0.5),
        (special.i0e, 0.0, 0.0),
        (lambda x: special.jv(0.5, x), 0.0, math.inf),
        (lambda x: special.jv(1.5, x), 0.0, 0.0),
        (lambda x: special.spherical_jn(1, x), 0.0, 1 / 3),
        (lambda x: special.gammainc(1, x), 0.0, 1.0),
        (lambda x: special.gammainc(30, x), 0.0, 0.0),
        (lambda x: special.gammainc(2, x), math.inf, 0.0),
        (lambda x: special.betainc(1, 3, x), 0.0, 3.0),
        (lambda x: special.betainc(3, 1, x), 1.0, 3.0),
        (lambda t: special.stdtr(math.inf, t), 0.0, 1 / math.sqrt(2 * math.pi)),
        (lambda t: special.stdtr(3, t), math.inf, 0.0),
    ],
)
def test_edges_and_tails(f, x, slope):
    close(ft.grad(f)(x), slope, rtol=1e-13)
    close(ft.grad(lambda x: np.sum(f(x)))(np.full(2, x)), [slope, slope], rtol=1e-13)


@pytest.mark.parametrize(
    ("f", "x", "curvature"),
    [
        (special.exprel, 0.0, 1 / 3),
        (special.log_ndtr, -1e6, -1.0),
        (special.j0, 0.0, -0.5),
        (lambda power: special.boxcox(math.e, power), 0.0, 1 / 3),
        (lambda x: special.xlogy(x, 1 + x), 0.0, 2.0),
        (lambda x: special.gammainc(1, x), 0.0, -1.0),
        (lambda x: special.gammainc(2, x), 0.0, 1.0),
        (lambda x: special.betainc(2, 1, x), 0.0, 2.0),
        (lambda n: special.binom(n, 2), 1.0, 1.0),
        (lambda a: special.betaln(a, 1), 1e15, 1e-30),
    ],
)
def test_special_cases_keep_their_curvature(f, x, curvature):
    close(ft.grad(ft.grad(f))(x), curvature, rtol=1e-11)


def test_large_shapes_do_not_cancel():
    a, x = mp.mpf(1e12), mp.mpf(1e12 + 100)
    with mp.workdps(50):
        gamma = mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a))
        beta = 2 ** (2 - 2 * a) / mp.beta(a, a)
    close(ft.grad(special.gammainc, 1)(float(a), float(x)), float(gamma), rtol=1e-13)
    close(ft.grad(special.betainc, 2)(float(a), float(a), 0.5), float(beta), rtol=1e-13)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: special.polygamma([[0], [2]], x), X),
        (lambda x: special.polygamma(1, x=[x[0], 2.0]), X),
        (lambda q: special.zeta(2.5, q), X),
        (lambda n: special.factorial(n - 1), X),
        (lambda n: special.comb(n, 1.5), X),
        (lambda k: special.comb(2.2, k), X),
        (lambda n: special.comb(n, 2, repetition=True), X),
        (lambda a: special.multigammaln(a + 1, 3), X),
        (lambda a: special.multigammaln(a[1], 2), X),
        (lambda z: special.spherical_jn([[0], [2]], z), X),
        (lambda z: special.spherical_yn(1, z + 1, derivative=True), X),
        (lambda z: special.spherical_in(0, z, True), X),
        (lambda z: special.spherical_kn(2, z + 1), X),
        (lambda a: special.logsumexp(a), GRID),
        (lambda a: special.logsumexp(a[0]), X),
        (lambda a: special.logsumexp([a[0], 1.0, a[2]]), X),
        (lambda a: special.logsumexp(a, axis=1), GRID),
        (lambda a: special.logsumexp(a.T, axis=(-1, 0), keepdims=True), GRID),
        (lambda a: special.logsumexp(a, -1, WEIGHTS), GRID),
        (lambda b: special.logsumexp(GRID, 2, b), WEIGHTS),
        (lambda a: special.logsumexp(a, b=1 - a, return_sign=True)[0], X),
        (lambda a: special.softmax(a), GRID),
        (lambda a: special.softmax(a, axis=0), GRID),
        (lambda a: special.softmax([a[0], 1.0]), X),
        (lambda a: special.log_softmax(a), X),
        (lambda a: special.log_softmax(a, axis=(2, 0)), GRID),
    ],
)
def test_functions_written_in_python(f, x):
    assert np.array_equal(ft.vjp(f, x)[0], f(x))
    check_function(f, x)


@pytest.mark.skipif(not hasattr(special, "softplus"), reason="new in SciPy 1.15")
def test_softplus():
    close(ft.grad(lambda x: special.softplus(x))(-50.0), math.exp(-50.0))


COUNTS = [0, 2, 5]


@pytest.mark.parametrize(
    "f",
    [
        lambda p: scipy.stats.beta.pdf(p[0], p[1], 8 * p[2]),
        lambda p: scipy.stats.beta.logpdf(p[0], p[1], p[2]),
        lambda p: scipy.stats.beta.cdf(p / 3, 2.0, 3.0),
        lambda p: scipy.stats.binom.pmf(COUNTS, 5, p[0]),
        lambda p: scipy.stats.binom.cdf(COUNTS, 5, p[0]),
        lambda p: scipy.stats.binom.sf(COUNTS, 5, p[0]),
        lambda p: scipy.stats.nbinom.pmf(COUNTS, p[1], p[0]),
        lambda p: scipy.stats.nbinom.cdf(COUNTS, 2.5, p[0]),
        lambda p: scipy.stats.nbinom.sf(COUNTS, 2.5, p[0]),
        lambda p: scipy.stats.poisson.cdf(COUNTS, p),
        lambda p: scipy.stats.norm.logcdf(X, p[0], p[1]),
        lambda p: scipy.stats.t.logpdf(X, *p),
        lambda p: scipy.stats.gamma.sf(X, 2.5, scale=p),
        lambda p: scipy.stats.f.cdf(p, 3, 7),
        lambda p: scipy.stats.vonmises.logpdf(X, p[1], p[0]),
    ],
)
def test_the_functions_behind_scipys_distributions(f):
    check_function(f, X)


def test_a_binomial_probability_at_the_boundary():
    close(ft.jacobian(lambda p: special._ufuncs._binom_pmf([0, 1, 2], 5, p))(0.0), [-5.0, 5.0, 0.0])


def test_logsumexp_of_huge_and_infinite_entries():
    gradient = ft.grad(lambda a: np.sum(special.logsumexp(a, axis=-1)))
    close(gradient(np.array([1e15, 1e15 + 1])), special.expit([-1.0, 1.0]))
    rows = np.array([[0.0, -np.inf], [-np.inf, -np.inf], [np.inf, 3.0]])
    with np.errstate(all="ignore"):
        close(gradient(rows), [[1.0, 0.0], [0.5, 0.5], [1.0, 0.0]])
    weighted = ft.grad(lambda a: special.logsumexp(a, b=[0.0, 1.0, 0.0]))
    close(weighted(np.array([1e4, 0.0, np.inf])), [0.0, 1.0, 0.0])


def test_logsumexp_is_one_node_and_returns_the_sign():
    with ft.Tape() as tape:
        a = tape.var(X)
        nodes = tape.n_nodes
        assert dispatch(special.logsumexp, (a,), {"b": -1, "return_sign": True})[1] == -1.0
        assert (tape.n_nodes - nodes, tape.n_edges) == (1, 3)


def test_a_probability_near_one_keeps_its_slope():
    a, tiny = np.array([50.0, 0.0, -np.inf]), math.exp(-50.0)
    expected = [[tiny, -tiny, 0], [-tiny, tiny, 0], [0, 0, 0]]
    close(ft.jacobian(lambda a: special.softmax(a))(a), expected)
    close(ft.jacobian(ft.grad(lambda a: special.logsumexp(a)))(a), expected)
    close(ft.grad(lambda a: special.log_softmax(a)[0])(a), expected[0])


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda v: special.jv(v, 2.0), "parameter v of jv"),
        (lambda v: special.iv([1.0, v], X[:2]), "parameter v of iv"),
        (lambda b: special.betainc(1.0, b, 0.5), "parameter b of betainc"),
        (lambda n: special.polygamma(n, 2.0), "parameter n of polygamma"),
        (lambda n: special.spherical_jn(n, 2.0), "parameter n of spherical_jn"),
        (lambda x: special.zeta(x), "parameter x of zeta"),
        (lambda n: special.comb(n, 1, exact=True), "exact=True"),
    ],
)
def test_an_active_parameter_without_a_rule_is_named(f, message):
    with pytest.raises(ft.NoRuleError, match=message) as caught:
        ft.grad(f)(2.0)
    assert "special." in str(caught.value).splitlines()[1]


def test_a_traced_parameter_whose_entries_are_passive_is_fine():
    def f(x):
        return np.sum(special.jv(np.zeros_like(x), x) + special.gammainc(np.floor(x) + 1, 2.0))

    close(ft.grad(f)(X), -special.j1(X))
    close(ft.hvp(f)(X, np.ones(3)), special.jvp(0, X, 2))


def test_scipys_errors_arrive_as_in_the_plain_call():
    with pytest.raises(ValueError, match="condition a"):
        ft.grad(lambda a: special.multigammaln(a, 3))(0.5)
    with pytest.raises(ValueError, match="broadcast"):
        ft.grad(lambda x: special.betainc(1.0, [1.0, 2.0], x).sum())(X / 3)


@pytest.mark.filterwarnings("ignore:floating point number truncated")
@pytest.mark.parametrize("kind", "jyi")
@pytest.mark.parametrize("derivative", [False, True])
def test_spherical_functions_of_fractional_order(kind, derivative):
    function, orders = getattr(special, f"spherical_{kind}n"), np.array([[0.5], [1.5], [2], [2.5]])
    x = np.array([-1.3, 0.9])
    x = x[np.isfinite(function(orders, x)).all(axis=0)]  # older releases give NaN below 0
    check_function(lambda x: function(orders, x, derivative), x)


@pytest.mark.parametrize("inverse", [special.inv_boxcox, special.inv_boxcox1p])
def test_the_inverse_box_cox_transform_at_the_end_of_its_range(inverse):
    with np.errstate(divide="ignore"):
        assert ft.grad(inverse, (0, 1))(-1.0, 1.0) == (1.0, -1.0)
        assert ft.grad(inverse, (0, 1))(-2.0, 0.5) == (0.0, 0.0)
