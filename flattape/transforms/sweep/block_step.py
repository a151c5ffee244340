"""Carrying a sweep across one block.

`adjoints` and `tangents` have a word of `level` for each node. Under nesting the block's rule gets
them as traced values, so that the level outside records what it does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.eager.blocks.blocks import as_values
from flattape.eager.rules.products import product
from flattape.eager.values.operands import dense, words_of
from flattape.errors import LostDerivativeError, describe
from flattape.native.calls.call import record_kernel
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape_kernels.cpu.blocks import any_nonzero
from flattape_kernels.cpu.sweeps import add_seeds


def backwards(
    recording: Recording, block: Block, level: Recording | None, adjoints: np.ndarray
) -> None:
    seeds = _read(block.results, level, adjoints)
    if seeds:
        cotangents = block.rule.pull_back(recording, block, seeds)
        for place, cotangent in zip(block.operands, cotangents, strict=True):
            if place is not None and cotangent is not None:
                _add(place, level, adjoints, _words(level, cotangent))


def forwards(
    recording: Recording, block: Block, level: Recording | None, tangents: np.ndarray
) -> None:
    """The results' tangents must be zero to begin with."""
    seeds = _read(block.operands, level, tangents)
    if seeds:
        push = block.rule.push_forward or _by_pullbacks
        for place, tangent in zip(block.results, push(recording, block, seeds), strict=True):
            if place is not None and tangent is not None:
                place.read(tangents)[...] = _words(level, tangent)


def has_pushforwards(recording: Recording) -> bool:
    """One made from pullbacks costs one for each result, and needs them to be linear."""
    return all(block.rule.push_forward for block in recording.blocks)


def _by_pullbacks(recording: Recording, block: Block, tangents: list[Any]) -> list[Any]:
    """A pushforward from one pullback for each entry of the results."""

    def entry(which: int, index: tuple[int, ...], shape: tuple[int, ...]) -> Any:
        seeds: list[Any] = [None] * len(block.results)
        seeds[which] = np.zeros(shape)
        seeds[which][index] = 1.0
        rows = zip(block.rule.pull_back(recording, block, seeds), tangents, strict=True)
        pairs = [pair for pair in rows if pair[0] is not None and pair[1] is not None]
        with np.errstate(all="ignore"):
            return sum((product(np.ravel(row), np.ravel(tangent)) for row, tangent in pairs), 0.0)

    def result(which: int, shape: tuple[int, ...]) -> Any:
        return np.stack([entry(which, index, shape) for index in np.ndindex(shape)]).reshape(shape)

    return [place and result(which, place.shape) for which, place in enumerate(block.results)]


def _read(
    places: Sequence[Place | None], level: Recording | None, per_node: np.ndarray
) -> list[Any]:
    """The derivatives at each place, None where all are plain zeros; empty if that is all."""
    seeds: list[Any] = []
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


def _words(level: Recording | None, derivative: Any) -> Any:
    owner = getattr(derivative, "recording", None)
    if owner is not None and (level is None or owner not in level.levels()):
        cause = "A custom rule's bwd used a traced value that it did not get from fwd."
        fix = "Pass that value to the function as an argument, and return it among the residuals."
        raise owner.refuse(LostDerivativeError(describe(cause, fix)))
    return words_of(derivative)


def _add(place: Place, level: Recording | None, adjoints: np.ndarray, words: Any) -> None:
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
    arguments = adjoints, dense(nodes).reshape(-1), dense(words).reshape(-1)
    if level is None:
        add_seeds(*arguments)
    else:
        record_kernel(add_seeds, level, *arguments)
    adjoints[0] = 0.0  # the passive entries' share
