"""Records a flat function with a custom rule whose Jacobian comes from differences.

A large error is only refused by a sweep that needs that entry: `quad`, for one, also returns a
bound on its own error, which is all noise. Under nesting, the Jacobian is such a function again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flattape.eager.blocks.block_step import Derivatives, Seeds
from flattape.eager.blocks.zero_wins import matmul
from flattape.eager.rules.products import product
from flattape.eager.values.operands import words_of
from flattape.eager.values.stand_in import RealArray
from flattape.errors import DifferencesError, describe, name_of
from flattape.errors import Line as SourceLine
from flattape.tape.recording import Recording, refused
from flattape.tape.segments.blocks import Block
from flattape.transforms.core.user_code import Function, is_active
from flattape.transforms.custom.differences import FlatFunction
from flattape.transforms.custom.estimates import Accuracy, Estimates, Trouble
from flattape.transforms.custom.rule import CustomRule

_CAUSES = {
    Trouble.ROUGH: "It has a kink, a jump or noise here, or bends too much within the step.",
    Trouble.STAIRS: "It is a staircase at this step, as a search or rounding makes it.",
    Trouble.ROUNDING: "The step is so short that rounding hides the slope.",
    Trouble.DOMAIN: "It fails, or is not finite, on both sides of this point.",
}
_FIXES = {
    Trouble.ROUGH: "Tighten its tolerances, try another step, or move away from this point.",
    Trouble.STAIRS: "Tighten its tolerances, or take a step that spans hundreds of stairs.",
    Trouble.ROUNDING: "Take a longer step, or leave it out.",
    Trouble.DOMAIN: "Take a shorter step, or pass it variables that can move one at a time.",
}


class Site(NamedTuple):
    """What all the orders of one call share."""

    f: Function
    point: np.ndarray
    accuracy: Accuracy
    name_entry: Callable[[int], str]
    line: SourceLine


class EstimatedRule(CustomRule):
    """The rule of a flat `function`, whose `value` and `estimates` at the point are known."""

    def __init__(
        self,
        site: Site,
        function: FlatFunction,
        value: np.ndarray,
        estimates: Estimates,
        order: int = 1,
    ) -> None:
        super().__init__(site.f, self._forward, self._backward)
        self._site, self._value, self._estimates, self._order = site, value, estimates, order
        self._function: FlatFunction | None = function

    def traced(self, x: RealArray) -> Any:
        """Return the value, with derivatives at each level at which the input `x` has them."""
        return self.record((x,), ()) if is_active(x) else self._value

    def _forward(self, x: RealArray) -> tuple[RealArray, RealArray]:
        site, estimates = self._site, self._estimates
        function, self._function = self._function, None  # a sweep never calls it
        if not is_active(x):
            return self._value, estimates.slopes
        assert function is not None
        slopes, trusted = partial(_trusted_slopes, function, site.accuracy), estimates.trusted()
        higher = Estimates(slopes, site.point, trusted, site.accuracy)
        value = EstimatedRule(site, function, self._value, estimates, self._order).traced(x)
        jacobian = EstimatedRule(site, slopes, trusted, higher, self._order + 1).traced(x)
        return value, jacobian.reshape(estimates.slopes.shape)

    def _backward(self, jacobian: RealArray, cotangent: RealArray) -> tuple[RealArray]:
        with np.errstate(all="ignore"):
            self._check_needed(cotangent, jacobian, axis=0)
            return (product(cotangent, jacobian),)

    def result_tangents(self, recording: Recording, block: Block, tangents: Seeds) -> Derivatives:
        (jacobian,), (tangent,) = self._saved, tangents
        assert tangent is not None
        with np.errstate(all="ignore"):
            self._check_needed(tangent, jacobian, axis=1)
            return [product(jacobian, tangent)]

    def _check_needed(self, seeds: RealArray, jacobian: RealArray, axis: int) -> None:
        """Raise if the entries that `seeds` weigh along `axis` have too large an error together."""
        excess = np.moveaxis(self._estimates.excess, axis, 0)
        weights = abs(words_of(seeds))
        if is_active(jacobian) or not np.isfinite(weights).all():  # then each entry must do
            weights, excess = 1.0 * (weights != 0), np.maximum(excess, 0.0)
        totals = matmul(weights, excess)
        if (totals > 0).any():
            other = int(np.argmax(totals > 0))
            weighed = int(np.argmax(np.where(weights > 0, weights * excess[:, other], 0.0)))
            self._fail(*((other, weighed) if axis else (weighed, other)))

    def _fail(self, i: int, j: int) -> NoReturn:
        site, estimates = self._site, self._estimates
        trouble, step = Trouble(estimates.troubles[i, j]), site.accuracy.steps[j]
        what = "slope" if self._order == 1 else f"derivative of order {self._order}"
        is_one = self._order > 1 or len(self._value) == 1
        cause = (
            f"Differences cannot find the {what} of {name_of(site.f)}"
            + ("" if is_one else f" (number {i} of its results, from 0)")
            + f" in {site.name_entry(j)} = {site.point[j]:.10g}"
            + (f" at step={step:.3g}" if step > 0 else " at any step")
        )
        if np.isfinite(estimates.errors[i, j]):
            cause += f": {estimates.slopes[i, j]:.6g} may be off by {estimates.errors[i, j]:.2g}"
        cause += f". {_CAUSES[trouble]}"
        if trouble is Trouble.DOMAIN and estimates.failures[j]:
            cause += f" It raised {estimates.failures[j]}"
        fix = _FIXES[trouble]
        if (better := estimates.better_steps[i, j]) > 0:
            fix += f" step={better:.1g} would do."
        if trouble is not Trouble.DOMAIN:
            fix += " To accept this error, raise rtol or atol."
        raise refused(DifferencesError(describe(cause, fix, site.line)))


def _trusted_slopes(function: FlatFunction, accuracy: Accuracy, point: np.ndarray) -> np.ndarray:
    return Estimates(function, point, function(point), accuracy).trusted()
