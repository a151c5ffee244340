"""Writes NumPy functions in terms of others, so that they need no derivative rule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.rules.reductions import given
from flattape.eager.values.array import wrap
from flattape.eager.values.dispatch import rule
from flattape.eager.values.noticing import FINE_DIGITS, for_text
from flattape.eager.values.operands import (
    Out,
    as_real,
    deliver,
    innermost,
    plain,
    require_float64,
    shape_of,
)
from flattape.eager.values.stand_in import Axis, Real, RealArray, Words
from flattape.eager.values.traced import Traced
from flattape.registry import if_present


def _constant(a: object, value: Words) -> Real:
    """Wrap a result that has no derivative, so that traced values can still be stored in it."""
    return wrap(innermost([a]), value)


@rule(np.clip)
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: Any = None,
    **bounds: Any,
) -> Real:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    result: Any = as_real(a)
    # On a bound, `a` keeps the whole slope: code clips what rounding may have pushed outside.
    for bound, is_beyond in ((low, np.less), (high, np.greater)):
        if bound is not None:
            bound = as_real(bound)
            result = np.where(is_beyond(result, bound) | np.isnan(bound), bound, result)
    if out is not None or bounds or low is high is None:
        return np.positive(result, out, **bounds)
    return result if shape_of(result) else result[()]


@rule(np.round, np.around)
def around(a: ArrayLike, decimals: int = 0, out: Out = None) -> Real:
    is_fine = decimals >= FINE_DIGITS and isinstance(a, Traced)
    return deliver(_constant(a, np.round(for_text(a) if is_fine else plain(a), decimals)), out)


@rule(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, *args: ArrayLike | None, **kwargs: ArrayLike | None
) -> Real:
    result = as_real(x)
    largest = np.finfo(np.float64).max
    chosen = dict(zip(("nan", "posinf", "neginf"), args, strict=False)) | kwargs
    for name, test, default in (
        ("nan", np.isnan, 0.0),
        ("posinf", np.isposinf, largest),
        ("neginf", np.isneginf, -largest),
    ):
        result = np.where(test(x), default if chosen.get(name) is None else chosen[name], result)
    return deliver(result, None if copy else x) if shape_of(x) else result[()]


rule(*if_present("numpy.fix"))(lambda x, out=None: np.trunc(x, out=out))
rule(np.real, np.real_if_close)(lambda val, tol=None: val)
rule(np.imag)(lambda val: _constant(val, np.imag(val.plain())))
rule(np.angle)(lambda z, deg=False: _constant(z, np.angle(z.plain(), deg)))
rule(np.astype)(lambda x, dtype, copy=True: x.astype(dtype, copy=copy))
rule(np.vdot)(lambda a, b: np.dot(np.ravel(as_real(a)), np.ravel(as_real(b))))


@rule(np.outer)
def outer(a: ArrayLike, b: ArrayLike, out: Out = None) -> RealArray:
    return deliver(np.multiply.outer(np.ravel(as_real(a)), np.ravel(as_real(b))), out)


@rule(np.inner)
def inner(a: ArrayLike, b: ArrayLike) -> Real:
    b = as_real(b)
    return np.dot(a, np.swapaxes(b, -1, -2) if len(shape_of(b)) > 1 and np.ndim(a) else b)


@rule(np.trace)
def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Real:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype, out)


@rule(np.diff)
def diff(
    a: Any,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> ArrayLike:
    if n <= 0 or not np.ndim(a):
        np.diff(plain(a), n, axis)  # NumPy's own checks
        return a
    edge = list(np.shape(a))
    edge[axis] = 1
    parts = [as_real(part) for part in (prepend, a, append) if part is not None]
    a = np.concatenate([x if shape_of(x) else np.broadcast_to(x, edge) for x in parts], axis)
    before = (slice(None),) * (axis % a.ndim)
    for _ in range(n):
        a = a[(*before, slice(1, None))] - a[(*before, slice(-1))]
    return a


def _cumulative(
    scan: Callable[..., RealArray],
    first: float,
    x: ArrayLike,
    axis: int | None = None,
    include_initial: bool = False,
    **options: Any,
) -> RealArray:
    if axis is None and np.ndim(x) > 1:
        raise ValueError("For arrays which have more than one dimension axis is required.")
    out = options.pop("out", None)
    result = scan(np.atleast_1d(x), axis, **options)
    return deliver(np.insert(result, 0, first, axis) if include_initial else result, out)


rule(np.cumulative_sum)(partial(_cumulative, np.cumsum, 0.0))
rule(np.cumulative_prod)(partial(_cumulative, np.cumprod, 1.0))


@rule(np.var)
def var(
    a: Real,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Real:
    require_float64([a, out, mean], dtype)
    keepdims, where = given(keepdims, False), given(where, True)
    mean, correction = given(mean, None), given(correction, None)
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    centre = np.mean(a, axis, keepdims=True, where=where) if mean is None else mean
    squares = np.sum(np.square(np.subtract(a, centre)), axis, keepdims=keepdims, where=where)
    if where is True:
        count: int | np.ndarray = np.size(a) // max(math.prod(shape_of(squares)), 1)
    else:
        count = np.sum(np.broadcast_to(where, np.shape(a)), axis, keepdims=keepdims)
    freedom = np.maximum(count - (ddof if correction is None else correction), 0)
    return deliver(squares / freedom, out)


@rule(np.std)
def std(
    a: Real,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    *args: Any,
    **kw: Any,
) -> Real:
    return deliver(np.sqrt(var(a, axis, dtype, None, *args, **kw)), out)
