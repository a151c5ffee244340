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
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self.content)

    def __reduce__(self) -> Any:
        return _known if self._is_code else _unpacked, (self._pickled,)


def _unpacked(pickled: bytes) -> Shipped:
    return Shipped(pickle.loads(pickled))


# A function that comes again finds its twins and plans.
_known = lru_cache(maxsize=8)(_unpacked)
_known.__qualname__ = "_known"
