"""The tables of `flattape_kernels.cuda.tasks`, while they are written."""

from typing import Any

import numpy as np

from flattape.replay.plans.cuda.places import ENTRY, Places
from flattape.replay.plans.cuda.turns import Turn
from flattape_kernels.cuda.tasks import UNUSED


class Tables:
    def __init__(self, places: Places) -> None:
        self.places = places
        self.sizes = list(places.used)  # of the arenas
        self.turns: list[tuple[int, Turn]] = []  # each with the number of steps before it
        self.extents: list[int] = []
        self._tasks: list[Any] = []
        self._table: list[Any] = [places.views]
        self.n_entries = len(places.views)  # in the table
        self._free = list(places.used)

    def step(self, extent: int, tasks: Any) -> None:
        if extent:
            self.extents.append(extent)
            self._tasks.append(tasks)

    def task(
        self, code: int, extent: int, out: int, x: int, y: int, *parameters: int | np.ndarray
    ) -> None:
        """A step of one task that is not elementwise."""
        self.step(extent, [(code, out, x, y, self.n_entries)])
        for part in parameters:
            self.append(part)

    def copy(self, code: int, extent: int, pairs: list[tuple[int, int]]) -> None:
        self.step(extent, [(code, target, source, UNUSED, UNUSED) for target, source in pairs])

    def append(self, entries: int | np.ndarray) -> None:
        self._table.append(entries)
        self.n_entries += len(entries) if isinstance(entries, np.ndarray) else 1

    def turn(self, turn: Turn) -> None:
        self.turns.append((len(self.extents), turn))

    def scratch(self, arena: int, size: int) -> int:
        """The place of floats that last until `free_scratch`."""
        start = self._free[arena]
        self._free[arena] += size
        self.sizes[arena] = max(self.sizes[arena], start + size)
        return start * ENTRY + arena

    def free_scratch(self) -> None:
        self._free = list(self.places.used)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps, the tasks and the table."""
        firsts = np.cumsum([0, *map(len, self._tasks)])
        steps = np.stack([firsts, [*self.extents, 0]], axis=1)
        return steps, np.vstack(self._tasks), np.hstack([*self._table, 0])
