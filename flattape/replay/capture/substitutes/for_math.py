"""Stands in for the functions of `math` in traced code."""

import functools
import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from flattape.eager.values.stand_in import RealScalar
from flattape.lifting.hooks.calls import call
from flattape.lifting.hooks.items import iterable
from flattape.ops.table import BY_FUNCTION
from flattape.replay.capture.substitutes.for_builtins import to_float
from flattape.replay.capture.substitutes.table import substitutes
from flattape.replay.graph.op_codes import CODES
from flattape.replay.symbols.classify import is_atom
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import as_operand, elementwise, symbols_in
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Function, apply

__tracebackhide__ = True


def _of_numbers(function: Function, /, *args: object, **kwargs: object) -> object:
    """Trace a function of `math` as its row of the op table, or else as an opaque step."""
    if all(map(is_atom, args)) and not kwargs:
        return function(*args)
    row = BY_FUNCTION.get(function)
    if kwargs or row is None or len(args) != len(row.operands):
        return apply(function, *args, **kwargs)
    numbers = [as_operand(to_float(x)) for x in args]
    if Scalar not in map(type, numbers):
        return function(*numbers)
    return elementwise(CODES[row.name], FLOAT64, *numbers).as_class(float).finite()


def _test(function: Callable[[float], bool], ufunc: np.ufunc, x: object, /) -> Scalar | bool:
    """Trace `isnan`, `isinf` or `isfinite` with NumPy's ufunc of that name."""
    return ufunc(x).as_class(bool) if type(x := to_float(x)) is Scalar else function(x)


def _sum_exactly(items: Iterable[RealScalar], /) -> Scalar | float:
    items = list(iterable(items))
    return (
        apply(math.fsum, items) if next(symbols_in(items), None) is not None else math.fsum(items)
    )


def _hypot(*sides: object) -> object:
    if len(sides) > 2 and Scalar in map(type, sides):
        pair = partial(_of_numbers, math.hypot)
        return functools.reduce(pair, sides[1:], abs(to_float(sides[0])))
    return _of_numbers(math.hypot, *sides)


def _dist(p: Iterable[object], q: Iterable[object], /) -> Scalar | float:
    return call(math.hypot, *[to_float(x) - to_float(y) for x, y in zip(p, q, strict=True)])


_SPECIAL: dict[str, Function] = {"hypot": _hypot, "dist": _dist, "fsum": _sum_exactly}
for _name in ("isnan", "isinf", "isfinite"):
    _SPECIAL[_name] = partial(_test, getattr(math, _name), getattr(np, _name))
for _name, _function in vars(math).items():
    if callable(_function) and _name[0] != "_" and _name not in ("floor", "ceil", "trunc", "prod"):
        substitutes(_function)(_SPECIAL.get(_name) or partial(_of_numbers, _function))
