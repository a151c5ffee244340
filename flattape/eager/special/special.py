"""Writes functions of SciPy in terms of rows, so that they need no derivative rule.

Most are Python functions, which only lifted code brings here. The values are always SciPy's own.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from flattape.eager.rules.elementwise import TRACED_ROWS, require_passive
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import Out, as_real, deliver, plain, with_value
from flattape.eager.values.stand_in import Real, RealArray
from flattape.ops.python_printer import partials_from
from flattape.ops.table import BY_NAME

Function = Callable[..., Real]


def restated(function: Function, formula: Function, /, *args: object, **kwargs: object) -> Real:
    """Return the value of `function`, with the derivatives of `formula` at the same arguments."""
    value = function(*plain(args), **{name: plain(x) for name, x in kwargs.items()})
    if not np.size(value):
        return value
    with np.errstate(all="ignore"):  # SciPy has given the warnings and errors of the plain call
        return with_value(formula(*args, **kwargs), value)


def with_scipys_value(function: Function) -> Callable[[Function], Function]:
    """Register a formula that gives the derivatives of `function`, which gives the value."""
    return lambda formula: rule(function)(partial(restated, function, formula))


@rule(special.polygamma)
def _polygamma(n: ArrayLike, x: ArrayLike) -> Real:
    return TRACED_ROWS["polygamma"](n, x)


@rule(special.zeta)
def _zeta(x: ArrayLike, q: ArrayLike | None = None, out: Out = None) -> Real:
    if q is None:
        return deliver(special.zeta(require_passive(as_real(x), "the parameter x of zeta")), out)
    return deliver(TRACED_ROWS["zeta"](x, q), out)


@with_scipys_value(special.factorial)
def _factorial(n: ArrayLike, exact: bool = False, extend: str = "zero") -> RealArray:
    n = as_real(n)
    return np.where((n >= 0) | (extend != "zero"), special.gamma(n + 1.0), 0.0)


@rule(special.comb)
def _comb(N: ArrayLike, k: ArrayLike, *, exact: bool = False, repetition: bool = False) -> Real:
    if exact:
        N, k = (require_passive(x, "comb with exact=True") for x in (N, k))
        return special.comb(N, k, exact=True, repetition=repetition)
    return restated(special.comb, _inexact_comb, N, k, repetition=repetition)


def _inexact_comb(n: ArrayLike, k: ArrayLike, repetition: bool) -> Real:
    n, k = as_real(n), as_real(k)
    if repetition:
        n = n + k - 1.0
        if special.comb(0.5, 2, repetition=True):  # older releases cut this case off too
            return special.binom(n, k)
    return np.where((k <= n) & (k >= 0), special.binom(n, k), 0.0)


@with_scipys_value(special.multigammaln)
def _multigammaln(a: ArrayLike, d: int) -> Real:
    return np.sum(special.gammaln(np.subtract.outer(as_real(a), np.arange(d) / 2)), axis=-1)


def _spherical(name: str, n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Real:
    order, z = require_passive(as_real(n), f"the parameter n of {name}"), as_real(z)
    whole = np.trunc(order)
    result = TRACED_ROWS[name](whole, z)
    if derivative:
        result = _slope_of(name)(whole, z, result)
    if np.all(order == whole):
        return result
    # SciPy truncates the order, but some releases reflect to z < 0 as if a fraction were odd.
    given, truncated = (getattr(special, name)(x % 2, -1.0) for x in (order, whole))
    return np.where((z < 0) & (given * truncated < 0), -1.0, 1.0) * result


@cache
def _slope_of(name: str) -> Any:
    return partials_from(BY_NAME[name], TRACED_ROWS)[-1]


for _name in ("spherical_jn", "spherical_yn", "spherical_in", "spherical_kn"):
    with_scipys_value(getattr(special, _name))(partial(_spherical, _name))
