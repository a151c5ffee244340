"""Keeps what a recording has noticed of ties: a bounded number of notes for each site.

A margin is the difference between the two sides of a comparison, or of a kink.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter

import numpy as np

from flattape.errors import Line, user_line
from flattape.tape.ties import LOGGED, NEAR, WIDEST, Ties, TieType

MOST_NOTES = 4096  # for each site
_FALLEN = 0.02  # a margin beside the largest, from which a site may be a search
DEEP = 1e-7  # beside a site's largest margin, those that only a search reaches often
_LINE = attrgetter("line")


class Column(IntEnum):
    """The columns of a table of notes."""

    SITE = 0
    TYPE = 1
    LEFT = 2  # the nodes of the two sides, or 0
    RIGHT = 3
    MARGIN = 4  # its size; or that of the tolerance
    SIDE = 5  # the sign of the margins for which the path holds; or the share of the tolerance
    RESULT = 6  # the node that a kink has made


class Site:
    """One place in the code. Only a margin within its `bound` needs a look."""

    __slots__ = ("bound", "count", "largest", "line", "log", "n_notes")

    def __init__(self) -> None:
        self.count = self.n_notes = 0
        self.bound, self.largest = math.inf, 0.0
        self.log: list[tuple[int, int, float, float]] = []  # two nodes, and their values
        self.line: Line | None = None  # only found once there is something to weigh

    def add_to_log(self, left: int, right: int, a: float, b: float) -> None:
        """Log one of the first comparisons, or a later one whose margin is deep."""
        gap, log = abs(a - b), self.log
        if self.bound < math.inf:
            if len(log) < 2 * LOGGED and 0.0 < gap <= DEEP * self.largest:
                log.append((left, right, a, b))
        elif gap < math.inf:
            log.append((left, right, a, b))
            if len(log) == LOGGED:
                sizes = [min(abs(x), abs(y)) for _, _, x, y in log]
                tolerance = max([x for x in sizes if x <= WIDEST], default=0.0)
                self.bound = max(DEEP * self.largest, 4 * NEAR * max(sizes), 2 * tolerance)
            if gap > self.largest:
                self.largest = gap
        if gap < _FALLEN * self.largest and self.line is None and len(log) > 8:
            self.line = user_line()


class Margins(dict[int, Site]):
    """The sites of one recording, by the offsets of their instructions, and their notes."""

    scalar_notes: Sequence[float] = ()
    array_notes: Sequence[np.ndarray] = ()
    unweighed: Sequence[Ties] = ()  # those whose margins have no nodes on this tape
    is_higher_order = False  # whether a derivative was recorded
    holds_limits = False  # whether that came from probes, whose own slopes may be mere noise
    widest_tolerance = 0.0
    alters_text = False  # in a probe that asks whether any text is read again

    def __missing__(self, key: int) -> Site:
        site = self[key] = Site()
        return site

    def compare(self, key: int, left: int, right: int, a: float, b: float, side: int) -> None:
        """Look at a comparison within its site's bound. The `side` of an equality is 0."""
        self[key].add_to_log(left, right, a, b)
        size = abs(a) if abs(a) > abs(b) else abs(b)
        if abs(a - b) <= NEAR * size < math.inf:
            tie = TieType.BRANCH if side else TieType.EQUALITY
            self.note(key, tie, left, right, abs(a - b), side)
        elif side and size < 1.0 and (inside := left if abs(a) < abs(b) else right):
            share = min(abs(a), abs(b)) / size
            if size <= WIDEST or share <= DEEP:  # in large units a tolerance is large too
                self.widest_tolerance = max(self.widest_tolerance, size)
                self.note(key, TieType.TOLERANCE, inside, 0, size, share)

    def note(
        self,
        key: int,
        tie: TieType,
        left: int,
        right: int,
        margin: float,
        side: float,
        result: int = 0,
    ) -> None:
        """Note one tie, with the columns of a `Column`."""
        if left != right and self._room(key, 1):
            if not isinstance(self.scalar_notes, list):
                self.scalar_notes = []
            self.scalar_notes += [key, tie, left, right, margin, side, result]

    def note_all(self, key: int, notes: np.ndarray) -> None:
        """Note a table of ties."""
        if count := self._room(key, len(notes)):
            if not isinstance(self.array_notes, list):
                self.array_notes = []
            self.array_notes.append(notes[:count])
            if notes[0, Column.TYPE] == TieType.TOLERANCE:
                self.widest_tolerance = max(self.widest_tolerance, notes[:, Column.MARGIN].max())

    def add_unweighed(self, ties: Ties) -> None:
        """Add ties that have no nodes, to any of the same site and type."""
        same = [x for x in self.unweighed if x[:2] == ties[:2]]
        merged = ties._replace(number=ties.number + sum(x.number for x in same))
        self.unweighed = [*(x for x in self.unweighed if x not in same), merged]
        self[ties.site].line = ties.line
        if ties.type is TieType.TOLERANCE:
            self.widest_tolerance = max(self.widest_tolerance, ties.distance)

    def has_notes(self) -> bool:
        return any(map(_LINE, self.values())) or bool(self.unweighed)

    def table(self) -> np.ndarray:
        """Return all the notes, with a row for each."""
        scalars = np.array(self.scalar_notes, np.float64).reshape(-1, len(Column))
        return (
            np.hstack([x.T for x in (scalars, *self.array_notes)]).T
            if self.array_notes
            else scalars
        )

    def _room(self, key: int, count: int) -> int:
        """Count more notes for a site, and return how many of them may be kept."""
        site = self[key]
        if site.line is None and count:
            site.line = user_line()
        site.n_notes += count
        return max(0, min(count, MOST_NOTES + count - site.n_notes))
