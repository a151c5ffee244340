"""Python's built-in functions, as traced code calls them."""

import functools
import operator
from functools import partial
from typing import Any

import numpy as np

from flattape.lifting.bytecode.tables import tracer
from flattape.lifting.hooks.calls import BY_CALLABLE, call, python_method
from flattape.lifting.hooks.items import iterable
from flattape.replay.capture.substitutes.table import substitutes
from flattape.replay.outside.outside import Write
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import elementwise
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Symbol
from flattape.replay.symbols.tensor import Tensor
from flattape_kernels.cpu.replay import graph as g

_REALS = (float, np.float64)
__tracebackhide__ = True


@substitutes(float)
def to_float(value: Any = 0.0, /) -> Any:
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
    outside = tracer.get().outside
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
def read_attribute(owner: Any, name: str, /, *default: Any) -> Any:
    try:
        return tracer.get().get_attribute(owner, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


@substitutes(hasattr)
def _hasattr(owner: Any, name: str, /) -> bool:
    if isinstance(owner, Symbol):
        return hasattr(owner.__class__, name)
    return read_attribute(owner, name, _hasattr) is not _hasattr


substitutes(setattr)(lambda owner, name, value, /: tracer.get().set_attribute(owner, name, value))
substitutes(operator.setitem)(lambda *args: tracer.get().set_item(*args))
substitutes(vars)(lambda owner, /: tracer.get().get_attribute(owner, "__dict__"))


def _extremum(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of real numbers, it is an operation and no branch."""
    items = args if len(args) != 1 else list(iterable(args[0]))
    kinds = {item.__class__ for item in items}
    symbols = {item.kind for item in items if type(item) is Scalar}
    if (
        kwargs
        or tracer.get().needs_exact_types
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
    tracer.get().check_printable(value)
    return function(value, *args)


for _function in (str, repr, format):
    substitutes(_function)(partial(_text, _function))


@substitutes(print)
def _print(*values: Any, file: Any = None, **options: Any) -> None:
    if file is not None:
        raise Unreplayable("It prints to a file.")
    texts = [_text(str, value) for value in values]
    show = lambda _, __, texts: print(*texts, **options)  # noqa: E731
    tracer.get().printed.append(Write(show, None, None, texts, traced_line()))
