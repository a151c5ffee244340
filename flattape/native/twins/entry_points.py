"""EntryPoints: the machine code through which Python calls a twin.

Numba's own wrapper converts the arguments and the result and raises the user's exceptions, and
Numba's dispatcher chooses a door by the arguments' types.
"""

import inspect
from collections.abc import Callable
from typing import Any

from numba import _dynfunc
from numba.core import compiler, dispatcher, errors, registry, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment

from flattape.native.cache import disk
from flattape.native.cache.sources import Sources
from flattape.native.llvm import machine
from flattape.native.llvm.convention import Emit, forwarder, function_of

TWIN = "ft.twin"  # the symbol by which a door calls its twin


class EntryPoints(dispatcher._DispatcherBase):
    """Calls the door for its arguments' types, or else what `find(self, kinds, args)` returns."""

    _fold_args = False
    targetctx = None

    def __init__(self, count: int, find: Callable[["EntryPoints", Any, Any], Any]) -> None:
        stub = forwarder(None, count)
        super().__init__(count, stub, inspect.signature(stub), True, False)
        self._find, self._doors = find, dict[Any, Any]()

    def add(self, kinds: tuple[Any, ...], door: Any) -> None:
        if self._doors.setdefault(kinds, door) is door:
            self._insert([kind._code for kind in kinds], door, False)

    def typeof_pyval(self, val: Any) -> Any:
        try:
            return super().typeof_pyval(val)
        except errors.NumbaError:
            return types.pyobject

    def _compile_for_args(self, *args: Any) -> Any:
        try:
            return self._find(self, tuple(map(self.typeof_pyval, args)), args)
        finally:
            self._types_active_call.clear()


@global_compiler_lock
def make_entry_point(
    signature: Any, emit: Emit, sources: Sources, purpose: Any, twin: int = 0
) -> Any:
    """A built-in function that calls the twin at that address. `purpose` is made of literals."""
    code = code_for(signature, emit, sources, purpose, for_python=True)
    if twin:
        machine.add_symbol(TWIN, twin)
    return _dynfunc.make_function(disk, "door", "", machine.load(code), Environment({}), None)


@global_compiler_lock
def code_for(
    signature: Any, emit: Emit, sources: Sources, purpose: Any, for_python: bool
) -> machine.Code:
    """Unless it is for Python, its entry follows Numba's calling convention."""
    key, classes = sources.key(purpose), sources.classes
    code = disk.read(key, classes)
    if code is None:
        code = _compiled(signature, emit, for_python)
        disk.write(key if code.is_portable else None, classes, code)
    return code


def _compiled(signature: Any, emit: Emit, for_python: bool) -> machine.Code:
    from flattape.native.frontend.target import Unoptimised, separately

    flags, cpu = compiler.Flags(), registry.cpu_target
    flags.nrt = flags.release_gil = flags.no_compile = flags.no_cfunc_wrapper = True
    library = Unoptimised(machine.codegen(), "door")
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
