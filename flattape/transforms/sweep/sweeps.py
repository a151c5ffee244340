"""Sweeps a recorded tape: plainly or, under nesting, recorded onto the level outside.

`level` is the recording whose words the tape, the seeds and the result are made of, or None.
There are no second-order rules: the tape of a recorded sweep is an ordinary tape.
"""

import numpy as np

from flattape.config import current_settings
from flattape.eager.values.kernel_calls import record_kernel, run_kernel
from flattape.tape.float_flags import take_range_flags
from flattape.tape.recording import Recording
from flattape.tape.segments.table import WITH_EDGES
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import device_sweep
from flattape.transforms.sweep.rescaling import Rescaler, has_left_range
from flattape_kernels.cpu import plain_sweep, sweeps
from flattape_kernels.cpu.segments import REPEAT


def level_for(recording: Recording, seeds_level: Recording | None) -> Recording | None:
    """Return the level that records a sweep of this tape with such seeds, or None if none does."""
    if recording.outer is None or seeds_level is None:
        return recording.outer or seeds_level
    return recording.outer.meet(seeds_level)


def has_cheap_forward(recording: Recording) -> bool:
    """Say whether no block makes a forward sweep cost one reverse step for each of its results."""
    return all(block.has_cheap_forward for block in recording.segments.blocks())


def _reverse(recording: Recording, level: Recording | None, last: int) -> bool:
    """Sweep the adjoints from the node `last`, and say whether any may have left the range."""
    segments, adjoints, has_left = recording.segments, recording.storage.adjoints, False
    take_range_flags()
    if not segments:
        _reverse_stretch(recording, level, 0, last)
        return bool(take_range_flags())
    # The plain loop takes repeats by itself, and a recorded one needs the edges of runs.
    for piece in segments.pieces(0, last, True, WITH_EDGES if level else (REPEAT,)):
        if isinstance(piece, range):
            _reverse_stretch(recording, level, piece.start, piece.stop - 1)
        else:
            piece.reverse(recording, level, adjoints)
        has_left = has_left or has_left_range(piece, level, adjoints, False)
    return has_left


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
) -> bool:
    """Sweep the nodes `first` to `last`, and say whether a tangent may have left the range."""
    has_left = False
    take_range_flags()
    for piece in recording.segments.pieces(first, last):
        if isinstance(piece, range):
            edges = recording.storage.edges()
            run_kernel(sweeps.forward, level, *edges, tangents, piece.start, piece.stop - 1)
        else:
            piece.forward(recording, level, tangents)
        has_left = has_left or has_left_range(piece, level, tangents, True)
    return has_left


def gradient(
    recording: Recording, level: Recording | None, node: int, n_inputs: int | None = None
) -> np.ndarray:
    """Sweep backwards from one node, and return the tape's own array of adjoints.

    Given `n_inputs`, only the inputs' adjoints are wanted.
    """
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    if node and level is None and (device := current_settings().device):
        count, seeded = recording.n_flushed, (np.array([node]), np.ones(1))
        adjoints[:count] = device_sweep.reverse(device, recording, *seeded, count)
        has_left = device_sweep.may_have_left_range(adjoints[FIRST_INPUT:count][:n_inputs])
    else:
        adjoints[node] = 1.0 if node else 0.0
        has_left = bool(node) and _reverse(recording, level, node)
    if has_left:
        mend_adjoints(recording, level, adjoints, np.array([node]), np.ones(1), n_inputs)
    return adjoints


def mend_adjoints(
    recording: Recording,
    level: Recording | None,
    adjoints: np.ndarray,
    nodes: np.ndarray,
    seeds: np.ndarray,
    n_inputs: int | None,
) -> None:
    """Put right the `adjoints` that a sweep from the `seeds` of `nodes` took out of range."""
    rescaler = Rescaler(recording, level, False, int(nodes.max(initial=0)))
    adjoints = adjoints[: recording.n_nodes]
    if rescaler.is_needed(adjoints[FIRST_INPUT:][:n_inputs]):
        adjoints[:] = rescaler.sweep(nodes, seeds)[: len(adjoints)]


def pull_back(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """Return the inputs' adjoints, given the outputs'. The result may be a view of the tape."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    stop = FIRST_INPUT + linear.inputs.size
    if level is None and (device := current_settings().device):
        adjoints = device_sweep.reverse(device, recording, nodes, seeds, stop)
        if device_sweep.may_have_left_range(adjoints[FIRST_INPUT:]):
            mend_adjoints(recording, None, adjoints, nodes, seeds, None)
        return adjoints[FIRST_INPUT:]
    return all_adjoints(linear, level, seeds)[FIRST_INPUT:stop]


def all_adjoints(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """Sweep backwards on the host from the outputs' `seeds`, and return the tape's adjoints."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    run_kernel(sweeps.add_seeds, level, adjoints, nodes, seeds)
    if _reverse(recording, level, int(nodes.max(initial=0))):
        mend_adjoints(recording, level, adjoints, nodes, seeds, linear.inputs.size)
    return adjoints


def push_forward(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """Return the outputs' tangents, given the inputs'."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    first, last = FIRST_INPUT + len(seeds), int(nodes.max(initial=0))
    tangents = recording.storage.zeroed_adjoints(recording.n_nodes)
    tangents[FIRST_INPUT:first] = seeds
    if _forward(recording, level, tangents, first, last):
        rescaler = Rescaler(recording, level, True, last)
        if rescaler.is_needed(tangents[nodes]):
            tangents = rescaler.sweep(np.arange(FIRST_INPUT, first), seeds)
    return tangents[nodes]
