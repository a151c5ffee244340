"""Differentiates the private ufuncs behind `pdf`, `pmf`, `cdf` and `sf` in `scipy.stats`."""

from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.rules.elementwise import TRACED_ROWS, as_ufunc
from flattape.eager.special.special import Function, restated
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real
from flattape.eager.values.stand_in import Real
from flattape.ops.call_printer import as_function
from flattape.ops.incomplete import beta_density
from flattape.ops.op import parse
from flattape.registry import if_present

_FORMULAS = {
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
    """Return the formula for the ufunc `name`, as a function of traced operands."""
    parameters, formula = _FORMULAS[name]
    function = as_function(parse(formula), parameters.split(), TRACED_ROWS)
    return lambda *operands: function(*np.broadcast_arrays(*map(as_real, operands)))


def _behind_distribution(ufunc: Function, name: str, *operands: ArrayLike) -> Real:
    return restated(ufunc, _printed(name), *operands)


for _name in _FORMULAS:
    for _ufunc in if_present(f"scipy.special._ufuncs.{_name}"):
        rule(_ufunc)(as_ufunc(partial(_behind_distribution, _ufunc, _name)))
