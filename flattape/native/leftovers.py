"""Turning the handles that a twin left in its arguments or exceptions back into values."""

from collections.abc import Container
from typing import Any

import numpy as np
from numba.typed import Dict, List

from flattape.tape.recording import Recording


class Restorer:
    """Replaces the handles of one recording with their values, which may be outer words."""

    def __init__(self, recording: Recording, spared: Container[int] = ()) -> None:
        """`spared` holds the ids of arrays to leave alone."""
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
        elif isinstance(value, list | List | Dict):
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
