"""Finds the instructions of a function that may meet a tie, and the test for each."""

import ast
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from flattape.native.analysis.expressions import Expressions, is_choice
from flattape.native.llvm.ir import Function, Instruction, constant
from flattape.ops.llvm_printer import COMPARE, literal
from flattape.ops.op import parse
from flattape.tape.ties import NEAR, TieType

_EQUAL, _ZERO, _WHOLE = "x - y == 0", "x == 0", "x - out == 0"  # infinities are not tied
_NEARLY_EQUAL = f"absolute(x - y) <= {NEAR} * absolute(x)"
_ROOT = "x == 0 and (y < 1 and y != 0)"
_FRACTIONAL = parse("x == 0 and (y != rint(y) or y < 0)")  # some higher derivative is infinite
# For each test of a row: the type of tie, the operands of which one must be active, and the rows.
_STEPS = {
    name: (tie_type, parse(test), operands)
    for tie_type, test, operands, names in (
        (TieType.KINK, _ZERO, "x", "absolute copysign"),
        (TieType.KINK, _EQUAL, "xy", "maximum minimum fmax fmin"),
        (TieType.CHOICE, _WHOLE, "x", "floor ceil trunc"),
        (TieType.CHOICE, "out == 0", "xy", "remainder fmod"),
        (TieType.BOUND, _ZERO, "x", "sqrt cbrt log log2 log10 reciprocal"),
        (TieType.BOUND, "y == 0", "y", "divide"),
        (TieType.BOUND, "x == -1", "x", "log1p"),
        (TieType.BOUND, _ROOT, "x", "power float_power"),
        (TieType.BOUND, "x == 0 and y == 0", "xy", "hypot arctan2"),
        (TieType.BOUND, "absolute(x) == 1", "x", "arcsin arccos arccosh arctanh"),
    )
    for name in names.split()
}
_SIGNS = {"sign": 0, "heaviside": 0, "copysign": 1}  # the operand that each compares with 0


class TieTest(NamedTuple):
    """The test for one type of tie at one instruction."""

    type: TieType
    test: ast.expr  # in the language of the op table
    names: dict[str, str]  # the values of its variables
    operands: list[str]  # one of these must be active
    is_logged: bool = False  # whether the margins of its two operands matter even without a tie
    entrances: Sequence[str] = ()  # to the loop of a running extremum, which counts once a run


class TieTests:
    """Holds a function's tests by the results of their instructions, and the *tainted* values.

    These have no node when a test needs to know whether they are active, so they carry a *taint*:
    an integer that is 0 if they are passive. If the function `is_derivative` of another, its
    divisions may be those of partials, which divide by 0 freely.
    """

    def __init__(self, function: Function, expressions: Expressions, is_derivative: bool) -> None:
        self._expressions, self._is_derivative = expressions, is_derivative
        self._users = defaultdict(list)
        for instruction in function.instructions():
            for name in instruction.uses():
                self._users[name].append(instruction)
        self.by_result: dict[str, list[TieTest]] = {}
        for i in function.instructions():
            tests = self._of_comparison(i) if (i.callee or "").startswith(COMPARE) else self._of(i)
            if tests := [x for x in tests if expressions.reached.intersection(x.operands)]:
                self.by_result[str(i.result)] = tests
        self.tainted: dict[str, list[str]] = {}  # each with the values that pass their taints to it
        defined = {i.result: i for i in function.instructions()}
        pending = [x for tests in self.by_result.values() for test in tests for x in test.operands]
        while pending:
            name = pending.pop()
            if name in expressions.reached and not (name in self.tainted or self._has_node(name)):
                self.tainted[name] = expressions.derivative_inputs(defined[name]) or []
                pending += self.tainted[name]

    def _has_node(self, name: str) -> bool:
        expressions = self._expressions
        if name in expressions.steps:
            return name in expressions.trees and name not in expressions.optional
        return name in expressions.active

    def _of(self, instruction: Instruction) -> list[TieTest]:
        """Return the tests of a step, or of a cast to an integer."""
        result, found = str(instruction.result), []
        if instruction.opcode in ("fptosi", "fptoui") and " double " in instruction.text:
            (x,) = instruction.operands
            return [TieTest(TieType.CHOICE, parse("x == rint(x)"), {"x": x}, [x])]
        if not (step := self._expressions.steps.get(result)):
            return []
        name, names = step.op.name, dict(zip(step.op.operands, step.operands, strict=True))
        # Instructions and intrinsics have no label, but no partial rounds down or up.
        counts = (
            instruction.label
            or name in ("floor", "ceil")
            or (name == "divide" and not self._is_derivative)
        )
        if counts and name in _STEPS:
            tie_type, test, operands = _STEPS[name]
            test = _FRACTIONAL if "power" in name and self._is_derivative else test
            found.append(
                TieTest(tie_type, test, names | {"out": result}, [names[x] for x in operands])
            )
        if counts and name in _SIGNS:
            x = step.operands[_SIGNS[name]]
            found.append(TieTest(TieType.EQUALITY, parse(_ZERO), {"x": x}, [x, literal(0.0)], True))
        return found

    def _of_comparison(self, call: Instruction) -> list[TieTest]:
        predicate, (x, y) = str(call.callee)[-2:], call.operands
        is_infinite = any(not math.isfinite(constant(operand) or 0.0) for operand in (x, y))
        if not call.label or x == y or is_infinite or predicate in ("no", "rd"):
            return []
        names, users = {"x": x, "y": y}, self._users[str(call.result)]
        is_inequality = predicate not in ("eq", "ne")
        if is_inequality and all(is_choice(i) and {*i.operands} == {x, y} for i in users):
            entrances = [
                source
                for select in users
                for i in self._users[str(select.result)]
                if i.opcode == "phi" and i.result in (x, y)
                for operand, source in zip(i.operands, i.sources, strict=True)
                if operand != select.result
            ]
            return [TieTest(TieType.CHOICE, parse(_EQUAL), names, [x, y], entrances=entrances)]
        test = parse("x == y" if 0.0 in (constant(x), constant(y)) else _NEARLY_EQUAL)
        tie_type = TieType.BRANCH if is_inequality else TieType.EQUALITY
        return [TieTest(tie_type, test, names, [x, y], is_inequality)]
