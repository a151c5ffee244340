"""Python's built-in functions, types and methods, as lifted code calls them."""

import builtins
import functools
import itertools
import operator
import sys
import types
import typing
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from flattape.eager.array import Array
from flattape.eager.borrowed import loans
from flattape.eager.operands import SEQUENCES
from flattape.eager.var import Var
from flattape.lifting import attributes, hooks
from flattape.lifting.calls import (
    BY_CALLABLE,
    BY_KIND,
    always,
    as_it_is,
    call,
    callee,
    construct,
    lifted,
    lookup,
    python_method,
)
from flattape.lifting.foreign import guarded, operand
from flattape.lifting.hooks import HOOKS, OPERANDS, SHORTCUTS
from flattape.lifting.items import HOLDERS, get_item, iterable, mapping, step
from flattape.lifting.operators import truth, unary
from flattape.lifting.printing import for_printing
from flattape.lifting.reach import check_nothing_hidden
from flattape.lifting.views import traced_view

__tracebackhide__ = True

# They never look inside an argument, or they must be called from the user's own frame.
_BLIND = (
    *(callable, delattr, dir, globals, hash, id, isinstance, issubclass, locals, object),
    *(range, slice, super, vars, property, staticmethod, classmethod, breakpoint, __import__),
    *(partial, types.SimpleNamespace, types.MethodType, types.MappingProxyType, weakref.ref),
    *(weakref.proxy, operator.is_, operator.is_not, operator.index, typing.cast),
    *(sys._getframe, sys.exc_info, warnings.warn),
)
BY_CALLABLE.update(dict.fromkeys(_BLIND, as_it_is))


def _iterating(callbacks: int, iterables: slice) -> Any:
    """The chooser for what hands on the items of `args[iterables]`, and its first callbacks'."""

    def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        safe = [*map(lifted, args[:callbacks]), *args[callbacks:]]
        safe[iterables] = map(iterable, safe[iterables])
        if "iterable" in kwargs:
            kwargs["iterable"] = iterable(kwargs["iterable"])
        return function(*safe, **kwargs)

    return lambda function, args: partial(run, function)


_first, _all = _iterating(0, slice(1)), _iterating(0, slice(None))
BY_CALLABLE.update(dict.fromkeys((list, tuple, set, frozenset, deque, enumerate), _first))
_NAMES = "batched combinations combinations_with_replacement cycle islice pairwise permutations tee"
for _name in _NAMES.split():
    BY_CALLABLE[getattr(itertools, _name, list)] = _first
for _function in (zip, itertools.chain, itertools.product, itertools.zip_longest):
    BY_CALLABLE[_function] = _all
BY_CALLABLE[map] = _iterating(1, slice(1, None))
BY_CALLABLE[functools.reduce] = _iterating(1, slice(1, 2))
BY_CALLABLE[itertools.repeat] = as_it_is


@always(itertools.starmap)
def _starmap(function: Any, rows: Any, /) -> Iterator[Any]:
    return map(lambda row: call(function, *iterable(row)), iterable(rows))  # noqa: C417


@always(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    items = HOOKS["iterable"](iterable)
    return itertools.accumulate(items, lifted(func or operator.add), initial=initial)


def _selecting(function: Any, args: tuple[Any, ...]) -> Any:
    def run(predicate: Any, items: Any, /) -> Any:
        test = truth if predicate is None else lambda item: truth(call(predicate, item))
        return function(test, iterable(items))

    return run


for _selector in (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile):
    BY_CALLABLE[_selector] = _selecting


def _pairs(source: Any) -> Any:
    if hasattr(source, "keys"):
        return mapping(source)
    return (tuple(iterable(pair)) for pair in iterable(source))


def _of_pairs(function: Any, args: tuple[Any, ...]) -> Any:
    return lambda *sources, **kwargs: function(*map(_pairs, sources), **kwargs)


BY_CALLABLE.update({dict: _of_pairs, OrderedDict: _of_pairs})
always(defaultdict)(lambda *args, **kw: defaultdict(*args[:1], *map(_pairs, args[1:]), **kw))
always(any)(lambda items, /: any(map(truth, iterable(items))))
always(all)(lambda items, /: all(map(truth, iterable(items))))
always(abs)(HOOKS["abs"])
always(round)(unary("__round__", round))
always(bool)(lambda value=False, /: truth(value))
always(pow)(
    lambda base, exp, mod=None: HOOKS["pow"](base, exp) if mod is None else pow(base, exp, mod)
)


@always(len)
def _len(value: Any, /) -> int:
    method = python_method(type(value), "__len__")
    return operator.index(call(method, value)) if method else len(value)


@always(int)
def _int(*args: Any, **kwargs: Any) -> int:
    if len(args) == 1 and not kwargs:
        return int(unary("__int__", int)(args[0]))
    return int(*args, **kwargs)


@always(float)
def as_float(value: Any = 0.0, /) -> Any:
    if method := python_method(type(value), "__float__"):
        value = call(method, value)
    if type(value) is not Var:
        value = operand(value, float)
        if type(value) is not Array:
            return float(value)
        float(value.plain())  # NumPy's own error or warning about the shape
    return value.item()


def _for_type(function: Any, args: tuple[Any, ...]) -> Any:
    is_traced = len(args) == 1 and type(args[0]) in (Var, Array)
    return operator.attrgetter("__class__") if is_traced else type


BY_CALLABLE[type] = _for_type


@always(iter)
def _iter(value: Any, /, *sentinel: Any) -> Any:
    if sentinel:
        return iter(lifted(value), *sentinel)
    if method := python_method(type(value), "__iter__"):
        return call(method, value)
    return value if lookup(type(value), "__next__") else iter(iterable(value))


@always(next)
def _next(iterator: Any, /, *default: Any) -> Any:
    try:
        return step(iterator)
    except StopIteration:
        if not default:
            raise
    return default[0]


@always(reversed)
def _reversed(sequence: Any, /) -> Any:
    kind = type(sequence)
    if method := python_method(kind, "__reversed__"):
        return call(method, sequence)
    if kind is np.ndarray and sequence.ndim:
        return iter(iterable(sequence[::-1]))
    if lookup(kind, "__reversed__") is None and python_method(kind, "__getitem__"):
        return map(partial(get_item, sequence), reversed(range(_len(sequence))))
    return reversed(sequence)


@always(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    """Python's own `sum` adds the leading numbers, because it may round more carefully."""
    if type(items) in (list, tuple, range) and hooks.SCALARS.types.issuperset(map(type, items)):
        return sum(items, start) if type(start) in OPERANDS.types else _sum(iter(items), start)
    remaining, others = iter(iterable(items)), []

    def numbers() -> Iterator[Any]:
        for item in remaining:
            if type(item) not in hooks.SCALARS.types:
                others.append(item)
                return
            yield item

    total = sum(numbers(), start) if type(start) in hooks.SCALARS.types else start
    for item in itertools.chain(others, remaining):
        total = HOOKS["add"](total, item)
    return total


class _Ordered:
    """A sort key whose comparisons go through the hooks."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: Any) -> bool:
        return truth(HOOKS["lt"](self.value, other.value if type(other) is _Ordered else other))

    def __gt__(self, other: Any) -> bool:
        return truth(HOOKS["gt"](self.value, other.value if type(other) is _Ordered else other))


def _key(key: Any) -> Callable[[Any], Any]:
    def ordered(item: Any) -> Any:
        value = item if key is None else call(key, item)
        if type(value) in hooks.SCALARS.types:
            return value
        is_flat = type(value) is tuple and hooks.SCALARS.types.issuperset(map(type, value))
        return value if is_flat else _Ordered(value)

    return ordered


def _ordering(function: Any, args: tuple[Any, ...]) -> Any:
    if len(args) == 1 and type(args[0]) in (list, tuple):  # noqa: SIM102
        if hooks.SCALARS.types.issuperset(map(type, args[0])):
            return function

    def run(*args: Any, key: Any = None, **kwargs: Any) -> Any:
        return function(*(map(iterable, args) if len(args) == 1 else args), key=_key(key), **kwargs)

    return run


BY_CALLABLE.update(dict.fromkeys((min, max, sorted), _ordering))


def _for_eval(function: Any, args: tuple[Any, ...]) -> Any:
    """Code that is compiled on the spot runs unlifted, with the caller's variables."""
    if loans:
        frame = sys._getframe()
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith("flattape."):
            frame = frame.f_back
        variables = args[1:] or (dict(frame.f_locals), frame.f_globals)
        check_nothing_hidden(function, *variables)
    return function


BY_CALLABLE.update(dict.fromkeys((eval, exec), _for_eval))


def _for_class_statement(function: Any, args: tuple[Any, ...]) -> Any:
    check_nothing_hidden("The body of a class", args[0])
    return function


BY_CALLABLE[builtins.__build_class__] = _for_class_statement


def _for_itemgetter(getter: Any, args: tuple[Any, ...]) -> Any:
    keys = getter.__reduce__()[1]

    def run(container: Any, /) -> Any:
        found = tuple([get_item(container, key) for key in keys])
        return found if len(keys) > 1 else found[0]

    return run


def _for_attrgetter(getter: Any, args: tuple[Any, ...]) -> Any:
    paths = [path.split(".") for path in getter.__reduce__()[1]]

    def run(owner: Any, /) -> Any:
        found = tuple([functools.reduce(lifted(getattr), path, owner) for path in paths])
        return found if len(paths) > 1 else found[0]

    return run


BY_KIND[weakref.ref] = as_it_is
BY_KIND.update({operator.itemgetter: _for_itemgetter, operator.attrgetter: _for_attrgetter})


# Compiled functions and methods

# By the type of the owner. A chooser may return None to decline.
BY_OWNER: dict[type, Callable[[Any, tuple[Any, ...]], Any]] = {str: for_printing}
_COMPARING = {"index", "count", "remove", "__contains__", "__eq__", "__ne__", "__lt__", "__gt__"}
_ITERATING = {"extend", "extendleft", "__iadd__", "fromkeys", "__init__", "update"}
_OF_ANY_OBJECT = {"__init__", "__init_subclass__", "__reduce_ex__", "__reduce__", "__getstate__"}


def _for_holder_method(method: Any, args: tuple[Any, ...]) -> Any:
    name, owner = method.__name__, method.__self__
    if name == "sort":
        return lambda *, key=None, reverse=False: method(key=_key(key), reverse=reverse)
    if name in _COMPARING and isinstance(owner, SEQUENCES):
        check_nothing_hidden(method, owner, args)
    elif name in _ITERATING and not isinstance(owner, defaultdict):
        return _of_pairs(method, args) if isinstance(owner, dict) else _first(method, args)
    return method


def _for_class_method(method: Any, args: tuple[Any, ...]) -> Any:
    name, cls = method.__name__, method.__self__
    if name == "__call__":
        return partial(construct, cls)
    if name == "__new__" and cls is tuple:
        return _iterating(0, slice(1, 2))(method, args)
    if name == "from_iterable":
        return lambda rows, /: method(map(iterable, iterable(rows)))
    if name == "fromkeys":
        return _first(method, args)
    is_blind = cls is object or issubclass(cls, (*HOLDERS, type, BaseException))
    return method if is_blind else guarded(method, args)


def _for_compiled(function: Any, args: tuple[Any, ...]) -> Any:
    owner = function.__self__
    kind = type(owner)
    if owner is None or kind is types.ModuleType:
        return BY_CALLABLE.get(function, guarded)(function, args)
    if kind in BY_OWNER:
        return BY_OWNER[kind](function, args)
    name = function.__name__
    if name == "__getattribute__":
        return partial(attributes.get_without_override, owner, plain=lambda _, x: function(x))
    if name == "__setattr__":
        plain = lambda _, *args: function(*args)  # noqa: E731
        return partial(attributes.set_without_override, owner, plain=plain)
    if issubclass(kind, type):
        return _for_class_method(function, args)
    if issubclass(kind, HOLDERS):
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
        return function if iterable(owner) is owner else guarded(function, args)
    traced_view(owner)  # refuses a subclass of ndarray that is borrowed
    return guarded(function, args)


def _for_unbound(descriptor: Any, args: tuple[Any, ...]) -> Any:
    def run(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(owner) in (Var, Array):
            return call(getattr(owner, descriptor.__name__), *args, **kwargs)
        if descriptor.__objclass__ is object and isinstance(owner, type):
            return descriptor(owner, *args, **kwargs)
        return call(descriptor.__get__(owner, type(owner)), *args, **kwargs)

    return run if args else descriptor


BY_KIND.update(dict.fromkeys((types.BuiltinFunctionType, types.MethodWrapperType), _for_compiled))
BY_KIND.update(
    dict.fromkeys((types.MethodDescriptorType, types.WrapperDescriptorType), _for_unbound)
)

SHORTCUTS.update({f.__name__: (f, None) for f in (range, isinstance, super)})
SHORTCUTS.update({f.__name__: (f, hooks.SCALARS) for f in (abs, min, max, int, round, bool, pow)})
SHORTCUTS.update({f.__name__: (f, hooks.PASSIVE) for f in (float, str, divmod)})
SHORTCUTS.update({f.__name__: (f, hooks.ITERABLE) for f in (zip, enumerate, list, tuple)})
SHORTCUTS["len"] = len, hooks.SIZED
