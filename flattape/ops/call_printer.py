"""Prints an expression as calls of rows, so that it works on arrays and on traced values.

A part that occurs twice is computed once, and a branch that no entry takes is not computed. The
result may therefore have a smaller shape than the operands, to which it broadcasts.
"""

import ast
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flattape.ops.op import INFIX


def as_function(
    tree: ast.expr, parameters: Sequence[str], rows: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """Turn `tree` into a function that does all its arithmetic by calling `rows`."""
    source = ast.unparse(_Printer(tree).visit(tree))
    names = {**rows, "choose": _choose, "inf": math.inf, "__name__": __name__}
    return eval(f"lambda {', '.join(parameters)}: ({source})", names)


def call(name: str, *operands: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(operands), [])


def _choose(condition: object, chosen: Callable[[], Any], other: Callable[[], Any]) -> object:
    """Evaluate `a if condition else b` for each entry, without a branch that no entry takes."""
    if type(condition) is not np.ndarray:
        return chosen() if condition else other()
    count = np.count_nonzero(condition)
    if 0 < count < condition.size:
        first, second = chosen(), other()
        if type(first) is float is type(second) and first == 1.0 and second == 0.0:
            return condition.astype(np.float64)  # a step, for which `where` is far slower
        return np.where(condition, first, second)
    return chosen() if count else other()


class _Printer:
    """Rewrites one tree as calls, and gives a name to each part that occurs again."""

    def __init__(self, tree: ast.expr) -> None:
        self._text = {part: ast.dump(part) for part in ast.walk(tree)}
        self._uses: Counter[str] = Counter()
        self._count(tree)
        self._names: dict[str, str] = {}  # of the repeated parts that have been computed

    def _count(self, tree: ast.AST) -> None:
        self._uses[self._text[tree]] += 1
        if self._uses[self._text[tree]] == 1:
            for part in ast.iter_child_nodes(tree):
                self._count(part)

    def visit(self, tree: ast.expr) -> ast.expr:
        text = self._text[tree]
        if isinstance(tree, ast.Name | ast.Constant):
            return tree
        if text in self._names:
            return ast.Name(self._names[text])
        printed = self._print(tree)
        if self._uses[text] == 1:
            return printed
        self._names[text] = f"_{len(self._names)}"
        return ast.NamedExpr(ast.Name(self._names[text]), printed)

    def _print(self, tree: ast.expr) -> ast.expr:
        match tree:
            case ast.UnaryOp(ast.USub(), operand):
                return call("negative", self.visit(operand))
            case ast.BinOp(left, operator, right):
                return call(INFIX[type(operator)], self.visit(left), self.visit(right))
            case ast.Call(ast.Name(name), operands):
                return call(name, *map(self.visit, operands))
            case ast.Compare(left, comparisons, [right]):
                return ast.Compare(self.visit(left), comparisons, [self.visit(right)])
            case ast.BoolOp(junction, [left, right]):
                bitwise = ast.BitAnd() if isinstance(junction, ast.And) else ast.BitOr()
                return ast.BinOp(self.visit(left), bitwise, self.visit(right))
            case ast.IfExp(test, body, orelse):
                return call("choose", self.visit(test), self._branch(body), self._branch(orelse))
            case ast.Tuple(parts):
                return ast.Tuple([self.visit(part) for part in parts])
        raise ValueError(f"cannot print {ast.unparse(tree)} as calls")

    def _branch(self, tree: ast.expr) -> ast.expr:
        """Print a branch as a lambda. It may not run, so later code cannot use what it names."""
        before = dict(self._names)
        body = self.visit(tree)
        self._names = before
        return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)
