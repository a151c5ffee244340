"""Emitting the opaque marks while Numba lowers a function, where types are still known."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from flattape.native.llvm import faults, markers
from flattape.ops.llvm_printer import DETACH, RULE
from flattape.ops.op import Op

TARGET = "flattape"  # the private target; on any other there are no derivatives to drop
DOUBLE, INTEGER, VOID = ir.DoubleType(), ir.IntType(64), ir.VoidType()


def as_value(value: Any) -> Any:
    return INTEGER(int(value)) if isinstance(value, int) else value


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    values = list(map(as_value, arguments))
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def external_integer(builder: Any, name: str) -> Any:
    """The address of a symbol."""
    return builder.module.globals.get(name) or ir.GlobalVariable(builder.module, INTEGER, name)


def c_call(builder: Any, name: str, *doubles: Any) -> Any:
    return call(builder, name, DOUBLE, *doubles)


def line(builder: Any, code: int, may_refuse: bool = True) -> None:
    call(builder, markers.LINE if may_refuse else markers.STATEMENT, VOID, code)


def reject(builder: Any, reason: int) -> None:
    call(builder, markers.REJECT, VOID, reason)


def detach(builder: Any, value: Any) -> Any:
    return call(builder, DETACH, DOUBLE, value) if value.type == DOUBLE else value


def attach(builder: Any, op: Op, value: Any, operands: Sequence[Any]) -> Any:
    """`value`, with the derivative of `op` of `operands`."""
    for i, parameter in op.without_rule.items():
        reason = faults.no_rule(parameter, fix="Keep that argument constant.")
        call(builder, markers.REFUSE, VOID, reason, operands[i])
    return call(builder, RULE + op.name, DOUBLE, value, *operands)


def with_value(builder: Any, composed: Any, value: Any) -> Any:
    """The passive real or complex `value`, with the derivatives of a composition equal to it."""
    if value.type == DOUBLE:
        return attach(builder, markers.RULES["positive"], value, [composed])
    for i in range(2):
        part = with_value(builder, *(builder.extract_value(x, i) for x in (composed, value)))
        value = builder.insert_value(value, part, i)
    return value
