"""Finds a sparse Jacobian, by a direction for each group of columns or rows that never meet.

A dense row meets every column, so such rows are set aside and swept the other way. So are dense
columns, if it is rows that are grouped.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from flattape.errors import ON_PURPOSE, LostDerivativeError, describe
from flattape.tape.patterns import pattern_of
from flattape.tape.recording import refused
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import directions
from flattape_kernels.cpu import colouring

_FEW_DIRECTIONS = 8  # no other colouring could save much


def sparse_matrix(linear: Linearization) -> csr_array:
    recording, outputs = linear.recording, np.asarray(linear.nodes, np.int64)
    if recording.outer is not None:
        cause = "A sparse derivative depends on traced values, which scipy.sparse cannot hold."
        fix = f"Inside another transform, leave out sparse=True.\n{ON_PURPOSE}"
        raise refused(LostDerivativeError(describe(cause, fix)))
    pattern = pattern_of(recording, linear.inputs.size, outputs)
    # A block with no cheap forward step takes one reverse step for each of its results.
    sizes = [x.stop - x.start for x in recording.segments.blocks() if not x.has_cheap_forward]
    structure, data = (pattern.indptr, pattern.indices), np.zeros(pattern.nnz)
    for is_forward, colours in _coloured_sweeps(pattern, max(sizes, default=1)):
        for start, swept in directions.swept(linear, is_forward, colours):
            colouring.read_directions(*structure, data, outputs, is_forward, colours, start, swept)
    return csr_array((data, *structure[::-1]), shape=pattern.shape)


class _Split(NamedTuple):
    """A choice of the rows to sweep the other way."""

    cost: float  # a lower bound
    is_dense: np.ndarray  # the rows that are set aside


def _coloured_sweeps(pattern: csr_array, forward_cost: int) -> list[tuple[bool, np.ndarray]]:
    """Return two sweeps, each as `is_forward` and its colours. The second's entries win."""
    transpose = pattern.T.tocsr()
    split, is_forward = _best_split(pattern, forward_cost, 1), True
    if (
        split.cost > _FEW_DIRECTIONS
        and (other := _best_split(transpose, 1, forward_cost))[0] < split[0]
    ):
        pattern, transpose, split, is_forward = transpose, pattern, other, False
    every_column = np.ones(pattern.shape[1], bool)
    of_columns = colouring.colour_rows(
        transpose.indptr, transpose.indices, every_column, ~split.is_dense
    )
    of_rows = colouring.colour_rows(pattern.indptr, pattern.indices, split.is_dense, every_column)
    return [(is_forward, of_columns), (not is_forward, of_rows)]


def _best_split(pattern: csr_array, column_cost: int, row_cost: int) -> _Split:
    """Choose how many of the longest rows to set aside, for the least cost in directions.

    The columns need a colour for each entry of the longest row that is left, and vice versa.
    """
    lengths, is_dense = np.diff(pattern.indptr).astype(np.int64), np.zeros(pattern.shape[0], bool)
    if (cost := column_cost * lengths.max(initial=0)) <= _FEW_DIRECTIONS:
        return _Split(cost, is_dense)
    rows = np.argsort(-lengths, kind="stable")
    tallest = colouring.tallest_columns(pattern.indptr, pattern.indices, rows, pattern.shape[1])
    costs = column_cost * np.append(lengths[rows], 0) + row_cost * tallest
    is_dense[rows[: costs.argmin()]] = True
    return _Split(costs.min(), is_dense)
