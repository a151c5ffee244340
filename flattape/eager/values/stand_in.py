"""The part of ndarray's interface that is the same for traced values and for `jit`'s symbols."""

import math
from typing import Any

import numpy as np

# The methods that take the same arguments as NumPy's function of that name.
SAME_AS_FUNCTION = (
    "all any argmax argmin argpartition argsort cumprod cumsum diagonal dot max mean min nonzero "
    "prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


class StandIn:
    """It stands in for a real number or an array of them."""

    __slots__ = ()
    device = "cpu"
    __array_priority__ = 2000.0

    @property
    def ndim(self: Any) -> int:
        return len(self.shape)

    @property
    def size(self: Any) -> int:
        return math.prod(self.shape)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def conj(self) -> Any:
        return self

    conjugate = conj
    real = property(conj)
