"""Runs a graph, by interpreting its steps.

`addresses` says where each node's result lies. `steps` has five integers for each operation:

    a scalar    its code, and the offsets in the arena of its result and three operands
    a group     GROUP, its node, the position at which the group ends, and the group's extent
    the rest    PYTHON and its node: the loop stops, for its caller to do these

A group's operations take turns on one tile of entries at a time. A result that only its own group
reads has P3 set, and just one tile of memory, which stays in the first-level cache.
"""

from numpy import ndarray, uint32

from flattape_kernels.cpu import bare
from flattape_kernels.cpu.pointers import floats
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.arithmetic import apply, call_ufunc, scalar, takes_fixed
from flattape_kernels.cpu.replay.graph import (
    CODE,
    COUNT,
    FIRST,
    LENGTH,
    OFFSET,
    P0,
    P3,
    SHIFT,
    SIZE,
    WORD,
)
from flattape_kernels.cpu.replay.products import multiply
from flattape_kernels.cpu.scaled_sweeps import is_large

GROUP, PYTHON = 0, 1
TILE = 512
# In floats: a tile for each operand that is a view, and then the arguments of a ufunc's loop.
SPARE = 3 * (TILE + 8) + 16
_SHORT = 8  # floats in a row, up to which starting a SIMD loop costs more than it saves
_TILE_BYTES, _UFUNC_AT = 8 * (TILE + 8), 24 * (TILE + 8)


@bare(forceinline=True)
def address_of(addresses: ndarray, word: int) -> int:
    return addresses[uint32(word >> SHIFT)] + 8 * (word & OFFSET)


@bare()
def read_view(
    nodes: ndarray, edges: ndarray, addresses: ndarray, view: int, start: int, count: int, out: int
) -> int:
    """Return the address of `count` entries of a view, from `start` on.

    Unless they are consecutive, they are copied to `out`.
    """
    first, step, target = nodes[view, FIRST], nodes[view, P0], floats(out)
    width = edges[first, LENGTH]
    if width == 1:
        for i in range(count):
            target[i] = floats(address_of(addresses, edges[uint32(first + start + i), WORD]))[0]
        return out
    row, column = divmod(start, width) if start >= width else (0, start)
    if step == 1 and column + count <= width:
        return address_of(addresses, edges[first + row, WORD]) + 8 * column
    if width <= _SHORT and step == 0:  # each row writes past its end, where the next one follows
        for at in range(-column, count, width):
            value = floats(address_of(addresses, edges[uint32(first + row), WORD]))[0]
            target, row = floats(out + 8 * max(at, 0)), row + 1
            for i in range(_SHORT):
                target[i] = value
        return out
    if width <= _SHORT:
        for at in range(-column, count, width):
            source = floats(address_of(addresses, edges[uint32(first + row), WORD]))
            for i in range(_SHORT):
                if i < width and 0 <= at + i < count:
                    target[at + i] = source[i * step]
            row += 1
        return out
    at = out
    while count:
        source = floats(address_of(addresses, edges[uint32(first + row), WORD]) + 8 * step * column)
        some, target = min(count, width - column), floats(at)
        if step == 0:
            value = source[0]
            for i in range(some):
                target[i] = value
        else:
            for i in range(some):
                target[i] = source[i * step]
        at, count, row, column = at + 8 * some, count - some, row + 1, 0
    return out


@bare(forceinline=True)
def _read(
    nodes: ndarray, edges: ndarray, addresses: ndarray, word: int, start: int, count: int, out: int
) -> int:
    """Return the address of `count` entries of any operand, from `start` on."""
    node = uint32(word >> SHIFT)
    if nodes[node, CODE] == g.VIEW:
        return read_view(nodes, edges, addresses, g.integer(node), start, count, out)
    is_tile = nodes[node, CODE] >= g.COPY and nodes[node, P3]
    return address_of(addresses, word) + (0 if is_tile else 8 * start)


@bare(fastmath={"reassoc"})
def _total(address: int, count: int) -> float:
    terms, total = floats(address), 0.0
    for i in range(count):
        total += terms[i]
    return total


@bare(forceinline=True)
def _combine_row(code: int, in_order: int, target: int, step: int, source: int, count: int) -> None:
    """Combine `count` terms into results that are `step` apart; with a step of 0, into one."""
    results, terms = floats(target), floats(source)
    if step == 0:
        value = results[0]
        if code == g.PEAK:
            for i in range(count):
                value = scalar(g.MAXIMUM, terms[i], value, 0.0)
        elif in_order or count < 16:
            for i in range(count):
                value += terms[i]
        else:
            value += _total(source, count)
        results[0] = value
    elif code == g.PEAK:
        for i in range(count):
            results[i * step] = scalar(g.MAXIMUM, terms[i], results[i * step], 0.0)
    else:
        for i in range(count):
            results[i * step] += terms[i]


@bare()
def _combine(
    nodes: ndarray, edges: ndarray, node: int, out: int, to: int, start: int, count: int, terms: int
) -> None:
    """Add terms to a SUM or PEAK, at the offsets that `to` has from `start` on."""
    code, in_order, view = nodes[node, CODE], nodes[node, P0], to >> SHIFT
    if view == 0:
        _combine_row(code, in_order, out + 8 * (to + start), g.ONE, terms, count)
        return
    first, step = nodes[view, FIRST], nodes[view, P0]
    width = edges[first, LENGTH]
    if width == 1 and code == g.SUM:
        results, source = floats(out), floats(terms)
        for i in range(count):
            results[edges[uint32(first + start + i), WORD]] += source[i]
        return
    row, column = divmod(start, width)
    if width <= _SHORT:
        source = floats(terms)
        for at in range(-column, count, width):
            results = floats(out + 8 * edges[uint32(first + row), WORD])
            value, row = results[0], row + 1
            for i in range(_SHORT):
                if i < width and 0 <= at + i < count:
                    value = results[i * step] if step else value
                    term = source[at + i]
                    value = scalar(g.MAXIMUM, term, value, 0.0) if code == g.PEAK else value + term
                    results[i * step] = value
        return
    while count:
        some = min(count, width - column)
        target = out + 8 * (edges[uint32(first + row), WORD] + step * column)
        _combine_row(code, in_order, target, step, terms, some)
        terms, count, row, column = terms + 8 * some, count - some, row + 1, 0


@bare()
def _whole(nodes: ndarray, edges: ndarray, addresses: ndarray, node: int) -> None:
    """Run a PRODUCT, GATHER or SCATTER. An index out of range has already failed a guard."""
    first, code, width = nodes[node, FIRST], nodes[node, CODE], nodes[node, P0]
    x, y = address_of(addresses, edges[first, WORD]), address_of(addresses, edges[first + 1, WORD])
    if code == g.PRODUCT:
        multiply(nodes, node, x, y, addresses[node])
        return
    out, source, indices = floats(addresses[node]), floats(x), floats(y)
    rows = (edges[first, LENGTH] if code == g.GATHER else nodes[node, SIZE]) // width
    for i in range(nodes[node, SIZE] if code == g.SCATTER else 0):
        out[i] = 0.0
    for i in range(edges[first + 1, LENGTH]):
        row = g.integer(indices[i]) if 0 <= indices[i] < rows else 0
        if code == g.GATHER:
            for j in range(width):
                out[i * width + j] = source[row * width + j]
        else:
            for j in range(width):
                out[row * width + j] += source[i * width + j]


@bare(forceinline=True)
def _first_reached(
    nodes: ndarray, edges: ndarray, node: int, start: int, count: int
) -> tuple[int, int]:
    """Return the entries of a SUM or PEAK that this tile is the first to reach.

    They are cleared only now, so that the tile finds them in the cache.
    """
    size, first, lead, extent = nodes[node, SIZE], nodes[node, FIRST], g.ZERO, g.ZERO
    for edge in range(first, first + nodes[node, COUNT], 2):
        lead = max(lead, edges[edge + 1, WORD])  # a view's word is larger than any size
        extent = max(extent, edges[edge, LENGTH])
    stop = size if start + count >= extent else min(size, lead + start + count)
    return min(size, lead + start) if start else g.ZERO, stop


@bare(forceinline=True)
def _run_tile(
    nodes: ndarray,
    edges: ndarray,
    addresses: ndarray,
    loops: ndarray,
    spare: int,
    node: int,
    start: int,
    count: int,
) -> None:
    """Run one node of a group on `count` entries from `start` on."""
    code, first, arity = nodes[node, CODE], nodes[node, FIRST], nodes[node, COUNT]
    if code >= g.COPY:
        x = y = z = fixed = g.NONE
        for side in range(arity):
            word = edges[first + side, WORD]
            view = uint32(word >> SHIFT)
            is_fixed = (
                nodes[view, CODE] == g.VIEW and nodes[view, COUNT] == 1 and not nodes[view, P0]
            )
            if is_fixed and fixed < 0 and takes_fixed(code):
                z, fixed = address_of(addresses, edges[nodes[view, FIRST], WORD]), side
            else:
                z = _read(nodes, edges, addresses, word, start, count, spare + side * _TILE_BYTES)
            x, y = z if side == 0 else x, z if side <= 1 else y
        out = addresses[node] + (0 if nodes[node, P3] else 8 * start)
        if code < g.POWER:
            apply(code, count, out, x, y, z, fixed)
        else:
            call_ufunc(loops[code], spare + _UFUNC_AT, count, out, x, y, z)
    elif code <= g.PEAK:
        results = floats(addresses[node])
        neutral = -float("inf") if code == g.PEAK else -0.0 if nodes[node, P0] else 0.0
        low, high = _first_reached(nodes, edges, node, start, count)
        for i in range(low, high):
            results[i] = neutral
        for edge in range(first, first + arity, 2):
            some = min(count, edges[edge, LENGTH] - start)
            if some > 0:
                terms = _read(nodes, edges, addresses, edges[edge, WORD], start, some, spare)
                to = edges[edge + 1, WORD]
                _combine(nodes, edges, node, addresses[node], to, start, some, terms)
    else:
        _whole(nodes, edges, addresses, node)


@bare()
def _run_scalars(
    steps: ndarray, loops: ndarray, arena: int, spare: int, position: int, stop: int, alarm: int
) -> int:
    """Run steps from `position` on while they are scalars, and return where that ends."""
    memory = floats(arena)
    while position < stop:
        step = steps[uint32(position)]
        code = step[0]
        if code == g.ADD:
            memory[step[1]] = memory[step[2]] + memory[step[3]]
        elif code == g.MULTIPLY:
            memory[step[1]] = memory[step[2]] * memory[step[3]]
        elif code <= PYTHON:
            break
        elif code < g.POWER:
            memory[step[1]] = scalar(
                g.integer(code), memory[step[2]], memory[step[3]], memory[step[4]]
            )
        else:
            out, x = arena + 8 * g.integer(step[1]), arena + 8 * g.integer(step[2])
            y, z = arena + 8 * g.integer(step[3]), arena + 8 * g.integer(step[4])
            call_ufunc(loops[code], spare + _UFUNC_AT, g.ONE, out, x, y, z)
        if alarm and is_large(memory[step[1]]):
            floats(alarm)[0] = 1.0
        position += 1
    return position


@bare()
def _watch_tile(
    nodes: ndarray, addresses: ndarray, node: int, start: int, count: int, alarm: int
) -> None:
    """Set the float at `alarm` if an operation that can make large numbers has just done so."""
    code = nodes[node, CODE]
    if code >= g.POWER or code in (g.MULTIPLY, g.CHAIN, g.DIVIDE, g.SQUARE):
        results, found = floats(addresses[node] + (0 if nodes[node, P3] else 8 * start)), False
        for i in range(count):
            found |= is_large(results[i])
        if found:
            floats(alarm)[0] = 1.0


@bare()
def run(
    steps: ndarray,
    nodes: ndarray,
    edges: ndarray,
    addresses: ndarray,
    loops: ndarray,
    spare: int,
    position: int,
    stop: int,
    alarm: int,
) -> int:
    """Run the steps from `position` to `stop` or to one for Python, and return where that is.

    The arena begins with the pool, so `addresses[0]` is its address. Unless `alarm` is 0, it is
    the address of a float that is set to 1 if a result is large.
    """
    while position < stop and steps[position, 0] != PYTHON:
        if steps[position, 0] != GROUP:
            position = _run_scalars(steps, loops, addresses[0], spare, position, stop, alarm)
            continue
        end, extent = g.integer(steps[position, 2]), g.integer(steps[position, 3])
        for start in range(0, extent, TILE):
            count = min(TILE, extent - start)
            for member in range(position, end):
                node = g.integer(steps[member, 1])
                _run_tile(nodes, edges, addresses, loops, spare, node, start, count)
                if alarm:
                    _watch_tile(nodes, addresses, node, start, count, alarm)
        position = end
    return position


@bare()
def read_words(addresses: ndarray, words: ndarray, values: ndarray) -> None:
    """Copy into `values` the float that each word names."""
    for i in range(len(words)):
        values[i] = floats(address_of(addresses, words[i]))[0]
