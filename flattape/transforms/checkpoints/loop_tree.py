"""Runs a loop again as a function of flat arrays, which records a tree of blocks.

A stretch records its steps until its tape is full, and cuts the rest into a bounded number of
stretches, each a block. So a sweep holds one tape and that many states for each level of the tree.

From step to step goes the state, and with it the *carried* arrays and containers: those of the
caller's that the steps write to, or keep in the state. Each stretch also keeps the states of the
generators that the steps draw from.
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
from flattape.introspect.draws import Draws, generators_among
from flattape.introspect.objects import CONTAINERS, ObjectGraph
from flattape.native.calls.call import is_compiled
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import RECORD_BYTES
from flattape.transforms.checkpoints.marks import Marks
from flattape.transforms.checkpoints.recomputed import Recomputed
from flattape.transforms.checkpoints.steps import run_steps
from flattape.transforms.closures.captures import Captures
from flattape.transforms.closures.skeletons import Skeleton, split
from flattape.transforms.core.argnums import all_of
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function

# Tapes of these sizes take a few milliseconds, beside which the cost of a block is small.
PYTHON_BYTES, COMPILED_BYTES = 1 << 18, 1 << 24
_LEAST_WIDTH = 4
_NO_STATE = np.empty(0)
FILL = 0.9  # of a tape, that a stretch is planned to take

LoopCall = tuple[Function, object, tuple[object, ...]]  # the step, its state, and its arguments


class LoopTree:
    """The root of a loop's tree: the whole loop as a function of its captured values."""

    after: Skeleton  # of the result
    draws_after: Draws

    def __init__(self, captures: Captures, root: LoopCall, count: int) -> None:
        assert captures.recording is not None
        self.captures, self.count, self.draws = captures, count, Draws(captures.globals.generators)
        self.is_compiled = is_compiled(root[0])
        self._size = COMPILED_BYTES if self.is_compiled else PYTHON_BYTES
        self._max_bytes = captures.recording.max_bytes()
        within = ObjectGraph(root[1]).objects
        self.copied = {key for key, item in within.items() if isinstance(item, CONTAINERS)}
        # The first run sets these.
        self.carried: list[int] = []
        self.returned: list[int] = []  # the carried objects that are part of the result
        self.old_arrays = captures.as_they_were(())
        self.marks = Marks()
        self.rounds_differently = False  # whether plain steps have other bits than recorded ones
        self.may_be_stale = False  # whether something that the steps may read has changed since
        self.has_raised = False
        self.known: dict[int, tuple[np.ndarray, Any]] = {}  # states and skeletons, by next step

    def __call__(self, values: RealArray) -> tuple[RealArray]:
        self.draws.rewind()
        stretch = _Stretch(self, 0, 1, None)
        (flat,) = stretch(values) if self.count == 1 else stretch.as_block(values)
        if stretch.reached < self.count:
            stretch = _Stretch(self, 1, self.count, stretch.after)
            (flat,) = stretch(values, flat)
        if not self.draws_after.have_repeated():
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
            self.captures.rewound(checks_globals=False) as is_outermost,
            self.draws.undone() if is_outermost else nullcontext(),
        ):
            if is_outermost:
                self.may_be_stale = self.captures.globals.have_changed()
            yield

    def check(self, linear: Linearization, old: np.ndarray) -> None:
        self.compare(self.after, linear, old)

    def compare(self, skeleton: Skeleton, linear: Linearization, old: np.ndarray) -> None:
        """Raise unless a rerun gave the `old` values."""
        if not skeleton.agree(plain(linear.value[0]), old):
            self.captures.fail_as_unrepeatable()


class _Stretch:
    """The steps from `first` up to `last`, as a function of the captured values and a state."""

    # A run sets these two.
    after: Skeleton
    reached: int

    def __init__(self, loop: LoopTree, first: int, last: int, before: Skeleton | None) -> None:
        """Make the stretch just before its first run, when the generators stand at its start."""
        self._loop, self._first, self._last, self._before = loop, first, last, before
        within = ObjectGraph(before.other_leaves()).objects.values() if before else ()
        self._draws = loop.draws.now(generators_among(within))  # a step may have made those

    def as_block(self, *operands: RealArray) -> tuple[RealArray]:
        def check(linear: Linearization, old: np.ndarray) -> None:
            self._loop.compare(self.after, linear, old)

        return Recomputed(self, self._loop.scope, check)(*operands)

    def __call__(self, values: RealArray, flat: RealArray = _NO_STATE) -> tuple[RealArray]:
        loop, recording = self._loop, innermost([values])
        if recording is None:
            return (self._last_state(values, flat),)
        self._draws.rewind()
        room = loop.room(recording)[1]
        flat = self._leading_steps(values, flat)
        skeleton, reached = self.after, self.reached
        if reached < self._last:
            size = recording.nbytes(skeleton.size, 0) + 2 * RECORD_BYTES + self._draws.nbytes
            for first, last in pairwise(self._cuts(reached, max(room // size, _LEAST_WIDTH))):
                if reached == first:
                    part = _Stretch(loop, first, last, skeleton)
                    (flat,) = part.as_block(values, flat)
                    skeleton, reached = part.after, part.reached
        self.after, self.reached = skeleton, reached
        return (flat,)

    def _last_state(self, values: RealArray, flat: RealArray) -> RealArray:
        """Find the flat state after all the steps, with the bits that the first run had there.

        Where plain steps round differently, they are recorded on tapes that are thrown away.
        """
        loop = self._loop
        if self._last in loop.known:
            (flat, self.after), self.reached = loop.known[self._last], self._last
            return flat
        if not loop.rounds_differently:
            self._draws.rewind()
            end = self._steps(values, flat, self._last, sys.maxsize)
            if not loop.marks.contradict(self.reached, plain(end)):
                return end
            loop.rounds_differently = self._first > 0  # the first step may be one of a kind
        self._draws.rewind()
        reached, skeleton = self._first, self._before
        while reached < self._last:
            part = _Stretch(loop, reached, self._last, skeleton)
            with linearize(part._leading_steps, (values, flat), all_of(2)) as linear:
                flat, skeleton, reached = linear.value, part.after, part.reached
        self.after, self.reached = part.after, reached
        return flat

    def _leading_steps(self, values: RealArray, flat: RealArray) -> RealArray:
        """Record the steps that fill one tape, and raise if they differ from the first run's."""
        loop, marks, recording = self._loop, self._loop.marks, innermost([values])
        assert recording is not None
        is_alike, n_blocks = marks.begin_alike(self._first, flat), len(recording.segments.blocks())
        last = min(marks.stop_after(self._first) or self._last, self._last)
        flat = self._steps(
            values, flat, last, sys.maxsize if is_alike else sum(loop.room(recording))
        )
        is_same = marks.same_slopes(self._first, recording, flat) if is_alike else None
        is_cleared = is_same and len(recording.segments.blocks()) == n_blocks  # they hide slopes
        if is_same is False or (loop.may_be_stale and not is_cleared):
            loop.captures.fail_as_unrepeatable()
        return flat

    def _steps(self, values: RealArray, flat: RealArray, last: int, limit: int) -> RealArray:
        """Run steps until `last` or until the tape has `limit` bytes, and return the flat state."""
        loop, recording = self._loop, innermost([values])
        (step, state, args), made = loop.begin(values, self._before, flat)
        try:
            state, self.reached = run_steps(step, state, self._first, last, args, limit)
        except Exception:
            if not loop.has_raised or (recording and recording.refusal):
                raise
            state, self.reached = None, loop.count
        flat, self.after = split((state, [made[key] for key in loop.carried]))
        return flat

    def _cuts(self, start: int, width: int) -> list[int]:
        """Return the bounds of as few parts as keep the tree shallow, for the steps from `start`.

        They end where the first run's tapes did. If it had none there, the steps are taken to need
        as much tape as the ones before.
        """
        if self._first == 1 and self._last in self._loop.known:
            return [start, *(step for step in self._loop.known if step > start)]
        steps, stops = self._last - start, self._loop.marks.between(start, self._last)
        tapes = len(stops) + 1
        if self._loop.marks.stop_after(start) is None:
            tapes = max(2, math.ceil(steps / (FILL * (start - self._first))))
        depth = max(1, math.ceil(math.log(tapes, width)))
        parts = min(steps, math.ceil(tapes ** (1 / depth)))
        if stops:
            return [start, *(stops[tapes * k // parts - 1] for k in range(1, parts)), self._last]
        return [start + steps * k // parts for k in range(parts + 1)]
