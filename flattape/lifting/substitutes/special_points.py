"""Mends or refuses library code that takes a shortcut at a special point, and loses a slope."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from numpy.polynomial import polyutils
from numpy.typing import ArrayLike

from flattape.eager.values.callers import caller
from flattape.eager.values.dispatch import NO_RULE, RULES, rule
from flattape.eager.values.operands import as_real, plain, with_value
from flattape.eager.values.stand_in import ArrayOperand, RealArray, RealScalar
from flattape.eager.values.traced import Traced
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import (
    ModuleChooser,
    by_private_names,
    on_traced_views,
    when_traced,
)
from flattape.lifting.hooks.views import carries_traced
from flattape.lifting.substitutes.for_random import refuse_active

Coefficients = RealArray | Sequence[RealScalar]


def _is_needed(coefficients: ArrayOperand) -> np.ndarray:
    """Mark the coefficients that are nonzero or traced: a traced zero still has a derivative."""
    return np.array([c != 0 or isinstance(c, Traced) for c in as_real(coefficients)], bool)


@when_traced(polyutils.trimseq)
def _trimseq(seq: Coefficients) -> Coefficients:
    return seq[: max(len(np.trim_zeros(_is_needed(seq), "b")), 1)]


@rule(np.trim_zeros)
def _trim_zeros(filt: Any, trim: str = "fb", **options: object) -> object:
    """Trim zeros as NumPy does, but keep the traced ones that lead a `np.poly1d`."""
    if caller().f_code.co_qualname == np.poly1d.__init__.__qualname__:
        return filt[len(filt) - len(np.trim_zeros(_is_needed(filt), "f")) :]
    return RULES[NO_RULE](np.trim_zeros, filt, trim, **options)


@rule(np.gradient)
def _gradient(f: ArrayLike, *spacings: Any, **options: Any) -> object:
    """Compute `np.gradient`, with the derivatives in evenly spaced coordinates taken close by.

    NumPy would reduce such coordinates to one step, so they are made a little uneven.
    """
    grids = [as_real(x) if carries_traced([x]) else x for x in spacings]
    is_even = [
        isinstance(x, Traced) and x.size > 2 and not np.diff(plain(x), 2).any() for x in grids
    ]
    if not any(is_even):
        return RULES[NO_RULE](np.gradient, f, *spacings, **options)
    for i in np.flatnonzero(is_even):
        nudge = np.zeros(len(grids[i]))
        nudge[-1] = 2 * np.spacing(np.abs(plain(grids[i])).max())
        grids[i] = grids[i] + nudge
    exact = np.gradient(plain(f), *plain(spacings), **options)
    near = RULES[NO_RULE](np.gradient, f, *grids, **options)
    return tuple(map(with_value, near, exact)) if type(near) is tuple else with_value(near, exact)


def _for_covariance(function: FunctionType, args: Arguments) -> Callee | None:
    if carries_traced(args):
        return partial(on_traced_views, partial(_whiten_by_cholesky, function))
    return None


def _whiten_by_cholesky(
    original: FunctionType, self: Any, M: Any, *args: object, **kwargs: object
) -> None:
    """Initialise SciPy's `_PSD` so that its densities whiten with a Cholesky factor.

    SciPy itself uses eigenvectors, which have no derivative at `v * np.eye(n)`.
    """
    matrix = as_real(M)
    original(self, plain(matrix), *args, **kwargs)
    if self.rank < len(matrix):
        matrix.lack_rule("a singular covariance", "Add a small multiple of the identity.")
    factor = np.linalg.cholesky(matrix if kwargs.get("lower", True) else matrix.T)
    self._M, self.U = matrix, np.linalg.inv(factor).T
    self.log_pdet = with_value(2 * np.sum(np.log(np.diag(factor))), self.log_pdet)


def _for_rejection(function: FunctionType, args: Arguments) -> None:
    """Raise if the `kappa` of a von Mises-Fisher draw is active; else decline."""
    refuse_active("the kappa of a vonmises_fisher draw in 4 or more dimensions", args[2])


_MULTIVARIATE: dict[str, ModuleChooser] = {
    "_PSD.__init__": _for_covariance,
    "vonmises_fisher_gen._rejection_sampling": _for_rejection,
}
by_private_names(
    "scipy.stats._multivariate",
    lambda function, args: _MULTIVARIATE[function.__qualname__](function, args),
    *_MULTIVARIATE,
)
