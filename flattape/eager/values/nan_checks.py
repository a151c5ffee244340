"""Defines the recording of `debug_nans`, which notes the operations that give a NaN or infinity.

Rules announce what they run only while such a recording is live, so other tapes pay nothing.
"""

import math
import sys
import traceback
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from flattape.config import Settings
from flattape.eager.values.announcements import announcements, nan_checkers
from flattape.eager.values.operands import plain
from flattape.errors import user_line
from flattape.native.runtime import requests
from flattape.ops.op import Op, PlainReal
from flattape.tape.anomalies import Anomalies, Anomaly
from flattape.tape.recording import STAGE_NODES, Recording, running
from flattape_kernels.cpu.non_finite import first_anomaly

_MOST_KEPT = 64  # entries of a finite operand of a block
_ALIASES = {"add.reduce": "sum", "multiply.reduce": "prod"}


class NanCheckingRecording(Recording):
    """A recording that keeps `flush_at` at 1, and so is shown each scalar node as it is made."""

    __slots__ = ("_row", "anomalies")

    def __init__(self, settings: Settings, may_nest: bool = True) -> None:
        super().__init__(settings, may_nest)
        self.anomalies, self.flush_at = Anomalies(), 1
        self._row: tuple[Op | None, Sequence[ArrayLike]] = None, ()
        nan_checkers.add(self.tag)

    def end(self) -> None:
        if self.flush_at:
            nan_checkers.discard(self.tag)
        super().end()

    def flush(self) -> None:
        super().flush()
        self.flush_at = 1

    def flush_before(
        self,
        entry: tuple[SupportsFloat, ...],
        op: Op | None = None,
        operands: Sequence[ArrayLike] = (),
    ) -> None:
        if not self.flush_at or self.n_nodes >= self.n_flushed + STAGE_NODES:
            self.flush()
        if self.outer is None and not all(map(math.isfinite, entry)):
            anomaly = _anomaly(op, operands)._replace(constant=self.anomalies.constant)
            self.anomalies.by_node[self.n_nodes] = anomaly

    def note_row(self, op: Op, operands: Sequence[ArrayLike]) -> None:
        self._row = op, operands

    def advance(self, n_nodes: int, n_edges: int) -> None:
        start, has_edges = self.n_nodes, n_edges > self.n_edges
        row, self._row = self._row, (None, ())
        super().advance(n_nodes, n_edges)
        self.flush_at = 1
        is_new = self.outer is None and start < n_nodes
        if is_new and (not has_edges or first_anomaly(*self.cursor()[:4], start, n_nodes)):
            anomaly = _anomaly(*row)
            line = requests.line_of(self) or anomaly.line
            anomaly = anomaly._replace(line=line, constant=self.anomalies.constant)
            self.anomalies.by_span.append((range(start, n_nodes), anomaly))


def new_recording(settings: Settings, may_nest: bool = True) -> Recording:
    """Return a recording, which checks for NaNs if the settings ask for that."""
    return (NanCheckingRecording if settings.debug_nans else Recording)(settings, may_nest)


def outside_support() -> float:
    """Return a log-density's -inf, and note it, since it has no node to be found by."""
    recording = running.get()
    for level in recording.levels() if recording else ():
        if type(level) is NanCheckingRecording:
            level.anomalies.constant = _anomaly(None, ())
    return -math.inf


def _anomaly(op: Op | None, operands: Sequence[ArrayLike]) -> Anomaly:
    """Blame this row of the op table, or else the outermost call that the user's line has made."""
    line, stack = user_line(), traceback.walk_stack(sys._getframe(1))
    ours = takewhile(lambda step: (step[0].f_code.co_filename, step[1]) != line, stack)
    calls = [announcements[frame] for frame, _ in ours if frame in announcements]
    name = _name_of_call(calls[-1].callee) if calls else ""
    if op is not None:
        within = name if name != op.name else ""
        return Anomaly(op.name, [np.array(plain(x)) for x in operands], line, op, within)
    arguments = calls[-1].arguments if calls else ()
    return Anomaly(
        name or "an operation", [_kept(plain(x)) for x in arguments if _is_numeric(x)], line
    )


def _name_of_call(callee: Any) -> str:
    is_method = type(callee) is tuple
    name = f"{callee[0].__name__}.{callee[1]}" if is_method else getattr(callee, "__name__", callee)
    return _ALIASES.get(name, name)


def _is_numeric(value: object) -> bool:
    return isinstance(value, float | np.ndarray)


def _kept(value: PlainReal) -> np.ndarray | str:
    """Return a copy of an operand, or only a description of a large array that is all finite."""
    array = np.asarray(value)
    if array.size > _MOST_KEPT and (array.dtype.kind != "f" or np.isfinite(array).all()):
        return f"an array of shape {array.shape}"
    return array.copy()
