"""Prints a row's partials as Python: for floats, or as calls that work on any operand."""

import ast
import copy
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from flattape.ops.op import INFIX, Op
from flattape.ops.table import OPS

Partial = Callable[..., Any]  # takes the operands, then `out`


def _giving_floats(function: Callable[..., Any]) -> Callable[..., float]:
    return lambda *operands: float(function(*operands))  # NumPy's scalars would go on to warn


# The fastest version of each row for floats. These raise where NumPy would give inf or NaN.
FLOAT_NAMES: dict[str, Any] = {op.name: op.python or _giving_floats(op.numpy) for op in OPS} | {
    "inf": math.inf,
    "power": math.pow,  # ** would turn complex
    "chain": lambda x, y: x * y if x and y else 0.0,
}


def where(condition: Any, chosen: Any, other: Any) -> Any:
    if np.ndim(condition) == 0:
        return chosen if condition else other
    return np.where(condition, chosen, other)


def float_source(tree: ast.expr) -> str:
    """The expression as source code that needs the globals `FLOAT_NAMES`."""
    return ast.unparse(_PowersAsCalls().visit(copy.deepcopy(tree)))


def partials_from(op: Op, rows: dict[str, Callable[..., Any]]) -> list[Partial | None]:
    """The partials as functions that do all their arithmetic by calling `rows`."""
    names = rows | {"where": where, "inf": math.inf, "__name__": __name__}
    parameters = ", ".join([*op.operands, "out"])
    sources = [tree and ast.unparse(_AllAsCalls().visit(copy.deepcopy(tree))) for tree in op.trees]
    return [eval(f"lambda {parameters}: {source}", names) if source else None for source in sources]


@cache
def numpy_partials(op: Op) -> list[Partial | None]:
    """The partials for plain arrays and scalars. Call them under `np.errstate`."""
    return partials_from(op, {row.name: row.numpy for row in OPS})


def _call(name: str, *operands: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(operands), [])


class _PowersAsCalls(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return _call("power", node.left, node.right) if isinstance(node.op, ast.Pow) else node


class _AllAsCalls(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return _call(INFIX[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return _call("negative", self.visit(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _call("where", *map(self.visit, (node.test, node.body, node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        left, right = map(self.visit, node.values)
        return ast.BinOp(left, ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr(), right)
