"""Defines `BlockOp`, the base of the built-in blocks.

Calling one computes its results, and records a block at each level that traces an operand. Its
`pullback` and `pushforward` are written with NumPy calls and other `BlockOp`s, which take plain and
traced values alike. So nesting records them, and there are no second-order rules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flattape.eager.blocks.block_step import BlockRule, Derivatives, Seeds
from flattape.eager.blocks.blocks import append_block, kept, open_for_block
from flattape.eager.blocks.stacks import Members, stack_of
from flattape.eager.values.array import Array
from flattape.eager.values.operands import Opened, as_real, as_values, innermost, shape_of, words_of
from flattape.eager.values.stand_in import Real, Shape
from flattape.native.calls.typed_trees import rebuilt
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape.tape.segments.segment import Link

Operands = list[tuple[Opened, Place | None]]
Compute = Callable[..., Any]  # takes plain operands, and returns a result or a tuple of them
OperandNodes = Sequence[np.ndarray | None]  # each entry's node; None for a passive operand


class Call(NamedTuple):
    """The point at which a `BlockOp` is differentiated. All its arrays have the same stack axes.

    Only the `BlockOp` knows which entries are `RealArray`s, as most are, and which numbers or None.
    """

    operands: Sequence[Any]  # None for the `unneeded` ones
    results: Sequence[Any]
    active: Sequence[bool]  # of each operand
    is_read: Sequence[Any] = ()  # masks of the results, if the `BlockOp` `needs_read_masks`


class BlockOp:
    """One call of a matrix operation. Derivatives that are plain zeros come and go as None."""

    # For each operand, how many of its last axes are not those of a stack of problems: (2, 1) for
    # a matrix and a vector. None if the operation takes no stacks.
    cores: tuple[int, ...] | None = (2,)
    unneeded: tuple[int, ...] = ()  # the operands whose values the derivatives do not use
    saved_bytes = 0  # what this object holds, once `compute` has run
    needs_read_masks = False  # whether `Call.is_read` must say which results the tape uses
    takes_directions = is_transparent = False  # see `BlockRule`

    def __init__(self, compute: Compute) -> None:
        """Keep `compute`, which must leave its operands intact: they may be views of the tape."""
        self._compute = compute

    def compute(self, *operands: Any) -> Any:
        """Return the results for plain operands."""
        return self._compute(*operands)

    def pullback(self, call: Call, /, *cotangents: Any) -> Derivatives:
        """Return a cotangent for each operand, given a `RealArray` or None for each result."""
        raise NotImplementedError

    def pushforward(self, call: Call, /, *tangents: Any) -> Derivatives:
        """Return a tangent for each result, given a `RealArray` or None for each operand."""
        raise NotImplementedError

    def links(self, call: Call, operands: OperandNodes, result: np.ndarray) -> list[Link] | None:
        """Say which nodes of `result` depend on which of `operands`, for sparsity patterns.

        With None, each member of a stack depends on all of the same member's operands.
        """
        return None

    def __call__(self, *operands: Any) -> Any:
        """Compute from `ArrayLike` operands, and record a block at each level that traces one."""
        operands = tuple(map(as_real, operands))
        recording = innermost(operands)
        if recording is None:
            result = self.compute(*operands)
            del self._compute  # the tape keeps this object, but not what `compute` has captured
            return result
        recording.flush()
        return self.record(recording, [open_for_block(recording, x) for x in operands])

    def record(self, recording: Recording, opened: Operands) -> Any:
        """Append the block, and return its traced results. A subclass may append edges instead."""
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


def _storable(recording: Recording, value: object) -> object:
    """Wrap a result that has no derivative, so that traced values can still be stored in it."""
    is_real_array = isinstance(value, np.ndarray) and value.dtype == np.float64
    return Array(recording, words_of(value)) if is_real_array else value


def _like(result: object, parts: list[object]) -> object:
    """Put `parts` in the container of `result`: a named tuple, say, or SciPy's list for a stack."""
    if not isinstance(result, tuple | list):
        return parts[0]
    return rebuilt(result, parts)


class _Recorded(BlockRule):
    """Makes a `BlockOp` the rule of one block, and leaves out the unused members of a stack."""

    __slots__ = ("_block_op", "_saved", "_shapes", "_stack", "passive_results", "takes_directions")

    def __init__(self, block_op: BlockOp, saved: list[Real | None], shapes: list[Shape]) -> None:
        self._block_op, self._saved, self._shapes = block_op, saved, shapes
        self._stack = () if block_op.cores is None else stack_of(shapes, block_op.cores)
        self.passive_results: list[object] = []
        self.takes_directions = block_op.takes_directions

    @property
    def is_transparent(self) -> bool:  # type: ignore[override]
        return self._block_op.is_transparent

    @np.errstate(all="ignore")  # only the value may warn, as in the plain call
    def operand_cotangents(
        self, recording: Recording, block: Block, cotangents: Seeds
    ) -> Derivatives:
        call = self._call(recording, block)
        if not self._stack:
            return self._block_op.pullback(call, *cotangents)
        members = Members(self._stack, cotangents)
        found = self._block_op.pullback(self._of_members(call, members), *members.pick(cotangents))
        return members.sum_to(members.put_back(found), self._shapes)

    @np.errstate(all="ignore")
    def result_tangents(self, recording: Recording, block: Block, tangents: Seeds) -> Derivatives:
        call = self._call(recording, block)
        if not self._stack:
            return self._block_op.pushforward(call, *tangents)
        tangents = self._broadcast(tangents)
        members = Members(self._stack, tangents)
        found = self._block_op.pushforward(self._of_members(call, members), *members.pick(tangents))
        return members.put_back(found)

    def links(self, recording: Recording, block: Block) -> list[Link] | None:
        operands = [place and place.nodes() for place in block.operands]
        results = [place.nodes() for place in block.results if place is not None]
        own = self._block_op.links(self._call(recording, block), operands, results[0])
        if own is not None or not self._stack:
            return own

        def by_member(parts: OperandNodes) -> np.ndarray:
            return np.hstack(
                [x.reshape(math.prod(self._stack), -1) for x in parts if x is not None]
            )

        return [Link(by_member(results), by_member(self._broadcast(operands)))]

    def _call(self, recording: Recording, block: Block) -> Call:
        outer, values, block_op = recording.outer, recording.storage.values, self._block_op
        operands = [
            as_values(outer, place.read(values))
            if saved is None and place is not None and i not in block_op.unneeded
            else saved
            for i, (saved, place) in enumerate(zip(self._saved, block.operands, strict=True))
        ]
        results = [
            saved if place is None else as_values(outer, place.read(values))
            for saved, place in zip(self.passive_results, block.results, strict=True)
        ]
        active = [place is not None for place in block.operands]
        if not block_op.needs_read_masks:
            return Call(operands, results, active)
        is_read = [place and place.read(recording.is_operand()) for place in block.results]
        return Call(operands, results, active, is_read)

    def _broadcast(self, operands: Sequence[Any]) -> list[Any]:
        return [
            None if x is None else np.broadcast_to(x, self._stack + x.shape[x.ndim - core :])
            for x, core in zip(operands, self._block_op.cores or (), strict=True)
        ]

    def _of_members(self, call: Call, members: Members) -> Call:
        operands = members.pick(self._broadcast(call.operands))
        return Call(operands, members.pick(call.results), call.active, members.pick(call.is_read))
