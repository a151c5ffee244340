"""Putting a function's arguments on the tape, and keeping the caller's arrays true to the call."""

from typing import Any

import numpy as np

from flattape.eager.array import Array, wrap
from flattape.eager.layout import with_gaps_of
from flattape.eager.operands import plain, store, words_of
from flattape.eager.traced import Traced
from flattape.eager.var import Var, make_var
from flattape.errors import ArgumentError, describe
from flattape.tape.recording import Recording
from flattape.transforms.leaves import real_leaf

FIRST_INPUT = 1  # a transform's inputs are the nodes from here on, in the order of their layout


def add_input(recording: Recording, leaf: Any) -> Var | Array:
    """A traced copy of `leaf`, whose entries are new nodes without edges."""
    real = real_leaf(leaf, "An argument to differentiate")
    if isinstance(real, Traced):
        recording.admit(real.recording)
    words = np.asarray(words_of(real))
    start = recording.add_inputs(words)
    if not isinstance(real, np.ndarray):
        return make_var(recording, start, real)
    array = Array(recording, None, start, words.shape)
    template = leaf if type(leaf) is np.ndarray else words
    if template.flags.c_contiguous:
        return array
    return Array(recording, with_gaps_of(template, array.words))


def write_back(recording: Recording, traced: list[Any], originals: list[Any], args: Any) -> None:
    """If the function changed an argument in place, the caller's array changes too.

    The function had copies, so it cannot have seen a write to memory that two of `args` share.
    """
    start = FIRST_INPUT
    for leaf, original in zip(traced, originals, strict=True):
        nodes_on_entry = start, start + leaf.size
        start += leaf.size
        if type(leaf) is not Array or original.dtype.kind != "f":
            continue
        changed = None
        if recording.was_written and not leaf.start:
            values, nodes, _ = recording.open(leaf.words)
            changed = (nodes.ravel() != np.arange(*nodes_on_entry)).reshape(leaf.shape)
        was_changed = changed is not None and changed.any()
        if _is_shared(original, args):
            on_entry = recording.storage.values[slice(*nodes_on_entry)]
            now = np.asarray(words_of(original), np.float64)
            if was_changed or on_entry.tobytes() != now.tobytes():
                cause = "The function wrote to an array that two of its arguments share."
                raise ArgumentError(describe(cause, "Pass a copy for one of them."))
        if was_changed and words_of(original).flags.writeable:
            new = wrap(recording.outer, values.reshape(leaf.shape)[changed])
            is_seen_outside = any(level.runs_user_code for level in recording.levels()[1:])
            store(
                original, changed, new if type(original) is Array or is_seen_outside else plain(new)
            )


def _is_shared(original: Any, args: Any) -> bool:
    arrays = _arrays_in(args)
    if len(arrays) < 2:
        return False
    memory = words_of(original)
    return sum(np.shares_memory(memory, words_of(array)) for array in arrays) > 1


def _arrays_in(items: Any) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, np.ndarray):
            found.append(item)
        elif isinstance(item, tuple | dict):
            found += _arrays_in(item.values() if isinstance(item, dict) else item)
    return found
