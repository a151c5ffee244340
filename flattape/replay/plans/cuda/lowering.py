"""Lowers a graph to the device's tables, once for each plan."""

from collections import defaultdict

import numpy as np

from flattape.replay.graph.graph import Run
from flattape.replay.graph.op_codes import ROWS
from flattape.replay.plans.cuda import turns
from flattape.replay.plans.cuda.launches import Limits
from flattape.replay.plans.cuda.places import ENTRY, Places
from flattape.replay.plans.cuda.sums import lower_sum
from flattape.replay.plans.cuda.tables import Tables
from flattape.replay.plans.steps import pullbacks_of
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay import layout
from flattape_kernels.cuda import tasks
from flattape_kernels.cuda.tasks import LANED, SHARED, UNUSED


class Lowering:
    """Fills `tables` with the steps of the shared arena, and then with those that have lanes."""

    def __init__(self, places: Places, has_lanes: bool, limits: Limits) -> None:
        self._places, self._graph, self._limits = places, places.graph, limits
        self._pullbacks = pullbacks_of(self._graph, self._graph.calls())
        self.tables = tables = Tables(places)
        self.ends = []  # for each arena, the numbers of steps and turns when its own are over
        elementwise = self._elementwise_tasks()
        for arena in (SHARED, LANED)[: 1 + has_lanes]:
            for members in places.groups[arena]:
                node = members.item(0)
                extent = places.extents.item(node)
                if self._graph.nodes[node, g.CODE] < g.COPY or extent == layout.IN_PYTHON:
                    self._lower(node)
                else:
                    tables.step(1 if extent == layout.SCALAR else extent, elementwise[members])
                tables.free_scratch()
            if arena == has_lanes:
                self.results = self._side_by_side(arena, self._graph.outputs())
            self.ends.append((len(tables.extents), len(tables.turns)))

    def _elementwise_tasks(self) -> np.ndarray:
        """Return a task for every node. Only those of the elementwise nodes mean anything."""
        nodes, edges, _ = self._graph
        table = np.full((len(nodes), 5), UNUSED)
        table[:, 0] = nodes[:, g.CODE]
        table[:, 1] = self._places.of_words(np.arange(len(nodes)) << g.SHIFT)
        for side in range(3):
            has_it = (nodes[:, g.CODE] >= g.COPY) & (nodes[:, g.COUNT] > side)
            words = edges[nodes[has_it, g.FIRST] + side, g.WORD]
            table[has_it, 2 + side] = self._places.of_words(words)
        return table

    def _side_by_side(self, arena: int, runs: list[Run]) -> int:
        """Copy `runs` side by side, so that they cross the bus at once. Return their place."""
        first = self.tables.scratch(arena, sum(length for _, length in runs))
        by_length, place = defaultdict(list), first
        for word, length in runs:
            by_length[length].append((place, self._places.of(word)))
            place += ENTRY * length
        for length, pairs in by_length.items():
            self.tables.copy(g.COPY, length, pairs)
        return first

    def _lower(self, node: int) -> None:
        """Add the steps and turns for a node that is not fused with others."""
        code, size, _, _, *parameters = self._graph.nodes[node].tolist()
        places, tables, runs = self._places, self.tables, self._graph.operands(node)
        arena, out = places.arena_of.item(node), places.of(node << g.SHIFT)
        if not size:
            return
        if code in (g.SUM, g.PEAK):
            lower_sum(tables, node, self._limits)
        elif code == g.PRODUCT:
            self._product(parameters, size, out, *[places.of(word) for word, _ in runs])
        elif code == g.GATHER:
            x, y, width = places.of(runs[0][0]), places.of(runs[1][0]), parameters[0]
            tables.task(tasks.GATHER, size, out, x, y, width, runs[0][1] // width)
        elif code == g.SCATTER:
            self._scatter(arena, parameters[0], size, out, *runs)
        elif code == g.CALL:
            call, pullback = self._graph.store.calls[parameters[0]], self._pullbacks.get(node)
            result, operands = (node << g.SHIFT, size), self._side_by_side(arena, runs)
            tables.turn(turns.opaque(call, pullback, runs, result, out, operands))
        else:
            tables.turn(turns.host_row(ROWS[code], size, out, self._side_by_side(arena, runs)))

    def _product(self, parameters: list[int], size: int, out: int, x: int, y: int) -> None:
        stack, rows, inner, flags = parameters
        columns, code = size // (stack * rows), tasks.PRODUCT
        if inner > self._limits.fan:
            self.tables.turn(turns.product(parameters, columns, out, x, y))
            code = tasks.MEND
        if code == tasks.PRODUCT or flags & g.ZERO_WINS:
            self.tables.task(code, size, out, x, y, rows, inner, columns, flags)

    def _scatter(self, arena: int, width: int, size: int, out: int, rows: Run, at: Run) -> None:
        """Add rows at indices that can change. Many are sorted at each run, to need no atomics."""
        tables, fan, count = self.tables, self._limits.fan, at[1]
        x, indices = self._places.of(rows[0]), self._places.of(at[0])
        if count <= fan:
            tables.task(tasks.SCATTER, size, out, x, indices, width, count)
            return
        order, arranged = tables.scratch(indices % ENTRY, count), tables.scratch(arena, rows[1])
        tables.turn(turns.sorting(count, order, indices))
        tables.task(tasks.GATHER, rows[1], arranged, x, order, width, count)
        common, stride = (arranged, indices, width, count, order), 1
        while stride < count:
            tables.task(tasks.ADD_RUNS, rows[1], UNUSED, *common, stride, stride * fan)
            stride *= fan
        tables.task(tasks.HEADS, size, out, *common)
