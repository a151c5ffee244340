"""Notes the ties of traced scalars, and the traced values that become text, on every level."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flattape.errors import user_line
from flattape.ops.op import Op, PlainReal
from flattape.tape.recording import Recording
from flattape.tape.ties import WIDEST, Ties, TieType

# The files that lie between a site and a rule. This is asked too often for `callers.caller`.
_PLUMBING = str(Path(__file__).parents[2] / "_")[:-1], "<flattape", np.seterr.__code__.co_filename
FINE_DIGITS = 6  # rounding to so many places tidies a number, and is not meant as a step
_TIES = {
    **dict.fromkeys(("sign", "heaviside", "copysign"), (TieType.EQUALITY, 0)),
    "arctan2": (TieType.BOUND, 0),
    "floor": (TieType.BRANCH, 1),
    "ceil": (TieType.BRANCH, -1),
}
SIGN_OPERANDS = {"sign": 0, "heaviside": 0, "copysign": 1}  # by the row's name
Edge = tuple[TieType, Any, Any, int]  # the two sides of a margin, and the side that was taken


def site_of_caller(tie: TieType) -> int:
    """Return the key of the site that is running. It is odd, unlike an instruction's offset."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return 16 * frame.f_lasti + 2 * tie + 1


def edges_of(op: Op, operands: Sequence[Any]) -> list[Edge]:
    """List the margins that are zero where a row's `ties_if` holds."""
    tie, side = _TIES.get(op.name, (TieType.KINK, 0))
    if op.ties_if == "x == y":
        return [(tie, operands[0], operands[1], side)]
    return [(tie, x, 0.0, side) for x in operands[: 2 if "y" in str(op.ties_if) else 1]]


def note_scalars(tie: TieType, a: Any, b: Any, side: int, result: Any = 0.0) -> None:
    """Note an exact tie between two numbers, of which any may be traced."""
    parts, key = [a, b, result], None
    while levels := [x.recording for x in parts[:2] if hasattr(x, "primal")]:
        level = max(levels, key=lambda x: x.serial)
        own = [getattr(x, "recording", None) is level for x in parts]
        left, right, made = [x.node if is_own else 0 for x, is_own in zip(parts, own, strict=True)]
        key = key or site_of_caller(tie)
        level.margins.note(key, tie, left, right, 0.0, side, made)
        parts = [x.primal if is_own else x for x, is_own in zip(parts, own, strict=True)]


def note_row(op: Op, operands: Sequence[Any], result: object) -> None:
    """Note that a row of the op table was applied to numbers for which its `ties_if` holds."""
    for edge in edges_of(op, operands):
        note_scalars(*edge, result)


def log_sign(x: Any) -> None:
    """Log a traced number whose sign is asked for, as a comparison with 0."""
    if hasattr(x, "primal"):
        site = x.recording.margins[site_of_caller(TieType.SEARCH)]
        site.count += 1
        site.add_to_log(x.node, 0, float(x.plain()), 0.0)


def inward(value: PlainReal) -> Any:
    """Return the sign of a move into the domain, from a bound at 0, -1 or 1."""
    return 1 - 2 * (value == 1.0)


def note_bounds(operands: Sequence[Any]) -> None:
    """Note the traced numbers that may be to blame for an infinite partial."""
    for operand in operands:
        if hasattr(operand, "primal") and (value := operand.plain()) in (0.0, 1.0, -1.0):
            note_scalars(TieType.BOUND, operand, 0.0, inward(value))


def for_text(traced: Any) -> Any:
    """Return the plain value that is to become text, or to be rounded finely, and note that.

    A probe may ask for another value, to learn whether the result depends on it.
    """
    value, recording = traced.plain(), traced.recording
    if not (traced.is_active() and recording.settings.probe):
        return value
    key = site_of_caller(TieType.TEXT)
    levels: list[Recording] = recording.levels()
    for level in levels:
        if key not in level.margins:
            level.margins.add_unweighed(Ties(key, TieType.TEXT, 1, 0.0, user_line()))
    if not any(level.margins.alters_text for level in levels):
        return value
    nodes = traced.node if hasattr(traced, "primal") else traced.nodes()
    shift = WIDEST * (1.0 + nodes * math.pi % 1.0) / 2 * (nodes != 0)
    altered = value + shift * np.where(value == 0, 1.0, value)
    return type(value)(altered) if hasattr(traced, "primal") else altered
