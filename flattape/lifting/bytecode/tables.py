"""What lifted code refers to: its hooks, and the sets of types for which it can skip them.

Other modules fill these tables, so that the rewrite does not depend on the hooks that it calls.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import sets_with_ndarray
from flattape.eager.values.var import Var
from flattape.introspect.search import NUMBER_TYPES, PASSIVE_TYPES
from flattape.registry import Table

Function = TypeVar("Function", bound=Callable[..., Any])

HOOKS: Table[str, Callable[..., Any]] = Table()


def hook(function: Function) -> Function:
    HOOKS[function.__name__] = function
    return function


class Types:
    """A set of types. Code objects must be hashable, so a set cannot itself be a constant."""

    __slots__ = ("first", "getters", "name", "types")

    def __init__(self, *types: type, name: str = "", plain_arrays: bool = False) -> None:
        self.types, self.name = set(types), name
        self.first: type | None = None  # of an attribute's, the one to try before the set
        self.getters: dict[type, Any] = {}  # and the types on which it is a property
        if plain_arrays:
            self.types.add(np.ndarray)
            sets_with_ndarray.append(self.types)


_COLLECTIONS = (list, tuple, dict, set, frozenset, deque, range, str, bytes)
_ITERATORS = (zip, enumerate, map, filter, *map(type, ({}.keys(), {}.values(), {}.items())))
_EXAMPLES: list[Any] = [[], (), range(0), {}, {}.values(), {}.items(), set()]
_ITERATORS += tuple(type(iter(x)) for x in _EXAMPLES)

PASSIVE = Types(*PASSIVE_TYPES)
NUMBERS = Types(*NUMBER_TYPES, Var)
NUMERIC = Types(*NUMBER_TYPES, Var, Array, plain_arrays=True)
OPERANDS = Types(*PASSIVE.types, Var, Array, plain_arrays=True)
SCALARS = Types(*PASSIVE.types, Var)
SIZED = Types(*_COLLECTIONS, Array, np.ndarray)
TESTABLE = Types(*PASSIVE.types, *_COLLECTIONS, Var, Array, plain_arrays=True)
INDEXABLE = Types(*_COLLECTIONS, Array, plain_arrays=True)
PYTHON_CALLABLES = Types(FunctionType, MethodType, type)
HOLDERS = Types(list, dict, set, deque)
HASHED = Types(dict, set, frozenset, range, str, type({}.keys()))
ITERABLE = Types(*_COLLECTIONS, *_ITERATORS, Array)

# By the name under which they are usually called: functions that need no hook if the types of
# all their arguments are in the set (None for any).
SHORTCUTS: Table[str, tuple[Callable[..., Any], Types | None]] = Table()
HOLDER_METHODS = frozenset({"append", "add", "get", "items", "keys", "pop", "setdefault", "values"})

# Functions and classes can change between gradients, so what is known of them is then dropped.
chosen_callees: dict[Any, Any] = {}  # of the user's functions, bound methods and classes
learned: list[tuple[Types, type]] = []


# While `jit` traces a function in this thread, it chooses all that is called: see `watched`.
tracer: ContextVar[Any] = ContextVar("flattape_watcher", default=None)


def with_tracer(new: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`. A `with` block could be interrupted before it had put the old one back."""
    old = tracer.get()
    try:
        tracer.set(new)
        return function(*args)
    finally:
        tracer.set(old)


def forget() -> None:
    chosen_callees.clear()
    while learned:
        try:
            known, kind = learned.pop()
        except IndexError:  # another thread was faster
            return
        known.types.discard(kind)
        known.getters.pop(kind, None)
        known.first = None


@cache
def attribute_site(name: str, is_store: bool) -> Types:
    """The types on which reading or writing this attribute is known to run no code."""
    return Types(name=name)
