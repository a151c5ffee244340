"""Sparsity patterns: which inputs each output can be reached from, along edges and through blocks.

A search back from each output is quadratic on a long chain of few inputs, as behind a dense column.
Carrying sets of inputs forwards is quadratic on a sum that keeps growing, as behind a dense row.
So the two take turns with a growing allowance: small sets go forwards, and searches stop at them.
"""

import numpy as np
from scipy.sparse import csr_array, vstack

from flattape.errors import TapeMemoryError, describe
from flattape.tape.recording import Recording
from flattape.tape.segments.table import expanded_edges
from flattape_kernels.cpu import patterns

_BYTES_PER_ENTRY = 24  # the result's index and value, and the transpose that colouring takes
_GROWTH = 4


def pattern_of(recording: Recording, n_inputs: int, outputs: np.ndarray) -> csr_array:
    """Return which inputs each node in `outputs` depends on, as a row of a boolean matrix.

    The matrix has sorted indices. One that would outgrow the tape's `max_bytes` is refused.
    """
    first_edge, expr_index, outputs = _graph(recording, outputs)
    graph, size = (first_edge, expr_index, n_inputs), len(first_edge) + len(expr_index)
    room = recording.max_bytes() // _BYTES_PER_ENTRY
    index = np.int32 if max(size, room) < 2**31 else np.int64
    no_nodes = np.empty(0, np.int64)
    sets = no_nodes, no_nodes, np.empty(0, expr_index.dtype)
    rows, most = np.arange(len(outputs)), 1
    pieces, done = [], []
    while True:
        budget = _GROWTH * most * size
        columns = np.empty(min(budget, room) + n_inputs, index)
        counts = patterns.search_rows(*graph, sets, outputs[rows], budget, columns)
        is_done = counts != patterns.UNKNOWN
        pieces.append(_from_counts(counts[is_done], columns, n_inputs))
        done.append(rows[is_done])
        rows, room, most = rows[~is_done], room - pieces[-1].nnz, _GROWTH * most
        if room < 0:
            cause = (
                f"The sparse derivative has too many entries for {recording.max_bytes():,} bytes."
            )
            fix = "Use hvp, jvp or vjp, which form no matrix, or raise config(max_bytes=...)."
            raise TapeMemoryError(describe(cause, fix))
        if not len(rows):
            return pieces[0] if len(pieces) == 1 else _in_order(pieces, np.concatenate(done))
        live = patterns.live_nodes(first_edge, expr_index, outputs[rows])
        pool = np.empty(min(most * len(live), room) + n_inputs, expr_index.dtype)
        sets = patterns.small_sets(*graph, live, most, pool)


def _from_counts(counts: np.ndarray, columns: np.ndarray, width: int) -> csr_array:
    """Return the boolean matrix whose rows take their `counts` of entries from `columns`."""
    indptr = np.concatenate([[0], np.cumsum(counts)])
    index = np.int32 if max(indptr[-1], width) < 2**31 else np.int64
    parts = np.ones(indptr[-1], bool), columns[: indptr[-1]].astype(index), indptr.astype(index)
    return csr_array(parts, shape=(len(counts), width))


def _in_order(pieces: list[csr_array], rows: np.ndarray) -> csr_array:
    """Stack the pieces and sort their rows, whose numbers are in `rows`."""
    return csr_array(vstack(pieces, format="csr"))[np.argsort(rows, kind="stable")]


def _graph(recording: Recording, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `first_edge` and `expr_index` with the blocks filled in, and the renumbered outputs.

    Each of a block's links becomes a hub: a new node between its operands and its results.
    """
    first_edge, expr_index, _ = expanded_edges(recording)
    count, blocks = recording.n_nodes, recording.segments.blocks()
    if not blocks:
        return first_edge, expr_index, outputs
    links = [(block.start, link) for block in blocks for link in block.links(recording)]
    hubs_before = np.zeros(count, np.int64)
    for start, link in links:
        hubs_before[start] += len(link.results)
    moved = np.arange(count) + np.cumsum(hubs_before)
    users, used = [np.repeat(moved, np.diff(first_edge).astype(np.int64))], [moved[expr_index]]
    for start, link in links:
        hubs = moved[start] - hubs_before[start] + np.arange(len(link.results))
        hubs_before[start] -= len(hubs)
        users += [np.repeat(hubs, link.operands.shape[1]), moved[link.results].ravel()]
        used += [moved[link.operands].ravel(), np.repeat(hubs, link.results.shape[1])]
    pairs = np.array([np.concatenate(users), np.concatenate(used)])
    pairs = pairs[:, pairs[1] > 0]
    edges = csr_array((np.ones(pairs.shape[1], bool), pairs), shape=(moved[-1] + 1,) * 2)
    return edges.indptr.astype(np.uint64), edges.indices.astype(np.uint64), moved[outputs]
