"""Makes a tape of one block, whose derivatives are the first run's, mended by those of probes."""

import weakref
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from flattape.eager.blocks.block_step import BlockRule, BlockWithRule, Derivatives, Seeds
from flattape.eager.values.operands import plain
from flattape.eager.values.stand_in import RealArray
from flattape.tape.patterns import pattern_of
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape.tape.segments.segment import Link
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import sweeps
from flattape.transforms.ties.judging import Mend
from flattape.transforms.ties.limits import Limits, mean_limit
from flattape.transforms.ties.reruns import Run


def mended(run: Run, mend: Mend) -> Linearization:
    """Return the call with a new tape, which owns the first one and those of the probes."""
    rule, first, old = _MendedRule(run, mend), run.linear, run.linear.recording
    recording = Recording(old.settings._replace(debug_nans=False))
    for level in filter(None, [x.linear.recording.outer for x in rule.runs]):
        recording.admit(level)
    for level in recording.levels()[1:]:
        level.margins.holds_limits = True
    n_inputs, n_outputs = first.inputs.size, first.outputs.size
    recording.add_inputs(old.storage.values[FIRST_INPUT:][:n_inputs])
    start = recording.add_inputs(first.outputs.pack(first.value, "The result", "itself")[1])
    places = [Place((n_inputs,), FIRST_INPUT)], [Place((n_outputs,), start)]
    recording.segments.append(BlockWithRule(start, start + n_outputs, *places, rule))
    recording.end()
    return first._replace(recording=recording, nodes=np.arange(start, start + n_outputs))


def _release(runs: Sequence[Run]) -> None:
    for run in runs:
        run.release()


class _MendedRule(BlockRule):
    """Sweeps all the tapes, and replaces the entries of the first that the others contradict."""

    takes_directions = True

    def __init__(self, first: Run, mend: Mend) -> None:
        self._first, self._jumps = first, mend.jumps
        self._rungs = mend.fine, mend.coarse
        self.runs = [first, *mend.fine, *mend.coarse]
        self.has_cheap_forward = all(
            x.is_one_row or sweeps.has_cheap_forward(x.linear.recording) for x in self.runs
        )
        weakref.finalize(self, _release, self.runs)

    def _combined(self, is_forward: bool, seeds: RealArray) -> tuple[RealArray, RealArray]:
        """Return the first run's derivative, and the mended one."""
        first = self._first.swept(is_forward, seeds)
        fine, coarse = ([x.swept(is_forward, seeds) for x in rung] for rung in self._rungs)
        is_noisy = self._first.linear.recording.margins.holds_limits
        is_replaced = Limits.of(plain(fine), plain(coarse)).to_replace(plain(first), is_noisy)
        with np.errstate(all="ignore"):
            return first, np.where(is_replaced, mean_limit(fine, coarse), first)

    def _marks(self, like: RealArray) -> np.ndarray:
        return self._jumps.reshape(-1, *[1] * (like.ndim - 1))

    def operand_cotangents(self, recording: Recording, block: Block, seeds: Seeds) -> Derivatives:
        cotangent: Any = seeds[0]
        jumps = self._marks(cotangent)
        found = self._combined(False, np.where(jumps, 0.0, cotangent))[1]
        if jumps.any():
            found = found + self._first.swept(False, np.where(jumps, cotangent, 0.0))
        return [found]

    def result_tangents(self, recording: Recording, block: Block, seeds: Seeds) -> Derivatives:
        tangent: Any = seeds[0]
        return [np.where(self._marks(tangent), *self._combined(True, tangent))]

    def links(self, recording: Recording, block: Block) -> list[Link] | None:
        if self._first.is_one_row:
            return None
        count, tapes = self._first.linear.inputs.size, [x.linear for x in self.runs]
        patterns = [pattern_of(x.recording, count, np.asarray(x.nodes, np.int64)) for x in tapes]
        rows, columns = reduce(lambda a, b: a + b, patterns).nonzero()
        return [Link(block.start + rows[:, None], FIRST_INPUT + columns[:, None])]
