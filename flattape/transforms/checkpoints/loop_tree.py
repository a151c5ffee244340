"""Runs a loop again as a function of flat arrays, which records a tree of blocks.

A stretch records its steps until its tape is full, and cuts the rest into a bounded number of
stretches, each a block. So a sweep holds one tape and that many states for each level of the tree.

From step to step goes the state, and with it the *carried* arrays and containers: those of the
caller's that the steps write to, or keep in the state.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from flattape.eager.values.operands import innermost, plain
from flattape.eager.values.stand_in import RealArray
from flattape.introspect.draws import Draws
from flattape.introspect.objects import CONTAINERS, ObjectGraph
from flattape.native.calls.call import is_compiled
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import RECORD_BYTES
from flattape.transforms.checkpoints.recomputed import Recomputed
from flattape.transforms.checkpoints.steps import run_steps
from flattape.transforms.closures.captures import Captures
from flattape.transforms.closures.skeletons import Skeleton, split
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function

# Tapes of these sizes take a few milliseconds, beside which the cost of a block is small.
PYTHON_BYTES, COMPILED_BYTES = 1 << 18, 1 << 24
_LEAST_WIDTH = 4
FILL = 0.9  # of a tape, that a stretch is planned to take

LoopCall = tuple[Function, object, tuple[object, ...]]  # the step, its state, and its arguments


def fingerprint(recording: Recording) -> int:
    """Sum the bits of the tape's partials, to notice a rerun with equal values and other slopes."""
    if recording.stage:
        recording.flush()
    return int(recording.storage.partial[: recording.n_edges].view(np.uint64).sum())


class LoopTree:
    """The root of a loop's tree: the whole loop as a function of its captured values."""

    after: Skeleton  # of the result

    def __init__(self, captures: Captures, root: LoopCall, count: int) -> None:
        assert captures.recording is not None
        self.captures, self.count, self.draws = captures, count, Draws(captures.globals.generators)
        self._size = COMPILED_BYTES if is_compiled(root[0]) else PYTHON_BYTES
        self._max_bytes = captures.recording.max_bytes()
        within = ObjectGraph(root[1]).objects
        self.copied = {key for key, item in within.items() if isinstance(item, CONTAINERS)}
        # The first run sets these.
        self.carried: list[int] = []
        self.returned: list[int] = []  # the carried objects that are part of the result
        self.old_arrays = captures.as_they_were(())
        self.mark = 0  # the fingerprint of the first step
        # The Python steps after it: by the bytes of their start, their fingerprint and next step.
        self.later_marks: dict[bytes, tuple[int, int]] = {}
        self.has_raised = False
        self.known: dict[int, tuple[np.ndarray, Any]] = {}  # states and skeletons, by next step

    def __call__(self, values: RealArray) -> tuple[RealArray]:
        stretch = _Stretch(self, 0, 1, None)
        (flat,) = stretch(values) if self.count == 1 else stretch.as_block(values)
        if stretch.reached < self.count:
            stretch = _Stretch(self, 1, self.count, stretch.after)
            (flat,) = stretch(values, flat)
        if not self.draws.have_repeated():
            self.captures.fail_as_unrepeatable()
        state, objects = stretch.after.filled(flat)
        return (split((state, objects[: len(self.returned)]))[0],)

    def begin(
        self, values: RealArray, skeleton: Skeleton | None, flat: Any
    ) -> tuple[LoopCall, dict[int, Any]]:
        """Rebuild the call for a stretch, and return it with the objects that are new in it.

        The state comes from `skeleton` and `flat`; if both are None it is the loop's first.
        """
        leaves = self.captures.leaves(values)
        if skeleton is None:
            return self.captures.rebuilt(self.old_arrays() | leaves, self.copied)
        state, objects = skeleton.filled(flat)
        carried = dict(zip(self.carried, objects, strict=True))
        (step, _, args), made = self.captures.rebuilt(leaves | carried)
        return (step, state, args), made

    def room(self, recording: Recording | None) -> tuple[int, int]:
        """Return the bytes that a stretch's inputs take on its tape, and those left for steps."""
        if recording is None:
            return 0, sys.maxsize
        inputs = recording.bytes_in_use()
        size = max(self._size, 4 * inputs, RECORD_BYTES * len(self.captures.graph.objects))
        return inputs, min(size, (self._max_bytes - inputs) // 8)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Give the steps the objects and the random draws that the first run had."""
        with (
            self.captures.rewound() as is_outermost,
            self.draws.undone() if is_outermost else nullcontext(),
        ):
            yield

    def check(self, linear: Linearization, old: np.ndarray) -> None:
        self.compare(self.after, self.count == 1, linear, old)

    def compare(
        self, skeleton: Skeleton, is_marked: bool, linear: Linearization, old: np.ndarray
    ) -> None:
        """Raise unless a rerun gave the `old` values and, if it `is_marked`, the same `mark`."""
        recording = linear.recording
        is_other = is_marked and recording.outer is None and fingerprint(recording) != self.mark
        if is_other or not skeleton.agree(plain(linear.value[0]), old):
            self.captures.fail_as_unrepeatable()


class _Stretch:
    """The steps from `first` up to `last`, as a function of the captured values and a state."""

    # A run sets these two.
    after: Skeleton
    reached: int

    def __init__(self, loop: LoopTree, first: int, last: int, before: Skeleton | None) -> None:
        self._loop, self._first, self._last, self._before = loop, first, last, before

    def as_block(self, *operands: RealArray) -> tuple[RealArray]:
        def check(linear: Linearization, old: np.ndarray) -> None:
            self._loop.compare(self.after, not self._first, linear, old)

        return Recomputed(self, self._loop.scope, check)(*operands)

    def __call__(self, values: RealArray, flat: RealArray | None = None) -> tuple[RealArray]:
        loop, recording = self._loop, innermost([values])
        if recording is None and self._last in loop.known:
            (flat, self.after), self.reached = loop.known[self._last], self._last
            return (flat,)
        start, room = loop.room(recording)
        flat, skeleton, reached = self._leading_steps(values, flat, start + room)
        if recording and reached < self._last:
            width = room // (recording.nbytes(skeleton.size, 0) + 2 * RECORD_BYTES)
            for first, last in pairwise(self._cuts(reached, max(width, _LEAST_WIDTH))):
                if reached == first:
                    part = _Stretch(loop, first, last, skeleton)
                    (flat,) = part.as_block(values, flat)
                    skeleton, reached = part.after, part.reached
        self.after, self.reached = skeleton, reached
        return (flat,)

    def _leading_steps(
        self, values: RealArray, flat: RealArray | None, limit: int
    ) -> tuple[RealArray, Skeleton, int]:
        """Run the steps that fill the tape to `limit`, or else those that the first run has marked.

        Return the flat state, its skeleton and the next step.
        """
        loop, recording, last, mark = self._loop, innermost([values]), self._last, None
        if self._first == 1 and recording and recording.outer is None:
            mark, last = loop.later_marks.get(plain(flat).tobytes(), (None, last))
            limit = limit if mark is None else sys.maxsize
        (step, state, args), made = loop.begin(values, self._before, flat)
        try:
            state, reached = run_steps(step, state, self._first, last, args, limit)
        except Exception:
            if not loop.has_raised or (recording and recording.refusal):
                raise
            state, reached = None, loop.count
        if recording and mark is not None and fingerprint(recording) != mark:
            loop.captures.fail_as_unrepeatable()
        return *split((state, [made[key] for key in loop.carried])), reached

    def _cuts(self, start: int, width: int) -> list[int]:
        """Return the bounds of as few parts as keep the tree shallow, for the steps from `start`.

        Those steps are taken to need as much tape as the ones before.
        """
        if self._first == 1 and self._last in self._loop.known:
            return [start, *(step for step in self._loop.known if step > start)]
        steps = self._last - start
        tapes = max(2, math.ceil(steps / (FILL * (start - self._first))))
        depth = math.ceil(math.log(tapes, width))
        parts = min(steps, math.ceil(tapes ** (1 / depth)))
        return [start + steps * k // parts for k in range(parts + 1)]
