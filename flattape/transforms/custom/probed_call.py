"""Makes one call a function from a flat array to another, which can be probed with plain numbers.

The input is the active entries of the traced values that the call can reach, in its arguments, its
closure or objects. The output is the floats of the result, and of the arrays that it writes to.
Each run gets copies of those values and of the arrays among the arguments.
"""

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import optree

from flattape.eager.values.array import Array
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import (
    SEQUENCES,
    as_result,
    innermost,
    plain,
    shape_of,
    store,
    traced_within,
    with_value,
    words_of,
)
from flattape.eager.values.stand_in import Real
from flattape.eager.values.traced import Traced
from flattape.errors import (
    ON_PURPOSE,
    ArgumentError,
    LostDerivativeError,
    NotRepeatableError,
    OutputTypeError,
    name_of,
)
from flattape.introspect.changes import same_contents
from flattape.introspect.objects import ObjectGraph
from flattape.introspect.search import nearby_state
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.tape.interrupts import raise_interrupt_behind
from flattape.transforms.closures.captures import holds_active
from flattape.transforms.closures.skeletons import agree
from flattape.transforms.core.leaves import real_leaf
from flattape.transforms.core.user_code import Function, any_active, fail, is_active, own
from flattape.transforms.custom.steps import Step, broadcast, leaves_with_steps


class ProbedCall:
    """One call of `f`. Objects go by their keys in an `ObjectGraph`."""

    def __init__(self, f: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        given: Any = args, kwargs
        self._root = f, args, kwargs
        self._f, self._graph = f, ObjectGraph(self._root)
        arrays = {id(x) for x in optree.tree_leaves(given) if type(x) is np.ndarray}
        self._originals: dict[int, Any] = {
            key: view
            for key, leaf in self._graph.leaves.items()
            if _is_live(view := traced_views(leaf)) or (key in arrays and not leaf.dtype.hasobject)
        }
        self._varied = [key for key, view in self._originals.items() if is_active(view)]
        self._check_nothing_hidden()

    def has_inputs(self) -> bool:
        return bool(self._varied)

    def run_as_it_is(self) -> object:
        """Make a call that has no inputs."""
        f, args, kwargs = self._root
        return self._without_derivative(call_lifted(f, *args, **kwargs))

    def run_first(self) -> Array:
        """Make the user's own call, with plain numbers. Return the input, traced."""
        self._plain = {key: plain(view) for key, view in self._originals.items()}
        recording = innermost(self._originals[key] for key in self._varied)
        assert recording is not None
        words = np.concatenate([np.ravel(words_of(self._originals[key])) for key in self._varied])
        self._is_active = np.any([level.open(words)[1] for level in recording.levels()], axis=0)
        self._entries = plain(Array(recording, words))
        self.point = self._entries[self._is_active]

        self._left = self._copies(self._plain)
        f, args, kwargs = call = self._left[id(self._root)]
        given = ObjectGraph(call)
        result = self._without_derivative(call_lifted(f, *args, **kwargs))
        if given.changed() & set(map(id, self._left.values())):
            cause = f"{name_of(f)} changed a list, dict or object that holds its inputs."
            fail(ArgumentError, cause, "Have it change a copy, and return what is new.", self._f)
        self._leaves: list[object]
        self._leaves, self._structure = optree.tree_flatten(result)
        reals = {i: self._real(leaf) for i, leaf in enumerate(self._leaves)}
        self._reals = {i: real for i, real in reals.items() if real is not None}
        self._written = _changed(self._plain, self._left)
        self._outputs: list[int] = []  # the written arrays that are part of the output
        self.take_in_writes()
        return Array(recording, words[self._is_active])

    def take_in_writes(self) -> bool:
        """Add to the output the arrays that any run has written to. Say whether any is new.

        The first run does not show them all, since an array may have held its result already.
        """
        floats = [x for x in self._plain if x in self._written and self._plain[x].dtype.kind == "f"]
        are_new, self._outputs = floats != self._outputs, floats
        self.value = _flat([*self._reals.values(), *map(self._left.get, floats)])
        return are_new

    def __call__(self, point: np.ndarray) -> np.ndarray:
        before = self._inputs_at(point)
        made = self._copies(before)
        f, args, kwargs = made[id(self._root)]
        leaves, structure = optree.tree_flatten(f(*args, **kwargs))
        self._written |= _changed(before, made)
        shapes = [np.shape(real) for real in self._reals.values()]
        if structure != self._structure or shapes != [np.shape(leaves[i]) for i in self._reals]:
            raise ValueError("its result has another structure or shape")
        return _flat([*(leaves[i] for i in self._reals), *(made[key] for key in self._outputs)])

    def check_repeats(self) -> None:
        """Run at the point again, which also leaves the function's state as one call would."""
        count = sum(map(np.size, self._reals.values()))  # scratch may hold anything
        try:
            if agree(self(self.point)[:count], self.value[:count]):
                return
            what = "gave another result"
        except Exception as error:
            raise_interrupt_behind(error)
            what = f"raised {type(error).__name__}"
        cause = f"{name_of(self._f)} {what} when it was run again, so it has no differences."
        fix = (
            "It must follow from its arguments. Draw random numbers beforehand, or seed them in it."
        )
        fail(NotRepeatableError, cause, fix, self._f)

    def entries(self, step: Step) -> tuple[np.ndarray, Callable[[int], str]]:
        """Return the step for each entry of the input or NaN, and a function that names one."""
        found = dict[int, tuple[str, np.ndarray]]()
        for leaf, name, steps in leaves_with_steps(self._f, step, *self._root[1:]):
            found.setdefault(id(leaf), (name, steps))
        elsewhere = "a captured value", np.array(step if type(step) is float else None, float)
        leaves = []
        for key in self._varied:
            name, steps = found.get(key, elsewhere)
            leaves.append((name, steps, shape_of(self._plain[key])))
        places = np.flatnonzero(self._is_active)

        def name_entry(which: int) -> str:
            place = places[which]
            for name, _, shape in leaves:
                if place < math.prod(shape):
                    index = ", ".join(map(str, np.unravel_index(place, shape)))
                    return f"{name}[{index}]" if index else name
                place -= math.prod(shape)
            raise IndexError(which)

        return np.concatenate([broadcast(*leaf) for leaf in leaves])[places], name_entry

    def result(self, output: Array, writes: bool = False) -> object:
        """Return the first run's result, with the derivatives of the traced `output`.

        With `writes`, the caller's arrays get what that run wrote to their copies.
        """
        if not self._leaves and not self._written:
            cause = f"{name_of(self._f)} returns nothing, and writes to none of its arguments."
            fix = "Return its results. What it keeps in a global or an attribute has no derivative."
            fail(OutputTypeError, cause, fix, self._f)
        parts, leaves = self._parts(output), list(self._leaves)
        for i in self._reals:
            leaves[i] = next(parts)
        written = dict(zip(self._outputs, parts, strict=True))
        for key in self._written if writes else ():
            self._check_apart(key)
            original, left = self._originals[key], self._left[key]
            if key in written:
                store(original, ..., written[key])
            else:
                original[...] = left
            # If it is returned too, it is one array, as in the plain call.
            leaves = [
                original if x is left else y for x, y in zip(self._leaves, leaves, strict=True)
            ]
        return self._structure.unflatten(leaves)

    def _parts(self, output: Array) -> Iterator[Real]:
        """Cut `output` into the traced forms of the real results, and of the written arrays."""
        start = 0
        for value in [*self._reals.values(), *(self._left[key] for key in self._outputs)]:
            part = output[start : start + np.size(value)]
            start += part.size
            if not part.size:
                yield value
            elif isinstance(value, np.ndarray):
                yield as_result(output.recording, part.words.copy(), value)
            else:
                yield with_value(part, value)

    def _inputs_at(self, point: np.ndarray) -> dict[int, Any]:
        """Return by key the plain values that a run at `point` starts from."""
        entries, inputs, start = self._entries.copy(), dict(self._plain), 0
        entries[self._is_active] = point
        for key in self._varied:
            old = inputs[key]
            part = entries[start : start + np.size(old)]
            is_array = isinstance(old, np.ndarray)
            inputs[key] = (
                in_order_of(old, part.reshape(old.shape)) if is_array else type(old)(part[0])
            )
            start += part.size
        return inputs

    def _copies(self, inputs: dict[int, Any]) -> dict[int, Any]:
        """Return by key copies of the `inputs`, and of all that leads from the root to them."""
        copies = {key: own(value) for key, value in inputs.items()}
        for key, original in self._originals.items():
            if type(original) is np.ndarray:
                copies[key].flags.writeable = original.flags.writeable
        return self._graph.edited(copies, ())

    def _real(self, leaf: Any) -> Real | None:
        """Return a leaf of the result in float64 and memory of its own; None if it has no slope."""
        leaf = own(leaf)
        is_ordinary = type(leaf) is np.ndarray or isinstance(leaf, np.generic | float | int | str)
        kind = np.asarray(leaf).dtype.kind if is_ordinary else "O"
        if kind in "biuSU" or isinstance(leaf, int):
            return None
        if kind != "f":
            what = "complex" if kind == "c" else f"of type {type(leaf).__name__}"
            cause = f"A result of {name_of(self._f)} is {what}, which has no differences."
            fix = "Return the floats and ordinary arrays in it, alone or in tuples, lists or dicts."
            fail(OutputTypeError, cause, fix, self._f)
        return real_leaf(leaf, "A result")

    def _check_apart(self, written: int) -> None:
        """Raise if a written array overlaps another input, which a plain call would change too."""
        memories = {key: words_of(x) for key, x in self._originals.items() if shape_of(x)}
        memory = memories.pop(written, None)
        if any(np.shares_memory(memory, other) for other in memories.values()):
            cause = f"{name_of(self._f)} wrote to an argument that shares memory with another one."
            fail(ArgumentError, cause, "Pass a copy as one of them.", self._f)

    def _check_nothing_hidden(self) -> None:
        """Raise for a traced value that cannot be replaced. It might only decide comparisons."""
        reads = nearby_state(self._root)
        values = [namespace.get(name) for namespace, name in reads.names]
        holders = [x for x in values if isinstance(x, ModuleType | type)]
        values += [vars(x).get(name) for x in holders for name in reads.mentioned]
        others = [
            x for x in self._graph.objects.values() if not isinstance(x, (Traced, *SEQUENCES))
        ]
        if holds_active(values) or holds_active(list(traced_within(others))):
            self._fail_as_hidden()

    def _without_derivative(self, result: object) -> Any:
        if any_active(result):
            self._fail_as_hidden()
        return result

    def _fail_as_hidden(self) -> NoReturn:
        cause = f"{name_of(self._f)} can read a traced value that by_differences cannot vary."
        fix = (
            "If it is in a global, a class or an array of objects, pass it as an argument instead."
        )
        fail(LostDerivativeError, cause, f"{fix}\n{ON_PURPOSE}", self._f)


def _is_live(leaf: object) -> bool:
    return isinstance(leaf, Traced) and bool(leaf.recording.flush_at)


def _changed(before: dict[int, Any], after: dict[int, Any]) -> set[int]:
    """Return the keys of the arrays whose contents differ."""
    arrays = [key for key, old in before.items() if isinstance(old, np.ndarray)]
    return {key for key in arrays if not same_contents(before[key], after[key])}


def _flat(reals: list[Any]) -> np.ndarray:
    return np.concatenate([np.empty(0), *map(np.ravel, reals)], dtype=float)
