"""Functions that only move entries. NumPy runs them on words, and nothing goes on the tape.

A function belongs here only if it never computes with its data, compares it or changes its type.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from flattape.eager.array import Array, wrap
from flattape.eager.dispatch import NO_RULE, RULES, rule
from flattape.eager.operands import (
    as_real,
    deliver,
    innermost,
    plain,
    require_float64,
    store,
    traced_within,
    words_of,
)
from flattape.eager.traced import Traced
from flattape.tape.recording import Recording

# The data is the first argument.
_OF_ONE = (
    "array_split broadcast_to copy delete diag diagflat diagonal dsplit expand_dims flip "
    "fliplr flipud hsplit matrix_transpose moveaxis ravel repeat reshape resize roll rollaxis "
    "rot90 split squeeze swapaxes take take_along_axis tile transpose tril triu unstack vsplit"
)
# The first argument is a sequence of data.
_JOINS = "column_stack concatenate dstack hstack stack vstack"
# Other places of the data, by position.
_POSITIONS = {"append": (0, 1), "compress": (1,), "insert": (0, 2)}
_MOVING_PADS = ("constant", "edge", "reflect", "symmetric", "wrap")


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # older NumPy has no signature for concatenate
        return ["arrays", "axis", "out"]


def _wrap_all(recording: Recording | None, result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(wrap(recording, part) for part in result)
    return wrap(recording, result)


def _move(function: Any, positions: Sequence[Any], joins: bool, *args: Any, **kwargs: Any) -> Any:
    names = _parameters(function)
    if "out" in names[: len(args)]:
        at = names.index("out")
        args, kwargs = args[:at], kwargs | dict(zip(names[at:], args[at:], strict=False))
    out = kwargs.pop("out", None)
    require_float64([args, list(kwargs.values())], kwargs.pop("dtype", None))
    rest: dict[Any, Any] = dict(enumerate(args)) | kwargs
    keys = [position if position in rest else names[position] for position in positions]
    data = [as_real(item) for item in (rest[keys[0]] if joins else [rest[key] for key in keys])]
    recording = innermost(data)
    words = [words_of(item) for item in data]
    rest = {key: value if key in keys else plain(value) for key, value in rest.items()}
    rest.update(zip(keys, [words] if joins else words, strict=True))
    result = function(*[rest.pop(i) for i in range(len(args))], **rest)
    return deliver(_wrap_all(recording, result), out)


for _name in [*_OF_ONE.split(), *_JOINS.split(), *_POSITIONS]:
    _function = getattr(np, _name)
    rule(_function)(partial(_move, _function, _POSITIONS.get(_name, (0,)), _name in _JOINS.split()))


_WINDOWS = np.lib.stride_tricks.sliding_window_view
rule(_WINDOWS)(partial(_move, _WINDOWS, (0,), False))


@rule(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    operands = [as_real(choice) for choice in choices]
    chosen = np.choose(plain(a), [words_of(x) for x in operands], mode=mode)
    return deliver(wrap(innermost(operands), chosen), out)


def _scatter(function: Any, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> None:
    """`function(target, where, values, ...)`. Run on positions, it says what goes where."""
    target, where, values = *args[:3], *(kwargs.pop(name) for name in names[len(args) :])
    values, source = as_real(values), np.full(target.shape, -1)
    positions = np.arange(np.size(values)).reshape(np.shape(values))
    function(source, plain(where), positions, *args[3:], **kwargs)
    store(target, source >= 0, np.ravel(values)[source[source >= 0]])


rule(np.put)(partial(_scatter, np.put, ("a", "ind", "v")))
rule(np.place)(partial(_scatter, np.place, ("arr", "mask", "vals")))
rule(np.putmask)(partial(_scatter, np.putmask, ("a", "mask", "values")))
rule(np.put_along_axis)(partial(_scatter, np.put_along_axis, ("arr", "indices", "values")))


@rule(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if mode not in _MOVING_PADS or options.get("reflect_type") == "odd":
        return RULES[NO_RULE](np.pad, array, pad_width, mode, **options)
    data = ["array", *options.keys() & {"constant_values"}]
    return _move(np.pad, data, False, array=array, pad_width=pad_width, mode=mode, **options)


@rule(np.where)
def where(condition: Any, *choices: Any) -> Any:
    operands = [as_real(choice) for choice in choices]
    recording = innermost(operands)
    if recording is None:
        return np.where(plain(condition), *choices)
    return wrap(recording, np.where(plain(condition), *map(words_of, operands)))


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    results = [_move(function, (0,), False, array) for array in arrays]
    return results[0] if len(results) == 1 else tuple(results)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    rule(_function)(partial(_each, _function))


@rule(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(array, shape) for array in arrays)


@rule(np.block)
def block(arrays: Any) -> Any:
    def as_words(item: Any) -> Any:
        return [as_words(part) for part in item] if type(item) is list else words_of(as_real(item))

    return wrap(innermost(traced_within([arrays])), np.block(as_words(arrays)))


@rule(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, **options: Any) -> Any:
    places = np.meshgrid(*[np.arange(np.size(x)) for x in xi], **options)
    return tuple(np.ravel(x)[place] for x, place in zip(xi, places, strict=True))


@rule(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if dst.dtype != np.float64:
        np.copyto(np.empty((), dst.dtype), np.float64(0.0), casting)  # NumPy's own check
    store(dst, ..., src if where is True else np.where(where, src, dst))


@rule(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, *args: Any, **kwargs: Any) -> None:
    source = np.full(a.shape, -1)
    np.fill_diagonal(source, np.arange(np.size(val)), *args, **kwargs)
    store(a, source >= 0, np.ravel(as_real(val))[source[source >= 0]])


@rule(np.sort)
def sort(a: Any, axis: int | None = -1, *args: Any, **kwargs: Any) -> Any:
    """Sorting words would erase them, so sort the values and take the words in that order."""
    return _reordered(a, np.argsort(a.plain(), axis, *args, **kwargs), axis)


@rule(np.partition)
def partition(a: Any, kth: Any, axis: int | None = -1, *args: Any, **kwargs: Any) -> Any:
    """`argpartition` may choose another order than `partition`, so match the two by rank."""
    wanted = np.partition(a.plain(), kth, axis, *args, **kwargs)
    ranks = np.argsort(np.argsort(wanted, axis, kind="stable"), axis)
    order = np.take_along_axis(np.argsort(a.plain(), axis, kind="stable"), ranks, axis)
    return _reordered(a, order, axis)


def _reordered(a: Any, order: np.ndarray, axis: int | None) -> Any:
    result = np.ravel(a).copy() if axis is None else a.copy("K")
    result[...] = np.take_along_axis(a, order, axis)
    return result


@rule(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    template = a
    if isinstance(a, Traced):
        a.recording.check_live()
        template = a.words if type(a) is Array and not a.start else np.empty(a.shape)
    array = np.empty_like(template, dtype, *args, **kwargs)
    if array.dtype == np.float64:
        array = wrap(innermost([a, as_real(fill_value)]), array)
    store(array, ..., fill_value)
    return array


rule(np.zeros_like)(lambda a, *args, **kwargs: full_like(a, 0, *args, **kwargs))
rule(np.empty_like)(lambda prototype, *args, **kwargs: full_like(prototype, 0, *args, **kwargs))
rule(np.ones_like)(lambda a, *args, **kwargs: full_like(a, 1, *args, **kwargs))
