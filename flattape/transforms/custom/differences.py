"""Finds a function's slopes in one entry of its input by differences, each with its error.

The entry is moved along a ladder of offsets, whose *rungs* count from coarse to fine. The fit
at a rung is a cubic through nine points: the centre, and four rungs on each side. What it leaves
unexplained gives the error, whether the cause is a long step, noise, a kink or a jump.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flattape.tape.interrupts import raise_interrupt_behind

FlatFunction = Callable[[np.ndarray], np.ndarray]

EPSILON = np.finfo(float).eps
RATIO = 3.3137  # from one rung to the next; a simple fraction could keep in step with a period
_REACH, _LEAST_REACH = 0.3, 0.01  # the longest offset, of the entry's size and of 1
_REACH_WITH_STEP = 0.5  # at most, where a given step decides where the rungs lie
_FINEST = 1e-9  # the shortest offset, of the entry's size or of 1, whichever is less
_NOISE = 8  # roundings that a value may be off by
_SAFETY = 5.0  # standard errors, which also covers a kink or a jump anywhere among the points
_ONE_SIDED_SAFETY = 12.0  # such a cubic hides more of a bend

# The points of a fit besides the centre, as a side and a rung beside the fit's own.
_Stencil = tuple[tuple[int, float], ...]
_CENTRAL: _Stencil = tuple((side, rung) for side in (1, -1) for rung in (-1, 0, 1, 2))
_ONE_SIDED = {side: tuple((side, half / 2) for half in range(-2, 6)) for side in (1, -1)}


class Slopes(NamedTuple):
    """An estimate of each result's slope, with its error and the rung that gave it."""

    values: np.ndarray
    errors: np.ndarray  # inf where there is no estimate
    rungs: np.ndarray

    def replaced(self, where: np.ndarray, new: "Slopes") -> "Slopes":
        """Return these slopes, with the `new` ones in their place where the mask says so."""
        return Slopes(*(np.where(where, *pair) for pair in zip(new, self, strict=True)))


class Fit(NamedTuple):
    """What the points around one rung say about each result."""

    slopes: Slopes
    bends: np.ndarray  # half the second derivatives
    odd_errors: np.ndarray  # those of the mean of the two sides' slopes, which a kink spares
    rounding: np.ndarray  # its share of either error


class Line:
    """A function's values as one entry of `point` moves. Use it `quietly`.

    `centre` is the value at the point. With a `step`, the finest fit is rung 0, at that step.
    """

    def __init__(
        self,
        function: FlatFunction,
        point: np.ndarray,
        index: int,
        centre: np.ndarray,
        step: float | None = None,
    ) -> None:
        self._function, self._point, self._index = function, point, index
        self.centre, self.entry = centre, float(point[index])
        self.size = abs(self.entry) if (step or 0.0) < abs(self.entry) < math.inf else 1.0
        self.failure: str | None = None  # the last exception that a call has raised
        self._step = step or max(_REACH * self.size, _LEAST_REACH) / RATIO
        self._rises: dict[tuple[int, float], np.ndarray] = {}
        self._fits: dict[int, Fit] = {}
        self.rungs = self._all_rungs() if step is None else self._rungs_above(step)

    def _all_rungs(self) -> list[int]:
        finest = max(_FINEST * min(self.size, 1.0), _NOISE * EPSILON * self.size)
        rungs, rung = [], 0
        while self.offset(rung + 2) > finest:
            # For a tiny entry, skip from the scale of 1 to its own.
            if self.offset(rung + 2) > _FINEST or self.offset(rung - 1) < self.size:
                rungs.append(rung)
            rung += 1
        return rungs

    def _rungs_above(self, step: float) -> list[int]:
        span = math.log(_REACH_WITH_STEP * self.size, RATIO) - math.log(step, RATIO)
        return list(range(min(0, 1 - math.floor(span)), 1))

    def offset(self, rung: float | np.ndarray) -> Any:
        """Return how far a rung, or each of several, lies from the centre."""
        return self._step * np.power(RATIO, -rung)

    def rise_at(self, offset: float) -> np.ndarray:
        """Call the function, and return how far its results have moved: NaN outside its domain."""
        moved = self._point.copy()
        moved[self._index] += offset
        try:
            rise = self._function(moved) - self.centre
        except Exception as error:
            raise_interrupt_behind(error)
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
            return np.full(len(self.centre), np.nan)
        return np.where(np.isfinite(rise), rise, np.nan)

    def rise(self, side: int, rung: float) -> np.ndarray:
        """Return the rise at a rung, for one call at most. `side` is 1 or -1."""
        if (side, rung) not in self._rises:
            offset = side * self.offset(rung)
            taken = (self.entry + offset) - self.entry
            self._rises[side, rung] = self.rise_at(offset) * np.divide(offset, taken)
        return self._rises[side, rung]

    def secants(self, rung: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes of the chords to a rung, above the centre and below it."""
        return self.rise(1, rung) / self.offset(rung), -self.rise(-1, rung) / self.offset(rung)

    def central_fit(self, rung: int) -> Fit:
        return self._fitted(_CENTRAL, rung)

    def fit(self, rung: int) -> Fit:
        """Return the central fit, or for results whose domain ends within it a one-sided one."""
        if rung not in self._fits:
            fit = self.central_fit(rung)
            for side, stencil in _ONE_SIDED.items():
                lacks = np.isinf(fit.slopes.errors)
                if lacks.any() and (lacks & np.isfinite(self.rise(side, rung - 1))).any():
                    slopes, *rest = self._fitted(stencil, rung)
                    merged = [np.where(lacks, *pair) for pair in zip(rest, fit[1:], strict=True)]
                    fit = Fit(fit.slopes.replaced(lacks, slopes), *merged)
            self._fits[rung] = fit
        return self._fits[rung]

    def _fitted(self, stencil: _Stencil, rung: int) -> Fit:
        offsets, weights, to_residuals = _cubic(stencil)
        step, safety = self.offset(rung), _SAFETY if stencil is _CENTRAL else _ONE_SIDED_SAFETY
        rises = np.array([self.rise(side, rung + shift) for side, shift in stencil])
        residuals = to_residuals @ rises
        odd = (residuals[:4] - residuals[4:8]) / math.sqrt(2)
        # Rounding spoils the values, and also moves the points along the curve.
        sizes = abs(self.centre + rises) + abs(self.entry / step * rises / offsets[:, None])
        rounding = _NOISE * EPSILON * abs(weights[1]).sum() * sizes.max(axis=0) / step

        def errors_from(residuals: np.ndarray, freedom: int) -> np.ndarray:
            spread = np.hypot.reduce(residuals) / math.sqrt(freedom)
            errors = safety * np.linalg.norm(weights[1]) * spread / step + rounding
            return np.where(np.isnan(errors), np.inf, errors)

        values, bends = weights[1] @ rises / step, weights[2] @ rises / step / step
        slopes = Slopes(values, errors_from(residuals, 5), np.full(len(values), rung))
        odd_errors = errors_from(odd, 1)  # counting both degrees of freedom would not cover x|x|
        return Fit(slopes, bends, odd_errors, rounding)


@cache
def _cubic(stencil: _Stencil) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a stencil's offsets, and the matrices from its rises to a cubic and its residuals."""
    offsets = np.array([side * RATIO**-rung for side, rung in stencil])
    powers = np.vander([*offsets, 0.0], 4, increasing=True)
    weights = np.linalg.pinv(powers)
    return offsets, weights[:, :-1], (np.eye(len(powers)) - powers @ weights)[:, :-1]


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the warnings of calls that the user did not make."""
    # With `catch_warnings`, threads that leave in another order would keep each other's filters.
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    ignore_all = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignore_all)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with suppress(ValueError):  # the function has reset them
            filters.remove(ignore_all)
