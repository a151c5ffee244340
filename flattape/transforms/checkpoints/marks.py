"""Keeps hashes of a loop's first run, by which later runs are told to repeat it.

Values alone would not tell: hidden state that scales a zero changes only the slopes.
"""

from bisect import bisect_left, bisect_right

import numpy as np

from flattape.eager.values.operands import open_operand, plain
from flattape.eager.values.stand_in import RealArray
from flattape.tape.recording import Recording
from flattape_kernels.cpu.fingerprint import hash_of_paths


def _fingerprint(recording: Recording, flat: RealArray, size: int) -> int:
    """Hash the slopes by which the first `size` entries of `flat` follow from the tape's inputs."""
    recording.flush()
    storage, outputs = recording.storage, open_operand(recording, flat).nodes()[:size]
    first_edge = storage.first_edge[: recording.n_nodes + 1]
    bits = storage.partial.view(np.uint64)
    return int(hash_of_paths(first_edge, storage.expr_index, bits, outputs.astype(np.int64)))


class Marks:
    """The steps at which the first run's tapes ended, the states there, and their fingerprints."""

    def __init__(self) -> None:
        self._slopes: dict[int, tuple[int, int]] = {}  # a size and a fingerprint, by the first step
        self._stops: list[int] = []
        self._states: dict[int, tuple[int, int]] = {}  # a size and a hash, by the next step

    def add(self, stop: int, flat: np.ndarray) -> None:
        """Note a tape that ended before the step `stop`, with the state `flat`."""
        self._stops.append(stop)
        self._states[stop] = flat.size, hash(flat.tobytes())

    def add_slopes(self, first: int, recording: Recording, flat: RealArray) -> None:
        """Note the fingerprint of the tape that began at the step `first`, and gave `flat`."""
        self._slopes[first] = flat.size, _fingerprint(recording, flat, flat.size)

    def same_slopes(self, first: int, recording: Recording, flat: RealArray) -> bool | None:
        """Say whether a tape that began alike has the noted fingerprint; None if none can tell."""
        if first not in self._slopes or recording.outer is not None:
            return None
        size, fingerprint = self._slopes[first]
        return _fingerprint(recording, flat, size) == fingerprint

    def keep_first(self) -> None:
        """Forget all tapes but the first step's, since the others will not reach the end."""
        self._slopes = {0: self._slopes[0]}
        self._stops, self._states = [1], {1: self._states[1]}

    def between(self, first: int, last: int) -> list[int]:
        """Return the stops after `first` and before `last`."""
        return self._stops[bisect_right(self._stops, first) : bisect_left(self._stops, last)]

    def stop_after(self, step: int) -> int | None:
        position = bisect_right(self._stops, step)
        return self._stops[position] if position < len(self._stops) else None

    def contradict(self, step: int, flat: np.ndarray) -> bool:
        """Say whether the first run had other bits before `step`. It may have carried less."""
        size, mark = self._states.get(step, (0, hash(b"")))
        return hash(flat[:size].tobytes()) != mark

    def begin_alike(self, step: int, flat: RealArray) -> bool:
        """Say whether a tape of the first run began at `step`, with this very state."""
        if step == 0 or self.stop_after(step) is None:
            return step == 0
        return self._states.get(step) == (flat.size, hash(plain(flat).tobytes()))
