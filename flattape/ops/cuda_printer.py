"""Prints the rows' values as CUDA C. Partials need no printing: they reach a plan as other rows."""

import ast
import math
from functools import cache

from flattape.ops.op import INFIX, Op, parse
from flattape.ops.table import BY_NAME

_NAN = "(infinity() - infinity())"
_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.Gt: ">",
    ast.LtE: "<=",
    ast.GtE: ">=",
}
# The symbols in a row's `llvm` that CUDA has too.
_IN_CUDA = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1
    fabs floor fmax fmin fmod hypot log log10 log1p log2 nextafter remainder rint sin sinh
    sqrt tan tanh tgamma trunc
"""


class _OnHostError(Exception):
    """An expression calls a row that CUDA cannot compute."""


@cache
def body(op: Op) -> str | None:
    """Return a row's value as a C expression in its operands, or None if only the host has it."""
    symbols = [symbol for symbol in op.llvm if symbol in _IN_CUDA.split()]
    text = op.cuda or (symbols[0] if symbols else op.formula)
    if text is None:
        return None
    if text.isidentifier() and text not in op.operands:
        return f"{text}({', '.join(op.operands)})"
    try:
        return _expression(parse(text))
    except _OnHostError:
        return None


def functions(rows: dict[int, Op]) -> str:
    """Print `row_<name>` for each row that has a body, and `row`, which calls one by code."""
    heads, cases = {}, []
    for code, op in rows.items():
        if body(op):
            parameters = ", ".join(f"double {name}" for name in op.operands)
            heads[op] = f"__device__ double row_{op.name}({parameters})"
            cases.append(f"    case {code}: return row_{op.name}({', '.join(op.operands)});")
    return "\n".join(
        [
            *(f"{head};" for head in heads.values()),
            *(f"{head} {{ return {body(op)}; }}" for op, head in heads.items()),
            "__device__ double row(int code, double x, double y, double z) {",
            "  switch (code) {",
            *cases,
            f"  }}\n  return {_NAN};\n}}\n",
        ]
    )


def _expression(tree: ast.expr) -> str:
    match tree:
        case ast.Constant(float(number)):
            return _NAN if math.isnan(number) else f"({number!r})".replace("inf", "infinity()")
        case ast.Name(name):
            return name
        case ast.UnaryOp(ast.USub(), operand):
            return f"(-{_expression(operand)})"
        case ast.BinOp(left, operator, right):
            name = INFIX[type(operator)]
            return _infix(left, _SIGNS[name], right) if name in _SIGNS else _call(name, left, right)
        case ast.Call(ast.Name(name), operands):
            return _call(name, *operands)
        case ast.Compare(left, [operator], [right]):
            return _infix(left, _COMPARISONS[type(operator)], right)
        case ast.BoolOp(operator, [left, right]):
            return _infix(left, "&&" if isinstance(operator, ast.And) else "||", right)
        case ast.IfExp(test, chosen, other):
            return f"({_expression(test)} ? {_expression(chosen)} : {_expression(other)})"
    raise ValueError(f"cannot print {ast.unparse(tree)} as CUDA C")


def _infix(left: ast.expr, sign: str, right: ast.expr) -> str:
    return f"({_expression(left)} {sign} {_expression(right)})"


def _call(name: str, *operands: ast.expr) -> str:
    if body(BY_NAME[name]) is None:
        raise _OnHostError
    return f"row_{name}({', '.join(map(_expression, operands))})"
