"""Finds which inputs each output depends on. The inputs are the nodes 1 to `n_inputs`.

Node `i` of `sets` has the inputs `pool[starts[i] : starts[i] + sizes[i]]`, unless its size is
`UNKNOWN`. With no sizes at all, no node has a set.
"""

import numpy as np
from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel

ONE = uint64(1)
UNKNOWN = -1
_SHORT = 24  # an insertion sort is the faster up to here

Sets = tuple[ndarray, ndarray, ndarray]  # starts, sizes and pool


@kernel
def live_nodes(first_edge: ndarray, expr_index: ndarray, outputs: ndarray) -> ndarray:
    """Return a mask of the nodes that `outputs` depend on."""
    live = np.zeros(first_edge.size - 1, np.bool_)
    for node in outputs:
        live[node] = True
    for node in range(live.size - 1, 0, -1):
        if live[node]:
            for edge in range(uint64(first_edge[node]), uint64(first_edge[node + 1])):
                live[expr_index[edge]] = True
    return live


@kernel
def small_sets(
    first_edge: ndarray, expr_index: ndarray, n_inputs: int, live: ndarray, most: int, pool: ndarray
) -> Sets:
    """Return the sets of the live nodes with at most `most` inputs, as far as `pool` has room."""
    starts, sizes = np.zeros(live.size, np.int64), np.full(live.size, UNKNOWN, np.int64)
    met_by = np.zeros(n_inputs + 1, np.int64)
    for node in range(1, n_inputs + 1):
        pool[node - 1], starts[node], sizes[node] = node, node - 1, 1
    used = n_inputs
    for node in range(n_inputs + 1, live.size):
        if not live[node] or used + 2 * most > pool.size:
            continue
        size, largest = 0, 0
        for edge in range(uint64(first_edge[node]), uint64(first_edge[node + 1])):
            operand = np.int64(expr_index[edge]).item()
            if sizes[operand] == UNKNOWN or size > most:
                size = most + 1
                break
            largest = operand if sizes[operand] > sizes[largest] else largest
            for at in range(uint64(starts[operand]), uint64(starts[operand] + sizes[operand])):
                if met_by[pool[at]] != node:
                    met_by[pool[at]], pool[used + size] = node, pool[at]
                    size += 1
        if size == sizes[largest]:  # nothing new, so they share one set
            starts[node], sizes[node] = starts[largest], size
        elif size <= most:
            starts[node], sizes[node] = used, size
            used += size
    return starts, sizes, pool


@kernel
def search_rows(
    first_edge: ndarray,
    expr_index: ndarray,
    n_inputs: int,
    sets: Sets,
    outputs: ndarray,
    budget: int,
    columns: ndarray,
) -> ndarray:
    """Find each output's inputs by searching back as far as inputs and nodes with a set.

    They go into `columns`, sorted and counted from 0, and their number is returned for each output.
    That is `UNKNOWN` where there was no room, or where `budget` steps had already been taken.
    """
    starts, sizes, pool = sets
    counts = np.full(outputs.size, UNKNOWN, np.int64)
    met_by = np.zeros(first_edge.size - 1, expr_index.dtype)
    pending = np.empty(met_by.size, expr_index.dtype)
    used = uint64(0)
    for row in range(outputs.size):
        if used + uint64(n_inputs) > uint64(columns.size):
            break
        has_set = sizes.size > 0 and sizes[outputs[row]] != UNKNOWN
        if budget < 0 and not has_set:
            continue
        before, mark, depth = used, row + 1, uint64(outputs[row] > 0)
        pending[0] = outputs[row]
        while depth:
            depth -= ONE
            node = uint64(pending[depth])
            if node <= uint64(n_inputs):
                columns[used] = node - ONE
                used += ONE
                continue
            if sizes.size > 0 and sizes[node] != UNKNOWN:
                among, start, stop = pool, uint64(starts[node]), uint64(starts[node] + sizes[node])
            else:
                start, stop = uint64(first_edge[node]), uint64(first_edge[node + ONE])
                among = expr_index
            budget -= 0 if has_set else np.int64(stop - start).item()
            for at in range(start, stop):
                if met_by[among[at]] != mark:
                    met_by[among[at]], pending[depth] = mark, among[at]
                    depth += ONE
        counts[row] = used - before
        if counts[row] > _SHORT:
            columns[before:used].sort()
        else:
            for j in range(before + ONE, used):
                column, i = columns[j], uint64(j)
                while i > before and columns[i - ONE] > column:
                    columns[i] = columns[i - ONE]
                    i -= ONE
                columns[i] = column
    return counts
