"""A loop as a function of flat arrays, which records a tree of blocks.

A stretch of steps that is short enough is recorded as it is. A longer one is cut into a bounded
number of blocks, so a sweep holds that many states for each level of the tree.
"""

import math
from itertools import pairwise
from typing import Any

from flattape import lifting
from flattape.eager.traced import Traced
from flattape.native import loops
from flattape.tape.recording import running
from flattape.transforms.captures import Captures
from flattape.transforms.checkpoints.recomputed import Recomputed
from flattape.transforms.frames import Frame, split
from flattape.transforms.leaves import Structure, unflatten
from flattape.transforms.snapshots import copy_of
from flattape.transforms.user_code import Function, call_lifted


def run_steps(step: Function, state: Any, first: int, last: int, args: Any) -> Any:
    if stepper := loops.stepper_for(step, state, args):
        return call_lifted(stepper, state, first, last, *args)
    call = lifting.call if running.get() else lambda function, *args: function(*args)
    for i in range(first, last):
        state = call(step, i, state, *args)
    return lifting.traced_views(state)


class Replay:
    """From step to step it carries the state, and the other arrays that steps write to."""

    def __init__(self, captures: Captures, structure: Structure, count: int) -> None:
        self.captures, self.structure, self.count = captures, structure, count
        # The first run sets these.
        self.written: set[int] = set()
        self.traced: set[int] = set()  # those of them that come to hold traced values
        self.length, self.width = 1, 2  # the most steps, and the most blocks, on one tape
        self.mark = 0  # the fingerprint of the first step

    def __call__(self, values: Any) -> tuple[Any]:
        stretch = _Stretch(self, 0, 1, None)
        if self.count == 1:
            (carried,) = stretch(values)
        else:
            (carried,) = Recomputed(self.captures, stretch, self.mark)(values)
            stretch = _Stretch(self, 1, self.count, stretch.after)
            (carried,) = stretch(values, carried)
        state, arrays = stretch.after.filled(carried)
        return (split((state, {key: arrays[key] for key in self.traced}))[0],)

    def begin(self, values: Any, frame: Frame | None, carried: Any) -> tuple[Any, ...]:
        """The step, its state and its arguments; and the leaves that are new, by their keys."""
        leaves, old = self.captures.leaves(values), self.captures.initial_contents
        if frame is None:
            arrays = {key: copy_of(old[key]) for key in self.written - leaves.keys()}
        else:
            state, arrays = frame.filled(carried)
        step, initial, args = self.captures.rebuilt(leaves := leaves | arrays)
        return step, unflatten(self.structure, initial) if frame is None else state, args, leaves


class _Stretch:
    after: Frame  # once it has run

    def __init__(self, replay: Replay, first: int, last: int, before: Frame | None) -> None:
        self._replay, self._first, self._last, self._before = replay, first, last, before

    def __call__(self, values: Any, carried: Any = None) -> tuple[Any]:
        replay, first, last, frame = self._replay, self._first, self._last, self._before
        if last - first > replay.length and isinstance(values, Traced):
            for start, stop in pairwise(self._cuts()):
                part = _Stretch(replay, start, stop, frame)
                (carried,) = Recomputed(replay.captures, part)(values, carried)
                frame = part.after
        else:
            step, state, args, leaves = replay.begin(values, frame, carried)
            arrays = {key: leaves[key] for key in replay.written}
            carried, frame = split((run_steps(step, state, first, last, args), arrays))
        assert frame is not None
        self.after = frame
        return (carried,)

    def _cuts(self) -> list[int]:
        """As few parts as keep the tree as shallow as it can be."""
        steps, replay = self._last - self._first, self._replay
        tapes = math.ceil(steps / replay.length)
        depth = math.ceil(math.log(tapes, replay.width))
        parts = math.ceil(tapes ** (1 / depth))
        return [self._first + steps * k // parts for k in range(parts + 1)]
