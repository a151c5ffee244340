"""Appends whole arrays of nodes to a tape, which must already have room for them.

`node` and `edge` are the tape's cursors. Operand node 0 is passive and gets no edge. Floats are
only moved here, never computed with, so they may be the handles of an outer tape.
"""

from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel

ONE = uint64(1)


@kernel
def append_column(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    count: int,
    arity: int,
    column: int,
    start: int,
    nodes: ndarray,
    partials: ndarray,
) -> None:
    """Write one of the `arity` edges of each of `count` nodes.

    The operands are the nodes from `start` on or, if that is 0, those in `nodes`. There is one
    partial for each, or one for all. Column 0 also writes `first_edge`.
    """
    n, step, at = uint64(count), uint64(arity), uint64(edge + column)
    if arity == 1:  # a constant stride lets LLVM vectorise
        _write_column(expr_index, partial, at, n, ONE, start, nodes, partials)
    else:
        _write_column(expr_index, partial, at, n, step, start, nodes, partials)
    if column == 0:
        for i in range(n):
            first_edge[uint64(node) + i + ONE] = at + (i + ONE) * step


@kernel
def _write_column(
    expr_index: ndarray,
    partial: ndarray,
    at: uint64,
    n: uint64,
    step: uint64,
    start: int,
    nodes: ndarray,
    partials: ndarray,
) -> None:
    if start:
        for i in range(n):
            expr_index[at + i * step] = uint64(start) + i
    else:
        for i in range(n):
            expr_index[at + i * step] = nodes[i]
    if partials.size == 1:
        shared = partials[0]
        for i in range(n):
            partial[at + i * step] = shared
    else:
        for i in range(n):
            partial[at + i * step] = partials[i]


@kernel
def append_staged(
    values: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    staged: ndarray,
) -> int:
    """Append records of (value, operand, partial, operand or 0, partial); return the new `edge`."""
    integers = staged.view(uint64)
    n, e = uint64(node), uint64(edge)
    for at in range(0, staged.size, 5):
        values[n] = staged[at]
        expr_index[e], partial[e] = integers[at + 1], staged[at + 2]
        e += ONE
        if integers[at + 3]:
            expr_index[e], partial[e] = integers[at + 3], staged[at + 4]
            e += ONE
        n += ONE
        first_edge[n] = e
    return int(e)


@kernel
def append_rows(
    values: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    tag: int,
    results: ndarray,
    nodes: ndarray,
    partials: ndarray,
) -> tuple[int, int]:
    """Append a node for each row of `nodes` that has an active operand; return the new cursors.

    `results` holds each row's value, and is turned into words. `partials` has the shape of `nodes`,
    or one entry for all.
    """
    bits = results.view(uint64)
    n, e = uint64(node), uint64(edge)
    shared = partials.size == 1
    for row in range(uint64(nodes.shape[0])):
        before = e
        for k in range(uint64(nodes.shape[1])):
            if nodes[row, k]:
                expr_index[e] = nodes[row, k]
                partial[e] = partials[0, 0] if shared else partials[row, k]
                e += ONE
        if e > before:
            values[n] = results[row]
            bits[row] = uint64(tag) + n
            n += ONE
            first_edge[n] = e
    return int(n), int(e)
