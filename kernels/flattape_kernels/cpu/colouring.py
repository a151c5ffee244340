"""Sharing lanes among the rows of a pattern, which is given as `indptr` and `indices`."""

import numpy as np
from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel

_ALL = ~uint64(0)


@kernel
def colour_rows(indptr: ndarray, indices: ndarray, wanted: ndarray, counted: ndarray) -> ndarray:
    """Greedy colours for the `wanted` rows, which differ where rows share a `counted` column.

    Other rows, and those without such a column, get -1. Each pass gives out 64 colours, and keeps a
    bit for each of them in each column, so a long column costs no more than its length.
    """
    colours = np.full(wanted.size, -1, np.int64)
    waiting, first = np.flatnonzero(wanted), 0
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
    """For each k from 0 on, the most entries that one column has among the first k of `rows`."""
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
    lanes: ndarray,
) -> None:
    """Fill in the entries whose column, or else whose row, has its colour among these lanes."""
    for row in range(outputs.size):
        for at in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            column = np.int64(indices[at])
            lane = colours[column if is_forward else row] - start
            if 0 <= lane < lanes.shape[1]:
                data[at] = lanes[outputs[row] if is_forward else column + 1, lane]
