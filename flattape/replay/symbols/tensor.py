"""Defines `Tensor`, the symbol for an array: an ndarray of the words of its entries.

So views, writes and joins are NumPy's own, and add nothing to the trace. While a function is traced
all its arrays are tensors, constant ones too. The words are only written out when they are needed.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, final

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.layout import in_order_of
from flattape.eager.values.stand_in import Index, Shape
from flattape.eager.values.var import COMPARISONS
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.symbols.forms import FLOAT64, is_exact
from flattape.replay.symbols.scalar import Scalar, scalar
from flattape.replay.symbols.symbol import (
    OPERANDS,
    OPERATORS,
    RULES,
    UNARY,
    Symbol,
    apply,
    dispatch,
)
from flattape.replay.symbols.trace import NODE, Trace
from flattape_kernels.cpu.replay import graph as g

next_serial = itertools.count().__next__
GET_ITEM, SET_ITEM = "get item", "set item"  # the keys of the rules for all but the simplest


class Memory:
    """Holds what a tensor shares with its views: their words, and whether they may be written."""

    __slots__ = (
        "constant",
        "is_frozen",
        "is_written",
        "n_sections",
        "on_write",
        "serial",
        "size",
        "start",
        "words",
    )

    def __init__(self, start: int | None, size: int) -> None:
        self.start, self.size = start, size  # while no write has broken the run of words
        self.words: np.ndarray | None = None
        self.constant: np.ndarray | None = None  # values that are not in the pool yet
        self.serial = next_serial()
        self.is_written = False
        self.n_sections = 0  # of the transforms that are running on copies of it
        self.is_frozen = False  # if it has an alias that would not see a write
        self.on_write: Callable[[], None] | None = None


@final
class Tensor(Symbol):
    """An array of words of a trace, which poses as an ndarray of `dtype`."""

    __slots__ = ("_offset", "_words", "dtype", "memory", "shape")
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        trace: Trace,
        memory: Memory,
        dtype: np.dtype,
        shape: Shape,
        place: np.ndarray | int = 0,
    ) -> None:
        """Wrap `place`: the words, or the offset in `memory` from which they lie in C order."""
        self.owner, self.memory, self.dtype, self.shape = trace, memory, dtype, shape
        self._words: Any
        self._words, self._offset = (None, place) if isinstance(place, int) else (place, 0)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def words(self) -> np.ndarray:
        if self._words is None:
            memory, start = self.memory, self._start()
            if memory.words is None:
                memory.words = np.arange(start, start + memory.size)
            self._words = memory.words[self._offset : self._offset + self.size].reshape(self.shape)
        return self._words

    def _start(self) -> Any:
        """Pool a pending constant, and return the memory's first word, or None if it is no run."""
        memory = self.memory
        if memory.constant is not None:
            values, memory.constant = memory.constant, None
            if values.size and values.tobytes() == values.flat[0].tobytes() * values.size:
                memory.words = np.full(values.size, self.owner.number(float(values.flat[0])))
            else:
                memory.start = self.owner.store.append(values)
        return memory.start

    def run(self) -> int | None:
        """Return the first word if the entries are known to be consecutive in C order, or None."""
        start = self._start()
        if start is None:
            return None
        if self._words is None:
            return start + self._offset
        return self._words.item(0) if self._words.flags.c_contiguous else None

    def is_in_c_order(self) -> bool:
        return self._words is None or self._words.flags.c_contiguous

    def is_constant(self) -> bool:
        memory = self.memory
        if memory.start is not None and memory.size:
            return memory.start < NODE or 0 in self.shape
        if memory.constant is not None or 0 in self.shape:
            return True
        return self.words().item(0) < NODE and self.words().max() < NODE

    def peek(self) -> np.ndarray:
        if self.memory.constant is not None:
            return self.memory.constant.copy()
        values = self.owner.values(self.words()).astype(self.dtype, copy=False)
        return in_order_of(self.words(), values)

    def concrete(self) -> np.ndarray:
        values, trace, size = self.peek(), self.owner, self.size
        if not self.is_constant():
            trace.decisions.append((traced_line(), hash(values.tobytes())))
            expected = trace.store.append(values)
            edges = trace.view(self.words()), size, expected, size
            trace.require_zero(trace.add(g.NOT_EQUAL, size, edges, trace.marked()), size)
        return values

    def viewing(self, words: np.ndarray | np.integer | int) -> Any:
        """Return the symbol for what NumPy has made of `self.words()`: a view, copy or entry."""
        if type(words) is not np.ndarray:
            return scalar(self.owner, int(words), self.dtype.type)
        if np.may_share_memory(words, self.words()):
            return Tensor(self.owner, self.memory, self.dtype, words.shape, words)
        return from_words(self.owner, words, self.dtype)

    def writable_words(self) -> np.ndarray:
        """Return the words for a write, or give up the trace if an alias would not see it."""
        words, memory = self.words(), self.memory
        if memory.serial < self.owner.first_writable:
            raise Unreplayable("The lanes of a vmap write to one array.")
        if memory.is_frozen or memory.n_sections:
            raise Unreplayable("It writes to an array that is read-only or has an alias.")
        if memory.on_write is not None:
            memory.on_write()
        memory.start, memory.is_written = None, True
        return words

    def __getitem__(self, key: Index) -> Any:
        if type(key) is int and self.shape and 0 <= key < self.shape[0]:
            start, shape = self.memory.start, self.shape
            if self._words is not None or start is None:
                if len(shape) == 1:
                    return scalar(self.owner, self.words().item(key), self.dtype.type)
            elif len(shape) == 1:
                return scalar(self.owner, start + self._offset + key, self.dtype.type)
            else:
                offset = self._offset + key * math.prod(shape[1:])
                return Tensor(self.owner, self.memory, self.dtype, shape[1:], offset)
        elif type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is int:
            return self.viewing(self.words()[key])
        return RULES[GET_ITEM](self, key)

    def __setitem__(self, key: Index, value: Any) -> None:
        is_usual = type(value) is Scalar and self.dtype is FLOAT64
        if is_usual and type(key) is int:
            self.writable_words()[key] = value.word
        else:
            RULES[SET_ITEM](self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __bool__(self) -> bool:
        return bool(self.item()) if self.size == 1 else bool(np.zeros(self.shape))

    def item(self, *index: SupportsIndex) -> Scalar | float:
        return self.viewing(self.words().item(*index)).item()

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.shape else self.item()

    def view(self) -> "Tensor":
        return self.viewing(self.words().view())

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)

    @property
    def flat(self) -> "Tensor":
        if not self.is_in_c_order():
            raise Unreplayable("It uses .flat of an array that is not contiguous.")
        return self.reshape(-1)


def from_run(trace: Trace, word: int, dtype: np.dtype, shape: Shape) -> Tensor:
    return Tensor(trace, Memory(word, math.prod(shape)), dtype, shape)


def from_words(trace: Trace, words: np.ndarray, dtype: np.dtype) -> Tensor:
    return Tensor(trace, Memory(None, words.size), dtype, words.shape, words)


def from_values(trace: Trace, values: np.ndarray) -> Tensor:
    """Return a constant tensor, which takes over `values`."""
    if not is_exact(values):
        raise Unreplayable("It works with integers of more than 53 bits.")
    memory = Memory(None, values.size)
    memory.constant, memory.is_frozen = values, not values.flags.writeable
    return laid_out_like(values, Tensor(trace, memory, values.dtype, values.shape))


def laid_out_like(template: np.ndarray, tensor: Tensor) -> Tensor:
    """Return `tensor` with the memory layout of `template`.

    The layout decides whether `ravel` gives a view, and so whether a write is seen.
    """
    if template.ndim < 2 or template.flags.c_contiguous:
        return tensor
    laid_out = from_words(tensor.owner, in_order_of(template, tensor.words()), tensor.dtype)
    laid_out.memory.is_frozen = tensor.memory.is_frozen
    return laid_out


def _operator(ufunc: np.ufunc, is_reflected: bool) -> Callable[[Tensor, object], object]:
    def method(self: Tensor, other: object) -> object:
        if type(other) not in OPERANDS:
            if ufunc in (np.equal, np.not_equal):
                raise Unreplayable("An array was compared with an object that is not a number.")
            return NotImplemented
        return dispatch.call(ufunc, (other, self) if is_reflected else (self, other), {})

    return method


def _in_place(ufunc: np.ufunc) -> Callable[[Tensor, object], Tensor]:
    return lambda self, other: apply(ufunc, self, other, out=self)


for _name, _ufunc in (OPERATORS | COMPARISONS).items():
    setattr(Tensor, f"__{_name}__", _operator(_ufunc, False))
    if _name in OPERATORS:
        setattr(Tensor, f"__r{_name}__", _operator(_ufunc, True))
        setattr(Tensor, f"__i{_name}__", _in_place(_ufunc))
for _name, _ufunc in UNARY.items():
    setattr(Tensor, f"__{_name}__", lambda self, ufunc=_ufunc: apply(ufunc, self))
