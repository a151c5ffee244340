"""Finds which of the caller's arrays and containers a loop has to carry from step to step."""

import gc
from typing import Any, NoReturn

import numpy as np
import optree

from flattape.eager.values import borrowed
from flattape.eager.values.operands import words_of
from flattape.eager.values.traced import Traced
from flattape.errors import (
    ON_PURPOSE,
    ArgumentError,
    FlattapeError,
    LostDerivativeError,
    OutputTypeError,
    name_of,
)
from flattape.introspect.changes import ArraySnapshot
from flattape.introspect.objects import CONTAINERS, ObjectGraph, parts_of, refill
from flattape.lifting.bytecode.tables import forget
from flattape.tape.recording import Recording
from flattape.transforms.closures.captures import Captures, holds_active
from flattape.transforms.closures.skeletons import is_movable
from flattape.transforms.closures.strided_copies import overlapping
from flattape.transforms.core.user_code import fail


class StepWrites:
    """Finds what one stretch of steps writes to. `now` has each caller's object, or its copy."""

    def __init__(self, captures: Captures, made: dict[int, Any], given: object) -> None:
        """Note the contents of `given`, which is all that the steps get; `made` has its copies."""
        self._captures, self._made, self._given = captures, made, ObjectGraph(given)
        own = {k: x for k, x in captures.graph.objects.items() if not isinstance(x, Traced)}
        self.now = own | made
        self._contents = ArraySnapshot(
            {
                key: words_of(array)
                for key, array in made.items()
                if is_movable(array) and array is not captures.opened.get(key)
            }
        )

    def written(self) -> set[int]:
        """Return the keys of the arrays and containers that the steps have written to.

        Passive changes to the caller's own objects are left out, since they have arrived.
        """
        now, keys = self.now, set(self._contents.changed())
        others = (self._captures.graph.leaves.keys() & now.keys()) - self._contents.arrays.keys()
        keys.update(key for key in others if is_movable(now[key]) and holds_active(now[key]))
        changed = self._given.changed()
        for key in [key for key, item in now.items() if id(item) in changed]:
            if isinstance(now[key], CONTAINERS) and (key in self._made or holds_active(now[key])):
                keys.add(key)
            elif key in self._made:
                self._pass_on(key)
        return keys

    def within(self, tree: object) -> set[int]:
        """Return the keys of the containers within `tree`, and of the arrays that overlap it."""
        now, parts = self.now, _parts(tree)
        for part in filter(optree.tree_is_leaf, parts):
            if not isinstance(part, np.ndarray | float) and holds_active(part):
                deed = f"returned traced values inside a {type(part).__name__}"
                fix = "Use tuples, lists, dicts or named tuples."
                _fail(self._captures, OutputTypeError, deed, fix)
        containers = {id(part) for part in parts if isinstance(part, CONTAINERS)}
        found = {key for key, item in now.items() if id(item) in containers}
        keys = [key for key, item in now.items() if is_movable(item)]
        arrays = [*(now[key] for key in keys), *filter(is_movable, parts)]
        for *_, members in overlapping(list(map(words_of, arrays))):
            if max(members) >= len(keys):
                found.update(keys[i] for i in members if i < len(keys))
        return found

    def _pass_on(self, key: int) -> None:
        """Make in the caller's own object or cell the changes that were made in its copy."""
        originals, parts = self._captures.graph.objects, parts_of(self._made[key]) or []
        own = {id(copy): originals[known] for known, copy in self._made.items()}
        if any(holds_active(part) for part in parts if id(part) not in own):
            deed = "stored a traced value in an object or a closure"
            _fail(self._captures, ArgumentError, deed, "Return it, or keep it in a list or dict.")
        refill(originals[key], [own.get(id(part), part) for part in parts])


def check_no_other_array(captures: Captures, recording: Recording) -> None:
    """Raise if a stretch has left handles in an array that the block does not know.

    The stretch's own arrays must be gone by now, so whatever keeps them alive is let go first.
    """
    recording.segments.clear()  # blocks keep arrays alive
    arrays = [*captures.graph.leaves.values(), *captures.opened.values()]
    known = [array for array in arrays if type(array) is np.ndarray]
    for let_go in (forget, gc.collect, None):
        if not (borrowed.loans and borrowed.borrows_other_than(recording, known)):
            return
        if let_go:
            let_go()
    deed = "left traced values in an array outside its arguments and its result"
    _fail(captures, LostDerivativeError, deed, f"Pass it as an argument.\n{ON_PURPOSE}")


def _parts(tree: Any) -> list[Any]:
    """List a pytree's nodes and leaves."""
    parts: list[Any] = []

    def note(part: object) -> bool:
        parts.append(part)
        return False

    optree.tree_leaves(tree, note)
    return parts


def _fail(captures: Captures, error: type[FlattapeError], deed: str, fix: str) -> NoReturn:
    fail(error, f"{name_of(captures.function)} {deed}.", fix, captures.function)
