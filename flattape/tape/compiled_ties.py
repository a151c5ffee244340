"""Lays out the table in which twins note ties, and reads it.

The table starts with *bounds*: a comparison is looked at only if its operands differ by no more
than its bound. Then comes a row for each site, which counts only if it has the table's epoch.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from flattape.errors import Line
from flattape.registry import Upcall
from flattape.tape.storage import TIES_LENGTH, Field, Storage
from flattape.tape.ties import LOGGED, Ties, TieType

BOUNDS = 1024
EPOCH, FIRST_ROW = BOUNDS, BOUNDS + 1


class Column(IntEnum):
    """The 64-bit fields of a site's row. Those from `LARGEST` on are floats."""

    EPOCH = 0
    SITE = 1
    LINE = 2  # the number by which compiled code names the user's line, or 0
    EVENTS = 3  # how many comparisons have been looked at
    LENGTH = 4  # how many of them are in the log
    LEFT = 5  # how many more will be looked at, whatever their margins
    ROUNDS = 6  # how often a small margin has started the log afresh
    SETTLED = 7  # the last event that lay within a tolerance
    CONVERGED = 8  # 1 if one has come there by an orderly descent
    NUMBERS = 9  # for each `TieType`
    LARGEST = NUMBERS + len(TieType)  # margin
    LAST = LARGEST + 1  # margin that was looked at
    SIZE = LAST + 1  # the largest that both operands have had
    TOLERANCE = SIZE + 1
    DISTANCES = TOLERANCE + 1  # for each `TieType`
    MARGINS = DISTANCES + len(TieType)  # the log, with signs


WIDTH = int(Column.MARGINS) + LOGGED
ROWS = 1 << ((TIES_LENGTH - FIRST_ROW) // WIDTH).bit_length() - 1  # a power of two
_SIGNATURE = int(Field.SIGNATURE)

line_named: Upcall[Callable[[int], Line | None]] = Upcall("line_named")


def compiled_ties(storage: Storage) -> list[Ties]:
    """Return the ties that twins have noticed since the recording on this storage began."""
    if not storage.header[_SIGNATURE]:
        return []
    rows = storage.ties[FIRST_ROW:][: ROWS * WIDTH].reshape(ROWS, WIDTH)
    rows = rows[rows[:, Column.EPOCH] == storage.ties[EPOCH]]
    numbers, distances = rows[:, Column.NUMBERS : Column.LARGEST], rows[:, Column.DISTANCES :]
    return [
        Ties(
            rows.item(i, Column.SITE),
            TieType(j),
            numbers.item(i, j),
            distances.view(float).item(i, j),
            line_named.call(rows.item(i, Column.LINE)),
        )
        for i, j in np.argwhere(numbers).tolist()
    ]
