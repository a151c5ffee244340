"""Sweeping many seeds at once, each in a lane of its own. These sweeps are never recorded."""

from collections.abc import Iterator

import numpy as np

from flattape.tape.recording import Recording
from flattape.transforms import crossing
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
    recording, outputs = linear.recording, np.asarray(linear.nodes, np.int64)
    first, count = FIRST_INPUT + linear.inputs.size, int(colours.max(initial=-1)) + 1
    nodes = np.arange(FIRST_INPUT, first) if is_forward else outputs
    budget = max(LANE_BYTES, recording.nbytes(recording.n_nodes, recording.n_edges))
    most = max(1, min(MAX_LANES, budget // (8 * recording.n_nodes)))
    for start in range(0, count, most):
        size = recording.n_nodes * min(most, count - start)
        lanes = recording.storage.zeroed_adjoints(size)[:size].reshape(recording.n_nodes, -1)
        last = sweeps.seed_lanes(lanes, nodes, colours, start)
        if is_forward:
            _forward(recording, lanes, first, int(outputs.max(initial=0)))
        else:
            _reverse(recording, lanes, last)
        yield start, lanes


def _reverse(recording: Recording, lanes: np.ndarray, last: int) -> None:
    for block in reversed(recording.blocks):
        if block.start <= last:
            sweeps.reverse_lanes(*edges_of(recording), lanes, block.stop, last)
            for lane in np.flatnonzero(lanes[block.start : block.stop].any(axis=0)):
                crossing.backwards(recording, block, None, lanes[:, lane])
            last = block.start - 1
    sweeps.reverse_lanes(*edges_of(recording), lanes, 0, last)


def _forward(recording: Recording, lanes: np.ndarray, first: int, last: int) -> None:
    for block in recording.blocks:
        if block.start <= last:
            sweeps.forward_lanes(*edges_of(recording), lanes, first, block.start - 1)
            for tangents in lanes.T:
                crossing.forwards(recording, block, None, tangents)
            first = block.stop
    sweeps.forward_lanes(*edges_of(recording), lanes, first, last)
