"""Traces reads and writes of entries. Indices that vary become nodes, and so need no guard."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.stand_in import Index, RealArray, Shape
from flattape.replay.rules.moves import aliasing, stored_as
from flattape.replay.rules.ufuncs import BOOL, INT64, require_none
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import (
    Operand,
    RuleResult,
    as_tensor,
    concrete,
    elementwise,
    result_at,
    run_of,
    symbols_in,
    word_of,
)
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import apply, rule
from flattape.replay.symbols.tensor import GET_ITEM, SET_ITEM, Tensor, from_run
from flattape_kernels.cpu.replay import graph as g

_MOST_SELECTED = 64  # entries, up to which a store at an unknown index is a `where`


def _varies(part: object) -> bool:
    return any(not symbol.is_constant() for symbol in symbols_in([part]))


def _are_positions(parts: tuple[object, ...]) -> bool:
    """Say whether an index has only slices, integers and arrays of them, and one part varies."""
    if not _varies(parts):
        return False
    indices = [x for x in parts if type(x) is not slice and x is not None]
    if any(x is ... for x in indices):
        return False
    return all(x.dtype.kind in "iu" and x.size for x in map(as_tensor, indices))


def _positions(indices: Sequence[object], lengths: Shape) -> Any:
    """Return the flat positions of `indices` in axes of these lengths, guarded to be in range."""
    flat = None
    for index, length in zip(indices, lengths, strict=True):
        index = elementwise(g.INDEX, INT64, as_tensor(index), length)
        require_none(elementwise(g.LESS, BOOL, index, 0))
        if flat is not None:
            index = elementwise(g.ADD, INT64, elementwise(g.MULTIPLY, INT64, flat, length), index)
        flat = index
    return flat


@rule(GET_ITEM)
def get_item(a: Tensor, key: Index) -> Operand:
    """Trace `a[key]`: as a gather if the key has positions that vary, and otherwise on words."""
    parts = key if type(key) is tuple else (key,)
    new = sum(part is None for part in parts)
    for i in [i for i, part in enumerate(parts) if part is ...][:1]:
        if (skipped := a.ndim + new + 1 - len(parts)) > 0:
            parts = (*parts[:i], *[slice(None)] * skipped, *parts[i + 1 :])
    if not _are_positions(parts) or len(parts) > a.ndim + new or not a.size:
        return a.viewing(a.words()[concrete(key)])
    axes = [i for i, part in enumerate(parts) if type(part) is not slice and part is not None]
    is_view = len(axes) < a.ndim + new and all(
        parts[i].__class__ not in (np.ndarray, list) for i in axes
    )
    if is_view and (
        a.memory.is_written or (a.memory.start is None and a.is_constant())
    ):  # a work array
        return a.viewing(a.words()[concrete(key)])
    table = a
    if axes != list(range(len(parts))):
        table = a[tuple(slice(None) if i in axes else x for i, x in enumerate(parts))]
        table = np.moveaxis(table, axes, range(len(axes)))
    rest = table.shape[len(axes) :]
    if 0 in rest:
        return a.viewing(a.words()[concrete(key)])
    flat, trace = _positions([parts[i] for i in axes], table.shape[: len(axes)]), a.owner
    edges, width = (*run_of(trace, table), *run_of(trace, flat)), math.prod(rest)
    word = trace.add(g.GATHER, flat.size * width, edges, (width, 0, 0, 0))
    result = result_at(trace, word, a.dtype, flat.shape + rest)
    if is_view:
        a.memory.is_frozen = result.memory.is_frozen = True
    elif flat.shape and axes[0] and axes[-1] - axes[0] == len(axes) - 1:
        result = np.moveaxis(result, range(flat.ndim), range(axes[0], axes[0] + flat.ndim))
    return result


@aliasing(np.take)
def _take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, **options: object
) -> RuleResult:
    if options or not list(symbols_in([a, indices])) or as_tensor(indices).dtype.kind == "b":
        return NotImplemented
    a = as_tensor(a).reshape(-1) if axis is None else as_tensor(a)
    return a[(slice(None),) * range(a.ndim)[axis or 0] + (as_tensor(indices),)]


@aliasing(np.take_along_axis)
def _take_along_axis(arr: ArrayLike, indices: RealArray, axis: int | None = -1) -> RuleResult:
    if axis is None or type(arr) is not Tensor or np.ndim(indices) != arr.ndim:
        return NotImplemented
    key = list(np.indices(arr.shape, sparse=True))
    key[axis] = indices
    return arr[tuple(key)]


def _with_stored(array: RealArray, key: Index, value: ArrayLike) -> RealArray:
    """Return a copy of `array` with `value` stored at `key`. It runs as an opaque step."""
    array = array + np.zeros_like(value, shape=()) if array.dtype == FLOAT64 else array
    array = np.copy(array)
    array[key] = value
    return array


@rule(SET_ITEM)
def set_item(a: Tensor, key: Index, value: Any) -> None:
    """Trace `a[key] = value`. If the key varies, a `where` or an opaque step renews all of `a`."""
    value, parts = stored_as(a.dtype, value), key if type(key) is tuple else (key,)
    is_one = type(value) is not Tensor
    if _varies(key) and a.dtype in (FLOAT64, INT64, BOOL):
        if is_one and type(key) is Tensor and key.dtype == BOOL and key.shape == a.shape:
            key, value = ..., np.where(key, value, a)
        elif is_one and _is_one_entry(a, parts):
            is_chosen = np.arange(a.size).reshape(a.shape) == _positions(list(parts), a.shape)
            key, value = ..., np.where(is_chosen, value, a)
        elif _are_positions(parts) and any(type(x) is Tensor for x in parts):
            key, value = ..., apply(_with_stored, a, key, value)
    words = value.words() if type(value) is Tensor else word_of(a.owner, value)
    key = concrete(key)
    a.writable_words()[key] = words


def _is_one_entry(a: Tensor, parts: tuple[object, ...]) -> bool:
    """Say whether an index that varies picks one entry of an array that is small."""
    are_numbers = all(type(x) in (int, Scalar) for x in parts) and len(parts) == a.ndim
    return are_numbers and 0 < a.size <= _MOST_SELECTED and _are_positions(parts)


def _binned(values: Any, flat: Tensor | Scalar, size: int) -> Tensor:
    """Return `size` sums, to which a tensor's `values` are added at their `flat` positions."""
    trace = values.owner
    edges = *run_of(trace, values), *run_of(trace, flat)
    return from_run(trace, trace.add(g.SCATTER, size, edges, (1, 0, 0, 0)), FLOAT64, (size,))


def _with_applied(ufunc: np.ufunc, array: Any, key: Any, *operands: ArrayLike) -> RealArray:
    """Return a copy of `array` after `ufunc.at`. It runs as an opaque step."""
    array = _with_stored(array, ..., array + sum(np.zeros_like(x, shape=()) for x in operands))
    ufunc.at(array, key, *operands)
    return array


def at(ufunc: np.ufunc, a: Tensor, key: Index, *operands: ArrayLike) -> None:
    """Trace `ufunc.at`: as a scatter if it adds or subtracts floats, and else as an opaque step."""
    if ufunc not in (np.add, np.subtract) or a.dtype != FLOAT64:
        a[...] = apply(partial(_with_applied, ufunc), a, key, *operands)
    elif (flat := as_tensor(np.arange(a.size).reshape(a.shape))[key]).size:
        terms = np.broadcast_to(as_tensor(stored_as(FLOAT64, operands[0])), flat.shape)
        a[...] = ufunc(a, _binned(terms, flat, a.size).reshape(a.shape))
