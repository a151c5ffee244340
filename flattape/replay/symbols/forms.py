"""Describes the class, dtype and shape of a value that a plan keeps as floats."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from flattape.device import is_on_device
from flattape.eager.values.stand_in import Shape
from flattape.replay.graph.graph import Output

EXACT = 2.0**53  # integers below it are floats too
FLOAT64 = np.dtype(np.float64)
NUMBERS: frozenset[type] = frozenset(
    {float, int, bool, *(np.dtype(code).type for code in "?bhilqBHILQefd")}
)


class Form(NamedTuple):
    """All that is needed to turn flat floats back into the number or array that they came from."""

    cls: type  # ndarray, or a number's class
    dtype: np.dtype
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, floats: Output) -> Any:
        """Return a value of this form, which may share the memory of the flat `floats`."""
        if self.cls is np.ndarray:
            array = floats if len(self.shape) == 1 else floats.reshape(self.shape)
            return array if self.dtype == FLOAT64 else array.astype(self.dtype)
        if type(floats) is not np.ndarray and not is_on_device(floats):  # it is on a tape
            return floats[0].item() if self.cls is float else floats[0]
        return self.cls(floats.item())


def form_of(value: Any) -> Form | None:
    """Return a value's form, or None if a plan cannot hold it.

    Traced values and symbols count as what they stand for.
    """
    cls = value.__class__
    if cls is np.ndarray:
        return Form(cls, value.dtype, value.shape) if value.dtype.type in NUMBERS else None
    return Form(cls, np.dtype(cls), ()) if cls in NUMBERS else None


def forms_of(values: Iterable[object]) -> list[Form]:
    """Return the forms of values that a plan can hold, and leave out any others."""
    return [form for form in map(form_of, values) if form]


def is_exact(value: Any) -> bool:
    """Say whether floats can hold an array or a number exactly."""
    if type(value) is np.ndarray or is_on_device(value):
        is_wide = value.dtype.kind in "iu" and value.itemsize == 8 and value.size
        return not is_wide or bool(value.max() < EXACT and value.min() > -EXACT)
    return not isinstance(value, int | np.integer) or abs(int(value)) < EXACT
