"""Reaches raw memory and C functions through addresses that are plain integers."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from llvmlite import ir
from numba import carray, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy import ndarray

from flattape_kernels.cpu import kernel

if TYPE_CHECKING:
    from numba.core.extending import _Intrinsic


def _pointer_to(item: types.Type) -> "_Intrinsic":
    """Return an intrinsic that turns an address into a pointer to items of this type."""

    @intrinsic
    def cast(context: Context, address: types.Integer) -> tuple[Signature, Callable[..., ir.Value]]:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.int64), emit

    return cast


floats, integers = _pointer_to(types.float64), _pointer_to(types.int64)
short_integers = _pointer_to(types.int32)


@intrinsic
def call_c(
    context: Context,
    function: types.Integer,
    a: types.Integer,
    b: types.Integer,
    c: types.Integer,
    d: types.Integer,
) -> tuple[Signature, Callable[..., None]]:
    """Call the C function at an address, which takes four pointers and returns nothing."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        llvm_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(args[0], llvm_type.as_pointer()), args[1:])

    return types.void(*[types.int64] * 5), emit


@kernel
def array_at(address: int, length: int) -> ndarray:
    """Return the floats at an address as an array, which does not own its memory."""
    return carray(floats(address), length)


@kernel
def point_at(addresses: ndarray, node: int, array: ndarray) -> None:
    """Note that a node's result lies in `array`, which the caller must keep alive."""
    addresses[node] = array.ctypes.data
