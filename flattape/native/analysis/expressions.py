"""Finds the doubles of a function that may be active, and the trees that become one node each."""

from collections import Counter, defaultdict
from collections.abc import Container
from typing import NamedTuple

from numba.core.controlflow import CFGraph

from flattape.native.llvm.ir import Function, Instruction
from flattape.native.llvm.markers import KEEP, OUTER, RULES
from flattape.ops.llvm_printer import ARITHMETIC, COMPARE, DETACH, RULE
from flattape.ops.op import Op
from flattape.ops.table import BY_LLVM

_MOVES = {"load", "bitcast", "extractvalue", "extractelement", "freeze"}
_CHOICES = {"phi", "select"}
_READS = {"fcmp", "fptosi", "fptoui", "fptrunc"}  # `markers.hide` has put REFUSE before fptrunc
_READING_CALLS = (
    *(COMPARE, DETACH, OUTER, KEEP, "llvm.is.fpclass", "llvm.fpto", "llvm.lrint", "llvm.llrint"),
    "numba_poisson_ptrs",  # draws a whole number
    *("PyFloat_FromDouble", "PyComplex_FromDoubles"),  # for print; objmode has a handle check first
)


class Step(NamedTuple):
    """A step is an instruction that computes a row of the op table."""

    instruction: Instruction
    op: Op
    operands: list[str]

    def differentiable_operands(self) -> list[str]:
        return [name for name, tree in zip(self.operands, self.op.trees, strict=True) if tree]


def as_step(instruction: Instruction) -> Step | None:
    """Return the instruction as a step, or None if it computes no row of the op table."""
    if instruction.type != "double":
        return None
    name, operands = instruction.callee or "", instruction.operands
    if instruction.opcode in ARITHMETIC:
        return Step(instruction, BY_LLVM[instruction.opcode], operands)
    if name.startswith(RULE):
        return Step(instruction, RULES[name.removeprefix(RULE)], operands[1:])
    return Step(instruction, BY_LLVM[name], operands) if name in BY_LLVM else None


def is_choice(instruction: Instruction) -> bool:
    """Say whether the instruction is a phi or a select of doubles."""
    return instruction.opcode in _CHOICES and instruction.type == "double"


def reads_values(instruction: Instruction) -> bool:
    """Say whether the instruction computes from its doubles something that has no derivative."""
    return instruction.opcode in _READS or (instruction.callee or "").startswith(_READING_CALLS)


class Expressions:
    """Holds one function's active values and trees. `twinned` callees may return handles."""

    def __init__(self, function: Function, twinned: Container[str | None]) -> None:
        instructions = function.instructions()
        self.steps = {i.result: step for i in instructions if i.result and (step := as_step(i))}
        # Doubles that arrive as words, and must be opened.
        self.words = {p.name for p in function.parameters if p.type == "double"} | {
            i.result
            for i in instructions
            if i.result and i.type == "double" and (i.opcode in _MOVES or i.callee in twinned)
        }
        self.graph = graph_of(function)
        self.reached = self._spread_activity(instructions)  # also those that are only compared
        self.active = self.reached & self._useful(instructions)
        # For each root, its steps from the root down: a step comes before its operands.
        self.trees = self._grow_trees(function)
        self.optional = self._only_selected(function)

    def derivative_inputs(self, instruction: Instruction) -> list[str] | None:
        """Return the operands that pass a derivative to a step or a choice, and otherwise None."""
        if instruction.result in self.steps:
            return self.steps[instruction.result].differentiable_operands()
        return instruction.operands if is_choice(instruction) else None

    def _spread_activity(self, instructions: list[Instruction]) -> set[str]:
        """Return the words, and all the values that a derivative can reach from them."""
        dependents = defaultdict(list)
        for instruction in instructions:
            for name in self.derivative_inputs(instruction) or ():
                dependents[name].append(str(instruction.result))
        active, pending = set(self.words), list(self.words)
        while pending:
            for name in dependents[pending.pop()]:
                if name not in active:
                    active.add(name)
                    pending.append(name)
        return active

    def _useful(self, instructions: list[Instruction]) -> set[str]:
        """Return the words, and all the values whose derivative can reach memory or a call."""
        inputs: dict[str | None, list[str] | None]
        inputs = {i.result: self.derivative_inputs(i) for i in instructions if i.result}
        ends = [i for i in instructions if inputs.get(i.result) is None and not reads_values(i)]
        useful, pending = set(self.words), [name for i in ends for name in i.uses()]
        while pending:
            if (name := pending.pop()) not in useful:
                useful.add(name)
                pending += inputs.get(name) or ()
        return useful

    def _only_selected(self, function: Function) -> set[str]:
        """Return the roots that only one select reads, which need no node unless it picks them."""
        counts = Counter(x for i in function.instructions() for x in i.uses() if x in self.trees)
        found: set[str] = set()
        for basic_block in function.basic_blocks:
            own = {i.result for i in basic_block.instructions}
            for select in (i for i in basic_block.instructions if i.opcode == "select"):
                found.update(x for x in select.operands if counts[x] == 1 and x in own)
        return found

    def _grow_trees(self, function: Function) -> dict[str, list[str]]:
        """Group the active steps into trees, by their roots.

        A step joins a tree if all its users are steps of that tree, in the same loop.
        """
        steps = [name for name in self.steps if name in self.active]
        users: dict[str, set[str]] = {name: set() for name in steps}
        needs_node, loop_of, loops = set[str](), {}, self.graph.in_loops
        for basic_block in function.basic_blocks:
            loop = next((x.header for x in loops(basic_block.label)), None)
            for instruction in basic_block.instructions:
                name = instruction.result
                if name in users:
                    loop_of[name] = loop
                    for operand in users.keys() & self.steps[name].differentiable_operands():
                        users[operand].add(name)
                elif is_choice(instruction):
                    needs_node.update(instruction.operands if name in self.active else ())
                elif name not in self.steps and not reads_values(instruction):
                    needs_node.update(instruction.uses())

        trees, root_of = defaultdict(list), dict[str, str]()
        waiting = {name: len(users[name]) for name in steps}
        ready = [name for name in steps if not waiting[name]]
        while ready:
            name = ready.pop()
            live = [user for user in users[name] if user in root_of]
            roots = {root_of[user] for user in live}
            if name in needs_node or any(loop_of[user] != loop_of[name] for user in live):
                roots = {name}
            if roots:  # otherwise only its value is ever used
                root_of[name] = roots.pop() if len(roots) == 1 else name
                trees[root_of[name]].append(name)
            for operand in dict.fromkeys(self.steps[name].differentiable_operands()):
                if operand in waiting:
                    waiting[operand] -= 1
                    if not waiting[operand]:
                        ready.append(operand)
        return dict(trees)


def graph_of(function: Function) -> CFGraph:
    """Return the graph of a function's basic blocks."""
    graph = CFGraph()
    for basic_block in function.basic_blocks:
        graph.add_node(basic_block.label)
    for basic_block in function.basic_blocks:
        for successor in basic_block.successors():
            graph.add_edge(basic_block.label, successor)
    graph.set_entry_point(function.basic_blocks[0].label)
    graph.process()
    return graph
