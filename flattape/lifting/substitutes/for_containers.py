"""Stands in for the standard library's heaps, bisection and other work on a part of a container.

While an array is borrowed, a handle check would search the whole container at each call. These
touch only the items that the plain call does, and compare them by the hooks.
"""

import _heapq
import bisect
import builtins
import collections
import heapq
from collections.abc import Iterable, Iterator, MutableMapping
from functools import cache, partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

from flattape.eager.values.borrowed import loans
from flattape.eager.values.operands import SEQUENCES
from flattape.introspect.search import hides_handles
from flattape.lifting.bytecode.lifted import lifted_of
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import BY_CALLABLE, BY_MODULE, call
from flattape.lifting.hooks.items import get_item, iterable, set_item
from flattape.lifting.hooks.operators import is_match
from flattape.lifting.substitutes.for_builtins import length
from flattape.lifting.substitutes.for_iterables import Ordered, SortKey

__tracebackhide__ = True


def _while_borrowed(substitute: Callee, function: Callee, args: Arguments) -> Callee:
    return substitute if loans else function


class _Heap:
    """A view of a list, whose items compare by the hooks. Like C, it ignores overrides."""

    def __init__(self, items: list[object]) -> None:
        self._items = items

    def __len__(self) -> int:
        return list.__len__(self._items)

    def __getitem__(self, position: int) -> Ordered:
        return Ordered(list.__getitem__(self._items, position))

    def __setitem__(self, position: int, item: Ordered) -> None:
        list.__setitem__(self._items, position, item.value)

    def append(self, item: Ordered) -> None:
        list.append(self._items, item.value)

    def pop(self) -> Ordered:
        return Ordered(list.pop(self._items))


@cache
def _heapq_in_python() -> dict[str, Any]:
    """Return the functions that `heapq` defines in Python, before it replaces them with C's."""

    def refuse(*args: object) -> NoReturn:
        raise ImportError

    namespace = {"__name__": "heapq", "__builtins__": vars(builtins) | {"__import__": refuse}}
    loader: Any = heapq.__spec__.loader
    exec(loader.get_code("heapq"), namespace)
    return namespace


def _call_on_heap(function: Callee, heap: object, /, *items: object) -> object:
    is_whole = "heapify" in function.__name__  # then a search costs no more than the call
    if not isinstance(heap, list) or (is_whole and not hides_handles(heap)):
        return function(heap, *items)
    found = _heapq_in_python()[function.__name__](_Heap(heap), *map(Ordered, items))
    return found and found.value


for _function in vars(_heapq).values():
    if type(_function) is BuiltinFunctionType:
        BY_CALLABLE[_function] = partial(_while_borrowed, partial(_call_on_heap, _function))


class _Keys:
    """A view of the keys of a sequence's items, which are read and compared by the hooks."""

    def __init__(self, items: object, key: SortKey) -> None:
        self._items, self._key = items, key

    def __len__(self) -> int:
        return length(self._items)

    def __getitem__(self, position: int) -> Ordered:
        item = get_item(self._items, position)
        return Ordered(item if self._key is None else call(self._key, item))


def _bisect(
    search: Callee, a: object, x: object, lo: int = 0, hi: int | None = None, *, key: SortKey = None
) -> int:
    return search(_Keys(a, key), Ordered(x), lo, hi)


def _insort(
    search: Callee, a: Any, x: object, lo: int = 0, hi: int | None = None, *, key: SortKey = None
) -> None:
    call(a.insert, _bisect(search, a, x if key is None else call(key, x), lo, hi, key=key), x)


for _search, _insert in (
    (bisect.bisect_left, bisect.insort_left),
    (bisect.bisect_right, bisect.insort_right),
):
    BY_CALLABLE[_search] = partial(_while_borrowed, partial(_bisect, _search))
    BY_CALLABLE[_insert] = partial(_while_borrowed, partial(_insort, _search))


def find_in(items: Any, name: str, value: object, /, *bounds: int) -> int | bool | None:
    """Do the work of the method `index`, `count`, `remove` or `__contains__` of a sequence."""
    kind: Any = next(base for base in SEQUENCES if isinstance(items, base))
    if bounds:
        getattr(kind([0]), name)(0, *[0, 1, 1][: len(bounds)])  # Python's error, if it takes none
    start, stop, _ = slice(*[*bounds, None, None][:2]).indices(kind.__len__(items))
    candidates = enumerate(islice(kind.__iter__(items), start, stop), start)
    found: Iterator[int] = (i for i, item in candidates if is_match(item, value))
    if name == "count":
        return sum(1 for _ in found)
    position = next(found, None)
    if position is None:
        return getattr(kind(), name)(value)  # False, or Python's error
    if name == "remove":
        return kind.__delitem__(items, position)
    return position if name == "index" else True


def _count_elements(counts: MutableMapping[object, int], items: Iterable[object], /) -> None:
    for item in iterable(items):
        set_item(call(counts.get, item, 0) + 1, counts, item)


if _counter := getattr(collections, "_count_elements", None):  # behind `Counter.update`
    BY_CALLABLE[_counter] = partial(_while_borrowed, _count_elements)


def for_holder_in_python(function: FunctionType, args: Arguments) -> Callee | None:
    """Choose for a function of a module that only holds the user's objects, and hands them on."""
    return lifted_of(function) if loans else function


BY_MODULE.enter(("graphlib", "weakref", "_weakrefset"), for_holder_in_python)
BY_MODULE["sched"] = lambda function, args: lifted_of(function)  # it calls the user's actions
