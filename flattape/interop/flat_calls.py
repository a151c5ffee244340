"""Views a call as a function from some of its leaves to a list of arrays, for PyTorch and JAX."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.operands import plain
from flattape.eager.values.stand_in import Real
from flattape.errors import NotRepeatableError, OutputTypeError, VersionError, describe, name_of
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.closures.skeletons import agree, sample_of
from flattape.transforms.core.leaves import real_leaf
from flattape.transforms.core.user_code import Function, fail
from flattape.transforms.derivatives import vjp

if TYPE_CHECKING:
    from jax import Array

Flat = Callable[..., list[Real]]  # a flat call: from some leaves' values to the result's leaves
Pullback = Callable[[list[Any]], tuple[Real, ...]]
Old = TypeVar("Old")
New = TypeVar("New")
_MOST_REMEMBERED = 10_000  # calls


def library(name: str, taker: str) -> ModuleType:
    """Import an optional library, or raise an error that says that `taker` needs it."""
    try:
        return import_module(name)
    except ImportError as error:
        cause = f"{taker} needs {name}: {error}"
        raise VersionError(describe(cause, f"Install it: pip install {name}.")) from error


def as_argument(array: "np.ndarray | Array") -> np.ndarray | complex:
    """Copy an array for the function, which may write to it.

    Floats become float64, and an array without axes becomes a Python number.
    """
    copy = np.array(array, np.float64 if _is_float(array.dtype) else None, order="C")
    return copy if copy.ndim else copy.item()


def _is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name  # JAX has types of its own, such as bfloat16


def replaced(
    values: Sequence[Old], positions: Sequence[int], new: Sequence[New]
) -> list[Old | New]:
    """Return a copy of `values` with `new` at the `positions`."""
    found = dict(zip(positions, new, strict=True))
    return [found.get(i, value) for i, value in enumerate(values)]


def as_results(leaves: Sequence[object]) -> list[Real]:
    return [
        real_leaf(traced_views(leaf), "The function's result", OutputTypeError) for leaf in leaves
    ]


def frozen(leaves: Sequence[object]) -> list[object]:
    """Copy the leaves that could change before a later run: arrays and random generators."""
    changing = np.ndarray | np.random.Generator | np.random.RandomState
    return [deepcopy(leaf) if isinstance(leaf, changing) else leaf for leaf in leaves]


class Repeatable:
    """A flat call that derivatives can make `again`, which raises if the results then differ."""

    def __init__(self, f: Function, first: Flat, again: Flat) -> None:
        self._f, self._first, self._again = f, first, again
        self._samples: dict[int, np.ndarray] = {}

    def __call__(self, *values: ArrayLike) -> list[Real]:
        key, results = _key_of(values), self._first(*values)
        if len(self._samples) > _MOST_REMEMBERED:
            self._samples.clear()
        self._samples[key] = _sample_of(results)
        return results

    def again(self, *values: ArrayLike) -> list[Real]:
        first, results = self._samples.get(_key_of(values)), self._again(*values)
        if first is not None and not agree(_sample_of(results), first):
            cause = f"{name_of(self._f)} gave something else when a derivative ran it again."
            fix = "Draw random numbers beforehand, and pass data that changes as an argument."
            fail(NotRepeatableError, cause, fix, self._f)
        return results


def repeated(flat: Flat) -> Flat:
    """Return what a derivative calls to run `flat` again."""
    return flat.again if isinstance(flat, Repeatable) else flat


def _key_of(values: Sequence[ArrayLike]) -> int:
    return hash(tuple(np.asarray(plain(value)).tobytes() for value in values))


def _sample_of(results: list[Real]) -> np.ndarray:
    return sample_of(np.concatenate([[0.0], *(np.ravel(plain(x)) for x in results)]))


def of_moving(flat: Flat, values: Sequence[ArrayLike], moving: Sequence[int]) -> Flat:
    """Return the flat call of the `moving` values alone.

    It does not hold those values, or a write to an input would count as one to shared memory.
    """
    fixed = replaced(values, moving, [0.0] * len(moving))
    return lambda *new: call_lifted(flat, *replaced(fixed, moving, new))


def linearized(
    flat: Flat, values: Sequence[ArrayLike], moving: Sequence[int]
) -> tuple[list[Real], Pullback]:
    """Return the results, and a pullback from their cotangents to those of the `moving` values."""
    return vjp(of_moving(flat, values, moving), *[values[i] for i in moving])


def reverse_of(flat: Flat, count: int, moving: Sequence[int]) -> Flat:
    """Return the flat call that gives the cotangents of the `moving` values of `flat`.

    That call takes the `count` values and then the results' cotangents, and can be differentiated.
    """
    return lambda *values: list(
        linearized(repeated(flat), values[:count], moving)[1](list(values[count:]))
    )
