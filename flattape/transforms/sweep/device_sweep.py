"""Runs the reverse sweep on a GPU. Matrix blocks and custom rules take their turns on the host."""

import numpy as np

from flattape.device import Device, DeviceArray, making_room, warn_if_narrow
from flattape.tape.recording import Recording
from flattape.tape.schedule import Limits, Schedule, schedule_of
from flattape.tape.segments.blocks import Block
from flattape.tape.segments.table import expanded_edges
from flattape_kernels.cuda import THREAD_BLOCK, sweep_source

LIMITS = Limits()


class ResidentTape:
    """A tape's schedule and partials, on the device."""

    def __init__(self, device: Device, schedule: Schedule, partial: np.ndarray) -> None:
        self._device, self.n_adjoints = device, schedule.n_adjoints
        self._tables = device.upload(schedule.bounds, schedule.use_lists, schedule.uses, partial)
        self._launches, self.pauses = schedule.launches, schedule.pauses.tolist()
        self.n_levels = schedule.n_levels
        code = sweep_source(schedule.uses.itemsize)
        self._sweep_levels = device.kernel(code, "sweep_levels")
        self._add_terms = device.kernel(code, "add_terms")

    def seeded(self, nodes: np.ndarray, seeds: np.ndarray) -> DeviceArray:
        """Return new adjoints on the device, with `seeds` added at `nodes`, which may repeat."""
        adjoints = self._device.zeros(self.n_adjoints)
        if (nodes[1:] <= nodes[:-1]).any():
            nodes, positions = np.unique(nodes, return_inverse=True)
            seeds = np.bincount(positions, seeds)
        self.add(adjoints, nodes, seeds)
        return adjoints

    def run(self, adjoints: DeviceArray, first_level: int, stop_level: int) -> None:
        """Sweep a range of levels, which starts and stops at a pause or an end of the schedule."""
        start, stop = self._launches[:, 0].searchsorted([first_level, stop_level])
        for first, after, n_thread_blocks in self._launches[start:stop].tolist():
            self._sweep_levels(n_thread_blocks, first, after, *self._tables, adjoints)

    def add(self, adjoints: DeviceArray, nodes: np.ndarray, terms: np.ndarray) -> None:
        """Add `terms` to the adjoints of `nodes`, none of which may repeat."""
        if len(nodes):
            arrays = self._device.upload(nodes.astype(np.int64, copy=False), terms)
            self._add_terms(-(-len(nodes) // THREAD_BLOCK), len(nodes), *arrays, adjoints)


def reverse(
    device: Device, recording: Recording, nodes: np.ndarray, seeds: np.ndarray, count: int
) -> np.ndarray:
    """Sweep backwards from the `seeds` of `nodes`, and return the first `count` adjoints."""
    tape, last = making_room(lambda: _resident(device, recording)), nodes.max(initial=0)
    adjoints, done = making_room(lambda: tape.seeded(nodes, seeds)), 0
    blocks = recording.segments.blocks()
    # The host's adjoints hold only what a block reads and adds.
    on_host = np.zeros(recording.n_flushed if blocks else 0)
    for block, pause in zip(reversed(blocks), tape.pauses, strict=True):
        if block.start <= last:
            tape.run(adjoints, done, pause)
            done, results = pause, slice(block.start, block.stop)
            on_host[results] = device.download(adjoints[results])
            tape.add(adjoints, *_pulled_back(recording, block, on_host))
    tape.run(adjoints, done, tape.n_levels)
    return device.download(adjoints[:count])


def may_have_left_range(results: np.ndarray) -> bool:
    """Say whether a result is zero, subnormal or not finite. A GPU has no flags that would tell."""
    sizes = np.abs(results)
    return not (np.isfinite(sizes) & (sizes >= np.finfo(float).tiny)).all()


def _pulled_back(
    recording: Recording, block: Block, adjoints: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Reverse one block on the host; return the distinct nodes that it adds to, and the terms."""
    block.reverse(recording, None, adjoints)
    nodes = np.unique(block.operand_nodes(recording))
    terms, adjoints[nodes] = adjoints[nodes], 0.0
    is_live = terms != 0.0
    return nodes[is_live], terms[is_live]


def _resident(device: Device, recording: Recording) -> ResidentTape:
    """Return the tape on the device. The recording keeps it for further sweeps, until it grows."""
    key = device, device.number, recording.n_flushed, len(recording.segments)
    if key not in recording.resident:
        recording.resident = {}  # makes room first
        first_edge, expr_index, partial = expanded_edges(recording)
        spans = [(block.start, block.stop) for block in recording.segments.blocks()]
        schedule = schedule_of(first_edge, expr_index, spans, LIMITS)
        warn_if_narrow("tape", "edges", len(partial), schedule.n_levels, len(spans))
        recording.resident = {key: ResidentTape(device, schedule, partial)}
    return recording.resident[key]
