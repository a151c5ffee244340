"""Searches a tape for where a NaN or an infinity begins."""

from math import isfinite

from numpy import int64, ndarray

from flattape_kernels.cpu import bare


@bare()
def first_anomaly(
    values: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    start: int,
    stop: int,
) -> int:
    """Return the first node of finite operands whose value or partials are not finite, or 0."""
    for node in range(start, stop):
        is_spoilt, is_innocent = not isfinite(values[node]), False
        for edge in range(first_edge[node], first_edge[node + 1]):
            is_spoilt |= not isfinite(partial[edge])
            is_innocent |= not isfinite(values[expr_index[edge]])
        if is_spoilt and not is_innocent:
            return int64(node)  # type: ignore[return-value]
    return 0


@bare()
def mark_operands(
    values: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    is_marked: ndarray,
    start: int,
    stop: int,
) -> None:
    """Spread the marks back, from marked nodes to those of their operands that are not finite."""
    for node in range(stop - 1, start - 1, -1):
        if is_marked[node]:
            for edge in range(first_edge[node], first_edge[node + 1]):
                is_marked[expr_index[edge]] |= not isfinite(values[expr_index[edge]])


@bare()
def spoiling_edge(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    is_marked: ndarray,
    start: int,
    stop: int,
) -> int:
    """Return the first edge that by itself makes a marked adjoint not finite, or -1.

    A node that only passes such an adjoint on is marked in its turn.
    """
    for node in range(start, stop):
        adjoint = adjoints[node]
        for edge in range(first_edge[node], first_edge[node + 1]):
            is_live = is_marked[expr_index[edge]] and adjoint != 0.0 and partial[edge] != 0.0
            if is_live and not isfinite(partial[edge] * adjoint):
                if isfinite(adjoint) or not isfinite(partial[edge]):
                    return int64(edge)  # type: ignore[return-value]
                is_marked[node] = True
    return -1
