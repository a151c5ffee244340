"""Makes a function and its arguments a function of one flat array, for a block to call again.

The array holds the traced values within them, wherever those are: in a closure, an attribute or a
container. Everything else is kept as it was. Objects go by their keys in an `ObjectGraph`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.operands import innermost
from flattape.eager.values.stand_in import Real, RealArray
from flattape.eager.values.traced import Traced
from flattape.errors import ON_PURPOSE, LostDerivativeError, NotRepeatableError, name_of
from flattape.introspect.global_values import Globals
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.closures.skeletons import split
from flattape.transforms.closures.snapshots import KeptObjects, holds
from flattape.transforms.closures.strided_copies import Geometry, overlapping
from flattape.transforms.core.user_code import Function, fail, is_active


class Captures:
    """The traced values that a call can reach, as the flat `values`, and a record of the rest."""

    def __init__(self, function: Function, root: object, *operands: Real) -> None:
        """Search `root`, which holds the user's `function` and its arguments. Errors point at that.

        `operands` are any others that the block has.
        """
        self.function, self._root = function, root
        self.graph = ObjectGraph(root)
        views = {key: traced_views(leaf) for key, leaf in self.graph.leaves.items()}
        self.traced = {
            key: view
            for key, view in views.items()
            if isinstance(view, Traced) and view.recording.flush_at
        }
        self._keys = _operands(self.traced)
        self.recording = innermost([*operands, *map(self.traced.get, self._keys)])
        self.values: Any  # a `RealArray` until the first run ends, and then None
        self.values, self._skeleton = split([self.traced[key] for key in self._keys])
        # The callee's own tape cannot store its values in an array that is traced already.
        self.opened: dict[int, Any] = {
            key: self.traced[key].plain() for key in self.traced.keys() - self._keys
        }
        self._snapshot = None
        self.globals = Globals(root, self.graph.objects.values()) if self.recording else Globals(())
        if self.recording is not None:
            self._snapshot = KeptObjects(self.recording, self.graph, but=set(self._keys))
        self._contents = self._snapshot.contents if self._snapshot else {}
        self._changes_itself: dict[int, set[object]] | None = None  # known after the first run
        self._past: tuple[dict[int, object], set[int]] | None = None

    def leaves(self, values: RealArray) -> dict[int, Real]:
        """Cut an array like `self.values` into new leaves, by their keys and in their order."""
        return dict(zip(self._keys, self._skeleton.filled(values), strict=True))

    def rebuilt(
        self, new: dict[int, Any], copied: Iterable[int] = ()
    ) -> tuple[Any, dict[int, Any]]:
        """Return the root rebuilt around the `new` objects, and by key all that is new in it.

        The objects whose keys are in `copied` are copied even if nothing in them is new.
        """
        stale, changed = self._past or (self.opened, ())
        made = self.graph.edited(
            stale | new, [*changed, *copied], is_current=self._changes_itself is None
        )
        return made.get(id(self._root), self._root), made

    def end_first_run(self, puts_back_all: bool = False) -> None:
        """Note what the function has changed, such as a count of its calls, which then stays so.

        With `puts_back_all`, later runs see even those objects as they were.
        """
        self._changes_itself = {} if puts_back_all else self.graph.changes()
        self.traced, self.opened, self.values = {}, {}, None
        self.globals.end_first_run()

    @contextmanager
    def rewound(self, checks_globals: bool = True) -> Iterator[bool]:
        """Open this around each later run of the function, as in a sweep.

        Within it, `rebuilt` gives the objects as the first run found them, whatever the caller has
        changed since. It yields whether it is the outermost such context.
        """
        if self._past is not None or self._changes_itself is None or self._snapshot is None:
            yield False
            return
        if checks_globals and self.globals.have_changed():
            self.fail_as_unrepeatable()
        stale, own, changes = self._snapshot.stale(), self._changes_itself, self.graph.changes()
        self._past = stale, {key for key in changes if key not in own or changes[key] - own[key]}
        try:
            yield True
        finally:
            self._past = None
            self.restore(self.overwritten(but=stale))  # the first run wrote these, and wrote back

    def restore(self, keys: Iterable[int]) -> None:
        """Give passive arrays their old contents."""
        for key in keys:
            self.opened.get(key, self.graph.leaves[key])[...] = self._contents[key]

    def overwritten(self, but: Iterable[int] = ()) -> set[int]:
        """Return the keys of the passive arrays that are no longer as they were."""
        contents = self._contents
        arrays = {key for key, old in contents.items() if type(old) is np.ndarray}.difference(but)
        leaves = self.graph.leaves | self.opened
        return {key for key in arrays if not holds(leaves[key], contents[key])}

    def as_they_were(self, keys: Iterable[int]) -> Callable[[], dict[int, np.ndarray]]:
        """Return a function that gives copies of the passive arrays among `keys`, as they were."""
        contents = self._contents
        keys, leaves = [key for key in keys if key in contents], self.graph.leaves | self.opened
        geometry, old = Geometry([leaves[key] for key in keys]), [contents[key] for key in keys]
        return lambda: dict(zip(keys, geometry.filled(old), strict=True))

    def fail_as_hidden(self) -> NoReturn:
        cause = f"{name_of(self.function)} used a traced value that flattape could not find."
        fix = (
            "If it is in a global, a class, a cache or an array of objects, pass it as an argument."
        )
        fail(LostDerivativeError, cause, f"{fix}\n{ON_PURPOSE}", self.function)

    def fail_as_unrepeatable(self) -> NoReturn:
        cause = f"{name_of(self.function)} did something else when it was run again."
        fix = (
            "It must follow from its arguments. Draw random numbers beforehand, or seed them in "
            "it; keep counters as numbers in the state; and leave the globals, classes, modules "
            "and typed containers that it reads alone until after the sweep."
        )
        fail(NotRepeatableError, cause, fix, self.function)


def holds_active(item: object) -> bool:
    """Say whether a value with a derivative on a live tape lies anywhere within `item`."""
    views = map(traced_views, ObjectGraph(item).leaves.values())
    return any(isinstance(x, Traced) and x.recording.flush_at and is_active(x) for x in views)


def _operands(traced: dict[int, Any]) -> list[int]:
    """Return the keys of the values with a derivative, and of arrays that overlap one another.

    One of such arrays may show a write to another.
    """
    keys = {key for key, view in traced.items() if is_active(view)}
    arrays = [key for key, view in traced.items() if type(view) is Array]
    for *_, members in overlapping([traced[key].words for key in arrays]) if keys else ():
        keys.update(arrays[i] for i in members if len(members) > 1)
    return [key for key in traced if key in keys]
