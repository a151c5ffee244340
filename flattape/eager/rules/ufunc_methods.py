"""Writes `reduce`, `accumulate`, `reduceat` and `at` of any ufunc as loops over the ufunc."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.rules.reductions import given
from flattape.eager.rules.scatter import binned_sum, targets_of
from flattape.eager.values.array import wrap
from flattape.eager.values.dispatch import RULES, rule
from flattape.eager.values.operands import (
    Out,
    as_real,
    deliver,
    innermost,
    plain,
    require_float64,
    store,
    words_of,
)
from flattape.eager.values.stand_in import ArrayOperand, Axis, Index, Real, RealArray, RealScalar
from flattape.ops.table import BY_FUNCTION


def _reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: Axis = 0,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    where: ArrayLike = True,
    **start: RealScalar | None,
) -> Real:
    require_float64([array, out], dtype)
    array, initial = as_real(array), given(start.get("initial"), None)
    options = {"keepdims": keepdims, "where": plain(where)}
    if initial is not None:
        options["initial"] = plain(initial)
    expected = ufunc.reduce(plain(array), axis, **options)  # with NumPy's checks and warnings
    ndim = np.ndim(array)
    axes = normalize_axis_tuple(range(ndim) if axis is None or not ndim else axis, ndim)

    def in_rows(entries: Real) -> RealArray:
        moved = np.moveaxis(entries, axes, range(len(axes)))
        return np.reshape(moved, (-1, np.size(expected)))

    if not np.size(expected):
        return deliver(expected, out)
    rows, masks = in_rows(array), in_rows(np.broadcast_to(options["where"], np.shape(array)))
    result = ufunc.identity if initial is None else initial
    with np.errstate(all="ignore"):
        for row, mask in zip(rows, masks, strict=True):
            result = row if result is None else np.where(mask, ufunc(result, row), result)
    result = np.reshape(np.broadcast_to(as_real(result), np.size(expected)), np.shape(expected))
    return deliver(result.copy() if np.ndim(expected) else result[()], out)


def _accumulate(
    ufunc: np.ufunc,
    array: ArrayOperand,
    axis: int = 0,
    dtype: DTypeLike | None = None,
    out: Out = None,
) -> RealArray:
    require_float64([array, out], dtype)
    result = as_real(array).copy()
    ufunc.accumulate(plain(result), axis)  # NumPy's checks and warnings
    rows = np.moveaxis(result, axis or 0, 0)
    with np.errstate(all="ignore"):
        for i in range(1, len(rows)):
            rows[i] = ufunc(rows[i - 1], rows[i])
    return deliver(result, out)


def _reduceat(
    ufunc: np.ufunc,
    array: ArrayOperand,
    indices: Sequence[int] | np.ndarray,
    axis: int = 0,
    dtype: DTypeLike | None = None,
    out: Out = None,
) -> RealArray:
    require_float64([array, out], dtype)
    array = as_real(array)
    expected = ufunc.reduceat(plain(array), indices, axis)
    rows, starts = np.moveaxis(array, axis, 0), np.asarray(indices, np.intp)
    if not expected.size:
        return deliver(expected, out)
    if ufunc is np.add and rows.ndim == 1 and (np.diff(starts) > 0).all():
        bins = np.searchsorted(starts, np.arange(starts[0], len(rows)), "right") - 1
        compute = partial(np.add.reduceat, indices=starts - starts[0])
        return deliver(binned_sum(compute, rows[starts[0] :], bins), out)
    stops = np.maximum(np.append(starts[1:], len(rows)), starts + 1)
    parts = [
        ufunc.reduce(rows[start:stop]) if stop > start + 1 else rows[start]
        for start, stop in zip(starts, stops, strict=True)
    ]
    return deliver(np.moveaxis(np.stack(parts), 0, axis), out)


def _at(ufunc: np.ufunc, a: RealArray, indices: Index, *b: ArrayLike) -> None:
    """Apply `ufunc.at` in rounds, each with the next operand of every entry that still has one."""
    targets = targets_of(a, indices)
    operands = [np.ravel(np.broadcast_to(as_real(x), targets.shape)) for x in b]
    targets, waiting = targets.ravel(), np.arange(targets.size)
    result = wrap(innermost([a, *operands]), np.array(words_of(as_real(a)), order="C").ravel())
    while waiting.size:
        entries, first = np.unique(targets[waiting], return_index=True)
        result[entries] = ufunc(result[entries], *[x[waiting[first]] for x in operands])
        waiting = np.delete(waiting, first)
    store(a, ..., result.reshape(a.shape))


_METHODS: dict[str, Callable[..., object]] = {
    "reduce": _reduce,
    "accumulate": _accumulate,
    "reduceat": _reduceat,
}
for _ufunc in BY_FUNCTION:
    if type(_ufunc) is np.ufunc:
        for _name, _method in ({"at": _at} | (_METHODS if _ufunc.nin == 2 else {})).items():
            if (_ufunc, _name) not in RULES:  # `reductions` and `scatter` have quicker ones
                rule((_ufunc, _name))(partial(_method, _ufunc))
