"""Puts a function's arguments on the tape, and passes its writes on to the caller's arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.layout import with_gaps_of
from flattape.eager.values.operands import plain, store, words_of
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var, make_var
from flattape.native.calls.typed_trees import refill, untyped
from flattape.tape.recording import Recording
from flattape.transforms.core.leaves import LeafSpan, real_leaf, span_for
from flattape.transforms.core.sharing import check_unshared, check_untouched, fail_as_shared

FIRST_INPUT = 1  # a transform's inputs are the nodes from here on, in the order of their layout
_FLOAT64 = np.dtype(np.float64)
_SMALL = 4096  # entries, up to which arrays are compared fastest as bytes


def add_input(recording: Recording, leaf: object) -> Var | Array:
    """Return a traced copy of `leaf`, whose entries are new nodes without edges."""
    if type(leaf) is np.ndarray and leaf.dtype is _FLOAT64 and leaf.flags.c_contiguous:
        return Array(recording, None, recording.add_inputs(leaf), leaf.shape)
    real: Any = real_leaf(leaf, "An argument to differentiate")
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


def add_inputs(
    recording: Recording, leaves: Sequence[object]
) -> tuple[list[Var | Array], list[LeafSpan]]:
    """Return traced copies of a transform's inputs, and each one's span among all the entries."""
    traced, spans, start = [], [], 0
    for leaf in leaves:
        traced.append(add_input(recording, leaf))
        spans.append(span_for(start, traced[-1], leaf))
        start = spans[-1].stop
    return traced, spans


def write_back(
    recording: Recording,
    traced: Sequence[Var | Array],
    originals: list[Any],
    others: Iterable[object],
) -> None:
    """Make in the caller's arrays the changes that the function made in their traced copies.

    It is an error if the function wrote to such an array itself, or to the copy of one that it can
    also reach through `others`, since then one of the two did not show the write.
    """
    first, written = FIRST_INPUT, []
    for leaf, original in zip(traced, originals, strict=True):
        if type(leaf) is not Array:
            first += 1
            continue
        is_small = type(original) is np.ndarray and original.size <= _SMALL
        stop = first + (original.size if is_small else leaf.size)
        if is_small:
            is_same = original.tobytes() == recording.storage.values[first:stop].tobytes()
        else:
            is_same = type(original) is Array and original.start > 0
        if not is_same:
            check_untouched(recording, _memory_of(original), first)
        if recording.was_written and not leaf.start:
            values, nodes, _ = recording.open(leaf.words)
            changed = (nodes.ravel() != np.arange(first, stop)).reshape(leaf.shape)
            if changed.any() or hasattr(leaf, "was_stored_to"):
                written.append((original, changed, values.reshape(leaf.shape)[changed]))
        first = stop
    if written:
        inputs = [_memory_of(x) for x, y in zip(originals, traced, strict=True) if type(y) is Array]
        check_unshared([_memory_of(original) for original, _, _ in written], inputs, others)
    for original, changed, values in written:
        memory, new = _memory_of(original), wrap(recording.outer, values)
        if memory.dtype.kind == "f" and memory.flags.writeable:
            if type(original) is Array:
                store(original, changed, new)
            else:
                is_seen_outside = any(level.runs_user_code for level in recording.levels()[1:])
                store(memory, changed, new if is_seen_outside else plain(new))


def _memory_of(original: object) -> np.ndarray:
    return np.asarray(words_of(original))


def write_back_typed(original: object, old: Any, new: Any, others: Sequence[object]) -> None:
    """Make in a typed list or dict the changes that the function made in its copy's numbers.

    `old` and `new` are Python containers of its contents before and after; `others` are the
    call's arguments.
    """
    if isinstance(original, tuple):
        for parts in zip(original, old, new, strict=True):
            write_back_typed(*parts, others)
    elif isinstance(old, list | dict):
        was_changed = _numbers_in(new) != _numbers_in(old)
        is_shared = any(original is other for other in others)
        if (was_changed and is_shared) or _numbers_in(untyped(original)) != _numbers_in(old):
            fail_as_shared("a container")
        if was_changed:
            refill(original, new)


def _numbers_in(tree: object) -> str:
    """Return the numbers as text, in which a NaN equals itself. Arrays are written back apart."""
    return repr(untyped(tree, lambda leaf: None if isinstance(leaf, np.ndarray) else leaf * 1.0))
