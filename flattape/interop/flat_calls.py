"""A call as a function from some of its leaves to a list of arrays, and that one's pullback."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib import import_module
from typing import Any

import numpy as np

from flattape.eager.values.operands import plain
from flattape.errors import NotRepeatableError, OutputTypeError, VersionError, describe, name_of
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.closures.skeletons import agree, sample_of
from flattape.transforms.core.leaves import real_leaf
from flattape.transforms.core.user_code import Function, fail
from flattape.transforms.derivatives import vjp

Flat = Callable[..., list[Any]]
_MOST_REMEMBERED = 10_000  # calls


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


def as_results(leaves: list[Any]) -> list[Any]:
    return [
        real_leaf(traced_views(leaf), "The function's result", OutputTypeError) for leaf in leaves
    ]


def frozen(leaves: Sequence[Any]) -> list[Any]:
    """For a later run, by when buffers may have been refilled and generators moved on."""
    changing = np.ndarray | np.random.Generator | np.random.RandomState
    return [deepcopy(leaf) if isinstance(leaf, changing) else leaf for leaf in leaves]


class Repeatable:
    """A flat call, with the one that derivatives make `again`. That must give the same."""

    def __init__(self, f: Function, first: Flat, again: Flat) -> None:
        self._f, self._first, self._again = f, first, again
        self._samples: dict[int, np.ndarray] = {}

    def __call__(self, *values: Any) -> list[Any]:
        key, results = _key_of(values), self._first(*values)
        if len(self._samples) > _MOST_REMEMBERED:
            self._samples.clear()
        self._samples[key] = _sample_of(results)
        return results

    def again(self, *values: Any) -> list[Any]:
        first, results = self._samples.get(_key_of(values)), self._again(*values)
        if first is not None and not agree(_sample_of(results), first):
            cause = f"{name_of(self._f)} gave something else when a derivative ran it again."
            fix = "Draw random numbers beforehand, and pass data that changes as an argument."
            fail(NotRepeatableError, cause, fix, self._f)
        return results


def repeated(flat: Flat) -> Flat:
    return flat.again if isinstance(flat, Repeatable) else flat


def _key_of(values: Sequence[Any]) -> int:
    return hash(tuple(np.asarray(plain(value)).tobytes() for value in values))


def _sample_of(results: list[Any]) -> np.ndarray:
    return sample_of(np.concatenate([[0.0], *(np.ravel(plain(x)) for x in results)]))


def linearized(flat: Flat, values: Sequence[Any], moving: Sequence[int]) -> tuple[list[Any], Any]:
    """The results, and a function from their cotangents to those of the `moving` values."""

    def of_moving(*new: Any) -> list[Any]:
        return call_lifted(flat, *replaced(values, moving, new))

    return vjp(of_moving, *[values[i] for i in moving])


def pullback_of(flat: Flat, count: int, moving: Sequence[int]) -> Flat:
    """It takes the `count` values and then the cotangents, and can be differentiated in turn."""
    return lambda *values: list(
        linearized(repeated(flat), values[:count], moving)[1](list(values[count:]))
    )
