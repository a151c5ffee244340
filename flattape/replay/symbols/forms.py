"""The type and shape of a value that a plan keeps as floats."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from flattape.device import is_on_device

EXACT = 2.0**53  # integers below it are floats too
FLOAT64 = np.dtype(np.float64)
NUMBERS = frozenset({float, int, bool, *(np.dtype(code).type for code in "?bhilqBHILQefd")})


class Form(NamedTuple):
    kind: type  # ndarray, or that of a scalar
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, floats: Any) -> Any:
        """A value of this form, which may share the memory of the flat `floats`."""
        if self.kind is np.ndarray:
            array = floats if len(self.shape) == 1 else floats.reshape(self.shape)
            return array if self.dtype == FLOAT64 else array.astype(self.dtype)
        if type(floats) is not np.ndarray and not is_on_device(floats):  # it is on a tape
            return floats[0].item() if self.kind is float else floats[0]
        return self.kind(floats.item())


def form_of(value: Any) -> Form | None:
    """None if a plan cannot hold it. Traced values and symbols count as what they stand for."""
    kind = value.__class__
    if kind is np.ndarray:
        return Form(kind, value.dtype, value.shape) if value.dtype.type in NUMBERS else None
    return Form(kind, np.dtype(kind), ()) if kind in NUMBERS else None


def forms_of(values: Iterable[Any]) -> list[Form]:
    """Of values that a plan can hold."""
    return [form for form in map(form_of, values) if form]


def is_exact(value: Any) -> bool:
    """Whether floats can hold the value of an array or a number."""
    if type(value) is np.ndarray or is_on_device(value):
        is_wide = value.dtype.kind in "iu" and value.itemsize == 8 and value.size
        return not is_wide or bool(value.max() < EXACT and value.min() > -EXACT)
    return not isinstance(value, int | np.integer) or abs(int(value)) < EXACT
