"""Carries a sweep across one block, by a rule that computes with whole arrays.

`adjoints` and `tangents` have a word of `level` for each node. Under nesting the rule gets them as
traced values, so that the level outside records what it does.
"""

from collections.abc import Sequence

import numpy as np

from flattape.eager.values.kernel_calls import run_kernel
from flattape.eager.values.operands import as_values, dense, words_of
from flattape.eager.values.stand_in import Real, RealArray, Words
from flattape.errors import LostDerivativeError, describe
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape.tape.segments.segment import Link
from flattape_kernels.cpu.blocks import any_nonzero
from flattape_kernels.cpu.sweeps import add_seeds

Seeds = list[RealArray | None]  # what a sweep brings to a block; None is a plain zero
Derivatives = Sequence[Real | None]  # and what it takes away


class BlockRule:
    """Gives the derivatives of one block. They come and go as arrays, None for a plain zero."""

    __slots__ = ()
    takes_directions = False  # whether plain derivatives may have a last axis of directions
    has_cheap_forward, is_transparent = True, False  # see `Block`

    def operand_cotangents(
        self, recording: Recording, block: Block, cotangents: Seeds
    ) -> Derivatives:
        """Return the operands' cotangents, given those of the results."""
        raise NotImplementedError

    def result_tangents(self, recording: Recording, block: Block, tangents: Seeds) -> Derivatives:
        """Return the results' tangents, given those of the operands."""
        raise NotImplementedError

    def links(self, recording: Recording, block: Block) -> list[Link] | None:
        """Say which results depend on which operands, or return None if all do on all."""
        return None


class BlockWithRule(Block):
    """A block that Python has recorded, and whose derivatives a `BlockRule` gives."""

    __slots__ = ("rule",)

    def __init__(
        self,
        start: int,
        stop: int,
        operands: Sequence[Place | None],
        results: Sequence[Place | None],
        rule: BlockRule,
    ) -> None:
        self.start, self.stop, self.operands, self.results = start, stop, operands, results
        self.rule = rule

    @property
    def has_cheap_forward(self) -> bool:
        return self.rule.has_cheap_forward

    @property
    def is_transparent(self) -> bool:
        return self.rule.is_transparent

    def reverse(self, recording: Recording, level: Recording | None, adjoints: np.ndarray) -> None:
        if seeds := _read(self.results, level, adjoints):
            cotangents = self.rule.operand_cotangents(recording, self, seeds)
            for place, cotangent in zip(self.operands, cotangents, strict=True):
                if place is not None and cotangent is not None:
                    _add(place, level, adjoints, _words(level, cotangent))

    def forward(self, recording: Recording, level: Recording | None, tangents: np.ndarray) -> None:
        if seeds := _read(self.operands, level, tangents):
            found = self.rule.result_tangents(recording, self, seeds)
            for place, tangent in zip(self.results, found, strict=True):
                if place is not None and tangent is not None:
                    place.read(tangents)[...] = _words(level, tangent)

    def sweep_directions(
        self, recording: Recording, directions: np.ndarray, is_forward: bool
    ) -> None:
        if not self.rule.takes_directions:
            return super().sweep_directions(recording, directions, is_forward)
        sources, targets = (self.operands, self.results)[:: 1 if is_forward else -1]
        seeds = [place and directions[place.nodes()] for place in sources]
        carry = self.rule.result_tangents if is_forward else self.rule.operand_cotangents
        if any(seed is not None and seed.any() for seed in seeds):
            for place, part in zip(targets, carry(recording, self, seeds), strict=True):
                if place is not None:
                    add_rows(directions, place.nodes(), part)

    def links(self, recording: Recording) -> list[Link]:
        own = self.rule.links(recording, self)
        return super().links(recording) if own is None else own


@np.errstate(all="ignore")
def add_rows(directions: np.ndarray, nodes: np.ndarray, rows: np.ndarray) -> None:
    """Add `rows` to those of these nodes, in a matrix that has a column for each direction."""
    np.add.at(directions, nodes, rows)
    directions[0] = 0.0  # the passive entries' share


def _read(places: Sequence[Place | None], level: Recording | None, per_node: np.ndarray) -> Seeds:
    """Return the derivatives at each place, None for plain zeros; or [] if all are None."""
    seeds: Seeds = []
    is_live = False
    for place in places:
        if place is not None and not _is_zero(words := place.read(per_node)):
            seeds.append(as_values(level, words))
            is_live = True
        else:
            seeds.append(None)
    return seeds if is_live else []


def _is_zero(words: np.ndarray) -> bool:
    return not any_nonzero(words.ravel("K").view(np.uint64))


def _words(level: Recording | None, derivative: Real) -> Words:
    """Return the words of a derivative, or raise if a sweep at `level` cannot hold them."""
    owner = getattr(derivative, "recording", None)
    if owner is not None and (level is None or owner not in level.levels()):
        cause = "A custom rule's bwd used a traced value that it did not get from fwd."
        fix = "Pass that value to the function as an argument, and return it among the residuals."
        raise owner.refuse(LostDerivativeError(describe(cause, fix)))
    return words_of(derivative)


def _add(place: Place, level: Recording | None, adjoints: np.ndarray, words: Words) -> None:
    """Add `words` to the adjoints at `place`. Under nesting, `level` records the additions."""
    if place.start:
        target = place.read(adjoints)
        if level is None:
            with np.errstate(all="ignore"):
                target += words
            return
        if _is_zero(target):
            target[...] = words
            return
    nodes = place.nodes()
    run_kernel(add_seeds, level, adjoints, dense(nodes).reshape(-1), dense(words).reshape(-1))
    adjoints[0] = 0.0  # the passive entries' share
