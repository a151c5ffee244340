"""Prints a row's partials as Python: for floats, or as calls that work on any operand."""

import ast
import copy
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from flattape.ops.call_printer import as_function, call
from flattape.ops.op import Op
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
NUMPY_ROWS = {op.name: op.numpy for op in OPS}


def float_source(tree: ast.expr) -> str:
    """Return an expression as source code for floats, which needs the globals `FLOAT_NAMES`."""
    return ast.unparse(_PowersAsCalls().visit(copy.deepcopy(tree)))


def partials_from(op: Op, rows: dict[str, Callable[..., Any]]) -> list[Partial | None]:
    """Return a row's partials as functions that do all their arithmetic by calling `rows`."""
    parameters = [*op.operands, "out"]
    return [as_function(tree, parameters, rows) if tree else None for tree in op.trees]


@cache
def numpy_partials(op: Op) -> list[Partial | None]:
    """Return a row's partials for plain arrays and scalars. Call them under `np.errstate`."""
    return partials_from(op, NUMPY_ROWS)


class _PowersAsCalls(ast.NodeTransformer):
    """Replaces `**` with a call of `power`, which never gives a complex number."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return call("power", node.left, node.right) if isinstance(node.op, ast.Pow) else node
