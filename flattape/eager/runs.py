"""The commonest array operations, with as little Python as can be.

Every operand is a float, a plain array or a run of consecutive nodes, and no broadcasting or
nesting is involved. Values are then read from the tape and written to it in place.
"""

import ast
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flattape.eager.array import Array
from flattape.eager.operands import start_of_words
from flattape.eager.var import make_var
from flattape.ops.op import Op, is_trivial
from flattape.ops.python_printer import numpy_partials
from flattape.tape.recording import Recording
from flattape_kernels.cpu.append import append_run

_FLOAT64 = np.dtype(np.float64)
_UNUSED = np.empty(1)


class _Plan(NamedTuple):
    x_slopes: Any  # a function of the operands and the result, or an array of one constant
    y_slopes: Any


@cache
def _plan(op: Op) -> _Plan | None:
    if type(op.numpy) is not np.ufunc or None in op.trees:
        return None
    slopes: list[Any] = []
    for tree, function in zip(op.trees, numpy_partials(op), strict=True):
        if isinstance(tree, ast.Constant):
            slopes.append(np.array([tree.value]))
        else:  # only the value may warn, as in the plain call
            slopes.append(function if is_trivial(tree) else np.errstate(all="ignore")(function))  # type: ignore[type-var]
    return _Plan(slopes[0], slopes[-1])


def apply_to_runs(op: Op, recording: Recording, shape: tuple[int, ...], operands: Any) -> Any:
    """The result, of the given shape, or None if this is not the case described above."""
    plan = _plan(op)
    if plan is None or recording.outer is not None or not shape:
        return None
    recording.flush()
    tape_values, is_flat = recording.storage.values, len(shape) == 1
    count = shape[0] if is_flat else math.prod(shape)
    values, starts = [], []
    for operand in operands:
        kind, start = type(operand), 0
        if kind is Array:
            if operand.recording is not recording or operand.shape != shape:
                return None
            start = operand.start or start_of_words(operand.words, recording)
            if not start:
                return None
            operand = tape_values[start : start + count]
        elif kind is np.ndarray:
            if operand.dtype is not _FLOAT64 or operand.shape != shape or not operand.flags.carray:
                return None
            operand = operand.reshape(-1)
        elif kind is not float:
            return None
        values.append(operand)
        starts.append(start)

    x_start, y_start = starts[0], starts[1] if len(starts) == 2 else 0
    edges = 2 * count if x_start and y_start else count
    recording.reserve(count, edges)
    storage, node, edge = recording.storage, recording.n_nodes, recording.n_edges
    out = op.numpy(*values, out=storage.values[node : node + count])
    x_slopes = _slopes(plan.x_slopes, values, out) if x_start else _UNUSED
    y_slopes = _slopes(plan.y_slopes, values, out) if y_start else _UNUSED
    arrays = storage.first_edge, storage.expr_index, storage.partial
    append_run(*arrays, node, edge, count, x_start, x_slopes, y_start, y_slopes)
    recording.advance(node + count, edge + edges)
    return Array(recording, None, node, shape)


def sum_of_run(run: Array) -> Any:
    recording, count = run.recording, run.size
    recording.flush()
    if not count:
        return np.float64(0.0)
    recording.reserve(1, count)
    values, first_edge, expr_index, partial, node, edge = recording.cursor()
    values[node] = total = np.add.reduce(values[run.start : run.start + count])
    first_edge[node + 1] = edge + count
    expr_index[edge : edge + count] = np.arange(
        run.start, run.start + count, dtype=expr_index.dtype
    )
    partial[edge : edge + count].fill(1.0)
    recording.advance(node + 1, edge + count)
    return make_var(recording, node, total)


def _slopes(rule: Any, values: list[Any], out: np.ndarray) -> np.ndarray:
    if type(rule) is np.ndarray:
        return rule
    slopes = rule(*values, out)
    return slopes if type(slopes) is np.ndarray else np.array((slopes,))
