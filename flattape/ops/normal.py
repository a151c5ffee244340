"""The rows for the error function, the normal distribution function and their relatives."""

import math

from scipy import special

from flattape.ops.op import ONE, PROBABILITY, UNIT, Interval, Op, from_scipy
from flattape.ops.phrases import phrase, polynomial

_DENSITY = "exp(-0.5 * x * x) / root_2pi"


@phrase
def _tail(u: str) -> str:
    """u + 3 u**2 + 15 u**3 + ...: what is left when the closed forms have cancelled."""
    return f"{u} * {polynomial([float(math.prod(range(1, 2 * k, 2))) for k in range(1, 20)], u)}"


@phrase
def _mills(x: str) -> str:
    """The normal distribution function over its density, both of which may underflow."""
    return f"0.5 * root_2pi * erfcx(-{x} / root_2)"


# fmt: off
ROWS = [
    Op("erf", special.erf, ["2 / root_pi * exp(-x * x)"], ONE, math.erf, llvm=["erf"]),
    Op("erfc", special.erfc, ["-2 / root_pi * exp(-x * x)"], ONE, math.erfc, llvm=["erfc"]),
    Op("erfcx", special.erfcx,
       [f"2 / root_pi * {_tail('-0.5 / (x * x)')} if x > 8 else 2 * x * out - 2 / root_pi"],
       [Interval(-26.0)], llvm=from_scipy("erfcx"), cuda="erfcx"),
    Op("erfi", special.erfi, ["2 / root_pi * exp(x * x)"], [Interval(-26.0, 26.0)]),
    Op("dawsn", special.dawsn,
       [f"-{_tail('0.5 / (x * x)')} if absolute(x) > 8 else 1 - 2 * x * out"], ONE),
    Op("erfinv", special.erfinv, ["0.5 * root_pi * exp(out * out)"], [UNIT], cuda="erfinv"),
    Op("erfcinv", special.erfcinv, ["-inf if x == 0 else -0.5 * root_pi * erfcx(out) / x"],
       [Interval(0.0, 2.0)], cuda="erfcinv"),

    Op("ndtr", special.ndtr, [_DENSITY], ONE, llvm=from_scipy("ndtr"), cuda="normcdf"),
    Op("log_ndtr", special.log_ndtr, [f"{_DENSITY} / ndtr(x) if x > 0 else 1 / {_mills('x')}"],
       ONE, cuda="log(0.5 * erfcx(-x / root_2)) - 0.5 * x * x if x < -1 else log1p(-ndtr(-x))"),
    Op("ndtri", special.ndtri, [f"inf if x == 0 else {_mills('out')} / x"], [PROBABILITY],
       cuda="normcdfinv"),
    Op("ndtri_exp", special.ndtri_exp, [_mills("out")], [Interval(high=0.0)]),
]
# fmt: on
