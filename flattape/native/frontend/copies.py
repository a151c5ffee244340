"""Private copies of what is not a plain `@njit` function: ufuncs, stencils and jitclasses."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from numba.core import compiler, types
from numba.np import npyimpl
from numba.np.ufunc.ufunc_base import UfuncBase
from numba.stencils.stencil import StencilFunc, StencilFuncLowerer

from flattape.native.cache.sources import Sources
from flattape.native.frontend import lowering, target

_frozen: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # what each function read


@contextmanager
def compiling(sources: Sources) -> Iterator[None]:
    """Compile privately, with these sources as they are now."""
    with target.separately():
        if any(_frozen.get(f, now) != now for f, now in sources.contents.items()):
            # Old values hide in callers, and in Numba's caches of overloads. Start afresh.
            for cached in (_frozen, target.copies):
                cached.clear()
            target.contexts.cache_clear()
        _frozen.update(sources.contents)
        # Numba reads a jitclass's methods from its type, whatever the target.
        tables = [table for kind in sources.class_types for table in _methods_of(kind)]
        before = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({name: target.private_copy(method) for name, method in table.items()})
            # Numba takes the target from this stack, or else from a setting of the whole thread.
            nobody = SimpleNamespace(func=object())
            with target.contexts()[0].callstack.register(target.Private, None, nobody, ()):
                yield
        finally:
            for table, methods in zip(tables, before, strict=True):
                table.update(methods)


def _methods_of(kind: Any) -> list[dict[str, Any]]:
    return [kind.jit_methods, kind.jit_static_methods, *kind.jit_props.values()]


def private_type(kind: Any) -> Any:
    """A function that is passed as an argument is swapped for its private copy too."""
    return with_functions(target.private_copy, kind)


def with_functions(change: Any, kind: Any) -> Any:
    if type(kind) is types.Dispatcher:
        return types.Dispatcher(change(kind.dispatcher))
    if isinstance(kind, types.BaseTuple):
        members = [with_functions(change, member) for member in kind]
        if members != list(kind):
            return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind


@target.private_value.register(UfuncBase)
def _ufunc(ufunc: Any) -> Any:
    """It keeps its type and its choice of loops, but each loop calls a private kernel."""
    original = ufunc._dispatcher
    if original not in target.copies:
        options = original.targetoptions | {"error_model": "numpy"}
        kernel = target.private_jit(locals=original.locals, **options)(original.py_func)
        target.copies[original] = kernel

        class Kernel(ufunc._lower_me.kernel):
            def __init__(self, context: Any, builder: Any, outer: Any) -> None:
                super().__init__(context, builder, outer)
                kernel.compile(self.inner_sig)
                self.cres = kernel.overloads[tuple(self.inner_sig.args)]
                context.declare_function(builder.module, self.cres.fndesc)
                context.add_linking_libs([self.cres.library])

        lower = partial(_loop, ufunc._lower_me.make_ufunc_kernel_fn, ufunc, Kernel)
        target.contexts()[1].insert_func_defn([(lower, ufunc, (types.VarArg(types.Any),))])
    return ufunc


def _loop(make: Any, ufunc: Any, kernel: type[npyimpl._Kernel], *lowering: Any) -> Any:
    return make(*lowering, ufunc, kernel)


class _PrivateStencil(StencilFunc):
    """Numba offers no choice of pipeline, so its method runs with another `compiler` in scope."""

    @staticmethod
    def _compile(*args: Any) -> Any:
        *leading, flags, variables = args
        flags = flags.copy()
        flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        return compiler.compile_ir(*leading, flags, variables, pipeline_class=lowering.Pipeline)

    _original = StencilFunc._stencil_wrapper
    _scope = {"compiler": SimpleNamespace(**vars(compiler) | {"compile_ir": _compile})}  # noqa: RUF012
    _stencil_wrapper = FunctionType(_original.__code__, _original.__globals__ | _scope)


@target.private_value.register(StencilFunc)
def _stencil(original: Any) -> Any:
    if original not in target.copies:
        private = target.copies[original] = copy.copy(original)
        private.__class__ = _PrivateStencil
        private._typingctx, private._targetctx = target.contexts()
        private._type_cache, private._lower_me = {}, StencilFuncLowerer(private)
        private._install_type(private._typingctx)
    return target.copies[original]
