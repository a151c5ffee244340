"""The innermost loops of a function in LLVM's loop-closed form."""

from collections.abc import Iterator
from typing import NamedTuple

from flattape.native.analysis.expressions import Expressions
from flattape.native.llvm.ir import BasicBlock, Function, Instruction
from flattape.ops.llvm_printer import COMPARE, DETACH

_EFFECTS = {"store", "alloca", "fence", "atomicrmw", "cmpxchg", "invoke", "ret", "va_arg"}
_PURE_CALLS = (
    *(COMPARE, DETACH, "llvm.is.fpclass", "llvm.fpto", "llvm.assume", "llvm.expect", "llvm.abs."),
    *("llvm.smin.", "llvm.smax.", "llvm.umin.", "llvm.umax.", "llvm.usub.sat", "llvm.fsh"),
)


class Loop(NamedTuple):
    entrance: str  # the one block that leads to it, and nowhere else
    blocks: list[BasicBlock]  # the header first, and each after all that lead to it in an iteration
    exits: list[BasicBlock]

    def instructions(self) -> dict[str, Instruction]:
        """Those with a result."""
        return {i.result: i for block in self.blocks for i in block.instructions if i.result}


def innermost_loops(function: Function, expressions: Expressions) -> Iterator[Loop]:
    by_label, graph = {block.label: block for block in function.blocks}, expressions.graph
    for header, loop in sorted(graph.loops().items()):
        doors = [
            (x, at) for at in loop.body for x, _ in graph.predecessors(at) if x not in loop.body
        ]
        blocks = _in_order(header, {label: by_label[label] for label in loop.body})
        if blocks and len(doors) == 1 and by_label[doors[0][0]].successors() == [header]:
            yield Loop(doors[0][0], blocks, [by_label[label] for label in sorted(loop.exits)])


def _in_order(header: str, body: dict[str, BasicBlock]) -> list[BasicBlock]:
    """Empty if there is a loop within."""
    waiting = dict.fromkeys(body, 0)
    for block in body.values():
        for label in block.successors():
            waiting[label] = waiting.get(label, 0) + 1
    ordered = [body[header]]
    for block in ordered:
        for label in block.successors():
            waiting[label] -= 1
            if not waiting[label] and label != header and label in body:
                ordered.append(body[label])
    return ordered if len(ordered) == len(body) else []


def is_pure(instruction: Instruction, expressions: Expressions) -> bool:
    if instruction.opcode == "call":
        callee = instruction.callee or ""
        return instruction.result in expressions.steps or callee.startswith(_PURE_CALLS)
    is_special = any(word in instruction.text for word in ("volatile ", "atomic ", " x double>"))
    return instruction.opcode not in _EFFECTS and not is_special
