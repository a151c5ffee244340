"""Carries the arguments and the result of a request between compiled code and Python.

They travel through the caller's stack, where two small compiled functions read and write them.
These are compiled only when Python first needs them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import njit
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.np.numpy_support import as_dtype

from flattape.native.llvm.convention import function_of
from flattape.native.runtime.inputs import leaves_of


class Call:
    """Moves the arguments and the result of one call site between compiled code and Python.

    Functions among the arguments do not travel, since their types say which they are.
    """

    def __init__(self, numba_type: types.BaseTuple, result: types.Type) -> None:
        self._numba_type, self._result = numba_type, result
        self.sent = _data_type(numba_type)
        self.returned = _data_type(result)

    def arguments(self, address: int, change: Callable[[object], object]) -> tuple[Any, ...]:
        """Read the arguments, with `change` of each leaf."""
        return _assembled(self._numba_type, map(change, self._read(address)))

    def give(self, address: int, leaves: Sequence[object]) -> None:
        """Write the result's leaves to where the compiled caller expects them."""
        pairs = zip(leaves_of(self._result), leaves, strict=True)
        self._write(address, tuple(_as_type(*pair) for pair in pairs if _is_data(pair[0])))

    @cached_property
    def _read(self) -> Callable[[int], tuple[object, ...]]:
        def emit(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
            llvm_type = context.get_value_type(self.sent)
            value = builder.load(builder.inttoptr(args[0], llvm_type.as_pointer()))
            context.nrt.incref(builder, self.sent, value)
            return value

        return njit(signature := self.sent(types.int64))(function_of(signature, emit))

    @cached_property
    def _write(self) -> Callable[[int, tuple[object, ...]], None]:
        def emit(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
            context.nrt.incref(builder, self.returned, args[1])
            builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))
            return context.get_dummy_value()

        signature = types.none(types.int64, self.returned)
        return njit(function_of(signature, emit)).compile(signature)


def _is_data(leaf: types.Type) -> bool:
    return not isinstance(leaf, types.Dispatcher)


def _data_type(numba_type: types.Type) -> types.BaseTuple:
    """Return the type of a flat tuple of the leaves that are not functions."""
    return types.BaseTuple.from_types(list(filter(_is_data, leaves_of(numba_type))))


def _as_type(numba_type: types.Type, leaf: object) -> object:
    """Convert an array leaf to the dtype and the layout of its Numba type."""
    if not isinstance(numba_type, types.Array):
        return leaf
    return np.asarray(leaf, as_dtype(numba_type.dtype), order=numba_type.layout.replace("A", "K"))


def _assembled(numba_type: types.Type, leaves: Iterator[object]) -> Any:
    """Build a Python value of this type from its data `leaves`, with its functions put back."""
    from flattape.native.frontend.target import original_of

    if not isinstance(numba_type, types.BaseTuple):
        return next(leaves) if _is_data(numba_type) else original_of(numba_type.dispatcher)
    members = [_assembled(member, leaves) for member in numba_type]
    return (
        numba_type.instance_class(*members)
        if hasattr(numba_type, "instance_class")
        else tuple(members)
    )


def data_in(builder: IRBuilder, numba_type: types.Type, value: Value) -> list[Value]:
    """Emit the leaves of a value that are not functions."""
    if not isinstance(numba_type, types.BaseTuple):
        return [value] if _is_data(numba_type) else []
    members = zip(numba_type, cgutils.unpack_tuple(builder, value, len(numba_type)), strict=True)
    return [leaf for member in members for leaf in data_in(builder, *member)]


def from_data(
    context: BaseContext, builder: IRBuilder, numba_type: types.Type, leaves: Iterator[Value]
) -> Value:
    """Emit a value of this type from the leaves that `data_in` would give."""
    if not isinstance(numba_type, types.BaseTuple):
        return next(leaves) if _is_data(numba_type) else context.get_dummy_value()
    return context.make_tuple(
        builder, numba_type, [from_data(context, builder, x, leaves) for x in numba_type]
    )
