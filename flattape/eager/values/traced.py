"""Defines what `Var` and `Array` share: NumPy's protocols, and the conversions that must fail."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.values.callers import note_if_unlifted
from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.noticing import for_text
from flattape.eager.values.stand_in import (
    SAME_AS_FUNCTION,
    Order,
    Real,
    RealArray,
    Shape,
    ShapeLike,
    StandIn,
)
from flattape.errors import ON_PURPOSE, LostDerivativeError, NoRuleError, describe
from flattape.native.calls.call import DUFunc
from flattape.ops.op import PlainReal
from flattape.tape.recording import Recording

COMPILED_CODE = (
    "Give compiled code a derivative with custom_vjp, write it with @njit, or estimate one with "
    "by_differences. For SciPy's root finders and ODE solvers, use flattape's root and odeint."
)

LABELLED = "labelled"  # the key of the rule for a ufunc of a traced value and a pandas object
NUMBA_UFUNC = "numba ufunc"  # and for a call of one that @vectorize made


def has_labels(operand: object) -> bool:
    """Say whether `operand` is a pandas object or a `Labelled`, without importing pandas."""
    return not isinstance(operand, Traced | float | int | np.ndarray) and hasattr(operand, "iloc")


class Traced(StandIn):
    """A value on a tape. `isinstance` also sees it as the plain type that it stands in for."""

    __slots__ = ("recording",)
    recording: Recording
    dtype = np.dtype(np.float64)
    itemsize = 8
    # This and `__array_priority__` make pandas leave operators and ufuncs to us.
    __pandas_priority__ = 5000

    @property
    def shape(self) -> Shape:
        return ()

    def plain(self) -> PlainReal:
        """Return the value with no derivative at any level, in memory of its own."""
        raise NotImplementedError

    def is_active(self) -> bool:
        """Say whether any entry has a node, at any level."""
        raise NotImplementedError

    def __array_ufunc__(
        self, ufunc: Callable[..., object], method: str, *inputs: object, **kwargs: object
    ) -> object:
        key = ufunc if method == "__call__" else (ufunc, method)
        if has_labels(inputs[0]) or has_labels(inputs[-1]):
            return dispatch(LABELLED, (key, *inputs), kwargs)
        if type(key) is DUFunc:
            return dispatch(NUMBA_UFUNC, (key, *inputs), kwargs)
        return dispatch(key, inputs, kwargs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        return dispatch(function, args, kwargs)

    def __array_wrap__(
        self, array: RealArray, context: object = None, return_scalar: bool = False
    ) -> Real:
        return array[()] if return_scalar else array

    def lose(self, cause: str, fix: str) -> NoReturn:
        """Raise a `LostDerivativeError`, which the recording remembers in case it is swallowed."""
        self.recording.check_live()
        raise self.recording.refuse(LostDerivativeError(describe(cause, f"{fix}\n{ON_PURPOSE}")))

    def _lose_by_conversion(self, target: str, in_numpy: str) -> NoReturn:
        note = note_if_unlifted()
        fix = "It has reached compiled code, or storage that is not float64."
        if note:
            fix = f"In such code, {in_numpy}. A compiled solver cannot take traced results either."
        cause = f"Converting a traced value to {target} would drop its derivative.{note}"
        self.lose(cause, f"{fix}\n{COMPILED_CODE}")

    def lack_rule(self, operation: str, fix: str = "") -> NoReturn:
        """Raise a `NoRuleError` for `operation`, and have the recording remember it."""
        self.recording.check_live()
        cause = f"A traced value reached {operation}, which has no derivative rule."
        fix = fix or "Write this step with operations that have one (see docs/operations.md)."
        raise self.recording.refuse(NoRuleError(describe(cause, f"{fix}\n{ON_PURPOSE}")))

    def __float__(self) -> float:
        if self.is_active():
            self._lose_by_conversion(
                "a plain float",
                "write np.exp for math.exp, leave out float(), and make arrays that hold traced "
                "values with np.zeros_like(x)",
            )
        return float(self.plain())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.is_active():
            self._lose_by_conversion(
                "a plain array",
                "leave out np.asarray, write np.stack for np.array, and make arrays that hold "
                "traced values with np.zeros_like(x)",
            )
        array = np.asarray(self.plain(), dtype)
        array.flags.writeable = bool(copy)  # a write would not reach the traced array
        return array

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        self.lose("Pickling a traced value would drop its derivative.", "Pickle the results.")

    def __copy__(self) -> "Traced":
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, object]) -> "Traced":
        return self.copy("K")

    # These results are constant between jumps, so nothing is lost.
    def __bool__(self) -> bool:
        return bool(self != 0.0 if self.size == 1 else self.plain())

    def __complex__(self) -> complex:
        if self.is_active():
            self.lack_rule("complex arithmetic", "Work with real and imaginary parts separately.")
        return complex(self.plain())

    def __int__(self) -> int:
        return int(self.plain())

    def __format__(self, spec: str) -> str:
        return format(for_text(self), spec) if spec else str(self)

    def __str__(self) -> str:
        return str(for_text(self)) if self.recording.flush_at else repr(self)

    def copy(self, order: Order = "C") -> "Traced":
        raise NotImplementedError

    def astype(
        self, dtype: DTypeLike, order: Order = "K", *_: object, copy: bool = True, **__: object
    ) -> "Traced | np.ndarray | np.generic":
        target = np.dtype(dtype)
        if target == np.float64:
            return self.copy(order) if copy or not self._is_in_order(order) else self
        if target.kind == "O":
            return np.fromiter(np.ravel(self), object, self.size).reshape(self.shape)
        if target.kind == "b":
            return self != 0.0
        if target.kind not in "iu" and self.is_active():
            self.lose(f"A traced value cannot be stored as {target}.", "Keep it in float64.")
        return np.asarray(self.plain()).astype(target, order)[() if self.ndim == 0 else ...]

    def _is_in_order(self: Any, order: Order) -> bool:
        return order not in ("C", "F") or self.ndim == 0 or self.words.flags[order]

    def reshape(self, *shape: ShapeLike, **options: object) -> "Traced":
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: ShapeLike | None) -> "Traced":
        return dispatch(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def flatten(self, order: Order = "C") -> "Traced":
        return dispatch(np.ravel, (self, order), {}).copy()

    def clip(
        self,
        min: ArrayLike | None = None,
        max: ArrayLike | None = None,
        out: RealArray | None = None,
        **options: object,
    ) -> Real:
        return dispatch(np.clip, (self, min, max, out), options)

    def compress(self, condition: ArrayLike, *args: object, **kwargs: object) -> RealArray:
        return dispatch(np.compress, (condition, self, *args), kwargs)

    def choose(self, *choices: ArrayLike, **options: object) -> Real:
        return dispatch(np.choose, (self, choices[0] if len(choices) == 1 else choices), options)

    def to_device(self, device: str, /, *, stream: None = None) -> Self:
        np.empty(0).to_device(device)
        return self

    imag = property(lambda self: np.imag(self))
    T = property(transpose)
    mT = property(lambda self: np.matrix_transpose(self))
    nbytes = property(lambda self: 8 * self.size)


def _method(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: dispatch(function, args, kwargs)


def _refusal(name: str, fix: str = "") -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: self.lack_rule(name, fix)


_WITHOUT_RULE = (
    "as_integer_ratio byteswap dump dumps getfield hex resize setfield tobytes tofile __dlpack__"
)
for _name in SAME_AS_FUNCTION.split():
    setattr(Traced, _name, _method(getattr(np, _name)))
for _name in _WITHOUT_RULE.split():
    setattr(Traced, _name, _refusal(f"the method {_name}"))
for _name in ("ctypes", "data"):
    setattr(
        Traced, _name, property(_refusal(f"code that reads its memory (.{_name})", COMPILED_CODE))
    )
