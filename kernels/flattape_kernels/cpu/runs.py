"""Appends and sweeps runs: consecutive nodes whose operands are consecutive too.

An operand is `size` nodes from `start` on. Broadcasting uses each of them `repeat` times in a row,
and then begins again. `node` and `edge` are the tape's cursors, or the first ones of the run.
"""

from numpy import ndarray, uint64

from flattape_kernels.cpu import bare

ZERO, ONE, TWO = map(uint64, (0, 1, 2))
Three = tuple[uint64, uint64, uint64]


@bare(forceinline=True)
def _after(
    length: uint64, entry: uint64, used: uint64, size: int, repeat: int
) -> tuple[uint64, uint64]:
    """Return an operand's entry, and how often that has been used, `length` nodes later."""
    if repeat == 1:
        entry += length
    elif used + length == repeat:
        entry, used = entry + ONE, ZERO
    else:
        used += length
    return ZERO if entry == size else entry, used


@bare()
def append_unary(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    count: int,
    start: int,
    size: int,
    repeat: int,
    slopes: ndarray,
    scale: float,
) -> None:
    """Append `count` nodes of one edge. Each has its slope, or all have one, times `scale`."""
    at, n = uint64(edge), uint64(count)
    for i in range(n):
        first_edge[uint64(node) + ONE + i] = at + ONE + i
    if slopes.size == 1:
        shared = scale * slopes[0]
        for i in range(n):
            partial[at + i] = shared
    else:
        for i in range(n):
            partial[at + i] = scale * slopes[i]
    length, step = uint64(size if repeat == 1 else repeat), uint64(repeat == 1)
    entry = used = ZERO
    while at < uint64(edge) + n:
        for i in range(length):
            expr_index[at + i] = uint64(start) + entry + i * step
        entry, used = _after(length, entry, used, size, repeat)
        at += length


@bare(forceinline=True)
def _interleave(
    out: ndarray, at: uint64, count: uint64, x: ndarray, x_step: uint64, y: ndarray, y_step: uint64
) -> None:
    """Write entries of `x` and `y` in turn, from `at` on. A step of 0 repeats the first entry."""
    x_first, y_first = x[0], y[0]
    for i in range(count):
        out[at + TWO * i] = x[i] if x_step else x_first
        out[at + TWO * i + ONE] = y[i] if y_step else y_first


@bare()
def append_binary(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    count: int,
    x_start: int,
    x_size: int,
    x_repeat: int,
    x_slopes: ndarray,
    y_start: int,
    y_size: int,
    y_repeat: int,
    y_slopes: ndarray,
) -> None:
    """Append `count` nodes of two edges. An operand has a slope for each, or one for all.

    Both edges are written at once, since stores with gaps are not SIMD.
    """
    if not count:
        return
    at, n = uint64(edge), uint64(count)
    for i in range(n):
        first_edge[uint64(node) + ONE + i] = at + TWO + TWO * i
    if x_slopes.size > 1 and y_slopes.size > 1:
        _interleave(partial, at, n, x_slopes, ONE, y_slopes, ONE)
    elif x_slopes.size > 1:
        _interleave(partial, at, n, x_slopes, ONE, y_slopes, ZERO)
    elif y_slopes.size > 1:
        _interleave(partial, at, n, x_slopes, ZERO, y_slopes, ONE)
    else:
        _interleave(partial, at, n, x_slopes, ZERO, y_slopes, ZERO)
    # Both are products of the result's last axes, so the shorter divides the longer.
    length = uint64(
        min(x_size if x_repeat == 1 else x_repeat, y_size if y_repeat == 1 else y_repeat)
    )
    x_step, y_step = uint64(x_repeat == 1), uint64(y_repeat == 1)
    x_entry = x_used = y_entry = y_used = ZERO
    while at < uint64(edge) + TWO * n:
        for i in range(length):
            expr_index[at + TWO * i] = uint64(x_start) + x_entry + i * x_step
            expr_index[at + TWO * i + ONE] = uint64(y_start) + y_entry + i * y_step
        x_entry, x_used = _after(length, x_entry, x_used, x_size, x_repeat)
        y_entry, y_used = _after(length, y_entry, y_used, y_size, y_repeat)
        at += TWO * length


@bare()
def append_total(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    node: int,
    edge: int,
    start: int,
    size: int,
    slope: float,
) -> None:
    """Append one node that has an edge of this slope to each of the operand's nodes."""
    first_edge[node + 1] = edge + size
    for i in range(uint64(size)):
        expr_index[uint64(edge) + i], partial[uint64(edge) + i] = uint64(start) + i, slope


@bare(forceinline=True, fastmath={"contract"})
def _plus_product(total: float, slope: float, adjoint: float) -> float:
    """Return `total + slope * adjoint`, in which a zero factor wins over inf and NaN."""
    return total if (slope == 0.0) | (adjoint == 0.0) else total + slope * adjoint


@bare(forceinline=True)
def _push(partial: ndarray, adjoints: ndarray, run: Three, stride: uint64, operand: Three) -> None:
    (node, edge, count), (start, size, repeat) = run, operand
    targets, shared = adjoints[start:], partial[edge]
    left = count
    while left:  # from the last node to the first, so that sums round as in the general sweep
        left -= size * repeat
        sources, slopes = adjoints[node + left :], partial[edge + left * stride :]
        if repeat == ONE:
            for i in range(size):
                slope = slopes[i * stride] if stride else shared
                targets[i] = _plus_product(targets[i], slope, sources[i])
            continue
        for i in range(size):
            total, last = targets[i], (i + ONE) * repeat - ONE
            for k in range(repeat):
                total = _plus_product(total, slopes[(last - k) * stride], sources[last - k])
            targets[i] = total


@bare()
def push_to_operand(
    partial: ndarray,
    adjoints: ndarray,
    node: int,
    count: int,
    edge: int,
    stride: int,
    start: int,
    size: int,
    repeat: int,
) -> None:
    """Push a run's adjoints back to one operand. Its slopes are `stride` apart, from `edge` on."""
    run = uint64(node), uint64(edge), uint64(count)
    operand = uint64(start), uint64(size), uint64(repeat)
    if stride == 0:  # a constant stride lets LLVM vectorise
        _push(partial, adjoints, run, ZERO, operand)
    elif stride == 1:
        _push(partial, adjoints, run, ONE, operand)
    else:
        _push(partial, adjoints, run, TWO, operand)
