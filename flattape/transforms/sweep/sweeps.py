"""Sweeping a recorded tape: plainly or, under nesting, recorded onto the level outside.

`level` is the recording whose words the tape, the seeds and the result are made of, or None.
There are no second-order rules: the tape of a recorded sweep is an ordinary tape.
"""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any

import numpy as np

from flattape.config import current_settings
from flattape.native.calls.call import record_kernel
from flattape.tape.recording import Recording
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import block_step, device_sweep
from flattape_kernels.cpu import plain_sweep, sweeps
from flattape_kernels.cpu.runs import push_to_operand

_START, _STOP = attrgetter("start"), attrgetter("stop")


def level_for(recording: Recording, seeds_level: Recording | None) -> Recording | None:
    if recording.outer is None or seeds_level is None:
        return recording.outer or seeds_level
    return recording.outer.meet(seeds_level)


def _run(kernel: Any, level: Recording | None, *args: Any) -> None:
    if level is None:
        kernel(*args)
    else:
        record_kernel(kernel, level, *args)


def edges_of(recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    storage = recording.storage
    return storage.first_edge, storage.expr_index, storage.partial


def _reverse(recording: Recording, level: Recording | None, last: int) -> None:
    adjoints = recording.storage.adjoints
    for block in reversed(recording.blocks):
        if block.start <= last:
            if block.stop <= last:
                _stretch(recording, level, block.stop, last)
            block_step.backwards(recording, block, level, adjoints)
            last = block.start - 1
    _stretch(recording, level, 0, last)


def _stretch(recording: Recording, level: Recording | None, first: int, last: int) -> None:
    adjoints = recording.storage.adjoints
    if level is None:
        if recording.runs:
            last = _down_to_first_run(recording, first, last)
        plain_sweep.reverse(*edges_of(recording), adjoints, first, last, False)
    else:
        bits = adjoints.view(np.uint64)
        record_kernel(sweeps.reverse, level, *edges_of(recording), adjoints, bits, first, last)


def _down_to_first_run(recording: Recording, first: int, last: int) -> int:
    """Sweep the runs that lie within the stretch, and what follows each. Gives the next node."""
    runs, adjoints, partial = recording.runs, recording.storage.adjoints, recording.storage.partial
    within = slice(bisect_left(runs, first, key=_START), bisect_right(runs, last + 1, key=_STOP))
    for start, stop, columns in reversed(runs[within]):
        if stop <= last:
            plain_sweep.reverse(*edges_of(recording), adjoints, stop, last, False)
        for column in reversed(columns):
            push_to_operand(partial, adjoints, start, stop - start, *column)
        last = start - 1
    return last


def _forward(
    recording: Recording, level: Recording | None, tangents: np.ndarray, first: int, last: int
) -> None:
    for block in recording.blocks:
        if block.start <= last:
            if first < block.start:
                _run(sweeps.forward, level, *edges_of(recording), tangents, first, block.start - 1)
            block_step.forwards(recording, block, level, tangents)
            first = block.stop
    _run(sweeps.forward, level, *edges_of(recording), tangents, first, last)


def gradient(recording: Recording, level: Recording | None, node: int) -> np.ndarray:
    """The tape's adjoints array, holding the derivatives of one node."""
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    if node and level is None and (device := current_settings().device):
        count, seeded = recording.n_flushed, (np.array([node]), np.ones(1))
        adjoints[:count] = device_sweep.reverse(device, recording, *seeded, count)
    elif node:
        adjoints[node] = 1.0
        _reverse(recording, level, node)
    return adjoints


def pull_back(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """The inputs' adjoints, given the outputs'. The result may be a view of the tape."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    stop = FIRST_INPUT + linear.inputs.size
    if level is None and (device := current_settings().device):
        return device_sweep.reverse(device, recording, nodes, seeds, stop)[FIRST_INPUT:]
    return all_adjoints(linear, level, seeds)[FIRST_INPUT:stop]


def all_adjoints(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    adjoints = recording.storage.zeroed_adjoints(recording.n_nodes)
    _run(sweeps.add_seeds, level, adjoints, nodes, seeds)
    _reverse(recording, level, int(nodes.max(initial=0)))
    return adjoints


def push_forward(linear: Linearization, level: Recording | None, seeds: np.ndarray) -> np.ndarray:
    """The outputs' tangents, given the inputs'."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    first = FIRST_INPUT + len(seeds)
    tangents = recording.storage.zeroed_adjoints(recording.n_nodes)
    tangents[FIRST_INPUT:first] = seeds
    _forward(recording, level, tangents, first, int(nodes.max(initial=0)))
    return tangents[nodes]
