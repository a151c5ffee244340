"""Makes entry points: the machine code through which Python calls a twin.

Numba's own wrapper converts the arguments and the result and raises the user's exceptions, and
Numba's dispatcher chooses an entry point by the arguments' types.
"""

import inspect
from collections.abc import Callable
from typing import Any

from numba import _dynfunc
from numba.core import compiler, dispatcher, errors, registry, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.typing import Signature

from flattape.native.cache import disk
from flattape.native.cache.sources import Sources
from flattape.native.llvm import machine
from flattape.native.llvm.convention import Emit, forwarder, function_of

TWIN = "ft.twin"  # the symbol by which an entry point calls its twin
EntryPoint = Callable[..., Any]  # a built-in function, or Python that stands in front of one
# Takes the dispatcher that has missed, the arguments' types, and the arguments.
Find = Callable[["EntryPoints", tuple[types.Type, ...], tuple[object, ...]], EntryPoint]


class EntryPoints(dispatcher._DispatcherBase):
    """Dispatches a call to the entry point for its arguments' types, or asks `find` for one."""

    _fold_args = False
    targetctx = None

    def __init__(self, count: int, find: Find) -> None:
        stub = forwarder(None, count)
        super().__init__(count, stub, inspect.signature(stub), True, False)
        self._find, self._by_types = find, dict[tuple[types.Type, ...], EntryPoint]()

    def add(self, numba_types: tuple[types.Type, ...], entry_point: EntryPoint) -> None:
        """Send all later calls with these types straight to a built-in entry point."""
        if self._by_types.setdefault(numba_types, entry_point) is entry_point:
            self._insert([numba_type._code for numba_type in numba_types], entry_point, False)

    def typeof_pyval(self, val: object) -> types.Type:
        """Return a value's Numba type, or `pyobject` if it has none, for `find` to deal with."""
        try:
            return super().typeof_pyval(val)
        except errors.NumbaError:
            return types.pyobject

    def _compile_for_args(self, *args: object) -> EntryPoint:
        """Return what to call for arguments of new types. Numba calls this on a miss."""
        try:
            return self._find(self, tuple(map(self.typeof_pyval, args)), args)
        finally:
            self._types_active_call.clear()


@global_compiler_lock
def make_entry_point(
    signature: Signature, emit: Emit, sources: Sources, purpose: object, twin: int = 0
) -> EntryPoint:
    """Return a built-in function whose body `emit` writes, and in which `TWIN` is at `twin`.

    `purpose` is a part of the cache key, and so must be made of literals.
    """
    code = code_for(signature, emit, sources, purpose, for_python=True)
    if twin:
        machine.add_symbol(TWIN, twin)
    return _dynfunc.make_function(
        disk, "entry_point", "", machine.load(code), Environment({}), None
    )


@global_compiler_lock
def code_for(
    signature: Signature, emit: Emit, sources: Sources, purpose: object, for_python: bool
) -> machine.Code:
    """Return the machine code that `emit` writes, from the disk cache or newly compiled.

    Unless the code is `for_python`, its entry follows Numba's calling convention.
    """
    key, classes = sources.key(purpose), sources.classes
    code = disk.read(key, classes)
    if code is None:
        code = _compiled(signature, emit, for_python)
        disk.write(key if code.is_portable else None, classes, code)
    return code


def _compiled(signature: Signature, emit: Emit, for_python: bool) -> machine.Code:
    from flattape.native.frontend.target import Unoptimised, separately

    flags, cpu = compiler.Flags(), registry.cpu_target
    flags.nrt = flags.release_gil = flags.no_compile = flags.no_cfunc_wrapper = True
    library = Unoptimised(machine.codegen(), "entry_point")
    with separately():
        compiled = compiler.compile_extra(
            cpu.typing_context,
            cpu.target_context,
            function_of(signature, emit),
            signature.args,
            signature.return_type,
            flags,
            {},
            library,
        )
        library.finalize()
    return machine.assemble(
        machine.without_environments(library.get_llvm_str()),
        compiled.fndesc.llvm_cpython_wrapper_name if for_python else compiled.fndesc.mangled_name,
        Environment._memo,
    )
