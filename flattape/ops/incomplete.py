"""The rows for the incomplete gamma and beta functions, and distribution functions made of them.

Their slopes are densities, all built on one row, `gamma_density`.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import special

from flattape.ops import elementary, gamma
from flattape.ops.call_printer import as_function
from flattape.ops.op import (
    POSITIVE,
    PROBABILITY,
    REALS,
    Interval,
    NoRule,
    Op,
    PlainReal,
    from_scipy,
    parse,
)
from flattape.ops.phrases import log_ratio, phrase, polynomial, student_log_density

_SHAPE = Interval(0.0, 200.0)
_VARIATE = Interval(0.0, 1e3)
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]

# y**(x - 1) * exp(-y) / gamma(x). For large x the factors overflow and their logarithms cancel,
# so it is expanded about its mode. The exponential is split so that it does not underflow early.
_MODE = "(x - 1)"
_EXPONENT = (
    f"{_MODE} * {log_ratio('y', _MODE)} - (y - {_MODE}) "
    f"- {polynomial(_STIRLING, f'1 / ({_MODE} * {_MODE})')} / {_MODE}"
)
_GAMMA_DENSITY = (
    f"0 if y < 0 or y == inf else exp({_EXPONENT}) / sqrt(2 * pi * {_MODE}) if x > 16 "
    f"else chain(chain(rgamma(x), y ** {_MODE}), exp(-0.5 * y)) * exp(-0.5 * y)"
)


@cache
def _printed_gamma_density() -> Callable[[PlainReal, PlainReal], PlainReal]:
    rows = {op.name: op.numpy for op in (*elementary.ROWS, *gamma.ROWS)}
    return as_function(parse(_GAMMA_DENSITY), ["x", "y"], rows)


def _gamma_density(x: PlainReal, y: PlainReal) -> PlainReal:
    with np.errstate(all="ignore"):
        return np.full(np.broadcast(x, y).shape, _printed_gamma_density()(x, y))[()]


@phrase
def beta_density(a: str, b: str, x: str, rest: str) -> str:
    """Write the beta density at `x`. `rest` is 1 - x, which the caller may know more accurately."""
    total = f"({a} + {b})"
    return (
        f"gamma_density({a}, {total} * {x}) * ({total} / gamma_density({total}, {total})) "
        f"* gamma_density({b}, {total} * {rest})"
    )


def _beta_quantile_slope(other_quantile: str) -> str:
    """Write a beta quantile's slope. Near 1, `other_quantile` gives 1 - out more accurately."""
    rest = f"1 - out if out < 0.5 else {other_quantile}(y, x, z)"
    return f"1 / {beta_density('x', 'y', 'out', rest)}"


def _pair(
    names: str,
    fixed: list[str | NoRule],
    slope: str,
    domain: list[Interval],
    mirrored_slope: str = "",
) -> list[Op]:
    """Return the rows of a function that rises with its last operand, and of its complement."""
    slopes = slope, f"-({mirrored_slope or slope})"
    return [
        Op(name, getattr(special, name), [*fixed, partial], domain, llvm=from_scipy(name))
        for name, partial in zip(names.split(), slopes, strict=True)
    ]


_A: list[str | NoRule] = [NoRule("a")]
_AB: list[str | NoRule] = [NoRule("a"), NoRule("b")]
_F_TOTAL = "(x * z + y)"
_F_DENSITY = f"0 if z == inf else x * y / {_F_TOTAL} / {_F_TOTAL} * " + beta_density(
    "0.5 * x", "0.5 * y", f"x * z / {_F_TOTAL}", f"y / {_F_TOTAL}"
)

# fmt: off
ROWS = [
    Op("gamma_density", _gamma_density,
       ["chain(out, log(y) - digamma(x))",
        "gamma_density(x - 1, y) - out if y == 0 else out * ((x - 1) / y - 1)"],
       [_SHAPE, _VARIATE], formula=_GAMMA_DENSITY),
    *_pair("gammainc gammaincc", _A, "gamma_density(x, y)", [_SHAPE, _VARIATE]),
    *_pair("gammaincinv gammainccinv", _A, "1 / gamma_density(x, out)",
           [Interval(0.1, 200.0), PROBABILITY]),
    *_pair("chdtr chdtrc", [NoRule("v")], "0.5 * gamma_density(0.5 * x, 0.5 * y)",
           [_SHAPE, _VARIATE]),
    *_pair("pdtrc pdtr", ["0"], "gamma_density(floor(x) + 1, y)", [_SHAPE, _VARIATE]),

    *_pair("betainc betaincc", _AB, beta_density("x", "y", "z", "1 - z"),
           [_SHAPE, _SHAPE, PROBABILITY]),
    *_pair("betaincinv betainccinv", _AB, _beta_quantile_slope("betainccinv"),
           [Interval(0.5, 50.0), Interval(0.5, 50.0), PROBABILITY],
           _beta_quantile_slope("betaincinv")),
    *_pair("fdtr fdtrc", [NoRule("dfn"), NoRule("dfd")], _F_DENSITY,
           [_SHAPE, _SHAPE, POSITIVE]),
    Op("stdtr", special.stdtr, [NoRule("df"), f"exp({student_log_density('x', 'y')})"],
       [_SHAPE, REALS]),
]
# fmt: on
