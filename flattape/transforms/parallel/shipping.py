"""Sends functions, shards and outcomes between processes, with one copy of each object there.

The script's classes and functions travel whole. So a pickle names by number those that an earlier
one has carried, or a worker would have two classes that compare unequal.
"""

import io
import pickle
from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from flattape.introspect.objects import attributes_of

Content = TypeVar("Content")


class Shipped(Generic[Content]):
    """Wraps a value so that it is pickled once for all the shards, and not at all for threads.

    What it has in common with the value that it comes `after` is not sent again.
    """

    def __init__(self, content: Content, after: "Shipped[Any] | None" = None) -> None:
        self.content, self._after = content, after
        self.is_copy = False

    @cached_property
    def _packed(self) -> tuple[bytes, list[object]]:
        return packed(self.content, self._after.carried if self._after else [])

    @property
    def carried(self) -> list[object]:
        """The objects in this pickle and the earlier ones, in the same order in every process."""
        return self._packed[1]

    def __reduce__(self) -> tuple[object, ...]:
        pickled = self._packed[0]
        return (_copy_of, (pickled, self._after)) if self._after else (_known, (pickled,))


class ShippedShard(Shipped[object]):
    """A shard, which the executor pickles in its own way if it cannot travel whole."""

    def __reduce__(self) -> tuple[object, ...]:
        try:
            return super().__reduce__()
        except Exception:  # its classes may refer to a lock, say
            earlier = self._after.carried if self._after else []
            if any(isinstance(x, type) and x.__module__ == "__main__" for x in earlier):
                raise  # its classes would not be those of the function
        self._packed = b"", earlier
        return _copy_of, (packed(None, [])[0], self._after), {"content": self.content}


def _copy_of(pickled: bytes, after: Shipped[Any] | None = None) -> Shipped[object]:
    content, carried = unpacked(pickled, after.carried if after else [])
    copy = Shipped(content, after)
    copy.is_copy, copy._packed = True, (pickled, carried)
    return copy


@lru_cache(maxsize=8)
def _first_seen(pickled: bytes) -> tuple[Shipped[object], bytes]:
    shipped = _copy_of(pickled)
    return shipped, cloudpickle.dumps(shipped.content)


def _known(pickled: bytes) -> Shipped[object]:
    """Unpickle a function, or reuse the last copy with its twins and plans if no run changed it."""
    shipped, as_it_came = _first_seen(pickled)
    return shipped if cloudpickle.dumps(shipped.content) == as_it_came else _copy_of(pickled)


def packed(content: object, earlier: Sequence[object]) -> tuple[bytes, list[object]]:
    """Return a pickle for a process that has the `earlier` objects, and all that it then has."""
    file = io.BytesIO()
    pickler = _Pickler(file, earlier)
    pickler.dump(content)
    new = list(pickler.met.values())
    pickler.dump(new)  # only references, since the pickler remembers them
    return file.getvalue(), [*earlier, *new]


def unpacked(pickled: bytes, earlier: Sequence[object]) -> tuple[Any, list[object]]:
    """Return the content of what `packed` made, and the same list of objects as that did."""
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.earlier = earlier
    return unpickler.load(), [*earlier, *unpickler.load()]


class _Pickler(cloudpickle.Pickler):
    """Names earlier objects by number, and notes the others that have an identity."""

    def __init__(self, file: io.BytesIO, earlier: Sequence[object]) -> None:
        super().__init__(file)
        self._numbers = {id(item): number for number, item in enumerate(earlier)}
        self.met: dict[int, object] = {}

    def reducer_override(self, item: object) -> object:
        if item is _earlier or isinstance(item, np.ndarray | np.generic):
            return NotImplemented
        if id(item) in self._numbers:
            return _earlier, (self._numbers[id(item)],)
        self.met[id(item)] = item
        if isinstance(item, BaseException) and _has_own_parameters(type(item)):
            return _exception, (type(item), item.args, dict(attributes_of(item)))
        return super().reducer_override(item)


class _Unpickler(pickle.Unpickler):
    """Looks up the objects that a `_Pickler` named by number."""

    earlier: Sequence[object]

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return self.earlier.__getitem__ if found is _earlier else found


def _earlier(number: int) -> object:
    """Stand in a pickle for the look-up that an `_Unpickler` supplies."""
    raise pickle.UnpicklingError("Only `unpacked` can read this pickle.")


def _has_own_parameters(cls: type[BaseException]) -> bool:
    """Say whether pickle would call an exception's `__init__` with arguments that do not fit."""
    return type(cls.__init__) is FunctionType and cls.__reduce__ is BaseException.__reduce__


def _exception(
    cls: type[BaseException], args: tuple[object, ...], own: dict[str, object]
) -> object:
    error = cls.__new__(cls, *args)
    for name, value in own.items():
        object.__setattr__(error, name, value)
    return error
