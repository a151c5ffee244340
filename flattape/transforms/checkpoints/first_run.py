"""Makes the first run of a checkpointed loop, which gives its result and finds what it carries.

It records stretches on tapes that it throws away, which shows every way by which a traced value
leaves a step. Compiled steps that can write to nothing but their state need not be recorded,
unless they then round differently.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.operands import innermost, plain
from flattape.eager.values.stand_in import RealArray
from flattape.native.api import steppers
from flattape.tape.segments.blocks import RECORD_BYTES
from flattape.transforms.checkpoints.handing_back import hand_back
from flattape.transforms.checkpoints.loop_tree import FILL, LoopCall, LoopTree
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
    """Runs a loop for its result, and tells its `LoopTree` what later runs need to know."""

    def __init__(self, captures: Captures, root: LoopCall, count: int) -> None:
        self._captures, self._loop = captures, LoopTree(captures, root, count)
        self._skeleton: Skeleton | None = None
        self._reached = 0  # the next step
        self._measured = 0, 1  # the room on a tape, and the steps that fill it
        self._error: Exception | None = None  # it ends the loop, whose writes still count
        self._changed: set[int] = set()  # the carried objects that have been written to
        self._needs_recording, self._was_plain = True, False
        options = getattr(root[0], "targetoptions", {})
        self._loop.rounds_differently = bool(options.get("fastmath"))

    def record(self) -> object:
        """Append the block, leave the caller's objects as the loop would, and return its state."""
        captures, loop = self._captures, self._loop
        (flat,) = Recomputed(loop, loop.scope, loop.check, self._run)(captures.values)
        state, objects = loop.after.filled(flat, as_found=not self._was_plain)
        final = dict(zip(loop.returned, objects, strict=True))
        state = hand_back(captures, state, final, self._changed)
        captures.end_first_run()
        if self._error is not None:
            raise self._error
        return state

    def _run(self, values: np.ndarray) -> tuple[np.ndarray]:
        """Run all the steps on plain `values`; return the last state and carried objects, flat."""
        loop, captures = self._loop, self._captures
        flat = self._run_recorded(values, np.empty(0), 1)
        overwritten = captures.overwritten()  # later steps may bring a cycle back to its start
        loop.draws.note_moves()
        while self._reached < loop.count:
            if self._needs_recording:
                flat = self._run_recorded(values, flat, loop.count)
            elif self._reached <= _SAMPLE:
                flat = self._run_sample(values, flat)
            else:
                flat, self._was_plain = self._run_plainly(values, flat), True
        overwritten |= captures.overwritten() if loop.count > 1 else set()
        self._changed |= overwritten.intersection(loop.carried)
        assert self._skeleton is not None
        loop.after, loop.has_raised = self._skeleton, self._error is not None
        loop.returned = list(loop.carried)
        loop.carried += overwritten.difference(loop.carried)
        loop.old_arrays = captures.as_they_were(loop.carried)
        loop.copied.update(set(loop.carried) - captures.graph.leaves.keys())
        if loop.draws.keep_moved():
            loop.known.clear()  # they are without the states of the generators
        loop.draws_after = loop.draws.now()
        return (flat,)

    def _run_sample(self, values: np.ndarray, flat: np.ndarray) -> np.ndarray:
        """Record a few compiled steps, to measure them and to see whether plain ones agree."""
        loop, first, skeleton = self._loop, self._reached, self._skeleton
        draws, n_carried = loop.draws.now(), len(loop.carried)
        end = self._run_recorded(values, flat, min(1 + _SAMPLE, loop.count))
        if self._reached < loop.count and len(loop.carried) == n_carried:
            with draws.undone(), suppress(Exception):  # the real run will meet it
                draws.rewind()
                (step, state, args), _ = loop.begin(values, skeleton, flat)
                again = plain(split(run_steps(step, state, first, self._reached, args)[0])[0])
                loop.rounds_differently |= again.tobytes() != end[: again.size].tobytes()
        return end

    def _run_plainly(self, values: np.ndarray, flat: np.ndarray) -> np.ndarray:
        """Run the remaining steps, unrecorded if that is the same.

        Keeping some states spares a sweep one run of all.
        """
        loop, recording = self._loop, self._captures.recording
        assert recording is not None
        size, (room, length) = flat.nbytes + RECORD_BYTES, self._measured
        fits = size * (loop.count - self._reached) <= room // 4 * length
        stride = length if fits else loop.count
        if not loop.rounds_differently:
            loop.marks.keep_first()
        run = self._run_recorded if loop.rounds_differently else self._steps
        while self._reached < loop.count:
            flat = run(values, flat, min(self._reached + stride, loop.count))
            if stride < loop.count and self._error is None:
                recording.count_saved(size)
                loop.known[self._reached] = flat, self._skeleton
        return flat

    def _run_recorded(self, values: np.ndarray, flat: np.ndarray, last: int) -> np.ndarray:
        """Run steps towards `last` on a tape that is thrown away, and leave its marks."""

        def steps(values: Array, flat: RealArray) -> RealArray:
            flat = self._steps(values, flat, last)
            if first <= 1 or not loop.is_compiled:  # beside compiled steps a hash is not cheap
                loop.marks.add_slopes(first, values.recording, flat)
            check_no_other_array(self._captures, values.recording)
            return flat

        first, loop = self._reached, self._loop
        with linearize(steps, (values, flat), all_of(2)) as linear:
            if linear.recording.outer is not None:
                self._captures.fail_as_hidden()
            loop.marks.add(self._reached, linear.value)
            return linear.value

    def _steps(self, values: RealArray, flat: RealArray, last: int) -> Any:
        """Run steps until `last` or a full tape, and carry what they write to or keep."""
        loop, carried, first = self._loop, self._loop.carried, self._reached
        recording = innermost([values])
        start, room = loop.room(recording)
        (step, state, args), made = loop.begin(values, self._skeleton, flat)
        writes = StepWrites(
            self._captures, made, (step, state, args, [made[key] for key in carried])
        )
        try:
            state, self._reached = run_steps(step, state, first, last, args, start + room)
        except Exception as error:
            if recording and recording.refusal:
                if first and isinstance(recording.refusal, TypeError):
                    error.add_note(_ALL_TRACED)
                raise
            state, self._reached, self._error = None, loop.count, error
        self._changed |= writes.written()
        linked = writes.within((state, [writes.now[key] for key in self._changed.union(carried)]))
        if new := [key for key in writes.now if key in linked and key not in carried]:
            carried += new
            loop.known.clear()
        if recording:
            may_write = not loop.is_compiled or steppers.may_write(recording, args)
            # In a plain run, a first write that changes no value would go unseen.
            self._needs_recording = may_write or not self._changed.issuperset(carried)
            used = max(1, recording.bytes_in_use() - start)
            self._measured = room, max(1, int(FILL * room * (self._reached - first) / used))
        flat, self._skeleton = split((state, [writes.now[key] for key in carried]))
        return flat
