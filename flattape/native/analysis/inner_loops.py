"""Finds the innermost loops of a function that is in LLVM's loop-closed form."""

from collections.abc import Iterator
from typing import NamedTuple

from flattape.native.analysis.expressions import Expressions
from flattape.native.llvm.ir import BasicBlock, Function, Instruction
from flattape.native.llvm.markers import KEEP, NOTICE
from flattape.ops.llvm_printer import COMPARE, DETACH

_EFFECTS = {"store", "alloca", "fence", "atomicrmw", "cmpxchg", "invoke", "ret", "va_arg"}
_PURE_CALLS = (
    *(KEEP, NOTICE),  # a tie that is reported twice only costs a probe
    *(COMPARE, DETACH, "llvm.is.fpclass", "llvm.fpto", "llvm.assume", "llvm.expect", "llvm.abs."),
    *("llvm.smin.", "llvm.smax.", "llvm.umin.", "llvm.umax.", "llvm.usub.sat", "llvm.fsh"),
)


class Loop(NamedTuple):
    """An innermost loop has one way in, and basic blocks in the order of an iteration."""

    entrance: str  # the one basic block that leads to it, and nowhere else
    basic_blocks: list[BasicBlock]  # the header first, and each after its forward predecessors
    exits: list[BasicBlock]

    def instructions(self) -> dict[str, Instruction]:
        """Return the loop's instructions that have a result, by that result's name."""
        return {i.result: i for x in self.basic_blocks for i in x.instructions if i.result}


def innermost_loops(function: Function, expressions: Expressions) -> Iterator[Loop]:
    """Yield each loop that contains no other loop and has one entrance."""
    by_label, graph = {x.label: x for x in function.basic_blocks}, expressions.graph
    for header, loop in sorted(graph.loops().items()):
        ways_in = [
            (x, at) for at in loop.body for x, _ in graph.predecessors(at) if x not in loop.body
        ]
        basic_blocks = _in_order(header, {label: by_label[label] for label in loop.body})
        if basic_blocks and len(ways_in) == 1 and by_label[ways_in[0][0]].successors() == [header]:
            yield Loop(ways_in[0][0], basic_blocks, [by_label[x] for x in sorted(loop.exits)])


def _in_order(header: str, body: dict[str, BasicBlock]) -> list[BasicBlock]:
    """Sort a loop's basic blocks topologically, or return [] if it contains another loop."""
    waiting = dict.fromkeys(body, 0)
    for basic_block in body.values():
        for label in basic_block.successors():
            waiting[label] = waiting.get(label, 0) + 1
    ordered = [body[header]]
    for basic_block in ordered:
        for label in basic_block.successors():
            waiting[label] -= 1
            if not waiting[label] and label != header and label in body:
                ordered.append(body[label])
    return ordered if len(ordered) == len(body) else []


def is_pure(instruction: Instruction, expressions: Expressions) -> bool:
    """Say whether the instruction has no effect, so that a copy of its loop may run it again."""
    if instruction.opcode == "call":
        callee = instruction.callee or ""
        return instruction.result in expressions.steps or callee.startswith(_PURE_CALLS)
    is_special = any(word in instruction.text for word in ("volatile ", "atomic ", " x double>"))
    return instruction.opcode not in _EFFECTS and not is_special
