"""Numba's lowering, with a guard before each statement that hands memory to unrecorded code.

To such code a handle is just a NaN, from which it may well compute a plausible number. What counts
as such code is decided from the instructions that the statement emitted, so an unknown library is
guarded too. Statements of the user's that may end in a refusal also note their line.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from llvmlite import ir as llvm_ir
from numba.core import compiler, ir, lowering, typed_passes, types
from numba.core.compiler_machinery import register_pass

from flattape.native import faults, marks
from flattape.ops.table import BY_LLVM

# C functions that take pointers, but only move words or never see any.
_HARMLESS = (
    "llvm.",
    "ft.",
    "NRT_",
    "numba_attempt_nocopy_reshape",
    "numba_dict_",  # an active key is refused when it is hashed
    "numba_frexp",
    "numba_list_",
    "numba_rnd_",
)
_NUMBA_FOLDER = os.path.dirname(numba.__file__) + os.sep
_BLAS = "BLAS or LAPACK (np.dot, @, np.linalg)"

compiled_names: set[str] = set()  # the symbols of functions compiled for the private target
_never_refuse: set[str] = set()


class GuardedLower(lowering.Lower):
    _may_refuse = False

    def lower(self) -> None:
        super().lower()
        if not self._may_refuse:
            _never_refuse.add(self.fndesc.mangled_name)

    def lower_inst(self, inst: Any) -> None:
        block, blocks = self.builder.block, self.builder.function.blocks
        position, block_count = len(block.instructions), len(blocks)
        super().lower_inst(inst)
        emitted = block.instructions[position:]
        emitted += [instruction for new in blocks[block_count:] for instruction in new.instructions]

        rejected = self._reads_bits(inst)
        operation = None if rejected else self._unrecorded_operation(inst, emitted)
        guarded = self._variables_with_doubles(inst) if operation else []
        if not (rejected or guarded or any(map(_may_refuse, emitted))):
            return
        self._may_refuse = True
        with self._inserting_at(block, position):
            if self._is_the_users(inst):
                marks.line(self.builder, faults.line(inst.loc.filename, inst.loc.line))
            if rejected:
                marks.reject(self.builder, faults.no_rule(rejected, "A float64 array"))
            for name in guarded:
                kind, reason = self.typeof(name), faults.no_rule(str(operation))
                marks.refuse_active(self.context, self.builder, kind, self.loadvar(name), reason)

    def _is_the_users(self, inst: Any) -> bool:
        generated = self.fndesc.qualname.startswith("__numba_array_expr")
        ours = (self.fndesc.modname or "").partition(".")[0] == "flattape"
        return not (generated or ours or inst.loc.filename.startswith((_NUMBA_FOLDER, "<string>")))

    def _callee(self, inst: Any) -> Any:
        value = getattr(inst, "value", None)
        if isinstance(value, ir.Expr) and value.op == "call":
            return self.typeof(value.func.name)
        return None

    def _reads_bits(self, inst: Any) -> str | None:
        """A view outlives any guard, since handles may be written to its base later."""
        callee = self._callee(inst)
        if isinstance(callee, types.BoundFunction) and callee.typing_key == "array.view":
            dtype = self.typeof(inst.target.name).dtype
            if (
                callee.this.mutable
                and marks.holds_doubles(callee)
                and not marks.holds_doubles(dtype)
            ):
                return f"a view of its bits as {dtype}"
        return None

    def _unrecorded_operation(self, inst: Any, emitted: list[Any]) -> str | None:
        if isinstance(inst, ir.Print):  # the target context prints values
            return None
        value, callee = getattr(inst, "value", None), self._callee(inst)
        key = getattr(callee, "typing_key", None)
        in_linalg = self.fndesc.modname == "numba.np.linalg"
        if isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == "ctypes":
            return _BLAS if in_linalg else "C code (through .ctypes)"
        if isinstance(callee, types.ObjModeDispatcher):
            return "an objmode block"
        if callee is not None and self.fndesc.modname == "numba.cpython.hashing":
            return "a hash (as the key of a dict or a member of a set)"
        if key is np.interp:  # Numba's version loses the slope at a knot
            return "np.interp"
        name = key[-1] if type(key) is tuple else getattr(key, "__name__", key)
        if name in ("frombuffer", "from_buffer", "ffi.from_buffer", "tobytes"):
            return f"{name}, that reads its memory"
        for call in emitted:
            if isinstance(call, llvm_ir.CallInstr) and _takes_memory_abroad(call):
                if isinstance(call.callee, llvm_ir.Function):
                    return _BLAS if in_linalg else f"the C function {call.callee.name}"
                return "a function pointer (ctypes, cffi or a first-class function)"
        return None

    def _variables_with_doubles(self, inst: Any) -> list[str]:
        source = inst.value if isinstance(inst, ir.Assign) else inst
        used = source.list_vars() if isinstance(source, ir.Inst) else []
        names = dict.fromkeys(variable.name for variable in used)
        return [name for name in names if marks.holds_doubles(self.typeof(name))]

    @contextmanager
    def _inserting_at(self, block: Any, position: int) -> Iterator[None]:
        """Emit straight-line code in the middle of a block that has already been written."""
        current, tail, terminator = (
            self.builder.block,
            block.instructions[position:],
            block.terminator,
        )
        del block.instructions[position:]
        block.terminator = None
        self.builder.position_at_end(block)
        yield
        block.instructions += tail
        block.terminator = terminator
        self.builder.position_at_end(current)


def _is_foreign(call: Any) -> bool:
    callee = call.callee
    if not isinstance(callee, llvm_ir.Function):
        return True
    known = callee.name in compiled_names or callee.name in BY_LLVM
    return callee.is_declaration and not known and not callee.name.startswith(_HARMLESS)


def _takes_memory_abroad(call: Any) -> bool:
    scalars = (llvm_ir.IntType, llvm_ir.FloatType, llvm_ir.DoubleType)
    return _is_foreign(call) and not all(isinstance(x.type, scalars) for x in call.args)


def _may_refuse(instruction: Any) -> bool:
    if isinstance(instruction, llvm_ir.CallInstr):
        name = getattr(instruction.callee, "name", "")
        return _is_foreign(instruction) or (name in compiled_names and name not in _never_refuse)
    narrows = instruction.opname in ("fptrunc", "bitcast")
    return narrows and instruction.operands[0].type == marks.DOUBLE


@register_pass(mutates_CFG=True, analysis_only=False)
class GuardedLowering(typed_passes.BaseNativeLowering):
    _name = "flattape_guarded_lowering"
    lowering_class = GuardedLower


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (GuardedLowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.finalize()
        return [manager]
