"""Turns the handles that a twin left in its arguments or exceptions back into values.

The conversions between Numba's typed containers and Python's are here too.
"""

import array
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
from numba.typed import Dict, List

from flattape.native.calls.containers import Held, is_container
from flattape.tape.recording import Recording
from flattape.tape.words import pieces


class Restorer:
    """Replaces the handles of one recording with their values, which may be outer words."""

    def __init__(self, recording: Recording, spared: Container[int] = ()) -> None:
        """Restore for `recording`, leaving alone the arrays and lists whose ids are in `spared`."""
        self._recording, self._spared = recording, spared
        self.found_in: object = None  # something that held a handle

    def restore(self, value: object) -> Any:
        """Change mutable things in place, and return what to use in place of the others."""
        if isinstance(value, float):
            number, node = self._recording.open_word(value)
            if node:
                self.found_in = value
            return number if node else value
        if isinstance(value, complex):
            return complex(self.restore(value.real), self.restore(value.imag))
        if isinstance(value, tuple):
            return rebuilt(value, [self.restore(item) for item in value])
        if isinstance(value, np.ndarray | np.void) and id(value) not in self._spared:
            self._restore_array(np.asarray(value))
        elif isinstance(value, memoryview | array.array):
            self._restore_array(np.asarray(memoryview(value)))
        elif isinstance(value, list | dict) and id(value) not in self._spared:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (restored := self.restore(item)) is not item:
                    value[key] = restored
        elif isinstance(value, Held) or is_container(value):
            held = value if isinstance(value, Held) else Held(value)
            if id(held.container) not in self._spared and held.restore(self._recording):
                self.found_in = held.container
        return value

    def _restore_array(self, array: np.ndarray) -> None:
        if array.dtype.names:
            for name in array.dtype.names:
                self._restore_array(array[name])
        elif array.dtype == np.complex128:
            self._restore_array(array.real)
            self._restore_array(array.imag)
        elif array.dtype == np.float64 and array.flags.writeable:
            for piece in pieces(array):
                values, _, active = self._recording.open(piece)
                if active:
                    piece[...], self.found_in = values, array


def within_containers(value: object, is_inside: bool = False) -> Iterator[np.ndarray | Held]:
    """Yield the arrays that lie inside lists, and a `Held` for each typed container.

    Collect them before a call, which may write to one of them and then take it out.
    """
    if isinstance(value, np.ndarray):
        yield from [value] if is_inside else []
    elif isinstance(value, tuple | list):
        for item in value:
            if isinstance(item, float | int) and not isinstance(value, tuple):
                break  # all the items have one type
            yield from within_containers(item, is_inside or not isinstance(value, tuple))
    elif is_container(value):
        yield Held(value)


def values_only(levels: list[Recording], words: object) -> Any:
    """Return `words` with the handles of all levels replaced. Mutable parts change in place."""
    for level in levels:
        words = Restorer(level).restore(words)
    return words


def snapshot(result: object) -> Any:
    """Return `result` with its arrays copied, as they may be views of unrestored arguments."""
    return untyped(result, lambda x: x.copy(order="K") if isinstance(x, np.ndarray) else x)


def untyped(tree: object, of_leaf: Callable[[Any], object] = lambda leaf: leaf) -> Any:
    """Copy a tree with Python's lists and dicts in place of Numba's, and `of_leaf` of each leaf."""
    if isinstance(tree, Dict | dict):
        return {key: untyped(item, of_leaf) for key, item in tree.items()}
    if isinstance(tree, tuple | list | List):
        items = [untyped(item, of_leaf) for item in tree]
        return items if isinstance(tree, List) else rebuilt(tree, items)
    return of_leaf(tree)


def has_typed(tree: object) -> bool:
    """Say whether a value is a typed list or dict, or a tuple with one at any depth."""
    if isinstance(tree, tuple):
        return any(map(has_typed, tree))
    return type(tree) in (List, Dict)


def typed_like(template: object, tree: Any) -> Any:
    """Undo `untyped`, with typed containers where `template` has them. Leaves may change type."""
    if isinstance(template, List):
        return List(typed_like(template[0], item) for item in tree) if tree else template.copy()
    if isinstance(template, Dict):
        table = Dict()
        example = next(iter(template.values()), None)
        table.update({key: typed_like(example, item) for key, item in tree.items()})
        return table if tree else template.copy()
    if isinstance(template, tuple | list):
        return rebuilt(tree, list(map(typed_like, template, tree)))
    return tree


def refill(container: List | Dict, items: Any) -> None:
    """Give a typed list or dict the contents of Python's."""
    example = next(iter(container.values() if isinstance(container, Dict) else container), None)
    container.clear()
    if isinstance(container, Dict):
        container.update({key: typed_like(example, item) for key, item in items.items()})
    for item in items if isinstance(container, List) else ():
        container.append(typed_like(example, item))


def rebuilt(sequence: Any, items: Sequence[object]) -> Any:
    """Return `items` in the class of `sequence`, which is a list, a tuple or a named tuple."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)
