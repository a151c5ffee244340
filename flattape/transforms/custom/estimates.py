"""Estimates the Jacobian of a flat function by differences, and judges the error of each entry."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from flattape.transforms.custom.differences import FlatFunction, Line, Slopes
from flattape.transforms.custom.stairs import above_stairs

_APART = 10  # errors of a finer slope, from which it overrules one that jumped a feature
_SETTLED, _SETTLED_BELOW = 1e-7, 3e-3  # an error and a step, both relative, that end the search
_NEARBY = 0.05  # of an entry's size: the slopes that far away give a scale to a slope of 0
_AS_NOISY = 30  # times the errors that the other entries have
_LEAST_FLOOR, _MOST_FLOOR = 1e-6, 0.1  # of rtol, as a result's change over an entry's size
_ROUNDING_FLOOR = 1e-12


class Accuracy(NamedTuple):
    """The step for each entry of the input, NaN to have it chosen, and the errors allowed."""

    steps: np.ndarray
    rtol: float
    atol: float


class Trouble(IntEnum):
    """The likeliest cause of a large error."""

    ROUGH = 0
    STAIRS = 1
    ROUNDING = 2
    DOMAIN = 3


class Estimates:
    """A Jacobian by differences. Its matrices have a row for each result, and a column per entry.

    An entry of `excess` is positive where the error is more than is allowed.
    """

    def __init__(
        self, function: FlatFunction, point: np.ndarray, value: np.ndarray, accuracy: Accuracy
    ) -> None:
        """Call `function`, whose `value` at `point` is known, around it. Do so `quietly`."""
        lines = (
            Line(function, point, j, value, step if step > 0 else None)
            for j, step in enumerate(accuracy.steps.tolist())
        )
        columns = [_column(*pair) for pair in zip(lines, accuracy.steps > 0, strict=True)]
        self.failures = [failure for _, failure in columns]  # an exception of each column's calls
        found = _Found(*np.stack([column for column, _ in columns], axis=-1))

        allowed = accuracy.atol + accuracy.rtol * np.fmax(abs(found.slopes), found.nearby)
        # A result that hardly depends on an entry is judged by its own size.
        scales = abs(value)[:, None] / found.sizes
        noise = found.errors / np.fmax(scales, abs(found.slopes))
        level = _AS_NOISY * np.max(
            noise, initial=0.0, where=(found.errors <= allowed) & (noise > 0)
        )
        level = np.clip(level, _LEAST_FLOOR * accuracy.rtol, _MOST_FLOOR * accuracy.rtol)
        floors = max(level, _ROUNDING_FLOOR) * scales
        is_slight = np.maximum(found.best_errors, accuracy.rtol * abs(found.best)) <= floors
        is_slight &= found.errors > allowed

        self.slopes = np.where(is_slight, found.best, found.slopes)
        self.errors = np.where(is_slight, found.best_errors, found.errors)
        excess = self.errors - np.where(is_slight, floors, allowed)
        self.excess = np.where(np.isfinite(self.errors), excess, np.inf)
        self.excess[~np.isfinite(value)] = 0.0  # its slopes are NaN, which nobody can overlook
        self.troubles = found.troubles.astype(np.int8)
        self.better_steps = np.where(found.best_errors <= allowed, found.best_steps, np.nan)

    def trusted(self) -> np.ndarray:
        """Return the slopes as a flat array, with NaN for each whose error is too large."""
        return np.where(self.excess > 0, np.nan, self.slopes).ravel()


class _Found(NamedTuple):
    """What the differences show, for each result and one entry or all."""

    slopes: np.ndarray  # at the given step, or else the best
    errors: np.ndarray
    best: np.ndarray  # at any step that was tried
    best_errors: np.ndarray
    best_steps: np.ndarray
    nearby: np.ndarray
    sizes: np.ndarray
    troubles: np.ndarray


def _column(line: Line, has_step: bool) -> tuple[_Found, str | None]:
    """Return what the differences along a line show, and any exception that they have met."""
    has_stairs, best = above_stairs(line, _best(line, has_step))
    values, errors, _ = chosen = line.fit(0).slopes if has_step else best
    errors = np.where(has_stairs, np.fmax(errors, abs(values - best.values) + best.errors), errors)
    is_rounding = has_step & ~(errors > 2 * line.fit(0).rounding)
    troubles = np.select(
        [has_stairs, np.isinf(best.errors), is_rounding],
        [Trouble.STAIRS, Trouble.DOMAIN, Trouble.ROUNDING],
    )
    best_steps = line.offset(best.rungs)
    nearby = _nearby(line, chosen.rungs)
    sizes = np.full(len(values), max(line.size, line.offset(0), 1.0))
    found = _Found(values, errors, best.values, best.errors, best_steps, nearby, sizes, troubles)
    return found, line.failure


def _best(line: Line, has_step: bool) -> Slopes:
    """Pick each result's slope of least error. Without a step, stop once all have settled."""
    best = line.fit(line.rungs[0]).slopes
    for rung in line.rungs[1:]:
        slopes, _, _, rounding = line.fit(rung)
        overrules = abs(slopes.values - best.values) > _APART * slopes.errors + best.errors
        best = best.replaced(overrules | (slopes.errors < best.errors), slopes)
        is_settled = (best.errors <= _SETTLED * abs(best.values)) | (slopes.errors <= 2 * rounding)
        is_settled = (is_settled & np.isfinite(slopes.errors)) | ~np.isfinite(line.centre)
        if not has_step and line.offset(rung) <= _SETTLED_BELOW * line.size and is_settled.all():
            break
    return best


def _nearby(line: Line, rungs: np.ndarray) -> np.ndarray:
    """Return the gentlest of each result's long chords. A step beyond the entry takes it as 0."""
    top = line.rungs[0]
    is_zero = line.offset(rungs) > abs(line.entry)
    gentlest = np.full(len(rungs), np.nan)
    for rung in [top - 1, *line.rungs]:
        counts = (rung <= top) | (~is_zero & (line.offset(rung) >= _NEARBY * line.size))
        if counts.any():
            chords = np.fmin(*map(abs, line.secants(rung)))
            gentlest = np.where(counts, np.fmin(gentlest, chords), gentlest)
    return gentlest
