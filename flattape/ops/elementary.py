"""The rows for arithmetic and the elementary functions."""

import math
import operator

import numpy as np
from scipy import special

from flattape.ops.op import BELOW_OVERFLOW, ONE, POSITIVE, REALS, TWO, UNIT, Interval, Op, PlainReal
from flattape.ops.phrases import polynomial


def _chain(x: PlainReal, y: PlainReal) -> PlainReal:
    """Multiply so that zero wins over inf and NaN."""
    product = np.multiply(x, y)
    if np.ndim(x) == 0 and 0.0 < abs(x) < math.inf:  # type: ignore[operator]
        return product
    spoilt = np.isnan(product)
    if not np.count_nonzero(spoilt):
        return product
    return np.where(spoilt & ((x == 0) | (y == 0)), 0.0, product)[()]


def _ieee_remainder(x: PlainReal, y: PlainReal) -> PlainReal:
    return np.vectorize(math.remainder, otypes=[float])(x, y)[()]


def _intrinsic(name: str) -> list[str]:
    """Return the names of LLVM's intrinsic and of the C function for one operation."""
    return [f"llvm.{name}.f64", name]


def _share(selected: str) -> str:
    """Write the partial of an extremum: 1 where `selected` holds, which tied operands share."""
    return f"(0.5 if x == y else 1) if {selected} else 0"


_AT_ORIGIN = "(x == 0) & (y == 0)"
# x - out is a whole multiple of y, which rounding recovers exactly.
_REMAINDER = ["1", "-rint((x - out) / y)"]
_NAN_WINS = [_share("out == x or x != x"), _share("out == y or (y != y and x == x)")]
_NAN_LOSES = [_share("out == x"), _share("out == y")]
# The closed form cancels near 0, where the Taylor series takes over.
_SINC_SERIES = [
    (-1) ** k * 2 * k * math.pi ** (2 * k) / math.factorial(2 * k + 1) for k in range(1, 9)
]
_SINC = f"x * {polynomial(_SINC_SERIES, 'x * x')} if absolute(x) < 0.2 else (cos(pi * x) - out) / x"


def _over_squared_radius(numerator: str) -> str:
    """Write a partial of arctan2, which is 0 at the origin and at infinity."""
    radius = "hypot(x, y)"
    return f"0 if {radius} == 0 or {radius} == inf else {numerator} / {radius} / {radius}"


def _softmax_weight(a: str, b: str, scale: str) -> str:
    """Write the partial of logaddexp in `a`. Two equal infinities share the slope."""
    return f"0.5 if x == y and absolute(x) == inf else expit({scale}({a} - {b}))"


# fmt: off
_POWER = Op("power", np.power, ["chain(y, x ** (y - 1))", "chain(out, log(x))"],
            [Interval(0.0, 1e3), Interval(-30.0, 30.0)], operator.pow, [math.pow],
            [*_intrinsic("pow"), "ft.pow"], cuda="exact_power", quotients={0: ("y * out", "x")})

ROWS = [
    # Arithmetic
    Op("add", np.add, ["1", "1"], TWO, operator.add, llvm=["fadd"], cuda="x + y"),
    Op("subtract", np.subtract, ["1", "-1"], TWO, operator.sub, llvm=["fsub"], cuda="x - y"),
    Op("multiply", np.multiply, ["y", "x"], TWO, operator.mul, llvm=["fmul"], cuda="x * y"),
    Op("divide", np.divide, ["1 / y", "-out / y"], TWO, operator.truediv, llvm=["fdiv"],
       cuda="x / y", quotients={0: ("1", "y"), 1: ("-out", "y")}),
    Op("negative", np.negative, ["-1"], ONE, operator.neg, llvm=["fneg"], cuda="-x"),
    Op("positive", np.positive, ["1"], ONE, operator.pos, [np.conjugate], cuda="x"),
    Op("reciprocal", np.reciprocal, ["-out * out"], ONE, cuda="1 / x",
       quotients={0: ("-out", "x")}),
    # The product of the chain rule, in which zero wins over inf and NaN.
    Op("chain", _chain, ["y", "x"], TWO,
       formula="0 if x == 0 or y == 0 else x * y"),

    # Powers and roots
    _POWER,
    _POWER.computed_by("float_power", np.float_power, cuda="exact_power"),
    Op("square", np.square, ["2 * x"], ONE, cuda="x * x"),
    # Adding 0 turns the root of -0.0 into +0.0.
    Op("sqrt", np.sqrt, ["0.5 / (out + 0)"], [POSITIVE], math.sqrt, llvm=_intrinsic("sqrt")),
    Op("cbrt", np.cbrt, ["1 / (3 * out * out)"], ONE, math.cbrt, llvm=["cbrt"]),
    Op("hypot", np.hypot, ["0 if out == 0 else x / out", "0 if out == 0 else y / out"], TWO,
       math.hypot, llvm=["hypot"], ties_if=_AT_ORIGIN),

    # Remainders and rounding
    Op("remainder", np.remainder, _REMAINDER, TWO, operator.mod, cuda="floored_remainder"),
    Op("fmod", np.fmod, _REMAINDER, TWO, math.fmod, llvm=["frem", "fmod"]),
    Op("ieee_remainder", _ieee_remainder, _REMAINDER, TWO, math.remainder, llvm=["remainder"]),
    Op("floor_divide", np.floor_divide, ["0", "0"], TWO, operator.floordiv,
       cuda="floored_quotient"),
    Op("floor", np.floor, ["0"], ONE, llvm=_intrinsic("floor"), ties_if="x == out"),
    Op("ceil", np.ceil, ["0"], ONE, llvm=_intrinsic("ceil"), ties_if="x == out"),
    Op("trunc", np.trunc, ["0"], ONE, llvm=_intrinsic("trunc")),
    Op("rint", np.rint, ["0"], ONE,
       llvm=[symbol for name in ("rint", "nearbyint", "roundeven") for symbol in _intrinsic(name)]),
    Op("fraction", lambda x: np.modf(x)[0], ["1"], ONE,
       cuda="copysign(0 if absolute(x) == inf else x - trunc(x), x)"),

    # Signs, steps and extrema
    Op("absolute", np.absolute, ["sign(x)"], ONE, abs, [np.fabs, math.fabs], _intrinsic("fabs"),
       ties_if="x == 0"),
    Op("sign", np.sign, ["0"], ONE, formula="1 if x > 0 else -1 if x < 0 else 0 if x == 0 else x",
       ties_if="x == 0"),
    Op("copysign", np.copysign, ["sign(x) * copysign(1, y)", "0"], TWO, math.copysign,
       llvm=_intrinsic("copysign"), ties_if="(x == 0) | (y == 0)"),
    Op("heaviside", np.heaviside, ["0", "1 if x == 0 else 0"], TWO,
       cuda="0 if x < 0 else 1 if x > 0 else y if x == 0 else x", ties_if="x == 0"),
    Op("maximum", np.maximum, _NAN_WINS, TWO, cuda="x if x > y or x != x else y", ties_if="x == y"),
    Op("minimum", np.minimum, _NAN_WINS, TWO, cuda="x if x < y or x != x else y", ties_if="x == y"),
    Op("fmax", np.fmax, _NAN_LOSES, TWO, llvm=["llvm.maxnum.f64", "fmax"], ties_if="x == y"),
    Op("fmin", np.fmin, _NAN_LOSES, TWO, llvm=["llvm.minnum.f64", "fmin"], ties_if="x == y"),

    # The floating-point format
    Op("ldexp", lambda x, y: np.ldexp(x, np.asarray(y).astype(np.int64)), ["exp2(y)", "0"],
       [REALS, Interval(-100.0, 100.0, whole=True)], aliases=[np.ldexp, math.ldexp],
       cuda="times_power_of_two"),
    Op("mantissa", lambda x: np.frexp(x)[0], ["1 if x == 0 else out / x"], ONE, cuda="mantissa_of"),
    Op("nextafter", np.nextafter, ["1", "0"], TWO, math.nextafter, llvm=["nextafter"]),
    Op("spacing", np.spacing, ["0"], ONE, cuda="nextafter(x, -inf if x < 0 else inf) - x"),

    # Exponentials and logarithms
    Op("exp", np.exp, ["out"], [BELOW_OVERFLOW], math.exp, llvm=_intrinsic("exp")),
    Op("exp2", np.exp2, ["ln2 * out"], [BELOW_OVERFLOW], math.exp2, llvm=_intrinsic("exp2")),
    Op("exp10", special.exp10, ["ln10 * out"], [Interval(-300.0, 300.0)],
       llvm=_intrinsic("exp10")),
    Op("expm1", np.expm1, ["exp(x)"], [BELOW_OVERFLOW], math.expm1, llvm=["expm1"]),
    Op("log", np.log, ["1 / x"], [POSITIVE], math.log, llvm=_intrinsic("log"),
       quotients={0: ("1", "x")}),
    Op("log2", np.log2, ["1 / ln2 / x"], [POSITIVE], math.log2, llvm=_intrinsic("log2"),
       quotients={0: ("1 / ln2", "x")}),
    Op("log10", np.log10, ["1 / ln10 / x"], [POSITIVE], math.log10, llvm=_intrinsic("log10"),
       quotients={0: ("1 / ln10", "x")}),
    Op("log1p", np.log1p, ["1 / (1 + x)"], [Interval(-1.0)], math.log1p, llvm=["log1p"]),
    Op("expit", special.expit, ["out * expit(-x)"], [BELOW_OVERFLOW], formula="1 / (1 + exp(-x))"),
    Op("logaddexp", np.logaddexp, [_softmax_weight("x", "y", ""), _softmax_weight("y", "x", "")],
       TWO, cuda="x + ln2 if x == y else maximum(x, y) + log1p(exp(-absolute(x - y)))"),
    Op("logaddexp2", np.logaddexp2,
       [_softmax_weight("x", "y", "ln2 * "), _softmax_weight("y", "x", "ln2 * ")], TWO,
       cuda="x + 1 if x == y else maximum(x, y) + log1p(exp2(-absolute(x - y))) / ln2"),

    # Circular functions
    Op("sin", np.sin, ["cos(x)"], ONE, math.sin, llvm=_intrinsic("sin")),
    Op("cos", np.cos, ["-sin(x)"], ONE, math.cos, llvm=_intrinsic("cos")),
    Op("tan", np.tan, ["1 + out * out"], ONE, math.tan, llvm=_intrinsic("tan")),
    Op("arcsin", np.arcsin, ["1 / sqrt((1 - x) * (1 + x))"], [UNIT], math.asin,
       llvm=_intrinsic("asin")),
    Op("arccos", np.arccos, ["-1 / sqrt((1 - x) * (1 + x))"], [UNIT], math.acos,
       llvm=_intrinsic("acos")),
    Op("arctan", np.arctan, ["1 / (1 + x * x)"], ONE, math.atan, llvm=_intrinsic("atan")),
    Op("arctan2", np.arctan2,
       [_over_squared_radius("y"), _over_squared_radius("-x")], TWO, math.atan2,
       llvm=_intrinsic("atan2"), ties_if=_AT_ORIGIN),
    Op("radians", np.radians, ["pi / 180"], ONE, math.radians, [np.deg2rad], cuda="x * (pi / 180)"),
    Op("degrees", np.degrees, ["180 / pi"], ONE, math.degrees, [np.rad2deg], cuda="x * (180 / pi)"),
    Op("sinc", np.sinc, [_SINC], [Interval(-30.0, 30.0)],
       cuda="1 if x == 0 else sin(pi * x) / (pi * x)"),

    # Hyperbolic functions
    Op("sinh", np.sinh, ["cosh(x)"], [BELOW_OVERFLOW], math.sinh, llvm=_intrinsic("sinh")),
    Op("cosh", np.cosh, ["sinh(x)"], [BELOW_OVERFLOW], math.cosh, llvm=_intrinsic("cosh")),
    Op("tanh", np.tanh, ["1 / cosh(x) / cosh(x)"], ONE, math.tanh, llvm=_intrinsic("tanh")),
    Op("arcsinh", np.arcsinh, ["1 / hypot(x, 1)"], ONE, math.asinh, llvm=["asinh"]),
    Op("arccosh", np.arccosh, ["1 / (sqrt(x - 1) * sqrt(x + 1))"], [Interval(1.0)], math.acosh,
       llvm=["acosh"]),
    Op("arctanh", np.arctanh, ["1 / ((1 - x) * (1 + x))"], [UNIT], math.atanh, llvm=["atanh"]),
]
# fmt: on
