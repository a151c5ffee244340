"""What `Scalar` and `Tensor` share. These *symbols* stand in for values while a function is traced.

A symbol has no value until Python needs one, and what Python then learns becomes a guard.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.stand_in import SAME_AS_FUNCTION, StandIn
from flattape.registry import Table, Upcall
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.forms import NUMBERS
from flattape.replay.symbols.trace import Trace

RULES: Table[Any, Callable[..., Any]] = Table()  # each may decline, by returning NotImplemented
dispatch: Upcall[Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]] = Upcall("dispatch")
OPERANDS = {*NUMBERS, np.ndarray, list, tuple, range, complex}
rule = RULES.register


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of NumPy's or SciPy's functions, of any mix of symbols and plain values."""
    return dispatch.call(function, args, kwargs)


class Symbol(StandIn):
    __slots__ = ("owner",)
    owner: Trace
    dtype: np.dtype
    shape: tuple[int, ...]

    def words(self) -> np.ndarray:
        raise NotImplementedError

    def is_constant(self) -> bool:
        raise NotImplementedError

    def peek(self) -> Any:
        """The value in this call, with no guard."""
        raise NotImplementedError

    def concrete(self) -> Any:
        """The value, which every replay must have too. It has no derivative."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call(
            ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call(function, args, kwargs)

    def _exactly(self) -> Any:
        """For code that is not traced, and could drop a derivative."""
        if self.dtype.kind == "f" and not self.is_constant():
            raise Unreplayable("A traced value reached code that cannot be traced.")
        return self.concrete()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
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

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Unreplayable("A traced value was pickled.")

    def __copy__(self) -> Any:
        return np.copy(self) if self.__class__ is np.ndarray else self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def copy(self, order: Any = "C") -> Any:
        return apply(np.copy, self, order) if self.__class__ is np.ndarray else self

    def astype(self, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
        cast = apply(np.astype, self, dtype, copy=False)
        return cast.copy(order) if (copy and cast is self) or order != "K" else cast

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return apply(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return apply(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return apply(np.ravel, self, order).copy()

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return apply(np.clip, self, min, max, **options)

    imag = property(lambda self: apply(np.imag, self))
    T = property(transpose)
    mT = property(lambda self: apply(np.matrix_transpose, self))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.dtype.itemsize * self.size)


def _method(function: Any) -> Callable[..., Any]:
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
