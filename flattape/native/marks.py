"""Emitting the opaque marks while Numba lowers a function, where types are still known."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.np.arrayobj import load_item, store_item

from flattape.native import faults, opaque
from flattape.ops.llvm_printer import DETACH, RULE
from flattape.ops.op import Op

TARGET = "flattape"  # the private target; on any other there are no derivatives to drop
DOUBLE, INTEGER = ir.DoubleType(), ir.IntType(64)
_OPAQUE_CONTAINERS = (
    types.SetType,
    types.ClassInstanceType,
    types.StructRef,
)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    values = [INTEGER(x) if isinstance(x, int) else x for x in arguments]
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def c_call(builder: Any, name: str, *doubles: Any) -> Any:
    return _call(builder, name, DOUBLE, *doubles)


def line(builder: Any, code: int) -> None:
    _call(builder, opaque.LINE, ir.VoidType(), code)


def reject(builder: Any, reason: int) -> None:
    _call(builder, opaque.REJECT, ir.VoidType(), reason)


def detach(builder: Any, value: Any) -> Any:
    return _call(builder, DETACH, DOUBLE, value) if value.type == DOUBLE else value


def attach(builder: Any, op: Op, value: Any, operands: Sequence[Any]) -> Any:
    """`value`, with the derivative of `op` of `operands`."""
    for i, parameter in op.without_rule.items():
        reason = faults.no_rule(parameter, fix="Keep that argument constant.")
        _call(builder, opaque.REFUSE, ir.VoidType(), reason, operands[i])
    return _call(builder, RULE + op.name, DOUBLE, value, *operands)


def holds_doubles(kind: Any) -> bool:
    """Whether a value of this Numba type could hold a handle."""
    if isinstance(kind, types.Record):
        parts = [kind.typeof(name) for name in kind.fields]
    elif isinstance(kind, types.BaseTuple):
        parts = list(kind)
    elif isinstance(kind, types.DictType):
        parts = [kind.value_type]
    elif isinstance(kind, types.Optional):
        parts = [kind.type]
    elif isinstance(kind, types.BoundFunction):
        parts = [kind.this]
    elif isinstance(kind, types.Buffer | types.List | types.ListType | types.Set):
        parts = [kind.dtype]
    else:
        return kind in (types.float64, types.complex128) or isinstance(kind, _OPAQUE_CONTAINERS)
    return any(map(holds_doubles, parts))


def refuse_active(context: Any, builder: Any, kind: Any, value: Any, reason: int) -> None:
    """Emit one call, which gives up if `value` holds a handle or cannot be searched for one."""
    name = builder.module.get_unique_name(f"ft.guard.{builder.function.name}")
    guard = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [value.type]), name)
    guard.linkage = "internal"
    body = ir.IRBuilder(guard.append_basic_block("entry"))
    _search(context, body, kind, guard.args[0], reason)
    body.ret_void()
    builder.call(guard, [value])


def _search(context: Any, builder: Any, kind: Any, value: Any, reason: int) -> None:
    if not holds_doubles(kind):
        return
    if kind == types.float64:
        _call(builder, opaque.REFUSE, ir.VoidType(), reason, value)
    elif isinstance(kind, types.BoundFunction):
        _search(context, builder, kind.this, value, reason)
    elif isinstance(kind, types.BaseTuple | types.Complex):
        for i, part in enumerate(_parts(kind)):
            _search(context, builder, part, builder.extract_value(value, i), reason)
    elif isinstance(kind, types.Array):

        def visit(address: Any) -> None:
            _search(
                context, builder, kind.dtype, load_item(context, builder, kind, address), reason
            )

        _each_element(context, builder, kind, value, visit)
    else:
        reject(builder, reason)


def detached(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """A new reference to `value` without derivatives, for numbers, arrays and tuples of them."""
    if isinstance(kind, types.BaseTuple | types.Complex):
        for i, part in enumerate(_parts(kind)):
            member = detached(context, builder, part, builder.extract_value(value, i))
            value = builder.insert_value(value, member, i)
        return value
    if isinstance(kind, types.Array) and kind.dtype in (types.float64, types.complex128):
        copied = kind.copy(layout="F" if kind.layout == "F" else "C", readonly=False)
        copy = (lambda a: a.T.copy().T) if kind.layout == "F" else (lambda a: a.copy())
        value = context.compile_internal(builder, copy, copied(kind), [value])

        def visit(address: Any) -> None:
            element = load_item(context, builder, copied, address)
            store_item(
                context, builder, copied, detached(context, builder, kind.dtype, element), address
            )

        _each_element(context, builder, copied, value, visit)
        return value
    context.nrt.incref(builder, kind, value)
    return detach(builder, value) if context.target_name == TARGET else value


def _parts(kind: Any) -> list[Any]:
    return [kind.underlying_float] * 2 if isinstance(kind, types.Complex) else list(kind)


def _each_element(
    context: Any, builder: Any, kind: Any, value: Any, visit: Callable[[Any], None]
) -> None:
    array = context.make_array(kind)(context, builder, value)
    shape = cgutils.unpack_tuple(builder, array.shape, kind.ndim)
    with cgutils.loop_nest(builder, shape, INTEGER) as indices:
        visit(cgutils.get_item_pointer(context, builder, kind, array, indices))
