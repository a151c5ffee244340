"""Defines what an expression may refer to. Numbers and new arrays are left out, as harmless."""

import ast
import dataclasses
import re
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flattape.introspect.draws import RandomGenerator
from flattape.introspect.objects import BUFFERS
from flattape.origins import (
    OURS,
    holds_no_data,
    is_written_in_c,
    may_keep_arrays,
    origin_of_module,
    package_of,
    package_of_module,
)
from flattape.transforms.parallel.shard_call import Hole

if TYPE_CHECKING:
    from flattape.transforms.parallel.writes.bodies import Body

COLLECTIONS = list, set, deque
# No other thread can see a write to these. Each shard fills its holes anew.
_HARMLESS = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype)
_HARMLESS_TOO = Hole, threading.local
SYNCHRONISED = ("tqdm", "distributed")  # packages whose objects are made for threads
_STANDARD = """
    abc bisect builtins cmath collections contextlib copy dataclasses datetime decimal enum
    functools heapq itertools json logging math numbers operator pathlib posixpath queue random re
    fractions statistics string thread threading time types typing warnings
"""
_KNOWN = {"numpy", "scipy", "pandas", "numba", "optree", *OURS, *SYNCHRONISED, *_STANDARD.split()}
# Special methods that are followed where they are called, or that only serve to print or pickle.
_NAMED = re.compile(r"__(call|(post_)?init|enter|exit|next|repr|str|[gs]etstate|reduce|annot).*")
_CHANGES = re.compile(r"__(set|del|i(add|sub|mul|matmul|\w+div|pow|mod|and|x?or)_).*")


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


def entries_among(items: Collection[object]) -> Referents:
    """Return the referents for a container's entries, quickly if those are only numbers."""
    is_harmless = all(issubclass(cls, _HARMLESS) for cls in set(map(type, items)))
    return set() if is_harmless else existing(*items)


def classes_of(owners: Referents) -> Referents:
    classes = [type(x.item) for x in owners if type(x) is Existing]
    return existing(*classes, *[x.cls for x in owners if type(x) is Made])


def is_known(module: object) -> bool:
    """Say whether a module's functions go by their names, and keep no state between calls."""
    return package_of_module(module).strip("_") in _KNOWN


def is_readable(module: object) -> bool:
    """Say whether a module's source is followed."""
    is_synchronised = package_of_module(module) in SYNCHRONISED
    return may_keep_arrays(origin_of_module(str(module))) and not is_synchronised


def is_opaque(item: object) -> bool:
    """Say whether any use of an object or a class may run C code that is not known."""
    if isinstance(item, np.ndarray) and item.dtype == object:
        return True
    if callable(item) and is_known(getattr(item, "__module__", None)):  # as one of Cython's
        return False
    return _has_unknown_c(item if isinstance(item, type) else type(item))


@lru_cache(maxsize=1024)
def _has_unknown_c(cls: type) -> bool:
    if is_known(cls.__module__):
        return cls.__name__ == "LowLevelCallable"
    return any(is_written_in_c(base) for base in cls.__mro__ if not is_known(base.__module__))


@lru_cache(maxsize=1024)
def special_methods(cls: type, is_new: bool) -> list[FunctionType]:
    """Return the readable methods that Python or a library may call on an object, unnamed.

    Those that change it come only for an object that `is_new`: a store to another counts anyway.
    """
    found = []
    for base in [base for base in cls.__mro__ if is_readable(base.__module__)]:
        for name, member in vars(base).items():
            if isinstance(member, property) and is_new:
                found.append(member.fset)
            elif name.endswith("__") and not _NAMED.fullmatch(name):
                found.append(member if is_new or not _CHANGES.fullmatch(name) else None)
    is_generated = dataclasses.is_dataclass(cls)  # those of its methods that have no file
    return [
        x
        for x in found
        if type(x) is FunctionType and not (is_generated and x.__code__.co_filename[0] == "<")
    ]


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
