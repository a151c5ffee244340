"""Keeping what `bwd` will get safe from later writes, also inside objects that are not pytrees.

`deepcopy` will not do: it fails on a factorisation or a lock, frees a C handle twice, skips
closures and breaks tests of identity. A snapshot notes what each object refers to. It gives back
the object itself if nothing within has changed since, and otherwise a copy of it as it was.
"""

import array
import copy
import ctypes
import dataclasses
import sys
from collections import deque
from contextlib import suppress
from enum import Enum
from functools import partial
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from flattape import lifting
from flattape.eager.array import Array
from flattape.eager.blocks import kept
from flattape.errors import ArgumentError, describe
from flattape.tape.recording import Recording, refused

_ATOMS = frozenset({float, int, bool, str, bytes, complex, type(None), np.float64})
_BUFFERS = ctypes.Array, array.array, bytearray
_HOLD_NO_DATA = sys.stdlib_module_names | {"flattape", "numba"}  # loggers, locks, tapes


class Snapshot:
    def __init__(self, recording: Recording, root: Any) -> None:
        self._root = root
        self._objects: dict[int, Any] = {}  # which also keeps their ids from being reused
        self._contents: dict[int, Any] = {}  # of the arrays and tables
        self._parts: dict[int, list[Any]] = {}  # of the others
        self._holders: dict[int, list[int]] = {}
        pending = [root]
        while pending:
            item = pending.pop()
            if (key := id(item)) in self._objects:
                continue
            self._objects[key] = item
            if (contents := _contents_of(recording, item)) is not None:
                self._contents[key] = contents
            elif (parts := _parts_of(item)) is not None:
                self._parts[key] = parts
                for part in parts if not _ATOMS.issuperset(map(type, parts)) else ():
                    if type(part) not in _ATOMS:
                        self._holders.setdefault(id(part), []).append(key)
                        pending.append(part)

    def restored(self) -> Any:
        objects = self._objects
        pending = [key for key, old in self._contents.items() if not _holds(objects[key], old)]
        pending += [key for key, old in self._parts.items() if not _refers_to(objects[key], old)]
        changed: set[int] = set()
        while pending:
            if (key := pending.pop()) not in changed:
                changed.add(key)
                pending += self._holders.get(key, ())
        return self._as_it_was(self._root, changed, {})

    def _as_it_was(self, item: Any, changed: set[int], made: dict[int, Any]) -> Any:
        key = id(item)
        if key not in changed or key in made:
            return made.get(key, item)
        if key in self._contents:
            old = self._contents[key]
            return made.setdefault(key, _copy_of(old))
        parts = (self._as_it_was(part, changed, made) for part in self._parts[key])
        if isinstance(item, tuple | FunctionType | MethodType) or type(item) is partial:
            return made.setdefault(key, _made_from(item, list(parts)))
        made[key] = _shell_of(item)  # before its parts, which may refer to it
        _fill(made[key], list(parts))
        return made[key]


def _copy_of(contents: Any) -> Any:
    if isinstance(contents, ctypes.Array):
        return type(contents).from_buffer_copy(contents)
    return contents.copy("K") if isinstance(contents, np.ndarray) else copy.deepcopy(contents)


def _contents_of(recording: Recording, item: Any) -> Any:
    if isinstance(item, _BUFFERS):
        recording.count_saved(memoryview(item).nbytes)
        return _copy_of(item)
    if not isinstance(item, np.ndarray):
        is_table = type(item).__module__.startswith("pandas") and hasattr(item, "iloc")
        return _copy_of(item) if is_table else None
    view = lifting.traced_views(item)
    if type(view) is not Array:
        return kept(recording, view)
    if not view.recording.flush_at:  # it has ended
        return None
    if not view.is_active():
        return kept(recording, view.plain())
    return kept(recording, view) if view.recording.serial < recording.serial else None


def _holds(item: Any, old: Any) -> bool:
    if isinstance(item, _BUFFERS):
        return bytes(item) == bytes(old)
    if type(item) is not np.ndarray or type(old) is not np.ndarray:
        return False
    return (item.shape, item.dtype) == (old.shape, old.dtype) and item.tobytes() == old.tobytes()


def _refers_to(item: Any, old: list[Any]) -> bool:
    parts = _parts_of(item) or []
    return len(parts) == len(old) and all(map(is_, parts, old))


def _parts_of(item: Any) -> list[Any] | None:
    """What `item` refers to, with keys and values in turn; None if it is not looked into."""
    kind = type(item)
    if isinstance(item, list | tuple | deque):
        return list(item)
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
    is_system = kind.__module__.partition(".")[0] in _HOLD_NO_DATA
    if isinstance(item, type | Enum) or (is_system and not is_data):
        return None
    return [part for pair in _attributes(item).items() for part in pair]


def _attributes(item: Any) -> dict[str, Any]:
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
    if isinstance(item, list | dict | deque):
        shell = copy.copy(item)
        shell.clear()
        return shell
    if not hasattr(kind, "__del__"):  # a copy would release what the original still uses
        with suppress(TypeError):  # part of it is written in C
            return object.__new__(kind)
    cause = f"A {kind.__name__} that a bwd rule needs has changed since fwd, and cannot be copied."
    fix = "Have fwd return the arrays that bwd needs among its residuals, in a tuple or dict."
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
