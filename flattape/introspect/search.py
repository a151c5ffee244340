"""Searches what a call could get at through its arguments, closures and globals."""

import dis
import gc
import math
import random
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flattape.eager.values.addresses import addresses_in, is_raw
from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import borrowed_at, borrower, loan_starts, loans
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var
from flattape.errors import LostDerivativeError, describe, qualified_name_of
from flattape.native.cache.reads import with_nested
from flattape.native.cache.sources import LARGEST_FROZEN
from flattape.native.calls import containers
from flattape.native.calls.call import Dispatcher
from flattape.native.calls.nogil import has_hidden_code
from flattape.origins import (
    Origin,
    is_extension,
    is_ours,
    may_keep_arrays,
    origin_of,
    origin_of_module,
)
from flattape.tape.recording import Recording, refused, running

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher

    from flattape.introspect.changes import Global
    from flattape.introspect.draws import RandomGenerator

NUMBER_TYPES: set[type] = {float, int, bool, complex}
NUMBER_TYPES |= {np.dtype(code).type for code in "?bhilqBHILQefdgFD"}
PASSIVE_TYPES: set[type] = {*NUMBER_TYPES, str, type(None)}
LEAVES = {*PASSIVE_TYPES, bytes, range, CodeType, Recording, np.dtypes.Float64DType}
_GENERATORS = {np.random.Generator, np.random.RandomState, random.Random}
LEAVES |= _GENERATORS
ADDRESS_TYPES: set[type] = {int, *(np.dtype(code).type for code in "lqLQ")}
_HOLDERS = (list, tuple, dict, set, frozenset, deque)
_NEARBY = 300  # how many objects a short search visits
_ITEMS_PER_OBJECT = 4  # a container's items are scanned in C, and so count for less
_TOO_FAR = object()


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Return the global and attribute names that some code uses, with those of nested code."""
    nested = [names_in(constant) for constant in code.co_consts if type(constant) is CodeType]
    return frozenset(code.co_names).union(*nested)


def _named_in(namespace: dict[str, Any], names: frozenset[str], seen: set[int]) -> list[object]:
    """Return the globals that code with these names can read, also as attributes of modules."""
    found = []
    for value in [namespace[name] for name in names if name in namespace]:
        if not issubclass(type(value), ModuleType):
            found.append(value)
        elif id(value) not in seen and (
            is_ours(value.__name__) or may_keep_arrays(origin_of_module(value.__name__))
        ):
            seen.add(id(value))
            found += _named_in(vars(value), names, seen)
    return found


def globals_read(code: CodeType, namespace: dict[str, Any]) -> list[object]:
    """Return the globals that some code loads, and the attributes that it may read of modules."""
    uses = _uses(code)
    names = uses["LOAD_GLOBAL"] | uses["LOAD_NAME"] | uses["LOAD_FROM_DICT_OR_GLOBALS"]
    loaded = {name: namespace[name] for name in names if name in namespace}
    return _named_in(loaded, names_in(code), set())


def one_step_from(item: Any) -> list[object]:
    """Return the objects that code could get at in one step from `item`."""
    cls = type(item)
    if cls is FunctionType:
        if item.__code__ in safe_code:
            return []
        origin = origin_of(item)
        parts = [item.__closure__, item.__defaults__, item.__kwdefaults__]
        if origin is Origin.USER:
            parts += [vars(item), *globals_read(item.__code__, item.__globals__)]
        elif may_keep_arrays(origin):  # by names alone, which spares decoding a whole library
            parts += [vars(item), *_named_in(item.__globals__, names_in(item.__code__), set())]
        return parts
    if issubclass(cls, type):
        keeps = may_keep_arrays(origin_of_module(item.__module__))
        return [*vars(item).values(), *item.__bases__] if keeps else []
    if issubclass(cls, ModuleType):
        is_users = origin_of_module(item.__name__) is Origin.USER
        return list(vars(item).values()) if is_users else []
    if issubclass(cls, np.ndarray):
        entries = np.asarray(item).ravel().tolist() if item.dtype.hasobject else []
        return entries + gc.get_referents(item)
    # The garbage collector does not see these references.
    if cls is ContextVar:
        return [item.get(None)]
    if cls is np.flatiter:
        return [item.base]
    if cls is np.nditer:
        return [] if _has_ended(item) else list(item.operands)
    if cls is np.broadcast:
        return list(item.iters)
    if issubclass(cls, weakref.ref):
        return [item()]
    if cls in weakref.ProxyTypes:
        return [item.__repr__.__self__]
    if cls is GeneratorType and item.gi_code in safe_code:
        return []
    if cls is Dispatcher:
        return _live_globals(item)
    if cls is FrameType or str(cls.__module__).startswith("numba.core"):  # it froze its globals
        return []
    if hasattr(cls, "__reduce_cython__") or hasattr(cls, "__pyx_vtable__"):
        return gc.get_referents(item) + _cython_fields(item)
    return gc.get_referents(item)


def _live_globals(function: "CPUDispatcher") -> list[object]:
    """Return the globals and closure values that an `@njit` function still reads as it runs.

    Numba freezes those that it has compiled with, but not large or strided arrays, nor what an
    address points to.
    """
    parts = one_step_from(function.py_func)
    parts += [cell.cell_contents for cell in function.py_func.__closure__ or ()]

    def is_live(x: Any) -> bool:
        is_array = type(x) is np.ndarray
        return type(x) in (Dispatcher, int) or (
            is_array and (x.nbytes > LARGEST_FROZEN or not x.flags.forc)
        )

    return list(filter(is_live, parts)) if function.overloads else parts


def _cython_fields(item: Any) -> list[object]:
    """Return a Cython object's attributes, since the garbage collector misses memoryviews."""
    if type(item).__name__ in ("memoryview", "_memoryviewslice"):
        return [item.base]
    fields = []
    for base in type(item).__mro__:
        for field in (
            vars(base).values() if may_keep_arrays(origin_of_module(base.__module__)) else ()
        ):
            if type(field) is GetSetDescriptorType:
                with suppress(Exception):  # it has not been set
                    fields.append(field.__get__(item))
    return fields


safe_code: set[CodeType] = set()  # our generators and callbacks, which hand out no handle


def _has_ended(iterator: np.nditer) -> bool:
    try:
        return not iterator.operands
    except ValueError:
        return True


def holds_handles(array: np.ndarray) -> bool:
    """Say whether a plain array is borrowed by a recording of this thread, and may hold handles."""
    recording = borrower(array)
    if recording is None or recording.thread != threading.get_ident():
        return False
    return array.dtype != np.float64 or Array(recording, np.asarray(array)).is_active()


def _hides_borrowed(container: object) -> bool:
    """Say whether a Numba container holds handles of a recording that borrows in this thread."""
    lenders = {loan.recording for loan in loans.copy().values()}
    own = [x for x in lenders if x.thread == threading.get_ident()]
    return any(containers.holds_handles(container, level) for x in own for level in x.levels())


def _leads_to_handles(item: Any) -> bool:
    """Say whether an array, a Numba container, an address or a C value has handles behind it."""
    cls = type(item)
    if cls in _HOLDERS or cls is Var or cls is Array:
        return False
    if issubclass(cls, np.ndarray):
        return holds_handles(item)
    if containers.is_container(item):
        return _hides_borrowed(item)
    is_number = cls in ADDRESS_TYPES
    for address in [int(item)] if is_number else addresses_in(item):
        if (array := borrowed_at(address, not is_number)) is not None and holds_handles(array):
            return True
    return False


def _count_of_items(item: Any) -> int:
    """Return how many objects a container or an array holds, without running the user's code."""
    cls = type(item)
    if issubclass(cls, _HOLDERS):
        return next(base for base in _HOLDERS if issubclass(cls, base)).__len__(item)
    return item.size if issubclass(cls, np.ndarray) and item.dtype.hasobject else 0


def is_long(item: object) -> bool:
    """Say whether a container has too many items to look at for each call that is handed it."""
    return _count_of_items(item) > _NEARBY


def reachable(roots: Iterable[Any], limit: float = math.inf) -> Iterator[Any]:
    """Yield the objects that code could get at from the roots, the nearest first.

    Of the `LEAVES`, only the addresses of borrowed arrays come. `_TOO_FAR` ends a search that
    would take more than `limit` objects.
    """
    level, seen = list(roots), {}
    while level:
        following: list[Any] = []
        for item in level:
            cls = type(item)
            if cls in LEAVES:
                if loans and cls in ADDRESS_TYPES and borrowed_at(int(item), False) is not None:
                    yield item
            elif cls is Var or cls is Array:
                yield item
            elif id(item) not in seen:
                seen[id(item)] = item
                yield item
                if limit < math.inf:
                    limit -= 1 + _count_of_items(item) // _ITEMS_PER_OBJECT
                    if limit < 0:
                        yield _TOO_FAR
                        return
                parts = one_step_from(item)
                is_flat = len(parts) >= 16 and LEAVES.issuperset(map(type, parts))
                if not is_flat or (loans and not loan_starts.keys().isdisjoint(parts)):
                    following += parts
        level = following


class NearbyState(NamedTuple):
    """The generators, globals and user's functions that a short search finds from an object."""

    generators: list["RandomGenerator"]
    names: list["Global"]  # globals that the user's functions only read
    mentioned: set[str]  # the attributes and strings in their code
    stored: list["Global"]  # the globals that they write
    functions: list[FunctionType]


def _is_users_function(item: object) -> bool:
    return type(item) is FunctionType and origin_of(item) is Origin.USER


def nearby_state(root: Any) -> NearbyState:
    """Search a few hundred objects from `root` for the state that a call may read or write."""
    items, seen = [root], {id(root)}
    for item in items:
        if type(item) in LEAVES or isinstance(item, Traced):
            continue
        if len(items) > _NEARBY and not _is_users_function(item):  # data must not hide those
            continue
        for part in (item if type(item) in (list, tuple) else one_step_from(item))[:_NEARBY]:
            if id(part) not in seen and (type(part) in _GENERATORS or type(part) not in LEAVES):
                seen.add(id(part))
                items.append(part)
    functions = [x for x in items if _is_users_function(x)]
    uses = [(f.__globals__, _uses(f.__code__)) for f in functions]
    stored = {name for _, use in uses for name in use["STORE_GLOBAL"]}
    return NearbyState(
        [item for item in items if type(item) in _GENERATORS],
        [(namespace, name) for namespace, use in uses for name in use["LOAD_GLOBAL"] - stored],
        {text for _, use in uses for text in use["LOAD_ATTR"] | use["LOAD_CONST"]},
        [(namespace, name) for namespace, use in uses for name in use["STORE_GLOBAL"]],
        functions,
    )


@lru_cache(maxsize=4096)
def _uses(code: CodeType) -> dict[str, set[str]]:
    """Return the names and strings in some code, by the name of the instruction that has them."""
    uses = defaultdict(set)
    for step in [step for part in with_nested(code) for step in dis.get_instructions(part)]:
        if type(step.argval) is str:
            uses[step.opname].add(step.argval)
    return uses


def are_plain_data(items: Iterable[Any]) -> bool:
    """Say whether all items are numbers, text, or arrays of those that are not borrowed.

    That is the usual case, and needs no search.
    """
    for item in items:
        cls = type(item)
        if cls is np.ndarray:
            if item.dtype.hasobject or (loans and borrower(item)):
                return False
        elif cls not in LEAVES:
            return False
    return True


def is_closed_off(function: Any) -> bool:
    """Say whether a function is a library's, and can reach nothing but its arguments."""
    is_bare = type(function) is FunctionType and function.__closure__ is None
    return is_bare and not may_keep_arrays(origin_of(function))


def may_keep_pointers(item: Any) -> bool:
    """Say whether using an object may run C code that has kept a pointer to one of the user's."""
    if type(item) is Dispatcher:
        return has_hidden_code(item)
    owner = item.__self__ if type(item) is BuiltinFunctionType else item
    return is_raw(type(owner)) or is_extension(item)


def meets_traced(function: object, args: tuple[object, ...]) -> bool | None:
    """Say whether a library's function can meet a traced value in this call.

    The answer is None if a short search cannot tell. While an array is borrowed, a way into C
    counts too, since it may lead there.
    """
    if are_plain_data(args) and is_closed_off(function):
        return False
    for item in reachable((*args, function), _NEARBY):
        if item is _TOO_FAR:
            return None
        cls = type(item)
        if (
            cls is Var
            or cls is Array
            or (loans and (may_keep_pointers(item) or _leads_to_handles(item)))
        ):
            return True
    return False


def needs_lifting(function: object, args: tuple[Any, ...]) -> bool:
    """Say whether a function that reads the whole of each list might meet a traced value."""
    whole = [x for x in args if type(x) not in (list, tuple) or not LEAVES.issuperset(map(type, x))]
    return meets_traced(function, tuple(whole)) is not False


def hides_handles(*items: object) -> bool:
    """Say whether these items may lead to borrowed memory that holds handles."""
    return bool(loans) and any(map(_leads_to_handles, reachable(items)))


def check_nothing_hidden(what: object, *items: object) -> None:
    """Refuse to hand `items` to `what`, which is not lifted, if it could find handles in them."""
    if running.get() is not None and hides_handles(*items):
        cause = (
            f"{qualified_name_of(what)} cannot be lifted, and could read a plain array that holds "
            "traced values through an object, a closure, a global or an address."
        )
        fix = (
            "Hand it only what it needs, and use stop_gradient(array) for values alone; or build "
            "that array in one step, with np.array or np.stack."
        )
        raise refused(LostDerivativeError(describe(cause, fix)))
