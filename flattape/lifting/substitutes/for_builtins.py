"""Stands in for Python's built-in functions and types, and for caches and getters."""

import builtins
import functools
import operator
import random
import sys
import types
import typing
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import loans
from flattape.eager.values.callers import caller
from flattape.eager.values.var import Var
from flattape.introspect.search import check_nothing_hidden, safe_code
from flattape.lifting.bytecode import tables
from flattape.lifting.bytecode.tables import HOOKS, SHORTCUTS, Arguments, Callee
from flattape.lifting.hooks.calls import (
    BY_CALLABLE,
    BY_TYPE,
    always,
    as_it_is,
    call,
    lifted,
    python_method,
)
from flattape.lifting.hooks.foreign import operand
from flattape.lifting.hooks.items import get_item
from flattape.lifting.hooks.operators import truth, unary
from flattape.tape.recording import running

__tracebackhide__ = True

# These never look inside an argument, or they must be called from the user's own frame.
_BLIND = (
    *(callable, delattr, dir, globals, hash, id, isinstance, issubclass, locals, object),
    *(range, slice, super, vars, property, staticmethod, classmethod, breakpoint, __import__),
    *(partial, types.SimpleNamespace, types.MethodType, types.MappingProxyType, weakref.ref),
    *(weakref.proxy, operator.is_, operator.is_not, operator.index, typing.cast),
    *(sys._getframe, sys.exc_info, warnings.warn),
)
BY_CALLABLE.enter(_BLIND, as_it_is)


always(abs)(unary("__abs__", operator.abs))
always(round)(unary("__round__", round))
always(bool)(lambda value=False, /: truth(value))
always(pow)(
    lambda base, exp, mod=None: HOOKS["pow"](base, exp) if mod is None else pow(base, exp, mod)
)


@always(len)
def length(value: Any, /) -> int:
    method = python_method(type(value), "__len__")
    return operator.index(call(method, value)) if method else len(value)


@always(int)
def _int(*args: Any, **kwargs: Any) -> int:
    if len(args) == 1 and not kwargs:
        return int(unary("__int__", int)(args[0]))
    return int(*args, **kwargs)


@always(float)
def as_float(value: object = 0.0, /) -> Var | float:
    """Convert as `float` does, but let a traced number stay traced."""
    if method := python_method(type(value), "__float__"):
        value = call(method, value)
    if type(value) is not Var:
        value = operand(value, float)
        if type(value) is not Array:
            return float(value)
        float(value.plain())  # NumPy's own error or warning about the shape
    return value.item()


def _for_type(function: type, args: Arguments) -> Callee:
    """Choose so that `type(x)` of a traced value gives the plain type that it stands in for."""
    is_traced = len(args) == 1 and type(args[0]) in (Var, Array)
    return operator.attrgetter("__class__") if is_traced else type


BY_CALLABLE[type] = _for_type


def _for_eval(function: Callee, args: Arguments) -> Callee:
    """Make a handle check on the variables of `eval` or `exec`, whose code runs unlifted."""
    if loans:
        frame = caller()
        variables = args[1:] or (dict(frame.f_locals), frame.f_globals)
        check_nothing_hidden(function, *variables)
    return function


BY_CALLABLE.enter((eval, exec), _for_eval)


def _for_class_statement(function: Callee, args: Arguments) -> Callee:
    check_nothing_hidden("The body of a class", args[0])
    return function


BY_CALLABLE[builtins.__build_class__] = _for_class_statement


def _lifting_callback(function: Callee) -> Callee:
    """Wrap `function` so that it runs lifted whenever a recording is running."""

    def callback(*args: object, **kwargs: object) -> object:
        return call(function, *args, **kwargs) if running.get() else function(*args, **kwargs)

    safe_code.add(callback.__code__)
    return functools.wraps(function)(callback)


@always(functools.lru_cache)
def _lru_cache(maxsize: int | Callee | None = 128, typed: bool = False) -> Callee:
    """Make a cache whose function is lifted, which is only possible for one made in lifted code."""
    if callable(maxsize):
        return _lru_cache()(maxsize)
    return lambda function: functools.lru_cache(maxsize, typed)(_lifting_callback(function))


def _for_cached(function: "functools._lru_cache_wrapper", args: Arguments) -> Callee:
    """Make a handle check on a cached function. Its stored results are only handed back."""
    inner = function.__wrapped__
    if loans and getattr(inner, "__code__", None) not in safe_code:
        check_nothing_hidden(function, inner, args)
    return function


always(functools.cache)(_lru_cache(None))
BY_TYPE[type(functools.cache(abs))] = _for_cached


def _for_itemgetter(getter: operator.itemgetter, args: Arguments) -> Callee:
    keys = getter.__reduce__()[1]

    def run(container: object, /) -> object:
        found = tuple([get_item(container, key) for key in keys])
        return found if len(keys) > 1 else found[0]

    return run


def _for_attrgetter(getter: operator.attrgetter, args: Arguments) -> Callee:
    paths = [path.split(".") for path in getter.__reduce__()[1]]

    def run(owner: object, /) -> object:
        found = tuple([functools.reduce(lifted(getattr), path, owner) for path in paths])
        return found if len(paths) > 1 else found[0]

    return run


BY_TYPE.enter((weakref.ref, weakref.KeyedRef), as_it_is)
BY_TYPE[operator.itemgetter], BY_TYPE[operator.attrgetter] = _for_itemgetter, _for_attrgetter


def _add_shortcuts(types: tables.Types | None, *functions: Callable[..., object]) -> None:
    for function in functions:
        SHORTCUTS[function.__name__] = function, types


_add_shortcuts(None, range, isinstance, super, random.random)
_add_shortcuts(tables.SCALARS, abs, min, max, int, round, bool, pow)
_add_shortcuts(tables.PASSIVE, float, str, divmod)
_add_shortcuts(tables.ITERABLE, zip, enumerate, list, tuple)
_add_shortcuts(tables.SIZED, len)
