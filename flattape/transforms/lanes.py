"""Sweeping many seeds at once, each in a lane of its own. These sweeps are never recorded."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flattape.config import current_settings
from flattape.tape.blocks import Block
from flattape.tape.recording import Recording
from flattape.transforms import crossing, device_sweep
from flattape.transforms.inputs import FIRST_INPUT
from flattape.transforms.results import Linearization
from flattape.transforms.sweeps import edges_of
from flattape_kernels.cpu import sweeps

MAX_LANES = 32
LANE_BYTES = 32 << 20  # lanes may take this much, or as much as the tape itself


def swept(
    linear: Linearization, is_forward: bool, colours: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Seed each input, or else each output, with 1 in the lane of its colour, unless that is -1.

    Yields a first colour and the lanes from there on, with a row for each node, until all are done.
    """
    nodes = input_nodes(linear) if is_forward else np.asarray(linear.nodes, np.int64)
    for start, lanes in _empty_lanes(linear.recording, int(colours.max(initial=-1)) + 1):
        _sweep(linear, is_forward, lanes, sweeps.seed_lanes(lanes, nodes, colours, start))
        yield start, lanes


def carried(linear: Linearization, is_forward: bool, seeds: Sequence[Any]) -> tuple[Any, ...]:
    """Tangents of the outputs, or else adjoints of the inputs. A leaf is a matrix of lanes."""
    inputs, outputs = input_nodes(linear), np.asarray(linear.nodes, np.int64)
    sources, targets = (inputs, outputs) if is_forward else (outputs, inputs)
    given, parts = np.concatenate(seeds), []
    for start, lanes in _empty_lanes(linear.recording, given.shape[1]):
        _add(lanes, sources, given[:, start : start + lanes.shape[1]])
        _sweep(linear, is_forward, lanes, int(sources.max(initial=0)))
        parts.append(lanes[targets])
    found, layout = np.hstack(parts), linear.outputs if is_forward else linear.inputs
    return tuple(found[slot.start : slot.stop] for slot in layout.slots)


def input_nodes(linear: Linearization) -> np.ndarray:
    return np.arange(FIRST_INPUT, FIRST_INPUT + linear.inputs.size)


def _empty_lanes(recording: Recording, count: int) -> Iterator[tuple[int, np.ndarray]]:
    budget = max(LANE_BYTES, recording.nbytes(recording.n_nodes, recording.n_edges))
    most = max(1, min(MAX_LANES, budget // (8 * recording.n_nodes)))
    for start in range(0, count, most):
        size = recording.n_nodes * min(most, count - start)
        yield start, recording.storage.zeroed_adjoints(size)[:size].reshape(recording.n_nodes, -1)


def _sweep(linear: Linearization, is_forward: bool, lanes: np.ndarray, last_seeded: int) -> None:
    if is_forward:
        _forward(linear, lanes)
    elif device := current_settings().device:
        for lane in lanes.T:
            nodes, count = np.flatnonzero(lane), linear.recording.n_flushed
            lane[:count] = device_sweep.reverse(device, linear.recording, nodes, lane[nodes], count)
    else:
        _reverse(linear.recording, lanes, last_seeded)


def _reverse(recording: Recording, lanes: np.ndarray, last: int) -> None:
    for block in reversed(recording.blocks):
        if block.start <= last:
            sweeps.reverse_lanes(*edges_of(recording), lanes, block.stop, last)
            _cross(recording, block, lanes, is_forward=False)
            last = block.start - 1
    sweeps.reverse_lanes(*edges_of(recording), lanes, 0, last)


def _forward(linear: Linearization, lanes: np.ndarray) -> None:
    recording, first = linear.recording, FIRST_INPUT + linear.inputs.size
    last = int(np.max(linear.nodes, initial=0))
    for block in recording.blocks:
        if block.start <= last:
            sweeps.forward_lanes(*edges_of(recording), lanes, first, block.start - 1)
            _cross(recording, block, lanes, is_forward=True)
            first = block.stop
    sweeps.forward_lanes(*edges_of(recording), lanes, first, last)


def _cross(recording: Recording, block: Block, lanes: np.ndarray, is_forward: bool) -> None:
    if not block.rule.takes_lanes:
        cross = crossing.forwards if is_forward else crossing.backwards
        is_live = lanes[block.start : block.stop].any(axis=0) | is_forward
        for lane in np.flatnonzero(is_live):
            cross(recording, block, None, lanes[:, lane])
        return
    sources, targets = (block.operands, block.results)[:: 1 if is_forward else -1]
    seeds = [place and lanes[place.nodes()] for place in sources]
    carry = block.rule.push_forward if is_forward else block.rule.pull_back
    if carry and any(seed is not None and seed.any() for seed in seeds):
        for place, part in zip(targets, carry(recording, block, seeds), strict=True):
            if place is not None:
                _add(lanes, place.nodes(), part)


@np.errstate(all="ignore")
def _add(lanes: np.ndarray, nodes: np.ndarray, rows: np.ndarray) -> None:
    np.add.at(lanes, nodes, rows)
    lanes[0] = 0.0  # the passive entries' share
