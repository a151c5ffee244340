"""Differentiates complex powers, which Numba leaves to C or, for a square, makes a product."""

import cmath
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Signature

from flattape.native.frontend import detaching
from flattape.native.frontend.probes import may_be_active
from flattape.native.llvm import emitting

_POWERS = (operator.pow, operator.ipow, pow, np.power, np.float_power)
_LARGEST_MULTIPLIED = 16


def is_power(function: object, signature: Signature) -> bool:
    """Say whether this call raises a complex128 to a complex128 power."""
    return tuple(signature.args) == (types.complex128,) * 2 and function in _POWERS


def attached(
    context: BaseContext,
    builder: IRBuilder,
    signature: Signature,
    lower: Callable[[Sequence[Value]], Value],
    args: Sequence[Value],
) -> Value:
    """Emit Numba's value of a power, with the derivatives of a formula that is recorded."""
    value = lower([detaching.detached(context, builder, types.complex128, x) for x in args])
    composed = context.compile_internal(builder, _composed, signature, args)
    return emitting.with_value(builder, composed, value)


def _composed(z: complex, w: complex) -> complex:
    """Compute `z**w` from operations that have rules, and with the right slopes at zero."""
    is_whole = w.imag == 0 and abs(w.real) <= _LARGEST_MULTIPLIED and w.real == int(w.real)
    if is_whole and (z == 0 or not may_be_active(w)):
        product = 1 + 0j
        for _ in range(int(abs(w.real))):
            product *= z
        return product if w.real >= 0 else np.divide(1 + 0j, product)
    if z == 0:
        return z * (0.0 if w.real > 1 else math.inf)
    return cmath.exp(w * cmath.log(z))
