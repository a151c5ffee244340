"""Tells which statements could take handles to code that is not recorded.

To such code a handle is just a NaN, from which it may well compute a plausible number. Foreign
calls are recognised from the instructions that a statement emitted, so an unknown library counts.
"""

from typing import TypeGuard

from llvmlite import ir as llvm_ir
from numba.core import ir, types
from numba.core.funcdesc import FunctionDescriptor

from flattape.native.llvm import emitting, markers
from flattape.ops.table import BY_LLVM

# C functions that take pointers, but only move words or never see any.
_HARMLESS = (
    "llvm.",
    "ft.",
    "NRT_",
    "numba_attempt_nocopy_reshape",
    "numba_cpow",  # see `complex_power`
    "numba_dict_",  # an active key is refused when it is hashed
    "numba_frexp",
    "numba_list_",
    "numba_poisson_ptrs",
    "numba_rnd_",
    "numba_set_",
)
_MAY_REFUSE = (markers.REFUSE, markers.REQUEST, markers.INDIRECT)

compiled_names: set[str] = set()  # the symbols of functions compiled for the private target
never_refuse: set[str] = set()  # those of them in which nothing can be refused


def unrecorded_operation(
    inst: ir.Stmt,
    callee: types.Type | None,
    emitted: list[llvm_ir.Instruction],
    within: FunctionDescriptor,
) -> str | None:
    """Name what a statement does, if none of its variables may hold a handle; else return None."""
    module, name = within.modname, name_of(callee)
    if takes_address(getattr(inst, "value", None)):
        if module == "numba.np.linalg":
            routine = within.qualname.partition(".")[0].removesuffix("_impl").strip("_")
            return f"LAPACK (np.linalg.{routine} with these types)"
        return "C code (through .ctypes)"
    if isinstance(callee, types.ObjModeDispatcher):
        return "an objmode block"
    if callee is not None and module == "numba.cpython.hashing":
        return "a hash (as the key of a dict or a member of a set)"
    if str(name).startswith("np_interp_impl"):  # for types that `substitutes` do not cover
        return "np.interp with these types"
    if name in ("from_buffer", "ffi.from_buffer", "tobytes"):
        return f"{name}, that reads its memory"
    for call in emitted:
        if isinstance(call, llvm_ir.CallInstr) and _takes_memory_abroad(call):
            if not isinstance(call.callee, llvm_ir.Function):
                return "a function pointer (ctypes or cffi)"
            return f"the C function {call.callee.name}"
    return None


def is_call(value: object) -> TypeGuard[ir.Expr]:
    return isinstance(value, ir.Expr) and value.op == "call"


def takes_address(value: object) -> TypeGuard[ir.Expr]:
    """Say whether `value` is an expression that reads `.ctypes`."""
    return isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == "ctypes"


def may_refuse(instruction: llvm_ir.Instruction) -> bool:
    """Say whether the twin could give up at this instruction, or in what it calls."""
    if isinstance(instruction, llvm_ir.CallInstr):
        name = getattr(instruction.callee, "name", "")
        refuses = name in compiled_names and name not in never_refuse
        return refuses or name in _MAY_REFUSE or _is_foreign(instruction)
    narrows = instruction.opname in ("fptrunc", "bitcast")
    return narrows and instruction.operands[0].type == emitting.DOUBLE


def name_of(callee: types.Type | None) -> object:
    """Return the name under which Numba types a callee, or the key itself if that has no name."""
    key = getattr(callee, "typing_key", None)
    return key[-1] if type(key) is tuple else getattr(key, "__name__", key)


def _is_foreign(call: llvm_ir.CallInstr) -> bool:
    """Say whether a call goes to code that is neither recorded nor known to be harmless."""
    callee = call.callee
    if not isinstance(callee, llvm_ir.Function):
        return True
    known = callee.name in compiled_names or callee.name in BY_LLVM
    return callee.is_declaration and not known and not callee.name.startswith(_HARMLESS)


def _takes_memory_abroad(call: llvm_ir.CallInstr) -> bool:
    """Say whether a call passes anything but numbers to foreign code."""
    scalars = (llvm_ir.IntType, llvm_ir.FloatType, llvm_ir.DoubleType)
    return _is_foreign(call) and not all(isinstance(x.type, scalars) for x in call.args)
