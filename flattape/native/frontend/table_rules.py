"""Gives Numba's own versions of the table's rows the table's derivatives.

Numba takes shortcuts that keep the value and lose the slope: `logaddexp` at a tie, `%` at a
multiple. So it computes the value from detached operands, and the row is attached to the result.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature

from flattape.native.frontend import complex_power, draws
from flattape.native.llvm import emitting
from flattape.ops.llvm_printer import ARITHMETIC
from flattape.ops.op import Op
from flattape.ops.table import BY_FUNCTION, BY_NAME

Rows = Sequence[Op | None]  # one for each result; None if that result has no derivative

_DIVMOD = (BY_NAME["floor_divide"], BY_NAME["remainder"])
_ROWS: dict[object, Rows] = {
    function: [op]
    for function, op in BY_FUNCTION.items()
    # Numba lowers these to the row's own instruction, or multiplies a whole power out.
    if function not in (operator.pow, math.pow) and not set(op.llvm) & (ARITHMETIC - {"frem"})
}
_ROWS |= {
    operator.imod: [BY_NAME["remainder"]],
    operator.ifloordiv: [BY_NAME["floor_divide"]],
    divmod: _DIVMOD,
    np.divmod: _DIVMOD,
    math.frexp: [BY_NAME["mantissa"], None],
    np.signbit: [None],
}


def with_rule(
    function: object,
    context: BaseContext,
    builder: IRBuilder,
    signature: Signature,
    lower: Callable[[Sequence[Value]], Value],
    args: Sequence[Value],
) -> Value:
    """Emit `lower`, Numba's code for a call of `function`, with the right derivatives."""
    if complex_power.is_power(function, signature):
        return complex_power.attached(context, builder, signature, lower, args)
    if draws.has_rule(function, signature):
        return draws.attached(function, context, builder, signature, lower, args)
    rows = _rows_for(function, signature)
    return _attached(context, builder, signature, rows, lower, args) if rows else lower(args)


def has_rule(function: object, signature: Signature) -> bool:
    """Say whether `with_rule` would change the derivatives of this call."""
    is_special = complex_power.is_power(function, signature) or draws.has_rule(function, signature)
    return bool(is_special or _rows_for(function, signature))


def _rows_for(function: object, signature: Signature) -> Rows | None:
    """Return the rows to attach to a call on real scalars of which one is a double, or None."""
    arguments = [types.unliteral(numba_type) for numba_type in signature.args]
    if types.float64 in arguments and all(
        isinstance(x, types.Integer | types.Float) for x in arguments
    ):
        rows = _ROWS.get(function)
        if rows and all(op is None or len(op.operands) == len(arguments) for op in rows):
            return rows
    return None


def _attached(
    context: BaseContext,
    builder: IRBuilder,
    signature: Signature,
    rows: Rows,
    lower: Callable[[Sequence[Value]], Value],
    operands: Sequence[Value],
) -> Value:
    """Emit `lower` on detached operands, and attach each row to its part of the result."""
    result = lower([emitting.detach(builder, operand) for operand in operands])
    parts = cgutils.unpack_tuple(builder, result, len(rows)) if len(rows) > 1 else [result]
    for i, (op, part) in enumerate(zip(rows, parts, strict=True)):
        if op is not None and part.type == emitting.DOUBLE:
            typed = zip(operands, signature.args, strict=True)
            doubles = [
                context.cast(builder, x, numba_type, types.float64) for x, numba_type in typed
            ]
            part = emitting.attach(builder, op, part, doubles)
            result = builder.insert_value(result, part, i) if len(rows) > 1 else part
    return result
