"""Random numbers, as functions of their parameters and of draws that have no derivative."""

from collections.abc import Callable
from functools import partial
from types import MethodDescriptorType
from typing import Any

import numpy as np

from flattape.eager.values.operands import SEQUENCES, as_real, plain
from flattape.introspect.search import LEAVES
from flattape.lifting.hooks.calls import BY_TYPE, on_traced_views
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import carries_traced
from flattape.lifting.substitutes.for_methods import BY_OWNER


def _shifted_and_scaled(draw: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * draw(0.0, 1.0)


FROM_STANDARD: dict[str, Callable[..., Any]] = {
    "lognormal": lambda draw, mean=0.0, sigma=1.0: np.exp(mean + sigma * np.log(draw(0.0, 1.0))),
    "uniform": lambda draw, low=0.0, high=1.0: low + (high - low) * draw(0.0, 1.0),
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _shifted_and_scaled),
    "exponential": lambda draw, scale=1.0: scale * draw(1.0),
}


def _shuffle(generator: Any, x: Any, axis: int = 0) -> None:
    """NumPy would take a traced matrix for a list, and repeat its rows."""
    order = np.arange(np.shape(x)[axis])
    generator.shuffle(order)
    x[...] = np.take(x, order, axis)


def _permutation(generator: Any, x: Any, axis: int = 0) -> Any:
    return np.take(as_real(x), generator.permutation(np.shape(as_real(x))[axis]), axis)


def without_size(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The positional parameters of a distribution, and the size, which leaves `kwargs`."""
    count = 1 if name == "exponential" else 2
    return args[:count], kwargs.pop("size", args[count] if len(args) > count else None)


def _draw(method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    args, size = without_size(name, args, kwargs)
    args, kwargs = tuple(map(as_real, args)), {k: as_real(x) for k, x in kwargs.items()}
    values = {key: plain(x) for key, x in kwargs.items()}
    # Another generator checks the parameters, and tells the shape.
    shape = np.shape(getattr(np.random.default_rng(0), name)(*plain(args), **values, size=size))
    draw = partial(getattr(generator, name), size=shape or size)
    return FROM_STANDARD[name](draw, *args, **kwargs)


def _for_unbound(method: Any, args: tuple[Any, ...]) -> Any:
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


def _for_bound(method: Any, args: tuple[Any, ...]) -> Any:
    if LEAVES.issuperset(map(type, args)):
        return method
    unbound = getattr(type(method.__self__), method.__name__)
    chosen = _for_unbound(unbound, (method.__self__, *args))
    return method if chosen is unbound else partial(chosen, method.__self__)


# Cython makes either kind of method, depending on its version.
_GENERATORS = (np.random.Generator, np.random.RandomState)
if type(np.random.Generator.normal) is not MethodDescriptorType:
    BY_TYPE[type(np.random.Generator.normal)] = _for_unbound
BY_OWNER.enter(_GENERATORS, _for_bound)
