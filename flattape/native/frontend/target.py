"""Defines a private Numba target, whose functions stay as unoptimised LLVM IR.

The IR that Numba keeps is already optimised, and so may have lost derivatives. The user's function
and all that it calls are therefore compiled again, as private copies. The user's dispatchers and
Numba's configuration are left alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial, singledispatch
from types import FunctionType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np
from llvmlite import ir
from llvmlite.binding import ModuleRef
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils, codegen, compiler, cpu, dispatcher, registry, targetconfig, typing
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.funcdesc import FunctionDescriptor
from numba.core.ir import Loc
from numba.core.pythonapi import EnvironmentManager
from numba.core.runtime import rtsys
from numba.core.target_extension import (
    CPU,
    dispatcher_registry,
    jit_registry,
    target_registry,
)
from numba.core.typing import Signature
from numba.experimental.jitclass.base import JitClassType
from numba.extending import models, register_model
from numba.np.ufunc.ufunc_base import UfuncBase
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher
from numba.stencils.stencil import StencilFunc

from flattape.native.frontend import detaching, hazards, lowering, table_rules
from flattape.native.llvm import emitting
from flattape.native.llvm.convention import Lowering
from flattape.native.llvm.emitting import TARGET
from flattape.native.llvm.notes import Notes

Keywords = Mapping[str, types.Type] | Sequence[tuple[str, types.Type]]  # Numba passes either
Original: TypeAlias = registry.CPUDispatcher | UFuncDispatcher | StencilFunc


class Private(CPU):
    """The private target. It inherits every overload that was written for the CPU."""


class Unoptimised(codegen.JITCodeLibrary):
    """A code library that links IR, and neither optimises it nor turns it into machine code."""

    def _optimize_functions(self, module: ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class Library(Unoptimised):
    """The IR of one private function, with the `Notes` on it and on its callees."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.notes = Notes()

    def add_linking_library(self, library: codegen.CodeLibrary) -> None:
        if isinstance(library, Library):
            super().add_linking_library(library)
        elif library is not rtsys.library:  # that one is linked once, at the end
            raise NotImplementedError(f"{library.name}, of which Numba has only optimised code")

    def finalize(self) -> None:
        for library in self._linking_libraries:
            self.notes.update(library.notes)
        super().finalize()


class Codegen(codegen.JITCPUCodegen):
    """The private target's code generator, which makes a `Library` for each function."""

    _library_class = Library

    def insert_unresolved_ref(
        self, builder: IRBuilder, fnty: ir.FunctionType, name: str
    ) -> ir.Function:
        """Declare a mutually recursive callee by name, so that a twin calls the other's twin."""
        hazards.compiled_names.add(name)
        return cgutils.get_or_insert_function(builder.module, fnty, name)


libraries: WeakValueDictionary[str, Library] = WeakValueDictionary()  # by their function's symbol


class TargetContext(cpu.CPUContext):
    """Lowers as for the CPU, but calls private copies and attaches the op table's derivatives."""

    def init(self) -> None:
        super().init()
        self._internal_codegen = Codegen(TARGET)

    def load_additional_registries(self) -> None:
        rtsys.initialize(registry.cpu_target.target_context)  # the runtime must be real code
        super().load_additional_registries()

    def declare_function(self, module: ir.Module, fndesc: FunctionDescriptor) -> ir.Function:
        hazards.compiled_names.add(fndesc.mangled_name)
        return super().declare_function(module, fndesc)

    def get_env_manager(
        self, builder: IRBuilder, return_pyobject: bool = False
    ) -> EnvironmentManager:
        environments = self.active_code_library.notes.environments
        environments[self.get_env_name(self.fndesc)] = self.environment
        return super().get_env_manager(builder, return_pyobject)

    def get_executable(
        self, library: Library, fndesc: FunctionDescriptor, env: Environment
    ) -> Callable[..., None]:
        library.finalize()
        libraries[fndesc.mangled_name] = library
        return [].append  # Numba wants a distinct built-in function as a key; it is never called

    def get_function(
        self, fn: Any, sig: Signature, _firstcall: bool = True
    ) -> Callable[..., Value | None]:
        """Return what lowers a call of `fn`: Numba's own code, with the table's rule if any."""
        if type(fn) is types.Dispatcher and isinstance(fn.dispatcher, registry.CPUDispatcher):
            fn = types.Dispatcher(private_copy(fn.dispatcher))
            fn.get_call_type(self.typing_context, sig.args, {})
        lower = super().get_function(fn, sig, _firstcall)
        key = getattr(fn, "typing_key", fn)
        if key is print:
            return partial(self._print_values, lower, sig)
        if not (_firstcall and table_rules.has_rule(key, sig)):
            return lower
        return lambda builder, args, loc=None: table_rules.with_rule(
            key, self, builder, sig, lambda values: lower(builder, values, loc), args
        )

    def get_ufunc_info(self, ufunc_key: np.ufunc) -> dict[str, Lowering]:
        """Return the lowering of each of a ufunc's loops, with the table's rule if it has one."""

        def with_rule(
            lower: Lowering,
            context: BaseContext,
            builder: IRBuilder,
            sig: Signature,
            args: Sequence[Value],
        ) -> Value:
            plain = partial(lower, context, builder, sig)
            return table_rules.with_rule(ufunc_key, context, builder, sig, plain, args)

        loops = super().get_ufunc_info(ufunc_key)
        if ufunc_key is np.cbrt:  # Numba counts on fast-math to turn its power into this call
            loops = loops | {
                "d->d": lambda _, builder, sig, args: emitting.c_call(builder, "cbrt", *args)
            }
        return {loop: partial(with_rule, lower) for loop, lower in loops.items()}

    def cast(self, builder: IRBuilder, val: Value, fromty: types.Type, toty: types.Type) -> Value:
        """Cast as Numba does, but make a first-class function of the user's own object.

        `first_class` finds the twin from that object when it is called.
        """
        if isinstance(fromty, types.Dispatcher) and isinstance(toty, types.FunctionType):
            return self.get_constant_generic(builder, toty, original_of(fromty.dispatcher))
        return super().cast(builder, val, fromty, toty)

    def _print_values(
        self,
        lower: Callable[..., Value],
        sig: Signature,
        builder: IRBuilder,
        args: Sequence[Value],
        loc: Loc | None = None,
    ) -> Value:
        """Emit a call of `print` on detached arguments, since a handle would print as NaN."""
        values = [
            detaching.detached(self, builder, *pair) for pair in zip(sig.args, args, strict=True)
        ]
        result = lower(builder, values, loc)
        for numba_type, value in zip(sig.args, values, strict=True):
            self.nrt.decref(builder, numba_type, value)
        return result

    def _compile_subroutine_no_cache(
        self,
        builder: IRBuilder,
        impl: FunctionType,
        sig: Signature,
        locals: dict[str, types.Type] | None = None,
        flags: compiler.Flags | None = None,
    ) -> compiler.CompileResult:
        """Compile one of Numba's internal helpers with the private pipeline.

        The helpers need handle checks too, but Numba offers no choice of pipeline.
        """
        if flags is None:
            flags, current = compiler.Flags(), targetconfig.ConfigStack.top_or_none()
            if current is not None and current.is_set("nrt") and current.nrt:
                flags.nrt = True
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        library = self.codegen().create_library(impl.__name__)
        pipeline = lowering.Pipeline(
            self.typing_context, self, library, sig.args, sig.return_type, flags, locals or {}
        )
        result = pipeline.compile_extra(impl)
        self.active_code_library.add_linking_library(result.library)
        return result


@singledispatch
def private_value(value: object) -> object:
    """Return what stands for a global in private code. `copies` registers further cases."""
    return value


class _Method(types.BoundFunction):
    """The type of a jitclass's bound method in private code.

    Numba would share its own type, which holds the function, between targets.
    """


register_model(_Method)(models.handle_bound_function)


class _MethodTemplate(typing.templates.AbstractTemplate):
    """Types a call of a jitclass's method as a call of the method's private copy."""

    def generic(self, args: Sequence[types.Type], kws: Keywords) -> Signature:
        instance, name = self.this, self.key[1]
        method = types.Dispatcher(private_copy(_methods_of(instance)[name]))
        if name in instance.jit_static_methods:
            return method.get_call_type(self.context, args, kws).replace(recvr=instance)
        return method.get_call_type(self.context, (instance, *args), kws).as_method()


def _methods_of(instance: types.ClassInstanceType) -> dict[str, dispatcher.Dispatcher]:
    return instance.jit_methods | instance.jit_static_methods


class TypingContext(typing.Context):
    """Types code as for the CPU, but with private copies in place of the user's functions."""

    def resolve_value_type(self, val: object) -> types.Type:
        return super().resolve_value_type(private_value(val))

    def _lookup_global(self, gv: object) -> types.Type | None:
        if isinstance(gv, UfuncBase | JitClassType):  # these tell only the CPU target of themselves
            return registry.cpu_target.typing_context._lookup_global(gv)
        return super()._lookup_global(gv)

    def resolve_getattr(self, typ: types.Type, attr: str) -> types.Type | None:
        if isinstance(typ, types.ClassInstanceType) and attr in _methods_of(typ):
            return _Method(type("Template", (_MethodTemplate,), {"key": (type(typ), attr)}), typ)
        return super().resolve_getattr(typ, attr)

    def resolve_function_type(
        self, func: object, args: Sequence[object], kws: Keywords
    ) -> Signature | None:
        if isinstance(func, types.ObjModeDispatcher):  # it has to be real code that Python can call
            objmode, cpu_target = func.dispatcher, registry.cpu_target
            objmode.typingctx, objmode.targetctx = (
                cpu_target.typing_context,
                cpu_target.target_context,
            )
            objmode.flags.no_cpython_wrapper = False
        elif isinstance(func, types.Dispatcher):
            func = types.Dispatcher(private_copy(func.dispatcher))
        elif isinstance(getattr(func, "typing_key", None), UfuncBase):
            with separately():  # it chooses among its own loops, and may add one
                return super().resolve_function_type(func, args, kws)
        return super().resolve_function_type(func, args, kws)


class Descriptor(registry.CPUTarget):
    """Gives a private dispatcher the current `contexts`, which `copies` may replace."""

    @property
    def typing_context(self) -> TypingContext:
        return contexts()[0]

    @property
    def target_context(self) -> TargetContext:
        return contexts()[1]


@cache
def contexts() -> tuple[TypingContext, TargetContext]:
    """Return the private target's typing context and target context."""
    typing_context = TypingContext()
    return typing_context, TargetContext(typing_context, TARGET)


@contextmanager
def separately() -> Iterator[None]:
    """Compile for one target, perhaps in the middle of compiling for the other.

    The type of a function remembers the implementations that typing chose, for any target.
    """
    alive = [
        numba_type
        for known in list(types.abstract._typecache)
        if (numba_type := known()) is not None
    ]
    chosen = [(x._impl_keys, dict(x._impl_keys)) for x in alive if isinstance(x, types.Function)]
    flags = compiler.Flags()
    flags.nrt = True
    try:
        with global_compiler_lock, targetconfig.ConfigStack().enter(flags):
            yield
    finally:
        for keys, before in chosen:
            keys.update(before)


class Dispatcher(dispatcher.Dispatcher):
    """A function that is compiled for the private target. Python never calls it."""

    targetdescr = Descriptor(TARGET)
    original: Callable[[], registry.CPUDispatcher | None] = staticmethod(lambda: None)  # of a copy


def private_jit(
    *, locals: Mapping[str, types.Type] | None = None, **options: object
) -> Callable[[Callable[..., object]], Dispatcher]:
    """Return the private target's `@njit` decorator, which drops the options that do not apply."""
    if options.pop("debug", False) and options.get("boundscheck") is None:
        options["boundscheck"] = True  # what debug implies, without its debugging information
    # Threads would race on the tape, so `prange` is recorded as `range`.
    for dropped in ("parallel", "cache", "forceobj", "looplift", "writable_args"):
        options.pop(dropped, None)
    options |= {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return lambda function: Dispatcher(function, locals or {}, options, lowering.Pipeline)


# The private copy of each `@njit` function, ufunc's kernel and stencil.
copies: WeakKeyDictionary[Original, Dispatcher | StencilFunc] = WeakKeyDictionary()


@private_value.register(registry.CPUDispatcher)
def private_copy(original: dispatcher.Dispatcher) -> dispatcher.Dispatcher:
    """Return the private copy of an `@njit` function, or any other dispatcher as it is."""
    if not isinstance(original, registry.CPUDispatcher):
        return original
    if original not in copies:
        copy = private_jit(locals=original.locals, **original.targetoptions)(original.py_func)
        copies[original], copy.original = copy, ref(original)
        if not original._can_compile:  # it has explicit signatures, which convert its arguments
            try:
                for signature in original.nopython_signatures:
                    copy.compile(signature)
            except BaseException:
                del copies[original]
                raise
            copy.disable_compile()
    return copies[original]


def original_of(function: dispatcher.Dispatcher) -> dispatcher.Dispatcher:
    """Return the user's function behind a private copy, or any other dispatcher as it is."""
    return function.original() if isinstance(function, Dispatcher) else function


target_registry[TARGET] = Private
dispatcher_registry[Private] = Dispatcher
jit_registry[Private] = private_jit
