"""The rows for the gamma and beta functions and their relatives."""

import math

import numpy as np
from scipy import special

from flattape.ops.op import ORDER, POSITIVE, Interval, NoRule, Op, PlainReal, from_scipy
from flattape.ops.phrases import phrase
from flattape_kernels.cpu.special import polygamma_step, polygamma_steps

_MODERATE = Interval(-100.0, 100.0)


def _polygamma_step(*operands: PlainReal) -> PlainReal:
    if not any(getattr(x, "shape", ()) for x in operands):
        return np.float64(polygamma_step(*map(float, operands)))
    out = np.empty(np.broadcast(*operands).shape)
    flat = [np.broadcast_to(x, out.shape).flatten() for x in operands]
    polygamma_steps(*flat, out.reshape(-1))
    return out


@phrase
def _turn(x: str) -> str:
    """Write pi * x less the nearest multiple of pi, which is taken off exactly."""
    return f"pi * ({x} - rint({x}))"


@phrase
def _digamma(x: str) -> str:
    """Write digamma(x), reflected for a negative x, since SciPy's loses digits near its poles."""
    return f"digamma({x}) if {x} > 0 else digamma(1 - {x}) - pi * cos({_turn(x)}) / sin({_turn(x)})"


@phrase
def _is_pole(x: str) -> str:
    return f"{x} <= 0 and {x} == rint({x})"


@phrase
def _rgamma_slope(x: str) -> str:
    """Write the slope of 1 / gamma(x), in a reflected form that holds at gamma's poles too."""
    wave = f"cos({_turn(x)}) - digamma(1 - {x}) * sin({_turn(x)}) / pi"
    reflected = f"cos(pi * rint({x})) * gamma(1 - {x}) * ({wave})"
    return f"-rgamma({x}) * digamma({x}) if {x} > 0.5 else {reflected}"


@phrase
def _ratio_slope(top: str, bottom: str) -> str:
    """Write the slope of gamma(top) / gamma(bottom) as both move, for where the ratio is 0."""
    return f"gamma({top}) * (digamma({top}) * rgamma({bottom}) + {_rgamma_slope(bottom)})"


_LOG_BETA = ["-polygamma_step(0, x, y)", "-polygamma_step(0, y, x)"]
_POCH = [
    f"{_ratio_slope('x + y', 'x')} if {_is_pole('x')} and out == 0 "
    "else out * polygamma_step(0, x, y)",
    f"out * {_digamma('x + y')}",
]
_REST = "(x - y + 1)"  # binom is gamma(x + 1) / gamma(y + 1) / gamma(_REST)
# Near its zeros, the value times a difference of digammas is 0 times infinity, or close to it.
_AMONG_ZEROS = f"({_is_pole(_REST)} or (({_REST} < 0.5 and x > -0.5) and y < 150))"
_BINOM = [
    f"rgamma(y + 1) * {_ratio_slope('x + 1', _REST)} if {_AMONG_ZEROS} "
    f"else out * polygamma_step(0, {_REST}, y)",
    f"gamma(x + 1) * ({_rgamma_slope('y + 1')} * rgamma({_REST}) "
    f"- rgamma(y + 1) * {_rgamma_slope(_REST)}) if {_AMONG_ZEROS} or {_is_pole('y + 1')} "
    "else out * polygamma_step(0, y + 1, x - 2 * y)",
]

# fmt: off
_LGAMMA = Op("lgamma", special.gammaln, [_digamma("x")], [Interval(-100.0)], math.lgamma,
             llvm=["lgamma"], cuda="log_gamma")
ROWS = [
    Op("gamma", special.gamma, [f"out * {_digamma('x')}"], [_MODERATE], math.gamma,
       llvm=["numba_gamma", "tgamma"]),
    _LGAMMA,
    _LGAMMA.computed_by("loggamma", special.loggamma, domain=[POSITIVE],
                        cuda="lgamma(x) if x >= 0 else inf - inf"),
    Op("gammasgn", special.gammasgn, ["0"], [_MODERATE]),
    Op("rgamma", special.rgamma, [_rgamma_slope("x")], [_MODERATE], llvm=from_scipy("rgamma")),
    Op("digamma", special.digamma, ["polygamma(1, x)"], [Interval(-100.0)], llvm=from_scipy("psi"),
       cuda="psi"),
    Op("polygamma", lambda x, y: special.polygamma(x, y)[()], [NoRule("n"), "polygamma(x + 1, y)"],
       [ORDER, POSITIVE], llvm=["flattape_polygamma"]),
    # polygamma(x, y + z) - polygamma(x, y), without the cancellation.
    Op("polygamma_step", _polygamma_step,
       [NoRule("n"), "polygamma_step(x + 1, y, z)", "polygamma(x + 1, y + z)"],
       [ORDER, POSITIVE, POSITIVE], llvm=["flattape_polygamma_step"]),
    Op("zeta", lambda x, y: special.zeta(x, y), [NoRule("x"), "-x * zeta(x + 1, y)"],
       [Interval(1.0, 20.0), POSITIVE], llvm=["flattape_zeta"]),
    Op("poch", special.poch, _POCH, [_MODERATE, Interval(-30.0, 30.0)]),
    Op("binom", special.binom, _BINOM, [Interval(-30.0, 100.0), Interval(-30.0, 30.0)]),
    Op("beta", special.beta, [f"out * {slope}" for slope in _LOG_BETA],
       [Interval(0.0, 80.0)] * 2),
    Op("betaln", special.betaln, _LOG_BETA, [POSITIVE] * 2, llvm=from_scipy("betaln")),
]
# fmt: on
