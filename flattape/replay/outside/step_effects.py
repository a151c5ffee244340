"""Notices and undoes what opaque steps change in the objects, arrays and globals in their reach.

A step is made once when it is traced, and again by each plan that is tried. All but the run that
counts are undone, as far as this can see.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from flattape.introspect.changes import Change, Global, Snapshot
from flattape.introspect.draws import RandomGenerator
from flattape.introspect.search import nearby_state
from flattape.replay.refusal import Unreplayable

_Result = TypeVar("_Result")


class Reach:
    """Holds all that the user's code in one trace's opaque steps could change."""

    def __init__(self) -> None:
        self.has_effects = False  # whether the steps were seen to change something
        self.also_read: list[np.ndarray] = []  # by traced code, so they must not change
        self._roots: dict[int, object] = {}
        self._names: dict[tuple[int, str], Global] = {}
        self._snapshots: list[Snapshot] = []

    def extend(self, call: object, pinned: list[object]) -> list[RandomGenerator]:
        """Take a snapshot of what a step is about to reach, and return the generators among it."""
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
        return [
            array for snapshot in self._snapshots for array in snapshot.contents.arrays.values()
        ]

    def changes(self) -> list[Change]:
        found = [change for snapshot in self._snapshots for change in snapshot.changed()]
        self.has_effects |= bool(found)
        return found

    def undo(self) -> None:
        for snapshot in reversed(self._snapshots):
            snapshot.undo()

    def settle(self) -> None:
        """Drop the snapshots, so that the changes since the trace began stay."""
        self._snapshots.clear()

    def run_or_undo(self, run: Callable[[], _Result | None]) -> _Result | None:
        """Return `run()`, and undo its changes if it raises or gives None."""
        roots = (
            (self._roots.values(), self._names.values())
            if self.has_effects
            else (self.also_read, ())
        )
        before, result = Snapshot(*roots), None
        try:
            found = run()
            if any(x is array for x, _ in before.changed() for array in self.also_read):
                raise Unreplayable("It reads what one of its callbacks changes.")
            result = found
        finally:
            if result is None:
                before.undo()
        return result
