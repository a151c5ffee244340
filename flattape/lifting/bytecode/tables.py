"""Holds what lifted code refers to: its hooks, and the sets of types for which it skips them.

Other modules fill these tables, so that the rewrite does not depend on the hooks that it calls.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import sets_with_ndarray
from flattape.eager.values.var import Var
from flattape.introspect.search import NUMBER_TYPES, PASSIVE_TYPES
from flattape.registry import Table

if TYPE_CHECKING:
    from flattape.replay.capture.tracing import Tracing

Callee = Callable[..., Any]  # what lifted code calls, or would call if it were not lifted
Arguments = tuple[object, ...]  # of a call: the positional ones, then the keywords' values
Function = TypeVar("Function", bound=Callee)
Result = TypeVar("Result")

HOOKS: Table[str, Callable[..., Any]] = Table()


def hook(function: Function) -> Function:
    """Register a hook under its function's name, by which the rewrite asks for it."""
    HOOKS[function.__name__] = function
    return function


class Types:
    """A set of types that lifted code can hold. A `set` will not do: constants must be hashable.

    With `plain_arrays`, it has `np.ndarray` whenever no array is borrowed. `name` is that of the
    attribute, if the set comes from `attribute_site`.
    """

    __slots__ = ("first", "getters", "name", "types")

    def __init__(self, *types: type, name: str = "", plain_arrays: bool = False) -> None:
        self.types, self.name = set(types), name
        self.first: type | None = None  # for an attribute: the type to try before the set
        self.getters: dict[type, Callee | None] = {}  # for the types on which it is a property
        if plain_arrays:
            self.types.add(np.ndarray)
            sets_with_ndarray.append(self.types)


_COLLECTIONS = (list, tuple, dict, set, frozenset, deque, range, str, bytes)
_ITERATORS = (zip, enumerate, map, filter, *map(type, ({}.keys(), {}.values(), {}.items())))
_EXAMPLES: list[Iterable[object]] = [[], (), range(0), {}, {}.values(), {}.items(), set()]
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
SHORTCUTS: Table[str, tuple[Callee, Types | None]] = Table()
HOLDER_METHODS = frozenset({"append", "add", "get", "items", "keys", "pop", "setdefault", "values"})

# Functions and classes can change between gradients, so what is known of them is then dropped.
chosen_callees: dict[Callee, Callee] = {}  # for the user's functions, bound methods and classes
learned: list[tuple[Types, type]] = []  # the classes to take out of attributes' sets again


# While `jit` traces a function in this thread, its tracer chooses every callee: see `jit_rewrite`.
tracer: ContextVar["Tracing | None"] = ContextVar("flattape_tracer", default=None)
live_tracer = cast("ContextVar[Tracing]", tracer)  # the same, for code that only runs under `jit`


def with_tracer(new: "Tracing | None", function: Callable[..., Result], *args: object) -> Result:
    """Call `function` with `new` as the tracer.

    A `with` statement could be interrupted before it had put the old tracer back.
    """
    old = tracer.get()
    try:
        tracer.set(new)
        return function(*args)
    finally:
        tracer.set(old)


def forget() -> None:
    """Drop the callees that were chosen, and what was learned about classes' attributes."""
    chosen_callees.clear()
    while learned:
        try:
            known, cls = learned.pop()
        except IndexError:  # another thread was faster
            return
        known.types.discard(cls)
        known.getters.pop(cls, None)
        known.first = None


@cache
def attribute_site(name: str, is_store: bool) -> Types:
    """Return the types on which reading or writing this attribute is known to run no code."""
    return Types(name=name)
