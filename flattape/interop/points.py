"""Keeps one recording for each point that an optimiser visits, to serve all that it asks there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Generic, TypeVar

import numpy as np

from flattape.eager.values.callers import caller
from flattape.interop.unchanged import Unchanged
from flattape.introspect.objects import same_parts
from flattape.origins import module_of_frame
from flattape.transforms.core.user_code import Function

_KEPT = 2  # a trust region comes back to its centre after a step that failed


Recorded = TypeVar("Recorded")


@dataclass
class _Point(Generic[Recorded]):
    """The recording at one point, with what it depends on."""

    recorded: Recorded
    others: list[object]  # the arguments after the point
    data: Unchanged | None  # None if only SciPy was running
    asked: set[str] = field(default_factory=set)


class Points(Generic[Recorded]):
    """A cache of what `record` gave at the last few points, while the data of `f` is unchanged."""

    def __init__(self, f: Function, record: Callable[..., Recorded]) -> None:
        self._f, self._record = f, record
        self._known: dict[bytes, _Point[Recorded]] = {}

    def at(
        self, asked: str | None, x: np.ndarray, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Recorded:
        """Return what `record` gives for `x`, calling it only if that point is not remembered.

        Whoever has `asked` for one thing twice gets a new recording. Every run of SciPy's begins by
        asking for "fun", so a point that it made that way needs no other test within the run.
        """
        x, others = np.array(x, np.float64), [*args, *kwargs, *kwargs.values()]
        key, is_undisturbed = x.tobytes(), _is_undisturbed_run()
        point = self._known.pop(key, None)
        if point and not (
            asked not in point.asked
            and same_parts(others, point.others)
            and (is_undisturbed if point.data is None else point.data)
        ):
            point = None
            self._known.clear()
        if point is None:
            while len(self._known) >= _KEPT:  # first, so that its tape can be used again
                del self._known[min(self._known, key=lambda x: "hessp" in self._known[x].asked)]
            centres = [x for x in self._known.values() if "hessp" in x.asked and x.data]
            point = _Point(self._record(x, *args, **kwargs), others, None)
            if not (is_undisturbed and asked == "fun"):
                point.data = Unchanged([self._f, *others])
                for centre in centres:  # what `f` itself has changed does not count
                    centre.data = point.data if same_parts(others, centre.others) else centre.data
        self._known[key] = point
        point.asked.add(asked or "hessp")
        return point.recorded


def _is_undisturbed_run() -> bool:
    """Say whether the caller is SciPy's optimiser, with no callback that could change the data."""
    frame: FrameType | None = caller()
    while frame and module_of_frame(frame).startswith("scipy."):
        if frame.f_code.co_name in ("minimize", "least_squares"):
            return frame.f_locals.get("callback") is None
        frame = frame.f_back
    return False
