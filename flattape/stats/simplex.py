"""Has the log-densities whose parameters or data are shares of a whole."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from flattape.eager.rules.elementwise import TRACED_ROWS, require_passive
from flattape.eager.special.softmax import below_peak
from flattape.eager.values.announcements import announcing
from flattape.eager.values.operands import plain, shape_of
from flattape.eager.values.stand_in import RealArray
from flattape.stats.checks import common_shape, entry, fail, first, real, reject
from flattape.stats.node import record, undefined

SIMPLEX_TOLERANCE = 1e-9  # SciPy's
_chain, _polygamma_step = TRACED_ROWS["chain"], TRACED_ROWS["polygamma_step"]


def categorical_logit_logpmf(k: ArrayLike, logits: ArrayLike) -> float:
    """Sum the log-probabilities of the classes `k` under `softmax(logits, axis=-1)`.

    `k` broadcasts against the other axes of `logits`.
    """
    name = "categorical_logit_logpmf"
    k = require_passive(real(name, "k", k), f"the class k of {name}")
    logits = real(name, "logits", logits)
    numbers, shape = plain(logits), shape_of(logits)
    if not shape or not shape[-1]:
        fail(name, f"logits has shape {shape}", "Give it a last axis with an entry for each class.")
    classes = shape[-1]
    is_wrong = (k != np.rint(k)) | (k < 0) | (k >= classes)
    wanted = f"a whole number from 0 to {classes - 1}"
    reject(name, "k", k, is_wrong, wanted, "Number the classes from 0.")
    if 0 in common_shape(name, {"k": shape_of(k), "the rows of logits": shape[:-1]}):
        return 0.0
    if not np.isfinite(numbers.max(axis=-1)).all():
        with announcing(name, (k, logits)):
            return undefined([logits])
    starts = np.arange(0, numbers.size, classes).reshape(shape[:-1])
    counts = np.bincount(np.ravel(starts + np.asarray(k, int)), minlength=numbers.size)
    counts = counts.reshape(-1, classes).astype(float)
    with np.errstate(all="ignore"):
        shifted, _, _, rest = _softmax_parts(numbers)
        value = float(np.sum(_chain(counts, shifted - np.log1p(rest))))
    with announcing(name, (k, logits)):
        return record(value, [logits], partial(_categorical_slopes, counts))


def _softmax_parts(logits: RealArray) -> tuple[RealArray, np.ndarray, RealArray, RealArray]:
    """Return the rows less their peaks, the peaks' mask, and the exponentials of those rows.

    The fourth result is each row's sum of exponentials without the peak's.
    """
    shifted, is_peak = below_peak(np.reshape(logits, (-1, logits.shape[-1])))
    weights = np.exp(shifted)
    return shifted, is_peak, weights, np.sum(np.where(is_peak, 0.0, weights), axis=1, keepdims=True)


def _categorical_slopes(
    counts: np.ndarray, values: list[RealArray], which: tuple[int, ...]
) -> list[RealArray]:
    """Return `counts - trials * p`, arranged not to cancel when `p` is near 1."""
    _, is_peak, weights, rest = _softmax_parts(values[0])
    others = np.where(is_peak, rest, 1.0 + rest - weights)
    misses = counts.sum(axis=1, keepdims=True) - counts
    return [(counts * others - misses * weights) / (1.0 + rest)]


def dirichlet_logpdf(x: ArrayLike, alpha: ArrayLike) -> float:
    """Sum the Dirichlet log-density of points on the simplex, with the concentrations `alpha`.

    As in SciPy, components lie along the first axis of `x`. The last component may be left out,
    and is then what the others leave of 1.
    """
    name = "dirichlet_logpdf"
    arguments = [real(name, "x", x), real(name, "alpha", alpha)]
    x, alpha = plain(arguments)
    if np.ndim(alpha) != 1 or not len(alpha):
        fail(name, f"alpha has shape {np.shape(alpha)}", "Pass a vector.")
    if np.ndim(x) not in (1, 2) or len(alpha) - len(x) not in (0, 1):
        problem = f"x has shape {np.shape(x)}, but alpha has {len(alpha)} entries"
        fail(name, problem, "Put the components along the first axis of x, a point in each column.")
    reject(name, "alpha", alpha, alpha < 0.0, "positive")
    reject(name, "x", x, (x < 0.0) | (x > 1.0), "between 0 and 1")
    sums, is_complete = x.sum(axis=0), len(x) == len(alpha)
    if np.any(wrong := abs(sums - 1.0) > SIMPLEX_TOLERANCE if is_complete else sums > 1.0):
        problem = f"{entry('x.sum(axis=0)', sums, first(wrong))}, which is off the simplex"
        fail(name, problem, "Divide each point by the sum of all its components.")
    if np.isnan(sums).any() or not np.all((alpha > 0.0) & (alpha < np.inf)):
        with announcing(name, arguments):
            return undefined(arguments)
    points = _all_components(x, len(alpha))
    with np.errstate(all="ignore"):
        log_beta = np.sum(special.gammaln(alpha)) - special.gammaln(np.sum(alpha))
        value = np.sum(special.xlogy(alpha[:, None] - 1.0, points)) - points.shape[1] * log_beta
    with announcing(name, arguments):
        return record(float(value), arguments, _dirichlet_slopes)


def _all_components(x: RealArray, count: int) -> RealArray:
    """Return the points as columns of `count` components, adding the last if it was left out."""
    points = x if x.ndim == 2 else x[:, None]
    if len(points) == count:
        return points
    return np.concatenate([points, 1.0 - np.sum(points, axis=0, keepdims=True)])


def _dirichlet_slopes(values: list[RealArray], which: tuple[int, ...]) -> list[RealArray]:
    x, alpha = values
    points, slopes = _all_components(x, len(alpha)), []
    if 0 in which:
        in_points = _chain(alpha[:, None] - 1.0, 1.0 / points)
        slopes.append(in_points if len(x) == len(alpha) else in_points[:-1] - in_points[-1])
    if 1 in which:
        # The sum of the others, without subtracting an entry that may dwarf them.
        before, after = (np.cumsum(np.concatenate([[0.0], a[:-1]])) for a in (alpha, alpha[::-1]))
        normaliser = _polygamma_step(0.0, alpha, before + after[::-1])
        slopes.append(np.sum(np.log(points), axis=1) + points.shape[1] * normaliser)
    return slopes
