"""Extends Numba's lowering with a handle check before each statement that is one of the `hazards`.

Statements of the user's that may end in a refusal also note their line.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numba
from llvmlite import ir as llvm_ir
from llvmlite.ir import Value
from numba.core import cgutils, compiler, ir, ir_utils, lowering, typed_passes, types
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.typing import Signature

from flattape.native.frontend import detaching, first_class, handle_checks, hazards
from flattape.native.frontend.bit_views import BitViews
from flattape.native.llvm import emitting, faults
from flattape.native.llvm.notes import OBJECT_MODE, OUTSIDE
from flattape.native.runtime.word_locations import holds_doubles
from flattape.origins import is_ours, is_stable

_FOREIGN = types.ExternalFunctionPointer | types.ExternalFunction | types.FunctionType
_COMPUTING = {"fadd", "fsub", "fmul", "fdiv", "frem", "fcmp", "call"}
_NUMBA_FOLDER = os.path.dirname(numba.__file__) + os.sep


class HandleCheckingLower(lowering.Lower):
    """Lowers one function as Numba does, and adds handle checks and the markers of lines."""

    def lower(self) -> None:
        self._may_refuse, self._views = False, BitViews(self)
        # By the id of a `.ctypes` expression: the type of its array, and a cell that holds it.
        self._addressed: dict[int, tuple[types.Type, Value]] = {}
        function = self.func_ir.func_id.func
        if not is_stable(function.__globals__.get("__name__", "numba")):
            self.library.notes.compiled.add(function.__code__)
        super().lower()
        if not self._may_refuse:
            hazards.never_refuse.add(self.fndesc.mangled_name)

    def lower_inst(self, inst: ir.Stmt) -> None:
        """Lower a statement, then insert before it the checks that its instructions call for."""
        value: object = getattr(inst, "value", None)
        if hazards.takes_address(value) and self._is_the_users(inst):
            array = self.loadvar(value.value.name)
            cell = cgutils.alloca_once_value(self.builder, array)
            self._addressed[id(value)] = self.typeof(value.value.name), cell
        basic_block, basic_blocks = self.builder.block, self.builder.function.blocks
        position, n_basic_blocks = len(basic_block.instructions), len(basic_blocks)
        super().lower_inst(inst)
        emitted = basic_block.instructions[position:]
        emitted += [
            instruction for new in basic_blocks[n_basic_blocks:] for instruction in new.instructions
        ]

        self.library.notes.effects.update(self._effects(inst))
        operation, checked = self._hazard(inst, emitted)
        addressed = self._addressed_arrays(inst)
        views = self._views.used_by(inst)
        if not (views or checked or addressed or any(map(hazards.may_refuse, emitted))):
            if any(x.opname in _COMPUTING for x in emitted) and self._is_the_users(inst):
                with self._inserting_at(basic_block, position):
                    emitting.line(
                        self.builder, faults.code((inst.loc.filename, inst.loc.line)), False
                    )
            return
        self._may_refuse = True
        with self._inserting_at(basic_block, position):
            if self._is_the_users(inst):
                emitting.line(self.builder, faults.code((inst.loc.filename, inst.loc.line)))
            self._views.check(inst, is_done=False)
            for name in checked:
                self._check_handles(self.typeof(name), self.loadvar(name), operation)
            for numba_type, cell in addressed:
                self._check_handles(numba_type, self.builder.load(cell), "C code (through .ctypes)")
        if views and not self.builder.block.is_terminated:
            self._views.check(inst, is_done=True)

    def return_dynamic_exception(
        self,
        exc_class: type[BaseException],
        exc_args: Sequence[object],
        nb_types: Sequence[types.Type | None],
        loc: ir.Loc | None = None,
    ) -> None:
        """Raise with detached arguments, since the exception's constructor must not get handles."""
        values = list(exc_args)
        for i, numba_type in enumerate(nb_types):
            if numba_type is not None and not detaching.can_detach(numba_type):
                self._check_handles(numba_type, exc_args[i], f"an exception, inside a {numba_type}")
            elif numba_type is not None:
                values[i] = detaching.detached(self.context, self.builder, numba_type, exc_args[i])
                self.decref(numba_type, exc_args[i])
        super().return_dynamic_exception(exc_class, tuple(values), nb_types, loc)

    def _lower_call_FunctionType(
        self, fnty: types.FunctionType, expr: ir.Expr, signature: Signature
    ) -> Value:
        """Call a first-class function's twin, or the function itself after a handle check."""
        signature = types.unliteral(signature)
        values = self.fold_call_args(fnty, signature, expr.args, expr.vararg, expr.kws)

        def unrecorded() -> Value:
            for numba_type, value in zip(signature.args, values, strict=True):
                self._check_handles(
                    numba_type, value, "a function pointer (not an @njit function or a @cfunc)"
                )
            return super(HandleCheckingLower, self)._lower_call_FunctionType(fnty, expr, signature)

        function = self.loadvar(expr.func.name)
        return first_class.call(self.context, self.builder, fnty, function, values, unrecorded)

    def _effects(self, inst: ir.Stmt) -> list[str]:
        """Return the reasons why a statement could not be run twice unnoticed."""
        source: object = getattr(inst, "value", None)
        callee = self.typeof(source.func.name) if hazards.is_call(source) else None
        if isinstance(callee, types.ObjModeDispatcher):
            return [OBJECT_MODE]
        is_foreign = isinstance(callee, _FOREIGN) and self._is_the_users(inst)
        return [OUTSIDE] if is_foreign or isinstance(inst, ir.Print) else []

    def _check_handles(self, numba_type: types.Type, value: Value, operation: str) -> None:
        handle_checks.refuse_active(
            self.context, self.builder, numba_type, value, faults.no_rule(operation)
        )

    def _is_the_users(self, inst: ir.Stmt) -> bool:
        generated = self.fndesc.qualname.startswith("__numba_array_expr")
        ours = is_ours(self.fndesc.modname)
        return not (generated or ours or inst.loc.filename.startswith((_NUMBA_FOLDER, "<string>")))

    def _hazard(self, inst: ir.Stmt, emitted: list[llvm_ir.Instruction]) -> tuple[str, list[str]]:
        """Return a statement's unrecorded operation, if any, and the variables to check first."""
        source = inst.value if isinstance(inst, ir.Assign) else inst
        used = source.list_vars() if isinstance(source, ir.Inst) else []
        names = list(dict.fromkeys(variable.name for variable in used))
        if isinstance(inst, ir.Print):
            return "print", [x for x in names if not detaching.can_detach(self.typeof(x))]
        callee = self.typeof(source.func.name) if hazards.is_call(source) else None
        operation = hazards.unrecorded_operation(inst, callee, emitted, self.fndesc)
        if operation is None or isinstance(callee, types.FunctionType):  # that has its own check
            return "", []
        return operation, [x for x in names if holds_doubles(self.typeof(x))]

    def _addressed_arrays(self, inst: ir.Stmt) -> list[tuple[types.Type, Value]]:
        """Return the type and the cell of each array whose address a call is given.

        Such an array may have been written to since its address was taken.
        """
        if not (self._addressed and hazards.is_call(getattr(inst, "value", None))):
            return []
        found = []
        for variable in inst.value.list_vars():
            origin = ir_utils.guard(ir_utils.get_definition, self.func_ir, variable)
            if isinstance(origin, ir.Expr) and origin.op == "getattr" and origin.attr == "data":
                origin = ir_utils.guard(ir_utils.get_definition, self.func_ir, origin.value)
            if id(origin) in self._addressed:
                found.append(self._addressed[id(origin)])
        return found

    @contextmanager
    def _inserting_at(self, basic_block: llvm_ir.Block, position: int) -> Iterator[None]:
        """Emit straight-line code in the middle of a basic block that has already been written."""
        current = self.builder.block
        tail, terminator = basic_block.instructions[position:], basic_block.terminator
        del basic_block.instructions[position:]
        basic_block.terminator = None
        self.builder.position_at_end(basic_block)
        yield
        basic_block.instructions += tail
        basic_block.terminator = terminator
        self.builder.position_at_end(current)


@register_pass(mutates_CFG=True, analysis_only=False)
class HandleCheckingLowering(typed_passes.BaseNativeLowering):
    """The compiler pass that runs `HandleCheckingLower`."""

    _name = "flattape_handle_checking_lowering"
    lowering_class = HandleCheckingLower


class Pipeline(compiler.CompilerBase):
    """Numba's nopython pipeline, with `HandleCheckingLowering` in place of its own lowering."""

    def define_pipelines(self) -> list[PassManager]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (HandleCheckingLowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.finalize()
        return [manager]
