"""Emits markers and other calls while Numba lowers a function, where types are still known."""

from collections.abc import Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from flattape.native.llvm import faults, markers
from flattape.ops.llvm_printer import DETACH, RULE
from flattape.ops.op import Op

TARGET = "flattape"  # the private target; on any other there are no derivatives to drop
DOUBLE, INTEGER, VOID = ir.DoubleType(), ir.IntType(64), ir.VoidType()


def as_value(value: Value | int) -> Value:
    """Turn a Python integer into a 64-bit constant, and pass an LLVM value through."""
    return INTEGER(int(value)) if isinstance(value, int) else value


def call(builder: IRBuilder, name: str, result: ir.Type, *arguments: Value | int) -> Value:
    """Emit a call of the named function, and declare that function if it is new to the module."""
    values = list(map(as_value, arguments))
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def external_integer(builder: IRBuilder, name: str) -> ir.GlobalVariable:
    """Return the address of an external symbol, as a pointer to a 64-bit integer."""
    return builder.module.globals.get(name) or ir.GlobalVariable(builder.module, INTEGER, name)


def c_call(builder: IRBuilder, name: str, *doubles: Value) -> Value:
    """Emit a call of a C function that takes doubles and returns one."""
    return call(builder, name, DOUBLE, *doubles)


def line(builder: IRBuilder, code: int, may_refuse: bool = True) -> None:
    """Mark the start of a line of the user's. Unless it may refuse, only `debug_nans` notes it."""
    call(builder, markers.LINE if may_refuse else markers.STATEMENT, VOID, code)


def reject(builder: IRBuilder, reason: int) -> None:
    """Emit a marker that makes the twin give up, with `reason` as its fault."""
    call(builder, markers.REJECT, VOID, reason)


def detach(builder: IRBuilder, value: Value) -> Value:
    """Return a double without its derivatives, or a value of another LLVM type as it is."""
    return call(builder, DETACH, DOUBLE, value) if value.type == DOUBLE else value


def attach(builder: IRBuilder, op: Op, value: Value, operands: Sequence[Value]) -> Value:
    """Return `value` with the derivatives of `op` applied to `operands`.

    The twin gives up if an operand for which `op` has no rule is active.
    """
    for i, parameter in op.without_rule.items():
        reason = faults.no_rule(parameter, fix="Keep that argument constant.")
        call(builder, markers.REFUSE, VOID, reason, operands[i])
    return call(builder, RULE + op.name, DOUBLE, value, *operands)


def with_value(builder: IRBuilder, composed: Value, value: Value) -> Value:
    """Give the passive real or complex `value` the derivatives of `composed`, which equals it."""
    if value.type == DOUBLE:
        return attach(builder, markers.RULES["positive"], value, [composed])
    for i in range(2):
        part = with_value(builder, *(builder.extract_value(x, i) for x in (composed, value)))
        value = builder.insert_value(value, part, i)
    return value
