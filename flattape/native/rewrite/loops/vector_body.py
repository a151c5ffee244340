"""Writes several iterations of a straight loop side by side, with their doubles in vectors.

Integers and addresses are worked out for each vector element in turn, and LLVM folds what it can of
that. Whatever does not fit, such as the loop's end, leads to a fallback before any change.
"""

from collections.abc import Callable, Sequence

from flattape.native.analysis.straight_loops import (
    BRANCH,
    LOGIC,
    VECTOR_CALLS,
    StraightLoop,
    address_of,
)
from flattape.native.llvm.ir import Instruction, parse_instruction
from flattape.native.llvm.writer import TwinWriter, type_of
from flattape.ops.llvm_printer import COMPARE, DETACH, RULE, LlvmPrinter
from flattape.tape.words import MAX_NODES

WIDTH = 4
_PAGE = 4096  # bytes; no system protects memory in smaller pieces
DOUBLES, INTEGERS, TRUTHS = (type_of(llvm_type, WIDTH) for llvm_type in ("double", "i64", "i1"))


class VectorBody:
    """Writes `WIDTH` iterations of a loop at once, each as one vector element.

    `outer` gives the twin's name for a value from before the loop.
    """

    def __init__(
        self, loop: StraightLoop, out: TwinWriter, outer: Callable[[str], str], fallback: str
    ) -> None:
        self._loop, self._out, self._outer, self._fallback = loop, out, outer, fallback
        self._scalars: list[dict[str, str]] = []
        self._values: dict[str, str] = {}
        self._vectors: set[str] = set()
        self.has_ended = "false"
        self.printer = LlvmPrinter(self._widened)

    def count(self, starts: dict[str, str], may_end: bool = False) -> dict[str, str]:
        """Emit the loop's integers from its phis' `starts`, and return the next iteration's starts.

        With `may_end`, the last element may be the last iteration of a loop that has a counter.
        """
        loop, out, counter = self._loop, self._out, self._loop.counter()
        for element in range(WIDTH):
            self._scalars.append(dict(starts))
            for i in loop.scalar[:-1] if counter and element else loop.scalar:
                if i.opcode == "br":
                    self._leave_with(i, element)
                elif i.result:
                    self._scalars[element][i.result] = self.for_element(i, element)
            if counter and not element:  # one test stands for the other elements' last branches
                ends = [self._scalar(x, 0) for x in (counter.tested, counter.bound)]
                ahead = out.value(f"sub i64 {', '.join(ends[::-1] if counter.rises else ends)}")
                out.leave_if(out.value(f"icmp ult i64 {ahead}, {WIDTH - may_end}"), self._fallback)
                self.has_ended = out.value(f"icmp eq i64 {ahead}, {WIDTH - 1}")
            counters = [i for i in loop.phis if i.result not in loop.carried]
            starts = {str(i.result): self._scalar(loop.following(i), element) for i in counters}
        return starts

    def places(self, access: Instruction) -> list[str]:
        """Return the address of a load or a store in each vector element."""
        return [self._scalar(address_of(access), element) for element in range(WIDTH)]

    def run_of(self, access: Instruction, otherwise: str) -> str:
        """Return the first element's address, and go `otherwise` unless the others follow on."""
        out, places = self._out, self.places(access)
        for element, place in enumerate(places):
            expected = out.value(f"getelementptr double, ptr {places[0]}, i64 {element}")
            out.leave_if(out.value(f"icmp ne ptr {place}, {expected}"), otherwise, rarely=False)
        return places[0]

    def leave_at_page_end(self, loads: Sequence[Instruction], target: str, behind: int = 0) -> None:
        """Emit a branch to `target`, taken unless all elements of each load lie in one page.

        A load that precedes a late test may pass the end of its array. That is harmless within the
        page that the plain loop reads too: at the first element, or so many words `behind` it.
        """
        out = self._out
        for load in loads:
            addresses = [out.value(f"ptrtoint ptr {x} to i64") for x in self.places(load)]
            distances = [out.value(f"sub i64 {x}, {addresses[0]}") for x in addresses]
            offset = out.value(f"and i64 {addresses[0]}, {_PAGE - 1}")
            for extreme, test in (("smin", "slt"), ("smax", "sgt")):
                furthest = out.extreme(extreme, [str(-8 * behind), *distances])
                bound = 0 if test == "slt" else _PAGE - 8
                end = out.value(f"add i64 {offset}, {furthest}")
                out.leave_if(out.value(f"icmp {test} i64 {end}, {bound}"), target)

    def test_in_order_at_page_end(self) -> None:
        """Emit the late tests for one element after another, to run where a load changes page."""
        loop, out = self._loop, self._out
        instructions = loop.up_to_late_tests()
        if not (loads := [i for i in instructions if i.opcode == "load"]):
            return
        in_order, done = out.fresh(), out.fresh()
        self.leave_at_page_end(loads, in_order)
        out.do(f"br label {done}")
        out.begin(in_order)
        for element, own in enumerate(self._scalars[:-1]):
            for i in instructions:
                if i.opcode == "br":
                    self._leave_with(i, element)
                elif i.opcode == "load":
                    own[str(i.result)] = out.fresh()
                    out.open(self.for_element(i, element), own[str(i.result)], out.fresh())
                else:
                    own[str(i.result)] = self.for_element(i, element)
        out.go_on(done)

    def _leave_with(self, branch: Instruction, element: int) -> None:
        """Emit the fallback for one element that takes a branch out of the loop."""
        if match := BRANCH.match(branch.text):
            condition, stays = self._scalar(match[1], element), match[2] in self._loop.labels
            self._out.leave_if(self._out.value(f"xor i1 {condition}, {int(stays)}"), self._fallback)

    def compute(self, values_of: Callable[[Instruction], str]) -> None:
        """Emit the arithmetic. `values_of` emits a load, and opens its words."""
        for i in self._loop.wide:
            name = str(i.result)
            if i.opcode == "load":
                self._values[name] = self.marked(values_of(i))
            elif i.opcode in ("sitofp", "uitofp"):
                self._values[name] = self.joined([self.for_element(i, k) for k in range(WIDTH)])
            elif branch := BRANCH.match(i.text):
                stays = int(branch[2] in self._loop.labels)
                leaves = self._widened(f"xor i1 {self.value(branch[1])}, {stays}")
                self.leave_if(leaves, self._fallback)
            elif i.result and name not in self._loop.carried:
                self._values[name] = self._widened(i.substituted(self.value))
                for test in self._loop.ties.by_result.get(name, ()):  # the scalar loop reports it
                    names = {key: self.value(x) for key, x in test.names.items()}
                    self.leave_if(self.printer.expression(test.test, names), self._fallback)

    def add_up(self, phi: Instruction, total: str) -> str:
        """Emit the carried sum after these iterations, rounded as the plain loop rounds it."""
        loop = self._loop
        for element, own in enumerate(self._scalars):
            own[str(phi.result)] = total
            for i in (x for x in loop.wide if x.result in loop.carried):
                own[str(i.result)] = self.for_element(i, element)
            total = own[loop.following(phi)]
        return total

    def value(self, name: str) -> str:
        """Return the vector for a name, or one scalar if it is the same in all elements."""
        if name in self._values or name not in self._loop.defined:
            return self._values.get(name) or self._outer(name)
        if name in self._loop.carried:
            return "poison"  # no partial of a sum reads it
        # What is left is a test of integers.
        return self.joined([self._scalar(name, element) for element in range(WIDTH)], "i1")

    def wide(self, name: str, llvm_type: str = "double") -> str:
        """Return `name` as a vector, spreading it over the elements if it is a scalar."""
        return (
            name if name in self._vectors else self.marked(self._out.spread(name, llvm_type, WIDTH))
        )

    def first_in_all(self, integers: str) -> str:
        """Emit a vector that has the first of the `integers` in every element."""
        pair = f"{INTEGERS} {integers}, {INTEGERS} poison"
        return self._vector(f"shufflevector {pair}, <{WIDTH} x i32> zeroinitializer")

    def leave_if(self, truths: str, target: str, rarely: bool = True) -> None:
        """Emit a branch to `target`, taken if any element of `truths` is true."""
        out = self._out
        truths = out.value(f"freeze {TRUTHS} {self.wide(truths, 'i1')}")
        bits = out.value(f"bitcast {TRUTHS} {truths} to i{WIDTH}")
        out.leave_if(out.value(f"icmp ne i{WIDTH} {bits}, 0"), target, rarely)

    def bits(self, words: str) -> str:
        bits = self._out.value(f"bitcast {DOUBLES} {words} to {INTEGERS}")
        return self._vector(f"freeze {INTEGERS} {bits}")  # the words may be uninitialised

    def leave_unless_plain(self, bits: str, target: str) -> None:
        """Emit a branch to `target`, taken if any of the words has the tape's tag.

        Tags are multiples of `MAX_NODES`, and a mask is quicker than an unsigned comparison.
        """
        tags = self.integers("and", bits, str(-MAX_NODES))
        self.leave_if(self.integers("icmp eq", tags, "%tag"), target)

    def integers(self, operation: str, left: str, right: str) -> str:
        """Emit a binary operation on vectors of integers. Either operand may be a scalar."""
        left, right = (self.wide(x, "i64") for x in (left, right))
        return self._vector(f"{operation} {INTEGERS} {left}, {right}")

    def _scalar(self, name: str, element: int) -> str:
        if name in self._values:
            return self.extract(self._values[name], element)
        return self._scalars[element].get(name) or self._outer(name)

    def for_element(self, instruction: Instruction, element: int) -> str:
        """Emit a scalar copy of an instruction for one vector element."""
        return self._out.value(instruction.substituted(lambda x: self._scalar(x, element)))

    def _widened(self, text: str) -> str:
        """Emit a scalar instruction for all vector elements."""
        if match := LOGIC.fullmatch(text):
            left, right = (self.wide(x, "i1") for x in match.groups()[1:])
            return self._vector(f"{match[1]} {TRUTHS} {left}, {right}")
        i = parse_instruction(text)
        callee, operands = i.callee or "", [self.wide(x) for x in i.operands]
        typed = ", ".join(f"{DOUBLES} {x}" for x in operands)
        if callee.startswith((DETACH, RULE)):  # no rewrite follows, so nothing needs hiding
            return operands[0]
        if callee.startswith(COMPARE):
            predicate = callee.removeprefix(COMPARE)
            return self._vector(f"fcmp {predicate} {DOUBLES} {', '.join(operands)}")
        if callee in VECTOR_CALLS:
            callee = f"llvm.{VECTOR_CALLS[callee]}.v{WIDTH}f64"
            return self._vector(f"call {DOUBLES} @{callee}({typed})")
        if callee:
            per_element = [[f"double {self.extract(x, k)}" for x in operands] for k in range(WIDTH)]
            calls = [f"call double @{callee}({', '.join(arguments)})" for arguments in per_element]
            return self.joined([self._out.value(call) for call in calls])
        if i.opcode == "select":
            condition = self.wide(i.condition.removeprefix("i1 "), "i1")
            return self._vector(f"select {TRUTHS} {condition}, {typed}")
        return self._vector(f"{i.opcode} {DOUBLES} {', '.join(operands)}")

    def extract(self, vector: str, element: int) -> str:
        return self._out.value(f"extractelement {DOUBLES} {vector}, i64 {element}")

    def joined(self, each: Sequence[str], llvm_type: str = "double") -> str:
        """Emit a vector of these scalars."""
        vector, whole = "poison", type_of(llvm_type, WIDTH)
        for element, x in enumerate(each):
            vector = self._vector(f"insertelement {whole} {vector}, {llvm_type} {x}, i64 {element}")
        return vector

    def _vector(self, text: str) -> str:
        return self.marked(self._out.value(text))

    def marked(self, vector: str) -> str:
        """Note that a name stands for a vector, so that `wide` leaves it alone, and return it."""
        self._vectors.add(vector)
        return vector
