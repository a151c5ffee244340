"""The rows for Bessel functions, which have slopes in their argument and not in their order."""

import numpy as np
from scipy import special

from flattape.ops.op import BELOW_OVERFLOW, ONE, ORDER, Interval, NoRule, Op, PlainReal, from_scipy
from flattape.ops.phrases import phrase

_REAL_ORDER = Interval(-10.0, 10.0)
_RADIUS = Interval(0.0, 700.0)
_FAR_RADIUS = Interval(0.0, 1e8)
_HANKEL_TERMS = 21


def _halves(function: str, v: str, x: str, sign: str = "+") -> str:
    """Write the slope of J, Y (with the sign "-"), I or -K, from the orders on either side."""
    return f"(0.5 * {function}({v} - 1, {x}) {sign} 0.5 * {function}({v} + 1, {x}))"


def _of_any_order(function: str, sign: str) -> str:
    """Write the slope of J, Y or I. A fractional order x takes it from x and x + 1 alone.

    Near a whole order, these functions are too sensitive for the rounding of x - 1.
    """
    upwards = f"x / y * out {sign} {function}(x + 1, y)"
    return f"({_halves(function, 'x', 'y', sign)} if x == rint(x) or y == 0 else {upwards})"


@phrase
def _hankel_slope(v: str, x: str) -> str:
    """Write the slope of Hankel's series for sqrt(2 / pi) * kve(v, x), times -x * sqrt(x)."""
    terms = "".join(
        f"({k - 0.5} + (4 * {v} * {v} - {(2 * k - 1) ** 2}) / ({8 * k} * {x}) * "
        for k in range(1, _HANKEL_TERMS)
    )
    return f"{terms}{_HANKEL_TERMS - 0.5}{')' * (_HANKEL_TERMS - 1)}"


def _is_far(v: str, x: str) -> str:
    """Write the test for where the scaled functions are so flat that their recurrences cancel."""
    return f"absolute({x}) > 22 + {v} * {v}"


def _ive_slope(v: str, x: str, neighbours: str) -> str:
    far = f"-sign(out) * {_hankel_slope(v, f'-absolute({x})')} / {x} / sqrt(2 * pi * absolute({x}))"
    return f"{far} if {_is_far(v, x)} else {neighbours} - sign({x}) * out"


def _kve_slope(v: str, x: str, neighbours: str) -> str:
    far = f"-{_hankel_slope(v, x)} / {x} * sqrt(0.5 * pi / {x})"
    return f"{far} if {_is_far(v, x)} else out - {neighbours}"


def _spherical(letter: str, signs: str, domain: Interval, formula: str) -> Op:
    """Return the row of a spherical Bessel function, whose `letter` is j, y, i or k.

    `signs` are those of the lower and the higher order in the slope.
    """
    name, n = f"spherical_{letter}n", "trunc(x)"

    def value(order: PlainReal, z: PlainReal) -> PlainReal:
        return np.asarray(getattr(special, name)(order, z))[()]

    lower, higher = f"chain({n}, {name}(absolute({n} - 1), y))", f"({n} + 1) * {name}({n} + 1, y)"
    slope = f"(0 {signs[0]} {lower} {signs[1]} {higher}) / (2 * {n} + 1)"
    return Op(name, value, [NoRule("n"), slope], [ORDER, domain], formula=formula)


def _of_half_order(function: str) -> str:
    """Write a spherical function at abs(y), from the cylindrical one of order x + 0.5."""
    return f"sqrt(0.5 * pi / absolute(y)) * {function}(x + 0.5, absolute(y))"


def _regular(function: str) -> str:
    """Write a spherical function that is finite at y = 0, for either sign of y."""
    return f"(1 if x == 0 else 0) if y == 0 else sign(y) ** x * {_of_half_order(function)}"


def _row(name: str, partials: list[str | NoRule], domain: list[Interval]) -> Op:
    return Op(name, getattr(special, name), partials, domain, llvm=from_scipy(name))


_I0 = _row("i0", ["i1(x)"], [BELOW_OVERFLOW])

# fmt: off
ROWS = [
    _row("jv", [NoRule("v"), _of_any_order("jv", "-")], [_REAL_ORDER, _RADIUS]),
    _row("j0", ["-j1(x)"], [BELOW_OVERFLOW]),
    _row("j1", [_halves("jv", "1", "x", "-")], [BELOW_OVERFLOW]),
    _row("yv", [NoRule("v"), _of_any_order("yv", "-")], [_REAL_ORDER, _RADIUS]),
    _row("yn", [NoRule("n"), _halves("yv", "trunc(x)", "y", "-")], [ORDER, _RADIUS]),
    _row("y0", ["-y1(x)"], [_RADIUS]),
    _row("y1", ["y0(x) - out / x"], [_RADIUS]),

    _row("iv", [NoRule("v"), _of_any_order("iv", "+")], [_REAL_ORDER, _RADIUS]),
    _I0,
    Op("numpy_i0", lambda x: np.i0(x)[()], _I0.partials, _I0.domain, aliases=[np.i0]),
    _row("i1", [_halves("iv", "1", "x")], [BELOW_OVERFLOW]),
    _row("ive", [NoRule("v"), _ive_slope("x", "y", _of_any_order("ive", "+"))],
         [_REAL_ORDER, _FAR_RADIUS]),
    _row("i0e", [_ive_slope("0", "x", "i1e(x)")], ONE),
    _row("i1e", [_ive_slope("1", "x", "(0.5 * (i0e(x) + ive(2, x)))")], ONE),

    _row("kv", [NoRule("v"), f"-{_halves('kv', 'x', 'y')}"], [_REAL_ORDER, _RADIUS]),
    Op("kn", special.kn, [NoRule("n"), f"-{_halves('kv', 'trunc(x)', 'y')}"], [ORDER, _RADIUS]),
    _row("k0", ["-k1(x)"], [_RADIUS]),
    _row("k1", ["-k0(x) - out / x"], [_RADIUS]),
    _row("kve", [NoRule("v"), _kve_slope("x", "y", _halves("kve", "x", "y"))],
         [_REAL_ORDER, _FAR_RADIUS]),
    _row("k0e", [_kve_slope("0", "x", "k1e(x)")], [Interval(0.0)]),
    _row("k1e", [_kve_slope("1", "x", "(k0e(x) + out / x)")], [Interval(0.0)]),

    _spherical("j", "+-", _RADIUS, _regular("jv")),
    _spherical("y", "+-", _RADIUS, f"sign(y) ** (x + 1) * {_of_half_order('yv')}"),
    _spherical("i", "++", _RADIUS, _regular("iv")),
    _spherical("k", "--", _RADIUS, _of_half_order("kv")),
]
# fmt: on
