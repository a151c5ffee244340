"""Raw memory and C functions, reached through addresses that are plain integers."""

from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic
from numpy import ndarray

from flattape_kernels.cpu import kernel


def _pointer_to(item: Any) -> Any:
    @intrinsic
    def cast(context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.int64), emit

    return cast


floats, integers = _pointer_to(types.float64), _pointer_to(types.int64)
short_integers = _pointer_to(types.int32)


@intrinsic
def call_c(context: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.int64] * 5), emit


@kernel
def array_at(address: int, length: int) -> ndarray:
    """It does not own its memory."""
    return carray(floats(address), length)


@kernel
def point_at(addresses: ndarray, node: int, array: ndarray) -> None:
    addresses[node] = array.ctypes.data
