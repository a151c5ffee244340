"""Several iterations of a straight loop side by side, with their doubles in vectors.

Integers and addresses are worked out for each lane in turn, and LLVM folds what it can of that.
Whatever does not fit, such as the loop's end, leads to a fallback before anything has changed.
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
DOUBLES, INTEGERS, TRUTHS = (type_of(kind, WIDTH) for kind in ("double", "i64", "i1"))


class VectorBody:
    """`outer` gives the twin's name for a value from before the loop."""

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
        """Emit the integers, from the phis' values. Returns those for the next iteration.

        With `may_end`, the last lane may be the last iteration of a loop that has a counter.
        """
        loop, out, counter = self._loop, self._out, self._loop.counter()
        for lane in range(WIDTH):
            self._scalars.append(dict(starts))
            for i in loop.scalar[:-1] if counter and lane else loop.scalar:
                if branch := BRANCH.match(i.text):
                    condition = self._scalar(branch[1], lane)
                    leaves = out.value(f"xor i1 {condition}, {int(branch[2] in loop.labels)}")
                    out.leave_if(leaves, self._fallback)
                elif i.result:
                    self._scalars[lane][i.result] = self.in_lane(i, lane)
            if counter and not lane:  # one test stands for the last branches of the other lanes
                ends = [self._scalar(x, 0) for x in (counter.tested, counter.bound)]
                ahead = out.value(f"sub i64 {', '.join(ends[::-1] if counter.rises else ends)}")
                out.leave_if(out.value(f"icmp ult i64 {ahead}, {WIDTH - may_end}"), self._fallback)
                self.has_ended = out.value(f"icmp eq i64 {ahead}, {WIDTH - 1}")
            counters = [i for i in loop.phis if i.result not in loop.carried]
            starts = {str(i.result): self._scalar(loop.following(i), lane) for i in counters}
        return starts

    def places(self, access: Instruction) -> list[str]:
        return [self._scalar(address_of(access), lane) for lane in range(WIDTH)]

    def run_of(self, access: Instruction, otherwise: str) -> str:
        """The first lane's address. Goes `otherwise` unless the others follow on from it."""
        out, places = self._out, self.places(access)
        for lane, place in enumerate(places):
            wanted = out.value(f"getelementptr double, ptr {places[0]}, i64 {lane}")
            out.leave_if(out.value(f"icmp ne ptr {place}, {wanted}"), otherwise, rarely=False)
        return places[0]

    def compute(self, values_of: Callable[[Instruction], str]) -> None:
        """Emit the arithmetic. `values_of` emits a load, and opens its words."""
        for i in self._loop.wide:
            name = str(i.result)
            if i.opcode == "load":
                self._values[name] = self.marked(values_of(i))
            elif i.opcode in ("sitofp", "uitofp"):
                self._values[name] = self.joined([self.in_lane(i, k) for k in range(WIDTH)])
            elif branch := BRANCH.match(i.text):
                stays = int(branch[2] in self._loop.labels)
                leaves = self._widened(f"xor i1 {self.value(branch[1])}, {stays}")
                self.leave_if(leaves, self._fallback)
            elif i.result and name not in self._loop.carried:
                self._values[name] = self._widened(i.substituted(self.value))

    def add_up(self, phi: Instruction, total: str) -> str:
        """The carried sum after these iterations, rounded as the plain loop rounds it."""
        loop = self._loop
        for lane, own in enumerate(self._scalars):
            own[str(phi.result)] = total
            for i in (x for x in loop.wide if x.result in loop.carried):
                own[str(i.result)] = self.in_lane(i, lane)
            total = own[loop.following(phi)]
        return total

    def value(self, name: str) -> str:
        """A vector, or one scalar for all lanes."""
        if name in self._values or name not in self._loop.defined:
            return self._values.get(name) or self._outer(name)
        if name in self._loop.carried:
            return "poison"  # no partial of a sum reads it
        return self.joined(
            [self._scalar(name, lane) for lane in range(WIDTH)], "i1"
        )  # a test of integers

    def wide(self, name: str, kind: str = "double") -> str:
        return name if name in self._vectors else self.marked(self._out.spread(name, kind, WIDTH))

    def first_in_all(self, integers: str) -> str:
        pair = f"{INTEGERS} {integers}, {INTEGERS} poison"
        return self._vector(f"shufflevector {pair}, <{WIDTH} x i32> zeroinitializer")

    def leave_if(self, truths: str, target: str, rarely: bool = True) -> None:
        """If it holds in any lane."""
        out = self._out
        truths = out.value(f"freeze {TRUTHS} {self.wide(truths, 'i1')}")
        bits = out.value(f"bitcast {TRUTHS} {truths} to i{WIDTH}")
        out.leave_if(out.value(f"icmp ne i{WIDTH} {bits}, 0"), target, rarely)

    def bits(self, words: str) -> str:
        bits = self._out.value(f"bitcast {DOUBLES} {words} to {INTEGERS}")
        return self._vector(f"freeze {INTEGERS} {bits}")  # the words may be uninitialised

    def leave_unless_plain(self, bits: str, target: str) -> None:
        """Tags are multiples of `MAX_NODES`, and a mask is quicker than an unsigned comparison."""
        tags = self.integers("and", bits, str(-MAX_NODES))
        self.leave_if(self.integers("icmp eq", tags, "%tag"), target)

    def integers(self, operation: str, left: str, right: str) -> str:
        left, right = (self.wide(x, "i64") for x in (left, right))
        return self._vector(f"{operation} {INTEGERS} {left}, {right}")

    def _scalar(self, name: str, lane: int) -> str:
        if name in self._values:
            return self.lane(self._values[name], lane)
        return self._scalars[lane].get(name) or self._outer(name)

    def in_lane(self, instruction: Instruction, lane: int) -> str:
        return self._out.value(instruction.substituted(lambda x: self._scalar(x, lane)))

    def _widened(self, text: str) -> str:
        """Emit a scalar instruction for all lanes."""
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
            lanes = [[f"double {self.lane(x, k)}" for x in operands] for k in range(WIDTH)]
            calls = [f"call double @{callee}({', '.join(arguments)})" for arguments in lanes]
            return self.joined([self._out.value(call) for call in calls])
        if i.opcode == "select":
            condition = self.wide(i.condition.removeprefix("i1 "), "i1")
            return self._vector(f"select {TRUTHS} {condition}, {typed}")
        return self._vector(f"{i.opcode} {DOUBLES} {', '.join(operands)}")

    def lane(self, vector: str, lane: int) -> str:
        return self._out.value(f"extractelement {DOUBLES} {vector}, i64 {lane}")

    def joined(self, each: Sequence[str], kind: str = "double") -> str:
        vector, whole = "poison", type_of(kind, WIDTH)
        for lane, x in enumerate(each):
            vector = self._vector(f"insertelement {whole} {vector}, {kind} {x}, i64 {lane}")
        return vector

    def _vector(self, text: str) -> str:
        return self.marked(self._out.value(text))

    def marked(self, vector: str) -> str:
        self._vectors.add(vector)
        return vector
