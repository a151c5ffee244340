"""Defines `Symbol`, the base of `Scalar` and `Tensor`, and the table of the rules for them.

A symbol has no value until Python needs one, and what Python then learns becomes a guard.
"""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.values.stand_in import SAME_AS_FUNCTION, Order, Real, Shape, ShapeLike, StandIn
from flattape.registry import Table, Upcall
from flattape.replay.graph.graph import PlainValue
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.forms import NUMBERS
from flattape.replay.symbols.trace import Trace

if TYPE_CHECKING:
    from flattape.replay.symbols.tensor import Tensor

Function = Callable[..., object]
Args = tuple[object, ...]
Kwargs = dict[str, object]

RULES: Table[Function | str, Callable[..., Any]] = Table()  # each may decline with NotImplemented
dispatch: Upcall[Callable[[Function, Args, Kwargs], Any]] = Upcall("dispatch")
OPERANDS = {*NUMBERS, np.ndarray, list, tuple, range, complex}
rule = RULES.register


def apply(function: Function, /, *args: object, **kwargs: object) -> Any:
    """Call one of NumPy's or SciPy's functions on any mix of symbols and plain values."""
    return dispatch.call(function, args, kwargs)


class Symbol(StandIn):
    """Stands in for a number or an array while `jit` traces a function."""

    __slots__ = ("owner",)
    owner: Trace
    dtype: np.dtype
    shape: Shape

    def words(self) -> np.ndarray:
        """Return the word of each entry, in an array of the symbol's shape."""
        raise NotImplementedError

    def is_constant(self) -> bool:
        """Say whether no input can change the value."""
        raise NotImplementedError

    def peek(self) -> PlainValue:
        """Return the value in this call, with no guard."""
        raise NotImplementedError

    def concrete(self) -> PlainValue:
        """Return the value, with a guard that every replay has it too. It has no derivative."""
        raise NotImplementedError

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        return dispatch.call(
            ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs
        )

    def __array_function__(
        self, function: Function, types: Collection[type], args: Args, kwargs: Kwargs
    ) -> object:
        return dispatch.call(function, args, kwargs)

    def _exactly(self) -> Any:
        """Return the guarded value for untraced code. Refuse floats, whose derivative it drops."""
        if self.dtype.kind == "f" and not self.is_constant():
            raise Unreplayable("A traced value reached code that cannot be traced.")
        return self.concrete()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.array(self._exactly(), dtype)
        array.flags.writeable = bool(copy)  # a write would not reach the symbol
        return array

    def __float__(self) -> float:
        return float(self._exactly())

    def __complex__(self) -> complex:
        return complex(self._exactly())

    def __index__(self) -> int:
        return self._exactly().__index__()

    def __int__(self) -> int:
        return int((apply(np.trunc, self) if self.dtype.kind == "f" else self).concrete())

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __str__(self) -> str:
        return str(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise Unreplayable("A traced value was pickled.")

    def __copy__(self) -> Real:
        return np.copy(self) if self.__class__ is np.ndarray else self

    def __deepcopy__(self, memo: dict[int, object]) -> Real:
        return self.__copy__()

    def copy(self, order: Order = "C") -> Self:
        return apply(np.copy, self, order) if self.__class__ is np.ndarray else self

    def astype(self, dtype: DTypeLike, order: Order = "K", *, copy: bool = True) -> Any:
        cast = apply(np.astype, self, dtype, copy=False)
        return cast.copy(order) if (copy and cast is self) or order != "K" else cast

    def reshape(self, *shape: ShapeLike, **options: object) -> Any:
        return apply(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: ShapeLike | None) -> Self:
        return apply(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Order = "C") -> "Tensor":
        return apply(np.ravel, self, order).copy()

    def clip(
        self, min: ArrayLike | None = None, max: ArrayLike | None = None, **options: object
    ) -> "Symbol":
        return apply(np.clip, self, min, max, **options)

    imag = property(lambda self: apply(np.imag, self))
    T = property(transpose)
    mT = property(lambda self: apply(np.matrix_transpose, self))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.dtype.itemsize * self.size)


def _method(function: Function) -> Function:
    return lambda *args, **kwargs: dispatch.call(function, args, kwargs)


for _name in SAME_AS_FUNCTION.split():
    setattr(Symbol, _name, _method(getattr(np, _name)))

OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
    "mod": np.remainder,
    "floordiv": np.floor_divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "matmul": np.matmul,
}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
