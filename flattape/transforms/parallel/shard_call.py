"""Makes `f(shard, *params)` a function of one flat array, which holds the traced entries.

Those may be anywhere: in the parameters, in their attributes, or in the closure of `f`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import innermost, words_of
from flattape.eager.values.stand_in import Real
from flattape.eager.values.traced import Traced
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.native.calls.nogil import call_without_gil
from flattape.tape.recording import Recording, running
from flattape.transforms.closures.snapshots import KeptObjects
from flattape.transforms.core.user_code import Function
from flattape.transforms.parallel.sharing import unwritten
from flattape.transforms.parallel.shipping import Shipped


class Hole:
    """Stands for a traced value whose handles lie in the flat array, from `start` on."""

    __slots__ = ("is_float", "is_handle", "passive", "start")

    def __init__(self, start: int, traced: Traced) -> None:
        words = np.asarray(words_of(traced))
        self.start, self.is_handle = start, np.isnan(words)
        self.passive = np.where(self.is_handle, 0.0, words)
        self.is_float = None if type(traced) is Array else traced.__class__ is float
        if words.ndim > 1:
            self.passive = in_order_of(words, self.passive)

    def filled_plainly(self, x: np.ndarray) -> Any:
        """Return the value as a plain number or array, with its active entries from `x`."""
        values = self.passive.copy("K")
        values[self.is_handle] = x[self.start :][: np.count_nonzero(self.is_handle)]
        return values if self.is_float is None else values[()]

    def filled(self, x: Array) -> Real:
        """Return the value as traced on the tape of `x`, and of the type that it had."""
        words = self.filled_plainly(x.words)
        if self.is_float is None:
            return Array(x.recording, words)
        number = wrap(x.recording, words)
        return number.item() if self.is_float else number


class ShardCall:
    """The user's function and parameters, with a `Hole` for each active value, fit to pickle."""

    def __init__(self, f: Shipped[Function], params: Shipped[tuple[Any, ...]]) -> None:
        self._f, self.shipped_params = f, params

    @property
    def f(self) -> Function:
        return self._f.content

    @property
    def params(self) -> tuple[Any, ...]:
        return self.shipped_params.content

    @cached_property
    def shared(self) -> list[np.ndarray]:
        """The plain arrays that all the shards can reach."""
        leaves = ObjectGraph((self.f, self.params)).leaves.values()
        return [leaf for leaf in leaves if type(leaf) is np.ndarray]

    def __reduce__(self) -> tuple[object, ...]:
        return ShardCall, (self._f, self.shipped_params)

    def plainly(self, shard: object) -> Any:
        return call_without_gil(self.f, shard, *self.params)

    def __call__(self, shard: object, x: Array) -> object:
        graph = ObjectGraph((self.f, self.params))
        holes = [item for item in graph.objects.values() if type(item) is Hole]
        leaves = {id(hole): hole.filled(x) for hole in holes}
        f, params = graph.rebuilt(leaves)
        with unwritten(f, [leaf.words for leaf in leaves.values() if type(leaf) is Array]):
            return call_lifted(f, shard, *params)

    def kept(self, recording: Recording) -> Callable[[], "ShardCall"]:
        """Return a function that gives this call as it is now, whatever changes later."""
        snapshot = KeptObjects(recording, ObjectGraph((self.f, self.params)))
        return lambda: call_of(*snapshot.restored())


def call_of(f: Function, params: tuple[object, ...]) -> ShardCall:
    code = Shipped(f)
    return ShardCall(code, Shipped(params, after=code))


def taken_apart(f: Function, params: tuple[object, ...]) -> tuple[ShardCall, Array | None]:
    """Return the call, and the flat array of its active entries, or None if there are none."""
    graph = ObjectGraph((f, params))
    traced, size = {}, 0
    for key, leaf in graph.leaves.items():
        view = traced_views(leaf) if running.get() else leaf
        if isinstance(view, Traced) and view.recording.flush_at:
            traced[key] = view
    active = {key: view for key, view in traced.items() if view.is_active()}
    replacements: dict[int, object] = {
        key: view.plain() for key, view in traced.items() if key not in active
    }
    handles = []
    for key, view in active.items():
        replacements[key] = hole = Hole(size, view)
        handles.append(np.asarray(words_of(view))[hole.is_handle])
        size += len(handles[-1])
    x = wrap(innermost(active.values()), np.concatenate(handles)) if active else None
    return call_of(*graph.rebuilt(replacements)), x
