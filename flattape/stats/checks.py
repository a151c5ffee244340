"""Checks a density's arguments. An error names the function, the argument and its value."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.operands import as_real, holds_traced, real_array
from flattape.eager.values.stand_in import Real, Shape
from flattape.errors import ArgumentError, describe
from flattape.ops.call_printer import as_function
from flattape.ops.op import PlainReal, parse
from flattape.ops.python_printer import NUMPY_ROWS
from flattape.stats.formulas import Constraint

_KEEP_IN_RANGE = "Correct the value. If an optimiser moves it, set bounds or fit a transform of it."
_FIND_NAN = "Leave out missing data, or find the step that gave NaN."


def fail(function: str, problem: str, fix: str) -> NoReturn:
    """Raise an `ArgumentError`. The recording does not remember it, so a sampler may go on."""
    raise ArgumentError(describe(f"{function}: {problem}.", fix))


def real(function: str, name: str, value: object) -> Real:
    """Convert an argument as `as_real` does, with its name in any error."""
    if type(value) is float or holds_traced(value):
        return as_real(value)
    return real_array(value, f"{function}: {name}")[()]


def entry(name: str, values: PlainReal, index: tuple[SupportsIndex, ...]) -> str:
    """Describe one entry of an argument for an error, as in "scale[2] is -1.0"."""
    place = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{place} is {float(np.asarray(values)[index])!r}"


def first(mask: ArrayLike) -> tuple[np.intp, ...]:
    """Return the index of the first true entry of `mask`."""
    return np.unravel_index(np.argmax(mask), np.shape(mask))


def require(
    function: str, name: str, values: PlainReal, constraint: Constraint, fix: str = ""
) -> None:
    """Raise unless every entry of the plain `values` meets the constraint."""
    holds = _printed(constraint.test)(values)
    if not (holds.all() if type(holds) is np.ndarray else holds):
        index = first(np.logical_not(holds))
        fix = _FIND_NAN if np.isnan(np.asarray(values)[index]) else fix or _KEEP_IN_RANGE
        fail(function, f"{entry(name, values, index)}, but must be {constraint.description}", fix)


def common_shape(function: str, shapes: Mapping[str, Shape]) -> Shape:
    """Return the shape to which the named arguments broadcast, or raise if there is none."""
    distinct = set(shapes.values()) - {()}
    try:
        return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
    fail(function, f"the shapes of {listed} do not broadcast", "Give them matching axes.")


@cache
def _printed(test: str) -> Callable[[PlainReal], bool | np.bool_ | np.ndarray]:
    return as_function(parse(test), ["x"], NUMPY_ROWS)
