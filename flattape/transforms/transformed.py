"""The functions that transforms return. They are pickled and copied as their recipes."""

import copy
import functools
import operator
import sys
from contextlib import suppress
from types import MethodType
from typing import Any

from flattape.lifting import calls
from flattape.lifting.recipes import recipes


def reduced_to_name(function: Any) -> str | None:
    """For `__reduce__`, if it decorates a definition: its name no longer finds what it wraps.

    Another process may lack the main module, whose functions cloudpickle sends whole.
    """
    name, pickler = getattr(function, "__qualname__", ""), sys._getframe(2).f_globals
    if function.__module__ == "__main__" and "cloudpickle" in pickler.get("__name__", ""):
        return None
    with suppress(AttributeError):
        if operator.attrgetter(name)(sys.modules.get(function.__module__)) is function:
            return name
    return None


class MadeByRecipe:
    def __deepcopy__(self, memo: Any) -> Any:
        transform, f, options = recipes[self]
        new = copy.deepcopy(f, memo)
        return self if new is f else transform(new, **options)

    def __reduce__(self) -> Any:
        transform, f, options = recipes[self]
        return reduced_to_name(self) or (functools.partial(transform, **options), (f,))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]


class Transformed(MadeByRecipe, functools.partial):
    """A closure cannot be pickled. A partial adds no Python frame to a call."""

    __name__: str
    __qualname__: str

    def __repr__(self) -> str:
        return f"<function {self.__name__}>"


calls.BY_KIND[Transformed] = lambda function, args: calls.callee(function.func, *args)
