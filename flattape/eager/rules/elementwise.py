"""Differentiates elementwise operations, with one rule for all the rows of the op table."""

import ast
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.rules.runs import apply_to_runs
from flattape.eager.rules.split_partials import (
    Factors,
    SlopeOutOfRange,
    needs_split,
    split_edge,
    split_edges,
)
from flattape.eager.rules.ties import note_bound_entries, note_divisor, note_row_entries, tie_test
from flattape.eager.values.array import Array, wrap
from flattape.eager.values.dispatch import rule
from flattape.eager.values.noticing import note_row
from flattape.eager.values.operands import (
    NO_NODES,
    append_nodes,
    as_real,
    as_result,
    dense,
    innermost,
    open_operand,
    plain,
    require_float64,
    shape_of,
    store,
    traced_within,
    words_of,
)
from flattape.eager.values.stand_in import Casting, Real, RealArray, Shape
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var, not_real, scalar_rule, stage_node
from flattape.ops.call_printer import as_function
from flattape.ops.op import SMALLEST_NORMAL, Op, is_trivial
from flattape.ops.python_printer import Partial, numpy_partials, partials_from
from flattape.ops.quotients import splits
from flattape.ops.table import BY_NAME, OPS
from flattape.tape.recording import Recording
from flattape_kernels.cpu.append import append_column

_DIVISIONS = {BY_NAME["divide"], BY_NAME["reciprocal"]}
_POWER, _SQUARE = BY_NAME["power"], BY_NAME["square"]
# The fast paths take one or two operands, and do not look for those that must be passive.
_UNUSUAL = {op for op in OPS if len(op.operands) > 2 or op.without_rule}


def apply(op: Op, *operands: Any) -> Any:
    """Apply `op` to any mix of plain and traced operands, by the fastest path that fits them."""
    if op in _UNUSUAL:
        return _apply_generally(op, operands)
    first, last = operands[0], operands[-1]
    if type(last) is int:
        last = float(last)
        operands = (*operands[:-1], last)
    if type(first) is Array or type(last) is Array:
        if op is _POWER and type(last) is float and last == 2.0:
            op, operands = _SQUARE, (first,)  # as NumPy does
        elif type(first) is int:
            operands = float(first), last
        array = first if type(first) is Array else last
        recording = array.recording
    elif type(first) is np.ndarray or type(last) is np.ndarray:
        var, array = (first, last) if type(first) is Var else (last, first)
        if type(var) is not Var:
            return _apply_generally(op, operands)
        recording = var.recording
    elif type(first) is Var and first.recording.outer is None:
        return scalar_rule(op, _apply_generally, False)(*operands)
    elif type(last) is Var and last.recording.outer is None:
        return scalar_rule(op, _apply_generally, True)(last, first)
    else:
        return _apply_generally(op, operands)
    try:
        result = apply_to_runs(op, recording, array.shape, operands)
    except SlopeOutOfRange:
        with np.errstate(all="ignore"):  # the value has given its warnings
            return _apply_generally(op, operands)
    return _apply_generally(op, operands) if result is None else _noticed(op, operands, result)


def _noticed(op: Op, operands: Sequence[Any], result: Real) -> Real:
    """Return `result`, having noted the entries of `operands` at which `op` is tied."""
    if op.ties_if:
        note_row_entries(op, operands, result)
    elif op in _DIVISIONS:
        note_divisor(operands[-1])
    return result


def _apply_generally(op: Op, operands: Sequence[ArrayLike]) -> Real:
    operands = [as_real(operand) for operand in operands]
    recording = innermost(operands)
    if recording is None:
        return op.numpy(*operands)
    for i, parameter in op.without_rule.items():
        operands[i] = require_passive(operands[i], parameter)
    if not any(map(shape_of, operands)):
        return _apply_to_scalars(op, partial(apply, op), *operands)
    recording.flush()
    return _noticed(op, operands, _apply_to_arrays(op, recording, operands))


def require_passive(operand: object, parameter: str) -> Any:
    """Return the plain value of `operand`, or raise if it is active at any level."""
    if isinstance(operand, Traced) and operand.is_active():
        operand.lack_rule(parameter, "Keep that argument constant.")
    return plain(operand)


TRACED_ROWS: dict[str, Callable[..., Any]] = {op.name: partial(apply, op) for op in OPS}


@cache
def _traced_partials(op: Op) -> list[Partial | None]:
    return partials_from(op, TRACED_ROWS)


@cache
def _factors(op: Op, position: int) -> Factors:
    tree = ast.Tuple(list(splits(op)[position].factors))
    return as_function(tree, [*op.operands, "out"], TRACED_ROWS)


def _partials(
    op: Op, recording: Recording, which: list[int], operands: Sequence[Real], *inputs: Real
) -> list[Real]:
    """Evaluate the partials `which` at `inputs`, which are the operands' values and the result."""
    functions: Any = _traced_partials(op) if recording.outer else numpy_partials(op)
    if _cannot_warn(op):
        return [functions[i](*inputs) for i in which]
    # Only the value may warn, as in the plain call.
    divisions: list[object] = []
    with np.errstate(all="ignore", divide="call", call=lambda *flags: divisions.append(flags)):
        found = [functions[i](*inputs) for i in which]
    for slopes in found if divisions else ():
        note_bound_entries(operands, slopes)
    return found


@cache
def _cannot_warn(op: Op) -> bool:
    return all(map(is_trivial, op.trees))


def _apply_to_scalars(op: Op, compute: Callable[..., Any], *operands: Real) -> Real:
    """Stage a node for `op` of numbers.

    `compute` gives the value, because Python's operators and NumPy differ on division by zero.
    """
    recording = innermost(operands)
    assert recording is not None
    recording.check_live()
    scalars: list[Any] = [x[()] if isinstance(x, np.ndarray) else x for x in operands]
    ours = [type(x) is Var and x.recording is recording for x in scalars]
    values = [x.primal if mine else x for x, mine in zip(scalars, ours, strict=True)]
    out = compute(*values)
    if type(out) is complex:
        not_real(scalars[ours.index(True)])
    which = [i for i, mine in enumerate(ours) if mine and op.trees[i]]
    result = out
    if which:
        partials = map(as_real, _partials(op, recording, which, scalars, *values, out))
        edges = [(scalars[i].node, slope) for i, slope in zip(which, partials, strict=True)]
        for k, i in enumerate(which if op.quotients else ()):
            node, slope = edges[k]
            is_normal = SMALLEST_NORMAL <= abs(plain(slope)) < math.inf
            if not is_normal and needs_split(op, i, *values, out):
                edges[k] = split_edge(recording, _factors(op, i), values[i], node, *values, out)
        result = stage_node(recording, out, edges, op, values)
    if op.ties_if and tie_test(op)(*plain(scalars), out=plain(out)):
        note_row(op, scalars, result)
    return result


def _apply_to_arrays(op: Op, recording: Recording, operands: Sequence[Real]) -> Real:
    """Record `op` of arrays that may be scattered, partly passive, broadcast or nested."""
    opened = [open_operand(recording, x) for x in operands]
    values = [operand.value for operand in opened]
    which = [i for i, operand in enumerate(opened) if operand.active and op.trees[i]]
    shape = _result_shape(op, values)
    count = math.prod(shape)
    if not which or not count:
        return Array(recording, words_of(apply(op, *values)))
    is_run = all(opened[i].active >= math.prod(shape_of(values[i])) for i in which)
    arity = len(which)
    if is_run:
        recording.reserve(count, arity * count)  # fail before the work, if they cannot fit
    out = apply(op, *values)
    to_split = {i: x for i in which if (x := needs_split(op, i, *values, out)) is not False}
    if not is_run or any(map(np.any, to_split.values())):
        nodes, slopes = np.empty((*shape, len(which)), np.int64), np.empty((*shape, len(which)))
        for k, slope in enumerate(_partials(op, recording, which, operands, *values, out)):
            nodes[..., k], slopes[..., k] = opened[which[k]].nodes(), words_of(slope)
            if (i := which[k]) in to_split:
                edges = nodes[..., k], slopes[..., k]
                split_edges(recording, _factors(op, i), i, to_split[i], edges, *values, out)
        recording.note_row(op, values)
        return append_nodes(recording, out, nodes.reshape(count, -1), slopes.reshape(count, -1))

    # Every result gets the same number of edges, so they form a run.
    tape_values, *arrays, node, edge = recording.cursor()
    tape_values[node : node + count].reshape(shape)[...] = words_of(out)
    for k, slope in enumerate(_partials(op, recording, which, operands, *values, out)):
        operand, slopes = opened[which[k]], np.asarray(words_of(slope), np.float64)
        start = operand.start if operand.active == count else 0
        nodes = NO_NODES if start else _flat(operand.nodes(), shape)
        slopes = _flat(slopes, shape if slopes.size > 1 else slopes.shape)
        append_column(*arrays, node, edge, count, arity, k, start, nodes, slopes)
    recording.note_row(op, values)
    recording.advance(node + count, edge + arity * count)
    result = Array(recording, None, node, shape)
    is_in_order = len(shape) == 1 or words_of(out).flags.c_contiguous
    return result if is_in_order else as_result(recording, result.words, out)


def _result_shape(op: Op, values: list[Real]) -> Shape:
    first, last = shape_of(values[0]), shape_of(values[-1])
    if len(values) < 3 and (first == last or not first or not last):
        return first or last
    with suppress(ValueError):
        return np.broadcast_shapes(*map(shape_of, values))
    return op.numpy(*plain(values)).shape  # fails in NumPy's own words


def _flat(array: np.ndarray, shape: Shape) -> np.ndarray:
    return dense(array if array.shape == shape else np.broadcast_to(array, shape)).reshape(-1)


def as_ufunc(function: Callable[..., object]) -> Callable[..., Any]:
    """Give `function`, which may return one result or a tuple, a ufunc's keyword arguments."""

    def call(*operands: Any, **options: Any) -> object:
        return _call_with_options(function, operands, **options) if options else function(*operands)

    return call


def _call_with_options(
    function: Callable[..., Any],
    operands: Sequence[ArrayLike],
    out: tuple[RealArray | None, ...] = (),
    where: object = True,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
    subok: bool = True,
    **others: object,
) -> object:
    first = next(traced_within([operands, out, where]))
    if others:
        first.lack_rule(f"a ufunc's argument {next(iter(others))!r}", "Leave that argument out.")
    require_float64([first], dtype)
    key: EllipsisType | np.ndarray = ...
    shapes = [shape_of(target) for target in out if target is not None]
    if where is not True:
        where = where if isinstance(where, np.ndarray) else np.asarray(where, bool)
        operands = [as_real(operand) for operand in operands]
        shapes.append(np.broadcast_shapes(*shapes, np.shape(where), *map(shape_of, operands)))
        key = np.broadcast_to(where.astype(bool, casting="safe"), shapes[-1])
        operands = [np.broadcast_to(operand, key.shape)[key] for operand in operands]
    results = function(*operands)
    if not shapes:
        return results
    targets = []
    for i, result in enumerate(results if type(results) is tuple else [results]):
        target = out[i] if out else None
        if target is None:
            target = np.zeros(shapes[-1], result.dtype)
            if result.dtype == np.float64:
                target = wrap(innermost([first, result]), target)
        elif not np.can_cast(result.dtype, target.dtype, casting):
            raise TypeError(f"Cannot cast ufunc output from {result.dtype} to {target.dtype}")
        if key is ... and np.broadcast_shapes(shape_of(result), target.shape) != target.shape:
            raise ValueError(f"out has shape {target.shape}, but the result has {result.shape}")
        store(target, key, result)
        targets.append(target)
    return tuple(targets) if type(results) is tuple else targets[0]


def _outer(
    function: Callable[..., object], left: ArrayLike, right: ArrayLike, **options: object
) -> object:
    left, right = as_real(left), as_real(right)
    return function(
        np.reshape(left, shape_of(left) + (1,) * len(shape_of(right))), right, **options
    )


def _ldexp(x: ArrayLike, exponent: ArrayLike) -> Real:
    np.ldexp(0.0, plain(exponent))  # NumPy's check that it is an integer
    return apply(BY_NAME["ldexp"], x, exponent)


for _op in OPS:
    if _op.python is not None:
        rule(_op.python)(partial(_apply_to_scalars, _op, _op.python))
    for _function in _op.functions:
        _apply = partial(apply, _op)
        if type(_function) is np.ufunc:
            rule(_function)(as_ufunc(_ldexp if _function is np.ldexp else _apply))
            rule((_function, "outer"))(partial(_outer, as_ufunc(_apply)))
        elif getattr(_function, "__module__", None) == "numpy":
            rule(_function)(_apply)

rule(np.divmod)(as_ufunc(lambda x, y: (np.floor_divide(x, y), np.remainder(x, y))))
rule(np.modf)(as_ufunc(lambda x: (apply(BY_NAME["fraction"], x), np.trunc(x))))
rule(np.frexp)(as_ufunc(lambda x: (apply(BY_NAME["mantissa"], x), np.frexp(plain(x))[1])))
