"""Passes on to the caller what `fwd` wrote to its copies of the arguments.

The rule gives no derivative for what was written. Most of it is scratch that nobody reads again, so
that is no error until a sweep needs one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.eager.blocks.block_step import BlockRule, Derivatives, Seeds
from flattape.eager.blocks.blocks import append_block
from flattape.eager.values.operands import plain, store, words_of
from flattape.eager.values.stand_in import RealArray
from flattape.errors import ON_PURPOSE, ArgumentError, NoRuleError
from flattape.introspect.changes import ArraySnapshot
from flattape.lifting.hooks.views import traced_views
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape.transforms.core.user_code import Function, fail, own


class Writes:
    """The copies of arrays that one call of `fwd` gets, and what they held before it."""

    def __init__(self, name: str, fwd: Function) -> None:
        self._name, self._fwd = name, fwd
        self._lent: list[tuple[RealArray, RealArray, ArraySnapshot[int], bool]] = []

    def lend(self, argument: object, value: object, is_differentiable: bool) -> object:
        """Return a copy of `value` for `fwd` to take in place of `argument`, and note an array."""
        given = own(value)
        if isinstance(given, np.ndarray) and isinstance(argument, np.ndarray):
            before = ArraySnapshot({0: words_of(given)})
            self._lent.append((argument, given, before, is_differentiable))
        return given

    def pass_on(
        self,
        recording: Recording,
        operands: Sequence[Place | None],
        returned: Sequence[object],
        results: list[Any],
    ) -> None:
        """Store in the caller's arrays what `fwd` wrote to their copies.

        `results` are the traced forms of the leaves that `fwd` has `returned`.
        """
        for i, (argument, given, before, is_differentiable) in enumerate(self._lent):
            if not before.changed():
                continue
            self._check_apart(i)
            value = traced_views(given)
            if not is_differentiable or argument.dtype.kind != "f":
                argument[...] = plain(value)
            elif same := [k for k, x in enumerate(returned) if words_of(x) is words_of(given)]:
                store(argument, ..., results[same[0]])
                results[same[0]] = argument  # one array, as in the plain call
            else:
                rule = _Unknown(self._name, self._fwd)
                store(argument, ..., *append_block(recording, rule, operands, [value]))

    def _check_apart(self, which: int) -> None:
        """Raise if a written argument overlaps another, which in the plain call would show it."""
        memories = [words_of(argument) for argument, *_ in self._lent]
        written = memories.pop(which)
        if any(np.shares_memory(written, other) for other in memories):
            cause = f"{self._name} wrote to an argument that shares memory with another one."
            fail(ArgumentError, cause, "Pass a copy as one of them.", self._fwd)


class _Unknown(BlockRule):
    """The rule of what `fwd` left in an argument, which raises if its derivative is needed."""

    def __init__(self, name: str, fwd: Function) -> None:
        self._name, self._fwd = name, fwd

    def operand_cotangents(
        self, recording: Recording, block: Block, cotangents: Seeds
    ) -> Derivatives:
        cause = f"The result depends on what the fwd rule of {self._name} wrote to an argument."
        fix = f"Return that array among the results, or have fwd work on a copy.\n{ON_PURPOSE}"
        fail(NoRuleError, cause, fix, self._fwd)

    def result_tangents(self, recording: Recording, block: Block, tangents: Seeds) -> Derivatives:
        return [np.nan]  # a forward sweep cannot know whether it is needed
