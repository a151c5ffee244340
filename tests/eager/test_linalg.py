"""Matrix operations: values against the plain call, and derivatives against differences."""

import contextlib
import re

import numpy as np
import pytest
import scipy.linalg as sl
import scipy.sparse
from numpy import linalg as nl

import flattape as ft
from flattape.eager.blocks import edges
from tests.support.checks import check_function, close, directional

RNG = np.random.default_rng(3)
X = RNG.normal(size=(2, 4, 4))
DATA = RNG.normal(size=(4, 4))
SPARSE = scipy.sparse.csr_array(np.maximum(RNG.normal(size=(5, 4)), 0.0))
HAS_STACKS = np.lib.NumpyVersion(scipy.__version__) >= "1.17.0"


def heavy(a):
    """Positive definite by either triangle, and far from symmetric."""
    return a + 7.0 * np.eye(a.shape[-1])


def partly_passive(a):
    return np.where(np.arange(a.size).reshape(a.shape) % 3, a, 0.5)


def low_rank(a):
    return a[:, :2] @ a[2:, :3]


def joined(result):
    parts = result if isinstance(result, tuple | list) else [result]
    return np.concatenate([np.ravel(part) for part in parts if part is not None])


PRODUCTS = """
a @ b
a.T @ b.T
DATA @ a.T + partly_passive(a) @ DATA
v @ a + a @ v + v @ v
a[::2, ::-1] @ np.broadcast_to(v, (4, 4))
x @ a + a @ x + x @ x.mT
v @ x + x @ v
x[:, None] @ x[None, :, :, :3]
x[:1] @ x
np.dot(x, a) + np.dot(x, v)[..., None]
np.dot(x, x[..., :3])
np.dot(v, x)
np.vecdot(x, a) + np.vecdot(x, v, axis=-1) + nl.vecdot(a, b, axis=0) + np.vecdot(v, v)
nl.matmul(a, [v, v, DATA[0], v])
""".strip().splitlines()
if hasattr(np, "matvec"):
    PRODUCTS += ["np.matvec(x, a[:2]) + np.vecmat(v, x) + np.matvec(DATA, v)"]

CASES = (
    PRODUCTS
    + """
SPARSE @ v
SPARSE.tocoo().dot(a)
a @ SPARSE.T
v @ scipy.sparse.dia_matrix(SPARSE.T)
nl.solve(heavy(a), b)
nl.solve(heavy(a).T, v)
nl.solve(heavy(DATA), b[:, :2])
nl.solve(heavy(a), DATA[0])
nl.solve(heavy(partly_passive(a)), [v[0], 1.0, 2.0, v[3]])
nl.solve(heavy(x), v)
nl.solve(heavy(a), x)
nl.solve(heavy(x)[:, None], x[..., :2])
nl.solve(heavy(x), x)[1]
nl.inv(heavy(a))
nl.inv(heavy(x))
nl.cholesky(heavy(a))
nl.cholesky(heavy(a), upper=True)
nl.cholesky(heavy(x))
nl.cholesky(heavy(x), upper=True)[0]
nl.det(a)
nl.det(x)
nl.det(a[:1, :1])
nl.det(a - X[0] + np.diag([1.0, 2.0, 3.0, 0.0]))
nl.det(a - X[0] + np.outer(DATA[0], DATA[1]) + np.outer(DATA[2], DATA[3]))
nl.det(x - X * [[[1.0]], [[0.0]]])
nl.det(a[:1, :1] - X[0, 0, 0])
nl.slogdet(a)
nl.slogdet(x)
nl.eigh(a)
nl.eigh(x, "U")
nl.eigvalsh(a, UPLO="u")
nl.eigvalsh(x)
nl.svd(a)
nl.svd(a[:, :3])
nl.svd(a[:3])
nl.svd(x[..., :2], full_matrices=False)
nl.svd(x[:, :2], full_matrices=False)
nl.svd(a[:, :2])[0][:, :2]
nl.svd(a[:2])[1:][0]
nl.svd(a[:2], compute_uv=False)
nl.svd(a, hermitian=True)
nl.svd(x, compute_uv=False, hermitian=True)
nl.svdvals(x[..., :3])
nl.qr(a)
nl.qr(a[:, :2])
nl.qr(a[:2])
nl.qr(x[..., :3])
nl.qr(x[:, :3], "complete")
nl.qr(a[:, :2], "complete")[0][:, :2]
nl.qr(a[:, :2], "complete")[1]
nl.qr(a[:, :3], mode="r")
nl.lstsq(a[:, :2], v)
nl.lstsq(a[:, :3], b[:, :2])
nl.lstsq(a[:2], v[:2])
nl.lstsq(DATA[:, :2], b)
nl.lstsq(heavy(a), DATA)
nl.lstsq(low_rank(a), b, rcond=1e-10)[0]
nl.lstsq(low_rank(a).T, v[:3], rcond=1e-10)[0]
nl.lstsq(a, v, rcond=0.5)
nl.norm(x)
nl.norm(a.T, keepdims=True)
nl.norm(v[0])
nl.norm(partly_passive(x), axis=0)
nl.vector_norm(x, axis=(2, 0), ord=3)
nl.vector_norm(a)
nl.matrix_norm(x, ord=2, keepdims=True)
nl.matrix_norm(x)
sl.norm(v)
sl.norm(a, 1)
sl.solve(heavy(a), b)
sl.solve(heavy(a), v, transposed=True)
sl.solve(a - X[0] + np.eye(4), v)
sl.solve(heavy(a), b, assume_a="pos")
sl.solve(heavy(a), v, assume_a="pos", lower=True)
sl.solve(heavy(a), b, assume_a="sym", lower=True, overwrite_a=True, overwrite_b=True)
sl.solve(a[0, 0], v[:1])
sl.inv(heavy(a))
sl.det(a)
sl.det(x)
sl.cholesky(heavy(a))
sl.cholesky(heavy(a), lower=True)
sl.cho_factor(heavy(a))[0]
sl.cho_factor(heavy(a), lower=True)[0]
sl.cho_factor(heavy(a).T)[0]
sl.cho_solve(sl.cho_factor(heavy(a)), v)
sl.cho_solve((heavy(a), True), b)
sl.cho_solve((heavy(DATA), False), b)
sl.solve_triangular(heavy(a), v)
sl.solve_triangular(heavy(a).T, b, lower=True)
sl.solve_triangular(heavy(a), b.T, trans="T")
sl.solve_triangular(a, b, 2, True, unit_diagonal=True)
sl.solve_triangular(heavy(DATA), b, lower=True)
sl.lu_factor(a)
sl.lu_solve(sl.lu_factor(a), v)
sl.lu_solve(sl.lu_factor(a), b, trans=1)
sl.lu_solve(sl.lu_factor(DATA), b)
sl.solve_banded((1, 1), a[:3] + [[0], [7], [0]], v)
sl.solve_banded((1, 2), a + [[0], [0], [7], [0]], b[:, :2])
sl.solve_banded((1, 0), a[:2] + [[7], [0]], DATA)
sl.solveh_banded(a[:3] + [[0], [0], [9]], v)
sl.solveh_banded(a[:2] + [[9], [0]], b, lower=True)
sl.solve_banded((1, 1), a[:3, :1], v[:1])
sl.solve_banded((0, 3), a[:, :2], v[:2])
sl.solveh_banded(7 + a[:1], v)
sl.cho_solve(sl.cho_factor(7 + a[:1, :1]), b[:1])
sl.lu_solve(sl.lu_factor(a[:1, :1]), v[:1])
sl.solve(np.arange(16).reshape(4, 4) ** 2 % 7, a)
nl.solve(heavy(DATA).astype(np.float32), a)
nl.qr(a[:1])
nl.svd(a[:1], False)
nl.eigh(a[:1, :1])
nl.pinv(a[:3]) @ nl.matrix_power(heavy(a), -2)[:3]
nl.pinv(x[..., :3], rtol=None)
nl.pinv(x, [0.5, 1e-9])
nl.pinv(a, rtol=0.5, hermitian=True)
nl.pinv(a[:3], 0.5)
nl.pinv(low_rank(a), 1e-10)
sl.expm(a)
sl.expm(x)
sl.expm(a - X[0])
sl.expm(v[0])
sl.eigh(a)[1] ** 2
sl.eigh(a, driver="evd")
sl.eigh(a, lower=False, eigvals_only=True)
sl.eigh(a, heavy(b))
sl.eigh(a, subset_by_index=[1, 2])
sl.eigvalsh(a, heavy(b), lower=False, subset_by_index=[3, 3])
sl.svd(a[:3])
sl.svd(a, compute_uv=False)
sl.svdvals(a[:, :2])
sl.qr(a)
sl.qr(a[:, :3], mode="economic", pivoting=True)
sl.qr(a[:, :2], mode="r")
sl.lstsq(a[:, :2], v)
sl.lstsq(a[:3], b[:3], lapack_driver="gelsy")
sl.pinv(a[:, :3])
sl.pinv(low_rank(a), rtol=1e-10, return_rank=True)
""".strip().splitlines()
)
CASES += [f"nl.norm(x, {p}, 1)" for p in ("0", "1", "2", "3", "0.5", "-1", "np.inf", "-np.inf")]
CASES += [
    f"nl.norm(x[..., :3], {p}, (2, 1), True)"
    for p in ("'fro'", "'nuc'", "1", "-1", "2", "-2", "np.inf", "-np.inf")
]
if HAS_STACKS:
    CASES += """
sl.solve(heavy(x), v, assume_a="pos")
sl.solve(heavy(a), x, transposed=True)
sl.inv(heavy(x), assume_a="pos", lower=True)
sl.inv(heavy(a), assume_a="upper triangular")
sl.inv(heavy(a), assume_a="diagonal")
sl.inv(heavy(x), assume_a="diagonal")
sl.cho_solve(sl.cho_factor(heavy(x)), b)
sl.cho_solve((sl.cholesky(heavy(x), True), True), v)
sl.solve_triangular(heavy(x), v, lower=True)
sl.solve_triangular(a, x, trans=1, unit_diagonal=True)
sl.lu_solve(sl.lu_factor(x), v)
sl.lu_solve(sl.lu_factor(a), x, 1)
sl.solve_banded((1, 1), x[:, :3] + [[0], [7], [0]], b)
sl.solveh_banded(x[:, :2] + [[0], [9]], v)
sl.eigh(x, heavy(b))
sl.svd(x)
sl.qr(x, pivoting=True)
sl.qr(x, mode="r")
sl.lstsq(x[..., :2], v)
sl.pinv(x[:, :3])
""".strip().splitlines()
    CASES += [
        f"sl.solve(heavy(a), b, assume_a={name!r}, transposed={flag})"
        for name in ("diagonal", "tridiagonal", "upper triangular", "lower triangular", "her")
        for flag in (False, True)
    ] + ["sl.solve(heavy(a), b, assume_a='banded')"]


def function_of(source):
    names = dict(globals())
    exec(f"def f(x):\n    a, b, v = x[0], x[1], x[1, 0]\n    return {source}", names)
    return names["f"]


def forms(result):
    parts = result if isinstance(result, tuple | list) else [result]
    return result.__class__, [
        (part.__class__, part.shape, part.flags.f_contiguous)
        if isinstance(part, np.ndarray) and part.ndim > 1
        else (part.__class__, np.shape(part))
        for part in parts
    ]


def check_case(source):
    f = function_of(source)
    check_function(lambda x: joined(f(x)), X)
    seen = []
    ft.vjp(lambda x: seen.append(forms(f(x))), X)
    assert seen == [forms(f(X.copy()))]

    def loss(x):
        return np.sum(np.sin(joined(f(x))))

    v = np.random.default_rng(1).normal(size=X.shape)
    close(ft.hvp(loss)(X, v), directional(ft.grad(loss), X, v), rtol=1e-5, atol=1e-5)
    slope = ft.grad(lambda x: ft.jvp(loss, (x,), (v,))[1])(X)
    close(slope, ft.hvp(loss)(X, v), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("source", CASES)
def test_rules(source):
    check_case(source)


@pytest.mark.parametrize("source", [x for x in CASES if re.search("@|dot|vec|solve|inv|det", x)])
def test_rules_that_have_edges_also_as_blocks(source, monkeypatch):
    monkeypatch.setattr(edges, "MOST_TERMS", 0)
    check_case(source)


def check_large(f, x):
    """One direction against differences, and the sweeps against each other."""
    v = np.random.default_rng(2).normal(size=x.shape)

    def loss(x):
        return np.sum(np.sin(joined(f(x))))

    value, gradient = ft.value_and_grad(loss)(x)
    close(value, loss(x), rtol=1e-12)
    close(np.vdot(gradient, v), directional(loss, x, v), rtol=1e-6)
    close(ft.jvp(loss, (x,), (v,))[1], np.vdot(gradient, v), rtol=1e-9)
    close(ft.hvp(loss)(x, v), directional(ft.grad(loss), x, v), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "source",
    [
        "a @ b.T @ v",
        "nl.solve(heavy(a), b)",
        "nl.cholesky(heavy(x), upper=True)",
        "sl.cho_factor(heavy(a))[0]",
        "sl.cho_solve(sl.cho_factor(heavy(a), lower=True), b)",
        "sl.solve_triangular(heavy(a), b, trans=1)",
        "sl.solve_triangular(a, b[:, :20], lower=True, unit_diagonal=True)",
        "sl.lu_solve(sl.lu_factor(heavy(a)), v)",
    ],
)
def test_sizes_that_are_worked_by_halves(source):
    check_large(function_of(source), np.random.default_rng(0).normal(0.0, 0.1, (2, 131, 131)))


@pytest.mark.parametrize("size", [70, 520])
def test_a_saved_factorisation_serves_every_pullback(size):
    a, b = heavy(RNG.normal(0.0, 0.1, (size, size))), RNG.normal(size=size)
    x, pullback = ft.vjp(nl.solve, a, b)
    close(x, nl.solve(a, b), atol=1e-14)
    for w in RNG.normal(size=(3, size)):
        y = nl.solve(a.T, w)
        close(pullback(w)[0], -np.outer(y, x), atol=1e-14)
        close(pullback(w)[1], y, atol=1e-14)


def test_third_derivatives():
    """log det (A + t B) is the sum of log(1 + t e), over the eigenvalues e of B relative to A."""
    a, b = heavy(DATA + DATA.T), X[0] + X[0].T
    expected = 2 * np.sum(sl.eigvalsh(b, a) ** 3)
    for log_det in (
        lambda m: nl.slogdet(m).logabsdet,
        lambda m: np.log(nl.det(m)),
        lambda m: 2 * np.sum(np.log(np.diag(nl.cholesky(m)))),
        lambda m: np.sum(np.log(nl.eigvalsh(m))),
        lambda m: np.sum(np.log(np.abs(np.diag(nl.qr(m).R)))),
    ):
        close(ft.grad(ft.grad(ft.grad(lambda t, f=log_det: f(a + t * b))))(0.0), expected, 1e-9)


@pytest.mark.parametrize(
    "source",
    [
        "a @ b[:3]",
        "a @ v[0]",
        "x @ np.ones((3, 4, 4))",
        "np.dot(a, x[:, :3])",
        "np.vecdot(a, v[:3])",
        "SPARSE @ v[:3]",
        "nl.solve(0 * a, v)",
        "nl.solve(a, v[:3])",
        "nl.solve(v[0], v[1])",
        "nl.inv(a[:3])",
        "nl.cholesky(-heavy(a))",
        "nl.det(v)",
        "nl.eigh(a, 'X')",
        "nl.svd(v)",
        "nl.qr(a, 'no')",
        "nl.lstsq(a, v[:3])",
        "nl.norm(v, 'fro')",
        "nl.norm(x, 2)",
        "sl.solve(a, v, assume_a='no')",
        "sl.cho_factor(a * np.nan)",
        "sl.solve_triangular(0 * a, v)",
        "sl.solve_banded((1, 1), a, v)",
        "sl.lu_solve(sl.lu_factor(a), v[:3])",
        "sl.expm(a[:3])",
    ],
)
def test_errors_are_those_of_the_plain_call(source):
    f = function_of(source)
    with pytest.raises((ValueError, nl.LinAlgError)) as expected:
        f(X)
    with pytest.raises(expected.type) as found:
        ft.vjp(f, X)
    assert not isinstance(found.value, ft.FlattapeError)


@pytest.mark.parametrize(
    "source",
    [
        "nl.qr(a, 'raw')",
        "sl.qr(a, mode='raw')",
        "sl.eigh(a, heavy(b), type=2)",
        "sl.eigh(a, subset_by_value=[0, 1])",
        "sl.lu_factor(a[:3])",
        "sl.lstsq(low_rank(a), v, cond=1e-9, lapack_driver='gelsy')",
        "nl.norm(v, v[0])",
    ],
)
def test_options_without_a_rule_are_refused(source):
    with pytest.raises(ft.NoRuleError, match="no derivative rule"):
        ft.vjp(function_of(source), X)


@pytest.mark.parametrize("source", ["a[:0] @ b", "a[:, :0] @ b[:0]", "nl.det(a[:0, :0])",
    "nl.solve(a[:0, :0], v[:0])", "nl.cholesky(x[:0])", "nl.eigh(a[:0, :0])", "nl.norm(v[:0])",
    "nl.svd(a[:0])", "nl.qr(a[:, :0], 'complete')", "nl.solve(a, b[:, :0])"])  # fmt: skip
def test_empty_operands(source):
    f = function_of(source)
    check_function(lambda x: np.append(joined(f(x)), x[0, 0, 0]), X)


def test_operands_are_never_overwritten():
    def f(a):
        a = np.copy(heavy(a), order="F")
        return sl.cho_solve(sl.cho_factor(a, overwrite_a=True), a, overwrite_b=True)

    def reference(a):
        return sl.cho_solve(sl.cho_factor(heavy(a)), heavy(a))

    close(ft.jacobian(f)(DATA), ft.jacobian(reference)(DATA), atol=1e-15)


# Zero wins


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_masked_rows_of_missing_data(form, size, bad):
    data, mask = RNG.normal(size=(size, size)), np.arange(size) % 2 == 0
    data[~mask, 1] = bad
    matrix, x, expected = form(data), np.ones(size), data[mask].sum(axis=0)

    def f(x):
        return np.sum(np.where(mask, matrix @ x, 0.0))

    close(ft.grad(f)(x), expected, atol=1e-12)
    close(ft.jvp(f, (x,), (x,))[1], expected.sum(), atol=1e-11)
    close(ft.hvp(lambda x: f(x) ** 2)(x, x), 2 * expected * expected.sum(), atol=1e-9)


@pytest.mark.parametrize("size", [3, 16, 17, 100])
@pytest.mark.parametrize("columns", [(), (2,), (40,)])
@pytest.mark.parametrize("place", [(-1, 0), (-1, -1)])
def test_an_unused_row_of_a_triangular_system_does_no_harm(size, columns, place):
    a, b = 2 * np.eye(size), np.ones((size, *columns))
    a[place] = np.nan

    def f(a, b):
        return np.sum(sl.solve_triangular(a, b, lower=True, check_finite=False)[:-1])

    of_a, of_b = -0.25 * b[0].size * np.tri(size), 0.5 * b
    of_a[-1] = of_b[-1] = 0.0
    close(ft.grad(f)(a, b), of_a)
    close(ft.grad(f, 1)(a, b), of_b)
    close(ft.jvp(f, (a, b), (np.ones_like(a), b))[1], of_a.sum() + of_b.sum())


def test_a_block_treats_infinities_as_edges_do(monkeypatch):
    rng = np.random.default_rng(0)
    choices, odds = [0.0, 1.0, -2.0, np.inf, -np.inf, np.nan], [0.5, 0.2, 0.2, 0.04, 0.04, 0.02]
    a, b, seed = rng.choice(choices, (3, 8, 8), p=odds)

    def derivatives():
        with np.errstate(invalid="ignore"):
            pushed = ft.jvp(lambda a: a @ b, (a,), (seed,))[1]
            return [*ft.vjp(np.matmul, a, b)[1](seed), pushed]

    by_edges = derivatives()
    monkeypatch.setattr(edges, "MOST_TERMS", 0)
    np.testing.assert_array_equal(derivatives(), by_edges)


@pytest.mark.parametrize(
    "source",
    ["m @ m", "nl.solve(m, DATA)", "nl.inv(m)", "nl.det(m)", "nl.slogdet(m)[1]", "sl.expm(m)"],
)
def test_an_unused_member_of_a_stack_does_no_harm(source):
    f = eval(f"lambda m: {source}")

    def with_nan(a):
        return f(np.stack([a, a + np.nan]))[0]

    with np.errstate(invalid="ignore"):
        close(ft.jacobian(with_nan)(DATA), ft.jacobian(f)(DATA), rtol=1e-9, atol=1e-12)
        pushed = ft.jvp(with_nan, (DATA,), (X[0],))[1]
    close(pushed, ft.jvp(f, (DATA,), (X[0],))[1], rtol=1e-9, atol=1e-12)


# Where a formula breaks down


def test_cofactors_of_singular_and_of_badly_scaled_matrices():
    a = np.array([[1.0, 0.0, 2.0], [0.0, 1.0, 3.0], [1.0, 1.0, 5.0]])
    cofactors = np.array([[2.0, 3.0, -1.0], [2.0, 3.0, -1.0], [-2.0, -3.0, 1.0]])
    close(ft.grad(nl.det)(a), cofactors)
    close(ft.grad(nl.det)(1e-110 * np.eye(3)), 1e-220 * np.eye(3))  # the value underflows
    assert np.isinf(ft.grad(lambda a: nl.slogdet(a)[1])(a)).all()
    rows, columns = np.array([[1e-30], [1.0], [1e30]]), np.array([1e10, 1e-10, 1.0])
    close(ft.grad(nl.det)(rows * a * columns), cofactors / rows / columns)
    with np.errstate(invalid="ignore"):
        assert np.isnan(ft.grad(nl.det)(np.diag([0.0, 1.0, np.nan]))[0, 0])


@pytest.mark.parametrize("det", [nl.det, sl.det])
@pytest.mark.parametrize("size", [5, 120])
def test_cofactors_where_the_determinant_is_rounding_error(det, size):
    u, v = nl.qr(RNG.normal(size=(2, size, size))).Q
    expected = nl.det(u) * nl.det(v) * np.outer(u[:, 0], v[0])
    close(ft.grad(det)(u[:, 1:] @ v[1:]), expected, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_slope_of_a_length_at_any_scale(scale):
    close(ft.grad(sl.norm)(scale * np.array([3.0, 4.0])), [0.6, 0.8])


@pytest.mark.parametrize("order", [None, 1, 2, 3, np.inf, -np.inf])
def test_a_norm_at_zero_has_a_subgradient(order):
    gradient = ft.grad(lambda x: nl.norm(x, order))(np.zeros(3))
    assert np.abs(gradient).sum() <= 1.0


REPEATED = np.diag([2.0, 2.0, 5.0])


def test_repeated_values_are_harmless_while_their_vectors_are_not_used():
    for f in (
        lambda a: np.sum(nl.eigh(a + a.T)[0] ** 3),
        lambda a: np.sum(nl.svd(a)[1] ** 3),
        lambda a: nl.eigh(a)[1][:, 2] ** 2 * np.sum(nl.eigh(a)[0]),
        lambda a: nl.svd(a)[2][0] ** 2,
        lambda a: nl.lstsq(a, DATA[0, :3])[0],
        lambda a: nl.norm(a, "nuc"),
        lambda a: nl.pinv(a, 0.5),
    ):
        check_function(f, REPEATED, second_order=False)


@pytest.mark.parametrize("hermitian", [False, True])
def test_a_pseudo_inverse_at_repeated_singular_values(hermitian):
    check_function(lambda a: nl.pinv(a, hermitian=hermitian), np.eye(3))


@pytest.mark.parametrize("rows", [3, 4, 5])
@pytest.mark.parametrize("values", [[2, 2, 1e-9, 0], [2, 2, 0.1, 0.1], [3, 2, 0, 0]])
def test_a_truncation_among_repeated_singular_values(rows, values):
    def f(a):
        return nl.lstsq(a, np.arange(1.0, rows + 1), rcond=0.1)[0]

    check_function(f, np.eye(rows, 4) * values, second_order=False)


def matrix_logarithm(a):
    values, vectors = nl.eigh(a)
    return (vectors * np.log(values)) @ vectors.T


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: nl.eigh(a)[1][1, 0], REPEATED),
        (lambda a: matrix_logarithm(a)[1, 0], REPEATED),
        (lambda a: np.sum(matrix_logarithm(a)), np.eye(3)),  # no cotangent reaches the vectors
        (lambda a: matrix_logarithm(a)[1, 0], REPEATED + np.diag([0, 1e-13, 0])),
        (lambda a: nl.svd(a)[0][1, 1], REPEATED + np.diag([0, 1e-11, 0])),
        (lambda a: nl.svd(a)[0][1, 1], REPEATED),
        (lambda a: nl.svd(a, False)[0][0, 1], np.ones((3, 2))),
        (lambda a: nl.svd(a)[0][0, 3], DATA[:, :2]),
        (lambda a: nl.svd(a)[2][2, 0], DATA[:2]),
        (lambda a: nl.qr(a, "complete")[0][0, 3], DATA[:, :2]),
        (lambda a: nl.qr(a)[0][0, 1], np.ones((3, 2))),
    ],
)
def test_no_number_is_given_where_there_is_no_derivative(f, a):
    with pytest.raises(ft.NoRuleError, match="no derivative"):
        ft.grad(f)(a)
    with contextlib.suppress(ft.NoRuleError):
        assert np.isnan(ft.jvp(f, (a,), (DATA[: len(a), : a.shape[1]],))[1])
