"""Stands in for Python's built-in functions in traced code."""

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flattape.lifting.bytecode.tables import live_tracer
from flattape.lifting.hooks.calls import BY_CALLABLE, call, python_method
from flattape.lifting.hooks.items import iterable
from flattape.replay.capture.substitutes.table import substitutes
from flattape.replay.graph.tie_sites import Mark
from flattape.replay.outside.outside import Write
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.rules.ufuncs import compared
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import Operand, elementwise
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Function, Symbol
from flattape.replay.symbols.tensor import Tensor
from flattape_kernels.cpu.replay import graph as g

_REALS = (float, np.float64)
__tracebackhide__ = True


@substitutes(float)
def to_float(value: Any = 0.0, /) -> Scalar | float:
    """Convert as `float` does, but leave a symbol a symbol."""
    if method := python_method(type(value), "__float__"):
        value = call(method, value)
    if type(value) is Tensor:
        value = value[()] if not value.shape else float(np.zeros(value.shape)) or value.item()
    return value.as_class(float) if type(value) is Scalar else float(value)


@substitutes(type)
def _type(value: object, /) -> type:
    """Return the class that a symbol or another of the trace's stand-ins poses as."""
    return value.__class__ if type(value).__module__.startswith("flattape.replay") else type(value)


@substitutes(id)
def _id(value: object, /) -> int:
    """Return the id of the user's own object, and not that of its shadow."""
    outside = live_tracer.get().outside
    return id(outside.pinned(value) if outside.knows(value) else value)


@substitutes(operator.is_)
def _is(a: object, b: object, /) -> bool:
    """Decide `a is b`. A symbol has an identity of its own, so of numbers only truths are known."""
    if a is b or Scalar not in (type(a), type(b)) or a.__class__ is not b.__class__:
        return a is b
    if a.__class__ not in (bool, np.bool_):
        raise Unreplayable("It asks whether one number is the same object as another.")
    return bool(a) == bool(b)


substitutes(operator.is_not)(lambda a, b, /: not _is(a, b))


@substitutes(getattr)
def read_attribute(owner: object, name: str, /, *default: object) -> Any:
    try:
        return live_tracer.get().get_attribute(owner, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


@substitutes(hasattr)
def _hasattr(owner: object, name: str, /) -> bool:
    if isinstance(owner, Symbol):
        return hasattr(owner.__class__, name)
    return read_attribute(owner, name, _hasattr) is not _hasattr


substitutes(setattr)(
    lambda owner, name, value, /: live_tracer.get().set_attribute(owner, name, value)
)
substitutes(operator.setitem)(lambda *args: live_tracer.get().set_item(*args))
substitutes(vars)(lambda owner, /: live_tracer.get().get_attribute(owner, "__dict__"))


def _extremum(function: Function, /, *args: Any, **kwargs: object) -> object:
    """Trace `min` or `max`. Of real numbers it is an operation, and so needs no guard."""
    items = args if len(args) != 1 else list(iterable(args[0]))
    classes = {item.__class__ for item in items}
    symbols = {item.cls for item in items if type(item) is Scalar}
    if (
        kwargs
        or live_tracer.get().needs_exact_types
        or not symbols
        or not symbols.issubset(_REALS)
        or not classes <= {*_REALS, int}
    ):
        return BY_CALLABLE[function](function, ())(items, **kwargs)

    def better(best: Operand, item: Operand) -> Operand:
        pair = (item, best) if function is min else (best, item)
        return elementwise(g.SELECT, FLOAT64, compared(g.LESS, *pair), item, best)

    with live_tracer.get().trace.marking(Mark.CHOICE):
        result = functools.reduce(better, items)
    return result.as_class(np.float64 if np.float64 in classes else float)


_function: Function
for _function in (min, max):
    substitutes(_function)(partial(_extremum, _function))


def _text(function: Callable[..., str], value: object = "", /, *args: object) -> str:
    """Call `str`, `repr` or `format`, on a value whose text the guards can vouch for."""
    live_tracer.get().check_printable(value)
    return function(value, *args)


for _function in (str, repr, format):
    substitutes(_function)(partial(_text, _function))


@substitutes(print)
def _print(*values: object, file: object = None, **options: Any) -> None:
    """Hold the text back, to be printed once the trace has succeeded."""
    if file is not None:
        raise Unreplayable("It prints to a file.")
    texts = [_text(str, value) for value in values]
    show = lambda _, __, texts: print(*texts, **options)  # noqa: E731
    live_tracer.get().printed.append(Write(show, None, None, texts, traced_line()))
