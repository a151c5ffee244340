"""Defines `Program`, a graph as a function of flat arrays, with its derivatives and its lanes.

Its inputs may be traced values. It is then one block on their tape.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from flattape.config import current_settings
from flattape.device import Device, DeviceArray, is_on_device
from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.values.operands import holds_traced, plain, shape_of
from flattape.eager.values.stand_in import RealArray
from flattape.replay.graph import passes
from flattape.replay.graph.graph import Graph, Input, Output
from flattape.replay.graph.nudges import nudged
from flattape.replay.graph.tie_sites import find_sites, with_recorded_tests
from flattape.replay.graph.tie_tests import with_tie_sum
from flattape.replay.plans.compiler import UNSEEDED, Compiler
from flattape.replay.plans.cuda.plan import DevicePlan
from flattape.replay.plans.plan import Plan
from flattape.replay.plans.range_watch import RangeWatch
from flattape.replay.symbols.trace import Trace, check_room
from flattape.tape.words import tags_in_use
from flattape_kernels.cpu.replay import graph as g

_Derived = TypeVar("_Derived", "Program", DevicePlan)


class Program:
    """A graph that can be called. It makes and keeps its plans and derived programs on demand."""

    def __init__(self, graph: Graph, sizes: list[int], compiler: Compiler) -> None:
        """Take the inputs' `sizes`. The program's outputs are the graph's after the guard sum."""
        self.graph, self.sizes, self.compiler = graph, sizes, compiler
        self.output_sizes = [size for _, size in graph.outputs()[1:]]
        self.has_calls = bool(graph.calls())
        self.harmless: set[Hashable] = set()  # signatures of ties that need no plain call
        # A run that may have left the range is given up, where a plain call can take its place.
        self.is_watched = compiler.has_derivatives
        self._plan: Plan | None = None
        self._derived: dict[Hashable, Any] = {}

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            with self.graph.store.lock:
                plan = self._plan or self.compiler.plan(self.graph)
                check_room(plan.nbytes)
                self._plan = plan
        return self._plan

    @cached_property
    def _watch(self) -> RangeWatch:
        return RangeWatch(self.plan)

    def plan_on(self, device: Device, n_mapped: int = 0) -> DevicePlan:
        """Return the plan for a GPU, in which the first `n_mapped` inputs have lanes."""

        def make() -> DevicePlan:
            plan = self.compiler.plan(self.graph, partial(DevicePlan, device, n_mapped=n_mapped))
            check_room(plan.host_bytes)
            return plan

        return self._cached(("device", device, n_mapped), make)

    @property
    def nbytes(self) -> int:
        own = (
            self.graph.nodes.nbytes
            + self.graph.edges.nbytes
            + (self._plan.nbytes if self._plan else 0)
        )
        return own + sum(x.nbytes for x in list(self._derived.values()) if x is not self)

    def __call__(
        self, inputs: Sequence[Any], device: Device | None = None, keep_on_device: bool = False
    ) -> Sequence[Output] | None:
        """Run the program on `Input`s and return its outputs, or None if a guard fails.

        With traced inputs it records one block, and the outputs come to the host.
        """
        if not (tags_in_use and holds_traced(inputs)):
            if device:
                return self.plan_on(device).run(inputs, keep_on_device)
            return (self._watch if self.is_watched else self.plan).run(inputs)
        numbers, has_left_range = plain(inputs), False
        outputs: Sequence[Output] | None
        if device:
            outputs = self(numbers, device)
        else:
            outputs, has_left_range = self._watch.run_for_tape(numbers)
            if has_left_range and self.is_watched:
                self._watch.run(numbers)
        if not outputs:
            return outputs
        # If there is no derivative, that must show while the plain call can still be made.
        pullback = self.pullback(tuple(i for i, x in enumerate(inputs) if holds_traced(x)))
        if has_left_range:  # and so must one that leaves the range
            pullback._watch.run([*numbers, *map(np.ones, self.output_sizes)])
        resident = {i: x.copy() for i, x in enumerate(inputs) if is_on_device(x)}
        block_op = _ProgramOp(self, tuple(outputs), device, resident)
        return list(block_op(*[0.0 if i in resident else x for i, x in enumerate(inputs)]))

    def _cached(self, key: Hashable, make: Callable[[], _Derived]) -> _Derived:
        with self.graph.store.lock:
            if key not in self._derived:
                self._derived[key] = make()
            return self._derived[key]

    def with_adjoints(self, wanted: Sequence[int], seeds: Sequence[int | None]) -> "Program":
        """Return the program with the adjoints of the `wanted` inputs as further outputs.

        Each output whose seed is None gets a further input, its cotangent.
        """
        sizes, numbers = list(self.sizes), [UNSEEDED]
        for seed, size in zip(seeds, self.output_sizes, strict=True):
            numbers.append(len(sizes) if seed is None else seed)
            sizes += [size] * (seed is None)
        graph = self.compiler.differentiated(self.graph, {i: sizes[i] for i in wanted}, numbers)
        return Program(graph, sizes, self.compiler)

    def with_tie_sum(self, wanted: Sequence[int], is_lone_slope: bool) -> "Program":
        """Return the program with a tie sum for its derivatives in the `wanted` inputs.

        That is a further output, unless nothing can tie. `find_sites` explains `is_lone_slope`.
        """
        graph = with_recorded_tests(self.graph, list(wanted))
        sites = find_sites(graph, list(wanted), is_lone_slope)
        if sites and not is_lone_slope:  # the rows of an inner Jacobian repeat their sites
            graph = self.compiler.simplified(graph)
            sites = find_sites(graph, list(wanted), is_lone_slope)
        graph = with_tie_sum(graph, sites) if sites else graph
        return self if graph is self.graph else Program(graph, self.sizes, self.compiler)

    def as_block_for(self, inputs: Sequence[Input]) -> "Program":
        """Return the program with a tie sum for those of its inputs that are traced, if any are."""
        wanted = tags_in_use and tuple(i for i, x in enumerate(inputs) if holds_traced(x))
        if not (wanted and current_settings().probe):
            return self

        def make() -> Program:
            tested = self.with_tie_sum(wanted, False)
            if tested.output_sizes == self.output_sizes:
                return self
            trace, words = self._new_trace(self.sizes)
            for i in wanted:
                words[i] = trace.nudgeable(words[i], self.sizes[i])
            trace.guard_sum, *found = trace.inline(tested.graph, np.array([words]))[0].tolist()
            outputs = list(zip(found, tested.output_sizes, strict=True))
            return Program(trace.whole(outputs), self.sizes, self.compiler)

        return self._cached(("ties", wanted), make)

    def nudged(self, first: int) -> "Program | None":
        """Return a program for the tie sums nearby, which are the outputs from `first` on.

        There is none if it would have to call the user's code once more.
        """

        def make() -> Program:
            kept = self.keeping(range(first, len(self.output_sizes)))
            return Program(nudged(kept.graph), self.sizes, self.compiler)

        program = self._cached("nudged", make)
        is_pure = not program.has_calls or all(x.is_pure for x in program.graph.calls().values())
        return program if is_pure else None

    def _new_trace(self, sizes: list[int]) -> tuple[Trace, list[int]]:
        """Begin a trace that shares this program's store. Return it, and its inputs' words."""
        trace = Trace(self.compiler, self.graph.store)
        return trace, [trace.add(g.INPUT, size, (), (i, 0, 0, 0)) for i, size in enumerate(sizes)]

    def keeping(self, outputs: Sequence[int]) -> "Program":
        """Return the program with only the outputs at these positions."""
        graph = passes.compacted(self.graph.keeping([0, *(1 + i for i in outputs)]))
        return Program(graph, self.sizes, self.compiler)

    def pullback(self, wanted: tuple[int, ...]) -> "Program":
        """Return a program from the inputs and the cotangents to the `wanted` inputs' adjoints."""
        count = len(self.output_sizes)
        adjoints = range(count, count + len(wanted))

        def make() -> Program:
            program = self.with_adjoints(wanted, [None] * count).keeping(adjoints)
            program.is_watched = False  # it runs in a sweep
            return program

        return self._cached(wanted, make)

    def in_lanes(self, mapped: int, width: int) -> "Program":
        """Return a program whose first `mapped` inputs and all outputs have `width` lanes.

        Its first output has the lanes' guard sums.
        """

        def make() -> Program:
            sizes = [size * width if i < mapped else size for i, size in enumerate(self.sizes)]
            trace, words = self._new_trace(sizes)
            strides = np.array(self.sizes) * (np.arange(len(sizes)) < mapped)
            graph = self.compiler.simplified(self.graph)
            found = trace.inline(graph, words + strides * np.arange(width)[:, None])
            outputs = [
                (trace.run_of(found[:, i, None] + np.arange(size)) if size else 0, width * size)
                for i, size in enumerate([1, *self.output_sizes])
            ]
            return Program(trace.whole(outputs), sizes, self.compiler)

        return self._cached(("lanes", mapped, width), make)


class _ProgramOp(BlockOp):
    """Records one run of a program as a block, whose derivatives are programs too."""

    cores = None

    def __init__(
        self,
        program: Program,
        outputs: tuple[Output, ...],
        device: Device | None,
        resident: dict[int, DeviceArray],
    ) -> None:
        """Keep the `resident` operands, which are on the device, since a tape cannot."""
        super().__init__(lambda *inputs: outputs)
        self._program, self._device, self._resident = program, device, resident

    def _operands(self, call: Call) -> list[Input]:
        return [self._resident.get(i, x) for i, x in enumerate(call.operands)]

    def pullback(self, call: Call, /, *cotangents: RealArray | None) -> Derivatives:
        wanted = tuple(np.flatnonzero(call.active).tolist())
        pairs = zip(cotangents, self._program.output_sizes, strict=True)
        seeds = [np.zeros(size) if x is None else x for x, size in pairs]
        found: Any = self._program.pullback(wanted)([*self._operands(call), *seeds], self._device)
        adjoints = dict(zip(wanted, found, strict=True))
        return [
            np.reshape(adjoints[i], shape_of(x)) if i in adjoints else None
            for i, x in enumerate(call.operands)
        ]

    def pushforward(self, call: Call, /, *tangents: RealArray | None) -> Derivatives:
        """Run the pullback's own pullback in the cotangents, in which it is linear."""
        program, moving = self._program, {i: x for i, x in enumerate(tangents) if x is not None}
        back = program.pullback(tuple(moving))
        forth = back.pullback(tuple(range(len(program.sizes), len(back.sizes))))
        ones = map(np.ones, program.output_sizes)
        return forth([*self._operands(call), *ones, *moving.values()], self._device) or []
