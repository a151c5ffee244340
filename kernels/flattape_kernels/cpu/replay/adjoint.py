"""Differentiates a graph in reverse mode, by appending the nodes that compute its adjoints.

The partials of the elementwise codes come as small programs. `recipes[code, side]` has the first
and last step of one and its result, or `NO_PARTIAL` or `NO_RULE` in place of the first. A step is
a code and three operands, each a register or the complement of a place in the pool. Registers 1 to
3 are the operation's operands, 4 is its result, and those of the steps follow.
"""

import numpy as np
from numpy import int64, ndarray

from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.graph import (
    CODE,
    COUNT,
    FIRST,
    LENGTH,
    NO_PARAMETERS,
    NONE,
    OFFSET,
    ONE,
    P0,
    SHIFT,
    SIZE,
    WORD,
    ZERO,
    Edges,
    Nodes,
    add_elementwise,
    add_node,
    add_rows,
    edges_of,
    in_memory,
)

NO_PARTIAL, NO_RULE = -1, -2
FIRST_STEP = 5
POOLED_ZERO, POOLED_ONE = ZERO, ONE
_FEWEST_SUMMED = 16  # uses of one row by a view

# What an adjoint still has to take in: a source word, its length, and the target's offset and
# stride. A node's shares are linked in order, from `ends[node, 0]` to `ends[node, 1]`.
Shares = tuple[list[tuple[int, ...]], list[int], ndarray]


@kernel
def needs_derivative(
    nodes: ndarray, edges: ndarray, recipes: ndarray, is_chosen: ndarray
) -> ndarray:
    """Return a mask of the nodes that move with the chosen inputs, and also move an output."""
    is_active = np.zeros(len(nodes), np.bool_)
    carries = np.zeros(len(edges), np.bool_)
    for node in range(1, len(nodes)):
        code = nodes[node, CODE]
        is_active[node] = code == g.INPUT and is_chosen[nodes[node, P0]]
        for side, edge in enumerate(edges_of(nodes, node)):
            if code >= g.COPY:
                is_smooth = recipes[code, side, 0] != NO_PARTIAL
            elif g.GATHER <= code <= g.SCATTER:
                is_smooth = side == 0
            else:
                is_smooth = code != g.PEAK and (code != g.CALL or side > 0)
            carries[edge] = is_smooth and is_active[edges[edge, WORD] >> SHIFT]
            is_active[node] |= carries[edge]
    is_needed = np.zeros(len(nodes), np.bool_)
    is_needed[-1] = True
    for node in range(len(nodes) - 1, 0, -1):
        for edge in edges_of(nodes, node):
            if is_needed[node] and carries[edge]:
                is_needed[edges[edge, WORD] >> SHIFT] = True
    return is_needed


@kernel
def _filled(nodes: Nodes, edges: Edges, word: int, size: int) -> int:
    """Return an operand that has one float `size` times."""
    if size == 1:
        return word
    edges.append((word, size))
    return add_node(nodes, edges, g.VIEW, size, NO_PARAMETERS)


@kernel
def _sum_of_rows(nodes: Nodes, edges: Edges, word: int, count: int, width: int) -> int:
    """Append the sum of `count` rows of this width, which lie from `word` on."""
    targets = add_rows(nodes, edges, np.zeros(count, int64), width, ONE)
    edges.append((word, count * width))
    edges.append((targets, count * width))
    return add_node(nodes, edges, g.SUM, width, NO_PARAMETERS)


@kernel
def _pass_on(
    nodes: Nodes, edges: Edges, shares: Shares, is_active: ndarray, edge: int, adjoint: int
) -> None:
    """Note `adjoint` as a share of each active node that the operand `edge` reads."""
    items, following, ends = shares
    view = nodes[edges[edge][WORD] >> SHIFT]
    first, count, step = edge, ONE, ONE
    if view[CODE] == g.VIEW:
        first, count, step = view[FIRST], view[COUNT], view[P0]
        adjoint = in_memory(nodes, edges, adjoint) if count > 1 else adjoint
    row = scanned = ZERO
    while row < count:
        word, width = edges[first + row]
        target, source, end = word >> SHIFT, adjoint + row * width, row + 1
        if row >= scanned and is_active[target] and step == 1 and width > 1:
            scanned = end
            while scanned < count and edges[first + scanned][WORD] == word:
                scanned += 1
            if scanned - row >= _FEWEST_SUMMED:  # a broadcast row, or each use would become a node
                source, end = _sum_of_rows(nodes, edges, source, scanned - row, width), scanned
        if is_active[target]:
            if ends[target, 0]:
                following[ends[target, 1]] = len(items)
            else:
                ends[target, 0] = len(items)
            ends[target, 1] = len(items)
            items.append((source, width, word & OFFSET, step))
            following.append(ZERO)
        row = end


@kernel
def _total(nodes: Nodes, edges: Edges, shares: Shares, node: int) -> int:
    """Add up a node's shares, and return the word of its adjoint, which may be a view."""
    items, following, ends = shares
    size, total, at = nodes[node][SIZE], NONE, ends[node, 0]
    while at:  # those that cover the whole node are simply added
        source, width, _, step = items[at]
        if width == size and step == 1:
            is_first = total == NONE
            total = (
                source
                if is_first
                else add_elementwise(nodes, edges, g.ADD, size, total, source, NONE)
            )
        elif ends[node, 1]:
            ends[node, 1] = 0
        at = following[at]
    if ends[node, 1]:
        return total

    terms, at = [(ZERO, ZERO)], ends[node, 0]
    while at:
        source, width, _, step = items[at]
        count, end = 1, following[at]
        owner = nodes[source >> SHIFT]
        while end and owner[CODE] != g.VIEW and items[end][1] == width and items[end][3] == step:
            other = items[end][0] >> SHIFT
            if other != source >> SHIFT and (owner[SIZE] > 1 or nodes[other][SIZE] > 1):
                break
            count, end = count + 1, following[end]
        if width != size or step != 1:
            sources, targets = np.empty(count, int64), np.empty(count, int64)
            for i in range(count):
                sources[i], targets[i], at = items[at][0], items[at][2], following[at]
            terms.append((add_rows(nodes, edges, sources, width, ONE), count * width))
            terms.append((add_rows(nodes, edges, targets, width, step), count * width))
        at = end
    for i in range(1, len(terms)):
        edges.append(terms[i])
    rest = add_node(nodes, edges, g.SUM, size, NO_PARAMETERS)
    return rest if total == NONE else add_elementwise(nodes, edges, g.ADD, size, total, rest, NONE)


@kernel
def _times_partial(
    nodes: Nodes,
    edges: Edges,
    node: int,
    recipe: ndarray,
    steps: ndarray,
    registers: ndarray,
    adjoint: int,
) -> int:
    """Append the steps of an elementwise partial, and return its product with `adjoint`."""
    size, first = nodes[node][SIZE], nodes[node][FIRST]
    if recipe[2] == ~POOLED_ONE:
        return adjoint
    for side in range(nodes[node][COUNT]):
        registers[1 + side] = edges[first + side][WORD]
    registers[4] = node << SHIFT

    def operand(which: int) -> int:
        return registers[which] if which >= 0 else _filled(nodes, edges, ~which, size)

    for step in range(recipe[0], recipe[1]):
        x, y, z = operand(steps[step, 1]), operand(steps[step, 2]), operand(steps[step, 3])
        result = add_elementwise(nodes, edges, steps[step, 0], size, x, y, z)
        registers[FIRST_STEP + step - recipe[0]] = result
    return add_elementwise(nodes, edges, g.CHAIN, size, operand(recipe[2]), adjoint, NONE)


@kernel
def _through_product(nodes: Nodes, edges: Edges, node: int, side: int, adjoint: int) -> int:
    """Append the product that gives the adjoint of one side of a PRODUCT."""
    _, size, first, _, stack, rows, inner, flags = nodes[node]
    columns, other = size // (stack * rows), edges[first + 1 - side]
    is_transposed, other_is = flags >> side & 1, flags >> 1 - side & 1
    adjoint_is_left = side == is_transposed
    edges.append((adjoint, size) if adjoint_is_left else other)
    edges.append(other if adjoint_is_left else (adjoint, size))
    if side == 0:
        p = (inner, columns, other_is | 2) if is_transposed else (rows, columns, 2 - 2 * other_is)
    else:
        p = (columns, rows, 1 | 2 * other_is) if is_transposed else (inner, rows, 1 - other_is)
    length = edges[first + side][LENGTH]
    return add_node(nodes, edges, g.PRODUCT, length, (stack, p[0], p[1], p[2] | g.ZERO_WINS))


@kernel
def _through_sum(nodes: Nodes, edges: Edges, edge: int, adjoint: int) -> int:
    """Return the adjoint of some terms of a SUM: the result's, at the terms' offsets."""
    to = edges[edge + 1][WORD]
    view = nodes[to >> SHIFT]
    if view[CODE] != g.VIEW:
        return adjoint + to
    for row in range(view[FIRST], view[FIRST] + view[COUNT]):
        edges.append((adjoint + edges[row][WORD], edges[row][LENGTH]))
    return add_node(nodes, edges, g.VIEW, view[SIZE], (view[P0], ZERO, ZERO, ZERO))


@kernel
def with_adjoints(
    old_nodes: ndarray,
    old_edges: ndarray,
    is_active: ndarray,
    recipes: ndarray,
    steps: ndarray,
    reverse_calls: ndarray,
    is_served: ndarray,
    seeds: ndarray,
    chosen: ndarray,
) -> tuple[tuple[ndarray, ndarray], int]:
    """Return the graph with adjoints as further outputs, and a code that has no rule, or 0.

    `seeds` has for each output the number of a new input, its cotangent; or -1 for none, or -2 for
    1. `chosen` has the node, or 0, and the size of each input whose adjoint is an output.
    `reverse_calls` has for each active CALL the number of the function that gives the adjoints of
    its served edges.
    """
    nodes, edges = g.begin()
    last, same = len(old_nodes) - 1, np.arange(len(old_nodes)) << SHIFT
    for node in range(1, last + 1):
        g.add_copy_of(nodes, edges, old_nodes, old_edges, node, same)
    outputs = nodes[last]
    nodes[last] = (g.POOL, ZERO, outputs[FIRST], outputs[COUNT], ZERO, ZERO, ZERO, ZERO)
    shares = [NO_PARAMETERS], [ZERO], np.zeros((last, 2), int64)
    for i, seed in enumerate(seeds):
        if seed != -1:
            word, size = POOLED_ONE, edges[outputs[FIRST] + i][LENGTH]
            if seed >= 0:
                word = add_node(nodes, edges, g.INPUT, size, (seed, ZERO, ZERO, ZERO))
            _pass_on(nodes, edges, shares, is_active, outputs[FIRST] + i, word)

    registers, lacking = np.full(FIRST_STEP + len(steps), NONE), ZERO
    for node in range(last - 1, 0, -1):
        code, size, first, count, width, _, _, _ = nodes[node]
        if not shares[2][node, 0] or code == g.INPUT:
            continue
        adjoint, offset = _total(nodes, edges, shares, node), ZERO
        if code < g.COPY:
            adjoint = in_memory(nodes, edges, adjoint)
        if code == g.CALL:
            total = ONE
            for side in range(count):
                edges.append(edges[first + side])
                total += edges[-1][LENGTH] * is_served[old_nodes[node, FIRST] + side]
            edges.append((node << SHIFT, size))
            edges.append((adjoint, size))
            adjoint = add_node(nodes, edges, g.CALL, total, (reverse_calls[node], ZERO, ZERO, ZERO))
        for side in range(count):
            word, length = edges[first + side]
            if not is_active[word >> SHIFT]:
                continue
            if code >= g.COPY:
                recipe = recipes[code, side]
                if recipe[0] < 0:
                    lacking = code if recipe[0] == NO_RULE else lacking
                    continue
                share = _times_partial(nodes, edges, node, recipe, steps, registers, adjoint)
            elif code == g.SUM:
                share = _through_sum(nodes, edges, first + side, adjoint)
            elif code == g.PRODUCT:
                share = _through_product(nodes, edges, node, side, adjoint)
            elif code == g.CALL and is_served[old_nodes[node, FIRST] + side]:
                share, offset = adjoint + 1 + offset, offset + length
            elif code != g.CALL and side == 0:
                edges.append((adjoint, size))
                edges.append(edges[first + 1])
                opposite = g.GATHER + g.SCATTER - code
                share = add_node(nodes, edges, opposite, length, (width, ZERO, ZERO, ZERO))
            else:
                continue
            _pass_on(nodes, edges, shares, is_active, first + side, share)

    results = [edges[edge] for edge in range(outputs[FIRST], outputs[FIRST] + outputs[COUNT])]
    for i in range(len(chosen)):
        node, size = chosen[i, 0], chosen[i, 1]
        if shares[2][node, 0]:
            adjoint = _total(nodes, edges, shares, node)
        else:
            adjoint = _filled(nodes, edges, POOLED_ZERO, size)
        results.append((in_memory(nodes, edges, adjoint), size))
    for result in results:
        edges.append(result)
    add_node(nodes, edges, g.OUTPUT, ZERO, NO_PARAMETERS)
    return g.finish(nodes, edges), lacking
