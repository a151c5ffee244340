"""Sweeping many seeds at once, each in a lane of its own. These sweeps are never recorded."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flattape import threads
from flattape.config import current_settings
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import block_step, device_sweep
from flattape.transforms.sweep.sweeps import edges_of
from flattape_kernels.cpu import sweeps

MAX_DIRECTIONS = 32
DIRECTION_BYTES = 32 << 20  # each thread's lanes may take this much, or as much as the tape itself
_THREADS_FROM = 1 << 20  # edges times lanes, from which waking a thread pays
_FEWEST_LANES = 4  # for one thread

Team = list[np.ndarray]


def swept(
    linear: Linearization, is_forward: bool, colours: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Seed each input, or else each output, with 1 in the lane of its colour, unless that is -1.

    Yields a first colour and the lanes from there on, with a row for each node, until all are done.
    """
    nodes = input_nodes(linear) if is_forward else np.asarray(linear.nodes, np.int64)
    for team in _empty_lanes(linear.recording, int(colours.max(initial=-1)) + 1):
        seeded = [
            sweeps.seed_directions(lanes, nodes, colours, start) for start, lanes in team.items()
        ]
        _sweep(linear, is_forward, list(team.values()), max(seeded))
        yield from team.items()


def carried(linear: Linearization, is_forward: bool, seeds: Sequence[Any]) -> tuple[Any, ...]:
    """Tangents of the outputs, or else adjoints of the inputs. A leaf is a matrix of lanes."""
    inputs, outputs = input_nodes(linear), np.asarray(linear.nodes, np.int64)
    sources, targets = (inputs, outputs) if is_forward else (outputs, inputs)
    given, parts = np.concatenate(seeds), []
    for team in _empty_lanes(linear.recording, given.shape[1]):
        for start, lanes in team.items():
            _add(lanes, sources, given[:, start : start + lanes.shape[1]])
        _sweep(linear, is_forward, list(team.values()), int(sources.max(initial=0)))
        parts += [lanes[targets] for lanes in team.values()]
    found, layout = np.hstack(parts), linear.outputs if is_forward else linear.inputs
    return tuple(found[span.start : span.stop] for span in layout.spans)


def input_nodes(linear: Linearization) -> np.ndarray:
    return np.arange(FIRST_INPUT, FIRST_INPUT + linear.inputs.size)


def _empty_lanes(recording: Recording, count: int) -> Iterator[dict[int, np.ndarray]]:
    """Teams of matrices, one for each thread, by the numbers of their first lanes."""
    n_nodes = recording.n_nodes
    budget = max(DIRECTION_BYTES, recording.nbytes(n_nodes, recording.n_edges))
    width, n_threads = max(1, min(MAX_DIRECTIONS, budget // (8 * n_nodes))), 1
    if recording.n_edges * min(width, count) >= _THREADS_FROM:
        n_threads = min(threads.count(), max(1, recording.max_bytes() // (8 * n_nodes * width)))
        if not recording.blocks:  # a block may be recorded again for each matrix
            width = min(width, max(_FEWEST_LANES, -(-count // n_threads)))
    for first in range(0, count, width * n_threads):
        stop = min(first + width * n_threads, count)
        memory = recording.storage.adjoints_for(n_nodes * (stop - first))
        team = {}
        for start in range(first, stop, width):
            part = memory[n_nodes * (start - first) :][: n_nodes * min(width, stop - start)]
            team[start] = part.reshape(n_nodes, -1)
        threads.each(lambda lanes: lanes.fill(0.0), list(team.values()))
        yield team


def _sweep(linear: Linearization, is_forward: bool, team: Team, last_seeded: int) -> None:
    if is_forward:
        _forward(linear, team)
    elif device := current_settings().device:
        for lane in [lane for lanes in team for lane in lanes.T]:
            nodes, count = np.flatnonzero(lane), linear.recording.n_flushed
            lane[:count] = device_sweep.reverse(device, linear.recording, nodes, lane[nodes], count)
    else:
        _reverse(linear.recording, team, last_seeded)


def _stretch(kernel: Any, recording: Recording, team: Team, first: int, last: int) -> None:
    def sweep(lanes: np.ndarray) -> None:
        kernel(*edges_of(recording), lanes, first, last)

    if len(team) > 1 and (not recording.blocks or (last - first) * MAX_DIRECTIONS >= _THREADS_FROM):
        threads.each(sweep, team)
    else:
        for lanes in team:
            sweep(lanes)


def _reverse(recording: Recording, team: Team, last: int) -> None:
    for block in reversed(recording.blocks):
        if block.start <= last:
            _stretch(sweeps.reverse_directions, recording, team, block.stop, last)
            for lanes in team:  # the user's rules run in the user's thread
                _cross(recording, block, lanes, is_forward=False)
            last = block.start - 1
    _stretch(sweeps.reverse_directions, recording, team, 0, last)


def _forward(linear: Linearization, team: Team) -> None:
    recording, first = linear.recording, FIRST_INPUT + linear.inputs.size
    last = int(np.max(linear.nodes, initial=0))
    for block in recording.blocks:
        if block.start <= last:
            _stretch(sweeps.forward_directions, recording, team, first, block.start - 1)
            for lanes in team:
                _cross(recording, block, lanes, is_forward=True)
            first = block.stop
    _stretch(sweeps.forward_directions, recording, team, first, last)


def _cross(recording: Recording, block: Block, lanes: np.ndarray, is_forward: bool) -> None:
    if not block.rule.takes_directions:
        cross = block_step.forwards if is_forward else block_step.backwards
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
