"""Records the commonest array operations, with as little Python as can be.

Every operand is a float, a plain array, a `Var` or a run of consecutive nodes, and no nesting is
involved. Values are then read from the tape and written to it in place.
"""

import ast
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.rules.split_partials import checked
from flattape.eager.rules.ties import note_bound_entries
from flattape.eager.values.announcements import nan_checkers
from flattape.eager.values.array import Array
from flattape.eager.values.operands import dense, start_of_words
from flattape.eager.values.stand_in import Shape
from flattape.eager.values.var import Var, make_var
from flattape.ops.op import Op, PlainReal, is_trivial
from flattape.ops.python_printer import Partial, numpy_partials
from flattape.tape.recording import Recording
from flattape.tape.segments.runs import SHORTEST_NOTED, Column, Run
from flattape_kernels.cpu.runs import append_binary, append_total, append_unary

_FLOAT64 = np.dtype(np.float64)


class _Plan(NamedTuple):
    """How the kernels get the partials of one row."""

    x_slopes: Partial | np.ndarray  # a function of the operands and the result, or one constant
    y_slopes: Partial | np.ndarray | None
    scale: float = 1.0  # of the slopes of a unary operation


@cache
def _plan(op: Op) -> _Plan | None:
    """Return the plan for `op`, or None if it is not a ufunc with an edge for each operand."""
    if type(op.numpy) is not np.ufunc or None in op.trees:
        return None
    match op.trees:  # the kernel scales, which spares a square its array of slopes
        case [ast.BinOp(ast.Constant(float(scale)), ast.Mult(), ast.Name("x"))]:
            return _Plan(lambda x, out: x, None, scale)
    slopes: list[Any] = []
    for i, (tree, function) in enumerate(zip(op.trees, numpy_partials(op), strict=True)):
        if isinstance(tree, ast.Constant):
            slopes.append(np.array([tree.value]))
        else:  # only the value may warn, as in the plain call
            slopes.append(function if is_trivial(tree) else function and checked(op, i, function))
    return _Plan(slopes[0], slopes[-1])


def apply_to_runs(
    op: Op, recording: Recording, shape: Shape, operands: Sequence[Any]
) -> Array | None:
    """Record `op` with a result of `shape`, or return None if it needs the general path.

    If that only shows once the value has been computed, it raises `SlopeOutOfRange`.
    """
    plan = _plan(op)
    if plan is None or recording.outer is not None or not shape:
        return None
    recording.flush()
    tape_values, is_flat = recording.storage.values, len(shape) == 1
    count = shape[0] if is_flat else math.prod(shape)
    values, starts = [], []
    for operand in operands:
        cls, start = type(operand), 0
        if cls is Array:
            if operand.recording is not recording or operand.shape != shape:
                return _apply_repeating(op, plan, recording, operands)
            start = operand.start or start_of_words(operand.words, recording)
            if not start:
                return _apply_transposed(op, recording, shape, operands)
            operand = tape_values[start : start + count]
        elif cls is np.ndarray:
            if operand.dtype is not _FLOAT64 or operand.shape != shape or not operand.flags.carray:
                return _apply_repeating(op, plan, recording, operands)
            operand = operand.reshape(-1)
        elif cls is not float and cls is not np.float64:
            return _apply_repeating(op, plan, recording, operands)
        values.append(operand)
        starts.append(start)

    x_start, y_start = starts[0], starts[1] if len(starts) == 2 else 0
    recording.reserve(count, 2 * count if x_start and y_start else count)
    node = recording.n_nodes
    out = op.numpy(*values, out=recording.storage.values[node : node + count])
    columns: tuple[Any, ...] = ()
    if x_start:
        columns = x_start, count, 1, _slopes(plan.x_slopes, operands, values, out)
    if y_start:
        columns += y_start, count, 1, _slopes(plan.y_slopes, operands, values, out)
    if nan_checkers:
        recording.note_row(op, operands)
    return _with_edges(recording, shape, count, columns, plan.scale)


def _apply_transposed(
    op: Op, recording: Recording, shape: Shape, operands: Sequence[ArrayLike]
) -> Array | None:
    """Record `op` on runs in Fortran's order, in which LAPACK's results come, or return None."""
    flipped = [
        (_transposed_run(x) if x.shape == shape else None) if type(x) is Array else x
        for x in operands
    ]
    is_fit = all(type(x) in (Array, float, np.float64) for x in flipped)
    # `debug_nans` names an entry by its place in the operands.
    if not is_fit or recording.settings.debug_nans:
        return None
    result = apply_to_runs(op, recording, shape[::-1], flipped)
    return None if result is None else Array(recording, result.words.T)


def _transposed_run(a: Array) -> Array | None:
    start = 0 if a.start or not a.words.flags.fnc else start_of_words(a.words.T, a.recording)
    return Array(a.recording, None, start, a.shape[::-1]) if start else None


def _with_edges(
    recording: Recording, shape: Shape, count: int, columns: Sequence[Any], scale: float
) -> Array:
    """Append the edges of nodes whose values are in place, and return those nodes.

    `columns` has four items for each active operand: start, size, repeat and slopes.
    """
    storage, node, edge = recording.storage, recording.n_nodes, recording.n_edges
    first_edge, expr_index, partial = storage.first_edge, storage.expr_index, storage.partial
    arity = len(columns) // 4
    if arity == 1:
        append_unary(first_edge, expr_index, partial, node, edge, count, *columns, scale)
    else:
        append_binary(first_edge, expr_index, partial, node, edge, count, *columns)
    recording.advance(node + count, edge + arity * count)
    if count >= SHORTEST_NOTED:
        noted = [
            Column(edge + k, arity * (columns[4 * k + 3].size > 1), *columns[4 * k : 4 * k + 3])
            for k in range(arity)
        ]
        recording.segments.append(Run(node, node + count, noted))
    return Array(recording, None, node, shape)


def _apply_repeating(
    op: Op, plan: _Plan, recording: Recording, operands: Sequence[Any]
) -> Array | None:
    """Record `op` where a `Var` or a run is broadcast, by repeating or cycling, or return None."""
    values, starts = [], []
    for operand in operands:
        cls, start = type(operand), 0
        if cls is Var and operand.recording is recording:
            start, operand = operand.node, np.float64(operand.primal)
        elif cls is Array and operand.recording is recording:
            start = operand.start or start_of_words(operand.words, recording)
            if not start:
                return None
            operand = recording.storage.values[start : start + operand.size].reshape(operand.shape)
        elif cls is not np.ndarray or operand.dtype is not _FLOAT64 or not operand.flags.carray:
            return None
        values.append(operand)
        starts.append(start)
    shape = _broadcast(values[0].shape, values[-1].shape)
    repeats = [_repeats(value.shape, shape) for value in values]
    count = math.prod(shape)
    if not (shape and count) or any(s and not r for s, r in zip(starts, repeats, strict=True)):
        return None

    recording.reserve(count, (len(starts) - starts.count(0)) * count)
    node = recording.n_nodes
    out = op.numpy(*values, out=recording.storage.values[node : node + count].reshape(shape))
    columns: list[Any] = []
    for value, start, repeat, rule in zip(values, starts, repeats, plan[:2], strict=False):
        if start:
            slopes = _slopes(rule, operands, values, out)
            if 1 < slopes.size < count:
                slopes = np.broadcast_to(slopes, shape)
            columns += start, value.size, repeat, dense(slopes).ravel()
    if nan_checkers:
        recording.note_row(op, operands)
    return _with_edges(recording, shape, count, columns, plan.scale)


@lru_cache(maxsize=256)
def _broadcast(first: Shape, last: Shape) -> Shape:
    """Broadcast two shapes. A misfit gives (), and the general path reports it in NumPy's words."""
    try:
        return np.broadcast_shapes(first, last)
    except ValueError:
        return ()


@lru_cache(maxsize=256)
def _repeats(own: Shape, shape: Shape) -> int:
    """Count how often in a row broadcasting uses each entry; 0 if it also repeats a middle axis."""
    axes = [axis for axis in range(-len(own), 0) if own[axis] != 1]
    if not axes:
        return math.prod(shape)
    end = axes[-1] + 1 or None
    if own[axes[0] : end] != shape[axes[0] : end]:
        return 0
    return math.prod(shape[end:]) if end else 1


def as_run(a: object) -> Array | None:
    """Return the entries of `a` in the order of their memory, if they are a run and not nested."""
    if type(a) is not Array or a.recording.outer is not None or 0 in a.shape:
        return None
    if a.start:
        return a
    start = start_of_words(a.words, a.recording)
    return Array(a.recording, None, start, a.shape) if start else _transposed_run(a)


def sum_of_run(run: Array, divisor: int = 1) -> Var:
    """Record the sum of a run over `divisor`, as one node."""
    recording, start, count = run.recording, run.start, run.size
    recording.flush()
    recording.reserve(1, count)
    values, first_edge, expr_index, partial, node, edge = recording.cursor()
    total = np.add.reduce(values[start : start + count])
    values[node] = total = total if divisor == 1 else total / divisor
    append_total(first_edge, expr_index, partial, node, edge, start, count, 1.0 / divisor)
    recording.advance(node + 1, edge + count)
    return make_var(recording, node, total)


def _slopes(
    rule: Any, operands: Sequence[Any], values: Sequence[PlainReal], out: np.ndarray
) -> np.ndarray:
    if type(rule) is np.ndarray:
        return rule
    try:
        slopes = rule(*values, out)
    except FloatingPointError:
        with np.errstate(all="ignore"):
            slopes = rule.__wrapped__(*values, out)
        shape = np.broadcast_shapes(*map(np.shape, operands))
        is_flat = np.size(slopes) == out.size
        note_bound_entries(operands, np.reshape(slopes, shape) if is_flat else slopes)
    return slopes if type(slopes) is np.ndarray else np.array((slopes,))
