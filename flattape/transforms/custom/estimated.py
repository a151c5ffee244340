"""Defines `by_differences`, which gives a function estimated derivatives in place of exact ones."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from flattape.eager.rules.products import product
from flattape.eager.values.announcements import announcing
from flattape.errors import ArgumentError, describe, name_of, user_line
from flattape.introspect.recipes import Recipe, recipes
from flattape.tape.words import tags_in_use
from flattape.transforms.closures.captures import holds_active
from flattape.transforms.core.user_code import Function, check_callable, fail
from flattape.transforms.custom.differences import quietly
from flattape.transforms.custom.estimated_rule import EstimatedRule, Site
from flattape.transforms.custom.estimates import Accuracy, Estimates
from flattape.transforms.custom.probed_call import ProbedCall
from flattape.transforms.custom.steps import Step, checked
from flattape.transforms.jacobians import jacobian
from flattape.transforms.transformed import MadeByRecipe


class Estimate(NamedTuple):
    """A derivative by differences and its estimated error, each shaped like `jacobian`'s result."""

    derivative: Any
    error: Any


class ByDifferences(MadeByRecipe):
    """A function that `by_differences` has made."""

    def __init__(self, f: Function, step: Step, rtol: float, atol: float) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._step, self._rtol, self._atol = f, step, rtol, atol

    def __repr__(self) -> str:
        return f"<function by_differences({name_of(self._f)})>"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if not tags_in_use:
            return self._f(*args, **kwargs)
        call = ProbedCall(self._f, args, kwargs)
        if not call.has_inputs():
            return call.run_as_it_is()
        with announcing(name_of(self._f), args):
            x = call.run_first()
            with quietly():
                site, estimates = self._estimated(call)
                output = EstimatedRule(site, call, call.value, estimates).traced(x)
                call.check_repeats()
            return call.result(output, writes=True)

    def estimate(self, /, *args: object, argnums: int | Sequence[int] = 0, **kwargs: object) -> Any:
        """Return an `Estimate` of the derivative in the arguments at `argnums`, however poor."""
        if holds_active((self._f, args, kwargs)):
            cause = f"The estimate for {name_of(self._f)} cannot be differentiated."
            fail(ArgumentError, cause, "Give it plain values, from stop_gradient.", self._f)

        def linear_models(*args: object, **kwargs: object) -> Estimate:
            call = ProbedCall(self._f, args, kwargs)
            if not call.has_inputs():
                return Estimate(*[call.run_as_it_is()] * 2)
            x = call.run_first()
            with quietly():
                estimates = self._estimated(call)[1]
                call.check_repeats()
                matrices = estimates.slopes, estimates.errors
                return Estimate(*(call.result(product(matrix, x)) for matrix in matrices))

        return jacobian(linear_models, argnums)(*args, **kwargs)

    def _estimated(self, call: ProbedCall) -> tuple[Site, Estimates]:
        """Take the differences of a call whose first run has been made."""
        steps, name_entry = call.entries(self._step)
        accuracy = Accuracy(steps, self._rtol, self._atol)
        call.check_repeats()
        estimates = Estimates(call, call.point, call.value, accuracy)
        while call.take_in_writes():
            estimates = Estimates(call, call.point, call.value, accuracy)
        return Site(self._f, call.point, accuracy, name_entry, user_line()), estimates


@overload
def by_differences(
    f: Function, step: Step = None, *, rtol: float = ..., atol: float = ...
) -> ByDifferences: ...
@overload
def by_differences(
    *, step: Step = None, rtol: float = ..., atol: float = ...
) -> "functools.partial[ByDifferences]": ...
def by_differences(
    f: Function | None = None, step: Step = None, *, rtol: float = 1e-2, atol: float = 0.0
) -> "ByDifferences | functools.partial[ByDifferences]":
    """Return `f` with derivatives that are estimated by central differences, and so not exact.

    `step` is in the arguments' units; None has it chosen. A derivative raises `DifferencesError`
    if its estimated error passes the tolerances. Without `f`, this returns a decorator.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not (isinstance(tolerance, int | float | np.number) and 0 <= tolerance < math.inf):
            cause = f"{name} cannot be {tolerance!r}."
            raise ArgumentError(describe(cause, "Pass a finite number that is not negative."))
    options: dict[str, Any] = {"step": checked(step), "rtol": float(rtol), "atol": float(atol)}
    if f is None:
        return functools.partial(by_differences, **options)
    check_callable("by_differences", f)
    made = ByDifferences(f, **options)
    recipes[made] = Recipe(by_differences, f, options)
    return made
