"""Lifts NumPy's own Python code, for the functions that have no rule.

The private names of NumPy that this needs are all here. Each may be missing.
"""

from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.rules.no_derivative import without_rule
from flattape.eager.rules.refusals import REFUSED
from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import borrower, check_none_escapes, loans
from flattape.eager.values.callers import called_by_lifted_code
from flattape.eager.values.dispatch import NO_RULE, RULES, rule
from flattape.eager.values.operands import (
    as_real,
    deliver,
    innermost,
    plain,
    shape_of,
    traced_within,
)
from flattape.eager.values.stand_in import Real, RealArray
from flattape.introspect.search import check_nothing_hidden
from flattape.lifting.bytecode.lifted import lifted_of
from flattape.lifting.bytecode.tables import Callee
from flattape.lifting.hooks.calls import call, when_traced
from flattape.lifting.hooks.views import carries_traced, traced_views
from flattape.registry import if_present

__tracebackhide__ = True


def python_implementation(function: Callee) -> FunctionType | None:
    """Return the Python code behind a NumPy function, or None if it has none or is refused."""
    found = getattr(function, "_implementation", function)
    return found if type(found) is FunctionType and function not in REFUSED else None


@rule(NO_RULE)
def _lift_or_refuse(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Run a function's Python code lifted. If it has none, only passive arguments can pass."""
    implementation = python_implementation(function)
    copy = implementation and lifted_of(implementation)
    if not copy:
        check_nothing_hidden(function, args, kwargs)
        return without_rule(function, *args, **kwargs)
    recording = innermost(traced_within([args, list(kwargs.values())]))
    before = set(loans)
    try:
        result = traced_views(call(copy, *args, **kwargs))
        return _owned(result, before, kwargs.get("out"))
    finally:
        result = None  # it would keep NumPy's work arrays alive
        if recording is not None and loans:
            check_none_escapes(recording, before)


def _owned(result: Any, before: set[int], out: object) -> Any:
    """Return `result`, copying any array that lies in one of NumPy's borrowed work arrays."""
    if type(result) in (tuple, list):
        return type(result)(_owned(part, before, out) for part in result)
    if isinstance(result, tuple):
        return type(result)(*(_owned(part, before, out) for part in result))
    if type(result) is not Array or result.start or not borrower(result.words):
        return result
    words = result.words
    is_users = id(words if words.base is None else words.base) in before or words is out
    return result if is_users and called_by_lifted_code() else result.copy("K")


class _ArrayConverter:
    """A substitute for NumPy's helper that converts arguments, and wraps results as they were."""

    def __init__(self, original: Callee, *operands: ArrayLike) -> None:
        self._plain: Any = original(*plain(operands))
        self._operands = operands
        self.scalar_input = self._plain.scalar_input

    def __len__(self) -> int:
        return len(self._operands)

    def __getitem__(self, index: int) -> RealArray:
        return self.as_arrays(pyscalars="convert")[index]

    def as_arrays(self, **options: object) -> tuple[Any, ...]:
        arrays = self._plain.as_arrays(**options)
        return tuple(
            np.reshape(as_real(operand), np.shape(array))[...]
            if carries_traced([operand])
            else array
            for operand, array in zip(self._operands, arrays, strict=True)
        )

    def result_type(self, *args: object, **options: object) -> np.dtype:
        return self._plain.result_type(*args, **options)

    def wrap(self, array: RealArray, to_scalar: bool | None = None) -> Real:
        wants_scalar = all(self.scalar_input) if to_scalar is None else to_scalar
        return array[()] if wants_scalar and not shape_of(array) else array


@when_traced(*if_present("numpy.lib._nanfunctions_impl._nanmedian_small"))
def _nanmedian_of_rows(
    a: RealArray, axis: int, out: RealArray | None = None, overwrite_input: bool = False
) -> Real:
    """Take medians row by row, since NumPy's shortcut for short rows uses a masked array."""
    rows = call(np.apply_along_axis, np.nanmedian, axis, a)
    return deliver(traced_views(rows), out)


for _converter in if_present("numpy._core._multiarray_umath._array_converter"):
    when_traced(_converter)(partial(_ArrayConverter, _converter))
rule(*if_present("numpy._core.umath.clip"))(
    lambda a, low, high, out=(None,), **options: RULES[np.clip](a, low, high, out[0], **options)
)
