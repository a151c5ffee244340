"""Sweeps: the chain rule, applied along the edges of a tape.

Zero wins in all of them: a zero adjoint, tangent or partial times inf or NaN is zero.

`reverse` and `forward` are themselves recorded to give higher derivatives. Their floats may then
be handles, and a handle whose value is zero still has a derivative. So they skip work only on the
evidence of a float's bits, read from an integer view of the same memory.
"""

import numpy as np
from numpy import ndarray, uint64

from flattape_kernels.cpu import inlined, kernel

ONE, TWO, THREE, FOUR = map(uint64, (1, 2, 3, 4))
# With the sign shifted out and 1 subtracted, only finite non-zero floats have bits below this.
ORDINARY_BELOW = uint64((0x7FF << 53) - 1)


@kernel
def chain(a: float, b: float) -> float:
    """Multiply so that zero wins over inf and NaN."""
    product = a * b
    return 0.0 if product != product and (a == 0.0 or b == 0.0) else product


@kernel
def reverse(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    adjoint_bits: ndarray,
    first: int,
    last: int,
) -> None:
    """Push the adjoints of nodes `last` down to `first` back along their edges."""
    node = uint64(last)
    edge, end = uint64(first_edge[node + ONE]), uint64(first_edge[first])
    while edge > end:
        stop = uint64(first_edge[node])
        magnitude = adjoint_bits[node] << ONE
        if magnitude - ONE < ORDINARY_BELOW:
            adjoint = adjoints[node]
            while edge > stop:
                edge -= ONE
                adjoints[expr_index[edge]] += partial[edge] * adjoint
        elif magnitude:
            adjoint = adjoints[node]
            while edge > stop:
                edge -= ONE
                adjoints[expr_index[edge]] += chain(partial[edge], adjoint)
        edge = stop
        node -= ONE


@kernel
def forward(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    tangents: ndarray,
    first: int,
    last: int,
) -> None:
    """Compute the tangents of nodes `first` to `last` from those of the nodes before.

    Terms are added up to four in one expression, which is one node when this sweep is recorded.
    """

    def term(edge: uint64) -> float:
        return partial[edge] * tangents[expr_index[edge]]

    for node in range(uint64(first), uint64(last) + ONE):
        start, stop = uint64(first_edge[node]), uint64(first_edge[node + ONE])
        edge, total = start, 0.0
        while edge + FOUR <= stop:
            total += term(edge) + term(edge + ONE) + term(edge + TWO) + term(edge + THREE)
            edge += FOUR
        if edge + THREE == stop:
            total += term(edge) + term(edge + ONE) + term(edge + TWO)
        elif edge + TWO == stop:
            total += term(edge) + term(edge + ONE)
        elif edge + ONE == stop:
            total += term(edge)
        if total != total:
            total = 0.0
            for again in range(start, stop):
                total += chain(partial[again], tangents[expr_index[again]])
        tangents[node] = total


@kernel
def slope(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    per_node: ndarray,
    direction: ndarray,
    node: int,
    holds_adjoints: bool,
) -> float:
    """Return the derivative of `node` in a direction of the inputs, the nodes from 1 on.

    If `per_node` does not hold the adjoints of `node` already, it is overwritten by a forward
    sweep.
    """
    if holds_adjoints:
        total = 0.0
        for i in range(uint64(direction.size)):
            total += chain(per_node[i + ONE], direction[i])
        return total
    for i in range(uint64(direction.size)):
        per_node[i + ONE] = direction[i]
    forward(first_edge, expr_index, partial, per_node, direction.size + 1, node)
    return per_node[node] if node else 0.0


@kernel
def reverse_directions(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    first: int,
    last: int,
) -> None:
    """Push adjoints back from node `last` to `first`, for all columns of `adjoints` at once."""
    flat, width = adjoints.reshape(-1), uint64(adjoints.shape[1])
    node = uint64(last)
    edge, end = uint64(first_edge[node + ONE]), uint64(first_edge[first])
    while edge > end:
        stop = uint64(first_edge[node])
        live = False
        for direction in range(width):
            live |= adjoints[node, direction] != 0.0
        while live and edge > stop:
            edge -= ONE
            _add_row(flat, width, uint64(expr_index[edge]), partial[edge], node)
        edge = stop
        node -= ONE


@kernel
def forward_directions(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    tangents: ndarray,
    first: int,
    last: int,
) -> None:
    """Compute the tangents of nodes `first` to `last`, for all columns of `tangents` at once.

    The rows from `first` on must start as zero.
    """
    flat, width = tangents.reshape(-1), uint64(tangents.shape[1])
    for node in range(uint64(first), uint64(last) + ONE):
        for edge in range(uint64(first_edge[node]), uint64(first_edge[node + ONE])):
            _add_row(flat, width, node, partial[edge], uint64(expr_index[edge]))


@inlined
def _add_row(flat: ndarray, width: uint64, target: uint64, factor: float, source: uint64) -> None:
    """Add `factor` times the row `source` to the row `target`, in a flat matrix."""
    to, at = target * width, source * width
    if 0.0 < abs(factor) < np.inf:
        for direction in range(width):
            flat[to + direction] += factor * flat[at + direction]
    elif factor != 0.0:
        for direction in range(width):
            flat[to + direction] += chain(factor, flat[at + direction])


@kernel
def add_seeds(adjoints: ndarray, nodes: ndarray, seeds: ndarray) -> None:
    """Do `adjoints[nodes] += seeds`, where a node may repeat."""
    for i in range(nodes.size):
        adjoints[nodes[i]] += seeds[i]


@kernel
def seed_directions(directions: ndarray, nodes: ndarray, colours: ndarray, start: int) -> int:
    """Add 1 to each node's row, in the direction of its colour, and return the last node seeded.

    The colours of the directions count up from `start`. A node of any other colour is skipped.
    """
    last = 0
    for i in range(nodes.size):
        if nodes[i] and 0 <= colours[i] - start < directions.shape[1]:
            directions[nodes[i], colours[i] - start] += 1.0
            last = max(last, nodes[i])
    return last
