"""Differentiates reductions, with one n-ary node for each output, and scans, with two edges."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.rules.elementwise import apply
from flattape.eager.rules.runs import as_run, sum_of_run
from flattape.eager.rules.split_partials import SlopeOutOfRange
from flattape.eager.rules.ties import note_entries
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    Out,
    append_nodes,
    as_real,
    check_holds_floats,
    deliver,
    innermost,
    open_operand,
    plain,
    require_float64,
    shape_of,
    with_value,
    words_of,
)
from flattape.eager.values.stand_in import Axis, Real, RealArray, Shape
from flattape.eager.values.traced import Traced
from flattape.ops.op import PlainReal
from flattape.ops.table import BY_NAME
from flattape.tape.ties import TieType

_Option = TypeVar("_Option")
_Default = TypeVar("_Default")
_CHAIN = BY_NAME["chain"]
_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default


class Rows:
    """Rearranges arrays of one shape so that each output's entries form a row."""

    def __init__(self, shape: Shape, axis: Axis) -> None:
        everything = range(len(shape))
        reduced = (
            everything if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
        )
        kept = [i for i in everything if i not in reduced]
        self._order = [*kept, *reduced]
        self._in_order = self._order == list(everything)
        self._original = shape
        self.shape = math.prod(shape[i] for i in kept), math.prod(shape[i] for i in reduced)

    @overload
    def of(self, array: PlainReal) -> np.ndarray: ...
    @overload
    def of(self, array: Real) -> RealArray: ...
    def of(self, array: Real) -> RealArray:
        """Broadcast `array` to the shape, and return it with a row for each output."""
        if shape_of(array) != self._original:
            array = np.broadcast_to(array, self._original)
        return np.reshape(array if self._in_order else np.transpose(array, self._order), self.shape)

    def restored(self, rows: RealArray) -> RealArray:
        """Undo `of`."""
        moved = np.reshape(rows, [self._original[i] for i in self._order])
        return moved if self._in_order else np.transpose(moved, np.argsort(self._order))


# A reduction's slopes take its rows, values, result, mask (in rows, or None) and initial value.
# They return the partials, and a mask of the entries that get an edge.
Mask = np.ndarray | None
Slopes = Callable[[Rows, Real, Real, Mask, float | None], tuple[Real, Mask]]


def _sum_slopes(
    rows: Rows, values: Real, out: Real, mask: Mask, initial: float | None
) -> tuple[Real, Mask]:
    return 1.0, mask


def _mean_slopes(
    rows: Rows, values: Real, out: Real, mask: Mask, initial: float | None
) -> tuple[Real, Mask]:
    counts = rows.shape[1] if mask is None else mask.sum(axis=1, keepdims=True)
    return 1.0 / np.maximum(counts, 1), mask


def _prod_slopes(
    rows: Rows, values: Real, out: Real, mask: Mask, initial: float | None
) -> tuple[Real, Mask]:
    """Multiply all the other factors of each, without the division that a zero would spoil."""
    factors = rows.of(values) if mask is None else np.where(mask, rows.of(values), 1.0)

    def before_each(row: RealArray, first: float) -> RealArray:
        return np.cumprod(np.hstack([np.full((len(row), 1), first), row[:, :-1]]), axis=1)

    try:
        with np.errstate(all="ignore", over="raise", under="raise"):
            before = before_each(factors, 1.0 if initial is None else float(initial))
            return apply(_CHAIN, before, before_each(factors[:, ::-1], 1.0)[:, ::-1]), mask
    except FloatingPointError:
        raise SlopeOutOfRange from None


@np.errstate(all="ignore")
def _factor_by_factor(factors: RealArray, mask: Mask, initial: float | None) -> RealArray:
    """Record the product of each row with a node for each factor, so that a sweep can rescale."""
    first = np.full((len(factors), 1), 1.0 if initial is None else float(initial))
    chosen = factors if mask is None else np.where(mask, factors, 1.0)
    return np.cumprod(np.hstack([first, chosen]), axis=1)[:, -1]


def _extremum_slopes(
    rows: Rows, values: Real, out: Real, mask: Mask, _: object
) -> tuple[Real, Mask]:
    """Share one unit of slope among the entries that tie for the extremum."""
    entries, best = rows.of(plain(values)), np.reshape(plain(out), (-1, 1))
    tied = (entries == best) | np.isnan(entries)
    if mask is not None:
        tied &= mask
    return 1.0 / np.maximum(tied.sum(axis=1, keepdims=True), 1), tied


def given(option: _Option, default: _Default) -> _Option | _Default:
    """Return `option`, or `default` if it is NumPy's marker for an option that was left out."""
    return default if option is _NOT_GIVEN else option


def _reduce(
    function: Callable[..., Real],
    slopes: Slopes,
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: object = False,
    initial: Any = None,
    where: Any = True,
) -> Real:
    """Record the reduction `function`, with a node for each output and the partials of `slopes`."""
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
    partials: Real
    nodes, partials = rows.of(operand.nodes()), 0.0
    if operand.active:
        mask = None if where is True else rows.of(np.asarray(where))
        try:
            partials, mask = slopes(rows, operand.value, value, mask, initial)
        except SlopeOutOfRange:
            return deliver(with_value(_factor_by_factor(rows.of(a), mask, initial), value), out)
        nodes = nodes if mask is None else nodes * mask
    result = append_nodes(recording, value, nodes, partials)
    if slopes is _extremum_slopes and operand.active and np.min(partials, initial=1.0) < 1.0:
        entries, is_tied = rows.of(a), np.asarray(mask) & np.isfinite(rows.of(plain(a)))
        first = np.take_along_axis(entries, np.argmax(is_tied, axis=1)[:, None], 1)
        note_entries(TieType.KINK, is_tied, entries, first, result=np.reshape(result, (-1, 1)))
    return deliver(result, out)


def _extremum(
    function: Callable[..., Real], a: ArrayLike, axis: Axis = None, *args: Any, **kwargs: Any
) -> Real:
    return _reduce(function, _extremum_slopes, a, axis, None, *args, **kwargs)


def _scan(
    function: Callable[..., RealArray],
    a: Any,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
) -> RealArray:
    """Record `cumsum` or `cumprod`: each output has edges to its entry and the output before."""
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


def _along_first_axis(function: Callable[..., Real]) -> Callable[..., Real]:
    """Make `function` the rule of a ufunc's method, whose axis is 0 by default."""

    def method(
        a: ArrayLike, axis: Axis = 0, dtype: "DTypeLike | None" = None, **options: object
    ) -> Real:
        require_float64([a, options.get("out")], dtype)
        return function(a, axis, **options)

    return method


@rule(np.sum)
def _sum(a: ArrayLike, *args: Any, **kwargs: Any) -> Real:
    if args or kwargs or (run := as_run(a)) is None:
        return _reduce(np.add.reduce, _sum_slopes, a, *args, **kwargs)
    return sum_of_run(run)


@rule(np.mean)
def _mean(a: ArrayLike, *args: Any, **kwargs: Any) -> Real:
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
