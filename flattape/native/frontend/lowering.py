"""Numba's lowering, with a guard before each statement that is one of the `hazards`.

Statements of the user's that may end in a refusal also note their line.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba.core import cgutils, compiler, ir, ir_utils, lowering, typed_passes, types
from numba.core.compiler_machinery import register_pass

from flattape.native.frontend import detaching, first_class, handle_checks, hazards
from flattape.native.frontend.bit_views import BitViews
from flattape.native.llvm import emitting, faults
from flattape.native.llvm.notes import OBJECT_MODE, OUTSIDE
from flattape.native.runtime.word_locations import holds_doubles
from flattape.origins import is_ours, is_stable

_FOREIGN = types.ExternalFunctionPointer | types.ExternalFunction | types.FunctionType
_COMPUTING = {"fadd", "fsub", "fmul", "fdiv", "frem", "call"}
_NUMBA_FOLDER = os.path.dirname(numba.__file__) + os.sep


class HandleCheckingLower(lowering.Lower):
    def lower(self) -> None:
        self._may_refuse, self._views = False, BitViews(self)
        # By the id of a `.ctypes` expression: the type of its array, and a slot that holds it.
        self._addressed: dict[int, tuple[Any, Any]] = {}
        function = self.func_ir.func_id.func
        if not is_stable(function.__globals__.get("__name__", "numba")):
            self.library.notes.compiled.add(function.__code__)
        super().lower()
        if not self._may_refuse:
            hazards.never_refuse.add(self.fndesc.mangled_name)

    def lower_inst(self, inst: Any) -> None:
        value: Any = getattr(inst, "value", None)
        if hazards.takes_address(value) and self._is_the_users(inst):
            array = self.loadvar(value.value.name)
            slot = cgutils.alloca_once_value(self.builder, array)
            self._addressed[id(value)] = self.typeof(value.value.name), slot
        block, blocks = self.builder.block, self.builder.function.blocks
        position, block_count = len(block.instructions), len(blocks)
        super().lower_inst(inst)
        emitted = block.instructions[position:]
        emitted += [instruction for new in blocks[block_count:] for instruction in new.instructions]

        self.library.notes.effects.update(self._effects(inst))
        operation, guarded = self._hazard(inst, emitted)
        addressed = self._addressed_arrays(inst)
        views = self._views.used_by(inst)
        if not (views or guarded or addressed or any(map(hazards.may_refuse, emitted))):
            if any(x.opname in _COMPUTING for x in emitted) and self._is_the_users(inst):
                with self._inserting_at(block, position):
                    emitting.line(
                        self.builder, faults.code((inst.loc.filename, inst.loc.line)), False
                    )
            return
        self._may_refuse = True
        with self._inserting_at(block, position):
            if self._is_the_users(inst):
                emitting.line(self.builder, faults.code((inst.loc.filename, inst.loc.line)))
            self._views.guard(inst, is_done=False)
            for name in guarded:
                self._guard(self.typeof(name), self.loadvar(name), operation)
            for kind, slot in addressed:
                self._guard(kind, self.builder.load(slot), "C code (through .ctypes)")
        if views and not self.builder.block.is_terminated:
            self._views.guard(inst, is_done=True)

    def return_dynamic_exception(
        self, exc_class: Any, exc_args: Any, nb_types: Any, loc: Any = None
    ) -> None:
        """The exception's constructor must get values."""
        values = list(exc_args)
        for i, kind in enumerate(nb_types):
            if kind is not None and not detaching.can_detach(kind):
                self._guard(kind, exc_args[i], f"an exception, inside a {kind}")
            elif kind is not None:
                values[i] = detaching.detached(self.context, self.builder, kind, exc_args[i])
                self.decref(kind, exc_args[i])
        super().return_dynamic_exception(exc_class, tuple(values), nb_types, loc)

    def _lower_call_FunctionType(self, fnty: Any, expr: Any, signature: Any) -> Any:
        signature = types.unliteral(signature)
        values = self.fold_call_args(fnty, signature, expr.args, expr.vararg, expr.kws)

        def unrecorded() -> Any:
            for kind, value in zip(signature.args, values, strict=True):
                self._guard(kind, value, "a function pointer (not an @njit function or a @cfunc)")
            return super(HandleCheckingLower, self)._lower_call_FunctionType(fnty, expr, signature)

        function = self.loadvar(expr.func.name)
        return first_class.call(self.context, self.builder, fnty, function, values, unrecorded)

    def _effects(self, inst: Any) -> list[str]:
        """Why a statement could not be run twice unnoticed."""
        source: Any = getattr(inst, "value", None)
        callee = self.typeof(source.func.name) if hazards.is_call(source) else None
        if isinstance(callee, types.ObjModeDispatcher):
            return [OBJECT_MODE]
        is_foreign = isinstance(callee, _FOREIGN) and self._is_the_users(inst)
        return [OUTSIDE] if is_foreign or isinstance(inst, ir.Print) else []

    def _guard(self, kind: Any, value: Any, operation: str) -> None:
        handle_checks.refuse_active(
            self.context, self.builder, kind, value, faults.no_rule(operation)
        )

    def _is_the_users(self, inst: Any) -> bool:
        generated = self.fndesc.qualname.startswith("__numba_array_expr")
        ours = is_ours(self.fndesc.modname)
        return not (generated or ours or inst.loc.filename.startswith((_NUMBA_FOLDER, "<string>")))

    def _hazard(self, inst: Any, emitted: list[Any]) -> tuple[str, list[str]]:
        """An operation, with the variables to search before it."""
        source = inst.value if isinstance(inst, ir.Assign) else inst
        used = source.list_vars() if isinstance(source, ir.Inst) else []
        names = list(dict.fromkeys(variable.name for variable in used))
        if isinstance(inst, ir.Print):
            return "print", [x for x in names if not detaching.can_detach(self.typeof(x))]
        callee = self.typeof(source.func.name) if hazards.is_call(source) else None
        operation = hazards.unrecorded_operation(inst, callee, emitted, self.fndesc)
        if operation is None or isinstance(callee, types.FunctionType):  # that guards itself
            return "", []
        return operation, [x for x in names if holds_doubles(self.typeof(x))]

    def _addressed_arrays(self, inst: Any) -> list[tuple[Any, Any]]:
        """The arrays whose addresses a call is given: they may have been written to since."""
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
    def _inserting_at(self, block: Any, position: int) -> Iterator[None]:
        """Emit straight-line code in the middle of a block that has already been written."""
        current = self.builder.block
        tail, terminator = block.instructions[position:], block.terminator
        del block.instructions[position:]
        block.terminator = None
        self.builder.position_at_end(block)
        yield
        block.instructions += tail
        block.terminator = terminator
        self.builder.position_at_end(current)


@register_pass(mutates_CFG=True, analysis_only=False)
class HandleCheckingLowering(typed_passes.BaseNativeLowering):
    _name = "flattape_guarded_lowering"
    lowering_class = HandleCheckingLower


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (HandleCheckingLowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.finalize()
        return [manager]
