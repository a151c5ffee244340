"""A call or two of each NumPy function that can meet a traced value. `x` has shape (3, 4)."""

import numpy as np
from numpy import fft, linalg
from numpy.lib import scimath
from numpy.polynomial import polynomial

X = np.array([[0.7, -1.3, 2.1, 0.4], [1.6, 0.25, -0.85, 1.15], [-0.45, 1.9, 0.95, -1.7]])
MASK = X > 0.5
HOLES = np.where(np.arange(12).reshape(3, 4) % 5 == 1, np.nan, 0.0)


def square(x):
    return x[:, :3] + 3 * np.eye(3)


def definite(x):
    return x @ x.T + np.eye(3)


def changed(function, target, *args):
    target = target.copy()
    function(target, *args)
    return target


def each(functions, *calls):
    """Each call, which takes the function and `x`, for each of the functions."""
    if isinstance(functions, str):
        functions = [getattr(np, name) for name in functions.split()]
    return [(function, call) for function in functions for call in calls]


def of_x(f, x):
    return f(x)


def of_row(f, x):
    return f(x[0])


def of_rows(f, x):
    return f(x[0], x[1])


def along_an_axis(f, x):
    return f(x, axis=0)


WITH_DERIVATIVE = [
    # Moves
    *each(
        "atleast_1d atleast_2d atleast_3d copy diag diagflat diagonal flip fliplr flipud "
        "matrix_transpose ravel rot90 sort squeeze transpose tril triu unstack real real_if_close "
        "unique unique_values trace nan_to_num sinc i0 column_stack concatenate dstack hstack "
        "stack vstack",
        of_x,
    ),
    *each([fft.fftshift, fft.ifftshift, linalg.diagonal, linalg.matrix_transpose], of_x),
    *each([linalg.trace], of_x),
    *each("array_split hsplit split", lambda f, x: f(x.T[:, :2], 2)),
    *each("vsplit", lambda f, x: f(x.T, 2)),
    *each("dsplit", lambda f, x: f(x[None], 2)),
    *each("delete expand_dims repeat roll rollaxis take tile", lambda f, x: f(x, 1)),
    *each("partition", lambda f, x: f(x, 1), lambda f, x: f(x, (2, 7), axis=None)),
    *each("moveaxis swapaxes", lambda f, x: f(x, 0, 1)),
    *each("reshape resize", lambda f, x: f(x, (2, 6))),
    *each("broadcast_to", lambda f, x: f(x, (2, 3, 4))),
    *each("append broadcast_arrays meshgrid union1d setdiff1d setxor1d", of_rows),
    *each("intersect1d", lambda f, x: f(x, x[1])),
    *each("unique_all unique_counts unique_inverse", lambda f, x: f(x).values),
    *each("astype", lambda f, x: f(x, np.float64)),
    *each("block", lambda f, x: f([[x, x], [np.ones((1, 8))]])),
    *each("choose", lambda f, x: f([0, 2, 1, 0], x)),
    *each("compress", lambda f, x: f([True, False, True], x, axis=0)),
    *each("extract", lambda f, x: f(MASK, x)),
    *each("insert", lambda f, x: f(x[0], 1, x[1, 1]), lambda f, x: f(np.ones(2), 1, x[1])),
    *each("take_along_axis", lambda f, x: f(x, np.argsort(x), 1)),
    *each("trim_zeros", lambda f, x: f(np.pad(x[0], 1))),
    *each("where", lambda f, x: f(x > 0, x, x[0, 0])),
    *each("select", lambda f, x: f([x > 1, x < 0], [x**2, x], x[0, 0])),
    *each("piecewise", lambda f, x: f(x, [x > 1, x < 0], [np.sin, lambda v: v * v, 2.0])),
    *each("full_like", lambda f, x: f(x, x[0]), lambda f, x: f(X, x[0, 0])),
    *each([np.lib.stride_tricks.sliding_window_view], lambda f, x: f(x, 2, axis=1)),
    *each(
        "pad",
        *(
            lambda f, x, mode=mode: f(x, (1, 2), mode)
            for mode in ("edge", "wrap", "mean", "median", "maximum", "linear_ramp")
        ),
        lambda f, x: f(x, 2, "reflect", reflect_type="odd"),
        lambda f, x: f(X, 1, constant_values=x[0, 0]),
    ),
    # Writes, into traced and into plain arrays
    *(
        case
        for target in (lambda x: x, lambda x: X)
        for case in [
            *each("copyto fill_diagonal", lambda f, x, t=target: changed(f, t(x), x[0] ** 2)),
            *each("place putmask", lambda f, x, t=target: changed(f, t(x), MASK, x[0] ** 2)),
            *each("put", lambda f, x, t=target: changed(f, t(x), [5, 1, 5], x[0, :3] ** 2)),
            *each(
                "put_along_axis",
                lambda f, x, t=target: changed(f, t(x), np.array([[1], [0], [3]]), x[:, :1], 1),
            ),
        ]
    ),
    *each("fill_diagonal", lambda f, x: changed(f, X, [x[0, 0], x[0, 1]])),
    *each("atleast_1d", lambda f, x: x[0][f(1, x)[0]]),
    *each("broadcast_arrays meshgrid vdot", lambda f, x: f([1, 2], [x[0, 0], x[0, 1]])),
    *each("unique", lambda f, x: f(x[[1, 0, 1]], True, True, True, axis=0)),
    # Reductions, scans and statistics
    *each("mean", lambda f, x: f(x, axis=1, where=[1, 0, 1, 1])),
    *each("sum", lambda f, x: f(x, axis=1, where=[2, 0, -1, 1])),
    *each("max", lambda f, x: f(x, where=[2, 0, -1, 1], initial=0)),
    *each("gradient", lambda f, x: f(X[0], [0, 1, 2, 3 + x[0, 0] - X[0, 0]])),
    *each("bincount", lambda f, x: f([True, False, True, True], x[0])),
    *each("gradient", lambda f, x: f(x[0], np.arange(4.0) + (x[1] - X[1]))),
    *each(
        "amax amin average cumprod cumsum diff gradient max mean median min prod ptp std sum "
        "trapezoid var",
        of_x,
        along_an_axis,
    ),
    *each("max min prod sum", lambda f, x: f(x[1:], axis=1, initial=x[0, 0])),
    *each("cumulative_prod cumulative_sum", along_an_axis),
    *each(
        "nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar",
        lambda f, x: f(x + HOLES),
        lambda f, x: f(x + HOLES, axis=1),
    ),
    *each("nan_to_num", lambda f, x: f(x + HOLES, nan=x[0, 0])),
    *each(
        "percentile quantile",
        lambda f, x: f(x, [0.3, 0.8], axis=1),
        lambda f, x: f(x, x[0, 0]),
        lambda f, x: f(x, 0.3, method="hazen"),
    ),
    *each("nanpercentile nanquantile", lambda f, x: f(x + HOLES, 0.3, axis=1)),
    *each("average", lambda f, x: f(x[0], weights=x[1] ** 2), lambda f, x: f(X, weights=x)),
    *each("corrcoef cov ediff1d", of_x),
    *each("cov", lambda f, x: f(x[0], x[1], aweights=x[2] ** 2)),
    *each("gradient trapezoid", lambda f, x: f(x[0], np.cumsum(x[1] ** 2))),
    *each("bincount", lambda f, x: f([0, 3, 0, 1], x[0], 6)),
    *each(
        "histogram", lambda f, x: f(x, 3), lambda f, x: f(X, [-2, 0, 3], weights=x, density=True)
    ),
    *each("histogram_bin_edges", lambda f, x: f(x, 3)),
    *each("histogram2d", lambda f, x: f(x[0], x[1], 3, weights=x[2])),
    *each("histogramdd", lambda f, x: f(x.T, 3, weights=x[2])[0]),
    *each("apply_along_axis", lambda f, x: f(np.cumprod, 0, x), lambda f, x: f(max, 1, x)),
    *each("apply_over_axes", lambda f, x: f(np.sum, x, [0])),
    # Elementwise
    *each("clip", lambda f, x: f(x, -1.0, x[0, 0] + 0.1)),
    *each("unwrap", lambda f, x: f(2 * x)),
    *each([scimath.sqrt, scimath.log, scimath.log2, scimath.log10], lambda f, x: f(x * x)),
    *each([scimath.arccos, scimath.arcsin, scimath.arctanh], lambda f, x: f(x / 3)),
    *each([scimath.logn, scimath.power], lambda f, x: f(x[0] ** 2 + 1, x[1] ** 2)),
    # Products
    *each("convolve correlate dot inner kron outer vdot", of_rows),
    *each(
        "convolve correlate",
        *(
            lambda f, x, m=mode, n=n, k=k: f(x.ravel()[:n], x.ravel()[-k:], m)
            for mode in ("full", "same", "valid")
            for n, k in [(5, 2), (2, 5), (4, 3), (3, 4), (2, 4)]
        ),
    ),
    *each([linalg.outer, linalg.vecdot, linalg.matmul], of_rows),
    *each([np.cross, linalg.cross], lambda f, x: f(x[:, :3], x[:, 1:])),
    *each("kron", lambda f, x: f(x, x[:2, :2])),
    *each([np.tensordot, linalg.tensordot], lambda f, x: f(x, x.T, axes=1)),
    *each(
        "einsum",
        lambda f, x: f("ij,kj", x, x),
        lambda f, x: f("ij,ij->", x, X),
        lambda f, x: f("ii->i", x[:, :3]),
        lambda f, x: f("ii", x[:, :3]),
        lambda f, x: f("ij,kj,kl,l->il", x, X, x, x[0], optimize=True),
        lambda f, x: f("...j,...j->...", x[:, None], x),
        lambda f, x: f("bi,bj->bij", x, x[:1]),
        lambda f, x: f("aB,", x, x[0, 0]),
        lambda f, x: f("ij,k->", x, x[0]),
        lambda f, x: f(x, [0, 1], x, [2, 1], [2, 0]),
    ),
    # Grids, interpolation and polynomials
    *each("linspace logspace geomspace", lambda f, x: f(x[0, 0], x[1, 0], 4)),
    *each("linspace", lambda f, x: f(0, x[0], 3, endpoint=False, retstep=True)),
    *each(
        "interp",
        lambda f, x: f(x[0], np.sort(x[1]), x[2]),
        lambda f, x: f(x[0, 0], [0, 1, 2], [3, 1, 4]),
        lambda f, x: f(X, [0, 1], [3, 1], left=x[0, 0], right=x[0, 1]),
        lambda f, x: f(x[0], x[1], x[2], period=2.7),
    ),
    *each("interp", lambda f, x: np.nan_to_num(f(X, [-np.inf, 1, 3], x[0, :3]))),
    *each("convolve", lambda f, x: f(x[0], [1, np.nan, 2])[[0, -1]]),
    *each("poly polyder polyint vander", of_row),
    *each("polyadd polymul polysub polyval", of_rows),
    *each("polydiv", lambda f, x: f(x[0], x[1, :2])),
    *each("polyfit", lambda f, x: f(x[0], x[1], 2), lambda f, x: f(x[0], x[1], 1, cov=True)),
    *each([polynomial.polygrid2d, polynomial.polyval2d], lambda f, x: f(x[0], x[1], x)),
    # Linear algebra
    *each([linalg.det, linalg.inv, linalg.slogdet, linalg.cond], lambda f, x: f(square(x))),
    *each([linalg.cond], *(lambda f, x, p=p: f(square(x), p) for p in (1, -2, "fro", "nuc"))),
    *each([linalg.cholesky, linalg.eigvalsh], lambda f, x: f(definite(x))),
    *each([linalg.eigh], lambda f, x: [part**2 for part in f(definite(x))]),
    *each([linalg.svd], lambda f, x: [part**2 for part in f(x, full_matrices=False)]),
    *each([linalg.qr, linalg.pinv, linalg.svdvals], of_x),
    *each([linalg.norm, linalg.matrix_norm, linalg.vector_norm], of_x),
    *each([linalg.solve, linalg.tensorsolve], lambda f, x: f(square(x), x[:, 3])),
    *each([linalg.tensorinv], lambda f, x: f(square(x), 1)),
    *each([linalg.lstsq], lambda f, x: f(x.T[:, :2], x[2])[:2]),
    *each([linalg.matrix_power], lambda f, x: f(square(x), 5), lambda f, x: f(square(x), -2)),
    *each([linalg.multi_dot], lambda f, x: f([x, x.T, X, x[0]])),
]

ONLY_IN_NEWER_NUMPY = each(
    [polynomial.polyvalnd] if hasattr(polynomial, "polyvalnd") else [],
    lambda f, x: f((x[0], x[1]), x),
)

WITHOUT_DERIVATIVE = [
    *each(
        "all angle any argmax argmin argsort argwhere around array2string array_repr array_str "
        "common_type count_nonzero fix flatnonzero imag iscomplex iscomplexobj isneginf isposinf "
        "isreal isrealobj lexsort min_scalar_type nanargmax nanargmin ndim nonzero ones_like "
        "result_type round shape size zeros_like tril_indices_from triu_indices_from",
        of_x,
    ),
    *each([linalg.matrix_rank], of_x),
    *each("allclose array_equal array_equiv isclose isin", of_rows),
    *each("may_share_memory shares_memory", lambda f, x: f(x, x[1])),
    *each("digitize searchsorted", lambda f, x: f(np.sort(x[0]), np.sort(x[1]))),
    *each("argpartition", lambda f, x: f(x, 1)),
    *each("can_cast", lambda f, x: f(x, np.float32)),
    *each("diag_indices_from", lambda f, x: f(x[:, :3])),
    *each("einsum_path", lambda f, x: f("ij,kj", x, x)[1]),
    *each("empty_like", lambda f, x: f(x).shape),
]

# NumPy does not hand these over, except through `like`. Lifting does.
MAKERS = [
    *each("array asanyarray asarray ascontiguousarray asfortranarray require", of_x),
    *each("array asarray", lambda f, x: f([[x[0, 0], 1], x[1, :2]], dtype=float)),
    *each("arange", lambda f, x: f(x[0, 0], x[0, 2], x[0, 3])),
    *each("fromfunction", lambda f, x: f(lambda i, j: i * x[0, 0] + j, (2, 2))),
    *each("fromiter", lambda f, x: f((v * v for v in x[0]), float)),
    *each("full", lambda f, x: f((2, 4), x[0]), lambda f, x: f(2, x[0, 0])),
    *each("eye identity ones tri zeros", lambda f, x: (1 + f(4, like=x)) * x[0]),
    *each("empty", lambda f, x: changed(np.copyto, f(4, like=x), x[0])),
]

_NOT_FLOATS = (
    "busday_count busday_offset datetime_as_string frombuffer fromfile fromstring genfromtxt "
    "is_busday ix_ loadtxt packbits ravel_multi_index unpackbits unravel_index"
)
# They take text, dates, records, files or integers, so a traced value is no use to them.
NOT_FOR_FLOATS = set(_NOT_FLOATS.split())
MODULES_NOT_FOR_FLOATS = ("char", "strings", "recfunctions")
