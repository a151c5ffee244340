"""Lets a function run again as it first did, and then leaves all as that one call had left it."""

import math
from types import FunctionType

from flattape.introspect.changes import Snapshot
from flattape.introspect.draws import Draws, generators_among
from flattape.introspect.recipes import recipe_of
from flattape.introspect.search import nearby_state
from flattape.native.calls.saved_contents import restorers
from flattape.transforms.core.user_code import Function, code_of

_MOST_OBJECTS = 2000  # that are looked at before a call, which will probably have no tie
_MOST_FUNCTIONS = 4096

# Saving takes longer than a small gradient. So objects are saved only before a function's first
# call, and one that follows a probe; and generators only if it is known here to draw.
is_drawing: dict[int, bool] = {}  # by the id of its identity, since code is slow to hash
_identities: dict[int, object] = {}  # which keeps those ids from being reused


def learn(identity: object, before: "State") -> None:
    """Remember whether a function's call has drawn random numbers since that state."""
    if len(_identities) > _MOST_FUNCTIONS:
        is_drawing.clear()
        _identities.clear()
    _identities[id(identity)] = identity
    is_drawing[id(identity)] = not before.draws.have_repeated()


def identity_of(function: Function) -> object:
    """Return what all the functions share that were made by the same line of the user's."""
    if type(function) is FunctionType:
        inner = getattr(function, "__wrapped__", None)
        return function.__code__ if inner is None else identity_of(inner)
    if recipe := recipe_of(function):
        return identity_of(recipe.f)
    return code_of(function) or type(function)


class State:
    """The generators that a call can reach and, `with_objects`, its objects, arrays and globals."""

    def __init__(self, call: object, with_objects: bool, is_whole: bool = False) -> None:
        reads = nearby_state(call)
        self._objects: Snapshot | None = None
        found: list[object] = [*reads.generators]
        if with_objects:
            roots, names = [call, *map(vars, reads.functions)], reads.names + reads.stored
            self._objects = Snapshot(roots, names, math.inf if is_whole else _MOST_OBJECTS)
            found += self._objects.objects
        self._restorers = list(restorers(found)) if is_whole else []
        self.draws = Draws(generators_among(found))

    def changed(self) -> list[object]:
        """Return the objects that have changed since, with `draws` if a generator has."""
        changes = self._objects.changed() if self._objects else []
        return [x.target for x in changes] + [self.draws] * (not self.draws.have_repeated())

    def restore(self) -> None:
        if self._objects:
            self._objects.undo()
        for restore in self._restorers:
            restore()
        self.draws.rewind()
