"""Chooses for calls of `@njit` functions, and of the methods of jitclasses."""

from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING

from flattape.eager import compiled
from flattape.eager.values.borrowed import loans
from flattape.introspect.search import check_nothing_hidden
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import BY_MODULE, BY_TYPE, callee, for_object, on_views_unchecked
from flattape.lifting.hooks.foreign import check_no_address, handle_checked
from flattape.lifting.hooks.views import carries_traced
from flattape.native.calls import call as native

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher
    from numba.np.ufunc.gufunc import GUFunc
    from numba.stencils.stencil import StencilFunc

__tracebackhide__ = True


def _for_compiled(function: "CPUDispatcher", args: Arguments) -> Callee:
    if not carries_traced(args):
        return handle_checked(function, args)
    if loans:
        check_nothing_hidden(function, function)
        check_no_address(function, args)
    return partial(on_views_unchecked, compiled.call_compiled, function)


def _for_helper(function: "StencilFunc | GUFunc", args: Arguments) -> Callee:
    """Record a stencil or a gufunc as compiled code would call it, with all its outputs."""
    if carries_traced(args) and len(args) == getattr(function, "nargs", len(args)):
        return _for_compiled(native.caller_of(function, len(args)), args)
    return for_object(function, args)


def _for_method(function: FunctionType, args: Arguments) -> Callee | None:
    """Choose for a jitclass's method, which is a Python function around a compiled one."""
    method = native.method_behind(function, args[0]) if args else None
    return method and callee(method, *args)


BY_TYPE[native.Dispatcher] = _for_compiled
BY_TYPE[native.Stencil] = BY_TYPE[native.GUFunc] = _for_helper
BY_MODULE[native.JITCLASS_MODULE] = _for_method
