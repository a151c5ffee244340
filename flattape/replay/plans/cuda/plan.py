"""Defines `DevicePlan`, which runs a graph on a GPU."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from flattape.device import (
    Device,
    DeviceArray,
    NoRoomError,
    making_room,
    resident_plans,
    warn_if_narrow,
    warn_once,
)
from flattape.errors import DeviceError
from flattape.replay.graph.graph import Graph, Input, Output
from flattape.replay.plans.cuda.launches import Launch, Limits, launches
from flattape.replay.plans.cuda.lowering import Lowering
from flattape.replay.plans.cuda.places import ENTRY, Places
from flattape.replay.plans.cuda.source import replay_source
from flattape.replay.plans.cuda.turns import Memory, Turn
from flattape.replay.plans.cuda.workspace import Workspace
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cuda.tasks import LANED, SHARED

LIMITS = Limits()
_SPARE_WORKSPACES = 4
_MANY_FLOATS, _OPERATIONS_PER_FLOAT = 1 << 16, 100  # past which the bus costs more than the rest
_Result = TypeVar("_Result")
Observer = Callable[[str], None]  # is told the label of each launch or turn, after it


class DevicePlan:
    """A graph as tables for a GPU. Each run leases a workspace, so threads can share a plan."""

    def __init__(self, device: Device, graph: Graph, n_mapped: int, fuses: bool) -> None:
        """Lower a graph whose first `n_mapped` inputs have lanes."""
        places = Places(graph, n_mapped, fuses)
        lowering = Lowering(places, n_mapped > 0, LIMITS)
        self.graph, self._device, self._pool = places.graph, device, places.pool
        self._tables, self._sizes = lowering.tables.arrays(), lowering.tables.sizes
        self._turns, self._results = lowering.tables.turns, lowering.results
        self._bounds = [(0, 0), *lowering.ends]
        self._spans: list[dict[int, tuple[int, int]]] = [{}, {}]  # of the inputs, by arena
        for number, node in sorted(graph.inputs().items()):
            start, arena = divmod(places.of(node << g.SHIFT), ENTRY)
            self._spans[arena][number] = start, start + int(graph.nodes[node, g.SIZE])
        ends = itertools.accumulate([size for _, size in graph.outputs()], initial=0)
        self._outputs = list(itertools.pairwise(ends))  # the guard sum comes first
        self._kernel = device.kernel(replay_source(), "run_steps")
        self._idle: dict[int, list[Workspace]] = defaultdict(list)  # by the device's number
        self._agenda = lru_cache(8)(partial(_agenda, self._tables[0], self._turns))
        self.host_bytes = sum(x.nbytes for x in (self.graph.nodes, self.graph.edges, *self._tables))
        n_sent = sum(stop - start for start, stop in self._spans[SHARED].values())
        self.nbytes = 2 * self.host_bytes + 8 * (self._sizes[SHARED] + n_sent)
        self._trips = [turn for _, turn in self._turns if turn.floats]
        work = np.diff(self._tables[0][:, 0]) * self._tables[0][:-1, 1]
        self._work = [int(part.sum()) for part in np.split(work, [self._bounds[1][0]])]
        products = graph.nodes[graph.having(g.PRODUCT)]
        self._work[n_mapped > 0] += int(products[:, g.SIZE] @ products[:, g.P2]) // 8
        resident_plans.add(self)

    def run(
        self, inputs: Sequence[Input], keep_on_device: bool, observe: Observer | None = None
    ) -> list[Output] | None:
        """Return the flat outputs after the guard sum, or None if a guard fails."""

        def work(space: Workspace) -> "list[Output] | None":
            memory = self._start(space, inputs, observe)
            results = memory.at(self._results, self._outputs[-1][1])
            found = self._device.empty(len(results)) if keep_on_device else np.empty(len(results))
            self._device.move(results, found)
            if (self._device.download(found[:1]) if keep_on_device else found)[0]:
                return None
            return [found[start:stop] for start, stop in self._outputs[1:]]

        return self._leasing(work, 1)

    def run_lanes(
        self,
        mapped: Sequence[np.ndarray | DeviceArray],
        inputs: Sequence[Input],
        keep_on_device: bool,
    ) -> tuple[np.ndarray | None, list[Output]]:
        """Run all lanes, and return their guard sums (None if all are 0) and the outputs.

        The lanes are the first axis of each output, as of each `mapped` input.
        """
        device, count = self._device, len(mapped[0])

        def work(space: Workspace) -> "tuple[np.ndarray | None, list[Output]]":
            memory, guard_sums = self._start(space, inputs, None), device.empty(count)
            outputs = [guard_sums.reshape(count, 1)]
            for start, stop in self._outputs[1:]:
                size = count * (stop - start)
                flat = device.empty(size) if keep_on_device else np.empty(size)
                outputs.append(flat.reshape(count, stop - start))
            done, chunk = 0, min(count, LIMITS.most_lanes)
            while done < count:
                lanes = slice(done, min(done + chunk, count))
                try:
                    self._run_chunk(space, memory, mapped, lanes, outputs)
                    done = lanes.stop
                except NoRoomError:
                    if chunk == 1:
                        raise
                    chunk = (lanes.stop - done + 1) // 2
            return device.download(guard_sums) if device.any(guard_sums) else None, outputs[1:]

        return self._leasing(work, count)

    def _start(self, space: Workspace, inputs: Sequence[Input], observe: Observer | None) -> Memory:
        """Load the inputs that have no lanes, and compute all that depends only on them."""
        space.load(inputs)
        if observe:
            observe("copying inputs")
        memory = Memory(self._device, space.arena, space.arena, 1, {})
        self._run_arena(SHARED, space, memory, observe)
        return memory

    def _run_chunk(
        self,
        space: Workspace,
        memory: Memory,
        mapped: Sequence[np.ndarray | DeviceArray],
        lanes: slice,
        outputs: list[np.ndarray | DeviceArray],
    ) -> None:
        device, count = self._device, lanes.stop - lanes.start
        memory = memory._replace(laned=device.empty(count * self._sizes[LANED]), n_lanes=count)
        for number, (start, _) in self._spans[LANED].items():
            chunk = mapped[number][lanes]
            target = memory.at(start * ENTRY + LANED, *chunk.shape[1:])
            device.move(chunk, target.transpose(-1, *range(target.ndim - 1)))
        self._run_arena(LANED, space, memory, None)
        results = memory.at(self._results, self._outputs[-1][1])
        for (start, stop), output in zip(self._outputs, outputs, strict=True):
            device.move(results[start:stop].transpose(), output[lanes])

    def _run_arena(
        self, arena: int, space: Workspace, memory: Memory, observe: Observer | None
    ) -> None:
        arrays: tuple[DeviceArray, ...] = (*space.tables, memory.shared, memory.laned)
        for item in self._agenda(*self._bounds[arena : arena + 2], memory.n_lanes):
            if isinstance(item, Launch):
                self._kernel(*item, *arrays)
            else:
                item.take(memory)
            if observe:
                observe(getattr(item, "label", "kernel launches"))

    def give_way(self) -> bool:
        """Drop the idle workspaces, and say whether there were any."""
        idle, self._idle = self._idle, defaultdict(list)
        return any(list(idle.values()))

    def _leasing(self, work: Callable[[Workspace], _Result], n_lanes: int) -> _Result:
        """Call `work` with a workspace, after a warning if the plan does not suit a GPU."""
        operations = self._work[SHARED] + n_lanes * self._work[LANED]
        warn_if_narrow("plan", "operations", operations, len(self._tables[1]), len(self._trips))
        floats = [turn.floats * (n_lanes if turn.has_lanes else 1) for turn in self._trips]
        if sum(floats) > max(_MANY_FLOATS, operations // _OPERATIONS_PER_FLOAT):
            label = self._trips[int(np.argmax(floats))].label
            cause = f"This plan moves {sum(floats):,} floats to the host and back ({label})."
            warn_once(cause, "Work in float64, and see docs/gpu.md for what stays on the CPU.")
        return making_room(partial(self._with_workspace, work))

    def _with_workspace(self, work: Callable[[Workspace], _Result]) -> _Result:
        idle = self._idle[self._device.number]
        try:
            space = idle.pop()
        except IndexError:
            space = None
        space = space or Workspace(
            self._device, self._tables, self._pool, self._spans[SHARED], self._sizes[SHARED]
        )
        try:
            result = work(space)  # it has waited for the device, so any stream may come next
        except BaseException:
            with suppress(DeviceError):  # before the workspace is freed
                self._device.wait()
            raise
        if len(idle) < _SPARE_WORKSPACES:
            idle.append(space)
        return result


def _agenda(
    steps: np.ndarray,
    turns: list[tuple[int, Turn]],
    start: tuple[int, int],
    stop: tuple[int, int],
    n_lanes: int,
) -> list[Launch | Turn]:
    """Order the launches and turns from `start` to `stop`, each a count of steps and of turns."""
    agenda: list[Launch | Turn] = []
    done = start[0]
    for step, turn in [*turns[start[1] : stop[1]], (stop[0], None)]:
        agenda += launches(steps[done:step, 1], done, n_lanes, LIMITS)
        agenda += [turn] if turn else []
        done = step
    return agenda
