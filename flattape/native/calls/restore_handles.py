"""Turns the handles that a twin left in its arguments or exceptions back into values."""

import array
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from flattape.native.calls.containers import Held, is_container
from flattape.native.calls.typed_trees import rebuilt, untyped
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
