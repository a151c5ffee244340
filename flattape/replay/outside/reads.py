"""Guards what a function has read from outside, by a list of reads that a replay makes again.

Each read takes a part of an earlier result, its *register*, and tests it. Registers 0 and 1 are the
positional and keyword arguments.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sized
from contextlib import suppress
from operator import getitem, is_
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.device import axis_order, is_on_device
from flattape.eager.values.array import Array
from flattape.eager.values.stand_in import Shape
from flattape.errors import Line
from flattape.replay.graph.graph import Input
from flattape.replay.symbols.forms import is_exact
from flattape.replay.symbols.symbol import Args, Function, Kwargs

MISSING = object()
Getter = Callable[[Any, Any], Any]  # of the parent's object and a key
Found = list[Any]  # the object in each register so far
Test = Callable[[Any, Any, Found], bool]  # of the value, what is expected, and all registers


class Read(NamedTuple):
    """One guard: `get(the parent register's object, key)` must pass `test`."""

    get: Getter
    parent: int
    key: Any
    test: Test  # not made if the value is the expected one itself
    expected: Any  # wrapped in a tuple where the value could be that object by chance


class Reads:
    """The reads of one trace in order, indexed by their registers."""

    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.lines: list[Line | None] = []
        self.inputs: list[int] = []  # the register of each input of the graph
        self.distinct: list[int] = []  # registers whose objects are known by their types alone
        self.fixed: set[int] = set()  # the ids of the others, which none of those may be

    def __getitem__(self, register: int) -> Read:
        return self.reads[register - 2]

    def __setitem__(self, register: int, read: Read) -> None:
        self.reads[register - 2] = read

    def fetch(self, args: Args, kwargs: Kwargs) -> list[Input] | int:
        """Make the reads again, and return the graph's inputs, or the register that has changed."""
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
        """Name a register's object more or less as the user would write it."""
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
        """Describe how a register has failed its test, for a message."""
        if register >= 2 and self[register].test is is_array:
            shape, dtype, _ = self[register].expected
            return f"{self.name(register)} is no longer {dtype} of shape {shape} in that layout."
        return f"{self.name(register)} has changed."

    def line(self, register: int) -> Line | None:
        return self.lines[register - 2] if register >= 2 else None


def itself(parent: object, key: None) -> object:
    return parent


def constant(parent: object, value: object) -> object:
    return value


def global_variable(parent: object, key: tuple[dict[str, object], str]) -> object:
    return key[0].get(key[1], MISSING)


def member(cls: type, name: str) -> object:
    return cls.__dict__[name]


def cell_of(function: Any, position: int) -> CellType:
    return function.__closure__[position]


def cell_contents(cell: CellType, name: str) -> object:
    return cell.cell_contents


def own_attribute(owner: object, name: str) -> object:
    """Return an attribute as it is found without the help of a `__getattr__`, or `MISSING`."""
    with suppress(AttributeError):
        cls: Any = type(owner)
        return cls.__getattribute__(owner, name)
    return MISSING


def flattened(node: Any, key: None) -> tuple[list[object], optree.PyTreeSpec]:
    return optree.tree_flatten(node)


def called(function: Function, arguments: tuple[Args, tuple[tuple[str, object], ...]]) -> object:
    return function(*arguments[0], **dict(arguments[1]))


def never(value: object, expected: object, found: Found) -> bool:
    """Fail, so that only the expected object itself passes the guard."""
    return False


def is_register(value: object, register: tuple[int], found: Found) -> bool:
    return value is found[register[0]]


def has_type(value: object, cls: tuple[type], found: Found) -> bool:
    return type(value) is cls[0]


def equals(value: Any, expected: Any, found: Found | None = None) -> bool:
    """Say whether two atoms have one type and value. The sign of a zero counts."""
    if type(value) is not type(expected):
        return False
    if isinstance(value, float | np.floating):
        return value == expected and math.copysign(1, value) == math.copysign(1, expected)
    return bool(value == expected)


def has_items(
    value: Any, expected: tuple[type[Collection[object]], list[object]], found: Found
) -> bool:
    """Say whether a container has the expected type, and the expected atoms as items or keys."""
    cls, items = expected
    if type(value) is not cls or len(value) != len(items):
        return False
    return all(map(is_, value, items)) or all(
        x is y or equals(x, y) for x, y in zip(value, items, strict=True)
    )


def has_length(value: Any, expected: tuple[type[Sized], int], found: Found) -> bool:
    return type(value) is expected[0] and len(value) == expected[1]


def member_count(members: Mapping[str, object]) -> int:
    """Count a class's members, without those that Python adds when it is copied or inspected."""
    added = ("__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__")
    return len(members) - len(members.keys() & added)


def has_members(members: Mapping[str, object], expected: tuple[int], found: Found) -> bool:
    return member_count(members) == expected[0]


def is_number(value: object, cls: tuple[type], found: Found) -> bool:
    return value.__class__ is cls[0] and (cls[0] is float or is_exact(value))


def strides_of(array: np.ndarray | Array) -> tuple[int, ...] | None:
    """Return an array's strides, or None for C order, which is also how a traced one is read."""
    return None if type(array) is Array or array.flags.c_contiguous else array.strides


def is_array(
    value: object, expected: tuple[Shape, np.dtype, tuple[int, ...] | None], found: Found
) -> bool:
    if type(value) is not np.ndarray and type(value) is not Array:
        return False
    dtype = value.dtype
    return (value.shape, dtype, strides_of(value)) == expected and (
        dtype.kind == "f" or is_exact(value)
    )


def is_device_array(value: Any, expected: tuple[Shape, np.dtype, list[int]], found: Found) -> bool:
    is_alike = is_on_device(value) and (value.shape, value.dtype, axis_order(value)) == expected
    return is_alike and is_exact(value)
