"""Calls of `@njit` functions, and of the methods of jitclasses."""

from functools import partial
from typing import Any

from flattape.eager import compiled
from flattape.eager.values.borrowed import loans
from flattape.introspect.search import check_nothing_hidden
from flattape.lifting.hooks.calls import BY_MODULE, BY_TYPE, callee, for_object, on_views_unchecked
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import carries_traced
from flattape.native.calls import call as native

__tracebackhide__ = True


def _for_compiled(function: Any, args: tuple[Any, ...]) -> Any:
    if not carries_traced(args):
        return handle_checked(function, args)
    if loans:
        check_nothing_hidden(function, function)
    return partial(on_views_unchecked, compiled.call_compiled, function)


def _for_helper(function: Any, args: tuple[Any, ...]) -> Any:
    """A stencil or a gufunc is recorded as compiled code would call it, with all its outputs."""
    if carries_traced(args) and len(args) == getattr(function, "nargs", len(args)):
        return _for_compiled(native.caller_of(function, len(args)), args)
    return for_object(function, args)


def _for_method(function: Any, args: tuple[Any, ...]) -> Any:
    """A jitclass's method is a Python function around a compiled one."""
    method = native.method_behind(function, args[0]) if args else None
    return method and callee(method, *args)


BY_TYPE[native.Dispatcher] = _for_compiled
BY_TYPE[native.Stencil] = BY_TYPE[native.GUFunc] = _for_helper
BY_MODULE[native.JITCLASS_MODULE] = _for_method
