"""`f(shard, *params)` as a function of one flat array, which holds the traced entries.

Those may be anywhere: in the parameters, in their attributes, or in the closure of `f`.
"""

from typing import Any

import numpy as np

from flattape import lifting
from flattape.eager.array import Array, wrap
from flattape.eager.layout import in_order_of
from flattape.eager.operands import innermost, words_of
from flattape.eager.traced import Traced
from flattape.errors import ArgumentError
from flattape.lifting.objects import ObjectGraph
from flattape.native.nogil import call_without_gil
from flattape.tape.recording import running
from flattape.transforms.parallel.shipping import Shipped
from flattape.transforms.user_code import Function, fail, name_of

_MOST_COMPARED = 10_000  # entries of a plain array


class Hole:
    """Stands for a traced value whose handles lie in the flat array, from `start` on."""

    __slots__ = ("is_float", "is_handle", "passive", "start")

    def __init__(self, start: int, traced: Any) -> None:
        words = np.asarray(words_of(traced))
        self.start, self.is_handle = start, np.isnan(words)
        self.passive = np.where(self.is_handle, 0.0, words)
        self.is_float = None if type(traced) is Array else traced.__class__ is float
        if words.ndim > 1:
            self.passive = in_order_of(words, self.passive)

    def filled_plainly(self, x: np.ndarray) -> Any:
        values = self.passive.copy("K")
        values[self.is_handle] = x[self.start :][: np.count_nonzero(self.is_handle)]
        return values if self.is_float is None else values[()]

    def filled(self, x: Array) -> Any:
        words = self.filled_plainly(x.words)
        if self.is_float is None:
            return Array(x.recording, words)
        number = wrap(x.recording, words)
        return number.item() if self.is_float else number


class ShardCall:
    def __init__(self, f: Function, params: tuple[Any, ...]) -> None:
        self._f, self._params = Shipped(f, is_code=True), Shipped(params)

    @property
    def f(self) -> Function:
        return self._f.content

    @property
    def params(self) -> tuple[Any, ...]:
        return self._params.content

    def plainly(self, shard: Any) -> Any:
        return call_without_gil(self.f, shard, *self.params)

    def __call__(self, shard: Any, x: Array) -> Any:
        graph = ObjectGraph((self.f, self.params))
        holes = [item for item in graph.objects.values() if type(item) is Hole]
        leaves = {id(hole): hole.filled(x) for hole in holes}
        f, params = graph.rebuilt(leaves)
        arrays = [leaf.words for leaf in leaves.values() if type(leaf) is Array]
        before = contents_of(arrays)
        result = lifting.call_lifted(f, shard, *params)
        self.check_unchanged(arrays, before)
        return result

    def check_unchanged(self, arrays: list[np.ndarray], before: list[bytes]) -> None:
        if contents_of(arrays) != before:
            cause = f"{name_of(self.f)} wrote to an array that all shards of parallel_sum share."
            fail(ArgumentError, cause, "Write to a copy, or make that array within it.", self.f)


def contents_of(arrays: list[np.ndarray]) -> list[bytes]:
    return [array.tobytes() for array in arrays]


def taken_apart(f: Function, params: tuple[Any, ...]) -> tuple[ShardCall, Any, list[np.ndarray]]:
    """The call, its flat array or None if nothing is traced, and the small plain arrays in it."""
    graph = ObjectGraph((f, params))
    traced, small, size = {}, [], 0
    for key, leaf in graph.leaves.items():
        view = lifting.traced_views(leaf) if running.get() else leaf
        if isinstance(view, Traced) and view.recording.flush_at:
            traced[key] = view
        elif type(leaf) is np.ndarray and leaf.size <= _MOST_COMPARED:
            small.append(leaf)
    active = {key: view for key, view in traced.items() if view.is_active()}
    stand_ins = {key: view.plain() for key, view in traced.items() if key not in active}
    handles = []
    for key, view in active.items():
        stand_ins[key] = hole = Hole(size, view)
        handles.append(np.asarray(words_of(view))[hole.is_handle])
        size += len(handles[-1])
    x = wrap(innermost(active.values()), np.concatenate(handles)) if active else None
    return ShardCall(*graph.rebuilt(stand_ins)), x, small
