"""Makes twins that carry one tangent forwards and record no edges, for the inner level of `hvp`.

A double in registers is a value, a tangent and a node. It gets a node only on its way to memory,
and that node's tangent lies in `partial`, at the node's own index. Python cannot read such a tape,
so this is only for code that asks nothing of Python but room.
"""

import ast

from flattape.native.analysis.expressions import Step
from flattape.native.llvm.ir import Instruction, Module, constant
from flattape.native.llvm.markers import KEEP, REQUEST, SWEPT_CHAIN
from flattape.native.llvm.writer import end_of
from flattape.native.rewrite.nodes import is_ordinary
from flattape.native.rewrite.rewrite import Body, rewrite
from flattape.ops.llvm_printer import DETACH
from flattape.ops.table import BY_NAME
from flattape.tape.storage import Field

_NO_NODE_YET = -1


def with_tangents(module: Module, entry: str, index_bytes: int) -> tuple[str, str] | None:
    """Return the text and name of a twin with tangents, or None if the code needs a real tape."""
    if any(i.callee == REQUEST for x in module.functions.values() for i in x.instructions()):
        return None
    return rewrite(module, entry, index_bytes, None, is_last=False, cls=_TangentBody)


class _TangentBody(Body):
    """Writes one function's twin, with a tangent beside each active value."""

    def _find_loops(self) -> None:
        """Treat no loop specially, since this twin has no edges to spare."""
        self._ties.tainted.clear()

    def _notice(self, instruction: Instruction) -> None:
        """Leave ties to the level outside, which has the same inputs."""
        is_step = instruction.type == "double"
        if is_step and instruction.label and instruction.result in self._ties.by_result:
            self._out.do(f"call void @{KEEP}(double {instruction.result})")

    def _tangent(self, name: str) -> str:
        return f"{name}.tangent" if name in self._expressions.active else "0.0"

    def _open(self, name: str | None) -> None:
        if name in self._expressions.words:
            self._out.open(name, self._value(name), self._node(name), self._tangent(name))

    def _word(self, name: str) -> str:
        if name in self._expressions.words or name not in self._expressions.active:
            return name
        return self._boxed(name, name)

    def _boxed(self, name: str, value: str) -> str:
        """Emit the word for `value`, first making a node with the tangent of `name` if need be."""
        out, before, done = self._out, self._out.basic_block, self._out.fresh()
        has_node = out.value(f"icmp ne i64 {self._node(name)}, {_NO_NODE_YET}")
        out.leave_if(has_node, done, rarely=False)
        out.make_room(1)
        node = out.get(Field.NODES)
        out.assume_node(node)
        out.store_at(out.get(Field.VALUES), node, "double", value)
        out.store_at(out.get(Field.PARTIAL), node, "double", self._tangent(name))
        following, made = out.value(f"add i64 {node}, 1"), out.basic_block
        out.set(Field.NODES, following)
        out.set(Field.EDGES, following)
        out.go_on(done)
        return out.box(
            value, out.value(f"phi i64 [{node}, {made}], [{self._node(name)}, {before}]")
        )

    def _instruction(self, instruction: Instruction) -> None:
        result, *_ = instruction.uses() or [""]
        place = self._function.parameters[0].name if self._is_entry else ""
        is_result = instruction.text.startswith(f"store double {result}, ptr {place},")
        if is_result and result in self._expressions.active:
            # Only the slope is differentiated, so the level outside need not record the value.
            value = self._out.value(f"call double @{DETACH}(double {self._value(result)})")
            self._out.do(f"store double {self._boxed(result, value)}, ptr {place}")
        else:
            super()._instruction(instruction)

    def _differentiate(self, name: str) -> None:
        if name not in self._expressions.active:
            return
        out, step, any_node, terms = self._out, self._expressions.steps[name], "0", []
        for operand, partial in zip(step.operands, step.op.trees, strict=True):
            if partial and operand in self._expressions.active:
                any_node = out.value(f"or i64 {any_node}, {self._node(operand)}")
                terms.append(self._term_if_active(step, operand, partial))
        total = terms[0]
        for term in terms[1:]:
            total = out.printer.apply(BY_NAME["add"], [total, term])
        out.do(f"{self._tangent(name)} = bitcast double {total} to double")
        out.do(f"{self._node(name)} = sext i1 {out.value(f'icmp ne i64 {any_node}, 0')} to i64")

    def _term_if_active(self, step: Step, operand: str, partial: ast.expr) -> str:
        """Emit an operand's term, skipping a costly one if the operand is passive.

        A passive exponent must not cost a logarithm.
        """
        if not any(isinstance(part, ast.Call | ast.Pow) for part in ast.walk(partial)):
            return self._term(step, operand, partial)
        out, before, done = self._out, self._out.basic_block, self._out.fresh()
        out.leave_if(out.value(f"icmp eq i64 {self._node(operand)}, 0"), done, rarely=False)
        term, computed = self._term(step, operand, partial), out.basic_block
        out.go_on(done)
        return out.value(f"phi double [{term}, {computed}], [0.0, {before}]")

    def _term(self, step: Step, operand: str, partial: ast.expr) -> str:
        """Emit an operand's tangent times the step's partial in that operand."""
        printer, tangent = self._out.printer, self._tangent(operand)
        if isinstance(partial, ast.UnaryOp) and isinstance(partial.operand, ast.Constant):
            partial = ast.Constant(ast.literal_eval(partial))
        names = dict(zip(step.op.operands, map(self._value, step.operands), strict=True))
        slope = printer.expression(partial, names | {"out": str(step.instruction.result)})
        product = BY_NAME["multiply"] if is_ordinary(constant(slope) or 0.0) else SWEPT_CHAIN
        return printer.apply(product, [slope, tangent])

    def _select(self, select: Instruction) -> None:
        super()._select(select)
        if select.result in self._expressions.active:
            choices = ", ".join(f"double {self._tangent(x)}" for x in select.operands)
            self._out.do(f"{self._tangent(select.result)} = select {select.condition}, {choices}")

    def _record(self, root: str, is_needed: str) -> None:
        """Record nothing, since a select's operands have their tangents already."""

    def _phi(self, phi: Instruction) -> None:
        super()._phi(phi)
        if phi.result in self._expressions.active:
            pairs = zip(phi.operands, phi.sources, strict=True)
            choices = ", ".join(f"[{self._tangent(x)}, {end_of(source)}]" for x, source in pairs)
            self._out.do(f"{self._tangent(phi.result)} = phi double {choices}")
