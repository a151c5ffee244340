"""Appends small products and solves as nodes with edges, by the conventions of `append`."""

from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.sweeps import chain

ONE = uint64(1)


@kernel
def append_product(
    values: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    tag: int,
    results: ndarray,
    length: int,
    left: ndarray,
    left_start: int,
    left_nodes: ndarray,
    left_by_rows: bool,
    right: ndarray,
    right_start: int,
    right_nodes: ndarray,
    right_by_rows: bool,
) -> tuple[int, int]:
    """Append a node for each entry of `left @ right` with an active factor; return the cursors.

    All arrays are flat, by rows or by columns. A side's nodes count up from its start or, if that
    is 0, are listed; the list of a passive side is empty. `results` is turned into words.
    """
    rows, columns = left.size // length, right.size // length
    left_row, left_step = (length, 1) if left_by_rows else (1, rows)
    right_column, right_step = (1, columns) if right_by_rows else (length, 1)
    bits = results.view(uint64)
    n, e = uint64(node), uint64(edge)
    for i in range(rows):
        for j in range(columns):
            before = e
            for k in range(length):
                p = uint64(i * left_row + k * left_step)
                q = uint64(j * right_column + k * right_step)
                if left_start or (left_nodes.size and left_nodes[p]):
                    expr_index[e] = uint64(left_start) + p if left_start else uint64(left_nodes[p])
                    partial[e] = right[q]
                    e += ONE
                if right_start or (right_nodes.size and right_nodes[q]):
                    operand = uint64(right_start) + q if right_start else uint64(right_nodes[q])
                    expr_index[e], partial[e] = operand, left[p]
                    e += ONE
            if e > before:
                values[n] = results[i * columns + j]
                bits[i * columns + j] = uint64(tag) + n
                n += ONE
                first_edge[n] = e
    return int(n), int(e)


@kernel
def append_solution(
    values: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    tag: int,
    x: ndarray,
    inverse: ndarray,
    a_nodes: ndarray,
    b_nodes: ndarray,
) -> tuple[int, int, ndarray]:
    """Append a node for each entry of the matrix `x` in `a @ x == b` that has an active operand.

    The nodes of a passive side are empty. Return the new cursors, and the flat words of `x`.
    """
    words = x.ravel().copy()
    bits = words.view(uint64)
    n, e = uint64(node), uint64(edge)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            before = e
            for p in range(b_nodes.shape[0]):
                if b_nodes[p, j]:
                    expr_index[e], partial[e] = b_nodes[p, j], inverse[i, p]
                    e += ONE
            for p in range(a_nodes.shape[0]):
                for q in range(a_nodes.shape[1]):
                    if a_nodes[p, q]:
                        expr_index[e], partial[e] = a_nodes[p, q], -chain(inverse[i, p], x[q, j])
                        e += ONE
            if e > before:
                values[n] = x[i, j]
                bits[i * x.shape[1] + j] = uint64(tag) + n
                n += ONE
                first_edge[n] = e
    return int(n), int(e), words
