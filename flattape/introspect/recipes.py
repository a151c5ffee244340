"""Remembers how transforms made their functions, so that these can be opened and made again."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


class Recipe(NamedTuple):
    """The call that made a function: `transform(f, **options)`."""

    transform: Callable[..., Any]
    f: Callable[..., Any]
    options: dict[str, Any]


# Not an attribute, which `functools.wraps` would copy to a function that does something else.
recipes: WeakKeyDictionary[object, Recipe] = WeakKeyDictionary()


def recipe_of(function: object) -> Recipe | None:
    """Return the recipe of a function that a transform made, and None for anything else."""
    cls = type(function)
    is_ours = callable(function) and str(cls.__module__).startswith("flattape.transforms")
    return recipes.get(function) if cls is FunctionType or is_ours else None
