"""Refuses writes to what an input shares with the rest of a call, since the input is a copy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import root_of
from flattape.eager.values.var import Var
from flattape.errors import ArgumentError, describe
from flattape.introspect.changes import same_contents
from flattape.introspect.objects import CONTAINERS, same_parts
from flattape.introspect.search import reachable
from flattape.native.calls.containers import is_container, readable_fields
from flattape.native.calls.typed_trees import has_typed, untyped
from flattape.tape.recording import Recording
from flattape.tape.words import run_of_handles
from flattape.transforms.core.leaves import flatten


def fail_as_shared(what: str) -> NoReturn:
    cause = (
        f"The function wrote to {what} that two of its arguments share, or that it can also reach "
        "through an object, a closure or a global."
    )
    raise ArgumentError(describe(cause, "Pass a copy for one of them."))


def check_untouched(recording: Recording, memory: np.ndarray, first: int) -> None:
    """Raise if the caller's array no longer holds the input whose nodes begin at `first`."""
    now = np.asarray(memory, np.float64).ravel()
    on_entry = recording.storage.values[first : first + now.size]
    if not same_contents(now, on_entry):
        own = run_of_handles(recording.tag + first, now.size)  # as after `model.weights[:] = x`
        bits = now.view(np.int64)
        if ((bits != on_entry.view(np.int64)) & (bits != own.view(np.int64))).any():
            fail_as_shared("an array")


def _arrays_within(roots: Iterable[object]) -> Iterator[np.ndarray]:
    for item in reachable(roots):
        if type(item) is Array:
            if not item.start and item.recording.flush_at:
                yield item.words
        elif issubclass(type(item), np.ndarray):
            yield item
        elif is_container(item) and has_typed(item):
            yield from _arrays_within([untyped(item)])
        elif is_container(item):
            yield from _arrays_within([getattr(item, name) for name in readable_fields(item)])


def _owner(array: np.ndarray) -> int | None:
    """Return the id of the array that owns this one's memory, or None if no array does."""
    root = root_of(array)[0]
    return id(root) if root.flags.owndata else None


def check_unshared(
    written: Iterable[np.ndarray], inputs: Iterable[np.ndarray], others: Iterable[object]
) -> None:
    """Raise if a `written` input overlaps another input, or an array that `others` can reach."""
    groups = defaultdict(list)
    for array in (*inputs, *_arrays_within(others)):
        groups[_owner(array)].append(array)
    for memory in written:
        owner = _owner(memory)
        owners = list(groups) if owner is None else [owner, None]
        if sum(np.shares_memory(memory, x) for key in owners for x in groups[key]) > 1:
            fail_as_shared("an array")


def check_containers(
    given: object,
    originals: Sequence[object],
    copy: object,
    traced: Sequence[Var | Array],
    others: Iterable[object],
) -> None:
    """Raise if a list or dict of the `given` inputs is also in `others`, and was written to.

    `originals` were the leaves of `given`, and `traced` those of the function's `copy` of it.
    """

    def is_untouched(tree: object, before: Sequence[object]) -> bool:
        now = flatten(tree)[0]
        return same_parts(now, before) or (
            len(now) == len(before) and all(map(_is_same_input, now, before, traced))
        )

    if is_untouched(given, originals) and is_untouched(copy, traced):
        return
    found = [id(container) for container in _containers_in(given)]
    own = set(found)
    if len(own) < len(found) or not own.isdisjoint(map(id, reachable(others))):
        fail_as_shared("a container")


def _is_same_input(leaf: object, original: object, traced: Var | Array) -> bool:
    if type(leaf) is Var and type(traced) is Var and leaf.recording is traced.recording:
        return leaf.node == traced.node
    return leaf is original or leaf is traced


def _containers_in(tree: Any) -> Iterator[object]:
    if isinstance(tree, CONTAINERS):
        yield tree
    if isinstance(tree, (*CONTAINERS, tuple)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _containers_in(item)
