"""How transforms made their functions, so that these can be seen through and made again."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


class Recipe(NamedTuple):
    """`transform(f, **options)`."""

    transform: Callable[..., Any]
    f: Any
    options: dict[str, Any]


# Not an attribute, which `functools.wraps` would copy to a function that does something else.
recipes: WeakKeyDictionary[Any, Recipe] = WeakKeyDictionary()


def recipe_of(function: Any) -> Recipe | None:
    kind = type(function)
    is_ours = callable(function) and str(kind.__module__).startswith("flattape.transforms")
    return recipes.get(function) if kind is FunctionType or is_ours else None
