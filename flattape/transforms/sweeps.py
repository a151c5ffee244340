"""Sweeping a recorded tape: plainly or, under nesting, recorded onto the level outside.

`level` is the recording whose words the tape, the seeds and the result are made of, or None.
There are no second-order rules: the tape of a recorded sweep is an ordinary tape.
"""

from typing import Any

import numpy as np

from flattape.native.call import record_kernel
from flattape.tape.recording import Recording
from flattape.transforms import crossing
from flattape.transforms.inputs import FIRST_INPUT
from flattape.transforms.results import Linearization
from flattape_kernels.cpu import sweeps

MAX_LANES = 32
LANE_BYTES = 32 << 20  # lanes may take this much, or as much as the tape itself


def level_for(recording: Recording, seeds_level: Recording | None) -> Recording | None:
    if recording.outer is None or seeds_level is None:
        return recording.outer or seeds_level
    return recording.outer.meet(seeds_level)


def _run(kernel: Any, level: Recording | None, *args: Any) -> None:
    if level is None:
        kernel(*args)
    else:
        record_kernel(kernel, level, *args)


def _edges(recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    storage = recording.storage
    return storage.first_edge, storage.expr_index, storage.partial


def _reverse(recording: Recording, level: Recording | None, last: int) -> None:
    adjoints = recording.storage.adjoints
    arrays = *_edges(recording), adjoints, adjoints.view(np.uint64)
    for block in reversed(recording.blocks):
        if block.start <= last:
            if block.stop <= last:
                _run(sweeps.reverse, level, *arrays, block.stop, last)
            crossing.backwards(recording, block, level, adjoints)
            last = block.start - 1
    _run(sweeps.reverse, level, *arrays, 0, last)


def _forward(
    recording: Recording, level: Recording | None, tangents: np.ndarray, first: int, last: int
) -> None:
    for block in recording.blocks:
        if block.start <= last:
            if first < block.start:
                _run(sweeps.forward, level, *_edges(recording), tangents, first, block.start - 1)
            crossing.forwards(recording, block, level, tangents)
            first = block.stop
    _run(sweeps.forward, level, *_edges(recording), tangents, first, last)


def _reverse_lanes(recording: Recording, lanes: np.ndarray, last: int) -> None:
    for block in reversed(recording.blocks):
        if block.start <= last:
            sweeps.reverse_lanes(*_edges(recording), lanes, block.stop, last)
            for lane in np.flatnonzero(lanes[block.start : block.stop].any(axis=0)):
                crossing.backwards(recording, block, None, lanes[:, lane])
            last = block.start - 1
    sweeps.reverse_lanes(*_edges(recording), lanes, 0, last)


def _forward_lanes(recording: Recording, lanes: np.ndarray, first: int, last: int) -> None:
    for block in recording.blocks:
        if block.start <= last:
            sweeps.forward_lanes(*_edges(recording), lanes, first, block.start - 1)
            for tangents in lanes.T:
                crossing.forwards(recording, block, None, tangents)
            first = block.stop
    sweeps.forward_lanes(*_edges(recording), lanes, first, last)


def gradient(recording: Recording, level: Recording | None, node: int) -> np.ndarray:
    """The tape's adjoints array, holding the derivatives of one node."""
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    if node:
        adjoints[node] = 1.0
        _reverse(recording, level, node)
    return adjoints


def pull_back(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """The inputs' adjoints, given the outputs'. The result is a view of the tape."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    _run(sweeps.add_seeds, level, adjoints, nodes, seeds)
    _reverse(recording, level, int(nodes.max(initial=0)))
    return adjoints[FIRST_INPUT : FIRST_INPUT + linear.inputs.size]


def push_forward(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """The outputs' tangents, given the inputs'."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    first = FIRST_INPUT + len(seeds)
    tangents = recording.storage.zeroed_adjoints(recording.n_nodes)
    tangents[FIRST_INPUT:first] = seeds
    _forward(recording, level, tangents, first, int(nodes.max(initial=0)))
    return tangents[nodes]


def jacobian_matrix(linear: Linearization) -> np.ndarray:
    """Words of the outer level, a row for each output, by whichever sweep needs fewer lanes."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    matrix = np.zeros((len(nodes), linear.inputs.size))
    inputs = np.arange(FIRST_INPUT, FIRST_INPUT + linear.inputs.size)
    rows = np.flatnonzero(nodes)
    # A pushforward from pullbacks costs one for each result, and needs them to be linear.
    is_forward = len(inputs) < len(rows) and all(b.rule.push_forward for b in recording.blocks)
    if recording.outer is not None:  # lanes are not recorded
        if is_forward:
            for j, node in enumerate(inputs):
                matrix[:, j] = push_forward(linear, recording.outer, 1.0 * (inputs == node))
        else:
            for i in rows:
                matrix[i] = gradient(recording, recording.outer, int(nodes[i]))[inputs]
        return matrix

    first, count = FIRST_INPUT + len(inputs), len(inputs) if is_forward else len(rows)
    budget = max(LANE_BYTES, recording.nbytes(recording.n_nodes, recording.n_edges))
    width = max(1, min(MAX_LANES, count, budget // (8 * recording.n_nodes)))
    lanes = np.empty((recording.n_nodes, width))
    for start in range(0, count, width):
        chunk = np.arange(start, min(start + width, count))
        lanes.fill(0.0)
        if is_forward:
            lanes[inputs[chunk], chunk - start] = 1.0
            _forward_lanes(recording, lanes, first, int(nodes.max()))
            matrix[:, chunk] = lanes[nodes, : len(chunk)]
        else:
            seeded = nodes[rows[chunk]]
            lanes[seeded, chunk - start] = 1.0
            _reverse_lanes(recording, lanes, int(seeded.max()))
            matrix[rows[chunk]] = lanes[FIRST_INPUT:first, : len(chunk)].T
    return matrix
