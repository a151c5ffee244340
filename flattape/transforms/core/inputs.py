"""Puts a function's arguments on the tape, and passes its writes on to the caller's arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.layout import with_gaps_of
from flattape.eager.values.operands import plain, store, words_of
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var, make_var
from flattape.errors import ArgumentError, describe
from flattape.introspect.changes import same_contents
from flattape.native.calls.containers import is_container
from flattape.native.calls.typed_trees import refill, untyped
from flattape.tape.recording import Recording
from flattape.transforms.core.leaves import LeafSpan, real_leaf, span_for

FIRST_INPUT = 1  # a transform's inputs are the nodes from here on, in the order of their layout
_FLOAT64 = np.dtype(np.float64)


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
    args: Sequence[object],
) -> None:
    """Make in the caller's arrays the changes that the function made in their traced copies.

    A write to memory that two of `args` share is an error, since the other copy did not show it.
    """
    start, groups = FIRST_INPUT, _by_owner(args, {})
    is_hidden = any(map(is_container, args))  # a jitclass could share an array unseen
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
        is_shared = _is_shared(words_of(original), groups)
        if is_shared or is_hidden:
            on_entry = recording.storage.values[slice(*nodes_on_entry)]
            now = np.asarray(words_of(original), np.float64)
            if (was_changed and is_shared) or not same_contents(on_entry, now.ravel()):
                _fail_as_shared("an array")
        if was_changed and words_of(original).flags.writeable:
            new = wrap(recording.outer, values.reshape(leaf.shape)[changed])
            is_seen_outside = any(level.runs_user_code for level in recording.levels()[1:])
            store(
                original, changed, new if type(original) is Array or is_seen_outside else plain(new)
            )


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
            _fail_as_shared("a container")
        if was_changed:
            refill(original, new)


def _numbers_in(tree: object) -> str:
    """Return the numbers as text, in which a NaN equals itself. Arrays are written back apart."""
    return repr(untyped(tree, lambda leaf: None if isinstance(leaf, np.ndarray) else leaf * 1.0))


def _fail_as_shared(what: str) -> NoReturn:
    cause = f"The function wrote to {what} that two of its arguments share."
    raise ArgumentError(describe(cause, "Pass a copy for one of them."))


def _by_owner(
    items: Iterable[object], groups: dict[int, list[np.ndarray]]
) -> dict[int, list[np.ndarray]]:
    """Add the arrays within `items` to `groups`, by the id of whatever owns their memory."""
    for item in items:
        if isinstance(item, np.ndarray):
            groups.setdefault(_owner(words_of(item)), []).append(words_of(item))
        elif isinstance(item, dict):
            _by_owner(item.values(), groups)
        elif isinstance(item, tuple) or (isinstance(item, list) and not _is_numbers(item)):
            _by_owner(item, groups)
    return groups


def _is_numbers(items: list[object]) -> bool:
    """Guess whether this is a long list of numbers, which need not be searched for arrays."""
    return len(items) > 100 and isinstance(items[0], float | int)


def _owner(array: np.ndarray) -> int:
    return id(array if array.base is None else array.base)


def _is_shared(memory: np.ndarray, groups: dict[int, list[np.ndarray]]) -> bool:
    group = groups.get(_owner(memory), ())
    return len(group) > 1 and sum(np.shares_memory(memory, array) for array in group) > 1
