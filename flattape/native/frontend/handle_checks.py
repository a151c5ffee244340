"""Guards: straight-line calls that give up if a value holds a handle."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from flattape.native.llvm import emitting, markers
from flattape.native.llvm.emitting import DOUBLE, VOID
from flattape.native.runtime import word_locations


def refuse_active(context: Any, builder: Any, kind: Any, value: Any, reason: int) -> None:
    """Emit one call, which gives up if `value` holds a handle or cannot be searched for one."""

    def on_word(builder: Any, address: Any, state: Any) -> None:
        word = builder.load(builder.bitcast(address, DOUBLE.as_pointer()), align=1)
        emitting.call(builder, markers.REFUSE, VOID, reason, word)

    with separate_function(builder, value) as (body, (value,)):
        if not word_locations.can_walk(kind):
            emitting.reject(body, reason)
        word_locations.Walk(context, on_word).value(body, kind, value)


@contextmanager
def separate_function(builder: Any, *values: Any) -> Iterator[tuple[Any, Any]]:
    """A builder and the parameters of a new function, which is called with `values`."""
    name = builder.module.get_unique_name(f"ft.guard.{builder.function.name}")
    function = ir.Function(builder.module, ir.FunctionType(VOID, [x.type for x in values]), name)
    function.linkage = "internal"
    body = ir.IRBuilder(function.append_basic_block("entry"))
    yield body, function.args
    body.ret_void()
    builder.call(function, values)
