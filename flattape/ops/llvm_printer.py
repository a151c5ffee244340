"""Prints a row's expressions as LLVM IR.

Two markers stay in the code until the last rewrite, so that no optimiser can lose a derivative:
`@ft.fcmp.<predicate>(a, b)` is a comparison, and `@ft.rule.<row>(value, operands...)` returns
`value` and says that its derivative is the row's.
"""

import ast
import struct
from collections.abc import Callable, Mapping, Sequence

from flattape.ops.op import INFIX, Op, parse
from flattape.ops.table import BY_NAME

COMPARE = "ft.fcmp."
RULE = "ft.rule."
DETACH = "ft.detach"  # returns its argument's value, with no derivative at any level
ARITHMETIC = {"fadd", "fsub", "fmul", "fdiv", "frem", "fneg"}
_PREDICATES = {
    ast.Eq: "oeq",
    ast.NotEq: "une",
    ast.Lt: "olt",
    ast.Gt: "ogt",
    ast.LtE: "ole",
    ast.GtE: "oge",
}


def literal(number: float) -> str:
    """Return a float as an exact constant of LLVM IR."""
    return f"0x{struct.unpack('<Q', struct.pack('<d', number))[0]:016X}"


class LlvmPrinter:
    """Prints expressions through a function `emit`.

    `emit` appends one instruction, given without its left side, and returns the result's name.
    """

    def __init__(self, emit: Callable[[str], str]) -> None:
        self._emit = emit

    def expression(self, tree: ast.expr, names: Mapping[str, str]) -> str:
        """Emit `tree` and return its IR value. `names` gives the IR values of its variables."""

        def each(*parts: ast.expr) -> list[str]:
            return [self.expression(part, names) for part in parts]

        match tree:
            case ast.Constant(float(number)):
                return literal(number)
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self.apply(BY_NAME["negative"], each(operand))
            case ast.BinOp(left, operator, right):
                return self.apply(BY_NAME[INFIX[type(operator)]], each(left, right))
            case ast.Call(ast.Name(name), operands):
                return self.apply(BY_NAME[name], each(*operands))
            case ast.Compare(left, [operator], [right]):
                return self.compare(_PREDICATES[type(operator)], *each(left, right))
            case ast.BoolOp(operator, [left, right]):
                opcode = "and" if isinstance(operator, ast.And) else "or"
                return self._emit(f"{opcode} i1 {', '.join(each(left, right))}")
            case ast.IfExp(test, body, orelse):
                condition, chosen, other = each(test, body, orelse)
                return self._emit(f"select i1 {condition}, double {chosen}, double {other}")
        raise ValueError(f"cannot print {ast.unparse(tree)} as LLVM IR")

    def apply(self, op: Op, operands: Sequence[str]) -> str:
        """Emit one row's value. A formula works on detached operands, and gets the row's rule."""
        if op.formula:
            detached = [self._call("double", DETACH, [operand]) for operand in operands]
            value = self.expression(
                parse(op.formula), dict(zip(op.operands, detached, strict=True))
            )
            return self._call("double", RULE + op.name, [value, *operands])
        if op.llvm[0] in ARITHMETIC:
            return self._emit(f"{op.llvm[0]} double {', '.join(operands)}")
        return self._call("double", op.llvm[0], operands)

    def compare(self, predicate: str, left: str, right: str) -> str:
        return self._call("i1", COMPARE + predicate, [left, right])

    def _call(self, result: str, callee: str, operands: Sequence[str]) -> str:
        return self._emit(f"call {result} @{callee}({', '.join(f'double {x}' for x in operands)})")
