"""Traces reductions, all of which are written with the graph's SUM and PEAK."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from types import NotImplementedType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike
from scipy import special

from flattape.eager.values.stand_in import Axis, Real, RealArray
from flattape.replay.graph.op_codes import Code
from flattape.replay.graph.tie_sites import Mark
from flattape.replay.rules.ufuncs import BOOL, INT64, require_none, truth
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import (
    RuleResult,
    as_tensor,
    broadcast,
    concrete,
    elementwise,
    result_at,
)
from flattape.replay.symbols.symbol import RULES, Function, Symbol, rule
from flattape.replay.symbols.tensor import Tensor, laid_out_like
from flattape_kernels.cpu.replay import graph as g

_TINY, _LONGEST_SCAN = 1e-290, 256
Axes = tuple[int, ...]
_Reduce = Callable[[Any, Axes, bool], Any]  # mypy takes what NumPy makes of a tensor for an ndarray


def _reduced(code: Code, a: Tensor, axes: Axes, keepdims: bool, dtype: np.dtype = FLOAT64) -> Any:
    """Add a SUM or PEAK node over these axes, and return its symbol."""
    trace, size = a.owner, a.size
    kept = tuple(1 if i in axes else length for i, length in enumerate(a.shape))
    count = math.prod(kept)
    terms = broadcast(trace, a, a.shape, size)
    if count == 1:
        targets = trace.filled(0, size)
    else:
        targets = trace.view(np.broadcast_to(np.arange(count).reshape(kept), a.shape))
    shape = kept if keepdims else tuple(n for i, n in enumerate(a.shape) if i not in axes)
    return result_at(trace, trace.add(code, count, (terms, size, targets, size)), dtype, shape)


def _reduction(
    *functions: Function, of: tuple[np.dtype, ...] = (FLOAT64,)
) -> Callable[[_Reduce], _Reduce]:
    """Register a rule that takes a tensor with entries, its axes and `keepdims`.

    `of` has the dtypes that it takes, and is empty for all.
    """

    def register(reduce: _Reduce) -> _Reduce:
        def call(
            a: ArrayLike,
            axis: Axis | Symbol = None,
            *more: object,
            keepdims: object = False,
            **others: object,
        ) -> RuleResult:
            a = as_tensor(a)
            if (
                any(x is not None for x in more)
                or others
                or not a.size
                or not a.shape
                or (of and a.dtype not in of)
            ):
                return NotImplemented
            axes = range(a.ndim) if axis is None else concrete(axis)
            axes = normalize_axis_tuple(axes, a.ndim)
            result = reduce(a, axes, bool(keepdims))
            if a.is_in_c_order() or result.ndim < 2 or result.shape == a.shape:
                return result
            return laid_out_like(a.words().max(axes, keepdims=bool(keepdims)), result)

        rule(*functions)(call)
        return reduce

    return register


@_reduction(np.sum, of=(FLOAT64, BOOL))
def total(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    return _reduced(g.SUM, a, axes, keepdims, INT64 if a.dtype == BOOL else FLOAT64)


@_reduction(np.mean, of=(FLOAT64, BOOL))
def _mean(a: Tensor, axes: Axes, keepdims: bool) -> Symbol:
    return total(a, axes, keepdims) / math.prod(a.shape[i] for i in axes)


@_reduction(np.any, of=())
def _any(a: Tensor, axes: Axes, keepdims: bool) -> Symbol:
    return total(truth(a), axes, keepdims) > 0


@_reduction(np.all, of=())
def _all(a: Tensor, axes: Axes, keepdims: bool) -> Symbol:
    return total(np.logical_not(a), axes, keepdims) == 0


@_reduction(np.max, np.amax)
def _max(a: Tensor, axes: Axes, keepdims: bool) -> Symbol:
    """Trace the maximum, with one unit of slope shared among tied entries."""
    peak = _reduced(g.PEAK, a, axes, True)
    marked = Mark.PEAK, a.size // peak.size, 0, 0
    is_tied = elementwise(g.EQUAL, BOOL, a, peak, p=marked) | np.isnan(a)
    shared = total(np.where(is_tied, a, 0.0), axes, True) / total(is_tied, axes, True)
    return _squeezed(elementwise(g.ATTACH, FLOAT64, peak, shared), axes, keepdims)


_reduction(np.min, np.amin)(lambda a, axes, keepdims: -_max(-a, axes, keepdims))


def _squeezed(result: Tensor, axes: Axes, keepdims: bool) -> Symbol:
    return result if keepdims else np.squeeze(result, axes)[()]


def _below_peak(a: Tensor, axes: Axes) -> tuple[RealArray, Tensor, Tensor, Tensor]:
    """Return the entries less their peak, the peak, where it is, and how often.

    A sole peak becomes a constant 0, as on the tape: that keeps the slope of a probability near 1.
    Tied ones are measured from a peak without a derivative, which cancels anyway. An infinite peak
    fails a guard, and is left to SciPy.
    """
    level = _reduced(g.PEAK, a, axes, True)
    a.owner.require_zero((level - level).run(), level.size)
    is_peak = elementwise(g.EQUAL, BOOL, a, level)
    count = _reduced(g.SUM, is_peak, axes, True)
    is_sole = is_peak & (count == 1.0)
    peak = elementwise(g.ATTACH, FLOAT64, level, total(np.where(is_sole, a, 0.0), axes, True))
    return np.where(is_sole, 0.0, a - peak), peak, is_peak, count


@_reduction(special.logsumexp)
def _logsumexp(a: Tensor, axes: Axes, keepdims: bool) -> Symbol:
    """Trace `logsumexp` as SciPy computes it, without the peak's 1, which would swamp the sum."""
    shifted, peak, is_peak, count = _below_peak(a, axes)
    rest = total(np.exp(shifted) - is_peak, axes, True)
    return _squeezed(np.log1p(rest + (count - 1.0)) + peak, axes, keepdims)


@_reduction(special.softmax)
def _softmax(a: Tensor, axes: Axes, keepdims: bool) -> RealArray:
    weights = np.exp(_below_peak(a, axes)[0])
    return weights / total(weights, axes, True)


@_reduction(special.log_softmax)
def _log_softmax(a: Tensor, axes: Axes, keepdims: bool) -> RealArray:
    shifted = _below_peak(a, axes)[0]
    return shifted - np.log(total(np.exp(shifted), axes, True))


@rule(np.linalg.norm)
def _norm(
    x: ArrayLike, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False
) -> Real | NotImplementedType:
    x = as_tensor(x)
    if ord is not None or x.dtype != FLOAT64 or not x.shape or np.size(axis) > 2:
        return NotImplemented
    squares = np.sum(np.square(x), axis, keepdims=keepdims)
    # The tape keeps the slopes right where the squares overflow or underflow.
    with x.owner.marking(Mark.NONE):
        is_lost = (squares < _TINY) & (np.sum(abs(x), axis, keepdims=keepdims) > 0.0)
        require_none(is_lost | (squares == np.inf))
    return _root(squares)


def _root(squares: Real) -> Real:
    """Return the square root, with every order of derivative 0 at the origin, as on the tape."""
    return np.sqrt(np.where(squares == 0.0, 0.0, squares))


@rule(np.std)
def _std(*args: object, **kwargs: object) -> Real | NotImplementedType:
    variance = RULES[np.var](*args, **kwargs)
    return variance if variance is NotImplemented else _root(variance)


def _scan(
    combine: Callable[[Any, Any], object],
    a: ArrayLike,
    axis: int | None = None,
    *more: object,
    **others: object,
) -> RealArray | NotImplementedType:
    """Trace a cumulative sum or product step by step, and decline a long one."""
    a = as_tensor(a) if axis is not None else as_tensor(a).reshape(-1)
    if not a.is_in_c_order():
        return NotImplemented
    if more or others or a.dtype != FLOAT64 or not a.size or a.shape[axis or 0] > _LONGEST_SCAN:
        return NotImplemented
    steps = itertools.accumulate(np.moveaxis(a, axis or 0, 0), combine)
    return np.moveaxis(as_tensor(list(steps)), 0, axis or 0).copy()


rule(np.cumsum)(partial(_scan, operator.add))
rule(np.cumprod)(partial(_scan, operator.mul))


@rule(np.prod)
def _prod(a: ArrayLike, axis: Any = None, *more: object, **others: object) -> RuleResult:
    scanned = (
        NotImplemented if type(axis) is tuple else _scan(operator.mul, a, axis, *more, **others)
    )
    return scanned if scanned is NotImplemented else np.moveaxis(scanned, axis or 0, 0)[-1].copy()


@rule(np.sort)
def _sort(a: Any, axis: int | None = -1, **options: Any) -> RealArray | NotImplementedType:
    """Trace a sort as a gather. Only finding the order is opaque, and that needs no tape."""
    a = as_tensor(a)
    if axis is None or not a.size or not a.is_in_c_order():
        return NotImplemented
    return np.take_along_axis(a, np.argsort(a, axis, **options), axis).copy()


def _along_first_axis(
    function: Function, a: ArrayLike, axis: Axis = 0, **options: object
) -> object:
    return NotImplemented if options.keys() - {"keepdims"} else function(a, axis, **options)


for _ufunc, _function in {np.add: np.sum, np.maximum: np.max, np.minimum: np.min}.items():
    rule(_ufunc.reduce)(partial(_along_first_axis, _function))
