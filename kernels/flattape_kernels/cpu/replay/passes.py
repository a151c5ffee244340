"""Simplifies a graph. All passes but `with_fused_sums` change the tables that they are given."""

import math

import numpy as np
from numpy import int64, ndarray

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.arithmetic import scalar
from flattape_kernels.cpu.replay.graph import (
    CODE,
    COUNT,
    FIRST,
    LENGTH,
    NONE,
    OFFSET,
    P0,
    SHIFT,
    SIZE,
    WORD,
    ZERO,
    edges_of,
    mixed,
    moved,
)

SHORTEST_SUM = 32  # additions in a row that become one node


@kernel
def drop_dead_code(nodes: ndarray, edges: ndarray) -> tuple[int, int]:
    """Move the live nodes and their edges to the front, and return how many there are of each."""
    place = np.zeros(len(nodes), np.int32)  # at first, whether it is live
    place[0] = place[-1] = 1
    for node in range(len(nodes) - 1, 0, -1):
        if place[node]:
            for edge in edges_of(nodes, node):
                place[edges[edge, WORD] >> SHIFT] = 1
    n_nodes = n_edges = 0
    for node in range(len(nodes)):
        if place[node]:
            own, place[node] = edges_of(nodes, node), n_nodes
            for column in range(8 if n_nodes < node else 0):
                nodes[n_nodes, column] = nodes[node, column]
            nodes[n_nodes, FIRST] = n_edges
            for edge in own:
                word = edges[edge, WORD]
                edges[n_edges, WORD] = int64(place[word >> SHIFT]) << SHIFT | word & OFFSET
                edges[n_edges, LENGTH] = edges[edge, LENGTH]
                n_edges += 1
            n_nodes += 1
    return n_nodes, n_edges


@kernel
def _are_alike(nodes: ndarray, edges: ndarray, a: int, b: int) -> bool:
    for column in range(8):
        if column != FIRST and nodes[a, column] != nodes[b, column]:
            return False
    for edge in edges_of(nodes, a):
        other = edge - nodes[a, FIRST] + nodes[b, FIRST]
        if edges[edge, WORD] != edges[other, WORD] or edges[edge, LENGTH] != edges[other, LENGTH]:
            return False
    return True


@kernel
def share_common(nodes: ndarray, edges: ndarray) -> None:
    """Point every operand at the first of the nodes that compute the same thing."""
    mask = 1
    while mask < 2 * len(nodes):
        mask += mask + 1
    seen, place = np.zeros(mask + 1, np.int32), np.zeros(len(nodes), int64)
    for node in range(1, len(nodes)):
        bucket = mixed(mixed(nodes[node, CODE] << SHIFT, nodes[node, SIZE]), nodes[node, P0])
        for edge in edges_of(nodes, node):
            edges[edge, WORD] = moved(place, edges[edge, WORD])
            bucket = mixed(bucket, edges[edge, WORD])
        bucket = mixed(bucket, bucket >> SHIFT) & mask
        while seen[bucket] and not _are_alike(nodes, edges, node, int64(seen[bucket])):
            bucket = bucket + 1 & mask
        if not seen[bucket]:
            seen[bucket] = node
        place[node] = int64(seen[bucket]) << SHIFT


@kernel
def _constant(nodes: ndarray, edges: ndarray, edge: int) -> int:
    """Return the place in the pool that all of an operand's entries come from, or -1."""
    word = edges[edge, WORD]
    view = word >> SHIFT
    if nodes[view, CODE] == g.VIEW and nodes[view, COUNT] == 1 and nodes[view, P0] == 0:
        word = edges[nodes[view, FIRST], WORD]
    elif edges[edge, LENGTH] > 1:
        return -1
    return word if word <= OFFSET else -1


@kernel
def fold_constants(nodes: ndarray, edges: ndarray, pool: ndarray) -> ndarray:
    """Work out arithmetic on constants, and return the results, to be appended to the pool."""
    may_be_view = np.ones(len(nodes), np.bool_)
    for node in range(len(nodes)):
        for edge in edges_of(nodes, node):
            source = edges[edge, WORD] >> SHIFT
            if edges[edge, LENGTH] != nodes[source, SIZE] or not g.takes_views(nodes[node, CODE]):
                may_be_view[source] = False
    added, count, values = np.empty(len(nodes)), 0, np.zeros(3)
    place = np.zeros(len(nodes), int64)
    for node in range(1, len(nodes)):
        code, size, first = nodes[node, CODE], nodes[node, SIZE], nodes[node, FIRST]
        place[node] = node << SHIFT
        is_constant = g.COPY <= code < g.POWER and code != g.ATTACH
        for edge in edges_of(nodes, node):
            edges[edge, WORD] = moved(place, edges[edge, WORD])
            at = _constant(nodes, edges, edge) if is_constant else -1
            is_constant = at >= 0
            if is_constant:
                values[edge - first] = pool[at] if at < len(pool) else added[at - len(pool)]
        if is_constant and (size == 1 or may_be_view[node]):
            added[count] = scalar(code, values[0], values[1], values[2])
            if size == 1:
                place[node] = len(pool) + count
            else:
                nodes[node, CODE], nodes[node, COUNT] = g.VIEW, 1
                edges[first, WORD] = len(pool) + count
            count += 1
    return added[:count]


@kernel
def _simpler(code: int, number: float, is_second: bool) -> int:
    """Return the code that does an operation's work without its constant operand, or NONE."""
    if code == g.MULTIPLY or code == g.CHAIN or (code == g.DIVIDE and is_second):
        return g.COPY if number == 1.0 else g.NEGATIVE if number == -1.0 else NONE
    if code == g.POWER and is_second:
        return g.COPY if number == 1.0 else g.SQUARE if number == 2.0 else NONE
    if number == 0.0 and (code == g.ADD or (code == g.SUBTRACT and is_second)):
        return g.COPY if (math.copysign(1.0, number) < 0.0) == (code == g.ADD) else NONE
    return NONE


@kernel
def apply_peepholes(nodes: ndarray, edges: ndarray, pool: ndarray) -> None:
    """Bypass copies, drop neutral constants, and merge negations into the nodes that use them."""
    for node in range(1, len(nodes)):
        code, first = nodes[node, CODE], nodes[node, FIRST]
        for edge in edges_of(nodes, node):
            source = edges[edge, WORD] >> SHIFT
            if nodes[source, CODE] == g.COPY:
                original = edges[nodes[source, FIRST], WORD]
                is_whole = edges[edge, LENGTH] == nodes[source, SIZE] and g.takes_views(code)
                if is_whole or nodes[original >> SHIFT, CODE] != g.VIEW:
                    edges[edge, WORD] = original + (edges[edge, WORD] & OFFSET)
        for side in range(2 if code >= g.COPY and nodes[node, COUNT] == 2 else 0):
            at = _constant(nodes, edges, first + side)
            if at >= 0 and nodes[node, COUNT] == 2:
                simpler = _simpler(code, pool[at], side == 1)
                if simpler != NONE:
                    nodes[node, CODE], nodes[node, COUNT] = simpler, 1
                    edges[first, WORD] = edges[first + 1 - side, WORD]
                    break
                if code == g.CHAIN and 0.0 < abs(pool[at]) < math.inf:
                    nodes[node, CODE] = g.MULTIPLY
        code = nodes[node, CODE]
        if code == g.ADD or code == g.SUBTRACT or code == g.NEGATIVE:
            last = first + nodes[node, COUNT] - 1
            source = edges[last, WORD] >> SHIFT
            if nodes[source, CODE] == g.NEGATIVE and nodes[source, SIZE] == nodes[node, SIZE]:
                edges[last, WORD] = edges[nodes[source, FIRST], WORD]
                nodes[node, CODE] = g.COPY if code == g.NEGATIVE else g.ADD + g.SUBTRACT - code


@kernel
def with_fused_sums(old_nodes: ndarray, old_edges: ndarray) -> tuple[ndarray, ndarray]:
    """Return the graph with each long running total of scalars as one SUM.

    Its terms then no longer wait for the total.
    """
    uses = np.zeros(len(old_nodes), int64)
    for node in range(len(old_nodes)):
        for edge in edges_of(old_nodes, node):
            uses[old_edges[edge, WORD] >> SHIFT] += 1
    # The additions up to and including each, and the edge that leads to the one before.
    length, link = np.zeros(len(old_nodes), int64), np.zeros(len(old_nodes), int64)
    for node in range(len(old_nodes)):
        code, first = old_nodes[node, CODE], old_nodes[node, FIRST]
        if old_nodes[node, SIZE] == 1 and g.ADD <= code <= g.SUBTRACT:
            length[node], link[node] = 1, first
            for edge in range(first, first + (2 if code == g.ADD else 1)):
                source = old_edges[edge, WORD] >> SHIFT
                if uses[source] == 1 and length[source] >= length[node]:
                    length[node], link[node] = length[source] + 1, edge
    is_absorbed = np.zeros(len(old_nodes), np.bool_)
    for node in range(len(old_nodes) - 1, 0, -1):
        if length[node] >= (2 if is_absorbed[node] else SHORTEST_SUM):
            is_absorbed[old_edges[link[node], WORD] >> SHIFT] = True

    if not is_absorbed.any():
        return old_nodes, old_edges

    nodes, edges = g.begin()
    place = np.zeros(len(old_nodes), int64)
    for node in range(1, len(old_nodes)):
        if is_absorbed[node]:
            continue
        if length[node] < SHORTEST_SUM:
            place[node] = g.add_copy_of(nodes, edges, old_nodes, old_edges, node, place)
            continue
        terms, at = np.empty(length[node] + 1, int64), node
        for i in range(length[node], 0, -1):
            term = moved(place, old_edges[2 * old_nodes[at, FIRST] + 1 - link[at], WORD])
            if old_nodes[at, CODE] == g.SUBTRACT:
                term = g.add_elementwise(nodes, edges, g.NEGATIVE, g.ONE, term, NONE, NONE)
            terms[i], terms[0] = term, moved(place, old_edges[link[at], WORD])
            at = old_edges[link[at], WORD] >> SHIFT
        source = g.add_rows(nodes, edges, terms, g.ONE, g.ONE)
        target = g.add_rows(nodes, edges, np.zeros(1, int64), len(terms), ZERO)
        edges.append((source, len(terms)))
        edges.append((target, len(terms)))
        place[node] = g.add_node(nodes, edges, g.SUM, g.ONE, (g.IN_ORDER, ZERO, ZERO, ZERO))
    return g.finish(nodes, edges)
