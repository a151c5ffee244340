"""Keeps the reads that a trace makes, with the objects that they found. See `reads`."""

from operator import getitem
from types import FunctionType
from typing import TypeVar

from flattape.origins import Origin, origin_of_module
from flattape.replay.outside import reads
from flattape.replay.outside.reads import Getter, Read, Reads
from flattape.replay.refusal import traced_line
from flattape.replay.symbols.symbol import Args, Kwargs

_Shadow = TypeVar("_Shadow")


class Ledger:
    """Gives each object from outside a register, and a *shadow*, which traced code gets instead."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.reads = Reads()
        self.found: reads.Found = [args, kwargs]
        self._shadows: list[object] = [None, None]
        self._is_argument = [True, True]  # then a float is an input, and an object may be another
        self._registers: dict[int, int] = {}  # by the ids of objects and of their shadows
        self._classes: set[type] = set()
        self._pinned: set[int] = set()

    def knows(self, value: object) -> bool:
        """Say whether a value is an outside object that has a register, or the shadow of one."""
        return id(value) in self._registers

    def register_of(self, value: object) -> int:
        """Return a value's register. One that has none, as a class may, is taken to be fixed."""
        if not self.knows(value):
            self._remember(self._append(reads.constant, 0, value), value)
        return self._registers[id(value)]

    def pinned(self, shadow: object) -> object:
        """Return the object behind a shadow, with a guard that a replay finds that very object."""
        register = self._registers[id(shadow)]
        if register not in self._pinned:
            self._pinned.add(register)
            self._append(reads.itself, register, None)
        return self.found[register]

    def guard_parts(self, register: int, names: tuple[str, ...]) -> None:
        """Guard that these attributes stay the same objects. Traced code does not get them."""
        for name in names:
            self._append(getattr, register, name)

    def guard_class(self, cls: type) -> None:
        """Guard all methods and properties of a user's class, since Python finds some by itself."""
        for base in cls.__mro__ if cls not in self._classes else ():
            if base not in self._classes and origin_of_module(base.__module__) is Origin.USER:
                parent, members = self.register_of(base), vars(base)
                whole = self._append(getattr, parent, "__dict__")
                self._guard(whole, reads.has_members, (reads.member_count(members),))
                for name, member in members.items():
                    if isinstance(member, FunctionType | property | staticmethod | classmethod):
                        self._append(reads.member, parent, name)
            self._classes.add(base)

    def _append(self, get: Getter, parent: int, key: object) -> int:
        """Make a read, and return its register. Until `_guard` is called, it tests identity."""
        value = get(self.found[parent], key)
        self.found.append(value)
        self._shadows.append(value)
        is_root = get is reads.constant or get is reads.global_variable
        self._is_argument.append(self._is_argument[parent] and not is_root)
        self.reads.reads.append(Read(get, parent, key, reads.never, value))
        self.reads.lines.append(self.reads.line(parent) if get is getitem else traced_line())
        return len(self.found) - 1

    def _guard(self, register: int, test: reads.Test, expected: object) -> None:
        self.reads[register] = self.reads[register]._replace(test=test, expected=expected)

    def _remember(self, register: int, shadow: _Shadow) -> _Shadow:
        """Enter and return a register's shadow, so that a second way to its object finds it."""
        self._registers[id(self.found[register])] = self._registers[id(shadow)] = register
        self._shadows[register] = shadow
        if self.reads[register].test is not reads.never:
            self.reads.distinct.append(register)
        else:
            self.reads.fixed.add(id(self.found[register]))
        return shadow
