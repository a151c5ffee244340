"""What opaque steps could change: the objects, arrays and globals within their reach.

A step is made once when it is traced, and again by each plan that is tried. All but the run that
counts are undone, as far as this can see.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from flattape.introspect.objects import ObjectGraph
from flattape.introspect.search import nearby_state
from flattape.replay.outside.reads import MISSING
from flattape.replay.refusal import Unreplayable

Change = tuple[Any, set[Any]]  # an object, and the names that differ; none for an array
Global = tuple[dict[str, Any], str]


class Snapshot:
    def __init__(self, roots: Iterable[Any], names: Iterable[Global] = ()) -> None:
        self._globals = [(space, name, space.get(name, MISSING)) for space, name in names]
        self._graph = ObjectGraph([*roots, *(value for _, _, value in self._globals)])
        arrays = [x for x in self._graph.leaves.values() if type(x) is np.ndarray]
        self.arrays = [(x, x.copy()) for x in arrays if x.flags.writeable and not x.dtype.hasobject]

    def changes(self) -> list[Change]:
        found = [(self._graph.objects[key], names) for key, names in self._graph.changes().items()]
        found += [(x, set()) for x, old in self.arrays if x.tobytes() != old.tobytes()]
        return found + [
            (x, {name}) for x, name, old in self._globals if x.get(name, MISSING) is not old
        ]

    def undo(self) -> None:
        self._graph.undo(self._graph.changed())
        for array, old in self.arrays:
            if array.tobytes() != old.tobytes():
                array[...] = old
        for space, name, old in self._globals:
            if old is MISSING:
                space.pop(name, None)
            else:
                space[name] = old


class Reach:
    """That of the user's code in one trace's steps."""

    def __init__(self) -> None:
        self.has_effects = False  # whether the steps were seen to change something
        self.also_read: list[np.ndarray] = []  # by traced code, so they must not change
        self._roots: dict[int, Any] = {}
        self._names: dict[tuple[int, str], Global] = {}
        self._snapshots: list[Snapshot] = []

    def extend(self, call: Any, pinned: list[Any]) -> list[Any]:
        """Before a step is made. Returns the generators of random numbers that it could use."""
        near = nearby_state(call)
        names = {(id(x), name): (x, name) for x, name in (*near.names, *near.stored)}
        behind = nearby_state(
            [*pinned, *(space.get(name) for space, name in names.values())]
        ).functions
        roots = {id(x): x for x in (*pinned, *behind) if id(x) not in self._roots}
        names = {key: x for key, x in names.items() if key not in self._names}
        if roots or names:
            self._snapshots.append(Snapshot(roots.values(), names.values()))
            self._roots |= roots
            self._names |= names
        return near.generators

    def arrays(self) -> list[np.ndarray]:
        return [array for snapshot in self._snapshots for array, _ in snapshot.arrays]

    def changes(self) -> list[Change]:
        found = [change for snapshot in self._snapshots for change in snapshot.changes()]
        self.has_effects |= bool(found)
        return found

    def undo(self) -> None:
        for snapshot in reversed(self._snapshots):
            snapshot.undo()

    def settle(self) -> None:
        """The changes since the trace began are to stay."""
        self._snapshots.clear()

    def guarding(self, run: Callable[[], Any]) -> Any:
        """`run()`, which is undone if it fails or gives None."""
        roots = (
            (self._roots.values(), self._names.values())
            if self.has_effects
            else (self.also_read, ())
        )
        before, result = Snapshot(*roots), None
        try:
            found = run()
            if any(x is array for x, _ in before.changes() for array in self.also_read):
                raise Unreplayable("It reads what one of its callbacks changes.")
            result = found
        finally:
            if result is None:
                before.undo()
        return result
