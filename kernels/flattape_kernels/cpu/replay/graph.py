"""Defines a graph as two tables of integers, and builds one.

A row of `nodes` is an operation whose result is SIZE floats. It owns the COUNT rows of `edges`
from FIRST on, its operands, which lie in earlier nodes. An operand is LENGTH consecutive floats
from a *word*, `node << 32 | offset`. Node 0 is the pool of constants, and the last is the OUTPUT.

An operand that is not consecutive is a VIEW, whose own operands are rows of equal length, read
with the stride P0. A view is used whole, and only by elementwise operations, SUM and PEAK.
"""

import math
from collections.abc import Callable
from typing import SupportsInt

import numpy as np
from numpy import int64, ndarray

from flattape_kernels.cpu import bare, kernel

CODE, SIZE, FIRST, COUNT, P0, P1, P2, P3 = range(8)
WORD, LENGTH = range(2)
SHIFT = 32
OFFSET = (1 << SHIFT) - 1
# Numba compiles a function again for each Python integer that it is called with.
integer: Callable[[SupportsInt], int] = int64  # type: ignore[assignment]
NONE, ZERO, ONE = integer(-1), integer(0), integer(1)
NO_PARAMETERS = ZERO, ZERO, ZERO, ZERO

(
    POOL,
    INPUT,  # the one numbered P0
    OUTPUT,
    VIEW,
    SUM,  # of pairs of operands: terms, and the offsets in the result at which they are added
    PEAK,  # like SUM, but keeps the largest term
    PRODUCT,  # of a stack of P0 matrices of P1 rows and P2 columns, and another; flags in P3
    GATHER,  # rows of P0 floats, from a table, by indices
    SCATTER,  # the transpose of GATHER, of rows and indices
    CALL,  # of the Python function numbered P0, unless the first operand is not zero
    COPY,  # this and all later codes are elementwise
    STOP,  # a copy without a derivative
    ATTACH,  # the first operand, with the derivative of the second
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    CHAIN,
    NEGATIVE,
    SQUARE,
    SQRT,
    ABSOLUTE,
    MAXIMUM,
    MINIMUM,
    LESS,
    LESS_EQUAL,
    EQUAL,
    NOT_EQUAL,
    SELECT,
    INDEX,  # an index into a length, counted from the start; -1 if it is out of range
    POWER,  # this and all later codes are computed by NumPy or SciPy
) = map(integer, range(31))

IN_ORDER = ONE  # as P0 of a SUM: it rounds as a loop would
LEFT_TRANSPOSED, RIGHT_TRANSPOSED, ZERO_WINS = 1, 2, 4

# A graph while it is being built.
Nodes = list[tuple[int, ...]]
Edges = list[tuple[int, ...]]


@kernel
def takes_views(code: int) -> bool:
    return code >= COPY or SUM <= code <= PEAK


@kernel
def regularity(starts: ndarray, width: int, step: int) -> tuple[int, int]:
    """Return how many of these rows at a time continue each other, and with what stride."""
    if width == 1:
        step = starts[1] - starts[0] if len(starts) > 1 else 1
        if abs(step) > OFFSET >> 1:
            return 1, 1
    group = len(starts)
    for row in range(1, len(starts)):
        if starts[row] != starts[row - 1] + width * step and row % group:
            group = math.gcd(group, row)
            if group == 1:
                break
    return group, 1 if group * width == 1 else step


@kernel
def begin() -> tuple[Nodes, Edges]:
    """Return the nodes and edges of a new graph, which has only the pool."""
    edges: Edges = [(ZERO, ZERO)]
    edges.pop()
    return [(POOL, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO)], edges


@kernel
def add_node(nodes: Nodes, edges: Edges, code: int, size: int, p: tuple[int, ...]) -> int:
    """Append a node whose operands are the edges that have no node yet, and return its word."""
    first = nodes[-1][FIRST] + nodes[-1][COUNT]
    nodes.append((code, size, first, len(edges) - first, p[0], p[1], p[2], p[3]))
    return len(nodes) - 1 << SHIFT


@kernel
def add_elementwise(
    nodes: Nodes, edges: Edges, code: int, size: int, x: int, y: int, z: int
) -> int:
    """Append an elementwise node, and return its word. An operand of `NONE` is left out."""
    for word in (x, y, z):
        if word != NONE:
            edges.append((word, size))
    return add_node(nodes, edges, code, size, NO_PARAMETERS)


@kernel
def add_rows(nodes: Nodes, edges: Edges, starts: ndarray, width: int, step: int) -> int:
    """Return the word of an operand of these rows: a new view, unless they are consecutive."""
    group, step = regularity(starts, width, step)
    if group == len(starts) and step == 1:
        return starts[0]
    for row in range(0, len(starts), group):
        edges.append((starts[row], group * width))
    return add_node(nodes, edges, VIEW, len(starts) * width, (step, ZERO, ZERO, ZERO))


@kernel
def in_memory(nodes: Nodes, edges: Edges, word: int) -> int:
    """Return an operand's word or, if it is a view, that of a copy in consecutive memory."""
    node = nodes[word >> SHIFT]
    if node[CODE] != VIEW:
        return word
    return add_elementwise(nodes, edges, COPY, node[SIZE], word, NONE, NONE)


@kernel
def finish(nodes: Nodes, edges: Edges) -> tuple[ndarray, ndarray]:
    """Turn the lists of a graph that has been built into its two tables."""
    node_table, edge_table = np.empty((len(nodes), 8), int64), np.empty((len(edges), 2), int64)
    for i, node in enumerate(nodes):
        for column in range(8):
            node_table[i, column] = node[column]
    for i, edge in enumerate(edges):
        edge_table[i, WORD], edge_table[i, LENGTH] = edge
    return node_table, edge_table


@bare(forceinline=True)
def moved(place: ndarray, word: int) -> int:
    """Translate an old graph's word. `place` has the new word of each node's first entry."""
    return place[word >> SHIFT] + (word & OFFSET)


@bare(forceinline=True)
def edges_of(nodes: ndarray, node: int) -> range:
    return range(nodes[node, FIRST], nodes[node, FIRST] + nodes[node, COUNT])


@bare(forceinline=True)
def rows_of(nodes: ndarray, edges: ndarray, edge: int) -> range:
    """Return the edges that an operand is made of: a view's, or just its own."""
    view = edges[edge, WORD] >> SHIFT
    return edges_of(nodes, view) if nodes[view, CODE] == VIEW else range(edge, edge + 1)


@kernel
def parameters(nodes: ndarray, node: int) -> tuple[int, ...]:
    return nodes[node, P0], nodes[node, P1], nodes[node, P2], nodes[node, P3]


@kernel
def add_copy_of(
    nodes: Nodes, edges: Edges, old_nodes: ndarray, old_edges: ndarray, node: int, place: ndarray
) -> int:
    """Append a copy of an old graph's node, with its operands `moved`, and return its word."""
    for edge in edges_of(old_nodes, node):
        edges.append((moved(place, old_edges[edge, WORD]), old_edges[edge, LENGTH]))
    code, size = old_nodes[node, CODE], old_nodes[node, SIZE]
    return add_node(nodes, edges, code, size, parameters(old_nodes, node))


@kernel
def copy_in(
    nodes: ndarray,
    edges: ndarray,
    graph: tuple[ndarray, ndarray],
    feeds: ndarray,
    node: int,
    edge: int,
) -> tuple[ndarray, int, int]:
    """Write a copy of `graph` at the cursors `node` and `edge`, for each row of input words.

    Return the words of the copies' outputs, and the new cursors.
    """
    old_nodes, old_edges = graph
    place, last = np.zeros(len(old_nodes), int64), len(old_nodes) - 1
    outputs = np.empty((len(feeds), old_nodes[last, COUNT]), int64)
    for lane in range(len(feeds)):
        for old in range(1, last):
            if old_nodes[old, CODE] == INPUT:
                place[old] = feeds[lane, old_nodes[old, P0]]
            elif old_nodes[old, CODE] != POOL:
                for column in range(8):
                    nodes[node, column] = old_nodes[old, column]
                nodes[node, FIRST], place[old] = edge, node << SHIFT
                for operand in edges_of(old_nodes, old):
                    edges[edge, WORD] = moved(place, old_edges[operand, WORD])
                    edges[edge, LENGTH] = old_edges[operand, LENGTH]
                    edge += 1
                node += 1
        for i, operand in enumerate(edges_of(old_nodes, last)):
            outputs[lane, i] = moved(place, old_edges[operand, WORD])
    return outputs, node, edge


@kernel
def mixed(seed: int, value: int) -> int:
    """Mix a value into a hash."""
    seed = (seed ^ value) * -7046029254386353131
    return seed ^ (seed >> 29 & (1 << 35) - 1)


@kernel
def unpack(stage: ndarray, nodes: ndarray, edges: ndarray, node: int, edge: int) -> int:
    """Append staged nodes to the tables, and return the new number of edges.

    A scalar is staged as its code and two words, of which the second may be -1. Any other node is
    its negated code, size, parameters and count, and then its edges.
    """
    at = 0
    while at < len(stage):
        nodes[node, FIRST] = edge
        if stage[at] > 0:
            count = 1 if stage[at + 2] < 0 else 2
            nodes[node, CODE], nodes[node, SIZE] = stage[at], 1
            for i in range(4):
                nodes[node, P0 + i] = 0
            for i in range(count):
                edges[edge + i, WORD], edges[edge + i, LENGTH] = stage[at + 1 + i], 1
            at += 3
        else:
            count = stage[at + 6]
            nodes[node, CODE], nodes[node, SIZE] = -stage[at], stage[at + 1]
            for i in range(4):
                nodes[node, P0 + i] = stage[at + 2 + i]
            at += 7
            for i in range(count):
                edges[edge + i, WORD], edges[edge + i, LENGTH] = stage[at], stage[at + 1]
                at += 2
        nodes[node, COUNT] = count
        node, edge = node + 1, edge + count
    return edge
