"""Differentiates `logsumexp`, `softmax` and `log_softmax` of `scipy.special`.

Entries are measured from the largest of their row, which is itself traced and becomes a constant
0. That keeps the slope p * (1 - p) of a probability near 1, which would otherwise cancel.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from flattape.eager.rules.elementwise import TRACED_ROWS
from flattape.eager.rules.reductions import Rows
from flattape.eager.special.special import with_scipys_value
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    append_nodes,
    as_real,
    innermost,
    open_operand,
    plain,
    shape_of,
    words_of,
)
from flattape.eager.values.stand_in import Axis, RealArray

_chain = TRACED_ROWS["chain"]


def below_peak(rows: RealArray, counted: np.ndarray | bool = True) -> tuple[RealArray, np.ndarray]:
    """Return each row less its largest `counted` entry, and a mask of that entry.

    Floating-point warnings must be off.
    """
    entries = plain(rows)
    peak = np.arange(len(entries)), np.argmax(np.where(counted, entries, -np.inf), axis=1)
    is_peak = np.zeros(entries.shape, bool)
    is_peak[peak] = True
    is_infinite_tie = np.isinf(entries) & (entries == entries[peak][:, None])
    return np.where(is_peak | is_infinite_tie, 0.0, rows - rows[peak][:, None]), is_peak


@with_scipys_value(special.softmax)
def _softmax(x: ArrayLike, axis: Axis = None) -> RealArray:
    x = as_real(x)
    rows = Rows(shape_of(x), axis)
    weights = np.exp(below_peak(rows.of(x))[0])
    return rows.restored(weights / np.sum(weights, axis=1, keepdims=True))


@with_scipys_value(special.log_softmax)
def _log_softmax(x: ArrayLike, axis: Axis = None) -> RealArray:
    x = as_real(x)
    rows = Rows(shape_of(x), axis)
    shifted = below_peak(rows.of(x))[0]
    total = np.sum(np.exp(shifted), axis=1, keepdims=True)
    return rows.restored(shifted - np.log(total))


@rule(special.logsumexp)
def _logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """Record one node for each result. With `return_sign`, return the plain signs too."""
    operands = [as_real(a)] if b is None else [as_real(a), as_real(b)]
    recording = innermost(operands)
    if recording is None:
        return special.logsumexp(a, axis, b, keepdims, return_sign)
    recording.flush()
    opened = [open_operand(recording, operand) for operand in operands]
    values = [operand.value for operand in opened]
    result = _logsumexp(values[0], axis, None if b is None else values[1], keepdims, return_sign)
    shape = np.broadcast_shapes(*map(shape_of, values))
    which = [i for i, operand in enumerate(opened) if operand.active]
    if not which or 0 in shape:
        return result

    rows = Rows(shape, axis)
    with np.errstate(all="ignore"):
        slopes = _logsumexp_slopes(*map(rows.of, values))
    nodes = np.hstack([rows.of(opened[i].nodes()) for i in which])
    partials = np.hstack([words_of(slopes[i]) for i in which])
    traced = append_nodes(recording, result[0] if return_sign else result, nodes, partials)
    return (traced, result[1]) if return_sign else traced


def _logsumexp_slopes(a: RealArray, b: RealArray | None = None) -> list[RealArray]:
    if b is None:
        weights = np.exp(below_peak(a)[0])
        return [weights / np.sum(weights, axis=1, keepdims=True)]
    weights = np.exp(below_peak(a, b != 0)[0])
    terms = _chain(b, weights)
    inverse = 1.0 / np.sum(terms, axis=1, keepdims=True)
    return [_chain(terms, inverse), _chain(weights, inverse)]
