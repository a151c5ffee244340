"""The guards on what a function has read: a list of reads, which a replay makes again.

Each read takes a part of an earlier result, its *register*, and tests it. Registers 0 and 1 are the
positional and keyword arguments.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from operator import getitem, is_
from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.device import axis_order, is_on_device
from flattape.eager.values.array import Array
from flattape.replay.refusal import Line
from flattape.replay.symbols.forms import is_exact

MISSING = object()
Getter = Callable[[Any, Any], Any]  # of the parent's object and a key
Test = Callable[[Any, Any, list[Any]], bool]  # of the value, what is expected, and all registers


class Read(NamedTuple):
    get: Getter
    parent: int
    key: Any
    test: Test  # not made if the value is the expected one itself
    expected: Any


class Reads:
    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.lines: list[Line | None] = []
        self.inputs: list[int] = []  # the register of each of the graph's
        self.distinct: list[int] = []  # registers whose objects are known by their types alone
        self.fixed: set[int] = set()  # the ids of the others, which none of those may be

    def __getitem__(self, register: int) -> Read:
        return self.reads[register - 2]

    def __setitem__(self, register: int, read: Read) -> None:
        self.reads[register - 2] = read

    def fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | int:
        """The graph's inputs, or else the register that has changed."""
        found = [args, kwargs]
        try:
            for get, parent, key, test, expected in self.reads:
                value = get(found[parent], key)
                if value is not expected and not test(value, expected, found):
                    return len(found)
                found.append(value)
        except Exception:  # the function will show it
            return len(found)
        ids = {id(found[register]) for register in self.distinct}
        if len(ids) < len(self.distinct) or not ids.isdisjoint(self.fixed):
            return 0
        return [found[register] for register in self.inputs]

    def name(self, register: int) -> str:
        """As the user would write it, more or less."""
        if register < 2:
            return ("args", "kwargs")[register]
        get, parent, key, _, _ = self[register]
        if get is global_variable:
            return key[1]
        if get is cell_contents:
            return key
        if get is getitem:
            return f"{self.name(parent)}[{key!r}]"
        if get is constant:
            return getattr(key, "__name__", type(key).__name__)
        return f"{self.name(parent)}.{key}" if type(key) is str else self.name(parent)

    def change(self, register: int) -> str:
        if register >= 2 and self[register].test is is_array:
            shape, dtype, _ = self[register].expected
            return f"{self.name(register)} is no longer {dtype} of shape {shape} in that layout."
        return f"{self.name(register)} has changed."

    def line(self, register: int) -> Line | None:
        return self.lines[register - 2] if register >= 2 else None


def itself(parent: Any, key: None) -> Any:
    return parent


def constant(parent: Any, value: Any) -> Any:
    return value


def global_variable(parent: Any, key: tuple[dict[str, Any], str]) -> Any:
    return key[0].get(key[1], MISSING)


def member(cls: type, name: str) -> Any:
    return cls.__dict__[name]


def cell_of(function: Any, position: int) -> Any:
    return function.__closure__[position]


def cell_contents(cell: Any, name: str) -> Any:
    return cell.cell_contents


def own_attribute(owner: Any, name: str) -> Any:
    """Without the help of a `__getattr__`."""
    with suppress(AttributeError):
        kind: Any = type(owner)
        return kind.__getattribute__(owner, name)
    return MISSING


def flattened(node: Any, key: None) -> Any:
    return optree.tree_flatten(node)


def called(function: Any, arguments: tuple[Any, ...]) -> Any:
    return function(*arguments[0], **dict(arguments[1]))


def never(value: Any, expected: Any, found: list[Any]) -> bool:
    return False


def is_register(value: Any, register: tuple[int], found: list[Any]) -> bool:
    return value is found[register[0]]


def has_type(value: Any, kind: tuple[type], found: list[Any]) -> bool:
    return type(value) is kind[0]


def equals(value: Any, expected: Any, found: Any = None) -> bool:
    if type(value) is not type(expected):
        return False
    if isinstance(value, float | np.floating):
        return value == expected and math.copysign(1, value) == math.copysign(1, expected)
    return bool(value == expected)


def has_items(value: Any, expected: tuple[Any, list[Any]], found: list[Any]) -> bool:
    """Atoms, or the keys of a dict."""
    kind, items = expected
    if type(value) is not kind or len(value) != len(items):
        return False
    return all(map(is_, value, items)) or all(
        x is y or equals(x, y) for x, y in zip(value, items, strict=True)
    )


def has_length(value: Any, expected: tuple[Any, int], found: list[Any]) -> bool:
    return type(value) is expected[0] and len(value) == expected[1]


def member_count(members: Any) -> int:
    """Without those that Python adds to a class when it is first copied or inspected."""
    added = ("__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__")
    return len(members) - len(members.keys() & added)


def has_members(members: Any, expected: tuple[int], found: list[Any]) -> bool:
    return member_count(members) == expected[0]


def is_number(value: Any, kind: tuple[type], found: list[Any]) -> bool:
    return value.__class__ is kind[0] and (kind[0] is float or is_exact(value))


def strides_of(array: Any) -> tuple[int, ...] | None:
    """None for C order, which is also how a value on a tape is read."""
    return None if type(array) is Array or array.flags.c_contiguous else array.strides


def is_array(value: Any, expected: tuple[Any, ...], found: list[Any]) -> bool:
    if type(value) is not np.ndarray and type(value) is not Array:
        return False
    dtype = value.dtype
    return (value.shape, dtype, strides_of(value)) == expected and (
        dtype.kind == "f" or is_exact(value)
    )


def is_device_array(value: Any, expected: tuple[Any, ...], found: list[Any]) -> bool:
    is_alike = is_on_device(value) and (value.shape, value.dtype, axis_order(value)) == expected
    return is_alike and is_exact(value)
