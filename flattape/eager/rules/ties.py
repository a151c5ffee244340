"""Notes the ties among the entries of arrays: in comparisons, at kinks and on bounds, and in order.

The values are searched first. Nodes are looked up only for the entries that tie.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.noticing import SIGN_OPERANDS, edges_of, inward, log_sign, site_of_caller
from flattape.eager.values.operands import dense, innermost, plain, shape_of, words_of
from flattape.eager.values.stand_in import Real, RealArray, Shape
from flattape.eager.values.traced import Traced
from flattape.ops.op import Op, PlainReal
from flattape.tape.margins import MOST_NOTES, Column
from flattape.tape.recording import Recording
from flattape.tape.ties import LOGGED, NEAR, WIDEST, TieType
from flattape_kernels.cpu.ties import has_close_pair

_SAMPLES = 8  # entries, from which one is logged
# The sign of `a - b` for which each comparison is true.
SIDES = {np.less: -1, np.less_equal: -1, np.greater: 1, np.greater_equal: 1}
SIDES |= {np.equal: 0, np.not_equal: 0}


def _words_at(operand: Any, shape: Shape, entries: np.ndarray) -> np.ndarray:
    """Return the words of some entries of a broadcast operand, without writing out a whole run."""
    if type(operand) is Array and operand.start and operand.shape == shape:
        return (entries + (operand.recording.tag + operand.start)).view(np.float64)
    words = np.asarray(words_of(operand), np.float64)
    if words.size == 1:
        return words.ravel().repeat(len(entries))
    return (words if words.shape == shape else np.broadcast_to(words, shape)).ravel()[entries]


def _nodes_by_level(
    operands: Sequence[Any], shape: Shape, entries: np.ndarray
) -> list[tuple[Recording, np.ndarray]]:
    """Return each level with a matrix of nodes, which has a row for each operand."""
    recording, found = innermost(operands), []
    words = np.array([_words_at(x, shape, entries) for x in operands])
    for level in recording.levels() if recording else ():
        words, nodes, _ = level.open(words)
        found.append((level, nodes))
    return found


def note_entries(
    tie: TieType,
    is_tied: np.ndarray,
    a: Real,
    b: Real = 0.0,
    side: PlainReal = 0.0,
    margin: PlainReal = 0.0,
    result: Real = 0.0,
    key: int | None = None,
) -> None:
    """Note a tie between `a` and `b` wherever `is_tied`. The rest are the columns of a note."""
    if not np.count_nonzero(is_tied):
        return
    shape, key = np.shape(is_tied), site_of_caller(tie) if key is None else key
    entries = np.flatnonzero(is_tied)
    for level, nodes in _nodes_by_level((a, b, result), shape, entries):
        kept = np.flatnonzero(nodes[0] != nodes[1])[: MOST_NOTES + 1]
        notes = np.empty((len(Column), len(kept))).T
        notes[:, Column.SITE], notes[:, Column.TYPE] = key, tie
        for column, row in zip((Column.LEFT, Column.RIGHT, Column.RESULT), nodes, strict=True):
            notes[:, column] = row[kept]
        notes[:, Column.MARGIN] = _words_at(margin, shape, entries[kept])
        notes[:, Column.SIDE] = _words_at(side, shape, entries[kept])
        level.margins.note_all(key, notes)


def note_comparison(side: int, a: Real, b: Real, x: Any, y: Any, outcome: np.ndarray) -> None:
    """Note the ties of a comparison of `a` and `b`, whose values are `x` and `y`."""
    recording, shape, count = innermost((a, b)), outcome.shape, outcome.size
    if recording is None or not count:
        return
    if not isinstance(a, Traced) or (shape_of(y) and not shape_of(x)):
        a, b, x, y, side = b, a, y, x, -side
    key = site_of_caller(TieType.BRANCH)
    site = recording.margins[key]
    site.count += count
    xs, ys = _flat(x, shape), _flat(y, shape if np.size(y) > 1 else ())
    if count < site.count:  # most sites run only once
        _log(key, a, b, shape, xs, ys)
    if not has_close_pair(xs, ys, NEAR, WIDEST):
        return
    with np.errstate(all="ignore"):
        gap, size = np.abs(x - y), np.maximum(np.abs(x), np.abs(y))
        is_tied = (gap <= NEAR * size) & (size < math.inf)
        tie = TieType.BRANCH if side else TieType.EQUALITY
        note_entries(tie, is_tied, a, b, np.where(outcome, side, -side), gap, key=key)
        is_small = (size <= WIDEST) & ~is_tied & (isinstance(b, Traced) or y != 0)
        for inner, value in ((a, x), (b, y)) if side and is_small.any() else ():
            is_inside = is_small & (np.abs(value) < size)
            note_entries(TieType.TOLERANCE, is_inside, inner, 0.0, abs(value) / size, size, key=key)


def _log(key: int, a: Real, b: Real, shape: Shape, xs: np.ndarray, ys: np.ndarray) -> None:
    """Log one of the closer entries of a comparison. The closest would be so by chance."""
    recording, stride = innermost((a, b)), -(-len(xs) // _SAMPLES)
    if recording is None or len(recording.margins[key].log) >= LOGGED:
        return
    pairs = list(zip(xs[::stride].tolist(), cycle(ys[::stride].tolist())))
    order = sorted(range(len(pairs)), key=lambda i: abs(pairs[i][0] - pairs[i][1]))
    chosen = order[len(order) // 4]
    for level, nodes in _nodes_by_level((a, b), shape, np.array([chosen * stride])):
        level.margins[key].add_to_log(nodes.item(0), nodes.item(1), *pairs[chosen])


def log_signs(a: Real) -> None:
    """Log an operand whose signs are asked for, as a comparison with 0."""
    if type(a) is not Array:
        log_sign(a)
    elif a.size:
        site = a.recording.margins[key := site_of_caller(TieType.SEARCH)]
        site.count += a.size
        if a.size < site.count:
            _log(key, a, 0.0, a.shape, np.ravel(_values(a)), np.zeros(1))


def _flat(values: PlainReal, shape: Shape) -> np.ndarray:
    array = np.asarray(values, np.float64)
    return dense(array if array.size == math.prod(shape) else np.broadcast_to(array, shape)).ravel()


def note_closeness(a: Real, b: Real, is_close: np.ndarray, tolerance: PlainReal) -> None:
    """Note the entries of `a` and `b` that a test has found within a tolerance of each other."""
    with np.errstate(all="ignore"):
        share = np.abs(plain(a) - plain(b)) / tolerance
        is_tied = is_close & np.isfinite(plain(a))
        note_entries(TieType.TOLERANCE, is_tied, a, b, np.nan_to_num(share), tolerance)


def note_zeros(a: object) -> None:
    """Note the zeros of an operand whose entries are tested for their truth."""
    if isinstance(a, Traced):
        note_entries(TieType.EQUALITY, np.asarray(a.plain() == 0), a)


@cache
def tie_test(op: Op) -> Callable[..., np.ndarray]:
    """Return a row's `ties_if` as a function of plain operands, and of `out`."""
    return eval(f"lambda x, y=None, out=None: {op.ties_if}")


def _values(operand: Real) -> PlainReal:
    """Return the plain values of an operand, which may be a view of the tape."""
    if type(operand) is Array and operand.start and operand.recording.outer is None:
        run = operand.recording.storage.values[operand.start : operand.start + operand.size]
        return run.reshape(operand.shape)
    return plain(operand)


def note_row_entries(op: Op, operands: Sequence[Real], result: Real) -> None:
    """Note the entries of an elementwise operation for which its row's `ties_if` holds."""
    if op.name in SIGN_OPERANDS:
        log_signs(operands[SIGN_OPERANDS[op.name]])
    out = _values(result) if "out" in str(op.ties_if) else None
    is_tied = tie_test(op)(*map(_values, operands), out=out)
    if np.count_nonzero(is_tied):
        is_tied = np.broadcast_to(is_tied, shape_of(result))
        for tie, a, b, side in edges_of(op, operands):
            note_entries(tie, is_tied & np.isfinite(_values(a)), a, b, side, result=result)


def note_bound_entries(operands: Sequence[Real], slopes: Real) -> None:
    """Note the entries that may be to blame for the infinite partials of an operation."""
    for operand in operands:
        if isinstance(operand, Traced):
            values = np.asarray(_values(operand))
            is_bound = ((values == 0) | (np.abs(values) == 1)) & ~np.isfinite(plain(slopes))
            note_entries(TieType.BOUND, is_bound, operand, 0.0, inward(values))


def note_divisor(divisor: Real) -> None:
    """Note the zeros of a divisor. Its partial is then infinite with no flag, as `inf / 0` is."""
    if type(divisor) is Array and np.count_nonzero(values := _values(divisor)) < divisor.size:
        note_entries(TieType.BOUND, np.asarray(values == 0), divisor, 0.0, 1)


def note_order(tie: TieType, a: Traced, axis: int | None = -1, only: int | None = None) -> None:
    """Note the equal entries along an axis, of which the earlier counts as the smaller.

    With `only` 1 or -1, those are the entries that equal the first largest or smallest, which wins.
    """
    values = a.plain()
    if np.size(values) < 2:
        return
    rows = np.reshape(values, (1, -1)) if axis is None else np.moveaxis(values, axis, -1)
    if only:
        best = np.argmax(only * rows, axis=-1, keepdims=True)
        is_tied = rows == np.take_along_axis(rows, best, -1)
        np.put_along_axis(is_tied, best, False, -1)
        _log_lead(a, np.ravel(only * values))
    else:
        ordered = np.sort(rows, axis=-1)
        is_tied = ordered[..., 1:] == ordered[..., :-1]
    if not np.count_nonzero(is_tied):
        return
    traced = np.reshape(a, (1, -1)) if axis is None else np.moveaxis(a, axis, -1)
    if only:
        note_entries(tie, is_tied, np.take_along_axis(traced, best, -1), traced, only)
    else:
        traced = np.take_along_axis(traced, np.argsort(rows, axis=-1, kind="stable"), -1)
        note_neighbours(tie, traced)


def _log_lead(a: Traced, values: np.ndarray) -> None:
    """Log the two largest values as a comparison, since grids that zoom in make a search."""
    site = a.recording.margins[site_of_caller(TieType.SEARCH)]
    site.count += 1
    if type(a) is Array and site.count > 1 and len(site.log) < LOGGED:
        best = np.argpartition(values, -2)[-2:]
        nodes = _nodes_by_level([a], a.shape, best)[0][1][0]
        site.add_to_log(nodes.item(0), nodes.item(1), values.item(best[0]), values.item(best[1]))


def note_neighbours(tie: TieType, ordered: RealArray) -> None:
    """Note the equal neighbours along the last axis of an array that has been put in order."""
    values = plain(ordered)
    note_entries(tie, values[..., 1:] == values[..., :-1], ordered[..., 1:], ordered[..., :-1], 1)
