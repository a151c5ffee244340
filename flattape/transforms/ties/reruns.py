"""Records a call again at nearby points, as probes that leave no trace."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flattape.config import config
from flattape.eager.rules.elementwise import TRACED_ROWS
from flattape.eager.values.array import wrap
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import innermost, plain, words_of
from flattape.eager.values.stand_in import RealArray
from flattape.errors import TapeMemoryError
from flattape.native.calls.typed_trees import has_typed, typed_like, untyped
from flattape.tape.interrupts import raise_interrupt_behind
from flattape.tape.recording import running
from flattape.tape.ties import Ties, TieType
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.leaves import flatten, unflatten
from flattape.transforms.core.linearize import Purpose, linearize
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function
from flattape.transforms.sweep import directions, sweeps
from flattape.transforms.ties.constants import holding
from flattape.transforms.ties.motion import generic, plain_words, scales_of
from flattape.transforms.ties.state import State
from flattape.transforms.ties.weighing import suspects_of

_SAME = 1e-12  # runs that differ by less, beside their size, repeat
PERSISTENT = (TieType.SEARCH, TieType.TEXT)  # these follow the input wherever it goes


class Call(NamedTuple):
    """The arguments of `linearize`."""

    function: Function
    args: tuple[object, ...]
    argnums: Argnums
    kwargs: dict[str, object] | None = None
    has_aux: bool = False


def suspects_in(linear: Linearization) -> list[Ties]:
    """Return the ties of a recorded call that need a probe."""
    if not (recording := linear.recording).has_ties():
        return []
    inputs, outputs = directions.input_nodes(linear), np.asarray(linear.nodes)
    return suspects_of(recording, inputs, outputs, recording.margins.table())


def fingerprint_of(suspects: Sequence[Ties]) -> list[tuple[int, TieType, int]]:
    """Return what stays the same for as long as the input is on the same ties."""
    return sorted(x[:3] for x in suspects if x.type not in PERSISTENT)


class Run:
    """One recorded call. If it has one plain result, its gradient can stand for its tape."""

    def __init__(self, linear: Linearization, offset: np.ndarray | float = 0.0) -> None:
        self.linear, self.offset = linear, offset
        level, words = linear.outputs.pack(linear.value, "The result", "itself")
        self.values = plain_words(level, words)
        self.is_one_row = len(words) == 1 and linear.recording.outer is None
        self._has_tape = True

    @cached_property
    def suspects(self) -> list[Ties]:
        """The ties that need a probe; once the tape is gone, only those that never had nodes."""
        if self._has_tape:
            return suspects_in(self.linear)
        return list(self.linear.recording.margins.unweighed)

    @cached_property
    def row(self) -> np.ndarray:
        return sweeps.pull_back(self.linear, None, np.ones(1)).copy()

    def shrink(self) -> None:
        """Give up the tape if the gradient can stand for it, so that another probe reuses it."""
        if self.is_one_row and self._has_tape:
            self.linear.recording.has_ties()
            self.row  # noqa: B018 (it is cached)
            self.release()

    def release(self) -> None:
        if self._has_tape:
            self._has_tape = False
            self.linear.recording.release()

    def swept(self, is_forward: bool, seeds: RealArray) -> RealArray:
        """Return the tangents or the cotangents. Plain seeds may have a last axis of directions."""
        if self.is_one_row:
            row = self.row.reshape(-1, *[1] * (seeds.ndim - 1))
            with np.errstate(all="ignore"):
                terms = TRACED_ROWS["chain"](row, seeds)
                return np.sum(terms, axis=0, keepdims=True) if is_forward else terms
        if seeds.ndim > 1:
            return np.concatenate(directions.carried(self.linear, is_forward, [seeds]))
        level = sweeps.level_for(self.linear.recording, innermost([seeds]))
        sweep = sweeps.push_forward if is_forward else sweeps.pull_back
        return wrap(level, sweep(self.linear, level, np.array(words_of(seeds))).copy())

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """Return the plain gradient of the results' sum with these weights."""
        return plain(self.swept(False, weights))

    def is_repeated_by(self, again: "Run | None") -> bool:
        """Say whether another run has the same results and the same gradient."""
        if again is None:
            return False
        weights = generic(len(self.values), 3)
        pairs = (self.values, again.values), (self.gradient(weights), again.gradient(weights))
        sizes = [np.abs(a[np.isfinite(a)]).max(initial=0.0) for a, _ in pairs]
        return all(
            np.allclose(a, b, _SAME, _SAME * size, equal_nan=True)
            for (a, b), size in zip(pairs, sizes, strict=True)
        )

    def slopes(self, direction: np.ndarray) -> np.ndarray:
        """Return the plain slope of each result."""
        if len(self.values) == 1:
            return np.array([self.gradient(np.ones(1)) @ direction])
        return plain(self.swept(True, direction))


class Reruns:
    """Makes the probes of one call, and owns their tapes."""

    def __init__(self, call: Call, first: Linearization, before: State | None) -> None:
        self._call, self._before, self.first = call, before, Run(first)
        recording = first.recording
        self._words = recording.storage.values[FIRST_INPUT:][: first.inputs.size].copy()
        self.point = plain_words(recording.outer, self._words)
        self.scales = scales_of(self.point, recording.margins)
        self.after = State((call.function, call.args, call.kwargs or None), True, is_whole=True)
        self._made: list[Run] = []
        self.changes_state: bool | None = None  # whether a probe ends otherwise than the call did
        self.constants: list[object] | None = None  # if probes are `holding` those

    def release(self, but: Sequence[Run] = ()) -> None:
        """Give up the probes' tapes."""
        for run in self._made:
            if run not in but:
                run.release()
        self._made = [run for run in self._made if run in but]

    def at(self, offset: np.ndarray | float, alters_text: bool = False) -> Run | None:
        """Record the call at an offset. Return None if it fails or leaves the domain."""
        try:
            return self._record(offset, alters_text)
        finally:
            if self.changes_state is not False:
                self.restore()

    def follows_from_state(self, run: Run) -> bool:
        """Say whether a run comes out the same again, even after one that was not undone."""
        self._record(run.offset, False)
        return run.is_repeated_by(self.at(run.offset))

    def _record(self, offset: np.ndarray | float, alters_text: bool) -> Run | None:
        for older in self._made[-3:-2]:
            older.shrink()
        around, call = running.get(), self._call._replace(args=self._moved(offset))
        refusals = [(level, level.refusal) for level in (around.levels() if around else ())]
        purpose = Purpose.ALTERED_TEXT if alters_text else Purpose.TRANSFORM
        if self._before:
            self._before.restore()
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            config(debug_nans=False),
            nullcontext() if self.constants is None else holding(self.constants),
        ):
            try:
                linear = linearize(*call, purpose)
            except TapeMemoryError:
                raise
            except (Exception, SystemExit) as error:
                raise_interrupt_behind(error)
                for level, refusal in refusals:
                    level.refusal = refusal
                self.restore()
                return None
        if self.changes_state is None:
            self.changes_state = self.after.has_changed()
        if linear.outputs != self.first.linear.outputs:
            linear.recording.release()
            return None
        self._made.append(run := Run(linear, offset))
        return None if (np.isnan(run.values) & ~np.isnan(self.first.values)).any() else run

    def restore(self) -> None:
        """Leave all as the first call left it."""
        if self._before:
            self._before.restore()  # it may know objects that the call has dropped
        self.after.restore()

    def _moved(self, offset: np.ndarray | float) -> tuple[object, ...]:
        """Return the arguments, with new inputs that lie at an offset from the first run's."""
        call, first = self._call, self.first.linear
        outer, inputs, args = first.recording.outer, first.inputs, list(call.args)
        words = words_of(wrap(outer, self._words) + offset)
        positions = call.argnums.positions(len(args))
        olds = flatten([untyped(args[i]) for i in positions])[0]
        leaves: list[Any] = []
        for i, span in enumerate(inputs.spans):
            old, part = olds[i] if i < len(olds) else None, words[span.start : span.stop].copy()
            if not span.is_array:
                number = wrap(outer, part[0])
                leaves.append(number if isinstance(old, np.generic) else number.item())
                continue
            part = part.reshape(span.shape)
            if type(old) is np.ndarray and old.shape == span.shape:
                part = in_order_of(old, part)
            leaves.append(wrap(outer, part))
        tree = unflatten(inputs.structure, leaves)
        for i, new in zip(positions, [tree] if call.argnums.is_single else tree, strict=True):
            args[i] = typed_like(args[i], new) if has_typed(args[i]) else new
        return tuple(args)
