"""The first run of a checkpointed loop, which gives its result and finds what it carries.

It records stretches on tapes that it throws away, which shows every way by which a traced value
leaves a step. Compiled steps that can write to nothing but their state need no such watching.
"""

import gc
import sys
from functools import partial
from typing import Any, NoReturn

import numpy as np
import optree

from flattape import lifting
from flattape.eager import borrowed
from flattape.eager.traced import Traced
from flattape.errors import (
    ON_PURPOSE,
    ArgumentError,
    FlattapeError,
    LostDerivativeError,
    OutputTypeError,
)
from flattape.native import loops
from flattape.native.call import is_compiled
from flattape.tape.blocks import RECORD_BYTES
from flattape.tape.recording import running
from flattape.transforms.argnums import Argnums
from flattape.transforms.captures import Captures, holds_active
from flattape.transforms.checkpoints.handing_back import hand_back
from flattape.transforms.checkpoints.recomputed import Recomputed
from flattape.transforms.checkpoints.replay import FILL, Replay, fingerprint
from flattape.transforms.checkpoints.steps import run_steps
from flattape.transforms.frames import CONTAINERS, Frame, is_movable, memory_of, split
from flattape.transforms.geometry import overlapping
from flattape.transforms.linearize import linearize
from flattape.transforms.objects import ObjectGraph, parts_of, refill
from flattape.transforms.user_code import fail, is_active, name_of

_BOTH = Argnums((0, 1))
_SAMPLE = 16  # steps that are measured
_ALL_TRACED = "Every float in a checkpointed loop's state is traced: see stop_gradient."


class FirstRun:
    def __init__(self, captures: Captures, root: tuple[Any, Any, Any], count: int) -> None:
        self._captures, self._replay = captures, Replay(captures, root, count)
        self._frame: Frame | None = None
        self._reached = 0  # the next step
        self._measured = 0, 1  # the room on a tape, and the steps that fill it
        self._error: Exception | None = None  # it ends the loop, whose writes still count
        self._changed: set[int] = set()  # the carried objects that have been written to
        self._needs_watching, self._was_plain = True, False

    def record(self) -> Any:
        """Append the block, leave the caller's objects as the loop would, and return its state."""
        captures, replay = self._captures, self._replay
        check = lambda *found: replay.check(replay.after, replay.count == 1, *found)  # noqa: E731
        (flat,) = Recomputed(replay, replay.scope, check, self._run)(captures.values)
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
        assert self._frame is not None
        replay.after, replay.has_raised = self._frame, self._error is not None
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
                replay.known[self._reached] = flat, self._frame
        return flat

    def _watched(self, values: np.ndarray, flat: np.ndarray, last: int) -> np.ndarray:
        is_first = not self._reached
        with linearize(partial(self._steps_alone, last=last), (values, flat), _BOTH) as linear:
            if linear.recording.outer is not None:
                self._captures.fail_as_hidden()
            if is_first:
                self._replay.mark = fingerprint(linear.recording)
            return linear.value

    def _steps_alone(self, values: Any, flat: Any, last: int) -> Any:
        """`_steps`, which must leave no traced value in an array that the block does not know."""
        flat, captures, recording = self._steps(values, flat, last), self._captures, running.get()
        assert recording is not None
        arrays = [*captures.graph.leaves.values(), *captures.opened.values()]
        known = [array for array in arrays if type(array) is np.ndarray]
        for let_go in (lifting.forget, gc.collect, self._fail_as_leaking):
            if borrowed.loans and borrowed.borrows_other_than(recording, known):
                let_go()
        return flat

    def _steps(self, values: Any, flat: Any, last: int) -> Any:
        replay, graph = self._replay, self._captures.graph
        recording = getattr(values, "recording", None)
        first, room = self._reached, replay.room(recording) if recording else 0
        limit = recording.bytes_in_use() + room if recording else sys.maxsize
        (step, state, args), made = replay.begin(values, self._frame, flat)
        now = {key: x for key, x in (graph.objects | made).items() if not _has_ended(key, x, made)}
        before = {key: memory_of(x).tobytes() for key, x in made.items() if self._is_new(key, x)}
        given = ObjectGraph((step, state, args, [now[key] for key in replay.carried]))
        try:
            state, self._reached = run_steps(step, state, self._reached, last, args, limit)
        except Exception as error:
            if recording and recording.refusal:
                if first and isinstance(recording.refusal, TypeError):
                    error.add_note(_ALL_TRACED)
                raise
            state, self._reached, self._error = None, replay.count, error
        may_write = not (recording and is_compiled(step)) or loops.may_write(recording, args)

        self._changed |= {
            key for key, old in before.items() if memory_of(now[key]).tobytes() != old
        }
        self._changed |= {k for k in graph.leaves.keys() - before if _is_borrowed(now.get(k))}
        self._note_changed_objects(given.changed(), now, made)
        self._carry(state, now)
        # A write that changes no value would go unseen in a plain run.
        self._needs_watching = may_write or not self._changed.issuperset(replay.carried)
        if recording:
            used = max(1, recording.bytes_in_use() - limit + room)
            self._measured = room, max(1, int(FILL * room * (self._reached - first) / used))
        flat, self._frame = split((state, [now[key] for key in replay.carried]))
        return flat

    def _is_new(self, key: int, item: Any) -> bool:
        """Whether it is an array that was made for this stretch."""
        return is_movable(item) and item is not self._captures.opened.get(key)

    def _note_changed_objects(self, ids: set[int], now: dict[int, Any], made: Any) -> None:
        """Containers are carried. A passive change to the copy of another object is passed on."""
        originals = self._captures.graph.objects
        own = {id(copy): originals[key] for key, copy in made.items()}
        for key in [key for key, item in now.items() if id(item) in ids]:
            if isinstance(now[key], CONTAINERS) and (key in made or holds_active(now[key])):
                self._changed.add(key)
            elif key in made:
                parts = parts_of(made[key]) or []
                if any(holds_active(part) for part in parts if id(part) not in own):
                    deed = "stored a traced value in an object or a closure"
                    self._fail(ArgumentError, deed, "Return it, or keep it in a list or dict.")
                refill(originals[key], [own.get(id(part), part) for part in parts])

    def _carry(self, state: Any, now: dict[int, Any]) -> None:
        """Add what has changed, and whatever is, or overlaps, a part of what goes on."""
        carried = self._replay.carried
        new = self._changed.difference(carried)
        tree: Any = state, [now[key] for key in (*carried, *new)]
        inside: set[int] = set()
        leaves: list[Any] = optree.tree_leaves(tree, lambda part: inside.add(id(part)) or False)  # type: ignore[func-returns-value]
        for leaf in leaves:
            if not isinstance(leaf, np.ndarray | float) and holds_active(leaf):
                deed = f"returned traced values inside a {type(leaf).__name__}"
                self._fail(OutputTypeError, deed, "Use tuples, lists, dicts or named tuples.")
        new |= {key for key, x in now.items() if id(x) in inside and isinstance(x, CONTAINERS)}
        keys = [key for key, item in now.items() if is_movable(item)]
        arrays = [*(now[key] for key in keys), *filter(is_movable, leaves)]
        for *_, members in overlapping(list(map(memory_of, arrays))):
            if max(members) >= len(keys):
                new.update(keys[i] for i in members if i < len(keys))
        carried += [key for key in now if key in new and key not in carried]

    def _fail_as_leaking(self) -> None:
        cause = "left traced values in an array outside its arguments and its result"
        self._fail(
            LostDerivativeError, cause, f"Pass it as an argument, or return it.\n{ON_PURPOSE}"
        )

    def _fail(self, error: type[FlattapeError], deed: str, fix: str) -> NoReturn:
        function = self._captures.function
        fail(error, f"{name_of(function)} {deed}.", fix, function)


def _has_ended(key: int, item: Any, made: dict[int, Any]) -> bool:
    """Traced values that were not replaced belong to no live tape."""
    return isinstance(item, Traced) and key not in made


def _is_borrowed(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and is_active(lifting.traced_views(leaf))
