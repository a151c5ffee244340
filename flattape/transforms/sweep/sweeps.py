"""Sweeps a recorded tape: plainly or, under nesting, recorded onto the level outside.

`level` is the recording whose words the tape, the seeds and the result are made of, or None.
There are no second-order rules: the tape of a recorded sweep is an ordinary tape.
"""

from typing import TYPE_CHECKING

import numpy as np

from flattape.config import current_settings
from flattape.eager.values.kernel_calls import record_kernel
from flattape.tape.recording import Recording
from flattape.tape.segments.table import WITH_EDGES
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import device_sweep
from flattape_kernels.cpu import plain_sweep, sweeps
from flattape_kernels.cpu.segments import REPEAT

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher


def level_for(recording: Recording, seeds_level: Recording | None) -> Recording | None:
    """Return the level that records a sweep of this tape with such seeds, or None if none does."""
    if recording.outer is None or seeds_level is None:
        return recording.outer or seeds_level
    return recording.outer.meet(seeds_level)


def _run(kernel: "CPUDispatcher", level: Recording | None, *args: object) -> None:
    if level is None:
        kernel(*args)
    else:
        record_kernel(kernel, level, *args)


def has_cheap_forward(recording: Recording) -> bool:
    """Say whether no block makes a forward sweep cost one reverse step for each of its results."""
    return all(block.has_cheap_forward for block in recording.segments.blocks())


def _reverse(recording: Recording, level: Recording | None, last: int) -> None:
    segments, adjoints = recording.segments, recording.storage.adjoints
    if not segments:
        return _reverse_stretch(recording, level, 0, last)
    # The plain loop takes repeats by itself, and a recorded one needs the edges of runs.
    for piece in segments.pieces(0, last, True, WITH_EDGES if level else (REPEAT,)):
        if isinstance(piece, range):
            _reverse_stretch(recording, level, piece.start, piece.stop - 1)
        else:
            piece.reverse(recording, level, adjoints)


def _reverse_stretch(recording: Recording, level: Recording | None, first: int, last: int) -> None:
    edges, adjoints = recording.storage.edges(), recording.storage.adjoints
    if level is not None:
        record_kernel(
            sweeps.reverse, level, *edges, adjoints, adjoints.view(np.uint64), first, last
        )
    elif recording.segments.has_repeats:
        rows = recording.segments.rows_within(first, last)
        plain_sweep.reverse_with_repeats(*edges, adjoints, rows, first, last)
    else:
        plain_sweep.reverse(*edges, adjoints, first, last)


def _forward(
    recording: Recording, level: Recording | None, tangents: np.ndarray, first: int, last: int
) -> None:
    for piece in recording.segments.pieces(first, last):
        if isinstance(piece, range):
            edges = recording.storage.edges()
            _run(sweeps.forward, level, *edges, tangents, piece.start, piece.stop - 1)
        else:
            piece.forward(recording, level, tangents)


def gradient(recording: Recording, level: Recording | None, node: int) -> np.ndarray:
    """Sweep backwards from one node, and return the tape's own array of adjoints."""
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    if node and level is None and (device := current_settings().device):
        count, seeded = recording.n_flushed, (np.array([node]), np.ones(1))
        adjoints[:count] = device_sweep.reverse(device, recording, *seeded, count)
    elif node:
        adjoints[node] = 1.0
        _reverse(recording, level, node)
    return adjoints


def pull_back(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """Return the inputs' adjoints, given the outputs'. The result may be a view of the tape."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    stop = FIRST_INPUT + linear.inputs.size
    if level is None and (device := current_settings().device):
        return device_sweep.reverse(device, recording, nodes, seeds, stop)[FIRST_INPUT:]
    return all_adjoints(linear, level, seeds)[FIRST_INPUT:stop]


def all_adjoints(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """Sweep backwards on the host from the outputs' `seeds`, and return the tape's adjoints."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    _run(sweeps.add_seeds, level, adjoints, nodes, seeds)
    _reverse(recording, level, int(nodes.max(initial=0)))
    return adjoints


def push_forward(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """Return the outputs' tangents, given the inputs'."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    first = FIRST_INPUT + len(seeds)
    tangents = recording.storage.zeroed_adjoints(recording.n_nodes)
    tangents[FIRST_INPUT:first] = seeds
    _forward(recording, level, tangents, first, int(nodes.max(initial=0)))
    return tangents[nodes]
