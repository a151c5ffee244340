"""Chooses what traced code calls. Whatever is not known to be pure ends the trace."""

import bisect
import builtins
import functools
import heapq
import itertools
import math
import operator
import random
import types
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import optree

from flattape.introspect.recipes import recipe_of
from flattape.lifting.hooks.calls import BY_CALLABLE, BY_TYPE, as_it_is, construct, lifted, lookup
from flattape.lifting.hooks.items import CONTAINERS
from flattape.native.calls import call as native
from flattape.origins import Origin, origin_of, origin_of_module, package_of
from flattape.registry import Table
from flattape.replay.capture.substitutes.table import SUBSTITUTES
from flattape.replay.outside import reads
from flattape.replay.outside.shadows import Foreign
from flattape.replay.rules import random_numbers
from flattape.replay.rules.dispatch import dispatch
from flattape.replay.rules.opaque_calls import call_opaque, unknown
from flattape.replay.symbols.classify import (
    ATOMS,
    GENERATORS,
    is_atom,
    is_from_numpy_or_scipy,
)
from flattape.replay.symbols.deferred import Deferred
from flattape.replay.symbols.forms import NUMBERS
from flattape.replay.symbols.symbol import Args, Function, apply

if TYPE_CHECKING:
    from flattape.replay.capture.tracing import Tracing

# By a transform: what gives the callee, from the transform's result, its function and its options.
TRANSFORMS: Table[Function, Callable[..., Function]] = Table()

_BUILTINS = (
    "abs all any bool callable dict divmod enumerate filter frozenset int isinstance issubclass "
    "iter len list map next object pow range reversed round set slice sorted sum super tuple zip"
)
_PURE = {
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(functools.reduce, partial, deque, Counter, OrderedDict, defaultdict, types.SimpleNamespace),
    *(math.floor, math.ceil, math.trunc, math.prod, operator.itemgetter, operator.attrgetter),
    *(itertools.count, typing.cast, complex, ord, chr),
    *(bisect.bisect_left, bisect.bisect_right, bisect.insort_left, bisect.insort_right),
    *(heapq.heapify, heapq.heappop, heapq.heappush, heapq.heappushpop, heapq.heapreplace),
}
_PURE_MODULES = ("_operator", "itertools")  # as far as lifted code has choosers for them
# The functions of NumPy and SciPy that read or change state, or hand out an array's memory.
_STATEFUL = """
    as_strided frombuffer fromfile fromregex genfromtxt geterr load loadtxt may_share_memory memmap
    ndarray nditer nested_iters printoptions rand random random_array random_state resample rvs save
    savetxt savez savez_compressed seterr seterrcall shares_memory
"""
_IMPURE = frozenset(_STATEFUL.split())
_IMPURE_MODULES = ("scipy.io", "scipy.datasets", "numpy.testing", "numpy.ma", "scipy.stats._qmc")
_INTERNAL = (
    "flattape.replay",
    "flattape.lifting",
    "flattape.introspect",
    "flattape.transforms.symbolic",
    "flattape.eager.values.stand_in",
)
_SEEDED = (np.random.default_rng, np.random.RandomState, random.Random)
_MUTATORS = """
    add append appendleft clear discard extend extendleft insert pop popitem popleft remove reverse
    rotate setdefault sort update
"""
_CHANGING = frozenset(_MUTATORS.split())
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
__tracebackhide__ = True


def as_user_code(function: Function) -> Callable[..., Any]:
    """Wrap a function so that each call is an opaque step, which may write to its arguments."""
    return lambda *args, **kwargs: call_opaque(function, args, kwargs, runs_user_code=True)


def choose(tracing: "Tracing", function: Any, args: Args) -> object:
    """Return the callee for a call of `function` on `args`, or give up the trace."""
    cls = type(function)
    if cls is np.ufunc and function.ntypes > 1:
        return tracing.always(function, partial(_call_ufunc, function))
    if cls is MethodType or cls is BuiltinFunctionType:
        if isinstance(function.__self__, GENERATORS):
            return partial(random_numbers.draw, tracing, function)
        if cls is MethodType:
            chosen = tracing.callee(function.__func__, (function.__self__, *args))
            return (
                function if chosen is function.__func__ else MethodType(chosen, function.__self__)
            )
    if cls is partial:
        chosen = tracing.callee(function.func, (*function.args, *args))
        return partial(chosen, *function.args, **function.keywords)
    if cls is Foreign or cls is Deferred:
        return function
    if recipe := recipe_of(function):
        is_outside = tracing.outside.knows(function)
        f = tracing.outside.adopt(recipe.f) if is_outside else recipe.f
        return TRANSFORMS[recipe.transform](function, f, **recipe.options)
    if cls in (FunctionType, BuiltinFunctionType) or issubclass(cls, type):
        if function in SUBSTITUTES:
            return tracing.always(function, SUBSTITUTES[function])
        if function in _PURE or (function in BY_CALLABLE and package_of(function) in _PURE_MODULES):
            return _for_pure(tracing, function, args)
    if (
        package_of(function) == "optree"
        or type(getattr(function, "__self__", None)) is optree.PyTreeSpec
    ):
        return _for_optree(function)
    if any(function is maker for maker in _SEEDED):
        return partial(random_numbers.new_generator, tracing, function)
    if _is_scientific(function):
        return (
            _for_library(function)
            if cls is BuiltinFunctionType
            else tracing.always(function, _for_library(function))
        )
    if cls is FunctionType:
        return _for_function(tracing, function)
    if cls in (BuiltinFunctionType, types.MethodWrapperType):
        return _for_compiled(tracing, function, args)
    if cls in _DESCRIPTORS and args:
        bound = function.__get__(args[0], type(args[0]))
        return lambda _, /, *rest, **kwargs: tracing.callee(bound, rest)(*rest, **kwargs)
    return _for_object(tracing, function, args)


def _for_pure(tracing: "Tracing", function: Function, args: Args) -> Function:
    """Choose the callee for a function of the standard library that is known to be pure."""
    if function is range or function is slice:
        tracing.check_key(args)
    elif package_of(function) in ("_bisect", "_heapq"):
        return partial(_ordering, tracing, function)
    elif BY_CALLABLE.get(function, as_it_is) is as_it_is:
        return tracing.always(function, function)
    return BY_CALLABLE[function](function, args)


def _for_object(tracing: "Tracing", function: Any, args: Args) -> object:
    """Choose the callee for a callable that is neither a function nor a method."""
    cls = type(function)
    if native.is_compiled(function) or cls in (native.DUFunc, native.GUFunc):
        return as_user_code(function)
    if cls in (operator.itemgetter, operator.attrgetter):
        return BY_TYPE[cls](function, args)
    if cls is type(functools.cache(abs)) and tracing.outside.knows(function):
        return partial(_cached, tracing, function)
    method = lookup(cls, "__call__")
    if type(method) is FunctionType:
        tracing.outside.guard_class(cls)
        return partial(tracing.callee(method, (function, *args)), function)
    return _for_class(tracing, function) if issubclass(cls, type) else unknown(function)


def _ordering(
    tracing: "Tracing", function: Function, items: Any, /, *args: object, **kwargs: object
) -> object:
    """Call a function of `bisect` or `heapq`, with guards on the items that it compares in C."""
    first: Any = (*items[:1], *args) if type(items) in (list, tuple) else args
    if not all(leaf.__class__ in ATOMS for leaf in optree.tree_leaves(first)):
        tracing.check_key((*items, *args))
    return function(items, *args, **{name: lifted(x) for name, x in kwargs.items()})


def _for_optree(function: Function) -> Function:
    """Choose the callee for a function of optree's, which only needs its callbacks lifted."""
    if function.__name__.startswith(("register", "unregister")):
        return unknown(function)

    def run(*args: object, **kwargs: object) -> object:
        is_call = function.__name__.startswith(("tree_map", "tree_reduce", "tree_transpose_map"))
        args = (lifted(args[0]), *args[1:]) if is_call else args
        return function(*args, **{name: lifted(x) for name, x in kwargs.items()})

    return run


def _call_ufunc(ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> object:
    is_plain = not kwargs and NUMBERS.issuperset(map(type, args))
    return ufunc(*args) if is_plain else dispatch(ufunc, args, kwargs)


def _is_scientific(function: Any) -> bool:
    """Say whether a callable is a ufunc, or a function or class of NumPy's or SciPy's."""
    if type(function) is FunctionType:
        return origin_of(function) is Origin.FAMILIAR and is_from_numpy_or_scipy(function)
    if type(function) is np.ufunc or type(getattr(function, "__self__", None)) is np.ufunc:
        return not function.__name__.endswith("(vectorized)")
    is_code = isinstance(function, type | BuiltinFunctionType) or type(function) is type(np.sum)
    return is_code and is_from_numpy_or_scipy(function)


def _for_library(function: Function) -> Function:
    """Choose the callee for a function of NumPy's or SciPy's, and refuse those with state."""
    name, module = function.__name__, str(getattr(function, "__module__", ""))
    is_change = name.startswith(("set_", "__set", "__i")) and name not in ("__iter__", "__invert__")
    if is_change or name in _IMPURE or module.startswith((*_IMPURE_MODULES, "numpy.random")):
        return unknown(function)
    if name in ("apply_along_axis", "fromiter"):
        return partial(_with_lists, function)
    return partial(apply, function)


def _with_lists(function: Function, /, *args: Any, **kwargs: object) -> object:
    """Call a function with lists for its iterators, which a second call could not use again."""
    return apply(function, *[list(x) if hasattr(x, "__next__") else x for x in args], **kwargs)


def _for_function(tracing: "Tracing", function: FunctionType) -> Function:
    """Choose the callee for a Python function: as a rule, its traced copy."""
    origin, module = origin_of(function), function.__globals__.get("__name__", "")
    if origin is Origin.SEALED:
        return unknown(function)
    if origin is not Origin.OURS:
        return tracing.traced_copy_of(function)
    if module.startswith("flattape.stats"):
        return partial(apply, function)
    return function if module.startswith(_INTERNAL) else unknown(function)


def _for_compiled(tracing: "Tracing", method: Any, args: Args) -> Function:
    """Choose the callee for a built-in method. Those of containers and of atoms are allowed."""
    owner, name = method.__self__, method.__name__
    if name == "__setattr__":
        return partial(tracing.set_attribute, owner, is_plain=True)
    if name == "__getattribute__":
        return partial(tracing.get_attribute, owner)
    if issubclass(type(owner), CONTAINERS):
        if name in _CHANGING:
            tracing.note_write(owner)
        if args and name not in ("append", "appendleft", "insert", "extend"):
            tracing.check_key(args[0])
        return BY_TYPE[type(method)](method, args)
    if is_atom(owner) or type(owner) in (slice, types.GeneratorType) or name == "__init__":
        if "format" in name:
            tracing.check_printable(args)
        return BY_TYPE[type(method)](method, args) if type(owner) is str else method
    if isinstance(owner, type) and owner in (object, *CONTAINERS, itertools.chain):
        return BY_TYPE[type(method)](method, args)
    return unknown(method)


def _for_class(tracing: "Tracing", cls: type) -> Function:
    """Choose what constructs an instance of a class."""
    if issubclass(cls, BaseException) or str(cls.__new__.__module__).startswith("namedtuple_"):
        return cls
    if origin_of_module(cls.__module__) not in (Origin.USER, Origin.LIBRARY):
        return unknown(cls)
    tracing.outside.guard_class(cls)
    return partial(construct, cls)


def _cached(tracing: "Tracing", function: Function, /, *args: object, **kwargs: object) -> object:
    """Call a function under `functools.cache` as a guarded read, which each replay makes again."""
    given: Any = args, kwargs
    if not all(map(is_atom, optree.tree_leaves(given))) or any(tracing.effects()):
        return unknown(function)
    key = args, tuple(kwargs.items())
    return tracing.outside.read(reads.called, tracing.outside.register_of(function), key, repr(key))
