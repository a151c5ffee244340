"""Transposing a tape's edges into levels, so that a device can gather where the CPU scatters.

A segment is the uses of one node, last use first. A level's segments read only adjoints that
earlier levels have completed. Within a level they are sorted into three tiers by length: those
for a thread, for a warp and for a block. Tier t of level l has the key 3 * l + t.

    bounds[key]      the key's first segment
    segments[s]      its node, and its first row of `uses`; a last row closes the table
    uses[u]          the node that uses it, and the edge; an edge of -1 has the partial 1

A segment that is too long for one block is cut into pieces. Each piece sums into a spare node
after the tape's own, and a level later the node sums those.

`state` has two integers for each node, side by side to share a cache line.
"""

from numpy import ndarray, uint64

from flattape_kernels.cpu import bare
from flattape_kernels.cuda import BLOCK, WARP

DEPTH, USES = 0, 1  # a node of depth d is summed in level d - 1
CURSOR = USES  # once its segment has a place: the next row of `uses`
BY_BLOCK = 2

Lengths = tuple[int, int, int]  # the longest segments for a thread, a warp and a block


@bare(forceinline=True)
def _key(depth: int, length: int, longest: Lengths) -> uint64:
    return uint64(3 * (depth - 1) + (length > longest[0]) + (length > longest[1]))


@bare(forceinline=True)
def _pieces(length: int, longest: Lengths) -> int:
    return (length - 1) // longest[BY_BLOCK] + 1 if length > longest[BY_BLOCK] else 0


@bare()
def _rank_span(
    first_edge: ndarray,
    expr_index: ndarray,
    state: ndarray,
    longest: Lengths,
    span: tuple[int, int],
    floor: int,
) -> int:
    deepest = floor
    for i in range(span[1] - 1, span[0] - 1, -1):
        node = uint64(i)
        depth = max(state[node, DEPTH], floor) + (state[node, USES] > longest[BY_BLOCK])
        state[node, DEPTH], deepest = depth, max(deepest, depth)
        for edge in range(uint64(first_edge[node]), uint64(first_edge[uint64(i + 1)])):
            operand = expr_index[edge]
            state[operand, DEPTH] = max(state[operand, DEPTH], depth + 1)
            state[operand, USES] += 1
    return deepest


@bare()
def rank(
    first_edge: ndarray, expr_index: ndarray, state: ndarray, longest: Lengths, blocks: ndarray
) -> int:
    """Fill a zeroed `state`. Returns the number of levels.

    A row of `blocks`, last block first, has the start and stop of its results. Its third entry
    gets the number of levels that must run before the block. No earlier node is less deep.
    """
    stop, floor, deepest = len(state), 0, 0
    for b in range(len(blocks)):
        above, results = (blocks[b, 1], stop), (blocks[b, 0], blocks[b, 1])
        deepest = max(deepest, _rank_span(first_edge, expr_index, state, longest, above, floor))
        floor = _rank_span(first_edge, expr_index, state, longest, results, floor)
        stop, blocks[b, 2] = blocks[b, 0], floor
    return max(deepest, _rank_span(first_edge, expr_index, state, longest, (1, stop), floor))


@bare(forceinline=True)
def _tally(starts: ndarray, key: uint64, n_segments: int, n_uses: int) -> None:
    starts[key, 0] += n_segments
    starts[key, 1] += n_uses


@bare()
def count(state: ndarray, longest: Lengths, starts: ndarray) -> int:
    """Fill zeroed `starts` with each key's first segment and use. Returns the number of pieces."""
    n_pieces = 0
    for node in range(uint64(1), uint64(len(state))):
        depth, length = state[node, DEPTH], state[node, USES]
        pieces = _pieces(length, longest)
        if pieces:
            _tally(starts, _key(depth - 1, length, longest), pieces, length)
            _tally(starts, _key(depth, pieces, longest), 1, pieces)
            n_pieces += pieces
        elif length:
            _tally(starts, _key(depth, length, longest), 1, length)
    n_segments = n_uses = 0
    for key in range(len(starts)):
        more_segments, more_uses = starts[key, 0], starts[key, 1]
        starts[key, 0], starts[key, 1] = n_segments, n_uses
        n_segments, n_uses = n_segments + more_segments, n_uses + more_uses
    return n_pieces


@bare(forceinline=True)
def _append(starts: ndarray, segments: ndarray, key: uint64, node: int, length: int) -> int:
    segment, use = uint64(starts[key, 0]), starts[key, 1]
    segments[segment, 0], segments[segment, 1] = node, use
    _tally(starts, key, 1, length)
    return use


@bare()
def place(
    state: ndarray, longest: Lengths, starts: ndarray, segments: ndarray, uses: ndarray
) -> None:
    """Fill `segments`, and the cursors of `state`. It uses up `starts`."""
    spare = len(state)
    for i in range(1, len(state)):
        node = uint64(i)
        depth, length = state[node, DEPTH], state[node, USES]
        pieces = _pieces(length, longest)
        if pieces:
            key, most = _key(depth - 1, length, longest), longest[BY_BLOCK]
            state[node, CURSOR] = starts[key, 1]
            use = _append(starts, segments, _key(depth, pieces, longest), i, pieces)
            for piece in range(pieces):
                _append(starts, segments, key, spare, min(most, length - piece * most))
                uses[use + piece, 0], uses[use + piece, 1] = spare, -1
                spare += 1
        elif length:
            state[node, CURSOR] = _append(starts, segments, _key(depth, length, longest), i, length)
    segments[-1, 0], segments[-1, 1] = 0, len(uses)


@bare()
def transpose(first_edge: ndarray, expr_index: ndarray, state: ndarray, uses: ndarray) -> None:
    """Edges into the passive node are dropped."""
    one, node = uint64(1), uint64(len(state))
    edge = uint64(first_edge[node])
    while node > one:
        node -= one
        stop = uint64(first_edge[node])
        while edge > stop:
            edge -= one
            operand = expr_index[edge]
            if operand:
                use = uint64(state[operand, CURSOR])
                uses[use, 0], uses[use, 1] = node, edge
                state[operand, CURSOR] += 1


@bare()
def group(starts: ndarray, pauses: ndarray, narrow: int, launches: ndarray) -> int:
    """Fill rows of `launches` with a first level, a stop and a grid. Returns how many.

    Levels of at most `narrow` uses share one block's launch, unless the host has a turn between
    them: `pauses` holds, in order, the levels before which it has.
    """
    n_launches, pause, is_open = 0, 0, False
    for level in range(len(starts) // 3):
        while pause < len(pauses) and pauses[pause] <= level:
            pause, is_open = pause + 1, False
        key, grid = 3 * level, 1
        is_narrow = starts[key + 3, 1] - starts[key, 1] <= narrow
        if not is_narrow:
            for tier, width in enumerate((1, WARP, BLOCK)):
                threads = width * (starts[key + tier + 1, 0] - starts[key + tier, 0])
                grid = max(grid, (threads + BLOCK - 1) // BLOCK)
        if not (is_narrow and is_open):
            launches[n_launches, 0], launches[n_launches, 2] = level, grid
            n_launches += 1
        launches[n_launches - 1, 1], is_open = level + 1, is_narrow
    return n_launches
