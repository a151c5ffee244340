"""Records a block: opens its operands, keeps what its rule needs, and appends its results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.eager.blocks.block_step import BlockRule, BlockWithRule
from flattape.eager.values.array import Array, wrap
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import Opened, open_operand, shape_of, start_of_words, words_of
from flattape.eager.values.stand_in import Real
from flattape.eager.values.var import make_var
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import RECORD_BYTES, Place


def open_for_block(recording: Recording, operand: Real) -> tuple[Opened, Place | None]:
    """Open an operand, and find its place if it is active. A transposed run is read in place."""
    if type(operand) is Array and not operand.start and operand.recording is recording:
        words = operand.words
        if words.flags.fnc and (start := start_of_words(words.T, recording)):
            place = Place(words.shape, start, is_fortran=True)
            values = wrap(recording.outer, place.read(recording.storage.values))
            return Opened(values, words.size), place
    opened = open_operand(recording, operand)
    if not opened.active:
        return opened, None
    return opened, Place(shape_of(operand), opened.start, False, opened.scattered)


def kept(recording: Recording, value: object) -> Any:
    """Return a passive value, made safe from later writes for as long as the tape lives."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return recording.keep(value)
    if type(value) is Array:
        return Array(value.recording, recording.keep(value.words))
    return value.copy("K") if isinstance(value, np.ndarray) else value


def append_block(
    recording: Recording,
    rule: BlockRule,
    operands: Sequence[Place | None],
    values: Sequence[object],
    saved_bytes: int = 0,
) -> list[Any]:
    """Append a record, and a node for each entry of the results' `values`. Return them traced.

    A value that is not float64 stays passive.
    """
    saved_bytes += sum([p.scattered.nbytes for p in operands if p is not None and not p.start])
    recording.count_saved(RECORD_BYTES + saved_bytes)
    recording.flush()
    start = recording.n_nodes
    places, results = zip(*[_append_result(recording, value) for value in values], strict=True)
    if recording.n_nodes > start:
        recording.segments.append(BlockWithRule(start, recording.n_nodes, operands, places, rule))
    return list(results)


def _append_result(recording: Recording, value: object) -> tuple[Place | None, object]:
    if isinstance(value, float):
        node = recording.add_inputs(np.array(words_of(value)))
        return Place((), node), make_var(recording, node, value)
    if not isinstance(value, np.ndarray) or value.dtype != np.float64 or not value.size:
        return None, value
    words = words_of(value)
    if words.flags.fnc:
        start = recording.add_inputs(words.T)
        transposed = Array(recording, None, start, words.shape[::-1])
        return Place(words.shape, start, is_fortran=True), Array(recording, transposed.words.T)
    start = recording.add_inputs(words)
    result = Array(recording, None, start, words.shape)
    if not words.flags.c_contiguous:
        result = Array(recording, in_order_of(words, result.words))
    return Place(words.shape, start), result
