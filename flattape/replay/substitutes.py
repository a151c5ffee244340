"""Python's built-in functions and `math`, as traced code calls them."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from flattape.lifting.calls import BY_CALLABLE, call, python_method
from flattape.lifting.hooks import watcher
from flattape.lifting.items import iterable
from flattape.ops.table import BY_FUNCTION
from flattape.replay.forms import FLOAT64
from flattape.replay.kinds import is_atom, is_python_object
from flattape.replay.moves import stored_as
from flattape.replay.operands import as_operand, as_tensor, elementwise, symbols_in
from flattape.replay.outside import Write
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.rows import CODES
from flattape.replay.scalar import Scalar
from flattape.replay.symbol import Symbol, apply
from flattape.replay.tensor import Tensor
from flattape.replay.ufuncs import in_layout_of
from flattape_kernels.cpu.replay import graph as g

SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
_COPYING = (
    "__copy__",
    "__deepcopy__",
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__setstate__",
)
_OF_VECTORIZE = ("pyfunc", "otypes", "excluded", "signature", "cache")
_REALS = (float, np.float64)
__tracebackhide__ = True


def substitutes(*functions: Any) -> Callable[[Any], Any]:
    def register(substitute: Any) -> Any:
        SUBSTITUTES.update(dict.fromkeys(functions, substitute))
        return substitute

    return register


@substitutes(float)
def _float(value: Any = 0.0, /) -> Any:
    if method := python_method(type(value), "__float__"):
        value = call(method, value)
    if type(value) is Tensor:
        value = value[()] if not value.shape else float(np.zeros(value.shape)) or value.item()
    return value.as_kind(float) if type(value) is Scalar else float(value)


@substitutes(type)
def _type(value: Any, /) -> Any:
    return value.__class__ if type(value).__module__.startswith("flattape.replay") else type(value)


@substitutes(id)
def _id(value: Any, /) -> int:
    outside = watcher.get().outside
    return id(outside.pinned(value) if outside.knows(value) else value)


@substitutes(operator.is_)
def _is(a: Any, b: Any, /) -> bool:
    """A symbol has an identity of its own, and only truth values are known by theirs."""
    if a is b or Scalar not in (type(a), type(b)) or a.__class__ is not b.__class__:
        return a is b
    if a.__class__ not in (bool, np.bool_):
        raise Unreplayable("It asks whether one number is the same object as another.")
    return bool(a) == bool(b)


substitutes(operator.is_not)(lambda a, b, /: not _is(a, b))


@substitutes(getattr)
def _getattr(owner: Any, name: str, /, *default: Any) -> Any:
    try:
        return watcher.get().get_attribute(owner, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


@substitutes(hasattr)
def _hasattr(owner: Any, name: str, /) -> bool:
    if isinstance(owner, Symbol):
        return hasattr(owner.__class__, name)
    return _getattr(owner, name, _hasattr) is not _hasattr


substitutes(setattr)(lambda owner, name, value, /: watcher.get().set_attribute(owner, name, value))
substitutes(vars)(lambda owner, /: watcher.get().get_attribute(owner, "__dict__"))


def _extremum(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of real numbers, it is an operation and no branch."""
    items = args if len(args) != 1 else list(iterable(args[0]))
    kinds = {item.__class__ for item in items}
    symbols = {item.kind for item in items if type(item) is Scalar}
    if (
        kwargs
        or watcher.get().needs_exact_types
        or not symbols
        or not symbols.issubset(_REALS)
        or not kinds <= {*_REALS, int}
    ):
        return BY_CALLABLE[function](function, ())(items, **kwargs)

    def better(best: Any, item: Any) -> Any:
        pair = (item, best) if function is min else (best, item)
        return elementwise(g.SELECT, FLOAT64, elementwise(g.LESS, FLOAT64, *pair), item, best)

    return functools.reduce(better, items).as_kind(np.float64 if np.float64 in kinds else float)


_function: Any
for _function in (min, max):
    substitutes(_function)(partial(_extremum, _function))


def _text(function: Any, value: Any = "", /, *args: Any) -> str:
    watcher.get().check_printable(value)
    return function(value, *args)


for _function in (str, repr, format):
    substitutes(_function)(partial(_text, _function))


@substitutes(print)
def _print(*values: Any, file: Any = None, **options: Any) -> None:
    if file is not None:
        raise Unreplayable("It prints to a file.")
    texts = [_text(str, value) for value in values]
    show = lambda _, __, texts: print(*texts, **options)  # noqa: E731
    watcher.get().printed.append(Write(show, None, None, texts, traced_line()))


def _copied(value: Any, of_part: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if isinstance(value, Symbol) or is_atom(value) or kind is FunctionType:
        return copy.copy(value)
    if kind is dict:
        return {of_part(key): of_part(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(of_part, value))
    has_own_way = any(python_method(kind, name) for name in (*_COPYING, "__new__"))
    has_own_way |= bool(getattr(kind, "__slots__", ()))
    if has_own_way or not is_python_object(kind) or kind.__module__.startswith("flattape"):
        raise Unreplayable(f"It copies a {value.__class__.__name__}.")
    new = object.__new__(kind) if kind is not SimpleNamespace else kind()
    vars(new).update({name: of_part(x) for name, x in call(vars, value).items()})
    return new


substitutes(copy.copy)(lambda value, /: _copied(value, lambda part: part))


@substitutes(copy.deepcopy)
def _deepcopy(value: Any, /) -> Any:
    copies: dict[int, Any] = {}

    def of_part(part: Any) -> Any:
        if id(part) not in copies:
            copies[id(part)] = _copied(part, of_part)
        return copies[id(part)]

    return of_part(value)


class _NoContext:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


@substitutes(np.errstate)
def _errstate(**modes: Any) -> _NoContext:
    if not set(modes.values()) <= {"ignore", "warn"}:
        raise Unreplayable("It has NumPy act on floating-point errors.")
    return _NoContext()


def _of_numbers(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if all(map(is_atom, args)) and not kwargs:
        return function(*args)
    row = BY_FUNCTION.get(function)
    if kwargs or row is None or len(args) != len(row.operands):
        return apply(function, *args, **kwargs)
    numbers = [as_operand(_float(x)) for x in args]
    if Scalar not in map(type, numbers):
        return function(*numbers)
    return elementwise(CODES[row.name], FLOAT64, *numbers).as_kind(float).finite()


def _test(function: Any, ufunc: np.ufunc, x: Any, /) -> Any:
    return ufunc(x).as_kind(bool) if type(x := _float(x)) is Scalar else function(x)


def _sum_exactly(items: Any, /) -> Any:
    items = list(iterable(items))
    return (
        apply(math.fsum, items) if next(symbols_in(items), None) is not None else math.fsum(items)
    )


for _name, _function in vars(math).items():
    if callable(_function) and _name[0] != "_" and _name not in ("floor", "ceil", "trunc", "prod"):
        substitutes(_function)(partial(_of_numbers, _function))
for _name in ("isnan", "isinf", "isfinite"):
    substitutes(getattr(math, _name))(partial(_test, getattr(math, _name), getattr(np, _name)))
substitutes(math.hypot)(
    lambda *sides: (
        functools.reduce(partial(_of_numbers, math.hypot), sides[1:], abs(_float(sides[0])))
        if len(sides) > 2 and Scalar in map(type, sides)
        else _of_numbers(math.hypot, *sides)
    )
)
substitutes(math.dist)(
    lambda p, q, /: call(math.hypot, *[_float(x) - _float(y) for x, y in zip(p, q, strict=True)])
)


@substitutes(np.vectorize.__call__)
def _vectorized(ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A loop over the entries. As in NumPy, a first call decides the type of all."""
    function, types, *options = (_getattr(ufunc, name) for name in _OF_VECTORIZE)
    if kwargs or any(options) or function is np._NoValue:
        raise Unreplayable("It uses np.vectorize with keywords or options.")
    arrays = np.broadcast_arrays(*map(as_tensor, args))
    rows = list(zip(*[x.reshape(-1).tolist() for x in arrays], strict=True))
    tracing = watcher.get()
    tracing.needs_exact_types, before = True, tracing.needs_exact_types
    (dtype,) = types or [as_tensor(call(function, *[x.reshape(-1)[0] for x in arrays])).dtype]
    tracing.needs_exact_types = before
    results = [call(function, *row) for row in rows]
    result = stored_as(np.dtype(dtype), as_tensor(results)).reshape(arrays[0].shape)
    return in_layout_of(arrays, result)


substitutes(np.vectorize)(np.vectorize)
substitutes(math.fsum)(_sum_exactly)
substitutes(operator.setitem)(lambda *args: watcher.get().set_item(*args))
