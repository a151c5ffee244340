"""Defines the functions that transforms return, which are pickled and copied as their recipes."""

import copy
import functools
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import MethodType
from typing import Any, NamedTuple, Self

from flattape.eager.values.callers import caller
from flattape.introspect.recipes import recipe_of, recipes
from flattape.origins import module_of_frame

Reduction = tuple[object, ...]  # what `__reduce__` returns: a callable, its arguments, any state


class _Definition(NamedTuple):
    """A reference to the function that lies `depth` decorators below the one which `name` finds."""

    module: str
    name: str
    depth: int

    def __reduce__(self) -> Reduction:
        return _defined, tuple(self)


def _defined(module: str, name: str, depth: int) -> object:
    """Find the function of a pickled `_Definition`. Stored pickles hold this name."""
    return _layers_of(operator.attrgetter(name)(import_module(module)))[depth]


def _layers_of(function: object) -> list[object]:
    """List `function` and all that it wraps, by recipes or by decorators, from the outside in."""
    recipe = recipe_of(function)
    inner = recipe.f if recipe else getattr(function, "__dict__", {}).get("__wrapped__")
    return [function] if inner is None else [function, *_layers_of(inner)]


def _definition_of(function: object, is_sent_whole: bool) -> _Definition | None:
    """Return a reference to `function` by its module and name, or None if those do not find it."""
    root = _layers_of(function)[-1]
    module, name = getattr(root, "__module__", ""), getattr(root, "__qualname__", "")
    if is_sent_whole and module == "__main__":
        return None
    with suppress(AttributeError):
        for depth, layer in enumerate(
            _layers_of(operator.attrgetter(name)(sys.modules.get(module)))
        ):
            if layer is function:
                return _Definition(module, name, depth)
    return None


def reduced(made: object, make: Callable[..., object], f: object, *state: object) -> Reduction:
    """Return the `__reduce__` of `made`, which `make(f)` made, by name wherever a name finds it.

    A decorated `f` is found below its decorators. Another process may lack the main module, whose
    functions cloudpickle therefore sends whole.
    """
    is_sent_whole = "cloudpickle" in module_of_frame(caller())
    if own := _definition_of(made, is_sent_whole):
        return own.__reduce__()
    inner = _definition_of(f, is_sent_whole)
    return make, (inner if inner and inner.depth else f,), *state


class MadeByRecipe:
    """A transform's function, which is copied and pickled by its recipe, and binds as a method."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        transform, f, options = recipes[self]
        new = copy.deepcopy(f, memo)
        return self if new is f else transform(new, **options)

    def __reduce__(self) -> Reduction:
        transform, f, options = recipes[self]
        return reduced(self, functools.partial(transform, **options), f)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]


class Transformed(MadeByRecipe, functools.partial):
    """Wraps a transform's closure so that it can be pickled. A partial adds no frame to a call."""

    __name__: str
    __qualname__: str

    def __repr__(self) -> str:
        return f"<function {self.__name__}>"
