"""Turning the handles that a twin left in its arguments or exceptions back into values."""

import array
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
from numba.typed import Dict, List

from flattape.tape.recording import Recording


class Restorer:
    """Replaces the handles of one recording with their values, which may be outer words."""

    def __init__(self, recording: Recording, spared: Container[int] = ()) -> None:
        """`spared` holds the ids of arrays and lists to leave alone."""
        self._recording, self._spared = recording, spared
        self.found_any = False

    def restore(self, value: Any) -> Any:
        """Change mutable things in place, and return what to use in place of the others."""
        if isinstance(value, float):
            number, node = self._recording.open_word(value)
            self.found_any |= node != 0
            return number if node else value
        if isinstance(value, complex):
            return complex(self.restore(value.real), self.restore(value.imag))
        if isinstance(value, tuple):
            return rebuilt(value, [self.restore(item) for item in value])
        if isinstance(value, np.ndarray | np.void) and id(value) not in self._spared:
            self._restore_array(np.asarray(value))
        elif isinstance(value, memoryview | array.array):
            self._restore_array(np.asarray(memoryview(value)))
        elif isinstance(value, list | List | Dict) and id(value) not in self._spared:
            for key in list(value) if isinstance(value, Dict) else range(len(value)):
                item = value[key]
                restored = self.restore(item)
                if restored is not item:
                    value[key] = restored
        return value

    def _restore_array(self, array: np.ndarray) -> None:
        if array.dtype.names:
            for name in array.dtype.names:
                self._restore_array(array[name])
        elif array.dtype == np.complex128:
            self._restore_array(array.real)
            self._restore_array(array.imag)
        elif array.dtype == np.float64 and array.flags.writeable:
            values, _, active = self._recording.open(array)
            if active:
                array[...], self.found_any = values, True


def arrays_in_containers(value: Any, is_inside: bool = False) -> Iterator[np.ndarray]:
    """To be collected before a call, which may write to one and then take it out."""
    if isinstance(value, np.ndarray) and is_inside:
        yield value
    elif isinstance(value, tuple | list | List | Dict):
        for item in value.values() if isinstance(value, Dict) else value:
            if isinstance(item, float | int) and not isinstance(value, tuple):
                break  # all the items have one type
            yield from arrays_in_containers(item, is_inside or not isinstance(value, tuple))


def values_only(levels: list[Recording], words: Any) -> Any:
    for level in levels:
        words = Restorer(level).restore(words)
    return words


def snapshot(result: Any) -> Any:
    """`result` with its arrays copied, as they may be views of arguments yet to be restored."""
    if isinstance(result, tuple | list):
        return rebuilt(result, [snapshot(item) for item in result])
    return result.copy(order="K") if isinstance(result, np.ndarray) else result


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)
