"""Functions of SciPy that are written in terms of rows, and so need no derivative rule.

Most are Python functions, which only lifted code brings here. The values are always SciPy's own.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import special

from flattape.eager.dispatch import rule
from flattape.eager.elementwise import TRACED_ROWS, as_ufunc, require_passive
from flattape.eager.operands import as_real, deliver, plain, with_value
from flattape.ops.call_printer import as_function
from flattape.ops.incomplete import beta_density
from flattape.ops.op import parse
from flattape.ops.python_printer import partials_from
from flattape.ops.table import BY_NAME

Function = Callable[..., Any]


def _restated(function: Function, formula: Function, /, *args: Any, **kwargs: Any) -> Any:
    value = function(*plain(args), **{name: plain(x) for name, x in kwargs.items()})
    if not np.size(value):
        return value
    with np.errstate(all="ignore"):  # SciPy has given the warnings and errors of the plain call
        return with_value(formula(*args, **kwargs), value)


def with_scipys_value(function: Function) -> Callable[[Function], Function]:
    """Register a formula that gives the derivatives of `function`, which gives the value."""
    return lambda formula: rule(function)(partial(_restated, function, formula))


@rule(special.polygamma)
def _polygamma(n: Any, x: Any) -> Any:
    return TRACED_ROWS["polygamma"](n, x)


@rule(special.zeta)
def _zeta(x: Any, q: Any = None, out: Any = None) -> Any:
    if q is None:
        return deliver(special.zeta(require_passive(as_real(x), "the parameter x of zeta")), out)
    return deliver(TRACED_ROWS["zeta"](x, q), out)


@with_scipys_value(special.factorial)
def _factorial(n: Any, exact: bool = False, extend: str = "zero") -> Any:
    n = as_real(n)
    return np.where((n >= 0) | (extend != "zero"), special.gamma(n + 1.0), 0.0)


@rule(special.comb)
def _comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    if exact:
        N, k = (require_passive(x, "comb with exact=True") for x in (N, k))
        return special.comb(N, k, exact=True, repetition=repetition)
    return _restated(special.comb, _inexact_comb, N, k, repetition=repetition)


def _inexact_comb(n: Any, k: Any, repetition: bool) -> Any:
    n, k = as_real(n), as_real(k)
    if repetition:
        n = n + k - 1.0
        if special.comb(0.5, 2, repetition=True):  # older releases cut this case off too
            return special.binom(n, k)
    return np.where((k <= n) & (k >= 0), special.binom(n, k), 0.0)


@with_scipys_value(special.multigammaln)
def _multigammaln(a: Any, d: Any) -> Any:
    return np.sum(special.gammaln(np.subtract.outer(as_real(a), np.arange(d) / 2)), axis=-1)


def _spherical(name: str, n: Any, z: Any, derivative: bool = False) -> Any:
    value = TRACED_ROWS[name](n, z)
    if not derivative:
        return value
    return _slope_of(name)(as_real(plain(n)), as_real(z), value)


@cache
def _slope_of(name: str) -> Any:
    return partials_from(BY_NAME[name], TRACED_ROWS)[-1]


for _name in ("spherical_jn", "spherical_yn", "spherical_in", "spherical_kn"):
    with_scipys_value(getattr(special, _name))(partial(_spherical, _name))


# The private ufuncs behind `pdf`, `pmf`, `cdf` and `sf` of three distributions in `scipy.stats`.
_BEHIND_DISTRIBUTIONS = {
    "_beta_pdf": ("x a b", beta_density("a", "b", "x", "1 - x")),
    "_binom_pmf": ("k n p", f"{beta_density('k + 1', 'n - k + 1', 'p', '1 - p')} / (n + 1)"),
    "_binom_cdf": ("k n p", "betaincc(k + 1, n - k, p) if k < n else 1"),
    "_binom_sf": ("k n p", "betainc(k + 1, n - k, p) if k < n else 0"),
    "_nbinom_pmf": ("k n p", f"{beta_density('n', 'k + 1', 'p', '1 - p')} * p / (n + k)"),
    "_nbinom_cdf": ("k n p", "betainc(n, k + 1, p)"),
    "_nbinom_sf": ("k n p", "betaincc(n, k + 1, p)"),
}


@cache
def _printed(name: str) -> Function:
    parameters, formula = _BEHIND_DISTRIBUTIONS[name]
    function = as_function(parse(formula), parameters.split(), TRACED_ROWS)
    return lambda *operands: function(*np.broadcast_arrays(*map(as_real, operands)))


def _behind_distribution(ufunc: Any, *operands: Any) -> Any:
    return _restated(ufunc, _printed(ufunc.__name__), *operands)


for _name in _BEHIND_DISTRIBUTIONS.keys() & vars(special._ufuncs):
    _ufunc = getattr(special._ufuncs, _name)
    rule(_ufunc)(as_ufunc(partial(_behind_distribution, _ufunc)))
