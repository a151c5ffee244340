"""Tells a staircase, whose slope lies in its many jumps, from a function that only varies quickly.

Both show another slope at coarse steps than at fine ones. But only in a staircase do the values
leave the fine slope by a jump on each side, with more jumps beyond.
"""

import math

import numpy as np

from flattape.transforms.custom.differences import EPSILON, Line, Slopes

_NEAR = 1.7  # the ratio of two rungs' trends; an isolated jump makes it that of their offsets
_LEAST_JUMP = 2e-3  # of the rise that the trend makes on the way to it
_SHARPNESS = 1e-7  # a jump's width, beside its distance
_ROUNDINGS = 64  # that a jump must exceed
_DEEPEST = 40  # rungs below the trend's, on which a stair is sought
_CONVINCING = 3  # results that are staircases, after which the others with a trend count as such


def find_stairs(line: Line, fine: Slopes) -> tuple[np.ndarray, Slopes]:
    """Return which results are staircases whose stairs have the `fine` slopes, and their trends.

    A trend counts if it is found above the rung of the fine slope, and lies outside its error.
    """
    trends = _trends(line, fine)
    is_staircase, count = np.isfinite(trends.errors), 0
    for i in np.flatnonzero(is_staircase):
        is_staircase[i] = _Result(line, i, fine.values[i], trends).has_stairs()
        count += is_staircase[i]
        if count == _CONVINCING:
            break
    return is_staircase, trends


def above_stairs(line: Line, slopes: Slopes) -> tuple[np.ndarray, Slopes]:
    """Return which `slopes` are those of one stair, and the slopes with trends in their place."""
    were_stairs = np.zeros(len(slopes.values), bool)
    while True:  # a stair may be a finer staircase itself
        is_staircase, trends = find_stairs(line, slopes)
        if not is_staircase.any():
            return were_stairs, slopes
        were_stairs, slopes = were_stairs | is_staircase, slopes.replaced(is_staircase, trends)


def _trends(line: Line, fine: Slopes) -> Slopes:
    """Return the sharpest slope that two rungs agree on and that is not the fine one, if any."""
    best = fine._replace(errors=np.full(len(fine.values), np.inf))
    vagueness, coarser = np.ones(len(fine.values)), best._replace(values=fine.values * np.nan)
    for rung in line.rungs:
        if (rung >= fine.rungs).all():
            break
        slopes = line.fit(rung).slopes
        gaps = slopes.values - fine.values
        above, below = line.secants(rung - 1)
        secants = (np.fmin(above, below) + np.fmax(above, below)) / 2
        holds = _are_near(coarser.values - fine.values, gaps)
        holds |= _are_near(secants - fine.values, gaps) & ~(coarser.errors < slopes.errors)
        ratios = slopes.errors / (abs(gaps) - fine.errors)
        is_better = holds & (rung < fine.rungs) & (ratios >= 0) & (ratios < vagueness)
        best, vagueness = best.replaced(is_better, slopes), np.where(is_better, ratios, vagueness)
        coarser = slopes
    return best


def _are_near(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a / b > 1 / _NEAR) & (a / b < _NEAR)


class _Result:
    """One result of a line, less what its fine slope and its curvature explain."""

    def __init__(self, line: Line, index: int, slope: float, trends: Slopes) -> None:
        self._line, self._index, self._slope = line, index, slope
        self._rung, self._gap = int(trends.rungs[index]), abs(trends.values[index] - slope)
        self._bend = line.fit(self._rung).bends[index]
        size = abs(line.centre[index]) + abs(line.entry) * (abs(slope) + self._gap)
        self._rounding = _ROUNDINGS * EPSILON * size

    def has_stairs(self) -> bool:
        """Say whether there is a jump on each side that is in the domain, and a further one."""
        line, top = self._line, self._rung
        sides = [side for side in (1, -1) if np.isfinite(line.rise(side, top - 1)[self._index])]
        if not sides or any(self._is_on_stair(side, top) for side in sides):
            return False
        edges = {side: self._rung_past_edge(side) for side in sides}
        widest = min(sides, key=edges.__getitem__)
        if not self._is_on_stair(widest, edges[widest] + 1):
            return False  # the fine slope holds nowhere
        ends = {side: side * line.offset(rung) for side, rung in edges.items()}
        beyond = widest * line.offset(min(top, edges[widest] - 1))
        spans = [*((0.0, end) for end in ends.values()), (ends[widest], beyond)]
        return all(self._has_jump(*span) for span in spans)

    def _rest(self, offset: float, rises: np.ndarray) -> float:
        return rises[self._index] - offset * (self._slope + offset * self._bend)

    def _is_on_stair(self, side: int, rung: int) -> bool:
        """Say whether the chord to a rung is nearer to the fine slope than the trend is."""
        offset = self._line.offset(rung)
        return abs(self._rest(side * offset, self._line.rise(side, rung))) < self._gap * offset / 2

    def _rung_past_edge(self, side: int) -> int:
        """Return the rung below which the fine slope holds, or the last that rounding allows."""
        for rung in range(self._rung, self._rung + _DEEPEST):
            is_last = self._gap * self._line.offset(rung) < self._rounding / _ROUNDINGS
            if is_last or (self._is_on_stair(side, rung + 1) and self._is_on_stair(side, rung + 3)):
                break
        return rung

    def _has_jump(self, near: float, far: float) -> bool:
        """Halve the span between two offsets towards its steepest part; say if that is a jump."""
        distance = abs(near or far)
        least = max(_LEAST_JUMP * self._gap * distance, self._rounding)
        ends = [(x, self._rest(x, self._line.rise_at(x)) if x else 0.0) for x in (near, far)]
        while abs(ends[1][0] - ends[0][0]) > max(_SHARPNESS * distance, 4 * math.ulp(far)):
            offset = (ends[0][0] + ends[1][0]) / 2
            middle = offset, self._rest(offset, self._line.rise_at(offset))
            ends = [max(ends, key=lambda end: abs(end[1] - middle[1])), middle]
            if not abs(ends[0][1] - middle[1]) > least:
                return False
        return True
