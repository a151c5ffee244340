"""Declares the univariate log-densities once, in the expression language of the op table.

Any of the table's printers can print them, and their partials call only rows, so every order of
derivative exists.
"""

from dataclasses import dataclass
from typing import NamedTuple

from flattape.ops.phrases import (
    LARGE_FREEDOM,
    STUDENT_SERIES,
    log1p_gap,
    over,
    polynomial,
    student_log_density,
)

POSITIVE = "x > 0"


class Parameter(NamedTuple):
    """An argument of a density, with the log-density's partial derivative in it."""

    name: str
    domain: str | None = None  # a test of one entry, `x`; where it fails, the density is NaN
    partial: str | None = None  # None if it is discrete, and must be passive


@dataclass(frozen=True, eq=False)
class Density:
    """A univariate log-density, as expressions in the names of its parameters."""

    name: str
    parameters: list[Parameter]  # the data first
    support: str  # false if the point is NaN
    value: str  # of one data point within the support
    point: str = "k"  # the data, after any shift and scaling

    @property
    def outside(self) -> str:
        """The value of a point outside the support: -inf, or NaN if the point is NaN."""
        return f"-inf - absolute({self.point})"


Z = "((x - loc) / scale)"


def _located(name: str, shapes: list[Parameter], support: str, value: str, slope: str) -> Density:
    """Declare a family with `loc` and `scale`, from the log-density of `Z` and its slope."""
    parameters = [
        Parameter("x", None, f"({slope}) / scale"),
        *shapes,
        Parameter("loc", None, f"({slope}) / -scale"),
        Parameter("scale", POSITIVE, f"(-1 - chain({Z}, {slope})) / scale"),
    ]
    return Density(name, parameters, support, f"{value} - log(scale)", Z)


_ANYWHERE = f"{Z} * {Z} < inf"
_FROM_ZERO = f"{Z} >= 0 and {Z} < inf"
_STANDARD_LOG = f"(log({Z}) / s)"
_SPREAD = f"({Z} * {Z} / df)"
_PEAK_SERIES = [-(2 * k + 1) * c for k, c in enumerate(STUDENT_SERIES)]
_PEAK_SLOPE = (
    f"{polynomial(_PEAK_SERIES, '1 / (df * df)')} / (df * df) if df > {LARGE_FREEDOM} "
    "else 0.5 * (polygamma_step(0, 0.5 * df, 0.5) - 1 / df)"
)
_DECAY_SLOPE = f"({log1p_gap(_SPREAD, 1)} + {_SPREAD} / (1 + {_SPREAD}) / df)"
_SIGN = "(2 * k - 1)"
_COUNT = "(k == rint(k) and k >= 0)"

# fmt: off
NORM = _located("norm_logpdf", [], _ANYWHERE, f"-0.5 * ({Z} * {Z}) - ln_root_2pi", f"-{Z}")
LOGNORM = _located(
    "lognorm_logpdf",
    [Parameter("s", POSITIVE, f"({_STANDARD_LOG} * {_STANDARD_LOG} - 1) / s")],
    f"{Z} > 0 and {Z} < inf",
    f"-0.5 * {_STANDARD_LOG} * {_STANDARD_LOG} - log({Z}) - (log(s) + ln_root_2pi)",
    f"(-1 - {_STANDARD_LOG} / s) / {Z}")
T = _located(
    "t_logpdf",
    [Parameter("df", POSITIVE, f"({_PEAK_SLOPE}) + 0.5 * {_DECAY_SLOPE}")],
    _ANYWHERE, student_log_density("df", Z), f"-(1 + 1 / df) * {Z} / (1 + {_SPREAD})")
GAMMA = _located(
    "gamma_logpdf", [Parameter("a", POSITIVE, f"log({Z}) - digamma(a)")],
    _FROM_ZERO, f"xlogy(a - 1, {Z}) - {Z} - lgamma(a)", f"{over('a - 1', Z)} - 1")
BETA = _located(
    "beta_logpdf",
    [Parameter("a", POSITIVE, f"log({Z}) + polygamma_step(0, a, b)"),
     Parameter("b", POSITIVE, f"log1p(-{Z}) + polygamma_step(0, b, a)")],
    f"{Z} >= 0 and {Z} <= 1",
    f"xlog1py(b - 1, -{Z}) + xlogy(a - 1, {Z}) - betaln(a, b)",
    f"{over('a - 1', Z)} - {over('b - 1', f'1 - {Z}')}")
EXPON = _located("expon_logpdf", [], _FROM_ZERO, f"-{Z}", "-1")

POISSON = Density(
    "poisson_logpmf",
    [Parameter("k"), Parameter("mu", "x >= 0", f"{over('k', 'mu')} - 1")],
    _COUNT, "xlogy(k, mu) - lgamma(k + 1) - mu")
BERNOULLI_LOGIT = Density(
    "bernoulli_logit_logpmf",
    [Parameter("k"), Parameter("logit", "x == x", f"{_SIGN} * expit(-{_SIGN} * logit)")],
    f"{_COUNT} and k <= 1", f"log_expit({_SIGN} * logit)")
BINOM = Density(
    "binom_logpmf",
    [Parameter("k"), Parameter("n", "x == rint(x) and x >= 0"),
     Parameter("p", "x >= 0 and x <= 1", f"{over('k', 'p')} - {over('n - k', '1 - p')}")],
    f"{_COUNT} and k <= n",
    "lgamma(n + 1) - (lgamma(k + 1) + lgamma(n - k + 1)) + xlogy(k, p) + xlog1py(n - k, -p)")
NBINOM = Density(
    "nbinom_logpmf",
    [Parameter("k"), Parameter("n", POSITIVE, "polygamma_step(0, n, k) + log(p)"),
     Parameter("p", "x > 0 and x <= 1", f"n / p - {over('k', '1 - p')}")],
    _COUNT, "lgamma(n + k) - lgamma(k + 1) - lgamma(n) + n * log(p) + xlog1py(k, -p)")
# fmt: on
