"""Keeps what a block's callback will get safe from later writes, also inside objects.

What is given back is the object itself if nothing within has changed since, and otherwise a copy of
it as it was.
"""

import copy
import ctypes
from collections.abc import Container
from typing import Any

import numpy as np

from flattape.eager.blocks.blocks import kept
from flattape.eager.values.array import Array
from flattape.eager.values.var import Var
from flattape.introspect.changes import same_contents
from flattape.introspect.objects import BUFFERS, ObjectGraph
from flattape.lifting.hooks.views import traced_views
from flattape.tape.recording import Recording


class KeptObjects:
    """A record of objects as they are now. Its copies of arrays count against the tape's limit."""

    def __init__(self, recording: Recording, graph: ObjectGraph, but: Container[int] = ()) -> None:
        self._graph = graph
        self.contents = {
            key: contents
            for key, leaf in graph.leaves.items()
            if key not in but and (contents := _contents_of(recording, leaf)) is not None
        }

    def stale(self) -> dict[int, object]:
        """Return by key copies of the old contents of the leaves that may have changed."""
        leaves = self._graph.leaves
        return {
            key: _copy_of(old)
            for key, old in self.contents.items()
            if not holds(traced_views(leaves[key]), old)  # its memory may now be lent
        }

    def restored(self) -> Any:
        """Return the root as it was, copying only what has changed."""
        return self._graph.rebuilt(self.stale(), self._graph.changed())


def _copy_of(contents: object) -> object:
    if isinstance(contents, ctypes.Array):
        return type(contents).from_buffer_copy(contents)
    return contents.copy("K") if isinstance(contents, np.ndarray) else copy.deepcopy(contents)


def _contents_of(recording: Recording, item: object) -> Any:
    """Return a copy of a leaf's contents, or None if it has none that need to be kept."""
    if isinstance(item, BUFFERS):
        recording.count_saved(memoryview(item).nbytes)
        return _copy_of(item)
    if not isinstance(item, np.ndarray):
        return None if type(item) is Var else _copy_of(item)
    view = traced_views(item)
    if type(view) is not Array:
        return kept(recording, view)
    if not view.recording.flush_at:  # it has ended
        return None
    if not view.is_active():
        return kept(recording, view.plain())
    return kept(recording, view) if view.recording.serial < recording.serial else None


def holds(item: object, old: Any) -> bool:
    """Say whether a buffer or a plain array still has the contents `old`."""
    if isinstance(item, BUFFERS):
        return bytes(item) == bytes(old)
    return type(item) is type(old) is np.ndarray and same_contents(item, old)
