"""Lets a function run again as it first did, and then leaves all as that one call had left it."""

import array
import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from flattape.introspect.changes import LARGE_ABOVE, ArraySnapshot, Snapshot
from flattape.introspect.draws import Draws, generators_among
from flattape.introspect.objects import named_parts
from flattape.introspect.recipes import recipe_of
from flattape.introspect.search import nearby_state
from flattape.lifting.substitutes.for_threads import within_other_threads
from flattape.native.calls.saved_contents import restorers
from flattape.origins import Origin, origin_of_module
from flattape.transforms.core.user_code import Function, code_of

_MOST_OBJECTS = 2000  # that are looked at before a call, which will probably have no tie
_MOST_FUNCTIONS, _MOST_ENTRIES = 4096, 1 << 22


class Saved(Enum):
    """How much is saved before a call. Saving takes longer than a small gradient."""

    NOTHING = auto()
    GENERATORS = auto()  # for a function that draws
    OBJECTS = auto()  # for one that keeps numbers between calls, such as its last solution
    ARGUMENTS = auto()  # also large ones: for one that writes to those, or is not known


to_save: dict[int, Saved] = {}  # by the id of a function's identity, since code is slow to hash
_identities: dict[int, object] = {}  # which keeps those ids from being reused


def learn(identity: object, before: "State") -> None:
    """Remember what a function needs saved, from what its call has changed since that state."""
    if len(_identities) > _MOST_FUNCTIONS:
        to_save.clear()
        _identities.clear()
    _identities[id(identity)] = identity
    saved = Saved.NOTHING if before.draws.have_repeated() else Saved.GENERATORS
    saved = Saved.OBJECTS if before.has_lost_numbers() else saved
    to_save[id(identity)] = Saved.ARGUMENTS if before.large.changed() else saved


def identity_of(function: Function) -> object:
    """Return what all the functions share that were made by the same line of the user's."""
    if type(function) is FunctionType:
        inner = getattr(function, "__wrapped__", None)
        return function.__code__ if inner is None else identity_of(inner)
    if recipe := recipe_of(function):
        return identity_of(recipe.f)
    return code_of(function) or type(function)


class State:
    """The generators that a call can reach and, `with_objects`, its objects, arrays and globals.

    Unless it `is_whole`, it leaves out large arrays and all that is far from the call.
    """

    def __init__(
        self, call: object, with_objects: bool, is_whole: bool = False, large: Iterable[object] = ()
    ) -> None:
        """Also keep the `large` arrays, if they are not too large."""
        arrays = [x for x in large if type(x) is np.ndarray and x.flags.writeable]
        self.large = ArraySnapshot(
            {
                id(x): x
                for x in arrays
                if LARGE_ABOVE < x.size <= _MOST_ENTRIES and not x.dtype.hasobject
            }
        )
        reads = nearby_state(call)
        self._objects: Snapshot | None = None
        self.restorers: list[Callable[[], None]] = []
        found: list[object] = [*reads.generators]
        self._shared = within_other_threads() if with_objects else set()
        self._attributes = {id(vars(f)): vars(f) for f in reads.functions}
        if with_objects:
            roots, names = [call, *self._attributes.values()], reads.names + reads.stored
            self._objects = Snapshot(roots, names, math.inf if is_whole else _MOST_OBJECTS)
            found += self._objects.objects
        if is_whole:
            self.restorers = [*restorers(found), *_other_restorers(found)]
        self.draws = Draws(generators_among(found))

    def may_hold_a_cache(self) -> bool:
        """Say whether there is a dict that is empty, or has keys that are not names."""
        objects = self._objects.objects if self._objects else ()
        return any(
            not (x and all(type(key) is str and key.isidentifier() for key in x))
            for x in objects
            if isinstance(x, dict) and id(x) not in self._attributes
        )

    def has_changed(self) -> bool:
        return bool(self._objects and self._objects.changed()) or not self.draws.have_repeated()

    def has_lost_numbers(self) -> bool:
        """Say whether floats or arrays have been replaced or written to, as by a warm start."""
        for target, names in self._objects.changed() if self._objects else ():
            parts = named_parts(target) if names else {}
            if not names or any(isinstance(parts.get(x), float | np.ndarray) for x in names):
                return True
        return False

    def restore(self) -> None:
        """Put all back, but for the objects that another thread may have changed meanwhile."""
        if self._objects:
            self._objects.undo(but=self._shared | within_other_threads())
        for restore in self.restorers:
            restore()
        self.large.undo()
        self.draws.rewind()


def _other_restorers(objects: Iterable[Any]) -> Iterator[Callable[[], None]]:
    """Yield functions that put back what a `Snapshot` passes over: sets, buffers and classes."""
    classes: set[type] = set()
    for item in objects:
        if type(item) in (set, bytearray, array.array):
            yield partial(_refill, item, item.copy() if type(item) is set else item[:])
        classes.update(item.__mro__ if isinstance(item, type) else type(item).__mro__)
    for cls in classes:
        if origin_of_module(cls.__module__) is Origin.USER:
            yield partial(_reset, cls, dict(vars(cls)))


def _refill(container: Any, old: Any) -> None:
    if type(container) is not set:
        container[:] = old
    elif container != old:
        container.intersection_update(old)
        container.update(old)


def _reset(cls: type, old: dict[str, object]) -> None:
    for name, value in old.items():
        if vars(cls).get(name) is not value:
            setattr(cls, name, value)
