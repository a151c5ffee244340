"""`BlockOp`, the base of the built-in blocks.

Calling a kind computes its results, and records a block at each level that traces an operand. Its
`pullback` and `pushforward` are written with NumPy calls and other kinds, which take plain and
traced values alike. So nesting records them, and there are no second-order rules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flattape.eager.blocks.block_step import BlockRule
from flattape.eager.blocks.blocks import append_block, kept, open_for_block
from flattape.eager.blocks.stacks import Members, stack_of
from flattape.eager.values.array import Array
from flattape.eager.values.operands import Opened, as_real, as_values, innermost, shape_of, words_of
from flattape.native.calls.restore_handles import rebuilt
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape.tape.segments.segment import Link

Operands = list[tuple[Opened, Place | None]]


class Call(NamedTuple):
    """What a kind's derivatives are taken at. All the arrays have the same stack axes."""

    operands: Sequence[Any]  # None where the kind has said that it needs no value
    results: Sequence[Any]
    active: Sequence[bool]  # of each operand
    is_read: Sequence[Any] = ()  # masks of the results, if the kind `needs_read_masks`


class BlockOp:
    """One call of a matrix operation. Derivatives that are plain zeros come and go as None."""

    cores: tuple[int, ...] | None = (2,)  # each operand's axes after the stack's; None: no stack
    unneeded: tuple[int, ...] = ()  # the operands whose values the derivatives do not use
    saved_bytes = 0  # what the kind itself holds, once `compute` has run
    needs_read_masks = False
    takes_directions = False  # see `BlockRule`

    def __init__(self, compute: Callable[..., Any]) -> None:
        """`compute` takes plain operands, leaves them intact, and returns a result or a tuple."""
        self._compute = compute

    def compute(self, *operands: Any) -> Any:
        return self._compute(*operands)

    def pullback(self, call: Call, /, *cotangents: Any) -> Sequence[Any]:
        raise NotImplementedError

    def pushforward(self, call: Call, /, *tangents: Any) -> Sequence[Any]:
        raise NotImplementedError

    def links(self, call: Call, operands: Sequence[Any], result: np.ndarray) -> list[Link] | None:
        """Given the nodes, None for a passive operand. By default a stack's members are linked."""
        return None

    def __call__(self, *operands: Any) -> Any:
        operands = tuple(map(as_real, operands))
        recording = innermost(operands)
        if recording is None:
            result = self.compute(*operands)
            del self._compute  # the tape keeps the kind, but not what this has captured
            return result
        recording.flush()
        return self.record(recording, [open_for_block(recording, x) for x in operands])

    def record(self, recording: Recording, opened: Operands) -> Any:
        """Append the block. A kind may append edges instead, for small operands."""
        values = [operand.value for operand, _ in opened]
        places = [place for _, place in opened]
        result = self(*values)
        results = result if isinstance(result, tuple | list) else (result,)
        if not any(places):
            traced = [_storable(recording, value) for value in results]
            return _like(result, traced)
        # Values that have nodes are read from the tape when they are needed.
        saved = [
            None
            if i in self.unneeded or operand.active == getattr(operand.value, "size", 1) > 0
            else kept(recording, operand.value)
            for i, (operand, _) in enumerate(opened)
        ]
        shapes = [shape_of(value) for value in values]
        rule = _Recorded(self, saved, shapes)
        traced = append_block(recording, rule, places, results, self.saved_bytes)
        rule.passive_results = [
            kept(recording, value) if value is new else None
            for value, new in zip(results, traced, strict=True)
        ]
        return _like(result, traced)


def _storable(recording: Recording, value: Any) -> Any:
    """A result without a derivative, in which traced values can still be stored."""
    is_real_array = isinstance(value, np.ndarray) and value.dtype == np.float64
    return Array(recording, words_of(value)) if is_real_array else value


def _like(result: Any, parts: list[Any]) -> Any:
    """`parts` in the container of `result`: a named tuple, say, or SciPy's list for a stack."""
    if not isinstance(result, tuple | list):
        return parts[0]
    return rebuilt(result, parts)


class _Recorded(BlockRule):
    """A kind as the rule of one block."""

    __slots__ = ("_kind", "_saved", "_shapes", "_stack", "passive_results", "takes_directions")

    def __init__(self, kind: BlockOp, saved: list[Any], shapes: list[tuple[int, ...]]) -> None:
        self._kind, self._saved, self._shapes = kind, saved, shapes
        self._stack = () if kind.cores is None else stack_of(shapes, kind.cores)
        self.passive_results: list[Any] = []
        self.takes_directions = kind.takes_directions

    @np.errstate(all="ignore")  # only the value may warn, as in the plain call
    def operand_cotangents(
        self, recording: Recording, block: Block, cotangents: list[Any]
    ) -> Sequence[Any]:
        call = self._call(recording, block)
        if not self._stack:
            return self._kind.pullback(call, *cotangents)
        members = Members(self._stack, cotangents)
        found = self._kind.pullback(self._of_members(call, members), *members.pick(cotangents))
        return members.sum_to(members.put_back(found), self._shapes)

    @np.errstate(all="ignore")
    def result_tangents(
        self, recording: Recording, block: Block, tangents: list[Any]
    ) -> Sequence[Any]:
        call = self._call(recording, block)
        if not self._stack:
            return self._kind.pushforward(call, *tangents)
        tangents = self._broadcast(tangents)
        members = Members(self._stack, tangents)
        found = self._kind.pushforward(self._of_members(call, members), *members.pick(tangents))
        return members.put_back(found)

    def links(self, recording: Recording, block: Block) -> list[Link] | None:
        operands = [place and place.nodes() for place in block.operands]
        results = [place.nodes() for place in block.results if place is not None]
        own = self._kind.links(self._call(recording, block), operands, results[0])
        if own is not None or not self._stack:
            return own

        def by_member(parts: list[Any]) -> np.ndarray:
            return np.hstack(
                [x.reshape(math.prod(self._stack), -1) for x in parts if x is not None]
            )

        return [Link(by_member(results), by_member(self._broadcast(operands)))]

    def _call(self, recording: Recording, block: Block) -> Call:
        outer, values, kind = recording.outer, recording.storage.values, self._kind
        operands = [
            as_values(outer, place.read(values))
            if saved is None and place is not None and i not in kind.unneeded
            else saved
            for i, (saved, place) in enumerate(zip(self._saved, block.operands, strict=True))
        ]
        results = [
            saved if place is None else as_values(outer, place.read(values))
            for saved, place in zip(self.passive_results, block.results, strict=True)
        ]
        active = [place is not None for place in block.operands]
        if not kind.needs_read_masks:
            return Call(operands, results, active)
        is_read = [place and place.read(recording.is_operand()) for place in block.results]
        return Call(operands, results, active, is_read)

    def _broadcast(self, operands: Sequence[Any]) -> list[Any]:
        return [
            None if x is None else np.broadcast_to(x, self._stack + x.shape[x.ndim - core :])
            for x, core in zip(operands, self._kind.cores or (), strict=True)
        ]

    def _of_members(self, call: Call, members: Members) -> Call:
        operands = members.pick(self._broadcast(call.operands))
        return Call(operands, members.pick(call.results), call.active, members.pick(call.is_read))
