"""Records sums into bins, with a node for each: `np.add.at`, `np.bincount`, `np.add.reduceat`."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.array import wrap
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    as_real,
    innermost,
    open_operand,
    plain,
    store,
    words_of,
)
from flattape.eager.values.stand_in import Index, Real, RealArray


def binned_sum(compute: Callable[[Any], np.ndarray], terms: Real, bins: np.ndarray) -> RealArray:
    """Record `compute(terms)`, a vector whose entry `i` is the sum of the terms in bin `i`.

    `compute` gets plain terms, so that the rounding is NumPy's.
    """
    recording = innermost([terms])
    if recording is None:
        return compute(terms)
    recording.flush()
    operand = open_operand(recording, terms)
    words = np.array(words_of(binned_sum(compute, operand.value, bins)), np.float64)
    nodes = operand.nodes()
    bins, nodes = bins[nodes != 0], nodes[nodes != 0]
    filled, counts = np.unique(bins, return_counts=True)
    recording.reserve(len(filled), len(nodes))
    values, first_edge, expr_index, partial, node, edge = recording.cursor()
    end, stop = node + len(filled), edge + len(nodes)
    values[node:end] = words[filled]
    first_edge[node + 1 : end + 1] = edge + np.cumsum(counts)
    expr_index[edge:stop], partial[edge:stop] = nodes[np.argsort(bins, kind="stable")], 1.0
    recording.advance(end, stop)
    words.view(np.int64)[filled] = recording.tag + np.arange(node, end)
    return wrap(recording, words)


@rule(np.bincount)
def bincount(
    x: ArrayLike, /, weights: ArrayLike | None = None, minlength: SupportsIndex = 0
) -> RealArray:
    if weights is None:
        return np.bincount(plain(x), minlength=minlength)
    bins, terms = np.asarray(plain(x)), as_real(weights)
    bins = bins.astype(np.intp) if bins.dtype == bool else bins
    return binned_sum(lambda terms: np.bincount(bins, terms, minlength), terms, bins)


def targets_of(a: RealArray, indices: Index) -> np.ndarray:
    """Return the flat position of each entry of `a[indices]`."""
    return np.asarray(np.arange(a.size).reshape(a.shape)[plain(indices)])


@rule((np.add, "at"))
def add_at(a: RealArray, indices: Index, b: ArrayLike) -> None:
    targets = targets_of(a, indices)
    touched, bins = np.unique(targets.ravel(), return_inverse=True)
    key = np.unravel_index(touched, a.shape) if a.ndim else ...
    added = np.ravel(np.broadcast_to(as_real(b), targets.shape))
    terms = np.concatenate([np.ravel(as_real(a[key])), added])
    bins = np.concatenate([np.arange(len(touched)), bins])
    total = binned_sum(lambda terms: np.bincount(bins, terms), terms, bins)
    store(a, key, total if a.ndim else total[0])


rule((np.subtract, "at"))(lambda a, indices, b: add_at(a, indices, np.negative(as_real(b))))
