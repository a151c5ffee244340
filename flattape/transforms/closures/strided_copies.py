"""Copies arrays so that they keep their strides, and overlap just as the originals do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided


def overlapping(arrays: Sequence[np.ndarray]) -> list[tuple[int, int, list[int]]]:
    """Return the ranges of memory that `arrays` span, each with the positions of those in it."""
    groups: list[tuple[int, int, list[int]]] = []
    for (low, high), i in sorted((byte_bounds(array), i) for i, array in enumerate(arrays)):
        if groups and low < groups[-1][1] and high > low:
            start, end, members = groups.pop()
            members.append(i)
            groups.append((start, max(end, high), members))
        else:
            groups.append((low, high, [i]))
    return groups


class Geometry:
    """The shapes, strides and overlaps of some arrays, without their contents."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._forms = [(x.shape, x.dtype, x.strides, x.flags.writeable) for x in arrays]
        if all(x.flags.owndata for x in arrays) and len(set(map(id, arrays))) == len(arrays):
            self._groups = [(x.nbytes, {i: 0}) for i, x in enumerate(arrays)]  # the usual case
        else:
            self._groups = [
                (high - low, {i: _address(arrays[i]) - low for i in members})
                for low, high, members in overlapping(arrays)
            ]

    def filled(self, contents: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Make such arrays with these `contents`. What was one array twice is one array again."""
        arrays: list[Any] = [None] * len(contents)
        for size, offsets in self._groups:
            memory, views = np.empty(-(-size // 8)), dict[object, np.ndarray]()
            for i, offset in offsets.items():
                shape, dtype, strides, is_writeable = form = self._forms[i]
                if (form, offset) not in views:
                    view = views[form, offset] = (
                        np.empty(shape, dtype)  # raw memory cannot hold references
                        if dtype.hasobject
                        else np.ndarray(shape, dtype, memory, offset, strides)
                    )
                    view[...], view.flags.writeable = contents[i], is_writeable
                arrays[i] = views[form, offset]
        return arrays


def moved(view: np.ndarray, copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return the view of `original` that lies in it as `view` lies in its `copy`."""
    offset = _address(view) - _address(copy)
    if (offset, view.shape, view.strides) == (0, copy.shape, copy.strides):
        return original
    start = as_strided(original, (2,), (offset,))[1:]
    return as_strided(start, view.shape, view.strides, writeable=view.flags.writeable)


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
