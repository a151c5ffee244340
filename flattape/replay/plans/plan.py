"""Defines `Plan`, which runs a graph on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from flattape.replay.graph.graph import Graph, PlainValue
from flattape.replay.graph.op_codes import LOOPS
from flattape.replay.plans.steps import array_of, python_steps, run_steps
from flattape_kernels.cpu.pointers import point_at
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay import layout
from flattape_kernels.cpu.replay.machine import SPARE, TILE

_IN_PLACE_FROM = 2048  # floats, from which an input or an output is not copied
_SPARE_WORKSPACES = 4


class Plan:
    """A graph, fused and laid out. Each run leases a workspace, so threads can share a plan."""

    def __init__(self, graph: Graph, fuses: bool, makes_calls: bool = True) -> None:
        self.graph = graph = Graph(graph.nodes.copy(), graph.edges, graph.store)  # tiles get marked
        nodes, edges, store = graph
        self._pool = store.pool[: store.size]
        self._inputs, self._outputs = graph.inputs(), graph.outputs()
        self._is_outside = self._outside_arena()
        extents = layout.extents_of(nodes, edges, LOOPS, self._is_outside)
        group = layout.groups(nodes, edges, extents, fuses)
        order = np.flatnonzero(extents != layout.IDLE)
        order = order[np.argsort(group[order], kind="stable")]
        self._offsets = np.where(self._is_outside, 0, -1)
        self._offsets[0], used = 0, store.size + SPARE + 8
        for node in self._inputs.values():
            if not self._is_outside[node]:
                self._offsets[node], used = used, used + int(nodes[node, g.SIZE])
        last = np.array([len(nodes) - 1])
        self.steps, self._size = layout.lay_out(
            nodes, edges, group, extents, order, last, self._offsets, used, TILE, len(nodes)
        )
        self._in_python = python_steps(graph, self.steps, makes_calls)
        self._idle: list[_Workspace] = []
        self.nbytes = (
            nodes.nbytes + edges.nbytes + self.steps.nbytes + 8 * (self._size + len(nodes))
        )

    def _outside_arena(self) -> np.ndarray:
        """Mark the large inputs and outputs, which are used in place and not copied.

        One that many scalars read stays in the arena, since scalars only reach that.
        """
        nodes, edges, _ = self.graph
        is_outside = nodes[:, g.CODE] == g.INPUT
        for word, length in self._outputs:
            is_outside[word >> g.SHIFT] |= length == nodes[word >> g.SHIFT, g.SIZE]
        is_outside &= nodes[:, g.SIZE] >= _IN_PLACE_FROM
        if is_outside.any():
            is_scalar = np.repeat(nodes[:, g.SIZE] == 1, nodes[:, g.COUNT])
            reads = np.bincount(edges[is_scalar, g.WORD] >> g.SHIFT, minlength=len(nodes))
            is_outside &= 64 * reads < nodes[:, g.SIZE]
        return is_outside

    def run(
        self,
        inputs: Sequence[PlainValue] | Mapping[int, PlainValue],
        driver: Callable[..., object] = run_steps,
    ) -> list[np.ndarray] | None:
        """Return the outputs after the guard sum, or None if a guard fails.

        `inputs` has, by number, values of the right sizes. Outputs are flat, and own their memory.
        """
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(self)
        addresses, held = space.addresses, []
        for number, place in space.copied:
            value = inputs[number]
            place[:] = value.ravel() if type(value) is np.ndarray else value
        for number, node in space.read_in_place:
            held.append(np.ascontiguousarray(inputs[number], np.float64).ravel())
            point_at(addresses, node, held[-1])
        results = list(space.results)
        for position, node, size in space.written_in_place:
            results[position] = np.empty(size)
            point_at(addresses, node, results[position])
        span = 0, len(self.steps)
        driver(self.graph, self.steps, self._in_python, addresses, space.spare, span, {})
        for position, run in space.read_out:
            results[position] = run(addresses).copy()
        if len(self._idle) < _SPARE_WORKSPACES:
            self._idle.append(space)
        return None if results.pop(0)[0] else results


class _Workspace:
    """The memory for one run of a plan, and how each input gets in and each output out."""

    def __init__(self, plan: Plan) -> None:
        nodes, offsets, is_outside = plan.graph.nodes, plan._offsets, plan._is_outside
        memory = np.empty(plan._size + 8)
        self._arena = arena = memory[-memory.ctypes.data % 64 // 8 :]
        arena[: len(plan._pool)] = plan._pool
        self.addresses = arena.ctypes.data + 8 * offsets
        self.spare = arena.ctypes.data + 8 * (len(plan._pool) + 7 & -8)
        self.copied, self.read_in_place = [], []
        for number, node in plan._inputs.items():
            if is_outside[node]:
                self.read_in_place.append((number, node))
            else:
                self.copied.append((number, arena[offsets[node] :][: nodes[node, g.SIZE]]))
        self.results: list[Any] = [None] * len(plan._outputs)
        self.written_in_place, self.read_out = [], []
        taken = set(plan._inputs.values())
        for position, (word, length) in enumerate(plan._outputs):
            node = word >> g.SHIFT
            if not is_outside[node]:
                view = arena[offsets[node] + (word & g.OFFSET) :][:length]
                self.read_out.append((position, lambda addresses, view=view: view))
            elif node in taken or length < nodes[node, g.SIZE]:
                self.read_out.append((position, partial(array_of, run=(word, length))))
            else:
                self.written_in_place.append((position, node, length))
                taken.add(node)
