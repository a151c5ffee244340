"""Writes random numbers as functions of their parameters and of draws that have no derivative."""

from collections.abc import Callable
from functools import partial
from types import MethodDescriptorType
from typing import Any, TypeVar

import numpy as np

from flattape.eager.values.operands import SEQUENCES, as_real, plain
from flattape.eager.values.stand_in import ArrayOperand, Real, RealArray
from flattape.introspect.search import LEAVES
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import BY_TYPE, on_traced_views
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import carries_traced
from flattape.lifting.substitutes.for_methods import BY_OWNER, BoundMethod

NumPyGenerator = np.random.Generator | np.random.RandomState
Argument = TypeVar("Argument")


def _shifted_and_scaled(
    draw: Callable[[float, float], Real], loc: Real = 0.0, scale: Real = 1.0
) -> Real:
    return loc + scale * draw(0.0, 1.0)


# Each takes a function that draws with fixed parameters, and then the distribution's own.
FROM_STANDARD: dict[str, Callable[..., Real]] = {
    "lognormal": lambda draw, mean=0.0, sigma=1.0: np.exp(mean + sigma * np.log(draw(0.0, 1.0))),
    "uniform": lambda draw, low=0.0, high=1.0: low + (high - low) * draw(0.0, 1.0),
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _shifted_and_scaled),
    "exponential": lambda draw, scale=1.0: scale * draw(1.0),
}


def _shuffle(generator: NumPyGenerator, x: RealArray, axis: int = 0) -> None:
    """Shuffle `x` in place. NumPy would take a traced matrix for a list, and repeat its rows."""
    order = np.arange(np.shape(x)[axis])
    generator.shuffle(order)
    x[...] = np.take(x, order, axis)


def _permutation(generator: NumPyGenerator, x: ArrayOperand, axis: int = 0) -> RealArray:
    return np.take(as_real(x), generator.permutation(np.shape(as_real(x))[axis]), axis)


def without_size(
    name: str, args: tuple[Argument, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Argument, ...], Any]:
    """Return a distribution's positional parameters, and its size, which leaves `kwargs`."""
    count = 1 if name == "exponential" else 2
    return args[:count], kwargs.pop("size", args[count] if len(args) > count else None)


def _draw(method: Callee, generator: NumPyGenerator, /, *args: object, **kwargs: object) -> Real:
    name = method.__name__
    args, size = without_size(name, args, kwargs)
    args, kwargs = tuple(map(as_real, args)), {k: as_real(x) for k, x in kwargs.items()}
    values = {key: plain(x) for key, x in kwargs.items()}
    # Another generator checks the parameters, and tells the shape.
    shape = np.shape(getattr(np.random.default_rng(0), name)(*plain(args), **values, size=size))
    draw = partial(getattr(generator, name), size=shape or size)
    return FROM_STANDARD[name](draw, *args, **kwargs)


def _for_unbound(method: Callee, args: Arguments) -> Callee:
    if args and type(args[0]) in _GENERATORS:
        if LEAVES.issuperset(map(type, args)):
            return method
        if not carries_traced(args):
            return handle_checked(method, args)
        if method.__name__ in FROM_STANDARD:
            return partial(on_traced_views, partial(_draw, method))
        if method.__name__ == "permutation":
            return partial(on_traced_views, _permutation)
        if method.__name__ == "shuffle":
            is_list = isinstance(args[1], SEQUENCES)
            return method if is_list else partial(on_traced_views, _shuffle)
    return handle_checked(method, args)


def _for_bound(method: BoundMethod[NumPyGenerator], args: Arguments) -> Callee:
    if LEAVES.issuperset(map(type, args)):
        return method
    unbound = getattr(type(method.__self__), method.__name__)
    chosen = _for_unbound(unbound, (method.__self__, *args))
    return method if chosen is unbound else partial(chosen, method.__self__)


# Cython makes either sort of method, depending on its version.
_GENERATORS = (np.random.Generator, np.random.RandomState)
if type(np.random.Generator.normal) is not MethodDescriptorType:
    BY_TYPE[type(np.random.Generator.normal)] = _for_unbound
BY_OWNER.enter(_GENERATORS, _for_bound)
