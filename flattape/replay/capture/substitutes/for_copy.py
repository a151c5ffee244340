"""Stands in for `copy` and `deepcopy` in traced code."""

import copy
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from flattape.lifting.hooks.calls import call, python_method
from flattape.origins import is_ours
from flattape.replay.capture.substitutes.table import substitutes
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.classify import is_atom, is_python_object
from flattape.replay.symbols.symbol import Symbol

_COPYING = (
    "__copy__",
    "__deepcopy__",
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__setstate__",
)
__tracebackhide__ = True


def _copied(value: Any, of_part: Callable[[object], object]) -> object:
    """Copy a value, with `of_part` of each part. Refuse a class that has its own way to copy."""
    cls = type(value)
    if isinstance(value, Symbol) or is_atom(value) or cls is FunctionType:
        return copy.copy(value)
    if cls is dict:
        return {of_part(key): of_part(item) for key, item in value.items()}
    if cls in (list, tuple):
        return cls(map(of_part, value))
    has_own_way = any(python_method(cls, name) for name in (*_COPYING, "__new__"))
    has_own_way |= bool(getattr(cls, "__slots__", ()))
    if has_own_way or not is_python_object(cls) or is_ours(cls.__module__):
        raise Unreplayable(f"It copies a {value.__class__.__name__}.")
    new = object.__new__(cls) if cls is not SimpleNamespace else cls()
    vars(new).update({name: of_part(x) for name, x in call(vars, value).items()})
    return new


substitutes(copy.copy)(lambda value, /: _copied(value, lambda part: part))


@substitutes(copy.deepcopy)
def _deepcopy(value: object, /) -> object:
    copies: dict[int, object] = {}

    def of_part(part: object) -> object:
        if id(part) not in copies:
            copies[id(part)] = _copied(part, of_part)
        return copies[id(part)]

    return of_part(value)
