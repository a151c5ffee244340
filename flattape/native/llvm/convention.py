"""Emits calls and functions in Numba's calling convention.

A twin follows that convention too, after one leading argument for the header of each level.
"""

from collections.abc import Callable, Sequence
from types import FunctionType

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, imputils, types
from numba.core.base import BaseContext
from numba.core.callconv import Status
from numba.core.registry import CPUDispatcher
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from flattape.native.llvm import emitting

Emit = Callable[[BaseContext, IRBuilder, Sequence[Value]], Value]  # writes a body, given arguments
Typed = tuple[types.Type, Value]  # a Numba type and a value of it
Lowering = Callable[[BaseContext, IRBuilder, Signature, Sequence[Value]], Value]  # emits one call
TypedLowering = tuple[Signature, Lowering]  # what the definition of an `@intrinsic` returns


def call_with(
    context: BaseContext,
    builder: IRBuilder,
    signature: Signature,
    values: Sequence[Value],
    call: Callable[[list[Value]], Value],
) -> tuple[Status, Value]:
    """Have `call` emit a call with Numba's usual arguments, and return its status and result."""
    plain = context.call_conv.get_function_type(signature.return_type, signature.args)
    result, exception = (
        cgutils.alloca_once(builder, x.pointee, zfill=True) for x in plain.args[:2]
    )
    arguments = context.get_arg_packer(signature.args).as_arguments(builder, values)
    code = call([result, exception, *arguments])
    status = context.call_conv._get_return_status(builder, code, builder.load(exception))
    value = context.get_returned_value(builder, signature.return_type, builder.load(result))
    return status, imputils.fix_returning_optional(context, builder, signature, status, value)


def call_twin(
    context: BaseContext,
    builder: IRBuilder,
    twin: str | int,
    headers: Sequence[Value],
    signature: Signature,
    values: Sequence[Value],
) -> tuple[Status, Value]:
    """Emit a call of a twin, and return its status and result.

    `twin` is a symbol or an address, and `headers` come innermost first.
    """

    def call(usual: list[Value]) -> Value:
        arguments = [*reversed(headers), *usual]
        if isinstance(twin, str):
            return emitting.call(builder, twin, ir.IntType(32), *arguments)
        # Given an address in this way, Numba knows not to cache the caller.
        address = context.add_dynamic_addr(builder, twin, info="a recording twin")
        llvm_type = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
        return builder.call(builder.bitcast(address, llvm_type.as_pointer()), arguments)

    return call_with(context, builder, signature, values, call)


def call_kernel(
    context: BaseContext, builder: IRBuilder, kernel: CPUDispatcher, *arguments: Typed
) -> Value:
    """Emit a call of one of flattape's own `@njit` functions, and return its result."""
    numba_types, values = zip(*arguments, strict=True)
    numba_type = context.typing_context.resolve_value_type(kernel)
    signature = numba_type.get_call_type(context.typing_context, numba_types, {})
    return context.get_function(numba_type, signature)(builder, values)


def forwarder(callee: object, count: int) -> FunctionType:
    """Return `lambda a0, a1, ...: callee(a0, a1, ...)`, as Numba would type `*args` as a tuple."""
    names = ", ".join(f"a{i}" for i in range(count))
    return eval(f"lambda callee: lambda {names}: callee({names})", {"__name__": __name__})(callee)


def release_arguments(
    context: BaseContext,
    builder: IRBuilder,
    numba_types: Sequence[types.Type],
    values: Sequence[Value],
) -> None:
    """Drop the references to a function's arguments, before an `Emit` returns an error.

    Numba drops them at the end of the function, which such a return skips.
    """
    for numba_type, value in zip(numba_types, values, strict=True):
        context.nrt.decref(builder, numba_type, value)


def function_of(signature: Signature, emit: Emit) -> FunctionType:
    """Return a Python function for Numba to compile, whose body is what `emit` writes."""
    packed = types.StarArgTuple(signature.args)

    def lower(
        context: BaseContext, builder: IRBuilder, _: Signature, args: Sequence[Value]
    ) -> Value:
        return emit(context, builder, cgutils.unpack_tuple(builder, args[0], len(packed)))

    @intrinsic
    def body(typing_context: Context, *numba_types: types.Type) -> TypedLowering:
        return signature.return_type(packed), lower

    return forwarder(body, len(signature.args))
