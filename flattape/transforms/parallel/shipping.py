"""Sending functions to other processes, lambdas and closures too."""

import pickle
from functools import cached_property, lru_cache
from typing import Any

import cloudpickle


class Shipped:
    """It is pickled once for all the shards, and not at all for threads."""

    def __init__(self, content: Any, is_code: bool = False) -> None:
        self.content, self._is_code = content, is_code

    @cached_property
    def pickled(self) -> bytes:
        return cloudpickle.dumps(self.content)

    def __reduce__(self) -> Any:
        return _known if self._is_code else _unpacked, (self.pickled,)


def _unpacked(pickled: bytes) -> Shipped:
    return Shipped(pickle.loads(pickled))


@lru_cache(maxsize=8)
def _first_seen(pickled: bytes) -> tuple[Shipped, bytes]:
    shipped = _unpacked(pickled)
    return shipped, shipped.pickled


def _known(pickled: bytes) -> Shipped:
    """A function that comes again finds its twins and plans, unless a run has changed it."""
    shipped, as_it_came = _first_seen(pickled)
    return shipped if cloudpickle.dumps(shipped.content) == as_it_came else _unpacked(pickled)
