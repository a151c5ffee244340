"""Has the multivariate normal log-density. Only its matrix's lower triangle has a derivative."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from flattape.eager.values.announcements import announcing
from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.nan_checks import outside_support
from flattape.eager.values.operands import innermost, plain, shape_of
from flattape.eager.values.stand_in import Real, RealArray, Shape
from flattape.ops.op import CONSTANTS, PlainReal
from flattape.stats.checks import common_shape, entry, fail, first, real, reject
from flattape.stats.node import record, sum_to, undefined

_NAME = "multivariate_normal_logpdf"
SYMMETRY_TOLERANCE = 1e-8  # of a correlation


def multivariate_normal_logpdf(
    x: ArrayLike,
    mean: ArrayLike | None = None,
    cov: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
) -> float:
    """Sum the multivariate normal log-density of points that lie along the last axis of `x`.

    `mean` broadcasts against `x`. `cov` is a matrix, the diagonal of one, or one variance, by
    default 1. In its place, `cholesky` is a lower triangular factor `L` of the covariance
    `L @ L.T`.
    """
    if cov is not None and cholesky is not None:
        fail(_NAME, "both cov and cholesky were given", "Pass one of them.")
    given, is_factor = (x, mean, cov, cholesky), cholesky is not None
    label, matrix = ("cholesky", cholesky) if is_factor else ("cov", 1.0 if cov is None else cov)
    x, matrix = real(_NAME, "x", x), real(_NAME, label, matrix)
    mean = 0.0 if mean is None else real(_NAME, "mean", mean)
    size = (shape_of(matrix) or shape_of(mean) or (1,))[-1]
    if shape_of(matrix) not in ((), (size,), (size, size)) or not size:
        fail(_NAME, f"{label} has shape {shape_of(matrix)}", "Pass a square matrix.")
    # As in SciPy, these are points of one dimension. A further axis would misalign several means.
    if size == 1 and shape_of(x)[-1:] != (1,) and (len(shape_of(mean)) < 2 or not shape_of(x)):
        x = np.reshape(x, (*shape_of(x), 1))
    for name, shape in (("x", shape_of(x)), ("mean", shape_of(mean) or (size,))):
        if shape[-1:] != (size,):
            problem = f"{name} has shape {shape}, but the distribution has dimension {size}"
            fail(_NAME, problem, f"Give the last axes of x, mean and {label} the same length.")
    shape = common_shape(_NAME, {"x": shape_of(x), "mean": shape_of(mean)})
    is_diagonal = len(shape_of(matrix)) < 2
    if _has_left_range(plain(matrix), is_factor):
        with announcing(_NAME, given):
            return undefined([x, mean, matrix])
    if is_diagonal:
        reject(_NAME, label, plain(matrix), plain(matrix) < 0.0, "positive")
        diagonal = np.broadcast_to(plain(matrix) if is_factor else np.sqrt(plain(matrix)), size)
    else:
        factor = (_checked_factor if is_factor else _factorised)(plain(matrix))
        diagonal = np.diag(factor)

    with np.errstate(all="ignore"):
        residuals = np.reshape(plain(x) - plain(mean), (-1, size))
    if not len(residuals):
        return 0.0
    if not np.isfinite(residuals).all():
        with announcing(_NAME, given):
            return undefined([x, mean, matrix]) if np.isnan(residuals).any() else outside_support()
    log_volume = np.sum(np.log(diagonal)) + size * CONSTANTS["ln_root_2pi"]
    with np.errstate(all="ignore"):
        whitened = residuals / diagonal if is_diagonal else _solve(factor, residuals.T)
        value = -0.5 * np.sum(whitened**2) - len(residuals) * log_volume
    with announcing(_NAME, given):
        if is_diagonal:
            return record(
                float(value), [x, mean, matrix], partial(_diagonal_slopes, shape, is_factor)
            )
        if innermost([matrix]) is not None:
            matrix = np.tril(matrix)  # what is not read gets no edge
        return record(float(value), [x, mean, matrix], partial(_slopes, shape, factor, is_factor))


def _has_left_range(matrix: PlainReal, is_factor: bool) -> bool:
    """Say whether a covariance or its factor is not finite, or has a 0 on its diagonal.

    That is what overflow and underflow make of a valid one.
    """
    if np.ndim(matrix) < 2:
        return not (np.isfinite(matrix).all() and np.all(matrix))
    read = np.tril(matrix) if is_factor else matrix
    return not (np.isfinite(read).all() and np.diag(read).all())


def _checked_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the lower triangle of the user's Cholesky factor, or raise if it is not one."""
    factor = np.tril(matrix)
    if (wrong := np.diag(factor) <= 0.0).any():
        problem = f"{entry('cholesky', factor, first(wrong) * 2)}, but must be positive"
        fail(_NAME, problem, "Keep the diagonal positive, for example as the exp of a parameter.")
    if not np.tril(matrix, -1).any() and (above := np.triu(matrix, 1)).any():
        problem = f"{entry('cholesky', matrix, first(above != 0))}, so it is upper triangular"
        fail(_NAME, problem, "Pass its transpose, as np.linalg.cholesky gives it.")
    return factor


def _factorised(cov: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of `cov`, or raise if it is not a covariance."""
    spread = np.sqrt(abs(np.diag(cov)))
    if (wrong := abs(cov - cov.T) > np.outer(SYMMETRY_TOLERANCE * spread, spread)).any():
        pair = " and ".join(entry("cov", cov, first(wrong)[::step]) for step in (1, -1))
        fail(
            _NAME,
            f"{pair}, but cov must be symmetric",
            "Pass (cov + cov.T) / 2, or a factor as cholesky=.",
        )
    factor, failed_at = linalg.lapack.dpotrf(cov, lower=True)
    if failed_at:
        lowest = np.linalg.eigvalsh(cov)[0]
        problem = f"cov has the eigenvalue {lowest:.3g}, but must be positive definite"
        fail(
            _NAME,
            problem,
            "Add a little to its diagonal, or fit a factor and pass it as cholesky=.",
        )
    return factor


def _solve(factor: RealArray, right: RealArray, trans: int = 0) -> RealArray:
    options = {"trans": trans, "lower": True, "check_finite": False}
    if innermost([factor, right]) is None:
        return linalg.solve_triangular(factor, right, **options)
    return dispatch(linalg.solve_triangular, (factor, right), options)


def _diagonal_slopes(
    shape: Shape, is_factor: bool, values: list[Real], which: tuple[int, ...]
) -> list[Real]:
    x, mean, spread = values
    scale = spread if is_factor else np.sqrt(spread)
    whitened = (x - mean) / scale
    terms = (
        lambda: -whitened / scale,
        lambda: whitened / scale,
        lambda: (whitened * whitened - 1.0) / (spread if is_factor else 2.0 * spread),
    )
    return [sum_to(shape_of(values[i]), terms[i](), shape) for i in which]


def _slopes(
    shape: Shape, factor: RealArray, is_factor: bool, values: list[Any], which: tuple[int, ...]
) -> list[Real]:
    x, mean, matrix = values
    if innermost([matrix]) is not None:  # the factor has derivatives further out
        factor = matrix if is_factor else np.linalg.cholesky(matrix)
    whitened = _solve(factor, np.reshape(x - mean, (-1, shape[-1])).T)
    pulls, count = _solve(factor, whitened, trans=1), whitened.shape[1]
    slopes = []
    if 0 in which:
        slopes.append(-sum_to(shape_of(x), pulls.T.reshape(shape), shape))
    if 1 in which:
        slopes.append(sum_to(shape_of(mean), pulls.T.reshape(shape), shape))
    if 2 in which and is_factor:
        slopes.append(pulls @ whitened.T - np.diag(count / np.diag(factor)))
    elif 2 in which:
        identity = np.eye(shape[-1])
        inverse = _solve(factor, identity)
        # An entry below the diagonal stands for its mirror image too.
        slopes.append((pulls @ pulls.T - count * (inverse.T @ inverse)) * (1.0 - 0.5 * identity))
    return slopes
