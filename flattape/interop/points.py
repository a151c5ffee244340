"""Keeps one recording for each point that an optimiser visits, to serve all that it asks there."""

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Generic, TypeVar

import numpy as np

_KEPT = 2  # a trust region comes back to its centre after a step that failed


Recorded = TypeVar("Recorded")


class Points(Generic[Recorded]):
    """A cache of what `record` gave at the last few points."""

    def __init__(self, record: Callable[..., Recorded]) -> None:
        self._record = record
        # By the point: its recording, the other arguments, and what has been asked of it.
        self._known: dict[bytes, tuple[Recorded, list[object], set[str]]] = {}

    def at(
        self, asked: str | None, x: np.ndarray, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Recorded:
        """Return what `record` gives for `x`, calling it only if that point is not remembered.

        Whoever has `asked` for one thing twice gets a new recording: that is a new run, and the
        function's data may have changed since the last.
        """
        x, others = np.array(x, np.float64), [*args, *kwargs.values()]
        key = x.tobytes()
        found = self._known.pop(key, None)
        is_stale = found is not None and (
            asked in found[2] or len(others) != len(found[1]) or not all(map(is_, others, found[1]))
        )
        if is_stale:
            self._known.clear()
        if found is None or is_stale:
            while len(self._known) >= _KEPT:  # first, so that its tape can be used again
                oldest = min(self._known, key=lambda key: "hessp" in self._known[key][2])
                del self._known[oldest]
            found = self._record(x, *args, **kwargs), others, set()
        self._known[key] = found
        found[2].add(asked or "hessp")
        return found[0]
