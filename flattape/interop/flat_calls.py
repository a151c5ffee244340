"""A call as a function from some of its leaves to a list of arrays, and that one's pullback."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from flattape.errors import VersionError, describe
from flattape.lifting import call_lifted
from flattape.transforms.derivatives import vjp

Flat = Callable[..., list[Any]]


def library(name: str, taker: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        cause = f"{taker} needs {name}: {error}"
        raise VersionError(describe(cause, f"Install it: pip install {name}.")) from error


def as_argument(array: Any) -> Any:
    """A copy, since the function may write to it. Floats are float64, and scalars are Python's."""
    copy = np.array(array, np.float64 if _is_float(array.dtype) else None, order="C")
    return copy if copy.ndim else copy.item()


def _is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name  # JAX has kinds of its own


def replaced(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    found = dict(zip(positions, new, strict=True))
    return [found.get(i, value) for i, value in enumerate(values)]


def linearized(flat: Flat, values: Sequence[Any], moving: Sequence[int]) -> tuple[list[Any], Any]:
    """The results, and a function from their cotangents to those of the `moving` values."""

    def of_moving(*new: Any) -> list[Any]:
        return call_lifted(flat, *replaced(values, moving, new))

    return vjp(of_moving, *[values[i] for i in moving])


def pullback_of(flat: Flat, count: int, moving: Sequence[int]) -> Flat:
    """It takes the `count` values and then the cotangents, and can be differentiated in turn."""
    return lambda *values: list(linearized(flat, values[:count], moving)[1](list(values[count:])))
