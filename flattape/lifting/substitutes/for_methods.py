"""Choosers for functions and methods that are written in C, by what they are bound to."""

import types
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.operands import SEQUENCES
from flattape.eager.values.var import Var
from flattape.introspect.search import check_nothing_hidden
from flattape.lifting.hooks import attributes
from flattape.lifting.hooks.calls import BY_CALLABLE, BY_TYPE, call, callee, construct, lookup
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.items import CONTAINERS, iterable
from flattape.lifting.hooks.printing import for_printing
from flattape.lifting.hooks.views import traced_view
from flattape.lifting.substitutes.for_iterables import (
    iterating,
    of_pairs,
    over_all,
    over_first,
    sort_key,
)
from flattape.registry import Table

__tracebackhide__ = True

BY_OWNER: Table[type, Callable[[Any, tuple[Any, ...]], Any]] = Table()
_COMPARING = {"index", "count", "remove", "__contains__", "__eq__", "__ne__", "__lt__", "__gt__"}
_ITERATING = {"extend", "extendleft", "__iadd__", "fromkeys", "__init__", "update"}
_OF_ANY_OBJECT = {"__init__", "__init_subclass__", "__reduce_ex__", "__reduce__", "__getstate__"}


def _for_holder_method(method: Any, args: tuple[Any, ...]) -> Any:
    name, owner = method.__name__, method.__self__
    if name == "sort":
        return lambda *, key=None, reverse=False: method(key=sort_key(key), reverse=reverse)
    if name == "__setitem__" and type(args[0]) is slice:
        return lambda key, items: method(key, iterable(items))
    if isinstance(owner, set | frozenset) and name not in ("add", "discard", "remove", "pop"):
        return over_all(method, args) if name[0] != "_" or name == "__init__" else method
    if name in _COMPARING and isinstance(owner, SEQUENCES):
        check_nothing_hidden(method, owner, args)
    elif name in _ITERATING and not isinstance(owner, defaultdict):
        return of_pairs(method, args) if isinstance(owner, dict) else over_first(method, args)
    return method


def _for_class_method(method: Any, args: tuple[Any, ...]) -> Any:
    name, cls = method.__name__, method.__self__
    if name == "__call__":
        return partial(construct, cls)
    if name == "__new__" and cls is tuple:
        return iterating(0, slice(1, 2))(method, args)
    if name == "from_iterable":
        return lambda rows, /: method(map(iterable, iterable(rows)))
    if name == "fromkeys":
        return over_first(method, args)
    is_blind = cls is object or issubclass(cls, (*CONTAINERS, type, BaseException))
    return method if is_blind else handle_checked(method, args)


def _for_compiled(function: Any, args: tuple[Any, ...]) -> Any:
    owner = function.__self__
    kind = type(owner)
    if owner is None or kind is types.ModuleType:
        return BY_CALLABLE.get(function, handle_checked)(function, args)
    if kind in BY_OWNER:
        return BY_OWNER[kind](function, args)
    name = function.__name__
    if kind is Random:
        return handle_checked(function, args)
    if kind is str:
        if name == "join":
            return over_first(function, args)
        return for_printing(function, args) if "format" in name or "mod" in name else function
    if name == "__getattribute__":
        return partial(attributes.get_without_override, owner, plain=lambda _, x: function(x))
    if name == "__setattr__":
        plain = lambda _, *args: function(*args)  # noqa: E731
        return partial(attributes.set_without_override, owner, plain=plain)
    if issubclass(kind, type):
        return _for_class_method(function, args)
    if issubclass(kind, CONTAINERS):
        return _for_holder_method(function, args)
    if name == "__call__":
        return callee(owner, *args)
    if name == "__get__" and kind is types.FunctionType:
        return function
    if name in _OF_ANY_OBJECT and not issubclass(kind, np.ndarray):
        is_blind = issubclass(kind, BaseException) or lookup(kind, "__new__") is object.__new__
        if is_blind:
            return function
    if kind is types.GeneratorType:
        return function if iterable(owner) is owner else handle_checked(function, args)
    traced_view(owner)  # refuses a subclass of ndarray that is borrowed
    return handle_checked(function, args)


def _for_unbound(descriptor: Any, args: tuple[Any, ...]) -> Any:
    def run(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(owner) in (Var, Array):
            return call(getattr(owner, descriptor.__name__), *args, **kwargs)
        if descriptor.__objclass__ is object and isinstance(owner, type):
            return descriptor(owner, *args, **kwargs)
        return call(descriptor.__get__(owner, type(owner)), *args, **kwargs)

    return run if args else descriptor


BY_TYPE.enter((types.BuiltinFunctionType, types.MethodWrapperType), _for_compiled)
BY_TYPE.enter((types.MethodDescriptorType, types.WrapperDescriptorType), _for_unbound)
