"""Records a density as one node, at each level of nesting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.blocks.stacks import unbroadcast
from flattape.eager.values.operands import append_nodes, innermost, open_operand, shape_of, words_of
from flattape.eager.values.stand_in import Real, Shape

# Takes the arguments' values and the positions of the active ones, and gives a partial for each of
# those, in its shape. Under nesting the values are traced, so it must use calls that have rules.
Slopes = Callable[[list[Any], tuple[int, ...]], Sequence[Real]]


def record(value: float, arguments: Sequence[ArrayLike], slopes: Slopes) -> Any:
    """Return `value` as a function of `arguments`, which have been through `as_real`.

    The result is a `Var` if an argument is active, and otherwise the float itself. The slopes of a
    NaN are NaN.
    """
    recording = innermost(arguments)
    if recording is None:
        return value
    recording.flush()
    slopes = _nan_slopes if math.isnan(value) else slopes
    opened = [open_operand(recording, argument) for argument in arguments]
    values = [operand.value for operand in opened]
    result = record(value, values, slopes)
    which = tuple(i for i, operand in enumerate(opened) if operand.active)
    if not which:
        return result
    with np.errstate(all="ignore"):
        partials = np.concatenate([np.ravel(words_of(x)) for x in slopes(values, which)])
    nodes = np.concatenate([opened[i].nodes().ravel() for i in which])
    return append_nodes(recording, result, nodes[None], partials[None])


def undefined(arguments: Sequence[ArrayLike]) -> float:
    """Return NaN as a function of `arguments`, so that a gradient does not pass for a minimum's."""
    return record(math.nan, arguments, _nan_slopes)


def _nan_slopes(values: list[Real], which: tuple[int, ...]) -> list[Real]:
    return [values[i] * math.nan for i in which]


def sum_to(target: Shape, terms: Any, shape: Shape) -> Real:
    """Broadcast `terms` to `shape`, and sum them back to `target`, which broadcasts to it too."""
    own = shape_of(terms)
    if not target:
        repeats = math.prod(shape) // math.prod(own)
        total = terms.sum() if own else terms
        return total if repeats == 1 else total * repeats
    if own != shape:
        terms = np.broadcast_to(terms, shape)
    return terms if target == shape else unbroadcast(terms, target)
