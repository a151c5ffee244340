"""Lets `@njit` code call the densities. Multivariate ones are loops, recorded like the user's."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from flattape.native.api.densities import (
    Invalid,
    broadcasts,
    compile_as,
    compile_univariate,
    refusal,
    undefined,
)
from flattape.native.api.formulas import formula
from flattape.native.frontend.detaching import without_derivative as values_of
from flattape.ops.op import CONSTANTS
from flattape.stats import formulas, simplex, univariate
from flattape.stats.multivariate_normal import SYMMETRY_TOLERANCE, multivariate_normal_logpdf
from flattape.stats.simplex import SIMPLEX_TOLERANCE

_LN_ROOT_2PI = CONSTANTS["ln_root_2pi"]
_xlogy = formula("xlogy(x, y)", ["x", "y"])
_refuse_class = refusal("the class k of categorical_logit_logpmf")

for _density in vars(formulas).values():
    if isinstance(_density, formulas.Density):
        compile_univariate(getattr(univariate, _density.name), _density)


def _categorical(k: ArrayLike, logits: ArrayLike) -> float:
    classes, rows = np.asarray(k), np.asarray(logits)
    _refuse_class(classes)
    count = rows.shape[-1]
    is_valid = count > 0 and broadcasts((classes.shape, rows.shape[:-1]))
    for entry in classes.flat:
        is_valid &= 0 <= entry < count and entry == np.rint(entry)
    if not is_valid:
        raise Invalid("categorical_logit_logpmf", k, logits)
    if not classes.size:
        return 0.0
    table = rows.copy().reshape(-1, count)
    peaks, logarithms = np.empty(len(table), np.int64), np.empty(len(table))
    for i, row in enumerate(table):
        peaks[i], rest = np.argmax(row), 0.0
        if not abs(row[peaks[i]]) < np.inf:
            return undefined(table)
        for j in range(count):
            rest += math.exp(row[j] - row[peaks[i]]) if j != peaks[i] else 0.0
        logarithms[i] = math.log1p(rest)
    shape = np.broadcast_shapes(classes.shape + (1,), rows.shape[:-1] + (1,))  # noqa: RUF005
    chosen = np.broadcast_to(np.expand_dims(classes, -1), shape)
    which = np.broadcast_to(np.arange(len(table)).reshape(rows.shape[:-1] + (1,)), shape)  # noqa: RUF005
    total = 0.0
    for index in np.ndindex(shape):
        at, j = which[index], int(chosen[index])
        total += (table[at, j] - table[at, peaks[at]] if j != peaks[at] else 0.0) - logarithms[at]
    return total


def _dirichlet(x: ArrayLike, alpha: ArrayLike) -> float:
    shares, weights = np.asarray(x), np.asarray(alpha)
    is_complete = len(shares) == len(weights)
    is_valid = len(weights) > 0 and (is_complete or len(shares) + 1 == len(weights))
    if not is_valid or np.any(weights < 0):
        raise Invalid("dirichlet_logpdf", x, alpha)
    count = 1 if shares.ndim == 1 else shares.shape[-1]
    points, total = shares.copy().reshape(len(shares), count), 0.0
    for j in range(count):
        used = 0.0
        for i in range(len(points)):
            is_valid &= not (points[i, j] < 0 or points[i, j] > 1)
            used += points[i, j]
            total += _xlogy((weights[i] - 1.0, points[i, j]))
        is_valid &= not (abs(used - 1.0) > SIMPLEX_TOLERANCE if is_complete else used > 1.0)
        total += 0.0 if is_complete else _xlogy((weights[-1] - 1.0, 1.0 - used))
    if not is_valid:
        raise Invalid("dirichlet_logpdf", x, alpha)
    log_beta = -math.lgamma(weights.sum())
    for weight in weights:
        log_beta += math.lgamma(weight)
    total -= count * log_beta
    if np.isnan(values_of(total)) or not np.all((weights > 0) & (weights < np.inf)):
        return undefined(points) + undefined(weights)
    return total


def _multivariate_normal(
    _: int | None, mean_axes: int | None, cov_axes: int | None, factor_axes: int | None
) -> Callable[..., float] | None:
    """Return what to compile for arguments with these numbers of axes, or None to decline."""
    is_factor, has_mean, has_cov = (x is not None for x in (factor_axes, mean_axes, cov_axes))
    axes = (factor_axes if is_factor else cov_axes) or 0
    if (is_factor and has_cov) or axes > 2:
        return None
    is_full, is_sized = axes == 2, axes > 0
    mean_is_sized, several_means = (mean_axes or 0) > 0, (mean_axes or 0) > 1

    def logpdf(
        x: ArrayLike,
        mean: ArrayLike | None = None,
        cov: ArrayLike | None = None,
        cholesky: ArrayLike | None = None,
    ) -> float:
        points = np.atleast_1d(np.asarray(x))
        centre = np.atleast_1d(np.asarray(mean)) if has_mean else np.zeros(1)
        given = cholesky if is_factor else cov if has_cov else 1.0
        matrix = np.atleast_2d(np.asarray(given)).astype(np.float64)
        size = matrix.shape[1] if is_sized else centre.shape[-1]
        fits = points.shape[-1] == size or (size == 1 and not several_means)
        fits &= size > 0 and (not mean_is_sized or centre.shape[-1] == size)
        fits &= broadcasts((points.shape, centre.shape)) and (len(matrix) == size or not is_full)
        factor = np.tril(matrix) if is_full else matrix
        if fits and not (
            np.isfinite(factor if is_factor else matrix).all()
            and (np.diag(matrix).all() if is_full else matrix.all())
        ):
            return undefined(points) + undefined(centre) + undefined(matrix)
        is_valid = fits
        if is_valid and is_full and not is_factor:
            plain = values_of(matrix)
            spread = np.sqrt(np.abs(np.diag(plain)))
            allowed = np.outer(SYMMETRY_TOLERANCE * spread, spread)
            is_valid = np.all(np.abs(plain - plain.T) <= allowed)
            try:
                factor = np.linalg.cholesky(matrix).copy()
            except Exception:
                is_valid = False
        elif is_valid and is_full:  # an upper triangular factor is a mistake
            is_valid = np.tril(matrix, -1).any() or not np.triu(matrix, 1).any()
        diagonal = np.diag(factor).copy() if is_full else factor[0] + np.zeros(size)
        if not (is_valid and np.isfinite(factor).all() and np.all(diagonal > 0)):
            raise Invalid("multivariate_normal_logpdf", x, mean, cov, cholesky)
        if not (is_full or is_factor):
            diagonal = np.sqrt(diagonal)
        residuals, total = np.ascontiguousarray(points - centre * 1.0).reshape(-1, size), 0.0
        if np.isinf(residuals).any() and not np.isnan(residuals).any():
            return -np.inf
        for row in residuals:
            for i in range(size):
                rest = row[i]
                for j in range(i if is_full else 0):
                    rest -= factor[i, j] * row[j]
                row[i] = rest / diagonal[i]
                total += row[i] * row[i]
        if np.isnan(values_of(total)):
            return undefined(points) + undefined(centre) + undefined(matrix)
        return -0.5 * total - len(residuals) * (np.log(diagonal).sum() + size * _LN_ROOT_2PI)

    return logpdf


compile_as(simplex.categorical_logit_logpmf, lambda k, logits: _categorical if logits else None)
compile_as(
    simplex.dirichlet_logpdf, lambda x, alpha: _dirichlet if x in (1, 2) and alpha == 1 else None
)
compile_as(multivariate_normal_logpdf, _multivariate_normal)
