"""Defines what an expression may refer to. Numbers and new arrays are left out, as harmless."""

import ast
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flattape.introspect.draws import RandomGenerator
from flattape.introspect.objects import BUFFERS
from flattape.origins import holds_no_data, package_of
from flattape.transforms.parallel.shard_call import Hole

if TYPE_CHECKING:
    from flattape.transforms.parallel.writes.bodies import Body

COLLECTIONS = list, set, deque
# No other thread can see a write to these. Each shard fills its holes anew.
_HARMLESS = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype)
_HARMLESS_TOO = Hole, threading.local
SYNCHRONISED = ("tqdm", "distributed")  # packages whose objects are made for threads
_MOST_ENTRIES, _MOST_ALIKE = 1000, 8  # of a container, which stand for the rest


@dataclass(frozen=True)
class Existing:
    """An object that is there before the call, or a part of it with `ndim` axes."""

    key: int
    item: Any = field(compare=False)
    ndim: int = 1  # 0 if the part may be a number, which `+=` would not change


class Made:
    """The containers or objects that one expression makes, with what they may hold."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.held: dict[Hashable, Referents] = defaultdict(set)  # by key, or None for any


class Bound(NamedTuple):
    """A method whose source can be read, with its object."""

    function: "Referent"
    owner: "Referent"


class LibraryMethod(NamedTuple):
    """A method that is known only by its name, with its object."""

    name: str
    owner: Existing | Made


class Nested(NamedTuple):
    """A function that is defined within the call."""

    node: ast.FunctionDef | ast.Lambda
    outer: "Body"


Referent = Existing | Made | Bound | LibraryMethod | Nested
Referents = set[Referent]


class Arguments(NamedTuple):
    """What the arguments of a call may refer to. Those in `anywhere` may fill any parameter."""

    positional: list[Referents]
    named: dict[str, Referents]
    anywhere: Referents

    def after(self, *first: Referents) -> "Arguments":
        return self._replace(positional=[*first, *self.positional])

    def at(self, position: int) -> Referents:
        return self.anywhere.union(*self.positional[position : position + 1])

    def all(self) -> Referents:
        return self.anywhere.union(*self.positional, *self.named.values())


def existing(*items: object) -> Referents:
    """Return the referents for these objects, without those that are harmless."""
    return {
        Existing(id(item), item, max(item.ndim, 1) if isinstance(item, np.ndarray) else 1)
        for item in items
        if not issubclass(type(item), _HARMLESS + _HARMLESS_TOO)
    }


def some_of(items: Iterable[object]) -> Referents:
    """Return the referents for a container's functions, and for a few others of each type."""
    found, counts = set[Referent](), Counter[type]()
    for item in list(islice(items, _MOST_ENTRIES)):
        counts[type(item)] += 1
        if counts[type(item)] <= _MOST_ALIKE or type(item) is FunctionType:
            found |= existing(item)
    return found


def is_data(item: object) -> bool:
    """Say whether an object has contents that could change, unlike a function, logger or lock."""
    cls = type(item)
    if isinstance(item, np.ndarray):
        return item.flags.writeable
    if isinstance(item, (*COLLECTIONS, *BUFFERS, dict, memoryview, SimpleNamespace)):
        return True
    if isinstance(item, type | tuple | Enum | np.ufunc) or package_of(cls) in SYNCHRONISED:
        return False
    is_container = package_of(cls) in ("numba", "collections", "argparse") and not callable(item)
    return is_container or not holds_no_data(cls)


def is_used_up(item: object) -> bool:
    """Say whether each use changes an object, as it does a random generator or an open file."""
    return isinstance(item, RandomGenerator | Iterator)
