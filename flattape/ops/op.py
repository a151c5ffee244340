"""Defines `Op`, a row of the op table, and parses the expressions that rows hold."""

import ast
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

PlainReal = float | np.ndarray  # a number or an array that holds no traced value

SMALLEST_NORMAL = sys.float_info.min
OPERANDS = ("x", "y", "z")
CONSTANTS = {
    "pi": math.pi,
    "inf": math.inf,
    "ln2": math.log(2.0),
    "ln10": math.log(10.0),
    "root_pi": math.sqrt(math.pi),
    "root_2": math.sqrt(2.0),
    "root_2pi": math.sqrt(2.0 * math.pi),
    "ln_root_2pi": 0.5 * math.log(2.0 * math.pi),
}
SCIPY_SYMBOL = "flattape_scipy_"
INFIX = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
}


class Interval(NamedTuple):
    """The values of an operand that lie between `low` and `high`."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False  # only whole numbers


REALS = Interval()
POSITIVE = Interval(0.0)
UNIT = Interval(-1.0, 1.0)
PROBABILITY = Interval(0.0, 1.0)
BELOW_OVERFLOW = Interval(-700.0, 700.0)
ORDER = Interval(0.0, 4.0, whole=True)
ONE, TWO = [REALS], [REALS, REALS]


class NoRule(NamedTuple):
    """The mark of a partial that is not known. Its operand must be passive."""

    parameter: str  # its name in the function's own documentation


@dataclass(frozen=True, eq=False)
class Op:
    """One scalar operation of up to three operands: `x`, `y` and `z`. At most two have partials.

    A partial is a Python expression in the operands, the result `out`, the names in `CONSTANTS`
    and calls to other rows. It may use arithmetic, comparisons, `and`, `or` and `a if c else b`,
    where both sides may be evaluated. The partial "0" means that the result does not move with
    the operand, which gets no edge.

    Higher orders differentiate the branch that was taken. So near a removable singularity give a
    series, as `exprel` does, and not the one value of the limit.
    """

    name: str
    numpy: Callable[..., Any]  # computes the value, for arrays and scalars
    partials: Sequence[str | NoRule]
    domain: Sequence[Interval]  # where each operand gives a finite result
    python: Callable[..., Any] | None = None  # its counterpart in `math` or `operator`
    aliases: Sequence[Callable[..., Any]] = ()  # other functions with the same values
    llvm: Sequence[str] = ()  # instructions and C symbols that compute it, the best first
    formula: str | None = None  # how compiled partials compute it, if there is no such symbol
    cuda: str | None = None  # a C function or a formula for a GPU, if neither of those serves
    ties_if: str | None = None  # true, for floats or arrays, at a kink or on the edge of a step
    # By operand: the numerator and denominator of a partial that may leave float64's range.
    quotients: Mapping[int, tuple[str, str]] = field(default_factory=dict)

    @cached_property
    def trees(self) -> tuple[ast.expr | None, ...]:
        """Return each partial parsed, or None where the operand gets no edge."""
        return tuple(
            None if isinstance(text, NoRule) or text == "0" else parse(text)
            for text in self.partials
        )

    @cached_property
    def without_rule(self) -> dict[int, str]:
        """Map the position of each operand that must be passive to what an error calls it."""
        return {
            i: f"the parameter {partial.parameter} of {self.name}"
            for i, partial in enumerate(self.partials)
            if isinstance(partial, NoRule)
        }

    @property
    def operands(self) -> tuple[str, ...]:
        return OPERANDS[: len(self.partials)]

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """Return every function that this row differentiates."""
        return [self.numpy, *([self.python] if self.python else []), *self.aliases]

    def computed_by(self, name: str, numpy: Callable[..., Any], **changes: Any) -> "Op":
        """Return this row for another implementation, whose last digit may differ."""
        changes = {"cuda": f"{self.name}({', '.join(self.operands)})"} | changes
        return replace(self, name=name, numpy=numpy, python=None, aliases=(), llvm=(), **changes)


def from_scipy(name: str) -> list[str]:
    """Return the `llvm` of a row that compiled code gets from `scipy.special.cython_special`."""
    return [SCIPY_SYMBOL + name]


def parse(text: str) -> ast.expr:
    """Return an expression's tree, with all numbers as floats and constant parts worked out."""
    return _FoldConstants().visit(ast.parse(text, mode="eval").body)


def is_trivial(tree: ast.expr | None) -> bool:
    """Say whether an expression takes no arithmetic, and so cannot fail or warn."""
    return tree is None or isinstance(tree, ast.Name | ast.Constant)


class _FoldConstants(ast.NodeTransformer):
    """Replaces named constants, and arithmetic on constants alone, with floats."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(CONSTANTS[node.id]) if node.id in CONSTANTS else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        assert isinstance(node.value, int | float)
        return ast.Constant(float(node.value))

    def visit_BinOp(self, node: ast.BinOp | ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        if all(isinstance(part, ast.Constant) for part in parts):
            return ast.Constant(eval(ast.unparse(node)))
        return node

    visit_UnaryOp = visit_BinOp
