"""Writes the tables that `flattape_kernels.cuda.tasks` describes."""

import numpy as np

from flattape.replay.graph.op_codes import Code
from flattape.replay.plans.cuda.places import ENTRY, Places
from flattape.replay.plans.cuda.turns import Turn
from flattape_kernels.cuda.tasks import UNUSED

_Tasks = np.ndarray | list[tuple[Code, int, int, int, int]]  # the rows of one step


class Tables:
    """Collects a plan's steps, tasks and turns, and finds room for its scratch floats."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.sizes = list(places.used)  # of the arenas
        self.turns: list[tuple[int, Turn]] = []  # each with the number of steps before it
        self.extents: list[int] = []
        self._tasks: list[_Tasks] = []
        self._table: list[int | np.ndarray] = [places.views]
        self.n_entries = len(places.views)  # in the table
        self._free = list(places.used)

    def step(self, extent: int, tasks: _Tasks) -> None:
        if extent:
            self.extents.append(extent)
            self._tasks.append(tasks)

    def task(
        self, code: Code, extent: int, out: int, x: int, y: int, *parameters: int | np.ndarray
    ) -> None:
        """Add a step of one task that is not elementwise."""
        self.step(extent, [(code, out, x, y, self.n_entries)])
        for part in parameters:
            self.append(part)

    def copy(self, code: Code, extent: int, pairs: list[tuple[int, int]]) -> None:
        """Add a step that copies `extent` floats for each pair of a target and a source."""
        self.step(extent, [(code, target, source, UNUSED, UNUSED) for target, source in pairs])

    def append(self, entries: int | np.ndarray) -> None:
        self._table.append(entries)
        self.n_entries += len(entries) if isinstance(entries, np.ndarray) else 1

    def turn(self, turn: Turn) -> None:
        self.turns.append((len(self.extents), turn))

    def scratch(self, arena: int, size: int) -> int:
        """Reserve floats that last until `free_scratch`, and return their place."""
        start = self._free[arena]
        self._free[arena] += size
        self.sizes[arena] = max(self.sizes[arena], start + size)
        return start * ENTRY + arena

    def free_scratch(self) -> None:
        self._free = list(self.places.used)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps, the tasks and the table, as the kernel reads them."""
        firsts = np.cumsum([0, *map(len, self._tasks)])
        steps = np.stack([firsts, [*self.extents, 0]], axis=1)
        return steps, np.vstack(self._tasks), np.hstack([*self._table, 0])
