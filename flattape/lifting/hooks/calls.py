"""Chooses what lifted code calls in place of each callable.

A *chooser* takes the callable and the values of its arguments, and returns what to call: the
callable itself if that is safe, its lifted copy, a substitute, or a wrapper with a handle check.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from flattape.eager.values.addresses import RAW_MODULES
from flattape.eager.values.borrowed import loans
from flattape.eager.values.callers import gateways
from flattape.eager.values.dispatch import RULES
from flattape.introspect.search import (
    are_plain_data,
    check_nothing_hidden,
    is_closed_off,
    meets_traced,
)
from flattape.lifting.bytecode.lifted import lifted_of
from flattape.lifting.bytecode.tables import Arguments, Callee, chosen_callees, hook, tracer
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import carries_traced, plain_views, traced_views
from flattape.origins import Origin, origin_of
from flattape.registry import Table
from flattape.tape.recording import running

# The type of the callable depends on the table and the key under which the chooser is entered.
Chooser = Callable[[Any, Arguments], Callee]
ModuleChooser = Callable[[FunctionType, Arguments], Callee | None]  # None declines
Substitute = TypeVar("Substitute", bound=Callee)
Instance = TypeVar("Instance")

BY_CALLABLE: Table[Callee, Chooser] = Table()
BY_TYPE: Table[type, Chooser] = Table()  # by the callable's type
BY_MODULE: Table[str, ModuleChooser] = Table()  # by the module of a Python function

PRIVATE_NAMES: dict[str, list[str]] = {}  # what `by_private_names` has entered, by module
_closed_off: set[FunctionType] = set()  # of the libraries that are loaded for good
_last_code: WeakKeyDictionary[FunctionType, CodeType] = WeakKeyDictionary()
_MAX_CHOSEN = 1024  # a loop can make any number of closures
_HEAP_TYPE = 1 << 9
__tracebackhide__ = True


def call(function: Callee, /, *args: object, **kwargs: object) -> Any:
    """Call `function` as lifted code would. The result may be, or hold, a borrowed array."""
    if kwargs:
        return callee(function, *args, *kwargs.values())(*args, **kwargs)
    return callee(function, *args)(*args)


gateways.add(call.__code__)


@hook
def callee(function: Any, *args: object) -> Any:
    """Return what to call in place of `function`, given its positional and keyword arguments.

    What is not callable is returned as it is, so that Python raises its own error.
    """
    if (tracing := tracer.get()) is not None:
        return tracing.callee(function, args)
    cls = type(function)
    if cls is FunctionType:
        return chosen_callees.get(function) or _for_function(function, args)
    if cls is MethodType:
        inner = function.__func__
        if type(inner) is FunctionType and (copy := chosen_callees.get(inner)):
            bound = MethodType(copy, function.__self__)
            if len(chosen_callees) < _MAX_CHOSEN // 2:
                chosen_callees[function] = bound
            return bound
        chosen = callee(inner, function.__self__, *args)
        return function if chosen is inner else MethodType(chosen, function.__self__)
    return BY_TYPE.get(cls, for_object)(function, args)


@hook
def callee_unpacking(
    function: object, args: object, kwargs: Mapping[str, object] | None = None
) -> object:
    """Return what to call in place of `function` in a call with `*args` or `**kwargs`."""
    if type(args) is not tuple:  # the call is about to fail
        return function
    return callee(function, *args, *(kwargs.values() if kwargs else ()))


def as_it_is(function: Callee, args: Arguments) -> Callee:
    """Choose the callable itself, as suits one that never looks inside its arguments."""
    return function


def always(*functions: Callee) -> Callable[[Substitute], Substitute]:
    """Return a decorator that registers a substitute for every call of these functions."""

    def register(substitute: Substitute) -> Substitute:
        BY_CALLABLE.enter(functions, lambda function, args: substitute)
        return substitute

    return register


def when_traced(*functions: Callee) -> Callable[[Substitute], Substitute]:
    """Return a decorator that registers a substitute for calls with traced arguments.

    The substitute gets traced views in place of borrowed arrays.
    """

    def register(rule: Substitute) -> Substitute:
        BY_CALLABLE.enter(functions, partial(rule_if_traced, rule))
        return rule

    return register


def by_private_names(module: str, chooser: ModuleChooser, *names: str) -> None:
    """Register a chooser for a library's private functions, or for all methods of such classes.

    They go by their qualified names, so that the library need not be imported. The tests check
    that each name resolves.
    """

    def choose(function: FunctionType, args: Arguments) -> Callee | None:
        name = function.__qualname__
        is_named = name in names or name.rpartition(".")[0] in names
        return chooser(function, args) if is_named else None

    BY_MODULE[module], PRIVATE_NAMES[module] = choose, list(names)


def rule_if_traced(rule: Callee, function: Callee, args: Arguments) -> Callee:
    """Choose `rule` if an argument is traced, and otherwise treat `function` like any library's."""
    if carries_traced(args):
        return partial(on_traced_views, rule) if loans else rule
    return _lifted_or_checked(function, args)


def on_traced_views(function: Callee, /, *args: object, **kwargs: object) -> Any:
    """Call `function` with traced views in place of borrowed arrays, after a handle check."""
    args, kwargs = traced_views(args), traced_views(kwargs)
    check_nothing_hidden("A NumPy function", [x for x in args if not callable(x)])
    return plain_views(function(*args, **kwargs))


def on_views_unchecked(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Call `function` with traced views in place of borrowed arrays, without a handle check."""
    return plain_views(function(*traced_views(args), **traced_views(kwargs)))


def _remembered(function: Callee, choice: Callee) -> Callee:
    """Remember and return a choice that does not depend on the arguments."""
    if len(chosen_callees) > _MAX_CHOSEN:
        chosen_callees.clear()
    chosen_callees[function] = choice
    return choice


def _for_function(function: FunctionType, args: Arguments) -> Callee:
    if function in _closed_off and are_plain_data(args):
        return function
    origin = origin_of(function)
    if origin is Origin.USER and (copy := lifted_of(function)):
        return _remembered(function, copy)
    if function in BY_CALLABLE:
        return BY_CALLABLE[function](function, args)
    if origin is Origin.OURS:  # transforms lift the functions that they are given
        return partial(on_views_unchecked, function) if loans else function
    module = function.__globals__.get("__name__", "")
    if is_closed_off(function) and "<" not in function.__qualname__ and module not in RAW_MODULES:
        _closed_off.add(function)
    if function in RULES:
        return rule_if_traced(RULES[function], function, args)
    if chooser := BY_MODULE.get(module):
        return chooser(function, args) or _lifted_or_checked(function, args)
    return _lifted_or_checked(function, args, may_remember=True)


def _has_settled(function: FunctionType) -> bool:
    """Say whether a function has the code of its last call. A lazy one replaces it in its first."""
    before, _last_code[function] = _last_code.get(function), function.__code__
    return before is function.__code__


def _lifted_or_checked(function: Callee, args: Arguments, may_remember: bool = False) -> Callee:
    """Choose a library function's lifted copy if it may need one, or else a handle check.

    The copy serves any arguments, so it is remembered where that spares long searches.
    """
    if type(function) is FunctionType and origin_of(function) is not Origin.SEALED:
        if (answer := meets_traced(function, args)) is False:
            return function
        if copy := lifted_of(function):
            is_costly = answer is None or origin_of(function) is Origin.LIBRARY
            if may_remember and is_costly and _has_settled(function):
                return _remembered(function, copy)
            return copy
    return handle_checked(function, args)


def lookup(cls: type, name: str) -> Any:
    """Find a class's attribute as Python finds a special method: unbound, not on the metaclass."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def python_method(cls: type, name: str) -> FunctionType | None:
    """Return a class's special method if it is written in Python and is not flattape's own."""
    if not cls.__flags__ & _HEAP_TYPE:
        return None
    method = lookup(cls, name)
    is_python = type(method) is FunctionType and origin_of(method) is not Origin.OURS
    return method if is_python else None


def for_object(function: Any, args: Arguments) -> Any:
    """Choose for a callable whose type has no chooser, by that type's `__call__`."""
    cls = type(function)
    method = lookup(cls, "__call__")
    if type(method) is FunctionType:
        chosen = callee(method, function, *args)
        return function if chosen is method else partial(chosen, function)
    if issubclass(cls, type):
        return for_class(function, args)
    if method is None:
        return function  # the call is about to fail
    return handle_checked(function, args)


def for_class(cls: Any, args: Arguments) -> Callee:
    """Choose for a call of a class, so that its `__new__` and `__init__` are lifted if need be."""
    if cls in BY_CALLABLE:
        return BY_CALLABLE[cls](cls, args)
    new, init = cls.__new__, cls.__init__
    if type(new) is not FunctionType and type(init) is not FunctionType:
        return cls if issubclass(cls, BaseException) or not args else handle_checked(cls, args)
    if new is object.__new__ and origin_of(init) is Origin.USER and (copy := lifted_of(init)):
        return _remembered(cls, partial(_initialised, cls, copy))
    if init is object.__init__ and str(new.__module__).startswith("namedtuple_"):
        return _remembered(cls, cls)  # it only holds its fields
    for step in (new, init):
        if type(step) is FunctionType and callee(step, *args) is not step:
            return partial(construct, cls)
    return cls


def _initialised(cls: type[Instance], init: Callee, /, *args: object, **kwargs: object) -> Instance:
    instance = object.__new__(cls)
    _check_returned(init(instance, *args, **kwargs))
    return instance


def _check_returned(returned: object) -> None:
    if returned is not None:
        raise TypeError(f"__init__() should return None, not '{type(returned).__name__}'")


def construct(cls: Any, /, *args: object, **kwargs: object) -> object:
    """Make an instance as `type.__call__` does, but with `__new__` and `__init__` lifted."""
    new = cls.__new__
    instance = new(cls) if new is object.__new__ else call(new, cls, *args, **kwargs)
    if issubclass(type(instance), cls) and type(instance).__init__ is not object.__init__:
        _check_returned(call(type(instance).__init__, instance, *args, **kwargs))
    return instance


def _for_partial(function: partial[object], args: Arguments) -> Callee:
    inner = function.func
    chosen = callee(inner, *function.args, *args, *function.keywords.values())
    return function if chosen is inner else partial(chosen, *function.args, **function.keywords)


def call_lifted(function: Callee, /, *args: object, **kwargs: object) -> Any:
    """Call the user's function: lifted within a transform, and as it is outside one."""
    if running.get() is None:
        return function(*args, **kwargs)
    return traced_views(call(function, *args, **kwargs))


def lifted(function: Any) -> Any:
    """Wrap a callback so that it runs lifted. Its caller must not look inside the results."""
    return partial(call, function) if callable(function) else function


BY_TYPE[type], BY_TYPE[partial] = for_class, _for_partial
BY_TYPE[staticmethod] = lambda function, args: callee(function.__func__, *args)
