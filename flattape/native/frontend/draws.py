"""Gives Numba's rejection samplers the slopes of their distributions, and refuses those with none.

The slope of an accepted candidate is not that of the distribution, since a parameter also decides
which candidate is accepted. So a sampler runs on detached shapes, and gets its slopes afterwards.
Samplers that are smooth in their parameters, or are built on these, are recorded as they are.
"""

import random
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.np.random import distributions

from flattape.native.frontend import handle_checks
from flattape.native.frontend.probes import is_handle
from flattape.native.llvm import emitting, faults, markers
from flattape.native.llvm.emitting import DOUBLE, VOID
from flattape.native.runtime.draw_slopes import FIX, KAPPA, PARAMETER, SLOPE, TWICE
from flattape.native.runtime.word_locations import holds_doubles
from flattape_kernels.cpu import draws


def _samplers(name: str) -> list[object]:
    """Return the function of `np.random`, and the one behind the method of Numba's `Generator`."""
    found = getattr(np.random, name), getattr(distributions, f"random_{name}", None)
    return [sampler for sampler in found if sampler is not None]


# The kind of slope in each shape. Calls with a size go through these, one draw at a time.
_SCALED = np.random.gamma, random.gammavariate  # these take a scale after their shape
_SLOPES: dict[object, tuple[float, ...]] = {
    **dict.fromkeys([*_SCALED, distributions.random_standard_gamma], (draws.GAMMA,)),
    **dict.fromkeys([*_samplers("beta"), random.betavariate], draws.BETA),
    **dict.fromkeys(_samplers("f"), draws.F),
    **dict.fromkeys(_samplers("standard_t"), (draws.STUDENT,)),
}
_DISCRETE = "binomial geometric hypergeometric logseries multinomial negative_binomial poisson zipf"
_NONCENTRAL = _samplers("noncentral_chisquare")
# What an error calls the parameters that must be passive, and the position of the first.
_REFUSED: dict[object, tuple[str, int]] = {
    sampler: (PARAMETER.format(name), 0)
    for name in (*_DISCRETE.split(), "wald")
    for sampler in _samplers(name)
}
_REFUSED |= dict.fromkeys([np.random.vonmises, random.vonmisesvariate], (KAPPA, 1))
_REFUSED |= dict.fromkeys(
    _NONCENTRAL, ("the nonc of a noncentral draw with df <= 1 or nonc == 0", 1)
)


def has_rule(function: object, signature: Signature) -> bool:
    """Say whether this is a call of a sampler whose derivatives `attached` must see to."""
    if function in _SLOPES:
        count = len(signature.args) - _first_parameter(signature)
        is_one_draw = count == len(_SLOPES[function]) + (function in _SCALED)
        return is_one_draw and signature.return_type == types.float64
    return function in _REFUSED


def attached(
    function: object,
    context: BaseContext,
    builder: IRBuilder,
    signature: Signature,
    lower: Callable[[Sequence[Value]], Value],
    args: Sequence[Value],
) -> Value:
    """Emit `lower`, which is Numba's draw, with the distribution's slopes or after a refusal."""
    first = _first_parameter(signature)
    typed = list(zip(args, signature.args, strict=True))[first:]

    def doubles() -> list[Value]:
        return [context.cast(builder, x, numba_type, types.float64) for x, numba_type in typed[:2]]

    if function in _REFUSED:
        what, start = _REFUSED[function]
        if function in _NONCENTRAL:
            typed = [typed[0], (_where_not_smooth(builder, *doubles()), types.float64)]
        reason = faults.no_rule(what, fix=FIX)
        for value, numba_type in typed[start:]:
            if holds_doubles(numba_type):
                handle_checks.refuse_active(context, builder, numba_type, value, reason)
        return lower(args)

    kinds, parameters = _SLOPES[function], doubles()
    shapes = range(first, first + len(kinds))
    draw = lower([emitting.detach(builder, x) if i in shapes else x for i, x in enumerate(args)])
    scale = parameters.pop() if function in _SCALED else DOUBLE(1.0)
    standard = emitting.detach(builder, builder.fdiv(draw, scale))
    p, q = (emitting.detach(builder, x) for x in (parameters[0], parameters[-1]))
    result = cgutils.alloca_once_value(builder, draw)
    for kind, shape in zip(kinds, parameters, strict=True):
        with builder.if_then(is_handle(builder, cgutils.alloca_once_value(builder, shape))):
            outer = emitting.c_call(builder, markers.OUTER, shape)
            emitting.call(builder, markers.REFUSE, VOID, faults.no_rule(TWICE, fix=FIX), outer)
            slope = emitting.c_call(builder, SLOPE, DOUBLE(kind), standard, p, q)
            operands = [builder.load(result), shape, builder.fmul(scale, slope)]
            moved = emitting.attach(builder, markers.WITH_SLOPE, operands[0], operands)
            builder.store(moved, result)
    return builder.load(result)


def _first_parameter(signature: Signature) -> int:
    """Return the position of a sampler's first parameter, which may follow a bit generator."""
    return sum(isinstance(x, types.NumPyRandomBitGeneratorType) for x in signature.args)


def _where_not_smooth(builder: IRBuilder, df: Value, nonc: Value) -> Value:
    """Return `nonc` where the sampler makes a count of it or takes the root of 0, and else 0."""
    is_counted = builder.fcmp_ordered("<=", df, DOUBLE(1.0))
    is_zero = builder.fcmp_ordered("==", nonc, DOUBLE(0.0))
    return builder.select(builder.or_(is_counted, is_zero), nonc, DOUBLE(0.0))
