"""Defines the decorator `custom_vjp`, which checks a call and decides if it needs the rule."""

import functools
import inspect
import operator
from collections.abc import Sequence
from types import MethodType
from typing import Any

from flattape.eager.values.announcements import announcing
from flattape.errors import ArgnumsError, InputTypeError, NoRuleError, describe, name_of
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.core.user_code import (
    Function,
    any_active,
    captured,
    check_callable,
    code_of,
    fail,
)
from flattape.transforms.custom.rule import CustomRule
from flattape.transforms.transformed import Reduction, reduced


class custom_vjp:
    """Wraps `f`, and gives it a derivative that you supply through `defvjp`.

    The arguments at `nondiff_argnums` may be anything, and get no derivative. The others, and the
    result, are floats, arrays or pytrees of them. Outside a transform, this just calls `f`.
    """

    def __init__(self, f: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable("custom_vjp", f)
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._nondiff = _positions(nondiff_argnums)
        self._rule: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Supply the derivative.

        `fwd(*args)` returns `(f(*args), residuals)`. `bwd(*nondiff_args, residuals, cotangent)`
        returns a tuple with a cotangent for each of the other arguments, or None for a zero one.
        """
        check_callable("defvjp", fwd)
        check_callable("defvjp", bwd)
        self._rule = fwd, bwd

    def __reduce__(self) -> Reduction:
        make = functools.partial(custom_vjp, nondiff_argnums=self._nondiff)
        return reduced(self, make, self._f, {"_rule": self._rule})

    def __copy__(self) -> "custom_vjp":
        copy = custom_vjp(self._f, self._nondiff)
        copy._rule = self._rule
        return copy

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not any_active([args, kwargs]):
            result = call_lifted(self._f, *args, **kwargs)
            if any_active(result):
                captured(name_of(self._f), self._f)
            return result
        if self._rule is None:
            cause = f"{name_of(self._f)} is a custom_vjp function, but has no rule yet."
            fail(NoRuleError, cause, "Call its .defvjp(fwd, bwd) first.", self._f)
        with announcing(name_of(self._f), args):
            return CustomRule(self._f, *self._rule).record(
                self._by_position(args, kwargs), self._nondiff
            )

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self._f)
        except ValueError:  # compiled code need not have one
            return None

    def _by_position(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[object, ...]:
        """Return all the arguments by position, with their defaults, as `fwd` takes them."""
        # The defaults of a compiled function, such as a ufunc's `out`, are no business of a rule.
        if self._signature and (kwargs or code_of(self._f)):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {k: v for k, v in bound.kwargs.items() if k in kwargs}
        if kwargs:
            cause = f"The keyword {next(iter(kwargs))!r} of {name_of(self._f)} has no position."
            fail(InputTypeError, cause, "Make it a positional parameter.", self._f)
        if self._nondiff and self._nondiff[-1] >= len(args):
            cause = f"nondiff_argnums is {self._nondiff}, but there are {len(args)} arguments."
            fail(ArgnumsError, cause, "Count the positions from 0.", self._f)
        return args


def _positions(nondiff_argnums: Sequence[int]) -> tuple[int, ...]:
    try:
        positions = sorted(map(operator.index, nondiff_argnums))
    except TypeError:
        positions = [-1]
    if min(positions, default=0) < 0 or len(set(positions)) < len(positions):
        cause = f"nondiff_argnums cannot be {nondiff_argnums!r}."
        raise ArgnumsError(describe(cause, "Pass a tuple of distinct positions, such as (0,)."))
    return tuple(positions)
