"""Finds the entries of two arrays that tie, and how the margins of ties move with the input."""

import numpy as np
from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.sweeps import ONE


@kernel
def has_close_pair(a: ndarray, b: ndarray, near: float, widest: float) -> bool:
    """Say whether two entries are `near` beside their size, or are both nonzero or below `widest`.

    The second array may have just one entry. A pair with a zero there is close only if it ties.
    """
    found = False
    if b.size == 1:
        bound = abs(b[0]) if abs(b[0]) <= widest else 0.0
        for i in range(a.size):
            found |= (abs(a[i] - b[0]) <= near * abs(b[0])) | (abs(a[i]) < bound)
        return found
    for i in range(a.size):
        size = max(abs(a[i]), abs(b[i]))
        found |= (abs(a[i] - b[i]) <= near * size) | (size <= widest)
    return found


@kernel
def forward_bends(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    values: ndarray,
    tangents: ndarray,
    bends: ndarray,
    first: int,
    last: int,
) -> None:
    """Add to the `bends` of nodes `first` to `last` the motion that their tangents do not show.

    That begins where a zero moves behind a zero partial, as in `x * x` or `abs(x)` at 0.
    """
    for node in range(uint64(first), uint64(last) + ONE):
        total = bends[node]
        for edge in range(uint64(first_edge[node]), uint64(first_edge[node + ONE])):
            operand, size = expr_index[edge], abs(partial[edge])
            if size == 0.0 and values[operand] == 0.0:
                total += abs(bends[operand]) + abs(tangents[operand])
            elif size != 0.0 and bends[operand] != 0.0:
                total += abs(bends[operand]) * (size if size < np.inf else 1.0)
        bends[node] = total
