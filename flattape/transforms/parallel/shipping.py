"""Sends functions to other processes, lambdas and closures too."""

import pickle
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

import cloudpickle

Content = TypeVar("Content")


class Shipped(Generic[Content]):
    """Wraps a value so that it is pickled once for all the shards, and not at all for threads."""

    def __init__(self, content: Content, is_code: bool = False) -> None:
        self.content, self._is_code = content, is_code

    @cached_property
    def pickled(self) -> bytes:
        return cloudpickle.dumps(self.content)

    def __reduce__(self) -> tuple[object, ...]:
        return _known if self._is_code else _unpacked, (self.pickled,)


def _unpacked(pickled: bytes) -> Shipped[object]:
    return Shipped(pickle.loads(pickled))


@lru_cache(maxsize=8)
def _first_seen(pickled: bytes) -> tuple[Shipped[object], bytes]:
    shipped = _unpacked(pickled)
    return shipped, shipped.pickled


def _known(pickled: bytes) -> Shipped[object]:
    """Unpickle a function, or reuse the last copy with its twins and plans if no run changed it."""
    shipped, as_it_came = _first_seen(pickled)
    return shipped if cloudpickle.dumps(shipped.content) == as_it_came else _unpacked(pickled)
