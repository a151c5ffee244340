"""Runs the plan of one lane on many."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from flattape import threads
from flattape.config import current_settings
from flattape.device import Device
from flattape.eager.values.operands import holds_traced, plain
from flattape.eager.values.stand_in import RealArray
from flattape.replay.cache import Path
from flattape.replay.plans.tied_calls import Tie, tie_sums
from flattape.replay.program import Program
from flattape.transforms.batches import axes
from flattape.transforms.batches.axes import Arguments, MappedArray
from flattape_kernels.cpu.replay import graph as g

# Copies of a plan are made for a power of two of lanes, within these bounds.
_MOST_LANES, _MOST_NODES, _MOST_FLOATS = 2048, 1 << 16, 1 << 23
_THREADS_FROM = 1 << 17  # floats in a chunk, from which Python is a small part of its time


def run_lanes(
    path: Path,
    given: Arguments,
    inputs: list[Any],
    lanes: np.ndarray,
    device: Device | None,
    stays: bool,
) -> tuple[np.ndarray, object, dict[int, Tie]]:
    """Run a path on `lanes`; return a mask of those that it serves, their results, and any ties.

    The mapped inputs come first among `inputs`. With `stays`, results are left on the device.
    """
    program = path.program.as_block_for([*given.mapped, *inputs[len(given.mapped) :]])
    guard_sums, outputs = _run(program, given.mapped, inputs, lanes, device, stays)
    is_done = np.ones(len(lanes), bool) if guard_sums is None else guard_sums[: len(lanes)] == 0
    count = len(path.captured.forms)
    ties: dict[int, Tie] = {}
    if len(outputs) > count and current_settings().probe:
        sums = tie_sums(outputs[count:])[: len(lanes)]
        if len(tied := np.flatnonzero(is_done & (sums != 0))):
            moving = sums[tied] - _staying(
                program.nudged(count), given, inputs, lanes[tied], device
            )
            for at, signature in zip(tied.tolist(), moving.tolist(), strict=True):
                if signature and not (tie := Tie(program, signature)).is_harmless():
                    ties[lanes.item(at)], is_done[at] = tie, False
    n_done = int(is_done.sum())
    done = slice(None) if guard_sums is None and not ties else np.flatnonzero(is_done)
    values = [
        output[done].reshape(n_done, *form.shape).astype(form.dtype, copy=False)
        for output, form in zip(outputs[:count], path.captured.forms, strict=True)
    ]

    def with_lanes(leaf: object) -> object:
        if any(leaf is value for value in values):
            return leaf
        axes.check_numeric(leaf)
        return np.full(n_done, leaf)

    return is_done, optree.tree_map(with_lanes, path.captured.build(values)), ties


def _staying(
    nearby: Program | None,
    given: Arguments,
    inputs: list[Any],
    lanes: np.ndarray,
    device: Device | None,
) -> np.ndarray:
    """Return the lanes' tie sums after a nudge, or 0 where that takes them off their path."""
    assert nearby  # lanes have no opaque steps
    guard_sums, outputs = _run(nearby, plain(given.mapped), plain(inputs), lanes, device, False)
    holds = True if guard_sums is None else guard_sums == 0
    return np.where(holds, tie_sums(outputs), 0.0)[: len(lanes)]


def _run(
    program: Program,
    mapped: Sequence[MappedArray],
    inputs: list[Any],
    lanes: np.ndarray,
    device: Device | None,
    stays: bool,
) -> tuple[np.ndarray | None, list[Any]]:
    """Return the lanes' guard sums, or None if all are 0, and their outputs."""
    if device is None or holds_traced([*mapped, *inputs]):
        return _in_copies(program, mapped, inputs, lanes, device)
    mapped = [x if len(lanes) == len(x) else x[lanes] for x in mapped]
    return program.plan_on(device, len(mapped)).run_lanes(mapped, inputs, stays)


def _in_copies(
    program: Program,
    mapped: Sequence[MappedArray],
    inputs: list[Any],
    lanes: np.ndarray,
    device: Device | None,
) -> tuple[np.ndarray, list[RealArray]]:
    """Run chunks of lanes through side-by-side copies of `program`, which a tape can hold.

    Return the guard sums and the outputs, with some lanes to spare.
    """
    sizes = program.graph.nodes[:, g.SIZE][program.graph.nodes[:, g.CODE] > g.VIEW]
    floats = int(sizes.sum()) + sum(program.sizes[: len(mapped)])
    most = min(_MOST_LANES, _MOST_NODES // (len(sizes) + 1), _MOST_FLOATS // (floats + 1))
    width = min(1 << max(most, 1).bit_length() - 1, 1 << (len(lanes) - 1).bit_length())
    in_lanes, shared = program.in_lanes(len(mapped), width), inputs[len(mapped) :]
    padded = np.resize(lanes, -(-len(lanes) // width) * width)

    def run(span: range) -> list[Any]:
        some = padded.reshape(-1, width)[span.start : span.stop]
        return [in_lanes([*(x[chunk] for x in mapped), *shared], device) for chunk in some]

    chunks, rest = run(range(1)), range(1, len(padded) // width)  # the first makes the plan
    if floats * width >= _THREADS_FROM and not holds_traced([*mapped, *shared]):
        chunks += [x for part in threads.each(run, threads.spans(rest)) for x in part]
    else:
        chunks += run(rest)
    guard_sums, *outputs = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
    pairs = zip(outputs, program.output_sizes, strict=True)
    return plain(guard_sums), [output.reshape(len(padded), size) for output, size in pairs]
