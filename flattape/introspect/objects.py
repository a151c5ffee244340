"""What an object refers to, through containers, attributes and closures, and edited copies of it.

`deepcopy` will not do: it fails on a factorisation or a lock, frees a C handle twice, skips
closures and breaks tests of identity. Here only what leads to an edit is copied.
"""

import array
import copy
import ctypes
import dataclasses
from collections import deque
from collections.abc import Iterable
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
    """Objects are known by their ids."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self.objects: dict[int, Any] = {}  # which also keeps their ids from being reused
        self.leaves: dict[int, Any] = {}  # the traced values, arrays and tables among them
        self._parts: dict[int, list[Any]] = {}
        self._holders: dict[int, list[int]] = {}
        pending = [root]
        while pending:
            item = pending.pop()
            if (key := id(item)) in self.objects:
                continue
            self.objects[key] = item
            if isinstance(item, (Traced, np.ndarray, *BUFFERS)) or _is_table(item):
                self.leaves[key] = item
            elif (parts := parts_of(item)) is not None:
                self._parts[key] = parts
                for part in parts if not _ATOMS.issuperset(map(type, parts)) else ():
                    if type(part) not in _ATOMS:
                        self._holders.setdefault(id(part), []).append(key)
                        pending.append(part)

    def changed(self) -> set[int]:
        """The objects that now refer to other things."""
        return {
            key
            for key, old in self._parts.items()
            if not same_parts(parts_of(self.objects[key]) or [], old)
        }

    def changes(self) -> dict[int, set[Any]]:
        """Those, each with the keys, attributes or positions that differ. None is a list's end."""
        found = {}
        for key in self.changed():
            item = self.objects[key]
            old, new = _by_name(item, self._parts[key]), named_parts(item)
            names = {x for x in old.keys() | new.keys() if old.get(x, self) is not new.get(x, self)}
            is_sequence = isinstance(item, list | deque)
            found[key] = {None if is_sequence and x not in old else x for x in names}
        return found

    def rebuilt(self, leaves: dict[int, Any], changed: Iterable[int] = ()) -> Any:
        """The root with these replacements, and with the `changed` objects as they were."""
        return self.edited(leaves, changed).get(id(self._root), self._root)

    def edited(
        self, leaves: dict[int, Any], changed: Iterable[int], is_current: bool = False
    ) -> dict[int, Any]:
        """The replacements and copies that `rebuilt` is made of, or else as they are now."""
        pending, edited, made = [*leaves, *changed], set(), dict(leaves)
        while pending:
            if (key := pending.pop()) not in edited:
                edited.add(key)
                pending += self._holders.get(key, ())
        parts = {key: parts_of(self.objects[key]) for key in edited} if is_current else self._parts
        _copied(self._root, edited, parts, made)
        return made

    def undo(self, keys: Iterable[int]) -> None:
        for key in keys:
            refill(self.objects[key], self._parts[key])


def _copied(item: Any, edited: set[int], parts: Any, made: dict[int, Any]) -> Any:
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


def refill(item: Any, parts: list[Any]) -> None:
    """Have a container, a cell or an object refer to these parts, and to no others."""
    if isinstance(item, CONTAINERS):
        item.clear()
    elif type(item) is not CellType:
        for name in attributes_of(item).keys() - parts[::2]:
            object.__delattr__(item, name)
    _fill(item, parts)


def named_parts(item: Any) -> dict[Any, Any]:
    return _by_name(item, parts_of(item) or [])


def _by_name(item: Any, parts: list[Any]) -> dict[Any, Any]:
    if isinstance(
        item, list | tuple | deque | FunctionType | MethodType | partial | CellType
    ) or recipe_of(item):
        return dict(enumerate(parts))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _is_table(item: Any) -> bool:
    return package_of(type(item)) == "pandas" and hasattr(item, "iloc")


def same_parts(parts: list[Any], old: list[Any]) -> bool:
    """Say whether two lists have the very same objects, in the same order."""
    return len(parts) == len(old) and all(map(is_, parts, old))


def parts_of(item: Any) -> list[Any] | None:
    """What `item` refers to, with keys and values in turn; None if it is not looked into."""
    kind = type(item)
    if isinstance(item, list | tuple | deque):
        return list(item)
    if recipe := recipe_of(item):
        return [recipe.f]
    if kind is FunctionType:
        return [item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ())]
    if kind is MethodType:
        return [item.__func__, item.__self__]
    if kind is partial:
        return [item.func, item.args, item.keywords]
    if kind is CellType:
        with suppress(ValueError):
            return [item.cell_contents]
        return []
    if isinstance(item, dict):
        return [part for pair in item.items() for part in pair]
    is_data = kind is SimpleNamespace or dataclasses.is_dataclass(kind)
    if isinstance(item, type | Enum) or (holds_no_data(kind) and not is_data):
        return None
    return [part for pair in attributes_of(item).items() for part in pair]


def attributes_of(item: Any) -> dict[str, Any]:
    found = dict(getattr(item, "__dict__", ()))
    for base in type(item).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(item)
    return found


def _made_from(item: Any, parts: list[Any]) -> Any:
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


def _shell_of(item: Any) -> Any:
    kind = type(item)
    if kind is CellType or kind is SimpleNamespace:
        return kind()
    if isinstance(item, CONTAINERS):
        shell = copy.copy(item)
        shell.clear()
        return shell
    if not hasattr(kind, "__del__"):  # a copy would release what the original still uses
        with suppress(TypeError):  # part of it is written in C
            return object.__new__(kind)
    cause = (
        f"A {kind.__name__} that a derivative needs has changed or holds traced values, and "
        "cannot be copied."
    )
    fix = "Take the arrays out of it, and pass them on in a tuple or dict."
    raise refused(ArgumentError(describe(cause, fix)))


def _fill(shell: Any, parts: list[Any]) -> None:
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
