"""Emits handle checks: straight-line calls that give up if a value holds a handle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext

from flattape.native.llvm import emitting, markers
from flattape.native.llvm.emitting import DOUBLE, VOID
from flattape.native.runtime import word_locations


def refuse_active(
    context: BaseContext, builder: IRBuilder, numba_type: types.Type, value: Value, reason: int
) -> None:
    """Emit one call, which gives up if `value` holds a handle or cannot be searched for one."""

    def on_word(builder: IRBuilder, address: Value, state: Value) -> None:
        word = builder.load(builder.bitcast(address, DOUBLE.as_pointer()), align=1)
        emitting.call(builder, markers.REFUSE, VOID, reason, word)

    with separate_function(builder, value) as (body, (value,)):
        if not word_locations.can_walk(numba_type):
            emitting.reject(body, reason)
        word_locations.Walk(context, on_word).value(body, numba_type, value)


@contextmanager
def separate_function(
    builder: IRBuilder, *values: Value
) -> Iterator[tuple[IRBuilder, Sequence[Value]]]:
    """Yield the builder and the parameters of a new function, and then call it with `values`.

    Its body may branch, while the caller's code stays straight-line.
    """
    name = builder.module.get_unique_name(f"ft.handle_check.{builder.function.name}")
    function = ir.Function(builder.module, ir.FunctionType(VOID, [x.type for x in values]), name)
    function.linkage = "internal"
    body = ir.IRBuilder(function.append_basic_block("entry"))
    yield body, function.args
    body.ret_void()
    builder.call(function, values)
