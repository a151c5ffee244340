"""Fuses operations into groups, and gives each result a place in an arena. See `machine`."""

import numpy as np
from numpy import int64, ndarray

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.graph import (
    CODE,
    COUNT,
    FIRST,
    LENGTH,
    P3,
    SHIFT,
    SIZE,
    WORD,
    edges_of,
    moved,
)
from flattape_kernels.cpu.replay.machine import GROUP, PYTHON, TILE
from flattape_kernels.cpu.replay.products import is_small

# In place of an extent: the number of entries over which a group loops.
IDLE, IN_PYTHON, SCALAR, ALONE = -3, -2, -1, 0
_RECENT = 251
_TILES = 63  # the class of sizes that tiles have to themselves


@kernel
def extent_of(nodes: ndarray, edges: ndarray, loops: ndarray, node: int) -> int:
    """Return the number of entries over which a node loops, or IDLE, IN_PYTHON or ALONE."""
    code = nodes[node, CODE]
    if code >= g.COPY:
        return nodes[node, SIZE] if code < g.POWER or loops[code, 0] else IN_PYTHON
    if code <= g.VIEW:
        return IDLE
    if code <= g.PEAK:
        longest = 0
        for edge in edges_of(nodes, node):
            longest = max(longest, edges[edge, LENGTH])
        return longest
    is_large = code == g.PRODUCT and not is_small(nodes, node)
    return IN_PYTHON if is_large or code == g.CALL else ALONE


@kernel
def one_by_one(
    nodes: ndarray, edges: ndarray, loops: ndarray, addresses: ndarray, start: int, stop: int
) -> tuple[ndarray, ndarray]:
    """Return unfused steps for the nodes that have no address yet, and memory for their results."""
    total = 0
    for node in range(start, stop):
        if nodes[node, CODE] > g.VIEW and not addresses[node]:
            total += nodes[node, SIZE]
    memory, steps = np.empty(total), np.empty((stop - start, 5), np.uint32)
    address, count = g.integer(memory.ctypes.data), 0
    for node in range(start, stop):
        if nodes[node, CODE] > g.VIEW and not addresses[node]:
            extent = extent_of(nodes, edges, loops, node)
            steps[count, 0], steps[count, 1] = PYTHON if extent == IN_PYTHON else GROUP, node
            steps[count, 2], steps[count, 3] = count + 1, max(extent, 1)
            addresses[node] = address
            address, count = address + 8 * nodes[node, SIZE], count + 1
    return steps[:count], memory


@kernel
def extents_of(nodes: ndarray, edges: ndarray, loops: ndarray, is_outside: ndarray) -> ndarray:
    """Return each node's extent. An elementwise float is SCALAR if it reads only the arena."""
    extents = np.full(len(nodes), IDLE)
    for node in range(1, len(nodes) - 1):
        extent = extent_of(nodes, edges, loops, node)
        if extent == 1 and nodes[node, CODE] >= g.COPY:
            extent = SCALAR
            for edge in edges_of(nodes, node):
                if is_outside[edges[edge, WORD] >> SHIFT]:
                    extent = 1
        extents[node] = extent
    return extents


@kernel
def mark_dependents(nodes: ndarray, edges: ndarray, is_marked: ndarray) -> None:
    """Mark every node that depends on a marked one, except the OUTPUT."""
    for node in range(1, len(nodes) - 1):
        for edge in edges_of(nodes, node):
            is_marked[node] |= is_marked[edges[edge, WORD] >> SHIFT]


@kernel
def groups(nodes: ndarray, edges: ndarray, extents: ndarray, fuses: bool) -> ndarray:
    """Return each node's group. A node joins the latest group of its extent, if it can."""
    group = np.full(len(nodes), -1)
    latest = np.zeros(_RECENT, int64)  # the first node of a group, by its extent
    count = 0
    for node in range(1, len(nodes) - 1):
        extent, earliest = extents[node], -1
        for edge in edges_of(nodes, node):
            source = edges[edge, WORD] >> SHIFT
            is_in_step = extents[source] == extent and nodes[source, CODE] >= g.COPY
            if extent != SCALAR and edges[edge, LENGTH] != extent:
                is_in_step = False
            earliest = max(earliest, group[source] + (0 if is_in_step or extent == IDLE else 1))
        leader = latest[extent % _RECENT]
        may_join = extent == SCALAR or (fuses and extent > 0)
        if extent == IDLE:
            group[node] = earliest
        elif may_join and extents[leader] == extent and group[leader] >= earliest:
            group[node] = group[leader]
        else:
            group[node], latest[extent % _RECENT] = count, node
            count += 1
    return group


@kernel
def lay_out(
    nodes: ndarray,
    edges: ndarray,
    group: ndarray,
    extents: ndarray,
    order: ndarray,
    later: ndarray,
    offsets: ndarray,
    used: int,
    tile: int,
    most_tiles: int,
) -> tuple[ndarray, int]:
    """Fill in the `offsets` that are -1, and return the steps and the arena's size.

    What the nodes of `later` read is kept. A result that is a tile takes `tile` floats, and gets
    the tile's number, from 1 on, as its P3.
    """
    last_reader = np.zeros(len(nodes), np.int32)
    for node in np.concatenate((order, later)):
        for operand in edges_of(nodes, node):
            for edge in g.rows_of(nodes, edges, operand):
                last_reader[edges[edge, WORD] >> SHIFT] = node

    # Freed places are linked through the nodes that had them, by the class of their size.
    free, next_free = np.zeros(_TILES + 1, int64), np.zeros(len(nodes), np.int32)
    classes, leaving = np.full(len(nodes), -1, np.int8), 0
    steps, leader, n_tiles = np.zeros((len(order), 5), np.uint32), 0, 0
    for position, node in enumerate(order):
        extent = extents[node]
        if group[node] != group[order[leader]]:
            leader = position
        while leaving and leader == position:
            source, leaving = leaving, g.integer(next_free[leaving])
            next_free[source], free[classes[source]] = free[classes[source]], source
        if offsets[node] < 0:
            size_class = 0
            while 1 << size_class < nodes[node, SIZE]:
                size_class += 1
            size = 1 << size_class
            if (
                extent > 0
                and nodes[node, CODE] >= g.COPY
                and group[last_reader[node]] == group[node]
                and (free[_TILES] > 0 or n_tiles < most_tiles)
            ):
                n_tiles += free[_TILES] == 0
                nodes[node, P3] = nodes[free[_TILES], P3] if free[_TILES] else n_tiles
                size_class, size = _TILES, tile
            classes[node] = size_class
            if free[size_class]:
                offsets[node], free[size_class] = (
                    offsets[free[size_class]],
                    next_free[free[size_class]],
                )
            else:
                # Arrays are aligned, and padded so that they do not all compete for the same sets.
                offsets[node] = used if size < 8 else used + 7 & -8
                used = offsets[node] + (size if size < TILE else size + 8)
        for operand in edges_of(nodes, node):
            for edge in g.rows_of(nodes, edges, operand):
                source = edges[edge, WORD] >> SHIFT
                if last_reader[source] == node and classes[source] >= 0:
                    last_reader[source] = 0
                    if classes[source] == _TILES or extent == SCALAR:
                        next_free[source], free[classes[source]] = free[classes[source]], source
                    else:  # its group's later tiles still read it
                        next_free[source], leaving = leaving, source
        if extent == SCALAR:
            steps[position, 0], steps[position, 1] = nodes[node, CODE], offsets[node]
            for i in range(nodes[node, COUNT]):
                steps[position, 2 + i] = moved(offsets, edges[nodes[node, FIRST] + i, WORD])
        else:
            steps[position, 0], steps[position, 1] = PYTHON if extent == IN_PYTHON else GROUP, node
            steps[leader, 2], steps[leader, 3] = position + 1, max(extent, 1)
    return steps, used
