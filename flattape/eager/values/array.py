"""Defines `Array`, the traced array, which wraps an ndarray of words.

A fresh result is a run of consecutive nodes. Its words are only written out when something needs
them (a view, a write, a move), so a chain of elementwise operations reads values in place.
"""

from collections.abc import Callable, Iterator
from sys import _getframe
from typing import TYPE_CHECKING, Any, final, overload
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.stand_in import (
    Index,
    Order,
    Real,
    RealArray,
    RealScalar,
    Shape,
    ShapeLike,
)
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import (
    COMPARISONS,
    OPERATOR_UFUNCS,
    Var,
    scalar_from_word,
    through_ufunc,
    var_at,
)
from flattape.native.calls.intercept import TYPEOF, class_for_numba
from flattape.tape.recording import Recording
from flattape.tape.words import run_of_handles

if TYPE_CHECKING:
    from numpy._core.multiarray import flagsobj

_INTEGERS = (int, np.int64)
SET_ITEM = "set item"  # the key of the rule for `array[key] = value`
SET_FLAT = "set flat"  # and for `array.flat[key] = value`


@final
class Array(Traced):
    """A traced float64 array. Any of its entries may be a plain number."""

    __slots__ = ("_run_length", "_shape", "_words", "start", "was_stored_to")
    was_stored_to: bool  # only set by a store, which may since have been undone
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        recording: Recording,
        words: np.ndarray | None,
        start: int = 0,
        shape: Shape = (),
    ) -> None:
        """Wrap `words` or, if they are None, the nodes from `start` on, in C order."""
        self.recording = recording
        self._words = words
        self.start = start  # 0 once there are words, which may then change
        self._shape = shape if words is None else words.shape
        self._run_length = shape[0] if len(shape) == 1 else 0  # of a flat run without words

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return class_for_numba(np.ndarray) if _getframe(1).f_code is TYPEOF else np.ndarray

    @property
    def words(self) -> np.ndarray:
        """Return the array of words, and write them out first if this is still a run."""
        if not self.recording.flush_at:
            self.recording.check_live()
        if self._words is None:
            run = run_of_handles(self.recording.tag + self.start, self.size)
            self._words, self.start, self._run_length = run.reshape(self._shape), 0, 0
        return self._words

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        self._words = self.words.reshape(shape, copy=False)
        self._shape = self._words.shape

    @property
    def strides(self) -> Shape:
        return self.words.strides

    @property
    def base(self) -> "Array | None":
        base = self.words.base
        owns_memory = type(base) is not np.ndarray or base.dtype != np.float64
        return None if owns_memory else Array(self.recording, base)

    @property
    def flat(self) -> "Flat":
        return Flat(self)

    @flat.setter
    def flat(self, value: ArrayLike) -> None:
        self[...] = np.resize(value, self._shape)

    @property
    def flags(self) -> "flagsobj":
        return self.words.flags

    def plain(self) -> np.ndarray:
        self.recording.flush()
        if self.start:
            run = self.recording.storage.values[self.start : self.start + self.size]
            values = run.reshape(self._shape).copy()
        else:
            values = self.recording.open(self.words)[0]
        for outer in self.recording.levels()[1:]:
            values = outer.open(values)[0]
        return values if self.start else in_order_of(self.words, values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Return a snapshot of a passive array. NumPy would give a view, so writes must fail."""
        array = super().__array__(dtype, copy)
        if not copy and array.dtype == np.float64:
            alive = [pair for pair in self.recording.snapshots if pair[0]() is not None]
            owner = array if array.base is None else array.base
            self.recording.snapshots = (*alive, (ref(owner), self.words))
        return array

    def check_no_snapshot(self) -> None:
        """Raise if a live snapshot of this memory would miss a write to it."""
        for snapshot, words in self.recording.snapshots:
            if snapshot() is not None and np.may_share_memory(words, self.words):
                cause = "This write would not reach a plain array made earlier from this one."
                self.lose(cause, "Leave out np.asarray, or make a copy with np.array.")

    def nodes(self) -> np.ndarray:
        """Return each entry's node, or 0. Unlike the other methods, this works on an ended tape."""
        if self._words is None:
            return np.arange(self.start, self.start + self.size).reshape(self._shape)
        offsets = self._words.view(np.int64) - self.recording.tag
        return np.where((offsets > 0) & (offsets < self.recording.n_nodes), offsets, 0)

    def is_active(self) -> bool:
        return any(level.open(self.words)[2] for level in self.recording.levels())

    def copy(self, order: Order = "C") -> "Array":
        if self.start and order != "F":
            self.recording.check_live()
            return Array(self.recording, None, self.start, self._shape)
        return Array(self.recording, self.words.copy(order))

    def view(
        self, dtype: DTypeLike = np.float64, type: "type[np.ndarray] | None" = None
    ) -> "Array":
        cls: Any
        for cls in (dtype, type):
            if cls is not np.ndarray and np.ndarray in getattr(cls, "__mro__", ()):
                self.lack_rule(f"a view as {cls.__name__}", "Use ordinary arrays.")
        if dtype is not np.ndarray and np.dtype(dtype) != np.float64:
            self.lack_rule(f"a view of its bits as {np.dtype(dtype)}")
        return Array(self.recording, self.words.view())

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: object) -> None:
        self[...] = dispatch(np.sort, (self, axis), options)

    def partition(self, kth: ArrayLike, axis: int = -1, **options: object) -> None:
        self[...] = dispatch(np.partition, (self, kth, axis), options)

    def setflags(self, *args: bool | None, **kwargs: bool | None) -> None:
        self.words.setflags(*args, **kwargs)

    def item(self, *index: Any) -> float | Var:
        return scalar_from_word(self.recording, self.words.item(*index)).item()

    def tolist(self) -> list[Any] | float | Var:
        return [row.tolist() for row in self] if self._shape else self.item()

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of unsized object")
        return self._shape[0]

    def __iter__(self) -> Iterator["Var | Array | np.float64"]:
        if not self._shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(self._shape[0]))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, key: Any) -> Any:
        recording = self.recording
        if type(key) is int and 0 <= key < self._run_length and recording.flush_at:
            if recording.outer is not None:
                return var_at(recording, self.start + key)
            var = Var()  # var_at, inline: scalar loops spend much of their time here
            var.recording = recording
            var.node = node = self.start + key
            var.primal = recording.storage.values[node]
            return var
        if type(key) in _INTEGERS and -self._run_length <= key < self._run_length:
            recording.check_live()
            return var_at(recording, self.start + int(key) % self._run_length)
        return wrap(recording, self.words[key])

    def __setitem__(self, key: Index, value: ArrayLike) -> None:
        dispatch(SET_ITEM, (self, key, value), {})

    def __repr__(self) -> str:
        if not self.recording.flush_at:
            return f"Array(shape={self._shape}, tape ended)"
        return f"Array({np.array2string(self.plain(), separator=', ', prefix='Array(')})"


class Flat:
    """The iterator that `Array.flat` returns, which also indexes the entries in C order."""

    def __init__(self, array: Array) -> None:
        self._array, self.index = array, 0

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> RealScalar:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index % max(len(self), 1), self._array.shape)))

    def copy(self) -> Array:
        return self[:]

    def __len__(self) -> int:
        return self._array.size

    def __getitem__(self, key: Any) -> Any:
        return wrap(self._array.recording, self._array.words.flat[key])

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        if type(key) in _INTEGERS:
            self._array[np.unravel_index(range(len(self))[key], self._array.shape)] = value
        else:
            dispatch(SET_FLAT, (self._array, key, value), {})


@overload
def wrap(recording: Recording, words: np.ndarray) -> Array: ...
@overload
def wrap(recording: Recording | None, words: np.ndarray) -> RealArray: ...
@overload
def wrap(recording: Recording | None, words: float) -> RealScalar: ...
def wrap(recording: Recording | None, words: Any) -> Real:
    """Return what words of `recording` stand for: an `Array`, a `Var`, or something plain."""
    if type(words) is not np.ndarray:
        return scalar_from_word(recording, words)
    return words if recording is None else Array(recording, words)


def _reflected(call: Callable[..., object]) -> Callable[[Array, object], object]:
    return lambda self, other: call(other, self)


def _in_place(ufunc: Callable[..., object]) -> Callable[[Array, object], Array]:
    return lambda self, other: dispatch(ufunc, (self, other), {"out": (self,)})


for _name, _ufunc in (OPERATOR_UFUNCS | COMPARISONS | {"matmul": np.matmul}).items():
    setattr(Array, f"__{_name}__", through_ufunc(_ufunc))
    if _name not in COMPARISONS and _name not in ("neg", "pos", "abs"):
        setattr(Array, f"__r{_name}__", _reflected(through_ufunc(_ufunc)))
        setattr(Array, f"__i{_name}__", _in_place(_ufunc))
