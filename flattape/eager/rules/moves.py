"""Functions that only move entries. NumPy runs them on words, and nothing goes on the tape.

A function belongs here only if it never computes with its data, compares it or changes its type.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from flattape.eager.values.array import SET_FLAT, Array, wrap
from flattape.eager.values.dispatch import NO_RULE, RULES, rule
from flattape.eager.values.operands import (
    as_real,
    check_holds_floats,
    deliver,
    holds_traced,
    innermost,
    plain,
    require_float64,
    store,
    traced_within,
    words_of,
)
from flattape.eager.values.traced import Traced
from flattape.tape.recording import Recording

# The data is the first argument.
OF_ONE = (
    "array_split broadcast_to copy delete diag diagflat diagonal dsplit expand_dims flip "
    "fliplr flipud hsplit matrix_transpose moveaxis ravel repeat reshape resize roll rollaxis "
    "rot90 split squeeze swapaxes take take_along_axis tile transpose tril triu unstack vsplit"
)
# The first argument is a sequence of data.
JOINS = "column_stack concatenate dstack hstack stack vstack"
# Other places of the data, by position.
_POSITIONS = {"append": (0, 1), "compress": (1,), "insert": (0, 2)}
MOVING_PADS = ("constant", "edge", "reflect", "symmetric", "wrap")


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
    if function in (np.insert, np.pad) and len(keys) > 1:
        check_holds_floats(rest[keys[0]], rest[keys[1]])
    data = [as_real(item) for item in (rest[keys[0]] if joins else [rest[key] for key in keys])]
    recording = innermost(data)
    words = [words_of(item) for item in data]
    rest = {key: value if key in keys else plain(value) for key, value in rest.items()}
    rest.update(zip(keys, [words] if joins else words, strict=True))
    result = function(*[rest.pop(i) for i in range(len(args))], **rest)
    return deliver(_wrap_all(recording, result), out)


for _name in [*OF_ONE.split(), *JOINS.split(), *_POSITIONS]:
    _function = getattr(np, _name)
    rule(_function)(partial(_move, _function, _POSITIONS.get(_name, (0,)), _name in JOINS.split()))


WINDOWS = np.lib.stride_tricks.sliding_window_view
rule(WINDOWS)(partial(_move, WINDOWS, (0,), False))


@rule(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    operands = [as_real(choice) for choice in choices]
    chosen = np.choose(plain(a), [words_of(x) for x in operands], mode=mode)
    return deliver(wrap(innermost(operands), chosen), out)


def _scatter(place: Callable[[np.ndarray, np.ndarray], Any], target: Any, values: Any) -> None:
    """`place(target, values)`. Run on positions, it says what goes where."""
    values, source = as_real(values), np.full(target.shape, -1)
    place(source, np.arange(np.size(values)).reshape(np.shape(values)))
    store(target, source >= 0, np.ravel(values)[source[source >= 0]])


def _put(function: Any, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> None:
    """`names` are those of the target, of any indices or mask, and of the values."""
    count = len(names)
    target, *where, values = *args[:count], *(kwargs.pop(name) for name in names[len(args) :])
    _scatter(lambda a, b: function(a, *plain(where), b, *args[count:], **kwargs), target, values)


rule(np.put)(partial(_put, np.put, ("a", "ind", "v")))
rule(np.place)(partial(_put, np.place, ("arr", "mask", "vals")))
rule(np.putmask)(partial(_put, np.putmask, ("a", "mask", "values")))
rule(np.put_along_axis)(partial(_put, np.put_along_axis, ("arr", "indices", "values")))
rule(np.fill_diagonal)(partial(_put, np.fill_diagonal, ("a", "val")))
rule(SET_FLAT)(lambda a, key, values: _scatter(lambda a, b: a.flat.__setitem__(key, b), a, values))


@rule(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if mode not in MOVING_PADS or options.get("reflect_type") == "odd":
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


def _is_passive(operand: Any) -> bool:
    """If so, it keeps its type, which may be that of an index."""
    return not holds_traced(operand)


def _of_several(function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """A function that gives a view or a copy of each of its arguments."""
    operands = [x if _is_passive(x) else as_real(x) for x in arrays]
    results = function(*map(words_of, operands), **options)
    return type(results)(
        wrap(innermost([x]), result) if isinstance(x, Traced) else result
        for x, result in zip(operands, results, strict=True)
    )


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[np.ndarray, ...]:
    """NumPy's own results warn when asked if they are writeable."""
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(
        np.asarray(x) if np.shape(x) == shape else np.broadcast_to(x, shape) for x in arrays
    )


rule(np.broadcast_arrays)(partial(_of_several, _broadcast_arrays))
rule(np.meshgrid)(partial(_of_several, np.meshgrid))


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    results = [function(x) if _is_passive(x) else _move(function, (0,), False, x) for x in arrays]
    return results[0] if len(results) == 1 else tuple(results)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    rule(_function)(partial(_each, _function))


@rule(np.block)
def block(arrays: Any) -> Any:
    def as_words(item: Any) -> Any:
        return [as_words(part) for part in item] if type(item) is list else words_of(as_real(item))

    return wrap(innermost(traced_within([arrays])), np.block(as_words(arrays)))


@rule(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if dst.dtype != np.float64:
        np.copyto(np.empty((), dst.dtype), np.float64(0.0), casting)  # NumPy's own check
    store(dst, ..., src if where is True else np.where(where, src, dst))


@rule(np.unique)
def unique(ar: Any, return_index: bool = False, *args: Any, **options: Any) -> Any:
    ar = as_real(ar)
    _, first, *others = np.unique(plain(ar), True, *args, **options)
    values = np.take(ar, first, args[2] if len(args) > 2 else options.get("axis"))
    results = (values, *[first] * bool(return_index), *others)
    return results if len(results) > 1 else values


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
    if axis is None:
        return np.ravel(a)[order]
    result = a.copy("K")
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
