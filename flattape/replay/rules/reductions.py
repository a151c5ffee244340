"""Reductions of symbols, all written with the machine's SUM and PEAK."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import special

from flattape.replay.rules.ufuncs import BOOL, INT64, require_none, truth
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import (
    as_tensor,
    broadcast,
    concrete,
    elementwise,
    result_at,
)
from flattape.replay.symbols.symbol import RULES, rule
from flattape.replay.symbols.tensor import Tensor, laid_out_like
from flattape_kernels.cpu.replay import graph as g

_TINY, _LONGEST_SCAN = 1e-290, 256
Axes = tuple[int, ...]


def _reduced(code: Any, a: Tensor, axes: Axes, keepdims: bool, dtype: np.dtype = FLOAT64) -> Any:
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


def _reduction(*functions: Any, of: tuple[np.dtype, ...] = (FLOAT64,)) -> Callable[..., Any]:
    """Register a rule that takes a tensor with entries, its axes and `keepdims`."""

    def register(reduce: Callable[[Tensor, Axes, bool], Any]) -> Any:
        def call(a: Any, axis: Any = None, *more: Any, keepdims: Any = False, **others: Any) -> Any:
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
def _mean(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    return total(a, axes, keepdims) / math.prod(a.shape[i] for i in axes)


@_reduction(np.any, of=())
def _any(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    return total(truth(a), axes, keepdims) > 0


@_reduction(np.all, of=())
def _all(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    return total(np.logical_not(a), axes, keepdims) == 0


@_reduction(np.max, np.amax)
def _max(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    """Tied entries share one unit of slope."""
    peak = _reduced(g.PEAK, a, axes, True)
    is_tied = (a == peak) | np.isnan(a)
    shared = total(np.where(is_tied, a, 0.0), axes, True) / total(is_tied, axes, True)
    return _squeezed(elementwise(g.ATTACH, FLOAT64, peak, shared), axes, keepdims)


_reduction(np.min, np.amin)(lambda a, axes, keepdims: -_max(-a, axes, keepdims))


def _squeezed(result: Any, axes: Axes, keepdims: bool) -> Any:
    return result if keepdims else np.squeeze(result, axes)[()]


def _below_peak(a: Tensor, axes: Axes) -> tuple[Any, Any, Any, Any]:
    """The entries less their peak, the peak, where it is, and how often. SciPy gets infinite ones.

    A sole peak becomes a constant 0, as on the tape: that keeps the slope of a probability near 1.
    Tied ones are measured from a peak without a derivative, which cancels anyway.
    """
    level = _reduced(g.PEAK, a, axes, True)
    a.owner.require_zero((level - level).run(), level.size)
    is_peak = a == level
    count = _reduced(g.SUM, is_peak, axes, True)
    is_sole = is_peak & (count == 1.0)
    peak = elementwise(g.ATTACH, FLOAT64, level, total(np.where(is_sole, a, 0.0), axes, True))
    return np.where(is_sole, 0.0, a - peak), peak, is_peak, count


@_reduction(special.logsumexp)
def _logsumexp(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    """As in SciPy, the peak's own 1 is kept out of the sum, which would round the rest away."""
    shifted, peak, is_peak, count = _below_peak(a, axes)
    rest = total(np.exp(shifted) - is_peak, axes, True)
    return _squeezed(np.log1p(rest + (count - 1.0)) + peak, axes, keepdims)


@_reduction(special.softmax)
def _softmax(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    weights = np.exp(_below_peak(a, axes)[0])
    return weights / total(weights, axes, True)


@_reduction(special.log_softmax)
def _log_softmax(a: Tensor, axes: Axes, keepdims: bool) -> Any:
    shifted = _below_peak(a, axes)[0]
    return shifted - np.log(total(np.exp(shifted), axes, True))


@rule(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_tensor(x)
    if ord is not None or x.dtype != FLOAT64 or not x.shape or np.size(axis) > 2:
        return NotImplemented
    squares = np.sum(np.square(x), axis, keepdims=keepdims)
    # The tape keeps the slopes right where the squares overflow or underflow.
    is_lost = (squares < _TINY) & (np.sum(abs(x), axis, keepdims=keepdims) > 0.0)
    require_none(is_lost | (squares == np.inf))
    return _root(squares)


def _root(squares: Any) -> Any:
    """As on the tape, every order of derivative is 0 at the origin."""
    return np.sqrt(np.where(squares == 0.0, 0.0, squares))


@rule(np.std)
def _std(*args: Any, **kwargs: Any) -> Any:
    variance = RULES[np.var](*args, **kwargs)
    return variance if variance is NotImplemented else _root(variance)


def _scan(combine: Any, a: Any, axis: Any = None, *more: Any, **others: Any) -> Any:
    """A short one, step by step."""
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
def _prod(a: Any, axis: Any = None, *more: Any, **others: Any) -> Any:
    scanned = (
        NotImplemented if type(axis) is tuple else _scan(operator.mul, a, axis, *more, **others)
    )
    return scanned if scanned is NotImplemented else np.moveaxis(scanned, axis or 0, 0)[-1].copy()


@rule(np.sort)
def _sort(a: Any, axis: Any = -1, **options: Any) -> Any:
    """Only the order is opaque, and that needs no tape."""
    a = as_tensor(a)
    if axis is None or not a.size or not a.is_in_c_order():
        return NotImplemented
    return np.take_along_axis(a, np.argsort(a, axis, **options), axis).copy()


def _along_first_axis(function: Any, a: Any, axis: Any = 0, **options: Any) -> Any:
    return NotImplemented if options.keys() - {"keepdims"} else function(a, axis, **options)


for _ufunc, _function in {np.add: np.sum, np.maximum: np.max, np.minimum: np.min}.items():
    rule(_ufunc.reduce)(partial(_along_first_axis, _function))
