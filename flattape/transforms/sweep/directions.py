"""Sweeps many seeds at once, each as a direction of its own. These sweeps are never recorded."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from flattape import threads
from flattape.config import current_settings
from flattape.eager.blocks.block_step import add_rows
from flattape.eager.values.stand_in import RealArray
from flattape.tape.float_flags import take_range_flags
from flattape.tape.recording import Recording
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import device_sweep
from flattape.transforms.sweep.rescaling import Rescaler, has_left_range
from flattape_kernels.cpu import sweeps

MAX_DIRECTIONS = 32
DIRECTION_BYTES = 32 << 20  # a thread's directions may take this much, or as much as the tape
_THREADS_FROM = 1 << 20  # edges times directions, from which waking a thread pays
_FEWEST_DIRECTIONS = 4  # for one thread

Team = list[np.ndarray]  # a matrix for each thread, with a row per node and a column per direction


def swept(
    linear: Linearization, is_forward: bool, colours: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Sweep with a seed of 1 for each input, or else each output, in the direction of its colour.

    The colour -1 gets no seed. Yields a first colour and a matrix of the directions from there on,
    with a row for each node, until all are done.
    """
    nodes = _ends(linear, is_forward)[0]
    mend = _mender(linear, is_forward, lambda colour: 1.0 * (colours == colour))
    for team in _empty_teams(linear.recording, int(colours.max(initial=-1)) + 1):
        seeded = [
            sweeps.seed_directions(matrix, nodes, colours, start) for start, matrix in team.items()
        ]
        if _sweep(linear, is_forward, list(team.values()), max(seeded)):
            mend(team)
        yield from team.items()


def carried(
    linear: Linearization, is_forward: bool, seeds: Sequence[RealArray]
) -> tuple[np.ndarray, ...]:
    """Return the outputs' tangents, or else the inputs' adjoints, for plain seeds.

    Each leaf of the seeds and of the result is a matrix with a column for each direction.
    """
    sources, targets = _ends(linear, is_forward)
    given, parts = np.concatenate(seeds), []
    mend = _mender(linear, is_forward, lambda direction: given[:, direction])
    for team in _empty_teams(linear.recording, given.shape[1]):
        for start, matrix in team.items():
            add_rows(matrix, sources, given[:, start : start + matrix.shape[1]])
        if _sweep(linear, is_forward, list(team.values()), int(sources.max(initial=0))):
            mend(team)
        parts += [matrix[targets] for matrix in team.values()]
    found, layout = np.hstack(parts), linear.outputs if is_forward else linear.inputs
    return tuple(found[span.start : span.stop] for span in layout.spans)


def input_nodes(linear: Linearization) -> np.ndarray:
    return np.arange(FIRST_INPUT, FIRST_INPUT + linear.inputs.size)


def _ends(linear: Linearization, is_forward: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes where a sweep starts, and those where it ends."""
    inputs, outputs = input_nodes(linear), np.asarray(linear.nodes, np.int64)
    return (inputs, outputs) if is_forward else (outputs, inputs)


def _mender(
    linear: Linearization, is_forward: bool, seeds_of: Callable[[int], np.ndarray]
) -> Callable[[dict[int, np.ndarray]], None]:
    """Return a function that puts right the directions of a team which has left the range."""
    rescaler = Rescaler(linear.recording, None, is_forward, int(np.max(linear.nodes, initial=0)))

    def mend(team: dict[int, np.ndarray]) -> None:
        sources, targets = _ends(linear, is_forward)
        for start, matrix in team.items():
            for k, results in enumerate(matrix[targets].T):
                if rescaler.is_needed(results):
                    matrix[:, k] = rescaler.sweep(sources, seeds_of(start + k))

    return mend


def _empty_teams(recording: Recording, count: int) -> Iterator[dict[int, np.ndarray]]:
    """Yield teams of zeroed matrices for `count` directions, each matrix by its first direction."""
    n_nodes = recording.n_nodes
    budget = max(DIRECTION_BYTES, recording.nbytes(n_nodes, recording.n_edges))
    width, n_threads = max(1, min(MAX_DIRECTIONS, budget // (8 * n_nodes))), 1
    if recording.n_edges * min(width, count) >= _THREADS_FROM:
        n_threads = min(threads.count(), max(1, recording.max_bytes() // (8 * n_nodes * width)))
        if not recording.segments.blocks():  # a block may be recorded again for each matrix
            width = min(width, max(_FEWEST_DIRECTIONS, -(-count // n_threads)))
    for first in range(0, count, width * n_threads):
        stop = min(first + width * n_threads, count)
        memory = recording.storage.adjoints_for(n_nodes * (stop - first))
        team = {}
        for start in range(first, stop, width):
            part = memory[n_nodes * (start - first) :][: n_nodes * min(width, stop - start)]
            team[start] = part.reshape(n_nodes, -1)
        threads.each(lambda matrix: matrix.fill(0.0), list(team.values()))
        yield team


def _sweep(linear: Linearization, is_forward: bool, team: Team, last_seeded: int) -> bool:
    """Sweep a team's directions, and say whether a derivative may have left the range."""
    recording = linear.recording
    if is_forward:
        first, last = FIRST_INPUT + linear.inputs.size, int(np.max(linear.nodes, initial=0))
        return _sweep_on_host(recording, is_forward, team, first, last)
    if device := current_settings().device:
        for column in [column for directions in team for column in directions.T]:
            nodes, count = np.flatnonzero(column), recording.n_flushed
            column[:count] = device_sweep.reverse(device, recording, nodes, column[nodes], count)
        return any(device_sweep.may_have_left_range(x[input_nodes(linear)]) for x in team)
    return _sweep_on_host(recording, is_forward, team, 0, last_seeded)


def _sweep_on_host(
    recording: Recording, is_forward: bool, team: Team, first: int, last: int
) -> bool:
    kernel = sweeps.forward_directions if is_forward else sweeps.reverse_directions
    has_left: list[bool] = []

    def sweep(stretch: range, directions: np.ndarray) -> None:
        take_range_flags()  # each thread has its own
        kernel(*recording.storage.edges(), directions, stretch.start, stretch.stop - 1)
        has_left.append(bool(take_range_flags()))

    pieces = recording.segments.pieces(first, last, not is_forward)
    for piece in pieces:
        if not isinstance(piece, range):
            for directions in team:  # the user's rules run in the user's thread
                piece.sweep_directions(recording, directions, is_forward)
                has_left.append(has_left_range(piece, None, directions, is_forward))
        elif len(pieces) == 1 or len(piece) * MAX_DIRECTIONS >= _THREADS_FROM:
            threads.each(partial(sweep, piece), team)
        else:
            for directions in team:
                sweep(piece, directions)
    return any(has_left)
