"""Transposes a tape's edges into levels, so that a device can gather where the CPU scatters.

A use list is the uses of one node, last use first. A level's use lists read only adjoints that
earlier levels have completed. Within a level they are sorted into three tiers by length: those
for a thread, for a warp and for a thread block. Tier t of level l has the key 3 * l + t.

    bounds[key]    the key's first use list
    use_lists[i]   its node, and its first row of `uses`; a last row closes the table
    uses[u]        the node that uses it, and the edge; an edge of -1 has the partial 1

A use list that is too long for one thread block is cut into pieces. Each piece sums into a spare
node after the tape's own, and a level later the node sums those.

`depths` and `lengths` have an entry for each node; one of depth d is summed in level d - 1. Tables
of pairs are passed flat, since Numba would multiply by their widths at run time.
"""

from numpy import ndarray, uint64

from flattape_kernels.cpu import bare
from flattape_kernels.cuda import THREAD_BLOCK, WARP

BY_THREAD_BLOCK = 2
_ONE, _TWO = uint64(1), uint64(2)

Lengths = tuple[int, int, int]  # the longest use lists for a thread, a warp and a thread block
Pair = tuple[ndarray, ndarray]  # first_edge and expr_index, or depths and lengths


@bare(forceinline=True)
def _key(depth: int, length: int, longest: Lengths) -> uint64:
    return uint64(3 * (depth - 1) + (length > longest[0]) + (length > longest[1]))


@bare(forceinline=True)
def _pieces(length: int, longest: Lengths) -> int:
    return (length - 1) // longest[BY_THREAD_BLOCK] + 1


@bare(forceinline=True)
def _get(pairs: ndarray, row: uint64) -> tuple[int, int]:
    return pairs[_TWO * row], pairs[_TWO * row + _ONE]


@bare(forceinline=True)
def _put(pairs: ndarray, row: uint64, first: int, second: int) -> None:
    pairs[_TWO * row], pairs[_TWO * row + _ONE] = first, second


@bare(forceinline=True)
def _tally(starts: ndarray, key: uint64, n_use_lists: int, n_uses: int) -> None:
    starts[_TWO * key] += n_use_lists
    starts[_TWO * key + _ONE] += n_uses


@bare()
def _rank_span(edges: Pair, state: Pair, most: int, span: tuple[int, int], floor: int) -> int:
    """Give a span's nodes depths of at least `floor`, and count their operands' uses.

    Return the greatest depth in the span.
    """
    (first_edge, expr_index), (depths, lengths) = edges, state
    deepest, node = floor, uint64(span[1])
    edge = uint64(first_edge[node])
    while node > uint64(span[0]):
        node -= _ONE
        depth = max(depths[node], floor)
        if floor or lengths[node] > most:
            depth += lengths[node] > most
            depths[node] = depth
        deepest, stop = max(deepest, depth), uint64(first_edge[node])
        while edge > stop:
            edge -= _ONE
            operand = expr_index[edge]
            depths[operand] = max(depths[operand], depth + 1)
            lengths[operand] += 1
    return deepest


@bare()
def rank(edges: Pair, state: Pair, most: int, blocks: ndarray) -> int:
    """Fill a zeroed `state` with each node's depth and uses, and return the number of levels.

    A node with more than `most` uses takes two levels. A row of `blocks`, last block first, has the
    start and stop of its results. Its third entry gets the number of levels that must run before
    the block. No earlier node is less deep.
    """
    stop, floor, deepest = len(state[0]), 0, 0
    for b in range(len(blocks)):
        above, results = (blocks[b, 1], stop), (blocks[b, 0], blocks[b, 1])
        deepest = max(deepest, _rank_span(edges, state, most, above, floor))
        floor = _rank_span(edges, state, most, results, floor)
        stop, blocks[b, 2] = blocks[b, 0], floor
    return max(deepest, _rank_span(edges, state, most, (1, stop), floor))


@bare()
def count(state: Pair, longest: Lengths, starts: ndarray) -> None:
    """Fill zeroed `starts` with each key's first use list and first use."""
    depths, lengths = state
    key, n_use_lists, n_uses = uint64(0), 0, 0  # neighbours share a key, so it stays in registers
    for node in range(_ONE, uint64(len(depths))):
        depth, length = depths[node], lengths[node]
        if length > longest[BY_THREAD_BLOCK]:
            pieces = _pieces(length, longest)
            _tally(starts, _key(depth - 1, length, longest), pieces, length)
            _tally(starts, _key(depth, pieces, longest), 1, pieces)
        elif length:
            if _key(depth, length, longest) != key:
                _tally(starts, key, n_use_lists, n_uses)
                key, n_use_lists, n_uses = _key(depth, length, longest), 0, 0
            n_use_lists, n_uses = n_use_lists + 1, n_uses + length
    _tally(starts, key, n_use_lists, n_uses)
    n_use_lists = n_uses = 0
    for row in range(len(starts) // 2):
        more_use_lists, more_uses = _get(starts, uint64(row))
        _put(starts, uint64(row), n_use_lists, n_uses)
        n_use_lists, n_uses = n_use_lists + more_use_lists, n_uses + more_uses


@bare(forceinline=True)
def _append(starts: ndarray, use_lists: ndarray, key: uint64, node: int, length: int) -> int:
    """Add a node's use list to those of `key`, and return the row of its first use."""
    use_list, use = _get(starts, key)
    _put(use_lists, uint64(use_list), node, use)
    _tally(starts, key, 1, length)
    return use


@bare()
def place(state: Pair, longest: Lengths, starts: ndarray, use_lists: ndarray, uses: ndarray) -> int:
    """Fill `use_lists`, and return the number of nodes, with the spare ones.

    Each of the `lengths` is replaced with the row of the node's first use, and `starts` is used up.
    """
    depths, lengths = state
    spare, key, use_list, use = len(depths), uint64(0), 0, 0
    for node in range(_ONE, uint64(len(depths))):
        depth, length = depths[node], lengths[node]
        if length > longest[BY_THREAD_BLOCK]:
            _put(starts, key, use_list, use)
            key, most = _key(depth - 1, length, longest), longest[BY_THREAD_BLOCK]
            lengths[node], pieces = _get(starts, key)[1], _pieces(length, longest)
            use = _append(starts, use_lists, _key(depth, pieces, longest), node, pieces)
            for piece in range(pieces):
                _append(starts, use_lists, key, spare, min(most, length - piece * most))
                _put(uses, uint64(use + piece), spare, -1)
                spare += 1
            use_list, use = _get(starts, key)
        elif length:
            if _key(depth, length, longest) != key:
                _put(starts, key, use_list, use)
                key = _key(depth, length, longest)
                use_list, use = _get(starts, key)
            _put(use_lists, uint64(use_list), node, use)
            lengths[node], use_list, use = use, use_list + 1, use + length
    use_lists[-2], use_lists[-1] = 0, len(uses) // 2
    return spare


@bare()
def transpose(edges: Pair, cursors: ndarray, uses: ndarray, rows: ndarray) -> None:
    """Write each edge to `uses` at its operand's cursor, unless that is the passive node.

    `rows` is room for a stretch of edges. Their rows are found first, since a load would wait for
    each store whose address is still unknown.
    """
    first_edge, expr_index = edges
    node, stop = uint64(len(cursors) - 1), uint64(len(expr_index))
    while stop:
        some = min(stop, uint64(len(rows)))
        for i in range(some):
            operand = expr_index[stop - _ONE - i]
            rows[i] = cursors[operand] if operand else -1
            cursors[operand] += 1
        for i in range(some):
            edge = stop - _ONE - i
            while uint64(first_edge[node]) > edge:
                node -= _ONE
            if rows[i] >= 0:
                _put(uses, uint64(rows[i]), node, edge)
        stop -= some


@bare()
def group(starts: ndarray, pauses: ndarray, narrow: int, launches: ndarray) -> int:
    """Fill rows of `launches` with a first level, a stop and a grid, and return how many.

    Levels of at most `narrow` uses share a launch of one thread block, unless the host has a turn
    between them: `pauses` holds, in order, the levels before which it has.
    """
    n_launches, pause, is_open = 0, 0, False
    for level in range(len(starts) // 3):
        while pause < len(pauses) and pauses[pause] <= level:
            pause, is_open = pause + 1, False
        key, grid = 3 * level, 1
        is_narrow = starts[key + 3, 1] - starts[key, 1] <= narrow
        if not is_narrow:
            for tier, width in enumerate((1, WARP, THREAD_BLOCK)):
                threads = width * (starts[key + tier + 1, 0] - starts[key + tier, 0])
                grid = max(grid, (threads + THREAD_BLOCK - 1) // THREAD_BLOCK)
        if not (is_narrow and is_open):
            launches[n_launches, 0], launches[n_launches, 2] = level, grid
            n_launches += 1
        launches[n_launches - 1, 1], is_open = level + 1, is_narrow
    return n_launches
