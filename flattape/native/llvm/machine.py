"""Turns a finished LLVM module into an object file, and that into running code.

Fresh and cached code take the same way in. Each piece has an engine of its own, so that no two
symbols can clash, and is never unloaded: an object that it made may yet need its destructor.
"""

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import registry
from numba.core.codegen import JITCPUCodegen
from numba.core.environment import Environment
from numba.core.runtime import rtsys

from flattape.native.llvm import markers, special

ENTRY = "flattape_entry"
_ADDRESS = "numba.dynamic.globals"  # the prefix of the globals in which Numba keeps an address
_ENVIRONMENT = re.compile(r'^(@"?_ZN08NumbaEnv[^ ]*) = common global ptr null.*$', re.M)

add_symbol = llvm.add_symbol
providers: dict[str, Callable[[], None]] = {}  # each defines its symbol, when that is first needed
_kept: list[ctypes.py_object | llvm.ExecutionEngine] = []


class Code(NamedTuple):
    """An object file, with what a process must provide in order to load it."""

    object_file: bytes
    externals: list[str]
    constants: dict[str, list[object]]  # of each Numba environment that it reads, by symbol
    is_portable: bool  # whether it holds no address of this process


def codegen() -> JITCPUCodegen:
    """Return Numba's code generator for this CPU."""
    return registry.cpu_target.target_context.codegen()


@cache
def neutral_machine() -> llvm.TargetMachine:
    """Return the target machine for the passes before a rewrite.

    For most CPUs LLVM unrolls long loops in part, which hides them from the analysis of loops. For
    the ones named here it only unrolls short loops, and whole.
    """
    return _target().create_target_machine(cpu="k8" if _target().name == "x86-64" else "")


def without_environments(text: str) -> str:
    """Turn Numba's environments into declarations, so that the optimiser drops the unread ones."""
    return _ENVIRONMENT.sub(r"\1 = external global ptr", text)


def keep_only(module: llvm.ModuleRef, entry: str) -> None:
    """Let the optimiser inline or drop all but `entry`."""
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name.startswith((_ADDRESS, "llvm."))):
            value.linkage = "external" if value.name == entry else "internal"


def assemble(text: str, entry: str, environments: Mapping[str, Environment]) -> Code:
    """Optimise a module and compile it to an object file, which exports only `entry`.

    It gets one round of passes, where Numba would take three: a twin is large, and half optimised.
    """
    module = llvm.parse_assembly(text)
    module.get_function(entry).name = ENTRY
    keep_only(module, ENTRY)
    module.verify()
    markers.run_passes(module, codegen()._tm, unroll=False, vectorise=True)
    values = [*module.functions, *module.global_variables]
    declared = [x.name for x in values if x.is_declaration and not x.name.startswith("llvm.")]
    has_address = any(x.name.startswith(_ADDRESS) for x in values)
    is_portable = not (has_address or re.search(r"inttoptr \(i64 \d{7}", str(module)))
    return Code(
        codegen()._tm.emit_object(module),
        [name for name in declared if name not in environments],
        {name: list(environments[name].consts) for name in declared if name in environments},
        is_portable,
    )


def load(code: Code) -> int:
    """Load an object file into this process, and return the address of its entry.

    Raises `LookupError` if the process lacks a symbol that the code needs.
    """
    context = registry.cpu_target.target_context
    rtsys.initialize(context)
    for name in code.externals:
        providers.get(name, partial(special.provide, name))()
        if not llvm.address_of_symbol(name):
            context.refresh()  # slow, and only a few symbols need it
        if not llvm.address_of_symbol(name):
            raise LookupError(f"no symbol {name}")
    for name, constants in code.constants.items():
        environment = Environment({})
        environment.consts[:] = constants
        cell = ctypes.py_object(environment)
        _kept.append(cell)
        add_symbol(name, ctypes.addressof(cell))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target().create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    _kept.append(engine)
    return engine.get_function_address(ENTRY)


@cache
def _target() -> llvm.Target:
    return llvm.Target.from_triple(llvm.get_process_triple())
