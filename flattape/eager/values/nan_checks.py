"""The recording of `debug_nans`. It reads suspects off the stack, so other tapes pay nothing."""

import inspect
import math
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, Self

import numpy as np

from flattape.config import Settings
from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.operands import plain
from flattape.errors import user_line
from flattape.native.runtime import requests
from flattape.ops.op import Op
from flattape.ops.table import BY_NAME
from flattape.tape.recording import Recording, running
from flattape.tape.suspects import Suspect, Suspects
from flattape_kernels.cpu.non_finite import first_suspect

_PRINTED = "<flattape "  # the file of a method that was printed from a row
_RULES = ("flattape.eager", "flattape.stats", "flattape.transforms")
_MOST_KEPT = 64  # entries of a finite operand of a block


class NanCheckingRecording(Recording):
    __slots__ = ("suspects",)

    def __init__(self, settings: Settings, may_nest: bool = True) -> None:
        super().__init__(settings, may_nest)
        self.suspects, self.stage = Suspects(), _Stage(self)

    def end(self) -> None:
        super().end()
        self.stage = []

    def advance(self, n_nodes: int, n_edges: int) -> None:
        start, has_edges = self.n_nodes, n_edges > self.n_edges
        super().advance(n_nodes, n_edges)
        is_new = self.outer is None and start < n_nodes
        if is_new and (not has_edges or first_suspect(*self.cursor()[:4], start, n_nodes)):
            suspect = _running_operation()
            line = requests.line_of(self) or suspect.line
            suspect = suspect._replace(line=line, constant=self.suspects.constant)
            self.suspects.by_span.append((range(start, n_nodes), suspect))


def new_recording(settings: Settings, may_nest: bool = True) -> Recording:
    """A watched one, if the settings ask for that."""
    return (NanCheckingRecording if settings.debug_nans else Recording)(settings, may_nest)


class _Stage(list[Any]):
    def __init__(self, recording: NanCheckingRecording) -> None:
        self._recording = recording

    def __iadd__(self, entry: Iterable[Any]) -> Self:  # type: ignore[misc]
        recording = self._recording
        if recording.outer is None and not all(map(math.isfinite, entry)):
            suspect = _running_operation()._replace(constant=recording.suspects.constant)
            recording.suspects.by_node[recording.n_nodes - 1] = suspect
        return super().__iadd__(entry)


def outside_support() -> float:
    """The log-density there, which has no node to be found by."""
    recording = running.get()
    for level in recording.levels() if recording else ():
        if type(level) is NanCheckingRecording:
            level.suspects.constant = _running_operation()
    return -math.inf


def _running_operation() -> Suspect:
    """The innermost row of the op table that is being applied, or else the outermost rule."""
    line, frames = user_line(), []
    for frame, number in traceback.walk_stack(sys._getframe(2)):
        if (frame.f_code.co_filename, number) == line:
            break
        frames.append(frame)
    calls = [call for call in map(_call_in, frames) if call]
    name, operands = calls[-1] if calls else ("an operation", [])
    for frame in frames:
        if row := _row_in(frame):
            within = name if name not in (row[0].name, "an operation") else ""
            return Suspect(row[0].name, [np.array(plain(x)) for x in row[1]], line, row[0], within)
    return Suspect(name, [_kept(plain(x)) for x in operands if _is_numeric(x)], line)


def _row_in(frame: FrameType) -> tuple[Op, Any] | None:
    names, file = frame.f_locals, frame.f_code.co_filename
    if file.startswith(_PRINTED) and "out" in names:
        op = BY_NAME[file[len(_PRINTED) : -1]]
        return op, [names[name] for name in op.operands]
    return (
        (names["op"], names["operands"])
        if type(names.get("op")) is Op and "operands" in names
        else None
    )


def _call_in(frame: FrameType) -> tuple[str, list[Any]] | None:
    """The name and the arguments, if it is the frame of a function that users know."""
    code, names = frame.f_code, frame.f_locals
    if code is dispatch.__code__:
        key = names["key"]
        name = (
            f"{key[0].__name__}.{key[1]}" if type(key) is tuple else getattr(key, "__name__", key)
        )
        return (_ALIASES.get(name, name), list(names["args"]))
    own: Any = names.get("self")
    if code.co_name == "__call__" and hasattr(own, "defvjp"):
        return own.__name__, list(names["args"])
    module, name = frame.f_globals.get("__name__", ""), code.co_name.strip("_")
    is_known = name in _OURS or module.startswith("flattape.stats") or _is_numpys(name)
    if not (is_known and module.startswith(_RULES)):
        return None
    given = inspect.getargvalues(frame)
    return name, [*map(names.get, given.args), *names.get(given.varargs or "", ())]


def _is_numpys(name: str) -> bool:
    return callable(found := vars(np).get(name)) and not isinstance(found, type)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, float | np.ndarray)


def _kept(value: Any) -> Any:
    """A copy, or only a description of a large array that is all finite."""
    array = np.asarray(value)
    if array.size > _MOST_KEPT and (array.dtype.kind != "f" or np.isfinite(array).all()):
        return f"an array of shape {array.shape}"
    return array.copy()


_OURS = {"root", "odeint", "checkpointed_loop", "parallel_sum"}
_ALIASES = {"add.reduce": "sum", "multiply.reduce": "prod"}
