"""Checks a density's arguments. An error names the function, the argument and its value."""

from collections.abc import Mapping
from typing import NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.operands import as_real, holds_traced, real_array
from flattape.eager.values.stand_in import Real, Shape
from flattape.errors import ArgumentError, describe
from flattape.ops.op import PlainReal

_KEEP_IN_RANGE = "Correct the value. If an optimiser moves it, set bounds or fit a transform of it."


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


def reject(
    function: str, name: str, values: PlainReal, is_wrong: ArrayLike, wanted: str, fix: str = ""
) -> None:
    """Raise for the first entry of the plain `values` that is wrong, and say what it must be."""
    if np.any(is_wrong):
        problem = f"{entry(name, values, first(is_wrong))}, but must be {wanted}"
        fail(function, problem, fix or _KEEP_IN_RANGE)


def common_shape(function: str, shapes: Mapping[str, Shape]) -> Shape:
    """Return the shape to which the named arguments broadcast, or raise if there is none."""
    distinct = set(shapes.values()) - {()}
    try:
        return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
    fail(function, f"the shapes of {listed} do not broadcast", "Give them matching axes.")
