"""The first run of a checkpointed loop, which gives its result and finds what it carries.

It records stretches on tapes that it throws away, which shows every way by which a traced value
leaves a step. Compiled steps that can write to nothing but their state need no such watching.
"""

from typing import Any

import numpy as np

from flattape.eager.values.operands import innermost
from flattape.native.api import steppers
from flattape.native.calls.call import is_compiled
from flattape.tape.segments.blocks import RECORD_BYTES
from flattape.transforms.checkpoints.handing_back import hand_back
from flattape.transforms.checkpoints.loop_tree import FILL, Replay, fingerprint
from flattape.transforms.checkpoints.recomputed import Recomputed
from flattape.transforms.checkpoints.step_writes import StepWrites, check_no_other_array
from flattape.transforms.checkpoints.steps import run_steps
from flattape.transforms.closures.captures import Captures
from flattape.transforms.closures.skeletons import Skeleton, split
from flattape.transforms.core.argnums import all_of
from flattape.transforms.core.linearize import linearize

_SAMPLE = 16  # steps that are measured
_ALL_TRACED = "Every float in a checkpointed loop's state is traced: see stop_gradient."


class FirstRun:
    def __init__(self, captures: Captures, root: tuple[Any, Any, Any], count: int) -> None:
        self._captures, self._replay = captures, Replay(captures, root, count)
        self._skeleton: Skeleton | None = None
        self._reached = 0  # the next step
        self._measured = 0, 1  # the room on a tape, and the steps that fill it
        self._error: Exception | None = None  # it ends the loop, whose writes still count
        self._changed: set[int] = set()  # the carried objects that have been written to
        self._needs_watching, self._was_plain = True, False

    def record(self) -> Any:
        """Append the block, leave the caller's objects as the loop would, and return its state."""
        captures, replay = self._captures, self._replay
        (flat,) = Recomputed(replay, replay.scope, replay.check, self._run)(captures.values)
        state, objects = replay.after.filled(flat, as_found=not self._was_plain)
        final = dict(zip(replay.returned, objects, strict=True))
        state = hand_back(captures, state, final, self._changed)
        captures.end_first_run()
        if self._error is not None:
            raise self._error
        return state

    def _run(self, values: np.ndarray) -> tuple[np.ndarray]:
        replay, captures = self._replay, self._captures
        flat = self._watched(values, np.empty(0), 1)
        overwritten = captures.overwritten()  # later steps may bring a cycle back to its start
        while self._reached < replay.count:
            if self._needs_watching or self._reached <= _SAMPLE:
                last = replay.count if self._needs_watching else min(1 + _SAMPLE, replay.count)
                flat = self._watched(values, flat, last)
            else:
                flat, self._was_plain = self._unwatched(values, flat), True
        overwritten |= captures.overwritten() if replay.count > 1 else set()
        self._changed |= overwritten.intersection(replay.carried)
        assert self._skeleton is not None
        replay.after, replay.has_raised = self._skeleton, self._error is not None
        replay.returned = list(replay.carried)
        replay.carried += overwritten.difference(replay.carried)
        replay.old_arrays = captures.as_they_were(replay.carried)
        replay.copied.update(set(replay.carried) - captures.graph.leaves.keys())
        if replay.draws.end_first_run():
            replay.known.clear()  # only all the steps in a row can show that draws repeat
        return (flat,)

    def _unwatched(self, values: np.ndarray, flat: np.ndarray) -> np.ndarray:
        """The rest of the steps. Some states are kept, which spares a sweep one run of them all."""
        replay, recording = self._replay, self._captures.recording
        assert recording is not None
        size, (room, length) = flat.nbytes + RECORD_BYTES, self._measured
        fits = size * (replay.count - self._reached) <= room // 4 * length
        stride = length if fits else replay.count
        while self._reached < replay.count:
            flat = self._steps(values, flat, min(self._reached + stride, replay.count))
            if stride < replay.count and self._error is None:
                recording.count_saved(size)
                replay.known[self._reached] = flat, self._skeleton
        return flat

    def _watched(self, values: np.ndarray, flat: np.ndarray, last: int) -> np.ndarray:
        def steps(values: Any, flat: Any) -> Any:
            flat = self._steps(values, flat, last)
            check_no_other_array(self._captures, values.recording)
            return flat

        first, replay = self._reached, self._replay
        with linearize(steps, (values, flat), all_of(2)) as linear:
            if linear.recording.outer is not None:
                self._captures.fail_as_hidden()
            if first == 0:
                replay.mark = fingerprint(linear.recording)
            elif first == 1 and self._needs_watching and last == replay.count:
                replay.later_marks[flat.tobytes()] = fingerprint(linear.recording), self._reached
            return linear.value

    def _steps(self, values: Any, flat: Any, last: int) -> Any:
        replay, carried, first = self._replay, self._replay.carried, self._reached
        recording = innermost([values])
        start, room = replay.room(recording)
        (step, state, args), made = replay.begin(values, self._skeleton, flat)
        watch = StepWrites(
            self._captures, made, (step, state, args, [made[key] for key in carried])
        )
        try:
            state, self._reached = run_steps(step, state, first, last, args, start + room)
        except Exception as error:
            if recording and recording.refusal:
                if first and isinstance(recording.refusal, TypeError):
                    error.add_note(_ALL_TRACED)
                raise
            state, self._reached, self._error = None, replay.count, error
        self._changed |= watch.written()
        linked = watch.within((state, [watch.now[key] for key in self._changed.union(carried)]))
        if new := [key for key in watch.now if key in linked and key not in carried]:
            carried += new
            replay.known.clear()
        if recording:
            may_write = not is_compiled(step) or steppers.may_write(recording, args)
            # In a plain run, a first write that changes no value would go unseen.
            self._needs_watching = may_write or not self._changed.issuperset(carried)
            used = max(1, recording.bytes_in_use() - start)
            self._measured = room, max(1, int(FILL * room * (self._reached - first) / used))
        flat, self._skeleton = split((state, [watch.now[key] for key in carried]))
        return flat
