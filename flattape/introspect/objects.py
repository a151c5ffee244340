"""Finds what an object refers to, through containers, attributes and closures, and edits copies.

`deepcopy` will not do: it fails on a factorisation or a lock, frees a C handle twice, skips
closures and breaks tests of identity. Here only what leads to an edit is copied.
"""

import array
import copy
import ctypes
import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from flattape.eager.values.traced import Traced
from flattape.errors import ArgumentError, describe
from flattape.introspect.recipes import recipe_of
from flattape.origins import holds_no_data, package_of
from flattape.tape.recording import refused

CONTAINERS = list, dict, deque  # the nodes of a pytree that can change
BUFFERS = ctypes.Array, array.array, bytearray
_ATOMS = frozenset({float, int, bool, str, bytes, complex, type(None), np.float64})


class ObjectGraph:
    """The objects within reach of a root, and what each referred to when the graph was made.

    An object's key is its id. Traced values, arrays, buffers and pandas tables are leaves.
    """

    def __init__(self, root: object, limit: float = math.inf) -> None:
        """Look into about `limit` objects and items, and pass over containers that have more."""
        self._root = root
        self.objects: dict[int, Any] = {}  # which also keeps their ids from being reused
        self.leaves: dict[int, Any] = {}  # the objects that are leaves
        self._parts: dict[int, list[object]] = {}
        self._holders: dict[int, list[int]] = {}
        pending = [root]
        while pending:
            item = pending.pop()
            if (key := id(item)) in self.objects:
                continue
            self.objects[key] = item
            if isinstance(item, (Traced, np.ndarray, *BUFFERS)) or _is_table(item):
                self.leaves[key] = item
            elif limit < 0 or (isinstance(item, (*CONTAINERS, tuple)) and len(item) > limit):
                continue
            elif (parts := parts_of(item)) is not None:
                limit -= len(parts) / 4 + 1
                self._parts[key] = parts
                for part in parts if not _ATOMS.issuperset(map(type, parts)) else ():
                    if type(part) not in _ATOMS:
                        self._holders.setdefault(id(part), []).append(key)
                        pending.append(part)

    def changed(self) -> set[int]:
        """Return the keys of the objects that now refer to other things."""
        return {
            key
            for key, old in self._parts.items()
            if not same_parts(parts_of(self.objects[key]) or [], old)
        }

    def changes(self) -> dict[int, set[object]]:
        """Map each changed object to the keys, attributes or positions in it that differ.

        None stands for the positions past a sequence's old end.
        """
        found = {}
        for key in self.changed():
            item = self.objects[key]
            old, new = _by_name(item, self._parts[key]), named_parts(item)
            names = {x for x in old.keys() | new.keys() if old.get(x, self) is not new.get(x, self)}
            is_sequence = isinstance(item, list | deque)
            found[key] = {None if is_sequence and x not in old else x for x in names}
        return found

    def rebuilt(self, leaves: Mapping[int, object], changed: Iterable[int] = ()) -> Any:
        """Return the root with these `leaves` replaced, and the `changed` objects as they were.

        The objects that lead to them are copied, and the originals are left alone.
        """
        return self.edited(leaves, changed).get(id(self._root), self._root)

    def edited(
        self, leaves: Mapping[int, object], changed: Iterable[int], is_current: bool = False
    ) -> dict[int, Any]:
        """Return by key the replacements and the copies that `rebuilt` is made of.

        With `is_current`, a copy has the parts that its original has now, and not the old ones.
        """
        pending, edited, made = [*leaves, *changed], set(), dict(leaves)
        while pending:
            if (key := pending.pop()) not in edited:
                edited.add(key)
                pending += self._holders.get(key, ())
        parts = {key: parts_of(self.objects[key]) for key in edited} if is_current else self._parts
        _copied(self._root, edited, parts, made)
        return made

    def undo(self, keys: Iterable[int]) -> None:
        """Have these objects refer again to what they did when the graph was made."""
        for key in keys:
            refill(self.objects[key], self._parts[key])


def _copied(
    item: object, edited: set[int], parts: Mapping[int, Any], made: dict[int, object]
) -> object:
    """Return a copy of `item` if it is in `edited`, and else `item`. `made` gains each copy."""
    key = id(item)
    if key not in edited or key in made:
        return made.get(key, item)
    new = (_copied(part, edited, parts, made) for part in parts[key])
    if (
        isinstance(item, tuple | FunctionType | MethodType)
        or type(item) is partial
        or recipe_of(item)
    ):
        return made.setdefault(key, _made_from(item, list(new)))
    made[key] = _shell_of(item)  # before its parts, which may refer to it
    _fill(made[key], list(new))
    return made[key]


def refill(item: object, parts: list[object]) -> None:
    """Have a container, a cell or an object refer to these parts, and to no others."""
    if isinstance(item, CONTAINERS):
        item.clear()
    elif type(item) is not CellType:
        for name in attributes_of(item).keys() - parts[::2]:
            object.__delattr__(item, name)
    _fill(item, parts)


def named_parts(item: object) -> dict[object, object]:
    """Return what an object refers to, by key, attribute or position."""
    return _by_name(item, parts_of(item) or [])


def _by_name(item: object, parts: list[object]) -> dict[object, object]:
    if isinstance(
        item, list | tuple | deque | FunctionType | MethodType | partial | CellType
    ) or recipe_of(item):
        return dict(enumerate(parts))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _is_table(item: object) -> bool:
    return package_of(type(item)) == "pandas" and hasattr(item, "iloc")


def same_parts(parts: Sequence[object], old: Sequence[object]) -> bool:
    """Say whether two lists have the very same objects, in the same order."""
    return len(parts) == len(old) and all(map(is_, parts, old))


def parts_of(item: Any) -> list[object] | None:
    """Return what `item` refers to, with keys and values in turn; None if it is not looked into."""
    cls = type(item)
    if isinstance(item, list | tuple | deque):
        return list(item)
    if recipe := recipe_of(item):
        return [recipe.f]
    if cls is FunctionType:
        return [item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ())]
    if cls is MethodType:
        return [item.__func__, item.__self__]
    if cls is partial:
        return [item.func, item.args, item.keywords]
    if cls is CellType:
        with suppress(ValueError):
            return [item.cell_contents]
        return []
    if isinstance(item, dict):
        return [part for pair in item.items() for part in pair]
    is_data = cls is SimpleNamespace or dataclasses.is_dataclass(cls)
    if isinstance(item, type | Enum) or (holds_no_data(cls) and not is_data):
        return None
    return [part for pair in attributes_of(item).items() for part in pair]


def attributes_of(item: object) -> dict[str, object]:
    """Return the attributes in an object's `__dict__` and `__slots__`."""
    found = dict(getattr(item, "__dict__", ()))
    for base in type(item).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = member.__get__(item)
    return found


def _made_from(item: Any, parts: list[Any]) -> object:
    """Make an object like `item` from new parts, where it cannot be made empty and then filled."""
    if isinstance(item, tuple):
        return tuple.__new__(type(item), parts)
    if recipe := recipe_of(item):
        return recipe.transform(*parts, **recipe.options)
    if type(item) is MethodType:
        return MethodType(*parts)
    if type(item) is partial:
        return partial(parts[0], *parts[1], **parts[2])
    defaults, by_keyword, *cells = parts
    function = FunctionType(item.__code__, item.__globals__, item.__name__, defaults, tuple(cells))
    function.__kwdefaults__, function.__dict__ = by_keyword, item.__dict__
    return function


def _shell_of(item: object) -> object:
    """Return an empty object of the class of `item`, or raise if there is no safe way to."""
    cls = type(item)
    if cls is CellType or cls is SimpleNamespace:
        return cls()
    if isinstance(item, CONTAINERS):
        shell = copy.copy(item)
        shell.clear()
        return shell
    if not hasattr(cls, "__del__"):  # a copy would release what the original still uses
        with suppress(TypeError):  # part of it is written in C
            return object.__new__(cls)
    cause = (
        f"A {cls.__name__} that a derivative needs has changed or holds traced values, and "
        "cannot be copied."
    )
    fix = "Take the arrays out of it, and pass them on in a tuple or dict."
    raise refused(ArgumentError(describe(cause, fix)))


def _fill(shell: object, parts: list[Any]) -> None:
    """Give an empty container, cell or object these parts, listed as `parts_of` lists them."""
    if type(shell) is CellType:
        for part in parts:
            shell.cell_contents = part
    elif isinstance(shell, list | deque):
        shell.extend(parts)
    elif isinstance(shell, dict):
        shell.update(zip(parts[::2], parts[1::2], strict=True))
    else:
        for name, part in zip(parts[::2], parts[1::2], strict=True):
            if type(getattr(type(shell), name, None)) is MemberDescriptorType:
                object.__setattr__(shell, name, part)
            else:
                vars(shell)[name] = part
