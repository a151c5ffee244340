"""A loop as a function of flat arrays, which records a tree of blocks.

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

# Tapes of these sizes take a few milliseconds, beside which the cost of a block is small.
PYTHON_BYTES, COMPILED_BYTES = 1 << 18, 1 << 24
_LEAST_WIDTH = 4
FILL = 0.9  # of a tape, that a stretch is planned to take


def fingerprint(recording: Recording) -> int:
    """It tells runs apart whose values agree, but not their derivatives."""
    if recording.stage:
        recording.flush()
    return int(recording.storage.partial[: recording.n_edges].view(np.uint64).sum())


class Replay:
    after: Skeleton  # of the result

    def __init__(self, captures: Captures, root: tuple[Any, Any, Any], count: int) -> None:
        """`root` is the step, the state and the arguments."""
        assert captures.recording is not None
        self.captures, self.count, self.draws = captures, count, Draws(captures.globals.generators)
        self._size = COMPILED_BYTES if is_compiled(root[0]) else PYTHON_BYTES
        self._max_bytes = captures.recording.max_bytes()
        within = ObjectGraph(root[1]).objects
        self.copied = {key for key, item in within.items() if isinstance(item, CONTAINERS)}
        # The first run sets these.
        self.carried: list[int] = []
        self.returned: list[int] = []  # those of them that are part of the result
        self.old_arrays = captures.as_they_were(())
        self.mark = 0  # the fingerprint of the first step
        # That of the Python steps after it, by the bytes that they began with; and the next step.
        self.later_marks: dict[bytes, tuple[int, int]] = {}
        self.has_raised = False
        self.known: dict[int, tuple[np.ndarray, Any]] = {}  # states and frames, by the next step

    def __call__(self, values: Any) -> tuple[Any]:
        stretch = _Stretch(self, 0, 1, None)
        (flat,) = stretch(values) if self.count == 1 else stretch.as_block(values)
        if stretch.reached < self.count:
            stretch = _Stretch(self, 1, self.count, stretch.after)
            (flat,) = stretch(values, flat)
        if not self.draws.have_repeated():
            self.captures.fail_as_unrepeatable()
        state, objects = stretch.after.filled(flat)
        return (split((state, objects[: len(self.returned)]))[0],)

    def begin(self, values: Any, frame: Skeleton | None, flat: Any) -> tuple[Any, dict[int, Any]]:
        """The step, its state and its arguments; and the objects that are new among them."""
        leaves = self.captures.leaves(values)
        if frame is None:
            return self.captures.rebuilt(self.old_arrays() | leaves, self.copied)
        state, objects = frame.filled(flat)
        carried = dict(zip(self.carried, objects, strict=True))
        (step, _, args), made = self.captures.rebuilt(leaves | carried)
        return (step, state, args), made

    def room(self, recording: Recording | None) -> tuple[int, int]:
        """The bytes of a tape that holds the inputs of some steps, and those that they may add."""
        if recording is None:
            return 0, sys.maxsize
        inputs = recording.bytes_in_use()
        size = max(self._size, 4 * inputs, RECORD_BYTES * len(self.captures.graph.objects))
        return inputs, min(size, (self._max_bytes - inputs) // 8)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            self.captures.rewound() as is_outermost,
            self.draws.undone() if is_outermost else nullcontext(),
        ):
            yield

    def check(self, linear: Linearization, old: np.ndarray) -> None:
        self.compare(self.after, self.count == 1, linear, old)

    def compare(self, frame: Skeleton, is_marked: bool, linear: Linearization, old: Any) -> None:
        recording = linear.recording
        is_other = is_marked and recording.outer is None and fingerprint(recording) != self.mark
        if is_other or not frame.agree(plain(linear.value[0]), old):
            self.captures.fail_as_unrepeatable()


class _Stretch:
    after: Skeleton  # these two, once it has run
    reached: int

    def __init__(self, replay: Replay, first: int, last: int, before: Skeleton | None) -> None:
        self._replay, self._first, self._last, self._before = replay, first, last, before

    def as_block(self, *operands: Any) -> tuple[Any]:
        def check(linear: Linearization, old: np.ndarray) -> None:
            self._replay.compare(self.after, not self._first, linear, old)

        return Recomputed(self, self._replay.scope, check)(*operands)

    def __call__(self, values: Any, flat: Any = None) -> tuple[Any]:
        replay, recording = self._replay, innermost([values])
        if recording is None and self._last in replay.known:
            (flat, self.after), self.reached = replay.known[self._last], self._last
            return (flat,)
        start, room = replay.room(recording)
        flat, frame, reached = self._leading_steps(values, flat, start + room)
        if recording and reached < self._last:
            width = room // (recording.nbytes(frame.size, 0) + 2 * RECORD_BYTES)
            for first, last in pairwise(self._cuts(reached, max(width, _LEAST_WIDTH))):
                if reached == first:
                    part = _Stretch(replay, first, last, frame)
                    (flat,) = part.as_block(values, flat)
                    frame, reached = part.after, part.reached
        self.after, self.reached = frame, reached
        return (flat,)

    def _leading_steps(self, values: Any, flat: Any, limit: int) -> tuple[Any, Skeleton, int]:
        """Those that fill the tape to `limit`, or else those that the first run has marked."""
        replay, recording, last, mark = self._replay, innermost([values]), self._last, None
        if self._first == 1 and recording and recording.outer is None:
            mark, last = replay.later_marks.get(plain(flat).tobytes(), (None, last))
            limit = limit if mark is None else sys.maxsize
        (step, state, args), made = replay.begin(values, self._before, flat)
        try:
            state, reached = run_steps(step, state, self._first, last, args, limit)
        except Exception:
            if not replay.has_raised or (recording and recording.refusal):
                raise
            state, reached = None, replay.count
        if recording and mark is not None and fingerprint(recording) != mark:
            replay.captures.fail_as_unrepeatable()
        return *split((state, [made[key] for key in replay.carried])), reached

    def _cuts(self, start: int, width: int) -> list[int]:
        """As few parts as keep the tree shallow, if the steps go on as those before `start`."""
        if self._first == 1 and self._last in self._replay.known:
            return [start, *(step for step in self._replay.known if step > start)]
        steps = self._last - start
        tapes = max(2, math.ceil(steps / (FILL * (start - self._first))))
        depth = math.ceil(math.log(tapes, width))
        parts = min(steps, math.ceil(tapes ** (1 / depth)))
        return [start + steps * k // parts for k in range(parts + 1)]
