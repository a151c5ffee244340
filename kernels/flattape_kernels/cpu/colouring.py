"""Colours the rows of a sparsity pattern, so that those of one colour can share a direction.

A pattern is given as the `indptr` and `indices` of a CSR matrix.
"""

import numpy as np
from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel

_ALL = ~uint64(0)


@kernel
def colour_rows(indptr: ndarray, indices: ndarray, is_chosen: ndarray, counted: ndarray) -> ndarray:
    """Colour the chosen rows greedily, so that two which share a `counted` column differ.

    Other rows, and those without such a column, get -1. Each pass gives out 64 colours, and keeps a
    bit for each of them in each column, so a long column costs no more than its length.
    """
    colours = np.full(is_chosen.size, -1, np.int64)
    waiting, first = np.flatnonzero(is_chosen), 0
    while waiting.size:
        taken, left = np.zeros(counted.size, np.uint64), 0
        for row in waiting:
            entries = range(uint64(indptr[row]), uint64(indptr[row + 1]))
            clashes = uint64(0)
            for at in entries:
                clashes |= taken[uint64(indices[at])]
                if clashes == _ALL:
                    break
            if clashes == _ALL:
                waiting[left] = row
                left += 1
                continue
            bit = uint64(0)
            while clashes >> bit & uint64(1):
                bit += uint64(1)
            for at in entries:
                if counted[uint64(indices[at])]:
                    taken[uint64(indices[at])] |= uint64(1) << bit
                    colours[row] = first + np.int64(bit)
        waiting, first = waiting[:left], first + 64
    return colours


@kernel
def tallest_columns(indptr: ndarray, indices: ndarray, rows: ndarray, n_columns: int) -> ndarray:
    """Return, for each k from 0 on, the most entries of one column among the first k `rows`."""
    heights, tallest = np.zeros(n_columns, np.int64), np.zeros(rows.size + 1, np.int64)
    for k, row in enumerate(rows):
        most = tallest[k]
        for at in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            heights[uint64(indices[at])] += 1
            most = max(most, heights[uint64(indices[at])])
        tallest[k + 1] = most
    return tallest


@kernel
def read_directions(
    indptr: ndarray,
    indices: ndarray,
    data: ndarray,
    outputs: ndarray,
    is_forward: bool,
    colours: ndarray,
    start: int,
    directions: ndarray,
) -> None:
    """Copy into `data` the entries of a Jacobian that these swept directions hold.

    Their colours count up from `start`. An entry has its column's colour after a forward sweep, and
    its row's after a reverse one.
    """
    for row in range(outputs.size):
        for at in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            column = np.int64(indices[at])
            direction = colours[column if is_forward else row] - start
            if 0 <= direction < directions.shape[1]:
                data[at] = directions[outputs[row] if is_forward else column + 1, direction]
