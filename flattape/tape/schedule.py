"""The order in which a device sweeps a tape. It depends on the tape's structure alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flattape_kernels.cpu import levels

_WIDE_FROM = 2**30  # nodes and edges together, from which the tables may outgrow 32 bits
_STRETCH = 512  # edges that are transposed at a time


class Limits(NamedTuple):
    """The most uses that a thread, a warp and a thread block sum, and that a narrow level has."""

    thread: int = 32
    warp: int = 1024
    thread_block: int = 16384
    narrow: int = 2048  # consecutive narrow levels share one launch


class Schedule(NamedTuple):
    """The tables and launches of a device's sweep. `flattape_kernels.cpu.levels` explains them."""

    bounds: np.ndarray
    use_lists: np.ndarray
    uses: np.ndarray
    launches: np.ndarray  # a row has a first level, a stop and a number of thread blocks
    pauses: np.ndarray  # for each block of the tape, last first, how many levels run before it
    n_adjoints: int  # the tape's nodes, and the spare ones

    @property
    def n_levels(self) -> int:
        return len(self.bounds) // 3


def schedule_of(
    first_edge: np.ndarray,
    expr_index: np.ndarray,
    blocks: Sequence[tuple[int, int]],
    limits: Limits,
) -> Schedule:
    """Transpose a tape's edges into use lists, and sort these into levels and launches.

    The arrays must end where the tape does. `blocks` has the start and stop of each block's
    results.
    """
    n_nodes, longest = len(first_edge) - 1, limits[:3]
    is_wide = first_edge.itemsize == 8 or n_nodes + len(expr_index) >= _WIDE_FROM
    index = np.int64 if is_wide else np.int32
    spans = np.array([(*span, 0) for span in reversed(blocks)], np.int64).reshape(-1, 3)

    edges, state = (first_edge, expr_index), (np.zeros(n_nodes, index), np.zeros(n_nodes, index))
    n_levels = levels.rank(edges, state, limits.thread_block, spans)
    starts = np.zeros((3 * n_levels + 1, 2), index)
    levels.count(state, longest, starts.ravel())
    bounds, pauses = starts[:, 0].copy(), spans[:, 2].copy()
    launches = np.empty((n_levels, 3), np.int64)
    n_launches = levels.group(starts, pauses, limits.narrow, launches)

    use_lists, uses = np.empty((bounds[-1] + 1, 2), index), np.empty((starts[-1, 1], 2), index)
    n_adjoints = levels.place(state, longest, starts.ravel(), use_lists.ravel(), uses.ravel())
    levels.transpose(edges, state[1], uses.ravel(), np.empty(_STRETCH, index))
    return Schedule(bounds, use_lists, uses, launches[:n_launches].copy(), pauses, n_adjoints)
