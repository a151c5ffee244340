"""Checks of a density's arguments. An error names the function, the argument and its value."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.operands import as_real, holds_traced, real_array
from flattape.errors import ArgumentError, describe
from flattape.ops.call_printer import as_function
from flattape.ops.op import parse
from flattape.ops.python_printer import NUMPY_ROWS
from flattape.stats.formulas import Constraint

_KEEP_IN_RANGE = "Correct the value. If an optimiser moves it, set bounds or fit a transform of it."
_FIND_NAN = "Leave out missing data, or find the step that gave NaN."


def fail(function: str, problem: str, fix: str) -> NoReturn:
    """Not a refusal of the recording: a sampler may catch it and go on."""
    raise ArgumentError(describe(f"{function}: {problem}.", fix))


def real(function: str, name: str, value: Any) -> Any:
    """`as_real`, with the argument's name in the error."""
    if type(value) is float or holds_traced(value):
        return as_real(value)
    return real_array(value, f"{function}: {name}")[()]


def entry(name: str, values: Any, index: tuple[Any, ...]) -> str:
    place = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{place} is {float(np.asarray(values)[index])!r}"


def first(mask: Any) -> tuple[Any, ...]:
    return np.unravel_index(np.argmax(mask), np.shape(mask))


def require(function: str, name: str, values: Any, constraint: Constraint, fix: str = "") -> None:
    """Check each entry of the plain `values`."""
    holds = _printed(constraint.test)(values)
    if not (holds.all() if type(holds) is np.ndarray else holds):
        index = first(np.logical_not(holds))
        fix = _FIND_NAN if np.isnan(np.asarray(values)[index]) else fix or _KEEP_IN_RANGE
        fail(function, f"{entry(name, values, index)}, but must be {constraint.description}", fix)


def common_shape(function: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    distinct = set(shapes.values()) - {()}
    try:
        return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
    fail(function, f"the shapes of {listed} do not broadcast", "Give them matching axes.")


@cache
def _printed(test: str) -> Callable[[Any], Any]:
    return as_function(parse(test), ["x"], NUMPY_ROWS)
