"""The first run of a checkpointed loop, which gives its result and plans its replay.

It records short stretches on tapes that it throws away. That measures the steps, and shows every
way by which a traced value leaves them. Compiled steps that can write to nothing but their state
need no such watching, and run plainly once they have been measured.
"""

import gc
from typing import Any

import numpy as np

from flattape import lifting
from flattape.eager import borrowed
from flattape.eager.operands import store
from flattape.errors import ON_PURPOSE, ArgumentError, LostDerivativeError, OutputTypeError
from flattape.native import loops
from flattape.tape.blocks import RECORD_BYTES
from flattape.tape.recording import Recording, running
from flattape.transforms.argnums import Argnums
from flattape.transforms.captures import Captures
from flattape.transforms.checkpoints.recomputed import Recomputed, fingerprint
from flattape.transforms.checkpoints.replay import Replay, run_steps
from flattape.transforms.frames import Frame, memory_of, split
from flattape.transforms.leaves import Structure, flatten, unflatten
from flattape.transforms.linearize import linearize
from flattape.transforms.objects import ObjectGraph
from flattape.transforms.user_code import fail, is_active, name_of

# Tapes of these sizes take a few milliseconds, beside which the cost of a block is small.
PYTHON_BYTES, COMPILED_BYTES = 1 << 18, 1 << 23
_LEAST_WIDTH, _GROWTH = 4, 4
_BOTH = Argnums((0, 1))


class FirstRun:
    def __init__(self, captures: Captures, structure: Structure, count: int) -> None:
        self._captures, self._replay = captures, Replay(captures, structure, count)
        self._name = name_of(captures.function)
        self._frame: Frame | None = None
        self._changed: set[int] = set()  # the carried arrays that have been written to
        self._keeps_container = False  # whether the step returns the list or dict that it gets
        self._is_compiled = self._is_sealed = False

    def record(self, initial: Any) -> Any:
        """Append the block, leave the caller's arrays as the loop would, and return its state."""
        captures, replay = self._captures, self._replay
        block = Recomputed(captures, replay, first_run=self._run)
        (flat,) = block(captures.values)
        block.mark = replay.mark if replay.count == 1 else None
        assert self._frame is not None
        state, arrays = self._frame.filled(flat)
        homes = {
            key: captures.traced.get(key, captures.graph.leaves[key]) for key in replay.written
        }
        for key in (replay.written - replay.traced) & captures.opened.keys():
            store(homes[key], ..., captures.opened[key])
        for key in self._changed:
            store(homes[key], ..., arrays[key])
        captures.end_first_run()
        leaves, structure = flatten(state)
        same = {id(arrays[key]): homes[key] for key in self._changed}
        state = unflatten(structure, [same.get(id(leaf), leaf) for leaf in leaves])
        if self._keeps_container and type(state) is type(initial):
            initial.clear()
            (initial.extend if type(state) is list else initial.update)(state)
            return initial
        return state

    def _run(self, values: np.ndarray) -> tuple[np.ndarray]:
        replay, captures = self._replay, self._captures
        carried, first, length, per_step = np.empty(0), 0, 1, 1
        while first < replay.count:
            last = min(first + length, replay.count)
            carried, size = self._watched(values, carried, first, last)
            # The first step may be unlike the others, so it only sizes the next stretch.
            per_step = max(per_step if first > 1 else 1, size // (last - first))
            self._plan(per_step, len(values), len(carried))
            if self._is_sealed and length >= replay.length and first and last < replay.count:
                carried, last = self._steps(values, carried, last, replay.count), replay.count
            first, length = last, min(_GROWTH * length, replay.length)
        replay.written = replay.traced | captures.overwritten()
        self._check_apart()
        return (carried,)

    def _plan(self, per_step: int, n_values: int, n_carried: int) -> None:
        recording, replay = self._captures.recording, self._replay
        assert recording is not None
        inputs = recording.nbytes(n_values + n_carried, 0)
        size = max(COMPILED_BYTES if self._is_compiled else PYTHON_BYTES, 4 * inputs)
        size = min(size, (recording.max_bytes() - inputs) // 4)
        replay.length = max(1, size // per_step)
        replay.width = max(
            _LEAST_WIDTH, size // (recording.nbytes(n_carried, 0) + 2 * RECORD_BYTES)
        )

    def _watched(self, values: Any, carried: Any, first: int, last: int) -> tuple[np.ndarray, int]:
        """What these steps carry on, and the bytes that they record."""
        with linearize(self._steps_alone, (values, carried, first, last), _BOTH) as linear:
            recording = linear.recording
            if recording.outer is not None:
                self._captures.fail_as_hidden()
            if not first:
                self._replay.mark = fingerprint(recording)
            return linear.value, recording.bytes_in_use() - recording.nbytes(linear.inputs.size, 0)

    def _steps_alone(self, *arguments: Any) -> Any:
        """`_steps`, which must leave no traced value in an array that the block does not know."""
        carried, captures, recording = self._steps(*arguments), self._captures, running.get()
        assert recording is not None
        arrays = [*captures.graph.leaves.values(), *captures.opened.values()]
        known = [array for array in arrays if type(array) is np.ndarray]
        for let_go in (lifting.forget, gc.collect, self._fail_as_leaking):
            if borrowed.loans and borrowed.borrows_other_than(recording, known):
                let_go()
        return carried

    def _steps(self, values: Any, carried: Any, first: int, last: int) -> Any:
        replay, captures = self._replay, self._captures
        step, state, args, leaves = replay.begin(values, self._frame, carried)
        before = {key: _bytes_of(x) for key, x in leaves.items() if isinstance(x, np.ndarray)}
        given = ObjectGraph((step, args))
        result = run_steps(step, state, first, last, args)
        if not given.changed() <= captures.graph.objects.keys():
            cause = f"{self._name} changed a container, object or closure that holds traced values."
            fail(ArgumentError, cause, "Return the new values instead.", captures.function)
        if recording := running.get():
            self._note_recorder(recording, step, state, args)
        self._keeps_container |= not first and result is state and type(state) in (list, dict)

        passive = {key: captures.passive(key) for key in captures.graph.leaves.keys() - leaves}
        self._changed |= {key for key, old in before.items() if _bytes_of(leaves[key]) != old}
        self._changed |= {key for key, x in passive.items() if _is_newly_borrowed(x)}
        now, returned = passive | leaves, self._checked_leaves(result)
        # An array that stays in the state is written to by whatever writes to that.
        staying = {id(memory_of(leaf)) for leaf in returned} if replay.count > 1 else ()
        floats = [key for key, x in now.items() if isinstance(x, np.ndarray) and x.dtype == float]
        replay.traced |= self._changed | {k for k in floats if id(memory_of(now[k])) in staying}
        carried, self._frame = split((result, {key: now[key] for key in replay.traced}))
        return carried

    def _note_recorder(self, recording: Recording, step: Any, state: Any, args: Any) -> None:
        self._is_compiled = loops.stepper_for(step, state, args) is not None
        self._is_sealed = self._is_compiled and not loops.may_have_written(recording, args)

    def _checked_leaves(self, result: Any) -> list[Any]:
        leaves = flatten(result)[0]
        for leaf in leaves:
            within = [x for x in ObjectGraph(leaf).leaves.values() if x is not leaf]
            if any(is_active(lifting.traced_views(x)) for x in within):
                cause = f"{self._name} returned traced values inside a {type(leaf).__name__}."
                fix = "Use tuples, lists, dicts or named tuples."
                fail(OutputTypeError, cause, fix, self._captures.function)
        return leaves

    def _check_apart(self) -> None:
        """The steps had copies, so a write did not show through another view."""
        leaves = self._captures.graph.leaves
        memories = {k: memory_of(x) for k, x in leaves.items() if _is_live_array(x)}
        for key in (self._changed | self._replay.written - self._replay.traced) & memories.keys():
            if sum(np.shares_memory(memories[key], other) for other in memories.values()) > 1:
                cause = f"{self._name} wrote to an array that shares memory with another one."
                fail(ArgumentError, cause, "Pass a copy as one of them.", self._captures.function)

    def _fail_as_leaking(self) -> None:
        cause = f"{self._name} left traced values in an array outside its arguments and its result."
        fix = f"Pass that array as an argument, or return it.\n{ON_PURPOSE}"
        fail(LostDerivativeError, cause, fix, self._captures.function)


def _bytes_of(array: Any) -> bytes:
    return memory_of(array).tobytes()


def _is_newly_borrowed(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and is_active(lifting.traced_views(leaf))


def _is_live_array(leaf: Any) -> bool:
    recording = getattr(leaf, "recording", None)
    return isinstance(leaf, np.ndarray) and (recording is None or bool(recording.flush_at))
