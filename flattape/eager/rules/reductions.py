"""Reductions, with one n-ary node for each output, and scans, with two edges for each."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flattape.eager.rules.elementwise import apply
from flattape.eager.rules.runs import as_run, sum_of_run
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    append_nodes,
    as_real,
    check_holds_floats,
    deliver,
    innermost,
    open_operand,
    plain,
    require_float64,
    shape_of,
    words_of,
)
from flattape.eager.values.traced import Traced
from flattape.ops.table import BY_NAME

_CHAIN = BY_NAME["chain"]
_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default


class Rows:
    """Rearranges arrays of one shape so that each output's entries form a row."""

    def __init__(self, shape: tuple[int, ...], axis: Any) -> None:
        everything = range(len(shape))
        reduced = (
            everything if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
        )
        kept = [i for i in everything if i not in reduced]
        self._order = [*kept, *reduced]
        self._in_order = self._order == list(everything)
        self._original = shape
        self.shape = math.prod(shape[i] for i in kept), math.prod(shape[i] for i in reduced)

    def of(self, array: Any) -> Any:
        if shape_of(array) != self._original:
            array = np.broadcast_to(array, self._original)
        return np.reshape(array if self._in_order else np.transpose(array, self._order), self.shape)

    def restored(self, rows: Any) -> Any:
        """The inverse of `of`."""
        moved = np.reshape(rows, [self._original[i] for i in self._order])
        return moved if self._in_order else np.transpose(moved, np.argsort(self._order))


# A reduction's slopes take its rows, values, result, mask (in rows, or None) and initial value.
# They return the partials, and a mask of the entries that get an edge.
Slopes = Callable[[Rows, Any, Any, np.ndarray | None, Any], tuple[Any, np.ndarray | None]]


def _sum_slopes(rows: Rows, values: Any, out: Any, mask: Any, initial: Any) -> tuple[Any, Any]:
    return 1.0, mask


def _mean_slopes(rows: Rows, values: Any, out: Any, mask: Any, initial: Any) -> tuple[Any, Any]:
    counts = rows.shape[1] if mask is None else mask.sum(axis=1, keepdims=True)
    return 1.0 / np.maximum(counts, 1), mask


def _prod_slopes(rows: Rows, values: Any, out: Any, mask: Any, initial: Any) -> tuple[Any, Any]:
    """The product of all the other factors, without the division that a zero would spoil."""
    factors = rows.of(values) if mask is None else np.where(mask, rows.of(values), 1.0)

    def before_each(row: Any, first: Any) -> Any:
        return np.cumprod(np.hstack([np.full((len(row), 1), first), row[:, :-1]]), axis=1)

    with np.errstate(all="ignore"):
        before = before_each(factors, 1.0 if initial is None else float(initial))
        return apply(_CHAIN, before, before_each(factors[:, ::-1], 1.0)[:, ::-1]), mask


def _extremum_slopes(rows: Rows, values: Any, out: Any, mask: Any, _: Any) -> tuple[Any, Any]:
    """Tied entries share one unit of slope."""
    entries, best = rows.of(plain(values)), np.reshape(plain(out), (-1, 1))
    tied = (entries == best) | np.isnan(entries)
    if mask is not None:
        tied &= mask
    return 1.0 / np.maximum(tied.sum(axis=1, keepdims=True), 1), tied


def given(option: Any, default: Any) -> Any:
    return default if option is _NOT_GIVEN else option


def _reduce(
    function: Callable[..., Any],
    slopes: Slopes,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    require_float64([a, out], dtype)
    # NumPy's own code passes on a marker for each option that was left out.
    keepdims, initial = given(keepdims, False), given(initial, None)
    where = given(where, True)
    if not isinstance(where, np.ndarray | bool):
        where = np.asarray(where, bool)  # as NumPy reads a list
    options = {"axis": axis, "keepdims": keepdims, "where": plain(where)}
    if isinstance(initial, Traced):
        check_holds_floats(a, initial)
        ufunc = function.__self__  # type: ignore[attr-defined]
        neutral = {np.maximum: -np.inf, np.minimum: np.inf}.get(ufunc, ufunc.identity)
        rest = _reduce(function, slopes, a, axis, None, None, keepdims, neutral, where)
        return deliver(ufunc(rest, initial), out)
    if initial is not None:
        options["initial"] = float(initial)
    a = as_real(a)
    recording = innermost([a])
    if recording is None:
        return deliver(function(a, **options), out)
    recording.flush()
    operand = open_operand(recording, a)
    if where is True and slopes is not _extremum_slopes:
        recording.reserve(0, operand.active)  # fail before the work, if the edges cannot fit
    value = function(operand.value, **options)
    rows = Rows(a.shape, axis)
    nodes, partials = rows.of(operand.nodes()), 0.0
    if operand.active:
        mask = None if where is True else rows.of(np.asarray(where))
        partials, mask = slopes(rows, operand.value, value, mask, initial)
        nodes = nodes if mask is None else nodes * mask
    return deliver(append_nodes(recording, value, nodes, partials), out)


def _extremum(
    function: Callable[..., Any], a: Any, axis: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return _reduce(function, _extremum_slopes, a, axis, None, *args, **kwargs)


def _scan(
    function: Callable[..., Any], a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    require_float64([a, out], dtype)
    a = as_real(a)
    recording = innermost([a])
    if recording is None:
        return deliver(function(a, axis), out)
    if axis is None or not a.shape:
        a, axis = np.ravel(a), axis or 0
    recording.flush()
    operand = open_operand(recording, np.moveaxis(a, axis, -1))
    value, own = function(operand.value, -1), operand.nodes()
    # An output gets a node once its row has met an active entry, and nodes are numbered in order.
    gets_node = np.logical_or.accumulate(own != 0, axis=-1)
    numbers = gets_node * (recording.n_nodes - 1 + np.cumsum(gets_node).reshape(own.shape))
    nodes, partials = np.zeros((*own.shape, 2), np.int64), np.ones((*own.shape, 2))
    nodes[..., 0], nodes[..., 1:, 1] = own, numbers[..., :-1]
    if function is np.cumprod:
        partials[..., 1:, 0] = words_of(value)[..., :-1]
        partials[..., 1] = words_of(operand.value)
    result = append_nodes(recording, value, nodes.reshape(-1, 2), partials.reshape(-1, 2))
    return deliver(np.moveaxis(result, -1, axis), out)


def _along_first_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's methods default to axis 0."""

    def method(a: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        require_float64([a, options.get("out")], dtype)
        return function(a, axis, **options)

    return method


@rule(np.sum)
def _sum(a: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or (run := as_run(a)) is None:
        return _reduce(np.add.reduce, _sum_slopes, a, *args, **kwargs)
    return sum_of_run(run)


@rule(np.mean)
def _mean(a: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or (run := as_run(a)) is None:
        return _reduce(np.mean, _mean_slopes, a, *args, **kwargs)
    return sum_of_run(run, run.size)


_prod = rule(np.prod)(partial(_reduce, np.multiply.reduce, _prod_slopes))
_max = rule(np.max, np.amax)(partial(_extremum, np.maximum.reduce))
_min = rule(np.min, np.amin)(partial(_extremum, np.minimum.reduce))
_cumsum = rule(np.cumsum)(partial(_scan, np.cumsum))
_cumprod = rule(np.cumprod)(partial(_scan, np.cumprod))
rule((np.add, "reduce"))(_along_first_axis(_sum))
rule((np.multiply, "reduce"))(_along_first_axis(_prod))
rule((np.maximum, "reduce"))(_along_first_axis(_max))
rule((np.minimum, "reduce"))(_along_first_axis(_min))
rule((np.add, "accumulate"))(_along_first_axis(_cumsum))
rule((np.multiply, "accumulate"))(_along_first_axis(_cumprod))
