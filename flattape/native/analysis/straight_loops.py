"""Finds the loops that can run several iterations side by side, and their parts for vectors."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from flattape.native.analysis.expressions import Expressions, is_choice
from flattape.native.analysis.inner_loops import Loop
from flattape.native.analysis.tie_tests import TieTests
from flattape.native.llvm.ir import Instruction
from flattape.native.llvm.markers import KEEP
from flattape.ops.llvm_printer import ARITHMETIC, COMPARE, DETACH, RULE

# These are rounded alike in vectors, and cheap.
VECTOR_CALLS = {
    x: name for name in ("fabs", "sqrt", "copysign") for x in (name, f"llvm.{name}.f64")
}
LOGIC = re.compile(r"(and|or|xor) i1 (\S+), (\S+)")
BRANCH = re.compile(r"br i1 ([^ ,]+), label ([^ ,]+)")
_MOST_INSTRUCTIONS = 150


class Counter(NamedTuple):
    """A loop's counter goes by ones towards a bound that the loop does not change."""

    tested: str
    bound: str
    rises: bool


def address_of(access: Instruction) -> str:
    """Return the pointer operand of a load or a store, or "" if that is not a plain name."""
    match = re.search(r", ptr ([%@][^ ,]+)(, align \d+)?$", access.text)
    return match[1] if match else ""


class StraightLoop:
    """Splits a loop into scalar and wide instructions, and says if it `is_fit` for vectors.

    All the branches of a fit loop leave it. `carried` names the values of a running sum, which is
    added up one vector element after another.
    """

    def __init__(
        self, loop: Loop, expressions: Expressions, ties: TieTests, carried: Sequence[str] = ()
    ) -> None:
        self._expressions, self.carried, self.ties = expressions, set(carried), ties
        self.header, self.latch = loop.basic_blocks[0].label, loop.basic_blocks[-1].label
        self.labels, self.defined = {x.label for x in loop.basic_blocks}, loop.instructions()
        body = [i for x in loop.basic_blocks for i in x.instructions if i.callee != "llvm.assume"]
        self.phis = [i for i in loop.basic_blocks[0].instructions if i.opcode == "phi"]
        self.body = body[len(self.phis) :]
        self.scalar: list[Instruction] = []  # all that reads no double of the loop's
        self.wide: list[Instruction] = []
        names: set[str | None] = set()
        for i in self.body:
            is_comparison = (i.callee or "").startswith(COMPARE)
            if i.type == "double" or i.opcode == "store" or is_comparison or names & {*i.uses()}:
                names.add(i.result)
                self.wide.append(i)
            else:
                self.scalar.append(i)
        self.is_fit = len(body) <= _MOST_INSTRUCTIONS and self._is_fit()

    def following(self, phi: Instruction) -> str:
        """Return the value that a phi of the header takes in the next iteration."""
        return phi.operands[phi.sources.index(self.latch)]

    def up_to_late_tests(self) -> list[Instruction]:
        """Return the wide instructions up to the last branch on a double, without any sum."""
        ends = [position + 1 for position, i in enumerate(self.wide) if i.opcode == "br"]
        return [i for i in self.wide[: max(ends, default=0)] if i.result not in self.carried]

    def counter(self) -> Counter | None:
        """Return the counter that the last branch tests, or None if it tests something else."""
        branch = BRANCH.match(self.body[-1].text)
        test = self.defined.get(branch[1]) if branch else None
        match = test and re.fullmatch(r"icmp (?:samesign )?(\w+) i64 (\S+), (\S+)", test.text)
        if not (branch and match):
            return None
        predicate, count, bound = match.groups()
        if bound in self.defined:
            predicate, count, bound = predicate.translate(str.maketrans("lg", "gl")), bound, count
        for phi in self.phis if bound not in self.defined else ():
            following = self.defined.get(self.following(phi))
            step = following and re.fullmatch(
                rf"add [nusw ]*i64 {phi.result}, (-?1)", following.text
            )
            if step and count in (phi.result, self.following(phi)):
                rises = step[1] == "1"
                going_on = ("ne", "slt", "ult") if rises else ("ne", "sgt", "ugt")
                if predicate in (going_on if branch[2] in self.labels else ("eq",)):
                    return Counter(count, bound, rises)
        return None

    def _is_fit(self) -> bool:
        branches = [i for i in self.body if i.opcode in ("br", "switch")]
        return (
            all(i.opcode == "br" and len(self.labels & {*i.uses()}) == 1 for i in branches)
            and all(i.type != "double" or i.result in self.carried for i in self.phis)
            and all(i.opcode != "phi" and self.carried.isdisjoint(i.uses()) for i in self.scalar)
            and all(
                self.following(i) not in {x.result for x in self.wide} - self.carried
                for i in self.phis
            )
            and all(map(self._can_widen, self.wide))
        )

    def _may_test_late(self, branch: Instruction) -> bool:
        """Say whether a branch on a double may wait until all vector elements have been loaded.

        No address may then depend on the test. That holds for Numba's own rare errors, in a counted
        loop that loads no indices. The error may still be all that keeps the loop inside an array:
        see `VectorBody.leave_at_page_end`.
        """
        has_indices = any(i.opcode == "load" for i in self.scalar)
        return "!prof" in branch.text and bool(self.counter()) and not has_indices

    def _can_widen(self, i: Instruction) -> bool:
        if i.result in self.carried:
            return i.opcode in ("fadd", "fsub")
        if not self.carried.isdisjoint(i.uses()):
            return False
        match i.opcode:
            case "br":
                return self._may_test_late(i)
            case "load" | "store":
                return i.text.startswith(f"{i.opcode} double") and bool(address_of(i))
            case "call":
                is_marker = (i.callee or "").startswith((COMPARE, DETACH, RULE, KEEP))
                return is_marker or i.callee in VECTOR_CALLS
            case "sitofp" | "uitofp":
                return i.type == "double" and not any({x.result for x in self.wide} & {*i.uses()})
            case "select":
                return is_choice(i) and i.result not in self._expressions.active
        return (i.opcode in ARITHMETIC and i.type == "double") or bool(LOGIC.fullmatch(i.text))
