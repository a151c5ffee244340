"""Stands in for the built-in functions that iterate, sum or sort, and for `itertools`."""

import functools
import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from flattape.lifting.bytecode import tables
from flattape.lifting.bytecode.tables import HOOKS, OPERANDS, Arguments, Callee
from flattape.lifting.hooks.calls import (
    BY_CALLABLE,
    Chooser,
    always,
    as_it_is,
    call,
    lifted,
    lookup,
    python_method,
)
from flattape.lifting.hooks.items import get_item, iterable, mapping, step
from flattape.lifting.hooks.operators import is_less, truth
from flattape.lifting.substitutes.for_builtins import length

SortKey = Callable[[Any], object] | None  # the `key` of `sorted`, `min` or `max`
__tracebackhide__ = True


def iterating(callbacks: int, iterables: slice) -> Chooser:
    """Return the chooser for a function that only hands on items, without looking inside them.

    Its first `callbacks` arguments are functions, and it iterates over `args[iterables]`.
    """

    def run(function: Callee, /, *args: object, **kwargs: object) -> object:
        safe = [*map(lifted, args[:callbacks]), *args[callbacks:]]
        safe[iterables] = map(iterable, safe[iterables])
        if "iterable" in kwargs:
            kwargs["iterable"] = iterable(kwargs["iterable"])
        return function(*safe, **kwargs)

    return lambda function, args: partial(run, function)


over_first, over_all = iterating(0, slice(1)), iterating(0, slice(None))
BY_CALLABLE.enter((list, tuple, set, frozenset, deque, enumerate), over_first)
_NAMES = "batched combinations combinations_with_replacement cycle islice pairwise permutations tee"
for _name in vars(itertools).keys() & _NAMES.split():  # `batched` came with Python 3.12
    BY_CALLABLE[getattr(itertools, _name)] = over_first
for _function in (zip, itertools.chain, itertools.product, itertools.zip_longest):
    BY_CALLABLE[_function] = over_all
BY_CALLABLE[map] = iterating(1, slice(1, None))
BY_CALLABLE[functools.reduce] = iterating(1, slice(1, 2))
BY_CALLABLE[itertools.repeat] = as_it_is


@always(itertools.starmap)
def _starmap(function: Callee, rows: Iterable[Iterable[object]], /) -> Iterator[object]:
    return map(lambda row: call(function, *iterable(row)), iterable(rows))  # noqa: C417


@always(itertools.accumulate)
def _accumulate(
    iterable: Iterable[object], func: Callee | None = None, *, initial: object = None
) -> Iterator[object]:
    items = HOOKS["iterable"](iterable)
    return itertools.accumulate(items, lifted(func or operator.add), initial=initial)


def _selecting(function: Callee, args: Arguments) -> Callee:
    def run(predicate: "Callee | None", items: "Iterable[object]", /) -> "Iterator[object]":
        test = truth if predicate is None else lambda item: truth(call(predicate, item))
        return function(test, iterable(items))

    return run


for _selector in (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile):
    BY_CALLABLE[_selector] = _selecting


def _pairs(source: object) -> Any:
    """Return a mapping or an iterable of pairs in a form that `dict` can safely read."""
    if hasattr(source, "keys"):
        return mapping(source)
    return (tuple(iterable(pair)) for pair in iterable(source))


def of_pairs(function: Callee, args: Arguments) -> Callee:
    """Choose for `dict` and its kin, which take a mapping or an iterable of pairs."""
    return lambda *sources, **kwargs: function(*map(_pairs, sources), **kwargs)


BY_CALLABLE.enter((dict, OrderedDict), of_pairs)
always(defaultdict)(lambda *args, **kw: defaultdict(*args[:1], *map(_pairs, args[1:]), **kw))


@always(iter)
def _iter(value: object, /, *sentinel: object) -> object:
    if sentinel:
        return iter(lifted(value), *sentinel)
    if method := python_method(type(value), "__iter__"):
        return call(method, value)
    return value if lookup(type(value), "__next__") else iter(iterable(value))


@always(next)
def _next(iterator: Iterator[object], /, *default: object) -> object:
    try:
        return step(iterator)
    except StopIteration:
        if not default:
            raise
    return default[0]


@always(reversed)
def _reversed(sequence: Any, /) -> Iterator[object]:
    cls = type(sequence)
    if method := python_method(cls, "__reversed__"):
        return call(method, sequence)
    if cls is np.ndarray and sequence.ndim:
        return iter(iterable(sequence[::-1]))
    if lookup(cls, "__reversed__") is None and python_method(cls, "__getitem__"):
        return map(partial(get_item, sequence), reversed(range(length(sequence))))
    return reversed(sequence)


@always(sum)
def _sum(items: Iterable[Any], /, start: Any = 0) -> object:
    """Add up items by the hooks. Leading numbers go to Python's `sum`, which may round better."""
    if type(items) in (list, tuple, range) and tables.SCALARS.types.issuperset(map(type, items)):
        return sum(items, start) if type(start) in OPERANDS.types else _sum(iter(items), start)
    remaining, others = iter(iterable(items)), []

    def numbers() -> "Iterator[Any]":
        for item in remaining:
            if type(item) not in tables.SCALARS.types:
                others.append(item)
                return
            yield item

    total = sum(numbers(), start) if type(start) in tables.SCALARS.types else start
    for item in itertools.chain(others, remaining):
        total = HOOKS["add"](total, item)
    return total


class Ordered:
    """A sort key whose comparisons go through the hooks."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __lt__(self, other: object) -> bool:
        return is_less(self.value, other.value if type(other) is Ordered else other)

    def __gt__(self, other: object) -> bool:
        return truth(HOOKS["gt"](self.value, other.value if type(other) is Ordered else other))


def sort_key(key: SortKey) -> Callable[[object], object]:
    """Return a key function that runs `key` lifted, and whose results compare by the hooks."""

    def ordered(item: object) -> object:
        value = item if key is None else call(key, item)
        if type(value) in tables.SCALARS.types:
            return value
        is_flat = type(value) is tuple and tables.SCALARS.types.issuperset(map(type, value))
        return value if is_flat else Ordered(value)

    return ordered


def _ordering(function: Callee, args: tuple[Any, ...]) -> Callee:
    if len(args) == 1 and type(args[0]) in (list, tuple):  # noqa: SIM102
        if tables.SCALARS.types.issuperset(map(type, args[0])):
            return function

    def run(*args: object, key: SortKey = None, **kwargs: object) -> object:
        return function(
            *(map(iterable, args) if len(args) == 1 else args), key=sort_key(key), **kwargs
        )

    return run


BY_CALLABLE.enter((min, max, sorted), _ordering)


always(any)(lambda items, /: any(map(truth, iterable(items))))
always(all)(lambda items, /: all(map(truth, iterable(items))))
