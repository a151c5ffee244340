"""Names the sorts of tie, and remembers the sets of ties that have proved harmless.

A tie is an input on the edge of a branch, where the path taken may not give the derivative.
"""

from contextvars import ContextVar
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from flattape.errors import Line

NEAR = 1e-12  # operands that differ by less, beside their size, are tied
WIDEST = 2e-3  # tolerances and stairs that are wider, beside the input, are true steps
LOGGED = 64  # the first comparisons at a site, in which a search shows


class TieType(IntEnum):
    """What the code did at a tie."""

    KINK = 0  # an operation shared its slope between the sides, as `abs` and `maximum` do
    CHOICE = 1  # it took one side and is valid alone, as Python's `max` and `floor` do
    BRANCH = 2  # an inequality took one side
    EQUALITY = 3  # a path holds for one exact value, as with `==` and `sign`
    BOUND = 4  # a partial was infinite, as of `sqrt` or `log` at 0, or a norm was 0
    TOLERANCE = 5  # a value lay within a small tolerance, as at an early exit
    SEARCH = 6  # comparisons closed in on a value, as in a bisection
    TEXT = 7  # a value became text, or was rounded finely


class Ties(NamedTuple):
    """The ties of one type at one site, which is a place in the code."""

    site: int
    type: TieType
    number: int
    distance: float  # a guess of how far the input must move to leave them, beside its size
    line: Line | None


# If there is a list, each call with ties adds its number of notes; or None unless it is harmless.
verdicts: ContextVar[list[int | None] | None] = ContextVar("verdicts", default=None)

# Each signature lies at its own value modulo the length. Compiled code reads this too.
harmless = np.zeros(4096, np.int64)


def remember_as_harmless(signature: int) -> None:
    harmless[signature % len(harmless)] = signature


def is_harmless(signature: int) -> bool:
    return bool(harmless[signature % len(harmless)] == signature)
