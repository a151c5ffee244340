"""The functions that transforms return. They are pickled and copied as their recipes."""

import copy
import functools
import operator
import sys
from contextlib import suppress
from importlib import import_module
from types import MethodType
from typing import Any, NamedTuple

from flattape.eager.values.callers import caller
from flattape.introspect.recipes import recipe_of, recipes
from flattape.origins import module_of_frame


class _Definition(NamedTuple):
    """A function that lies so many decorators below the one which its name finds."""

    module: str
    name: str
    depth: int

    def __reduce__(self) -> Any:
        return _defined, tuple(self)


def _defined(module: str, name: str, depth: int) -> Any:
    return _layers_of(operator.attrgetter(name)(import_module(module)))[depth]


def _layers_of(function: Any) -> list[Any]:
    recipe = recipe_of(function)
    inner = recipe.f if recipe else getattr(function, "__dict__", {}).get("__wrapped__")
    return [function] if inner is None else [function, *_layers_of(inner)]


def _definition_of(function: Any, is_sent_whole: bool) -> _Definition | None:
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


def reduced(made: Any, make: Any, f: Any, *state: Any) -> Any:
    """For the `__reduce__` of what `make(f)` made. A decorated function's name does not find it.

    Another process may lack the main module, whose functions cloudpickle sends whole.
    """
    is_sent_whole = "cloudpickle" in module_of_frame(caller())
    if own := _definition_of(made, is_sent_whole):
        return own.__reduce__()
    inner = _definition_of(f, is_sent_whole)
    return make, (inner if inner and inner.depth else f,), *state


class MadeByRecipe:
    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        transform, f, options = recipes[self]
        new = copy.deepcopy(f, memo)
        return self if new is f else transform(new, **options)

    def __reduce__(self) -> Any:
        transform, f, options = recipes[self]
        return reduced(self, functools.partial(transform, **options), f)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]


class Transformed(MadeByRecipe, functools.partial):
    """A closure cannot be pickled. A partial adds no Python frame to a call."""

    __name__: str
    __qualname__: str

    def __repr__(self) -> str:
        return f"<function {self.__name__}>"
