"""Hooks for indexing and iteration."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

import numpy as np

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
from flattape.lifting.hooks.views import (
    carries_traced,
    entry_of,
    is_plain_array,
    plain_views,
    traced_view,
    traced_views,
)

CONTAINERS = (
    list,
    tuple,
    dict,
    set,
    frozenset,
    deque,
    OrderedDict,
)  # never look inside their items
_FLOAT64 = np.dtype(np.float64)
_PASSIVE = PASSIVE.types
_SEQUENCE_ITERATORS = (type(iter(np.empty(0))), reversed, np.flatiter)
__tracebackhide__ = True


@hook
def get_item(container: Any, key: Any) -> Any:
    kind = type(container)
    if kind is np.ndarray:
        item = container[key]
        if type(item) is np.float64:
            return item if item == item else entry_of(container, item)
        if not loans or (recording := borrower(container)) is None:
            return item
        traced_view(container)  # refuses a view of another type
        return item if borrower(item) else Array(recording, item)
    if method := python_method(kind, "__getitem__"):
        return call(method, container, key)
    if issubclass(kind, dict) and lookup(kind, "__missing__") and key not in container:
        if method := python_method(kind, "__missing__"):
            return call(method, container, key)
        if isinstance(container, defaultdict) and container.default_factory is not None:
            container[key] = call(container.default_factory)
    if issubclass(kind, type) and lookup(kind, "__getitem__") is None and container is not type:
        method = getattr(container, "__class_getitem__", None)
        return container[key] if method is None else call(method, key)
    if issubclass(kind, (*CONTAINERS, type)):
        return container[key]
    return plain_views(operand(container, f"Indexing a {kind.__name__}")[key])


@hook
def set_item(value: Any, container: Any, key: Any) -> None:
    kind, given = type(container), type(value)
    if kind is np.ndarray:
        if given in _PASSIVE:
            container[key] = value
            return
        if given is Var and container.dtype is _FLOAT64 and borrower(container) is value.recording:
            container[key] = words_of(value)
            return
    elif kind is Array and (given is Var or given is Array):
        container[key] = value
        return
    if method := python_method(kind, "__setitem__"):
        call(method, container, key, value)
    elif issubclass(kind, CONTAINERS):
        is_spliced = type(key) is slice and issubclass(kind, list)
        container[key] = iterable(value) if is_spliced else value
    else:
        _store(container, key, value)


def _store(container: Any, key: Any, value: Any) -> None:
    if is_plain_array(container) and container.dtype.kind == "O":
        if is_plain_array(np.broadcast_to(0, container.shape)[key]):  # more than one slot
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
def delete_item(container: Any, key: Any) -> None:
    if method := python_method(type(container), "__delitem__"):
        call(method, container, key)
    else:
        del container[key]


@hook
def iterable(value: Any) -> Any:
    """What to iterate over in place of `value`. Its array may be borrowed later, in mid-loop."""
    kind = type(value)
    if kind is np.ndarray:
        if value.ndim == 1 and value.dtype == _FLOAT64:
            return _entries(value, value)
        traced_view(value)  # refuses a view of another type
        return value
    if kind in ITERABLE.types or kind is Flat:
        return value
    if kind is GeneratorType:
        is_safe = is_lifted(value.gi_code) or value.gi_code in safe_code
        return value if is_safe else _stepping(value)
    if kind is np.flatiter:
        return _entries(value, value.base)
    if method := python_method(kind, "__iter__"):
        iterator = call(method, value)
        if hasattr(iterator, "send") and type(iterator) is not GeneratorType:
            check_nothing_hidden("A class that imitates a generator", iterator)
            return iterator
        has_own_steps = python_method(type(iterator), "__next__")
        return _stepping(iterator) if has_own_steps or iterator is value else iterable(iterator)
    if lookup(kind, "__iter__") is None:
        return _indexing(value) if python_method(kind, "__getitem__") else value
    if issubclass(kind, CONTAINERS) or kind.__module__ in ("itertools", "builtins"):
        reads_memory = kind is memoryview or kind in _SEQUENCE_ITERATORS
        if not reads_memory:
            return value
    return _stepping(iter(traced_view(value)))


def _entries(entries: Any, array: np.ndarray) -> Iterator[Any]:
    for entry in entries:
        yield entry if entry == entry else entry_of(array, entry)


def step(iterator: Any) -> Any:
    """`next(iterator)`."""
    kind = type(iterator)
    if method := python_method(kind, "__next__"):
        return call(method, iterator)
    if kind is np.flatiter:
        return next(_entries([next(iterator)], iterator.base))
    if kind in _SEQUENCE_ITERATORS:
        _, (source,), *_ = iterator.__reduce__()
        if type(source) is np.ndarray and source.dtype == _FLOAT64:
            entry = next(iterator)
            return entry if entry.ndim or entry == entry else entry_of(source, entry)
        if isinstance(source, CONTAINERS):
            return next(iterator)
    elif kind is GeneratorType:
        if is_lifted(iterator.gi_code):
            return next(iterator)
    elif kind in ITERABLE.types or kind.__module__ == "itertools":
        return next(iterator)
    check_nothing_hidden(f"The iterator of type {kind.__name__}", iterator)
    return next(iterator)


def _stepping(iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = step(iterator)
        except StopIteration as stop:
            return stop.value  # for `yield from`
        yield item


def _indexing(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = get_item(sequence, index)
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


safe_code.update(f.__code__ for f in (_entries, _stepping, _indexing))


@hook
def spread(arguments: Any) -> Any:
    """The `*arguments` of a call, as a tuple."""
    if type(arguments) is tuple:
        return arguments
    can_iterate = lookup(type(arguments), "__iter__") or lookup(type(arguments), "__getitem__")
    return tuple(iterable(arguments)) if can_iterate else arguments


@hook
def mapping(value: Any) -> Any:
    """What to unpack with `**` in place of `value`."""
    if isinstance(value, dict) or not (isinstance(value, Mapping) or hasattr(value, "keys")):
        return value
    return {key: get_item(value, key) for key in iterable(call(value.keys))}
