"""Numba's calling convention, which a twin follows after the headers of its levels."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.extending import intrinsic

from flattape.native.llvm import emitting

Emit = Callable[[Any, Any, Sequence[Any]], Any]  # takes a context, a builder and the arguments


def call_with(
    context: Any, builder: Any, signature: Any, values: Any, call: Callable[[list[Any]], Any]
) -> tuple[Any, Any]:
    """The status and the result. `call` is given Numba's usual arguments, and emits the call."""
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
    context: Any, builder: Any, twin: str | int, headers: list[Any], signature: Any, values: Any
) -> tuple[Any, Any]:
    """`twin` is a symbol or an address, and `headers` come innermost first."""

    def call(usual: list[Any]) -> Any:
        arguments = [*reversed(headers), *usual]
        if isinstance(twin, str):
            return emitting.call(builder, twin, ir.IntType(32), *arguments)
        # Given an address in this way, Numba knows not to cache the caller.
        address = context.add_dynamic_addr(builder, twin, info="a recording twin")
        kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
        return builder.call(builder.bitcast(address, kind.as_pointer()), arguments)

    return call_with(context, builder, signature, values, call)


def forwarder(callee: Any, count: int) -> Any:
    """`lambda a0, a1, ...: callee(a0, a1, ...)`. With `*args`, Numba would type them as a tuple."""
    names = ", ".join(f"a{i}" for i in range(count))
    return eval(f"lambda callee: lambda {names}: callee({names})", {"__name__": __name__})(callee)


def release_arguments(context: Any, builder: Any, kinds: Any, values: Any) -> None:
    """Before `emit` leaves with an error, past the end of the function where Numba does this."""
    for kind, value in zip(kinds, values, strict=True):
        context.nrt.decref(builder, kind, value)


def function_of(signature: Any, emit: Emit) -> Any:
    """A Python function for Numba to compile, whose body is what `emit` writes."""
    packed = types.StarArgTuple(signature.args)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit(context, builder, cgutils.unpack_tuple(builder, args[0], len(packed)))

    @intrinsic
    def body(typing_context: Any, *kinds: Any) -> Any:
        return signature.return_type(packed), lower

    return forwarder(body, len(signature.args))
