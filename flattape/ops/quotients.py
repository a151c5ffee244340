"""Splits a partial that is a quotient into three factors, for where float64 cannot hold it.

The slope of log at 1e-320 overflows, and that of 1 / y at 1e200 underflows. Each factor is in
range, and gets an edge of its own on a chain of nodes, along which a sweep can rescale.
"""

import ast
from functools import cache
from typing import NamedTuple

from flattape.ops.op import SMALLEST_NORMAL, Op, parse

_SCALE = 2.0**64  # more than the subnormal numbers span
_NOTICED = 1024.0  # a smaller denominator leaves a subnormal quotient nearly all of its bits


class Split(NamedTuple):
    """Expressions, in a row's operands and result, for one of its partials."""

    is_needed: ast.expr
    factors: tuple[ast.expr, ...]  # from the operand's node to the result's


@cache
def splits(op: Op) -> dict[int, Split]:
    """Return how each of a row's `quotients` is split, by the position of its operand."""
    return {i: _split(f"({above})", f"({below})") for i, (above, below) in op.quotients.items()}


def _split(above: str, below: str) -> Split:
    top, bottom, size = (f"absolute({x})" for x in (above, below, f"{above} / {below}"))
    overflows = f"{size} == inf and ({top} < inf and {bottom} > 0)"
    is_large = f"{bottom} > {_NOTICED} and {bottom} < inf"
    underflows = f"{size} < {SMALLEST_NORMAL} and ({top} > 0 and ({is_large}))"
    scale = f"({_SCALE} if {bottom} < 1 else {1 / _SCALE})"
    factors = scale, f"1 / ({below} * {scale})", above
    return Split(parse(f"({overflows}) or ({underflows})"), tuple(map(parse, factors)))
