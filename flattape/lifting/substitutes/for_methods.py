"""Chooses for functions and methods that are written in C, by what they are bound to."""

import types
import weakref
from collections import defaultdict
from functools import partial
from queue import SimpleQueue
from random import Random
from typing import Any, Protocol, TypeVar

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import loans
from flattape.eager.values.operands import SEQUENCES
from flattape.eager.values.var import Var
from flattape.introspect.search import check_nothing_hidden
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks import attributes
from flattape.lifting.hooks.calls import (
    BY_CALLABLE,
    BY_TYPE,
    Chooser,
    call,
    callee,
    construct,
    lookup,
)
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.items import CONTAINERS, iterable
from flattape.lifting.hooks.printing import for_printing
from flattape.lifting.hooks.views import traced_view
from flattape.lifting.substitutes.for_containers import find_in
from flattape.lifting.substitutes.for_iterables import (
    iterating,
    of_pairs,
    over_all,
    over_first,
    sort_key,
)
from flattape.lifting.substitutes.for_threads import for_simple_queue
from flattape.registry import Table

__tracebackhide__ = True

Owner = TypeVar("Owner", covariant=True)


class BoundMethod(Protocol[Owner]):
    """A function in C that is bound to an object, such as `[].append` or `(1).__add__`."""

    @property
    def __name__(self) -> str: ...
    @property
    def __self__(self) -> Owner: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


BY_OWNER: Table[type, Chooser] = Table()  # by the type of a method's `__self__`
_BLIND_BASES = (BaseException, weakref.ref)  # they only keep what they are made from
_WITH_CLASS: type = type(SimpleQueue().get)  # of the methods that C also hands their class
_FINDING = {"index", "count", "remove", "__contains__"}
_COMPARING = {"__eq__", "__ne__", "__lt__", "__gt__", "__le__", "__ge__"}
_ITERATING = {"extend", "extendleft", "__iadd__", "fromkeys", "__init__", "update"}
_OF_ANY_OBJECT = {"__init__", "__init_subclass__", "__reduce_ex__", "__reduce__", "__getstate__"}


def _for_holder_method(method: BoundMethod[object], args: Arguments) -> Callee:
    """Choose for a method of a list, a dict or another of the `CONTAINERS`."""
    name, owner = method.__name__, method.__self__
    if name == "sort":
        return lambda *, key=None, reverse=False: method(key=sort_key(key), reverse=reverse)
    if name == "__setitem__" and type(args[0]) is slice:
        return lambda key, items: method(key, iterable(items))
    if isinstance(owner, set | frozenset) and name not in ("add", "discard", "remove", "pop"):
        return over_all(method, args) if name[0] != "_" or name == "__init__" else method
    if name in _FINDING and loans and isinstance(owner, SEQUENCES):
        return partial(find_in, owner, name)
    if name in _COMPARING and isinstance(owner, SEQUENCES):
        check_nothing_hidden(method, owner, args)
    elif name in _ITERATING and not isinstance(owner, defaultdict):
        return of_pairs(method, args) if isinstance(owner, dict) else over_first(method, args)
    return method


def _for_class_method(method: BoundMethod[type], args: Arguments) -> Callee:
    name, cls = method.__name__, method.__self__
    if name == "__call__":
        return partial(construct, cls)
    if name == "__new__" and cls is tuple:
        return iterating(0, slice(1, 2))(method, args)
    if name == "from_iterable":
        return lambda rows, /: method(map(iterable, iterable(rows)))
    if name == "fromkeys":
        return over_first(method, args)
    is_blind = cls is object or issubclass(cls, (*CONTAINERS, type, *_BLIND_BASES))
    return method if is_blind else handle_checked(method, args)


def _for_compiled(function: BoundMethod[Any], args: Arguments) -> Callee:
    owner = function.__self__
    cls = type(owner)
    if owner is None or cls is types.ModuleType:
        return BY_CALLABLE.get(function, handle_checked)(function, args)
    if cls in BY_OWNER:
        return BY_OWNER[cls](function, args)
    name = function.__name__
    if cls is Random:
        return handle_checked(function, args)
    if cls is str:
        if name == "join":
            return over_first(function, args)
        return for_printing(function, args) if "format" in name or "mod" in name else function
    if name == "__getattribute__":
        return partial(attributes.get_without_override, owner, plain=lambda _, x: function(x))
    if name == "__setattr__":
        plain = lambda _, *args: function(*args)  # noqa: E731
        return partial(attributes.set_without_override, owner, plain=plain)
    if issubclass(cls, type):
        return _for_class_method(function, args)
    if issubclass(cls, CONTAINERS):
        return _for_holder_method(function, args)
    if name == "__call__":
        return callee(owner, *args)
    if name == "__get__" and cls is types.FunctionType:
        return function
    if name in _OF_ANY_OBJECT and not issubclass(cls, np.ndarray):
        is_blind = issubclass(cls, _BLIND_BASES) or lookup(cls, "__new__") is object.__new__
        if is_blind:
            return function
    if cls is types.GeneratorType:
        return function if iterable(owner) is owner else handle_checked(function, args)
    traced_view(owner)  # refuses a subclass of ndarray that is borrowed
    return handle_checked(function, args)


def _for_unbound(
    descriptor: types.MethodDescriptorType | types.WrapperDescriptorType, args: Arguments
) -> Callee:
    """Choose for a method in C that is called through its class, by binding it first."""

    def run(owner: object, /, *args: object, **kwargs: object) -> object:
        if type(owner) in (Var, Array):
            return call(getattr(owner, descriptor.__name__), *args, **kwargs)
        if descriptor.__objclass__ is object and isinstance(owner, type):
            return descriptor(owner, *args, **kwargs)
        return call(descriptor.__get__(owner, type(owner)), *args, **kwargs)

    return run if args else descriptor


BY_OWNER[SimpleQueue] = for_simple_queue
BY_TYPE.enter((types.BuiltinFunctionType, _WITH_CLASS, types.MethodWrapperType), _for_compiled)
BY_TYPE.enter((types.MethodDescriptorType, types.WrapperDescriptorType), _for_unbound)
