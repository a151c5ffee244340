"""Has the hooks for indexing, iteration and unpacking."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Reversible
from types import GeneratorType
from typing import Any

import numpy as np

from flattape.eager.values.addresses import is_raw
from flattape.eager.values.array import SET_FLAT, Array, Flat
from flattape.eager.values.borrowed import borrower, loans
from flattape.eager.values.callers import is_lifted
from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.operands import store, words_of
from flattape.eager.values.var import Var
from flattape.introspect.search import check_nothing_hidden, safe_code
from flattape.lifting.bytecode.tables import ITERABLE, PASSIVE, hook
from flattape.lifting.hooks.calls import call, lookup, python_method
from flattape.lifting.hooks.foreign import operand
from flattape.lifting.hooks.kept_pointers import call_watched
from flattape.lifting.hooks.views import (
    carries_traced,
    entry_of,
    is_plain_array,
    plain_views,
    traced_view,
    traced_views,
)
from flattape.origins import is_extension

# These never look inside their items.
CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict)
_FLOAT64 = np.dtype(np.float64)
_PASSIVE = PASSIVE.types
_SEQUENCE_ITERATORS = (type(iter(np.empty(0))), reversed, np.flatiter)
_EXAMPLES: list[Reversible[object]] = [[], deque(), OrderedDict(), {}, {}.values(), {}.items()]
_HOLDER_ITERATORS = {type(make(x)) for x in _EXAMPLES for make in (iter, reversed)}
__tracebackhide__ = True


@hook
def get_item(container: Any, key: object) -> object:
    """Return `container[key]`, with a traced value in place of a handle."""
    cls = type(container)
    if cls is np.ndarray:
        item = container[key]
        if type(item) is np.float64:
            return item if item == item else entry_of(container, item)
        if not loans or (recording := borrower(container)) is None:
            return item
        traced_view(container)  # refuses a view of another type
        return item if borrower(item) else Array(recording, item)
    if method := python_method(cls, "__getitem__"):
        return call(method, container, key)
    if issubclass(cls, dict) and lookup(cls, "__missing__") and key not in container:
        if method := python_method(cls, "__missing__"):
            return call(method, container, key)
        if isinstance(container, defaultdict) and container.default_factory is not None:
            container[key] = call(container.default_factory)
    if issubclass(cls, type) and lookup(cls, "__getitem__") is None and container is not type:
        method = getattr(container, "__class_getitem__", None)
        return container[key] if method is None else call(method, key)
    if issubclass(cls, (*CONTAINERS, type)):
        return container[key]
    container = operand(container, f"Indexing a {cls.__name__}")
    if loans and is_extension(container) and hasattr(cls, "__getitem__"):
        return call_watched(container.__getitem__, key)
    return plain_views(container[key])


@hook
def set_item(value: Any, container: Any, key: object) -> None:
    """Do `container[key] = value`. A plain array that is given a traced value becomes borrowed."""
    cls, given = type(container), type(value)
    if cls is np.ndarray:
        if given in _PASSIVE:
            container[key] = value
            return
        if given is Var and container.dtype is _FLOAT64 and borrower(container) is value.recording:
            container[key] = words_of(value)
            return
    elif cls is Array and (given is Var or given is Array):
        container[key] = value
        return
    if method := python_method(cls, "__setitem__"):
        call(method, container, key, value)
    elif issubclass(cls, CONTAINERS):
        is_spliced = type(key) is slice and issubclass(cls, list)
        container[key] = iterable(value) if is_spliced else value
    else:
        _store(container, key, value)


def _store(container: Any, key: Any, value: Any) -> None:
    """Store into an array, or into another container whose `__setitem__` cannot be lifted."""
    if is_plain_array(container) and container.dtype.kind == "O":
        if is_plain_array(np.broadcast_to(0, container.shape)[key]):  # more than one entry
            value = traced_view(value)
            value = value.astype(object) if type(value) is Array else value
        container[key] = value
        return
    value = traced_views(value)
    check_nothing_hidden("A store into an array", value)
    if type(container) is np.flatiter and carries_traced([value]):
        dispatch(SET_FLAT, (traced_view(container.base), key, value), {})
    elif is_plain_array(container) and carries_traced([value]):
        store(traced_view(container), key, value)
    else:
        operand(container, f"A store into a {type(container).__name__}")[key] = value


@hook
def delete_item(container: Any, key: object) -> None:
    if method := python_method(type(container), "__delitem__"):
        call(method, container, key)
    else:
        del container[key]


@hook
def iterable(value: Any) -> Any:
    """Return what to iterate over in place of `value`, so that no handle is seen as a NaN.

    An array is tested entry by entry, because the loop's body may borrow it.
    """
    cls = type(value)
    if cls is np.ndarray:
        if value.ndim == 1 and value.dtype == _FLOAT64:
            return _entries(value, value)
        traced_view(value)  # refuses a view of another type
        return value
    if cls in ITERABLE.types or cls is Flat or cls in _HOLDER_ITERATORS:
        return value
    if cls is GeneratorType:
        is_safe = is_lifted(value.gi_code) or value.gi_code in safe_code
        return value if is_safe else _stepping(value)
    if cls is np.flatiter:
        return _entries(value, value.base)
    if method := python_method(cls, "__iter__"):
        iterator = call(method, value)
        if hasattr(iterator, "send") and type(iterator) is not GeneratorType:
            check_nothing_hidden("A class that imitates a generator", iterator)
            return iterator
        has_own_steps = python_method(type(iterator), "__next__")
        return _stepping(iterator) if has_own_steps or iterator is value else iterable(iterator)
    if is_raw(cls):
        return _from_c_memory(iter(value), value)
    if lookup(cls, "__iter__") is None:
        return _indexing(value) if python_method(cls, "__getitem__") else value
    if issubclass(cls, CONTAINERS) or cls.__module__ in ("itertools", "builtins"):
        reads_memory = cls is memoryview or cls in _SEQUENCE_ITERATORS
        if not reads_memory:
            return value
    return _stepping(iter(traced_view(value)))


def _entries(entries: Iterable[float], array: np.ndarray) -> Iterator[Var | float]:
    for entry in entries:
        yield entry if entry == entry else entry_of(array, entry)


def _from_c_memory(entries: Iterator[object], memory: object) -> Iterator[object]:
    for entry in entries:
        check_nothing_hidden("A loop over a C array", memory)
        yield entry


def step(iterator: Any) -> object:
    """Return `next(iterator)`, with a traced value in place of a handle."""
    cls = type(iterator)
    if method := python_method(cls, "__next__"):
        return call(method, iterator)
    if cls is np.flatiter:
        return next(_entries([next(iterator)], iterator.base))
    if cls in _SEQUENCE_ITERATORS:
        _, (source,), *_ = iterator.__reduce__()
        if type(source) is np.ndarray and source.dtype == _FLOAT64:
            entry = next(iterator)
            return entry if entry.ndim or entry == entry else entry_of(source, entry)
        if isinstance(source, CONTAINERS):
            return next(iterator)
    elif cls is GeneratorType:
        if is_lifted(iterator.gi_code):
            return next(iterator)
    elif cls in ITERABLE.types or cls in _HOLDER_ITERATORS or cls.__module__ == "itertools":
        return next(iterator)
    check_nothing_hidden(f"The iterator of type {cls.__name__}", iterator)
    return next(iterator)


def _stepping(iterator: object) -> Generator[object, None, object]:
    while True:
        try:
            item = step(iterator)
        except StopIteration as stop:
            return stop.value  # for `yield from`
        yield item


def _indexing(sequence: object) -> Iterator[object]:
    index = 0
    while True:
        try:
            item = get_item(sequence, index)
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


safe_code.update(f.__code__ for f in (_entries, _from_c_memory, _stepping, _indexing))


@hook
def spread(arguments: object) -> object:
    """Return the `*arguments` of a call as a tuple, or as they are if they cannot be iterated."""
    if type(arguments) is tuple:
        return arguments
    can_iterate = lookup(type(arguments), "__iter__") or lookup(type(arguments), "__getitem__")
    return tuple(iterable(arguments)) if can_iterate else arguments


@hook
def mapping(value: object) -> object:
    """Return what to unpack with `**` in place of `value`, calling its methods as lifted code."""
    if isinstance(value, dict) or not (isinstance(value, Mapping) or hasattr(value, "keys")):
        return value
    return {key: get_item(value, key) for key in iterable(call(value.keys))}
