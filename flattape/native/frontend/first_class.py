"""Emits calls through first-class function values, whose callee is only known at run time.

Such a value holds the address of the user's Python object. A request finds the address of that
object's twin, and each call site remembers the answers.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature

from flattape.native.llvm import markers
from flattape.native.llvm.convention import call_with
from flattape.native.llvm.emitting import INTEGER
from flattape.native.runtime import requests

_REMEMBERED = 61  # answers for each call site: pointers to pairs of a key and an address
signatures: dict[int, Signature] = {}  # by their id


def call(
    context: BaseContext,
    builder: IRBuilder,
    numba_type: types.FunctionType,
    function: Value,
    values: Sequence[Value],
    unrecorded: Callable[[], Value],
) -> Value:
    """Emit a call of a function value's twin. `unrecorded` emits the call for one that has none."""
    signature = numba_type.get_precise().signature
    signatures[id(signature)] = signature
    address = _twin_address(context, builder, numba_type, function, signature)
    result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
    with builder.if_else(cgutils.is_null(builder, address)) as (foreign, recorded):
        with foreign:
            builder.store(unrecorded(), result)
        with recorded:
            anything = ir.FunctionType(ir.IntType(32), [], var_arg=True)
            callee = cgutils.get_or_insert_function(builder.module, anything, markers.INDIRECT)
            status, value = call_with(
                context,
                builder,
                signature,
                values,
                lambda own: builder.call(callee, [*own, address]),
            )
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            builder.store(value, result)
    return builder.load(result)


def _twin_address(
    context: BaseContext,
    builder: IRBuilder,
    numba_type: types.FunctionType,
    function: Value,
    signature: Signature,
) -> Value:
    """Emit the look-up of a function value's twin, and return its address, or null for none."""
    fields = context.make_helper(builder, numba_type, function)
    owner, code = (builder.ptrtoint(x, INTEGER) for x in (fields.py_addr, fields.jit_addr))
    key = builder.add(owner, builder.shl(code, INTEGER(16)))  # new code after `recompile`
    name = builder.module.get_unique_name("ft.twins")
    table = cgutils.add_global_variable(builder.module, ir.ArrayType(INTEGER, _REMEMBERED), name)
    table.linkage, table.initializer = "internal", table.value_type(None)
    place = builder.gep(table, [INTEGER(0), builder.urem(key, INTEGER(_REMEMBERED))])
    pair = cgutils.alloca_once_value(builder, builder.load_atomic(place, "acquire", 8))

    def field(position: int) -> Value:
        first = builder.inttoptr(builder.load(pair), INTEGER.as_pointer())
        return builder.load(builder.gep(first, [INTEGER(position)]))

    with builder.if_then(cgutils.is_not_null(builder, builder.load(pair))):
        is_other = builder.icmp_unsigned("!=", field(0), key)
        builder.store(builder.select(is_other, INTEGER(0), builder.load(pair)), pair)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(pair))):
        which = context.add_dynamic_addr(builder, id(signature), info="signature")
        question = [owner, builder.ptrtoint(which, INTEGER), key]
        builder.store(requests.ask_or_give_up(builder, requests.Request.TWIN, question), pair)
        builder.store_atomic(builder.load(pair), place, "release", 8)
    return builder.inttoptr(field(1), cgutils.voidptr_t)
