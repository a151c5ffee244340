"""Cuts a plan's steps into launches, for some number of lanes."""

from typing import NamedTuple

import numpy as np

from flattape_kernels.cuda import THREAD_BLOCK, WARP


class Limits(NamedTuple):
    """The thresholds that shape a plan's steps and launches on a GPU."""

    fan: int = 32  # the most terms that a thread combines
    long_row: int = 1024  # terms, past which a row of them is not listed one by one
    narrow: int = 8  # entries for each thread, up to which a step needs no launch of its own
    full: int = 256  # thread blocks, which keep the device busy
    most_thread_blocks: int = 1 << 14  # thread blocks in a launch
    most_lanes: int = 1 << 18  # in a chunk


class Launch(NamedTuple):
    """The size of one launch's grid, and then the first arguments of the kernel in `replay.cu`."""

    n_thread_blocks: int
    first_step: int
    stop_step: int
    n_lanes: int
    side: int
    spread: int


def launches(extents: np.ndarray, first: int, n_lanes: int, limits: Limits) -> list[Launch]:
    """Return the launches for the steps from `first` on, which have these extents.

    With very many lanes each has a thread, and one launch does it all. With fewer, a thread has
    some entries of one lane.
    """
    side = 1
    while side < min(WARP, n_lanes) or (side < THREAD_BLOCK and 2 * side * limits.full <= n_lanes):
        side *= 2
    across, needed = -(-n_lanes // side), -(-extents // (THREAD_BLOCK // side))
    is_wide = (needed > limits.narrow) & (across < limits.full)
    spreads = np.where(is_wide, np.minimum(needed, limits.most_thread_blocks // across), 1).tolist()
    starts = np.flatnonzero(is_wide | np.append(True, is_wide)[:-1]).tolist()
    return [
        Launch(across * spreads[start], first + start, first + stop, n_lanes, side, spreads[start])
        for start, stop in zip(starts, [*starts[1:], len(extents)], strict=False)
    ]
