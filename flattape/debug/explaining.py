"""Defines `explain`, which makes one call and looks at its tape or its plan."""

import time
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from flattape.debug.explanation import Explanation, Work
from flattape.debug.graphviz import Drawing
from flattape.device import Device
from flattape.errors import name_of
from flattape.introspect.recipes import recipe_of
from flattape.replay.cache import Note, Path, PlanCache
from flattape.replay.graph.graph import Graph
from flattape.replay.graph.op_codes import NAMES
from flattape.replay.plans.steps import Step, run_steps
from flattape.tape.recording import Recording
from flattape.transforms.batches import axes
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.derivatives import grad, value_and_grad
from flattape.transforms.jitted import Jitted, is_compiled_within
from flattape.transforms.mapped import Mapped
from flattape.transforms.sweep import sweeps
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay import machine

_SHOWN = NAMES | {int(g.PRODUCT): "matmul", int(g.POOL): "constants"}
_MOST_NAMES = 4  # in the name of a fused group


def explain(f: Function, /, *args: object, **kwargs: object) -> Explanation:
    """Run `f(*args, **kwargs)`, and return a report on how it is recorded or replayed.

    A function that is not jitted is recorded as for a derivative in its first argument, or in the
    `argnums` of a `grad`. One from `vmap` is explained by its first lane.
    """
    check_callable("explain", f)
    name, notes = name_of(f), []
    if type(f) is Mapped:
        given = axes.split(f.in_axes, args, kwargs)
        args, kwargs = given.of_lane([array[0] for array in given.mapped])
        notes = [f"This is the first of {given.count:,} lanes.", *_history(f.cache)]
        f = Jitted(f.function, f.options)
    if type(f) is Jitted:
        path = None if is_compiled_within(f) else f.cache.call(args, kwargs)[1]
        notes = notes or _history(f.cache)
        if path is not None:
            inputs = path.captured.inputs or path.captured.reads.fetch(args, kwargs)
            return _of_plan(name, path, inputs, f.cache.device_for(path), notes)
        f = f.function
    return _of_tape(name, f, args, kwargs, notes)


def _history(cache: PlanCache) -> list[str]:
    """Return a line for a cache's counts, for each retrace, and for any obstacle to replay."""

    def text(note: Note) -> str:
        return note.cause + (f" ({note.line[0]}:{note.line[1]})" if note.line else "")

    counts = f"traces: {cache.n_traces}, replays: {cache.n_replays}, plans kept: {len(cache.paths)}"
    notes = [counts, *(f"retraced: {text(note)}" for note in cache.retraces)]
    return notes + ([f"not replayed: {text(cache.obstacle)}"] if cache.obstacle else [])


def _of_tape(
    name: str, f: Function, args: tuple[object, ...], kwargs: dict[str, object], notes: list[str]
) -> Explanation:
    """Record and sweep one call, and explain its tape."""
    options: dict[str, Any] = {"argnums": 0 if args else (), "has_aux": False}
    if (recipe := recipe_of(f)) and recipe.transform in (grad, value_and_grad):
        f, options = recipe.f, recipe.options
    start = time.perf_counter()
    with linearize(f, args, Argnums(options["argnums"]), kwargs, options["has_aux"]) as linear:
        recording, recorded = linear.recording, time.perf_counter()
        sweeps.pull_back(linear, recording.outer, np.ones(linear.outputs.size))
        work = [
            Work("recording", 1, recorded - start),
            Work(
                "reverse sweep",
                1 + 2 * len(recording.segments.blocks()),
                time.perf_counter() - recorded,
            ),
        ]
        recorder = "native" if is_compiled_within(f) else "eager"
        sizes = recording.n_nodes, recording.n_edges, recording.bytes_in_use()
        drawing = _tape_drawing(recording, linear.inputs.size)
        return Explanation(name, recorder, *sizes, work, drawing, notes=notes)


def _tape_drawing(recording: Recording, n_inputs: int) -> Drawing:
    """Draw a tape without node 0. It has no op codes, so its nodes go by their operands."""
    names = ["constant", "1 operand", "2 operands", "many operands", "input", "block", "its result"]
    arities = np.diff(recording.storage.first_edge[1 : recording.n_nodes + 1].astype(np.int64))
    name_indices = np.append(np.minimum(arities, 3), np.full(len(recording.segments.blocks()), 5))
    name_indices[:n_inputs] = 4
    sources = [recording.storage.expr_index[: recording.n_edges].astype(np.int64) - 1]
    targets = [np.repeat(np.arange(len(arities)), arities)]
    for node, block in enumerate(recording.segments.blocks(), len(arities)):
        results = np.arange(block.start, block.stop) - 1
        operands = block.operand_nodes(recording) - 1
        name_indices[results], operands = 6, operands[operands >= 0]
        sources += [operands, np.full(len(results), node)]
        targets += [np.full(len(operands), node), results]
    return Drawing(
        names,
        name_indices,
        np.ones_like(name_indices),
        np.concatenate(sources),
        np.concatenate(targets),
    )


def _of_plan(
    name: str, path: Path, inputs: Any, device: Device | None, notes: list[str]
) -> Explanation:
    """Run the plan of `path` once, and explain it with the time of each operation."""
    plan: Any = path.program.plan_on(device) if device else path.program.plan
    seconds: dict[str, list[float]] = defaultdict(list)
    last = time.perf_counter()

    def note_time(operation: str) -> None:
        nonlocal last
        assert device is not None
        device.wait()
        before, last = last, time.perf_counter()
        seconds[operation].append(last - before)

    def timed(graph: Graph, steps: np.ndarray, in_python: dict[int, Step], *memory: Any) -> None:
        addresses, spare, _, kept = memory
        for operation, span in _batches(graph, steps):
            start = time.perf_counter()
            run_steps(graph, steps, in_python, addresses, spare, span, kept)
            seconds[operation].append(time.perf_counter() - start)

    if device:
        plan.run(inputs, True, note_time)
    else:
        plan.run(inputs, timed)
    work = [Work(operation, len(times), sum(times)) for operation, times in seconds.items()]
    work.sort(key=lambda x: -x.seconds)
    nodes, edges, _ = plan.graph
    targets = np.repeat(np.arange(len(nodes)), nodes[:, g.COUNT])
    names = [_SHOWN[code] for code in sorted(_SHOWN)]
    drawing = Drawing(
        names, nodes[:, g.CODE], nodes[:, g.SIZE], edges[:, g.WORD] >> g.SHIFT, targets
    )
    sizes = plan.graph.n_fused, len(edges), plan.nbytes
    return Explanation(
        name, "replay", *sizes, work, drawing, list(path.program.compiler.log), notes
    )


def _batches(graph: Graph, steps: np.ndarray) -> list[tuple[str, tuple[int, int]]]:
    """Return the operation and the span of each group, Python step and stretch of scalars."""
    others = np.append(np.flatnonzero(steps[:, 0] <= machine.PYTHON), len(steps))
    found, start = [], 0
    while start < len(steps):
        if steps[start, 0] > machine.PYTHON:
            operation, stop = "scalars, one by one", int(others[np.searchsorted(others, start)])
        else:
            stop = int(steps[start, 2])
            operation = _operation_of(graph, steps[start:stop, 1])
        found.append((operation, (start, stop)))
        start = stop
    return found


def _operation_of(graph: Graph, members: np.ndarray) -> str:
    """Name the operation of a step, whose `members` are one node or a fused group."""
    code, number = graph.nodes[members[0], [g.CODE, g.P0]]
    if code == g.CALL:
        return f"opaque: {graph.store.calls[number].name}"
    codes = Counter(graph.nodes[members, g.CODE].tolist())
    names = [_SHOWN[code] for code in sorted(codes, reverse=True)]  # the costliest come last
    listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
    return listed if len(members) == 1 else f"fused: {listed}"
