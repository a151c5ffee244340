"""Traces the functions that only move entries or convert them. NumPy runs them on words."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.rules import moves
from flattape.eager.values.stand_in import RealArray, ShapeLike
from flattape.registry import if_present
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.forms import FLOAT64, NUMBERS
from flattape.replay.symbols.operands import (
    Operand,
    RuleResult,
    as_operand,
    as_tensor,
    concrete,
    current_trace,
    symbols_in,
)
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import RULES, Function, apply, rule
from flattape.replay.symbols.tensor import Tensor, from_run, from_values, from_words
from flattape.replay.symbols.trace import NODE
from flattape_kernels.cpu.replay import graph as g

_Rule = TypeVar("_Rule", bound=Function)

# The functions whose rules also take constants, since they alias an argument or write to one.
ALIASING: set[Function] = set()


def aliasing(*functions: Function) -> Callable[[_Rule], _Rule]:
    """Return a decorator that registers a rule, which is used even if no argument varies."""
    ALIASING.update(functions)
    return rule(*functions)


def _is_numeric(value: object) -> bool:
    """Say whether a value is a symbol, or a list or tuple that holds one."""
    return next(symbols_in([value]), None) is not None


def _of_one(function: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Run a function that moves the entries of its first argument on that argument's words."""
    if not args or not _is_numeric(args[0]):
        return NotImplemented
    if (
        type(args[0]) is Scalar
        and function in (np.transpose, np.real, np.squeeze)
        and not any(args[1:])
    ):
        return args[0]
    a = as_tensor(args[0])
    moved = function(a.words(), *concrete(args[1:]), **{k: concrete(x) for k, x in kwargs.items()})
    if type(moved) in (list, tuple):
        return type(moved)(map(a.viewing, moved))
    return a if moved is a.words() else a.viewing(moved)


def _end_to_end(tensors: list[Tensor]) -> list[Tensor]:
    """Concatenate like runs without writing out their words. Return the result in a list, or []."""
    first, size = tensors[0], tensors[0].size
    edges: list[int] = []
    for tensor in tensors:
        run = tensor.run()
        if not run or tensor.shape != first.shape or tensor.dtype is not first.dtype:
            return []
        edges += run, size
    if size < 2 or len(tensors) < 2 or all(run < NODE for run in edges[::2]):
        return []
    trace, total = first.owner, size * len(tensors)
    word = trace.add(g.COPY, total, (trace.add(g.VIEW, total, edges, (1, 0, 0, 0)), total))
    return [from_run(trace, word, first.dtype, (first.shape[0] * len(tensors), *first.shape[1:]))]


def _join(
    function: Callable[..., np.ndarray],
    arrays: Iterable[ArrayLike],
    *args: object,
    **kwargs: object,
) -> RuleResult:
    if len(args) > 1 or kwargs.keys() - {"axis"}:
        return NotImplemented
    tensors = [as_tensor(x) for x in arrays]
    if function is np.concatenate and not (args or kwargs) and (joined := _end_to_end(tensors)):
        return joined[0]
    words = function([x.words() for x in tensors], *args, **kwargs)
    return from_words(current_trace(), words, np.result_type(*{x.dtype for x in tensors}))


for _name in [*moves.OF_ONE.split(), "real"]:
    if _name not in ("take", "take_along_axis"):  # their indices may be symbols: see `indexing`
        for _function in if_present(f"numpy.{_name}"):
            aliasing(_function)(partial(_of_one, _function))
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    aliasing(_function)(
        lambda *arrays, f=_function: (
            _of_one(f, *arrays) if len(arrays) == 1 else tuple(map(f, arrays))
        )
    )
aliasing(moves.WINDOWS)(partial(_of_one, moves.WINDOWS))
for _name in moves.JOINS.split():
    rule(getattr(np, _name))(partial(_join, getattr(np, _name)))


@rule(np.append)
def _append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> RuleResult:
    return _join(np.concatenate, [arr, values], axis)


@rule(np.pad)
def _pad(
    array: ArrayLike, pad_width: ArrayLike, mode: str | Function = "constant", **options: object
) -> object:
    if options or mode not in moves.MOVING_PADS:
        return NotImplemented
    return _of_one(np.pad, array, pad_width, mode)  # the word 0 is the constant 0


@aliasing(np.broadcast_arrays)
def _broadcast_arrays(*arrays: ArrayLike) -> tuple[RealArray, ...]:
    shape = np.broadcast_shapes(*[as_tensor(x).shape for x in arrays])
    return tuple(
        x if x.shape == shape else np.broadcast_to(x, shape) for x in map(as_tensor, arrays)
    )


def _cast(array: RealArray | np.generic, dtype: np.dtype) -> object:
    return array.astype(dtype)


@aliasing(np.astype)
def astype(x: Any, dtype: DTypeLike, copy: bool = True) -> Any:
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x.copy("K") if copy else x
    if dtype.type not in NUMBERS or not np.can_cast(x.dtype, dtype):
        return apply(_cast, x, dtype)
    if type(x) is Scalar:
        return x.as_class(dtype.type)
    return from_words(x.owner, x.words().copy("K"), dtype)


def stored_as(dtype: np.dtype, value: Any) -> Any:
    """Convert a value as a store in an array of `dtype` would. Refuse to round one that varies."""
    if not _is_numeric(value):
        return as_operand(np.array(value, dtype)[()])
    value = as_operand(value)
    is_rounded = value.dtype.kind == "f" and dtype not in (FLOAT64, value.dtype, bool)
    if is_rounded and not value.is_constant():
        raise Unreplayable(f"It stores a traced value as {dtype}.")
    return astype(value, dtype, copy=False)


def _convert(
    function: Function,
    source: object = None,
    dtype: DTypeLike | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Trace `np.array` or one of its relatives."""
    if not _is_numeric(source):
        return NotImplemented
    tensor = as_tensor(source)
    if dtype is not None:
        tensor = stored_as(np.dtype(dtype), tensor)
    if function is np.asarray and not (args or kwargs):
        return tensor
    return _of_one(function, tensor, None, *args, **kwargs)


for _function in (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray):
    aliasing(_function)(partial(_convert, _function))


@rule(np.float64)
def _float64(value: ArrayLike) -> Operand:
    return stored_as(FLOAT64, as_tensor(value))[()]


def _dummy_like(value: Any) -> object:
    """Replace each symbol with a plain value of the same class, dtype, shape and layout."""
    if type(value) is Scalar:
        return value.cls(0)
    if type(value) is not Tensor:
        return type(value)(map(_dummy_like, value)) if type(value) in (list, tuple) else value
    if value.is_in_c_order():
        return np.empty(value.shape, value.dtype)
    return np.empty_like(value.words(), value.dtype)


def _of_form(function: Function, /, *args: object, **kwargs: object) -> object:
    """Trace a function that reads only the forms of its arguments, and so gives a constant."""
    return apply(lambda: function(*map(_dummy_like, args), **kwargs))


_OF_FORM = """
    can_cast common_type diag_indices_from iscomplexobj isrealobj isscalar iterable ones_like
    result_type tril_indices_from triu_indices_from zeros_like
"""
for _name in _OF_FORM.split():
    aliasing(getattr(np, _name))(partial(_of_form, getattr(np, _name)))
for _name in ("ndim", "shape", "size"):
    aliasing(getattr(np, _name))(
        lambda a, *axis, name=_name: NotImplemented if axis else getattr(as_tensor(a), name)
    )
aliasing(np.empty_like)(RULES[np.zeros_like])
aliasing(np.empty)(partial(apply, np.zeros))


@aliasing(np.full_like)
def _full_like(a: ArrayLike, fill_value: ArrayLike, *args: object, **kwargs: object) -> Tensor:
    array = apply(np.zeros_like, a, *args, **kwargs)
    array[...] = fill_value
    return array


@rule(np.full)
def _full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None = None, **options: Any
) -> Tensor:
    dtype = as_tensor(fill_value).dtype if dtype is None else dtype
    array = from_values(current_trace(), np.zeros(concrete(shape), dtype, **options))
    array[...] = fill_value
    return array


@aliasing(np.copyto)
def _copyto(dst: Tensor, src: ArrayLike, *, where: ArrayLike = True) -> None:
    dst[...] = src if where is True else np.where(where, src, dst)


def _scatter(
    function: Function, count: int, target: Tensor, /, *args: ArrayLike, **kwargs: object
) -> None:
    """Run a function that writes to `target` on its words. The values follow `count` indices."""
    if len(args) <= count:
        raise Unreplayable(f"It calls {function.__name__} with keywords.")
    values = as_tensor(stored_as(target.dtype, args[count])).words()
    function(target.writable_words(), *concrete(args[:count]), values, *args[count + 1 :], **kwargs)


aliasing(np.fill_diagonal)(partial(_scatter, np.fill_diagonal, 0))
for _function in (np.put, np.place, np.putmask, np.put_along_axis):
    aliasing(_function)(partial(_scatter, _function, 1))
