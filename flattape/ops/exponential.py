"""The rows for SciPy's relatives of exp and log, Box-Cox transforms and exponential integrals."""

import math

from scipy import special

from flattape.ops import elementary
from flattape.ops.op import (
    BELOW_OVERFLOW,
    ONE,
    ORDER,
    POSITIVE,
    PROBABILITY,
    Interval,
    NoRule,
    Op,
    from_scipy,
)
from flattape.ops.phrases import log1p_gap, phrase, polynomial

_ELEMENTARY = {op.name: op for op in elementary.ROWS}
_EXPONENT = Interval(-5.0, 5.0)


def _exprel_slope_near_zero(u: str) -> str:
    return polynomial([(k + 1) / math.factorial(k + 2) for k in range(17)], u)


@phrase
def _boxcox_in_exponent(base: str, log: str) -> str:
    """Write the slope in y of a Box-Cox transform, which is log * exprel(y * log)."""
    near = f"{log} * {log} * {_exprel_slope_near_zero(f'y * {log}')}"
    return f"{near} if absolute(y * {log}) < 0.5 else (chain({log}, {base} ** y) - out) / y"


def _inverse_boxcox(power: str) -> list[str]:
    """Write the partials of `power`, which is (1 + x * y) ** (1 / y)."""
    return [
        f"{power} ** (1 - y) if x * y == -1 else {power} / (1 + x * y)",
        f"{power} ** (1 - y) * x / y if x * y == -1 else chain({power}, {log1p_gap('x', 'y')})",
    ]


# fmt: off
ROWS = [
    *(_ELEMENTARY[name].computed_by(f"scipy_{name}", getattr(special, name))
      for name in ("cbrt", "exp2", "expm1", "log1p")),
    Op("cosm1", special.cosm1, ["-sin(x)"], ONE, cuda="-2 * square(sin(0.5 * x))"),
    Op("exprel", special.exprel,
       [f"{_exprel_slope_near_zero('x')} if absolute(x) < 0.5 else (exp(x) - out) / x"],
       [Interval(high=700.0)], cuda="1 if x == 0 else inf if x == inf else expm1(x) / x"),
    Op("logit", special.logit, ["1 / (x * (1 - x))"], [PROBABILITY],
       cuda="2 * arctanh(2 * x - 1) if x > 0.25 else log(x / (1 - x))"),
    Op("log_expit", special.log_expit, ["expit(-x)"], [BELOW_OVERFLOW],
       llvm=from_scipy("log_expit"), cuda="minimum(x, 0) - log1p(exp(-absolute(x)))"),

    Op("boxcox", special.boxcox, ["x ** (y - 1)", _boxcox_in_exponent("x", "log(x)")],
       [POSITIVE, _EXPONENT]),
    Op("boxcox1p", special.boxcox1p,
       ["(1 + x) ** (y - 1)", _boxcox_in_exponent("1 + x", "log1p(x)")],
       [Interval(-1.0), _EXPONENT]),
    Op("inv_boxcox", special.inv_boxcox, _inverse_boxcox("out"), [BELOW_OVERFLOW, _EXPONENT],
       llvm=from_scipy("inv_boxcox")),
    Op("inv_boxcox1p", special.inv_boxcox1p, _inverse_boxcox("inv_boxcox(x, y)"),
       [BELOW_OVERFLOW, _EXPONENT]),

    Op("exp1", special.exp1, ["-exp(-x) / x"], [Interval(0.0, 700.0)]),
    Op("expi", special.expi, ["exp(x) / x"], [BELOW_OVERFLOW]),
    Op("expn", special.expn,
       [NoRule("n"), "-out * (1 + 1 / y) if x < 1 else -expn(absolute(trunc(x) - 1), y)"],
       [ORDER, Interval(0.0, 700.0)], llvm=from_scipy("expn")),
]
# fmt: on
