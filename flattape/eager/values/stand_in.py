"""Defines `StandIn`, the base of traced values and `jit`'s symbols, and the types that rules use.

A rule takes the user's arguments as NumPy's `ArrayLike`, and converts them to `Real`. To mypy, all
of NumPy's functions return ndarrays; annotate a result that may be traced as `RealArray` even so.
"""

import math
from collections.abc import Sequence
from types import EllipsisType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int] | np.ndarray  # a shape, or a list of axes, as the user gives it
Axis = int | tuple[int, ...] | None  # the `axis` argument of a reduction
Order = Literal["K", "A", "C", "F"] | None
Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

# The methods that take the same arguments as NumPy's function of that name.
SAME_AS_FUNCTION = (
    "all any argmax argmin argpartition argsort cumprod cumsum diagonal dot max mean min nonzero "
    "prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


class StandIn:
    """An object that stands in for a real number or an array, and has ndarray's interface."""

    __slots__ = ()
    device = "cpu"
    __array_priority__ = 2000.0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return np

    def __divmod__(self, other: ArrayLike) -> tuple[object, object]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[object, object]:
        return other // self, other % self

    def conj(self) -> Self:
        return self

    conjugate = conj
    real = property(conj)

    if TYPE_CHECKING:
        # Subclasses supply all these, many by `setattr`. As in NumPy's stubs, a result is `Any`
        # where the arguments decide whether it is a number or an array.
        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> np.dtype: ...
        @property
        def T(self) -> "StandIn": ...
        @property
        def mT(self) -> "StandIn": ...

        def __array__(
            self, dtype: DTypeLike | None = ..., copy: bool | None = ...
        ) -> np.ndarray: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def __getitem__(self, key: "Index") -> Any: ...
        def item(self) -> "RealScalar": ...
        def tolist(self) -> Any: ...
        def copy(self, order: Order = ...) -> "StandIn": ...
        def astype(self, dtype: DTypeLike, order: Order = ..., *, copy: bool = ...) -> Any: ...
        def reshape(self, *shape: ShapeLike) -> "StandIn": ...
        def transpose(self, *axes: ShapeLike) -> "StandIn": ...

        # The stand-in for a number lacks these three, and sets the first to None.
        __iter__: Any

        def __len__(self) -> int: ...
        def __setitem__(self, key: "Index", value: ArrayLike) -> None: ...

        def __neg__(self) -> "StandIn": ...
        def __add__(self, other: ArrayLike) -> "StandIn": ...
        def __floordiv__(self, other: ArrayLike) -> "Real": ...
        def __lt__(self, other: ArrayLike) -> Any: ...
        def __eq__(self, other: object) -> Any: ...
        def ravel(self, *args: object, **kwargs: object) -> "StandIn": ...
        def sum(self, *args: object, **kwargs: object) -> Any: ...

        __pos__ = __abs__ = __neg__
        __sub__ = __mul__ = __truediv__ = __pow__ = __mod__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmod__ = __rmatmul__ = __add__
        __rfloordiv__ = __floordiv__
        __le__ = __gt__ = __ge__ = __lt__
        __ne__ = __eq__
        cumprod = cumsum = diagonal = repeat = squeeze = swapaxes = ravel
        all = any = argmax = argmin = argpartition = argsort = dot = max = mean = min = sum
        nonzero = prod = put = round = searchsorted = std = take = trace = var = sum


Real = StandIn | float | np.ndarray  # a number or an array, plain or traced
# Its two halves. mypy cannot tell the stand-in for a number from that for an array.
RealScalar = StandIn | float
RealArray = StandIn | np.ndarray

Words = float | np.ndarray  # may hold handles: see `flattape.tape.words`


class _ArrayWithAxes(Protocol):
    def __len__(self) -> int: ...
    def __array__(self) -> np.ndarray: ...


# An `ArrayLike` that is not a number, such as a list or a DataFrame. It converts to a `RealArray`.
ArrayOperand = RealArray | Sequence[Any] | _ArrayWithAxes

_AxisIndex = SupportsIndex | slice | EllipsisType | RealArray | np.bool_ | Sequence[Any] | None
Index = _AxisIndex | tuple[_AxisIndex, ...]  # the `key` of `array[key]`
