"""A function and its arguments as a function of one flat array, for blocks that call it again.

The array holds the traced values within them, wherever those are: in a closure, an attribute or a
container. Everything else is kept as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from flattape import lifting
from flattape.eager.array import Array
from flattape.eager.operands import innermost
from flattape.eager.traced import Traced
from flattape.errors import ON_PURPOSE, LostDerivativeError, NotRepeatableError
from flattape.native import requests
from flattape.tape.words import tags_in_use
from flattape.transforms.frames import split
from flattape.transforms.objects import ObjectGraph
from flattape.transforms.snapshots import Snapshot, holds
from flattape.transforms.user_code import Function, fail, is_active, name_of


class Captures:
    def __init__(self, function: Function, root: Any) -> None:
        """`root` holds the user's `function`, which errors point at, and its arguments."""
        self.function, self._root = function, root
        is_recording = tags_in_use or requests.recordings  # the latter has compiled gradients too
        self.graph = ObjectGraph(root if is_recording else None)
        views = {key: lifting.traced_views(leaf) for key, leaf in self.graph.leaves.items()}
        self.traced = {
            key: view
            for key, view in views.items()
            if isinstance(view, Traced) and view.recording.flush_at
        }
        active = {key: view for key, view in self.traced.items() if is_active(view)}
        self.recording = innermost(active.values())
        self._keys, (self.values, self._frame) = list(active), split(list(active.values()))
        # The callee's own tape cannot store its values in an array that is traced already.
        self.opened = {
            key: view.plain()
            for key, view in self.traced.items()
            if type(view) is Array and key not in active
        }
        self._snapshot = Snapshot(self.recording, self.graph, active) if self.recording else None
        self.initial_contents = self._snapshot.contents if self._snapshot else {}
        self._changes_itself: set[int] = set()
        self._past: tuple[dict[int, Any], set[int]] | None = None

    def leaves(self, values: Any) -> dict[int, Any]:
        """New traced values, or plain ones, from an array like `self.values` and in its order."""
        return dict(zip(self._keys, self._frame.filled(values), strict=True))

    def rebuilt(self, leaves: dict[int, Any]) -> Any:
        stale, changed = self._past or (self.opened, ())
        return self.graph.rebuilt(stale | leaves, changed) if stale or leaves else self._root

    def end_first_run(self) -> None:
        """What the function has changed, such as a count of its calls, is never put back."""
        self._changes_itself = self.graph.changed()
        self.traced, self.opened, self.values = {}, {}, None

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Within, `rebuilt` undoes what the caller has changed since the first run."""
        is_outermost = self._past is None and self.values is None
        if is_outermost and self._snapshot:
            self._past = self._snapshot.stale(), self.graph.changed() - self._changes_itself
        try:
            yield
        finally:
            if is_outermost:
                self._past = None

    def overwritten(self) -> set[int]:
        """The passive arrays that have changed during the first run."""
        return {
            key
            for key, old in self.initial_contents.items()
            if type(old) is np.ndarray and not holds(self.passive(key), old)
        }

    def passive(self, key: int) -> Any:
        return self.opened.get(key, self.graph.leaves[key])

    def fail_as_hidden(self) -> NoReturn:
        cause = f"{name_of(self.function)} used a traced value that flattape could not find."
        fix = f"If it is in a global, a class or a cache, pass it as an argument.\n{ON_PURPOSE}"
        fail(LostDerivativeError, cause, fix, self.function)

    def fail_as_unrepeatable(self) -> NoReturn:
        cause = f"{name_of(self.function)} did something else when it was run again."
        fix = (
            "It must follow from its arguments. Draw random numbers beforehand, or seed them in "
            "it; keep counters in the state; and leave its globals alone until after the sweep."
        )
        fail(NotRepeatableError, cause, fix, self.function)


def agree(again: np.ndarray, first: np.ndarray) -> bool:
    """A twin may round differently from the plain `@njit` function."""
    if again.shape != first.shape:
        return False
    if again.tobytes() == first.tobytes():
        return True
    scale = np.max(np.abs(first), initial=0.0, where=np.isfinite(first))
    return bool(np.allclose(again, first, rtol=1e-8, atol=1e-12 * scale, equal_nan=True))
