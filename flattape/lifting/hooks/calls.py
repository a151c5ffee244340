"""Choosing what lifted code calls in place of each callable.

A *chooser* takes the callable and the values of its arguments, and returns what to call: the
callable itself if that is safe, its twin, a substitute, or a wrapper that guards its arguments.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from flattape.eager.values.borrowed import loans
from flattape.eager.values.callers import gateways
from flattape.eager.values.dispatch import RULES
from flattape.introspect.search import (
    are_plain_data,
    check_nothing_hidden,
    is_closed_off,
    needs_lifting,
)
from flattape.lifting.bytecode.lifted import lifted_of
from flattape.lifting.bytecode.tables import chosen_callees, hook, tracer
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import carries_traced, plain_views, traced_views
from flattape.origins import Origin, origin_of
from flattape.registry import Table
from flattape.tape.recording import running

Chooser = Callable[[Any, tuple[Any, ...]], Any]
BY_CALLABLE: Table[Any, Chooser] = Table()
BY_TYPE: Table[type, Chooser] = Table()  # by the callable's type
BY_MODULE: Table[str, Chooser] = Table()  # for Python functions; may return None to decline

PRIVATE_NAMES: dict[str, list[str]] = {}  # by module: those that `by_private_names` has entered
_closed_off: set[FunctionType] = set()  # of the libraries that are loaded for good
_MAX_CHOSEN = 1024  # a loop can make any number of closures
_HEAP_TYPE = 1 << 9
__tracebackhide__ = True


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as lifted code would. The result may be, or hold, a borrowed array."""
    if kwargs:
        return callee(function, *args, *kwargs.values())(*args, **kwargs)
    return callee(function, *args)(*args)


gateways.add(call.__code__)


@hook
def callee(function: Any, *args: Any) -> Any:
    if (tracing := tracer.get()) is not None:
        return tracing.callee(function, args)
    kind = type(function)
    if kind is FunctionType:
        return chosen_callees.get(function) or _for_function(function, args)
    if kind is MethodType:
        inner = function.__func__
        if type(inner) is FunctionType and (twin := chosen_callees.get(inner)):
            bound = MethodType(twin, function.__self__)
            if len(chosen_callees) < _MAX_CHOSEN // 2:
                chosen_callees[function] = bound
            return bound
        chosen = callee(inner, function.__self__, *args)
        return function if chosen is inner else MethodType(chosen, function.__self__)
    return BY_TYPE.get(kind, for_object)(function, args)


@hook
def callee_unpacking(function: Any, args: Any, kwargs: Any = None) -> Any:
    if type(args) is not tuple:  # the call is about to fail
        return function
    return callee(function, *args, *(kwargs.values() if kwargs else ()))


def as_it_is(function: Any, args: tuple[Any, ...]) -> Any:
    """The chooser for what never looks inside its arguments."""
    return function


def always(*functions: Any) -> Callable[[Any], Any]:
    """Register a substitute."""

    def register(substitute: Any) -> Any:
        BY_CALLABLE.enter(functions, lambda function, args: substitute)
        return substitute

    return register


def when_traced(*functions: Any) -> Callable[[Any], Any]:
    """Register a substitute for calls with traced arguments. It sees no borrowed array."""

    def register(rule: Any) -> Any:
        BY_CALLABLE.enter(functions, partial(rule_if_traced, rule))
        return rule

    return register


def by_private_names(module: str, chooser: Chooser, *names: str) -> None:
    """Register a chooser for a library's private functions, or for all methods of such classes.

    They go by their qualified names, so that the library need not be imported. The tests check
    that each name resolves.
    """

    def choose(function: FunctionType, args: tuple[Any, ...]) -> Any:
        name = function.__qualname__
        is_named = name in names or name.rpartition(".")[0] in names
        return chooser(function, args) if is_named else None

    BY_MODULE[module], PRIVATE_NAMES[module] = choose, list(names)


def rule_if_traced(rule: Any, function: Any, args: tuple[Any, ...]) -> Any:
    if carries_traced(args):
        return partial(on_traced_views, rule) if loans else rule
    return _lifted_or_checked(function, args)


def on_traced_views(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = traced_views(args), traced_views(kwargs)
    check_nothing_hidden("A NumPy function", [x for x in args if not callable(x)])
    return plain_views(function(*args, **kwargs))


def on_views_unchecked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return plain_views(function(*traced_views(args), **traced_views(kwargs)))


def _remembered(function: Any, choice: Any) -> Any:
    """For a choice that does not depend on the arguments."""
    if len(chosen_callees) > _MAX_CHOSEN:
        chosen_callees.clear()
    chosen_callees[function] = choice
    return choice


def _for_function(function: FunctionType, args: tuple[Any, ...]) -> Any:
    if function in _closed_off and are_plain_data(args):
        return function
    origin = origin_of(function)
    if origin is Origin.USER and (twin := lifted_of(function)):
        return _remembered(function, twin)
    if function in BY_CALLABLE:
        return BY_CALLABLE[function](function, args)
    if origin is Origin.OURS:  # transforms lift the functions that they are given
        return partial(on_views_unchecked, function) if loans else function
    if is_closed_off(function) and "<" not in function.__qualname__:
        _closed_off.add(function)
    if function in RULES:
        return rule_if_traced(RULES[function], function, args)
    chooser = BY_MODULE.get(function.__globals__.get("__name__", ""))
    return (chooser and chooser(function, args)) or _lifted_or_checked(function, args)


def _lifted_or_checked(function: Any, args: tuple[Any, ...]) -> Any:
    if type(function) is FunctionType and origin_of(function) is not Origin.SEALED:
        if not needs_lifting(function, args):
            return function
        if twin := lifted_of(function):
            return twin
    return handle_checked(function, args)


def lookup(kind: type, name: str) -> Any:
    """A class's attribute as Python finds a special method: unbound, and not on the metaclass."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def python_method(kind: type, name: str) -> Any:
    """That special method, if it is written in Python, and not by us."""
    if not kind.__flags__ & _HEAP_TYPE:
        return None
    method = lookup(kind, name)
    is_python = type(method) is FunctionType and origin_of(method) is not Origin.OURS
    return method if is_python else None


def for_object(function: Any, args: tuple[Any, ...]) -> Any:
    kind = type(function)
    method = lookup(kind, "__call__")
    if type(method) is FunctionType:
        chosen = callee(method, function, *args)
        return function if chosen is method else partial(chosen, function)
    if issubclass(kind, type):
        return for_class(function, args)
    if method is None:
        return function  # the call is about to fail
    return handle_checked(function, args)


def for_class(cls: Any, args: tuple[Any, ...]) -> Any:
    if cls in BY_CALLABLE:
        return BY_CALLABLE[cls](cls, args)
    new, init = cls.__new__, cls.__init__
    if type(new) is not FunctionType and type(init) is not FunctionType:
        return cls if issubclass(cls, BaseException) or not args else handle_checked(cls, args)
    if new is object.__new__ and origin_of(init) is Origin.USER and (twin := lifted_of(init)):
        return _remembered(cls, partial(_initialised, cls, twin))
    if init is object.__init__ and str(new.__module__).startswith("namedtuple_"):
        return _remembered(cls, cls)  # it only holds its fields
    for step in (new, init):
        if type(step) is FunctionType and callee(step, *args) is not step:
            return partial(construct, cls)
    return cls


def _initialised(cls: Any, init: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = object.__new__(cls)
    _check_returned(init(instance, *args, **kwargs))
    return instance


def _check_returned(returned: Any) -> None:
    if returned is not None:
        raise TypeError(f"__init__() should return None, not '{type(returned).__name__}'")


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    new = cls.__new__
    instance = new(cls) if new is object.__new__ else call(new, cls, *args, **kwargs)
    if issubclass(type(instance), cls) and type(instance).__init__ is not object.__init__:
        _check_returned(call(type(instance).__init__, instance, *args, **kwargs))
    return instance


def _for_partial(function: Any, args: tuple[Any, ...]) -> Any:
    inner = function.func
    chosen = callee(inner, *function.args, *args, *function.keywords.values())
    return function if chosen is inner else partial(chosen, *function.args, **function.keywords)


def call_lifted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Within a transform, the user's code is lifted like the code that called it."""
    if running.get() is None:
        return function(*args, **kwargs)
    return traced_views(call(function, *args, **kwargs))


def lifted(function: Any) -> Any:
    """A callback for code that hands its result on, and does not look inside it."""
    return partial(call, function) if callable(function) else function


BY_TYPE[type], BY_TYPE[partial] = for_class, _for_partial
BY_TYPE[staticmethod] = lambda function, args: callee(function.__func__, *args)
