"""Makes private copies of what is not a plain `@njit` function: ufuncs, stencils, jitclasses."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from llvmlite.ir import IRBuilder, Value
from numba.core import compiler, types
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.np import npyimpl
from numba.np.ufunc.ufunc_base import UfuncBase
from numba.stencils.stencil import StencilFunc, StencilFuncLowerer

from flattape.native.cache.sources import Sources
from flattape.native.frontend import lowering, target

_frozen: WeakKeyDictionary[FunctionType, object] = WeakKeyDictionary()  # what each function read


@contextmanager
def compiling(sources: Sources) -> Iterator[None]:
    """Compile for the private target inside the `with`, from these sources as they are now."""
    with target.separately():
        if any(_frozen.get(f, now) != now for f, now in sources.contents.items()):
            # Old values hide in callers, and in Numba's caches of overloads. Start afresh.
            for cached in (_frozen, target.copies):
                cached.clear()
            target.contexts.cache_clear()
        _frozen.update(sources.contents)
        # Numba reads a jitclass's methods from its type, whatever the target.
        tables = [table for numba_type in sources.class_types for table in _methods_of(numba_type)]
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


def _methods_of(numba_type: types.ClassType) -> list[dict[str, Dispatcher]]:
    """Return a jitclass's tables of methods, static methods and each property's accessors."""
    return [numba_type.jit_methods, numba_type.jit_static_methods, *numba_type.jit_props.values()]


def private_type(numba_type: types.Type) -> types.Type:
    """Return an argument's type with each function in it swapped for its private copy."""
    return with_functions(target.private_copy, numba_type)


def with_functions(
    change: Callable[[Dispatcher], Dispatcher], numba_type: types.Type
) -> types.Type:
    """Return the type with `change` applied to each function in it, also inside tuples."""
    if type(numba_type) is types.Dispatcher:
        return types.Dispatcher(change(numba_type.dispatcher))
    if isinstance(numba_type, types.BaseTuple):
        members = [with_functions(change, member) for member in numba_type]
        if members != list(numba_type):
            return types.BaseTuple.from_types(members, getattr(numba_type, "instance_class", None))
    return numba_type


@target.private_value.register(UfuncBase)
def _ufunc(ufunc: UfuncBase) -> UfuncBase:
    """Make a ufunc's loops call a private kernel. It keeps its type and its choice of loops."""
    original = ufunc._dispatcher
    if original not in target.copies:
        options = original.targetoptions | {"error_model": "numpy"}
        kernel = target.private_jit(locals=original.locals, **options)(original.py_func)
        target.copies[original] = kernel

        class Kernel(ufunc._lower_me.kernel):
            def __init__(self, context: BaseContext, builder: IRBuilder, outer: Signature) -> None:
                super().__init__(context, builder, outer)
                kernel.compile(self.inner_sig)
                self.cres = kernel.overloads[tuple(self.inner_sig.args)]
                context.declare_function(builder.module, self.cres.fndesc)
                context.add_linking_libs([self.cres.library])

        lower = partial(_loop, ufunc._lower_me.make_ufunc_kernel_fn, ufunc, Kernel)
        target.contexts()[1].insert_func_defn([(lower, ufunc, (types.VarArg(types.Any),))])
    return ufunc


def _loop(
    make: Callable[..., Value | None],
    ufunc: UfuncBase,
    kernel: type[npyimpl._Kernel],
    *lowering: object,
) -> Value | None:
    return make(*lowering, ufunc, kernel)


class _PrivateStencil(StencilFunc):
    """A stencil that is compiled with the private pipeline.

    Numba offers no choice of pipeline, so its method runs with another `compiler` in scope.
    """

    @staticmethod
    def _compile(*args: Any) -> compiler.CompileResult:
        *leading, flags, variables = args
        flags = flags.copy()
        flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        return compiler.compile_ir(*leading, flags, variables, pipeline_class=lowering.Pipeline)

    _original = StencilFunc._stencil_wrapper
    _scope = {"compiler": SimpleNamespace(**vars(compiler) | {"compile_ir": _compile})}  # noqa: RUF012
    _stencil_wrapper = FunctionType(_original.__code__, _original.__globals__ | _scope)


@target.private_value.register(StencilFunc)
def _stencil(original: StencilFunc) -> StencilFunc:
    """Return the private copy of a stencil."""
    if original not in target.copies:
        private = target.copies[original] = copy.copy(original)
        private.__class__ = _PrivateStencil
        private._typingctx, private._targetctx = target.contexts()
        private._type_cache, private._lower_me = {}, StencilFuncLowerer(private)
        private._install_type(private._typingctx)
    return target.copies[original]
