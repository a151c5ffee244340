"""Makes one node of each batch. Its members' results lie one after another, in their order."""

import numpy as np
from numpy import int64, ndarray

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.graph import (
    CODE,
    COUNT,
    FIRST,
    LENGTH,
    ONE,
    P0,
    SHIFT,
    SIZE,
    WORD,
    ZERO,
    Edges,
    Nodes,
    moved,
)
from flattape_kernels.cpu.replay.schedule import can_share


@kernel
def _rows_of(nodes: ndarray, edges: ndarray, edge: int) -> tuple[range, int, int]:
    """Return the edges that an operand is made of, with their width and stride."""
    rows, view = g.rows_of(nodes, edges, edge), edges[edge, WORD] >> SHIFT
    return rows, edges[rows.start, LENGTH], nodes[view, P0] if nodes[view, CODE] == g.VIEW else ONE


@kernel
def _joined(
    nodes: ndarray, edges: ndarray, members: ndarray, side: int, place: ndarray
) -> tuple[ndarray, int, int]:
    """Return the starts, width and stride of the rows of one operand of all the members."""
    leader = members[0]
    _, width, step = _rows_of(nodes, edges, nodes[leader, FIRST] + side)
    for node in members:
        _, own_width, own_step = _rows_of(nodes, edges, nodes[node, FIRST] + side)
        if own_step != step:
            width = 1
        while own_width:
            width, own_width = own_width, width % own_width
    is_target = g.SUM <= nodes[leader, CODE] <= g.PEAK and side % 2 == 1
    starts = np.empty(len(members) * edges[nodes[leader, FIRST] + side, LENGTH] // width, int64)
    count = 0
    for i, node in enumerate(members):
        rows, own_width, own_step = _rows_of(nodes, edges, nodes[node, FIRST] + side)
        for row in rows:
            start = moved(place, edges[row, WORD]) + (i * nodes[node, SIZE] if is_target else 0)
            for column in range(0, own_width, width):
                starts[count] = start + column * own_step
                count += 1
    return starts, width, step


@kernel
def _shared_side(nodes: ndarray, edges: ndarray, members: ndarray) -> int:
    """Return the side of an operand that all members have in common and can share, or -1."""
    leader = members[0]
    if g.PRODUCT <= nodes[leader, CODE] <= g.GATHER:
        for side in range(2):
            is_shared = can_share(nodes, leader, side)
            for node in members:
                own, first = nodes[node, FIRST] + side, nodes[leader, FIRST] + side
                is_shared = is_shared and edges[own, WORD] == edges[first, WORD]
            if is_shared:
                return side
    return -1


@kernel
def _add_batch(
    nodes: Nodes,
    edges: Edges,
    old_nodes: ndarray,
    old_edges: ndarray,
    members: ndarray,
    place: ndarray,
) -> None:
    """Append one node that does the work of all the members, and note their words in `place`."""
    leader, count = members[0], len(members)
    code, size, arity = old_nodes[leader, CODE], old_nodes[leader, SIZE], old_nodes[leader, COUNT]
    shared = _shared_side(old_nodes, old_edges, members) if count > 1 else -1
    operands = [(ZERO, ZERO)] * arity
    for side in range(arity):
        if not old_edges[old_nodes[leader, FIRST] + side, LENGTH]:  # an empty array
            continue
        some = members[:1] if side == shared else members
        starts, width, step = _joined(old_nodes, old_edges, some, side, place)
        word = g.add_rows(nodes, edges, starts, width, step)
        if not g.takes_views(code):
            word = g.in_memory(nodes, edges, word)
        operands[side] = word, len(starts) * width
    p0, p1, p2, p3 = g.parameters(old_nodes, leader)
    if code == g.PRODUCT and shared == 0:  # the vectors become rows, times the transposed matrix
        operands[0], operands[1] = operands[1], operands[0]
        p1, p3 = count, p3 & g.ZERO_WINS | (0 if p3 & g.LEFT_TRANSPOSED else g.RIGHT_TRANSPOSED)
    elif code == g.PRODUCT and shared == 1:
        p1, p3 = p1 * count, p3 & ~g.LEFT_TRANSPOSED
    elif code == g.PRODUCT:
        p0 *= count
    for operand in operands:
        edges.append(operand)
    word = g.add_node(nodes, edges, code, size * count, (p0, p1, p2, p3))
    for i, node in enumerate(members):
        place[node] = word + i * size


@kernel
def batched(
    old_nodes: ndarray, old_edges: ndarray, order: ndarray, ends: ndarray
) -> tuple[tuple[ndarray, ndarray], ndarray]:
    """Return the batched graph, and each old node's word in it.

    `order` lists the nodes but the views, and `ends` cuts it into batches.
    """
    nodes, edges = g.begin()
    place, start = np.zeros(len(old_nodes), int64), 0
    for end in ends:
        node = order[start]
        if end == start + 1 and old_nodes[node, SIZE] == 1 and old_nodes[node, CODE] >= g.COPY:
            place[node] = g.add_copy_of(nodes, edges, old_nodes, old_edges, node, place)
        else:
            _add_batch(nodes, edges, old_nodes, old_edges, order[start:end], place)
        start = end
    return g.finish(nodes, edges), place
