"""Finds the functions that cannot free anything, whose atomic reference counts a twin may drop.

Numba keeps the counts in a function that is not inlined, where they can be most of a recursion's
time. And when it raises, it leaks them.
"""

from flattape.native.analysis.expressions import Expressions
from flattape.native.analysis.inner_loops import is_pure
from flattape.native.llvm.ir import Function, Instruction
from flattape.native.llvm.markers import LINE, REFUSE

_COUNTING = ("NRT_incref", "NRT_decref")
_BORROWING = ("_ZN", "ft.root")  # Numba's functions, whose callers hold on to the arguments
_FREEING_NOTHING = (LINE, REFUSE, "llvm.mem", "llvm.lifetime", "NRT_Allocate")


def is_counting(instruction: Instruction) -> bool:
    return instruction.callee in _COUNTING


def only_borrows(function: Function, expressions: Expressions) -> bool:
    """Say whether a function counts only its arguments, keeps none of them, and frees nothing."""
    instructions = function.instructions()
    counted = {i.operands[0] for i in instructions if is_counting(i)}
    parameters = {parameter.name for parameter in function.parameters}
    if not (function.name.startswith(_BORROWING) and counted <= parameters):
        return False
    others = [i for i in instructions if not is_counting(i) and i.callee != function.name]
    return all(counted.isdisjoint(i.uses()) and _frees_nothing(i, expressions) for i in others)


def _frees_nothing(instruction: Instruction, expressions: Expressions) -> bool:
    is_known = (instruction.callee or "").startswith(_FREEING_NOTHING)
    return instruction.opcode != "call" or is_known or is_pure(instruction, expressions)
