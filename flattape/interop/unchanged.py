"""Tells whether all that a function can read is as it was: arguments, closures and globals."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from flattape.introspect.changes import ArraySnapshot
from flattape.introspect.objects import parts_of, same_parts
from flattape.introspect.recipes import recipe_of
from flattape.introspect.search import LEAVES, names_in, one_step_from
from flattape.origins import (
    Origin,
    is_numba_object,
    may_keep_arrays,
    origin_of,
    origin_of_module,
    package_of,
)

_MOST_OBJECTS, _MOST_BYTES = 1_000, 1 << 28  # past which a new recording is likely to cost less
# The objects of these packages hold none of a function's data, or else cannot change it.
_SKIPPED = frozenset(
    {"logging", "threading", "concurrent", "distributed", "tqdm", "pyarrow", "typing", "_abc"}
)
# Code that has one of these names may read what no search finds.
_UNSEEN = frozenset(
    {
        "open",
        "read",
        "load",
        "loadtxt",
        "genfromtxt",
        "fromfile",
        "environ",
        "getenv",
        "globals",
        "eval",
    }
)


class Unchanged:
    """A record of all that lies within reach of some objects. It is true while that stays so.

    It is false from the start if there is too much, or something whose contents are hidden.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._parts: dict[int, tuple[object, list[object]]] = {}
        self._arrays: ArraySnapshot[int] | None = None
        pending, arrays = list(roots), {}
        while pending:
            item = pending.pop()
            if (
                type(item) in LEAVES
                or id(item) in self._parts
                or package_of(type(item)) in _SKIPPED
            ):
                continue
            if len(self._parts) + len(pending) > _MOST_OBJECTS or _is_hidden(item):
                return
            self._parts[id(item)] = item, (parts := _readable_from(item))
            if not LEAVES.issuperset(map(type, parts)):
                pending += [x for x in parts if type(x) not in LEAVES and id(x) not in self._parts]
            if (array := _contents_of(item)) is not None:
                arrays[id(item)] = array
        if sum(array.nbytes for array in arrays.values()) <= _MOST_BYTES:
            self._arrays = ArraySnapshot(arrays)

    def __bool__(self) -> bool:
        return (
            self._arrays is not None
            and all(same_parts(_readable_from(item), old) for item, old in self._parts.values())
            and not self._arrays.changed()
        )


def _readable_from(item: Any) -> list[object]:
    if recipe := recipe_of(item):  # and not its plans
        return [recipe.f]
    if type(item) is dict:
        return parts_of(item) or []
    if type(item) is FunctionType and origin_of(item) is Origin.USER:
        names = names_in(item.__code__)
        imported = [sys.modules.get(name) for name in names if name not in item.__globals__]
        whole = map(item.__globals__.get, names if names & {"getattr", "vars"} else ())
        return [*one_step_from(item), *imported, *whole]  # a module among these is read in full
    return one_step_from(item)


def _contents_of(item: Any) -> np.ndarray | None:
    """Return the memory of an array or of another buffer, as an array."""
    if isinstance(item, np.ndarray):
        return None if item.dtype.hasobject and item.dtype.kind != "T" else item
    with suppress(TypeError, ValueError):
        return np.asarray(memoryview(item))
    return None


def _is_hidden(item: Any) -> bool:
    """Say whether an object is compiled code's, or is a function that may read a file."""
    cls = type(item)
    if cls is FunctionType:
        names = names_in(item.__code__) if origin_of(item) is Origin.USER else ()
        return any(name in _UNSEEN or name.startswith("read_") for name in names)
    maker = getattr(cls.__new__, "__self__", object)  # the base that is written in C
    is_foreign = all(may_keep_arrays(origin_of_module(x.__module__)) for x in (cls, maker))
    return (is_numba_object(item) or is_foreign) and not callable(item)
