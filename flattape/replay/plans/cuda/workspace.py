"""Keeps a plan's tables, constants and shared inputs on the device between runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.device import Device, is_on_device
from flattape.replay.graph.graph import Input
from flattape_kernels.cpu.blocks import same_bytes

Span = tuple[int, int]


class Workspace:
    """The device's memory for one run of a plan at a time."""

    def __init__(
        self,
        device: Device,
        tables: Sequence[np.ndarray],
        pool: np.ndarray,
        spans: dict[int, Span],
        size: int,
    ) -> None:
        """Upload the tables and the pool. `spans` places each input, by number and in order."""
        self._device, self._spans = device, spans
        self.tables, self.arena = device.upload(*tables), device.empty(size)
        device.move(pool, self.arena[: len(pool)])
        # The host's arrays can change unseen, so they are compared with what was last sent.
        self._sent = np.empty(max([0, *(stop for _, stop in spans.values())]))
        self._is_sent: set[int] = set()

    def load(self, inputs: Sequence[Input]) -> None:
        """Send the inputs that have changed since the last run, with neighbours in one transfer."""
        changed: list[Span] = []
        value: Any  # only `is_on_device` tells a CuPy array from the rest
        for number, (start, stop) in self._spans.items():
            value, sent = inputs[number], self._sent[start:stop]
            if is_on_device(value):
                self._is_sent.discard(number)
                self._device.move(value, self.arena[start:stop].reshape(value.shape))
                continue
            floats = np.ascontiguousarray(value, np.float64).ravel()
            if number in self._is_sent and same_bytes(floats.view(np.int64), sent.view(np.int64)):
                continue
            sent[:] = floats
            self._is_sent.add(number)
            changed.append(
                (changed.pop()[0] if changed and changed[-1][1] == start else start, stop)
            )
        for start, stop in changed:
            self._device.move(self._sent[start:stop], self.arena[start:stop])
