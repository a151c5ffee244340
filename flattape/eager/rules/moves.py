"""Runs the functions that only move entries on words, so that nothing goes on the tape.

A function belongs here only if it never computes with its data, compares it or changes its type.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.rules.ties import note_neighbours, note_order, note_zeros
from flattape.eager.values.array import SET_FLAT, Array, wrap
from flattape.eager.values.dispatch import NO_RULE, RULES, rule
from flattape.eager.values.operands import (
    Out,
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
from flattape.eager.values.stand_in import Casting, Real, RealArray
from flattape.eager.values.traced import Traced
from flattape.registry import if_present
from flattape.tape.recording import Recording
from flattape.tape.ties import TieType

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
def _parameters(function: Callable[..., object]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # older NumPy has no signature for concatenate
        return ["arrays", "axis", "out"]


def _wrap_all(recording: Recording | None, result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(wrap(recording, part) for part in result)
    return wrap(recording, result)


def _move(
    function: Callable[..., object],
    positions: Sequence[Any],
    joins: bool,
    *args: object,
    **kwargs: Any,
) -> Any:
    """Call `function` with words for the data at `positions`, which are numbers or names.

    If it `joins`, the one such argument is a sequence of data.
    """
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
    _positions, _joins = _POSITIONS.get(_name, (0,)), _name in JOINS.split()
    for _function in if_present(f"numpy.{_name}"):
        rule(_function)(partial(_move, _function, _positions, _joins))


WINDOWS = np.lib.stride_tricks.sliding_window_view
rule(WINDOWS)(partial(_move, WINDOWS, (0,), False))


@rule(np.choose)
def choose(
    a: ArrayLike,
    choices: Iterable[ArrayLike],
    out: Out = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> Real:
    operands = [as_real(choice) for choice in choices]
    chosen = np.choose(plain(a), [words_of(x) for x in operands], mode=mode)
    return deliver(wrap(innermost(operands), chosen), out)


def _scatter(
    place: Callable[[np.ndarray, np.ndarray], object], target: RealArray, values: ArrayLike
) -> None:
    """Do `place(target, values)`, by running it on positions to learn what goes where."""
    values, source = as_real(values), np.full(target.shape, -1)
    place(source, np.arange(np.size(values)).reshape(np.shape(values)))
    store(target, source >= 0, np.ravel(values)[source[source >= 0]])


def _put(
    function: Callable[..., None], names: tuple[str, ...], /, *args: Any, **kwargs: Any
) -> None:
    """Run a function that writes values into an array.

    `names` are its parameters for the target, for any indices or mask, and for the values.
    """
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
def pad(
    array: ArrayLike,
    pad_width: object,
    mode: str | Callable[..., object] = "constant",
    **options: object,
) -> RealArray:
    if mode not in MOVING_PADS or options.get("reflect_type") == "odd":
        return RULES[NO_RULE](np.pad, array, pad_width, mode, **options)
    data = ["array", *options.keys() & {"constant_values"}]
    return _move(np.pad, data, False, array=array, pad_width=pad_width, mode=mode, **options)


@rule(np.where)
def where(condition: ArrayLike, *choices: ArrayLike) -> RealArray | tuple[np.ndarray, ...]:
    note_zeros(condition)
    operands = [as_real(choice) for choice in choices]
    recording = innermost(operands)
    if recording is None:
        return np.where(plain(condition), *choices)
    return wrap(recording, np.where(plain(condition), *map(words_of, operands)))


def _is_passive(operand: object) -> bool:
    """Say whether `operand` has nothing traced, and so keeps its type, which an index needs."""
    return not holds_traced(operand)


def _of_several(
    function: Callable[..., Any], *arrays: ArrayLike, **options: object
) -> Sequence[RealArray]:
    """Run a function that gives a view or a copy of each of its arguments."""
    operands = [x if _is_passive(x) else as_real(x) for x in arrays]
    results = function(*map(words_of, operands), **options)
    return type(results)(
        wrap(innermost([x]), result) if isinstance(x, Traced) else result
        for x, result in zip(operands, results, strict=True)
    )


def _broadcast_arrays(*arrays: ArrayLike, subok: bool = False) -> tuple[np.ndarray, ...]:
    """Broadcast as NumPy does, but with results that do not warn when asked if writeable."""
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(
        np.asarray(x) if np.shape(x) == shape else np.broadcast_to(x, shape) for x in arrays
    )


rule(np.broadcast_arrays)(partial(_of_several, _broadcast_arrays))
rule(np.meshgrid)(partial(_of_several, np.meshgrid))


def _each(
    function: Callable[..., np.ndarray], *arrays: ArrayLike
) -> RealArray | tuple[RealArray, ...]:
    results = [function(x) if _is_passive(x) else _move(function, (0,), False, x) for x in arrays]
    return results[0] if len(results) == 1 else tuple(results)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    rule(_function)(partial(_each, _function))


@rule(np.block)
def block(arrays: object) -> RealArray:
    def as_words(item: object) -> Any:
        return [as_words(part) for part in item] if type(item) is list else words_of(as_real(item))

    return wrap(innermost(traced_within([arrays])), np.block(as_words(arrays)))


@rule(np.copyto)
def copyto(
    dst: RealArray, src: ArrayLike, casting: Casting = "same_kind", where: ArrayLike = True
) -> None:
    if dst.dtype != np.float64:
        np.copyto(np.empty((), dst.dtype), np.float64(0.0), casting)  # NumPy's own check
    store(dst, ..., src if where is True else np.where(where, src, dst))


@rule(np.unique)
def unique(
    ar: ArrayLike, return_index: bool = False, *args: Any, **options: Any
) -> RealArray | tuple[RealArray, ...]:
    ar = as_real(ar)
    if isinstance(ar, Traced):
        note_order(TieType.EQUALITY, ar, None)
    _, first, *others = np.unique(plain(ar), True, *args, **options)
    values = np.take(ar, first, args[2] if len(args) > 2 else options.get("axis"))
    results = (values, *[first] * bool(return_index), *others)
    return results if len(results) > 1 else values


@rule(np.sort)
def sort(a: Traced, axis: int | None = -1, *args: Any, **kwargs: Any) -> RealArray:
    """Sort the values and take the words in that order, since sorting words would erase them."""
    return _reordered(a, np.argsort(a.plain(), axis, *args, **kwargs), axis)


@rule(np.partition)
def partition(
    a: Traced,
    kth: int | Sequence[int] | np.ndarray,
    axis: int | None = -1,
    *args: Any,
    **kwargs: Any,
) -> RealArray:
    """Take the words in `partition`'s order, by rank, since `argpartition` may choose another."""
    expected = np.partition(a.plain(), kth, axis, *args, **kwargs)
    ranks = np.argsort(np.argsort(expected, axis, kind="stable"), axis)
    order = np.take_along_axis(np.argsort(a.plain(), axis, kind="stable"), ranks, axis)
    return _reordered(a, order, axis)


def _reordered(a: Traced, order: np.ndarray, axis: int | None) -> RealArray:
    if axis is None:
        result, axis = np.ravel(a)[order], 0
    else:
        result = a.copy("K")
        result[...] = np.take_along_axis(a, order, axis)
    note_neighbours(TieType.BRANCH, np.moveaxis(result, axis, -1))
    return result


@rule(np.full_like)
def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike | None = None, *args: Any, **kwargs: Any
) -> RealArray:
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
