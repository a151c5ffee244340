"""Gives each row of the op table a code, an inner loop, and recipes for its partials."""

import ast
import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flattape.ops.op import INFIX, OPERANDS, Op, parse
from flattape.ops.table import BY_NAME, OPS
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.adjoint import FIRST_STEP, NO_PARTIAL, NO_RULE

Code = int | np.int64  # the kernels' own op codes are NumPy's integers

_BUILT_IN = {
    name.lower(): int(code)
    for name, code in vars(g).items()
    if type(code) is np.int64 and name not in ("NONE", "ZERO", "ONE", "IN_ORDER")
}
CODES = _BUILT_IN | {"positive": int(g.COPY)}
for _op in OPS:
    CODES.setdefault(_op.name, max(CODES.values()) + 1)
NAMES = {code: name for name, code in reversed(CODES.items())}
ROWS = {CODES[op.name]: op for op in OPS}

# The partials of the operations that are not rows of the op table. Any other such has none.
_OWN_PARTIALS = {"attach": [None, "1"], "select": [None, "x", "1 - x"]}
_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "less",
    ast.GtE: "less_equal",
}


class _UfuncFields(ctypes.Structure):
    """Mirrors the first fields of `PyUFuncObject`, which is part of NumPy's C API."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        *[(name, ctypes.POINTER(ctypes.c_int64)) for name in ("functions", "data")],
        ("ntypes", ctypes.c_int),
    )


def _inner_loop(op: Op) -> tuple[int, int, int]:
    """Return a row's float64 loop, its data and its number of operands; zeros if it has no loop.

    Python must then call the row.
    """
    ufunc = op.numpy
    types = "d" * len(op.operands) + "->d"
    if type(ufunc) is not np.ufunc or types not in ufunc.types:
        return 0, 0, 0
    fields = _UfuncFields.from_address(id(ufunc) + object.__basicsize__)
    if (fields.nin, fields.ntypes) != (ufunc.nin, len(ufunc.types)) or not fields.functions:
        return 0, 0, 0
    which = ufunc.types.index(types)
    return fields.functions[which], fields.data[which] if fields.data else 0, ufunc.nin


class _Recipe:
    """One partial as straight-line steps, each an op code and the registers of its operands."""

    def __init__(self, tree: ast.expr, constants: list[float]) -> None:
        self._constants = constants
        self.steps: list[tuple[int, ...]] = []
        self.result = self._register(tree)

    def _register(self, tree: ast.expr) -> int:
        """Add the steps for an expression, and return its register. A constant's is negative."""
        match tree:
            case ast.Constant(float(number)):
                if repr(number) not in map(repr, self._constants):
                    self._constants.append(number)
                return ~list(map(repr, self._constants)).index(repr(number))
            case ast.Name(name):
                return 1 + (*OPERANDS, "out").index(name)
            case ast.UnaryOp(ast.USub(), operand):
                return self._step("negative", operand)
            case ast.BinOp(left, operator, right):
                return self._step(INFIX[type(operator)], left, right)
            case ast.Call(ast.Name(name), operands):
                return self._step(BY_NAME[name].name, *operands)
            case ast.Compare(left, [ast.Gt() | ast.GtE() as comparison], [right]):
                return self._step(_COMPARISONS[type(comparison)], right, left)
            case ast.Compare(left, [comparison], [right]):
                return self._step(_COMPARISONS[type(comparison)], left, right)
            case ast.BoolOp(junction, [left, right]):
                return self._step(
                    "minimum" if type(junction) is ast.And else "maximum", left, right
                )
            case ast.IfExp(test, body, orelse):
                return self._step("select", test, body, orelse)
        raise ValueError(f"cannot print {ast.unparse(tree)} as a recipe")

    def _step(self, name: str, *operands: ast.expr) -> int:
        step = (CODES[name], *map(self._register, operands), 0, 0)[:4]
        if step not in self.steps:
            self.steps.append(step)
        return FIRST_STEP + self.steps.index(step)


class Recipes(NamedTuple):
    """The recipes of all partials, as the arrays that the adjoint kernel reads."""

    table: np.ndarray  # by code and operand: the first step, the stop, and the result's register
    steps: np.ndarray
    constants: np.ndarray  # with which every pool begins


@cache
def recipes() -> Recipes:
    """Build the recipes, on first use, since parsing every partial would slow the import down."""
    trees: dict[int, Sequence[Any]] = {code: op.trees for code, op in ROWS.items()}
    for name, texts in _OWN_PARTIALS.items():
        trees[CODES[name]] = [text and parse(text) for text in texts]
    table, constants = np.full((len(NAMES), 3, 3), NO_PARTIAL), [0.0, 1.0]
    steps: list[tuple[int, ...]] = []
    for code, partials in trees.items():
        for side, tree in enumerate(partials):
            if tree is not None:
                recipe = _Recipe(tree, constants)
                table[code, side] = len(steps), len(steps) + len(recipe.steps), recipe.result
                steps += recipe.steps
    for code, op in ROWS.items():
        table[code, list(op.without_rule), 0] = NO_RULE
    return Recipes(table, np.array(steps), np.array(constants))


LOOPS = np.array([_inner_loop(ROWS[code]) if code in ROWS else (0, 0, 0) for code in sorted(NAMES)])
