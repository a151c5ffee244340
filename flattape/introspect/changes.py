"""Notices what a call has changed in the user's arrays, objects and globals, and undoes it."""

import math
from collections.abc import Container, Hashable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from flattape.introspect.objects import ObjectGraph
from flattape_kernels.cpu.blocks import same_bytes
from flattape_kernels.cpu.fingerprint import hash_of_bits

LARGE_ABOVE = 10_000  # entries
_SAMPLES = 256  # from the start of a large array, and about as many spread over it
_IN_PLACE_ABOVE = 1 << 16  # bytes, from which a kernel that copies nothing compares faster
_PIECE = 1 << 15  # entries that are copied at a time, where a hash cannot read them in place
_UNSET = object()

Key = TypeVar("Key", bound=Hashable)
Global = tuple[dict[str, object], str]  # a module's namespace, and a name in it


class LargeArrays(Enum):
    """The choice of how much to keep of an array that has more than `LARGE_ABOVE` entries."""

    WHOLE = auto()
    SAMPLED = auto()  # for a check that is repeated for each of many calls
    HASHED = auto()  # for a check that may not take the memory of a copy


def same_contents(array: np.ndarray, other: np.ndarray) -> bool:
    """Say whether two arrays agree in shape, dtype and every bit, whatever their layouts."""
    if array.shape != other.shape or array.dtype != other.dtype:
        return False
    if array.dtype.names:  # a copy leaves out the padding between fields
        return all(same_contents(array[name], other[name]) for name in array.dtype.names)
    if array.dtype.kind == "T":  # its bits say only where its strings lie
        return array.tolist() == other.tolist()
    is_dense = array.flags.carray and other.flags.carray and not array.dtype.hasobject
    if is_dense and array.nbytes > _IN_PLACE_ABOVE:
        return bool(same_bytes(array.reshape(-1).view(np.uint8), other.reshape(-1).view(np.uint8)))
    return array.tobytes() == other.tobytes()


@lru_cache(maxsize=64)
def _sampled_entries(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    size = math.prod(shape)
    return np.unravel_index(np.r_[:_SAMPLES, : size : size // (_SAMPLES + 1)], shape)


def _checksum(array: np.ndarray) -> np.ndarray:
    """Return a few numbers that change with an array's shape or with any of its entries."""
    if array.dtype.names:  # the padding between fields is no content
        return np.concatenate([_checksum(array[name]) for name in array.dtype.names])
    if array.dtype.kind == "T":
        return np.array([hash(tuple(array.flat))], np.int64).view(np.uint64)
    sums = [*array.shape, array.flags.f_contiguous]
    if array.flags.forc and array.flags.behaved and array.dtype == np.float64:
        sums.append(hash_of_bits(array.ravel("K").view(np.uint64)))
    else:
        flags: Any = ["external_loop", "buffered", "refs_ok", "zerosize_ok"]
        for piece in np.nditer(array, flags, buffersize=_PIECE):
            bits = bytearray(np.asarray(piece).tobytes())
            bits += bytes(-len(bits) % 8)
            sums.append(hash_of_bits(np.frombuffer(bits, np.uint64)))
    return np.array(sums, np.uint64)


class ArraySnapshot(Generic[Key]):
    """A copy of what some plain arrays hold now, to compare with later. Each goes by its key."""

    def __init__(
        self, arrays: Mapping[Key, np.ndarray], large: LargeArrays = LargeArrays.WHOLE
    ) -> None:
        self.arrays, self._large = arrays, large
        self._before = {key: self._compared_part(array).copy() for key, array in arrays.items()}

    def changed(self) -> list[Key]:
        """Return the keys of the arrays that have been written to since, with other bits."""
        return [key for key, array in self.arrays.items() if not self.matches(key, array)]

    def matches(self, key: Key, array: np.ndarray) -> bool:
        """Say whether `array` holds what the array of that key did."""
        return same_contents(self._compared_part(array), self._before[key])

    def undo(self, but: Container[Key] = ()) -> None:
        """Put the old contents back. The snapshot must have kept its arrays whole."""
        assert self._large is LargeArrays.WHOLE
        for key in self.changed():
            if key not in but:
                self.arrays[key][...] = self._before[key]

    def _compared_part(self, array: np.ndarray) -> np.ndarray:
        array = np.asarray(array)  # a subclass may copy and compare in its own way
        if array.size <= LARGE_ABOVE or self._large is LargeArrays.WHOLE:
            return array
        if self._large is LargeArrays.HASHED:
            return _checksum(array)
        return array[_sampled_entries(array.shape)]


class Change(NamedTuple):
    """An object that has changed, and its keys, attributes or positions that differ."""

    target: object
    names: set[object]  # empty for an array


class Snapshot:
    """A record of what some objects and globals refer to, and of the arrays within their reach."""

    def __init__(
        self, roots: Iterable[object], names: Iterable[Global] = (), limit: float = math.inf
    ) -> None:
        """With a `limit`, keep about so many objects, and no large array."""
        self._globals = [(space, name, space.get(name, _UNSET)) for space, name in names]
        self._graph = ObjectGraph([*roots, *(value for _, _, value in self._globals)], limit)
        self.objects = self._graph.objects.values()
        self.contents = ArraySnapshot(
            {
                key: leaf
                for key, leaf in self._graph.leaves.items()
                if type(leaf) is np.ndarray and leaf.flags.writeable and not leaf.dtype.hasobject
                if limit == math.inf or leaf.size <= LARGE_ABOVE
            }
        )

    def changed(self) -> list[Change]:
        """Return the objects, arrays and namespaces that have changed since the snapshot."""
        objects = self._graph.objects
        found = [Change(objects[key], names) for key, names in self._graph.changes().items()]
        found += [Change(objects[key], set()) for key in self.contents.changed()]
        return found + [
            Change(space, {name})
            for space, name, old in self._globals
            if space.get(name, _UNSET) is not old
        ]

    def undo(self, but: Container[int] = ()) -> None:
        """Put the objects, arrays and globals back as they were, `but` for some by their ids."""
        self._graph.undo(key for key in self._graph.changed() if key not in but)
        self.contents.undo(but)
        for space, name, old in self._globals:
            if old is _UNSET:
                space.pop(name, None)
            else:
                space[name] = old
