"""Expressions that several rows and densities share. Each takes and returns source text."""

from collections.abc import Callable, Sequence
from functools import wraps


def phrase(function: Callable[..., str]) -> Callable[..., str]:
    """Bracket the arguments and the result, so that they nest whatever they hold."""
    return wraps(function)(lambda *parts: f"({function(*(f'({part})' for part in parts))})")


def polynomial(coefficients: Sequence[float], x: str) -> str:
    """Write a polynomial in `x` by Horner's rule. The constant term comes first."""
    *others, last = coefficients
    return "".join(f"({c!r} + ({x}) * " for c in others) + repr(last) + ")" * len(others)


@phrase
def over(a: str, b: str) -> str:
    """Write a / b so that a zero numerator wins, and still has its slope."""
    return f"chain({a}, 1 / {b}) if {b} == 0 else {a} / {b}"


@phrase
def close_to(a: str, b: str) -> str:
    """Write the test that `a` differs from `b` by less than half of `b`."""
    return f"absolute({a} - {b}) < 0.5 * {b}"


@phrase
def log_ratio(a: str, b: str) -> str:
    """Write log(a / b) so that it is accurate near 1, and where the ratio is out of range."""
    in_range = f"{a} / {b} > 1e-300 and {a} / {b} < inf"
    apart = f"log({a} / {b}) if {in_range} else log({a}) - log({b})"
    return f"log1p(({a} - {b}) / {b}) if {close_to(a, b)} else {apart}"


@phrase
def log1p_gap(a: str, b: str) -> str:
    """Write the slope of log1p(a * b) / b in b, as a series where the closed form cancels."""
    u = f"({a} * {b})"
    series = polynomial([(-1) ** (k + 1) * (k + 1) / (k + 2) for k in range(18)], u)
    closed = f"({u} / (1 + {u}) - log1p({u})) / {b} / {b}"
    return f"{a} * {a} * {series} if absolute({u}) < 0.1 else {closed}"


LARGE_FREEDOM = 50  # from here on, the asymptotic series of Student's t are exact in float64
# log(gamma((df + 1) / 2) / gamma(df / 2) / sqrt(df / 2)), in odd powers of 1 / df.
STUDENT_SERIES = [-1 / 4, 1 / 24, -1 / 20, 17 / 112, -31 / 36, 691 / 88]


@phrase
def student_log_density(df: str, t: str) -> str:
    """Write the log-density of Student's t, which stays accurate for a large or infinite `df`."""
    peak = (
        f"{polynomial(STUDENT_SERIES, f'1 / ({df} * {df})')} / {df} if {df} > {LARGE_FREEDOM} "
        f"else log(gamma(0.5 * {df} + 0.5) / gamma(0.5 * {df}) / sqrt(0.5 * {df}))"
    )
    decay = f"{t} * {t} if {df} == inf else ({df} + 1) * log1p({t} * {t} / {df})"
    return f"({peak}) - ln_root_2pi - 0.5 * ({decay})"
