"""Finds like operations, and the turns in which they can run together."""

import numpy as np
from numpy import int64, ndarray

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.graph import (
    CODE,
    FIRST,
    LENGTH,
    P0,
    P1,
    P3,
    SHIFT,
    SIZE,
    WORD,
    edges_of,
    mixed,
)

LARGE = 4096  # floats, from which an operand is not worth copying into a batch


@kernel
def can_share(nodes: ndarray, node: int, side: int) -> bool:
    """Say whether nodes with this operand in common make one operation, with the other longer."""
    if nodes[node, CODE] != g.PRODUCT:
        return side == 0
    if nodes[node, P0] > 1:
        return False
    if side == 0:
        return nodes[node, SIZE] == nodes[node, P1]
    return not nodes[node, P3] & g.LEFT_TRANSPOSED or nodes[node, P1] == 1


@kernel
def signatures(nodes: ndarray, edges: ndarray, shared: ndarray, is_active: ndarray) -> ndarray:
    """Return a hash for each node, which is equal for nodes that may be batched.

    `shared` has the side of the operand that they must have in common, or -1.
    """
    found = np.empty(len(nodes), int64)
    for node in range(len(nodes)):
        code, size, first = nodes[node, CODE], nodes[node, SIZE], nodes[node, FIRST]
        side = shared[node] if shared[node] >= 0 and can_share(nodes, node, shared[node]) else -1
        is_alone = code <= g.VIEW or g.SCATTER <= code <= g.CALL or (code == g.GATHER and side < 0)
        signature = mixed(mixed(code << SHIFT, size), int64(is_active[node]))
        for column in range(P0, P3 + 1):
            signature = mixed(signature, nodes[node, column])
        for edge in edges_of(nodes, node):
            signature = mixed(signature, edges[edge, LENGTH])
            if edge == first + side:
                signature = mixed(mixed(signature, side), edges[edge, WORD])
            elif edges[edge, LENGTH] > LARGE:
                is_alone = True
            elif size == 1 and code >= g.COPY:
                # This tells apart the places in a loop's body, whose operands then lie together.
                signature = mixed(signature, nodes[edges[edge, WORD] >> SHIFT, CODE])
        found[node] = mixed(int64(-1), node) if is_alone or size > LARGE else signature
    return found


@kernel
def depths(nodes: ndarray, edges: ndarray) -> ndarray:
    """Return the length of each node's longest way from an input. Views do not count."""
    depth = np.zeros(len(nodes), int64)
    for node in range(1, len(nodes)):
        for edge in edges_of(nodes, node):
            depth[node] = max(depth[node], depth[edges[edge, WORD] >> SHIFT])
        depth[node] += nodes[node, CODE] != g.VIEW
    return depth


@kernel
def heights(nodes: ndarray, edges: ndarray) -> ndarray:
    """Return the length of each node's longest way to the end. Views do not count."""
    height = np.zeros(len(nodes), int64)
    for node in range(len(nodes) - 1, 0, -1):
        step = int64(nodes[node, CODE] != g.VIEW)
        for edge in edges_of(nodes, node):
            source = edges[edge, WORD] >> SHIFT
            height[source] = max(height[source], height[node] + step)
    return height


@kernel
def agenda(
    nodes: ndarray, edges: ndarray, signature_of: ndarray, counts: ndarray, by_urgency: ndarray
) -> ndarray:
    """Return each node's turn. One that cannot wait opens a turn, which ready like nodes join.

    The signatures are numbered from 0, and `counts` has how many nodes have each. A node whose
    signature no other has holds nothing up: it runs as soon as it can, in an odd turn, which is no
    batch.
    """
    begins, total = np.empty(len(counts), int64), 0
    for signature in range(len(counts)):
        begins[signature], total = total, total + counts[signature]
    ends, turns_by_signature = begins.copy(), np.empty(total, int64)
    turn, opened = np.zeros(len(nodes), int64), 0
    for node in by_urgency:
        ready = 0
        for edge in edges_of(nodes, node):
            ready = max(ready, turn[edges[edge, WORD] >> SHIFT])
        if nodes[node, CODE] == g.VIEW or node == 0:
            turn[node] = ready
            continue
        if counts[signature_of[node]] == 1:
            turn[node] = ready | 1
            continue
        low, high = begins[signature_of[node]], ends[signature_of[node]]
        if low == high or turns_by_signature[high - 1] <= ready:
            opened += 2
            turns_by_signature[high], low = opened, high
            ends[signature_of[node]] += 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if turns_by_signature[middle] > ready else (middle + 1, high)
        turn[node] = turns_by_signature[low]
    return turn
