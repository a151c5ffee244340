"""Several iterations of a straight loop side by side, with their doubles in vectors.

Integers and addresses are worked out for each lane in turn, and LLVM folds what it can of that.
Whatever does not fit, such as the loop's end, leads to a fallback before anything has changed.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flattape.native.expressions import Expressions, is_choice
from flattape.native.inner_loops import Loop
from flattape.native.ir import Instruction, parse_instruction
from flattape.native.writer import TwinWriter
from flattape.ops.llvm_printer import ARITHMETIC, COMPARE, DETACH, RULE, LlvmPrinter
from flattape.tape.storage import Field

WIDTH = 4
DOUBLES, INTEGERS, TRUTHS = (f"<{WIDTH} x {kind}>" for kind in ("double", "i64", "i1"))
_STEPS = f"<{', '.join(f'i64 {lane}' for lane in range(WIDTH))}>"
_CHEAP_CALLS = (COMPARE, DETACH, RULE, "llvm.fabs.", "llvm.sqrt.", "llvm.copysign.")
_LOGIC = re.compile(r"(and|or|xor) i1 (\S+), (\S+)")
_MOST_INSTRUCTIONS = 150


class Opened(NamedTuple):
    """The nodes of a load's lanes, which are all active or all passive."""

    nodes: str
    first: str  # the first of consecutive nodes, 0 if passive, and -1 if scattered


def address_of(access: Instruction) -> str:
    match = re.search(r", ptr ([%@][^ ,]+)(, align \d+)?$", access.text)
    return match[1] if match else ""


class StraightLoop:
    """A loop whose branches all leave it. `carried` names a sum that is added up lane by lane."""

    def __init__(self, loop: Loop, expressions: Expressions, carried: Sequence[str] = ()) -> None:
        self.expressions, self.carried = expressions, set(carried)
        self.header, self.latch = loop.blocks[0].label, loop.blocks[-1].label
        self.labels, self.defined = {x.label for x in loop.blocks}, loop.instructions()
        body = [i for block in loop.blocks for i in block.instructions if i.callee != "llvm.assume"]
        self.phis = [i for i in loop.blocks[0].instructions if i.opcode == "phi"]
        self.body = body[len(self.phis) :]
        self.wide: set[str | None] = set()  # what is held in vectors
        self.scalar: list[Instruction] = []
        self.others: list[Instruction] = []
        for i in self.body:
            if i.opcode == "store" or self._is_wide(i):
                self.wide.add(i.result)
                self.others.append(i)
            else:
                self.scalar.append(i)
        self.is_fit = len(body) <= _MOST_INSTRUCTIONS and self._is_fit()

    def _is_wide(self, i: Instruction) -> bool:
        return i.type == "double" or not self.wide.isdisjoint(i.uses()) or _is_comparison(i)

    def _is_fit(self) -> bool:
        branches = [i for i in self.body if i.opcode in ("br", "switch")]
        return (
            all(i.opcode == "br" and len(self.labels & {*i.uses()}) == 1 for i in branches)
            and all(i.type != "double" or i.result in self.carried for i in self.phis)
            and all(i.opcode != "phi" and self.carried.isdisjoint(i.uses()) for i in self.scalar)
            and any(i.opcode == "br" and i.text.startswith("br i1") for i in self.scalar)
            and all(map(self._can_widen, self.others))
        )

    def _can_widen(self, i: Instruction) -> bool:
        if i.result in self.carried:
            return i.opcode in ("fadd", "fsub")
        if not self.carried.isdisjoint(i.uses()):
            return False
        if i.opcode == "br":
            # Later lanes are loaded by then, so data may only end the loop by one of Numba's errors.
            return "!prof" in i.text
        if i.opcode in ("load", "store"):
            return i.text.startswith(f"{i.opcode} double") and bool(address_of(i))
        if i.opcode == "call":
            return (i.callee or "").startswith(_CHEAP_CALLS)
        if i.opcode in ("sitofp", "uitofp"):
            return i.type == "double" and self.wide.isdisjoint(i.uses())
        is_plain_choice = is_choice(i) and i.result not in self.expressions.active
        is_arithmetic = i.opcode in ARITHMETIC and i.type == "double"
        return (i.opcode == "select" and is_plain_choice) or is_arithmetic or _is_logic(i)

    def following(self, phi: Instruction) -> str:
        return phi.operands[phi.sources.index(self.latch)]


def _is_comparison(instruction: Instruction) -> bool:
    return (instruction.callee or "").startswith(COMPARE)


def _is_logic(instruction: Instruction) -> bool:
    return bool(_LOGIC.fullmatch(instruction.text))


class Lanes:
    """Writes the iterations. `outer` gives the twin's name for a value from before the loop."""

    def __init__(
        self, loop: StraightLoop, out: TwinWriter, outer: Callable[[str], str], fallback: str
    ) -> None:
        self._loop, self._out, self._outer, self._fallback = loop, out, outer, fallback
        self._scalars: list[dict[str, str]] = []
        self._values: dict[str, str] = {}
        self._vectors: set[str] = set()
        self.opened: dict[str, Opened] = {}
        self.printer = LlvmPrinter(self._widened)

    def count(self, starts: dict[str, str]) -> dict[str, str]:
        """Emit the integers, from the phis' values. Returns those for the next iteration."""
        loop, out = self._loop, self._out
        for lane in range(WIDTH):
            own = dict(starts)
            self._scalars.append(own)
            for i in loop.scalar:
                if i.opcode == "br":
                    self._branch(i, lambda x, lane=lane: self.scalar(x, lane), out.leave_if)  # type: ignore[misc]
                elif i.result:
                    own[i.result] = out.value(i.substituted(lambda x, k=lane: self.scalar(x, k)))  # type: ignore[misc]
            counters = [i for i in loop.phis if i.result not in loop.carried]
            starts = {str(i.result): self.scalar(loop.following(i), lane) for i in counters}
        return starts

    def scalar(self, name: str, lane: int) -> str:
        if name in self._values:
            return self._lane(self._values[name], lane)
        return self._scalars[lane].get(name) or self._outer(name)

    def value(self, name: str) -> str:
        """A vector, or one scalar for all lanes."""
        if name in self._values or name not in self._loop.defined:
            return self._values.get(name) or self._outer(name)
        if name in self._loop.carried:
            return "poison"  # no partial of a sum reads it
        return self._joined([self.scalar(name, lane) for lane in range(WIDTH)], "i1")

    def run_of(self, access: Instruction) -> str:
        """The first lane's address, as an integer. The others must follow on from it."""
        out, places = self._out, [self.scalar(address_of(access), lane) for lane in range(WIDTH)]
        for lane, place in enumerate(places):
            wanted = out.value(f"getelementptr double, ptr {places[0]}, i64 {lane}")
            out.leave_if(out.value(f"icmp ne ptr {place}, {wanted}"), self._fallback)
        return out.value(f"ptrtoint ptr {places[0]} to i64")

    def compute(self, scattered: bool) -> None:
        """Emit the loads and the arithmetic. `scattered` lets loaded nodes be in any order."""
        out = self._out
        for i in self._loop.others:
            name = str(i.result)
            if i.opcode in ("load", "sitofp", "uitofp"):
                texts = [i.substituted(lambda x, k=k: self.scalar(x, k)) for k in range(WIDTH)]  # type: ignore[misc]
                each = [out.value(text) for text in texts]
                is_load = i.opcode == "load"
                self._values[name] = (
                    self._open(name, each, scattered) if is_load else self._joined(each)
                )
            elif i.opcode == "br":
                self._branch(i, self.value, self.leave_if)
            elif i.opcode != "store" and name not in self._loop.carried:
                self._values[name] = self._widened(i.substituted(self.value))

    def add_up(self, phi: Instruction, total: str) -> str:
        """The carried sum after these iterations, rounded as the plain loop rounds it."""
        loop = self._loop
        for lane, own in enumerate(self._scalars):
            own[str(phi.result)] = total
            for i in (x for x in loop.others if x.result in loop.carried):
                text = i.substituted(lambda x, k=lane: self.scalar(x, k))  # type: ignore[misc]
                own[str(i.result)] = self._out.value(text)
            total = own[loop.following(phi)]
        return total

    def leave_if(self, truths: str, target: str) -> None:
        """If it holds in any lane."""
        self._out.leave_if(self._any(truths), target)

    def wide(self, name: str, kind: str = "double") -> str:
        return name if name in self._vectors else self._marked(self._out.spread(name, kind, WIDTH))

    def counted_from(self, first: str) -> str:
        return self._out.value(f"add {INTEGERS} {self.wide(first, 'i64')}, {_STEPS}")

    def _branch(
        self, br: Instruction, value: Callable[[str], str], leave: Callable[[str, str], None]
    ) -> None:
        if match := re.match(r"br i1 ([^ ,]+), label ([^ ,]+)", br.text):
            condition = value(match[1])
            if match[2] in self._loop.labels:
                negate = self._widened if condition in self._vectors else self._out.value
                condition = negate(f"xor i1 {condition}, true")
            leave(condition, self._fallback)

    def _any(self, truths: str) -> str:
        out = self._out
        # A lane past an error, or of memory that was never written, may be poison.
        truths = out.value(f"freeze {TRUTHS} {self.wide(truths, 'i1')}")
        return out.value(
            f"icmp ne i{WIDTH} {out.value(f'bitcast {TRUTHS} {truths} to i{WIDTH}')}, 0"
        )

    def _compared(self, predicate: str, left: str, right: str) -> str:
        return self._any(self._vector(f"icmp {predicate} {INTEGERS} {left}, {right}"))

    def _open(self, name: str, words: list[str], scattered: bool) -> str:
        """The values of those words."""
        out, plain, irregular, done = self._out, *(self._out.fresh() for _ in range(3))
        joined, first, count = self._joined(words), out.offset(words[0]), out.get(Field.NODES)
        bits = out.value(
            f"freeze {INTEGERS} {out.value(f'bitcast {DOUBLES} {joined} to {INTEGERS}')}"
        )
        nodes = out.value(f"sub {INTEGERS} {bits}, {self.wide('%tag', 'i64')}")
        values, counts = out.get(Field.VALUES), self.wide(count, "i64")
        out.leave_if(out.value(f"icmp uge i64 {first}, {count}"), plain, rarely=False)
        out.assume_node(first)
        last = out.value(f"add i64 {first}, {WIDTH - 1}")
        out.leave_if(out.value(f"icmp uge i64 {last}, {count}"), irregular)
        out.leave_if(self._compared("ne", nodes, self.counted_from(first)), irregular, rarely=False)
        arrivals = [(out.load_at(values, first, "double", WIDTH), nodes, first, out.block)]
        out.do(f"br label {done}")
        out.begin(irregular)
        if scattered:
            out.leave_if(self._compared("uge", nodes, counts), self._fallback)
            each = [out.load_at(values, out.offset(word), "double") for word in words]
            arrivals.append((self._joined(each), nodes, "-1", out.block))
        out.do(f"br label {done if scattered else self._fallback}")
        out.begin(plain)
        out.leave_if(self._compared("ult", nodes, counts), self._fallback)
        arrivals.append((joined, "zeroinitializer", "0", out.block))
        out.go_on(done)
        value, nodes, first = (
            out.value(f"phi {kind} " + ", ".join(f"[{x[part]}, {x[-1]}]" for x in arrivals))
            for part, kind in enumerate((DOUBLES, INTEGERS, "i64"))
        )
        self.opened[name] = Opened(nodes, first)
        return self._marked(value)

    def _widened(self, text: str) -> str:
        """Emit a scalar instruction for all lanes."""
        if match := _LOGIC.fullmatch(text):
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
        if callee.startswith(_CHEAP_CALLS):
            return self._vector(
                f"call {DOUBLES} @{callee.replace('.f64', f'.v{WIDTH}f64')}({typed})"
            )
        if callee:
            lanes = [[f"double {self._lane(x, k)}" for x in operands] for k in range(WIDTH)]
            calls = [f"call double @{callee}({', '.join(arguments)})" for arguments in lanes]
            return self._joined([self._out.value(call) for call in calls])
        if i.opcode == "select":
            condition = self.wide(i.condition.removeprefix("i1 "), "i1")
            return self._vector(f"select {TRUTHS} {condition}, {typed}")
        return self._vector(f"{i.opcode} {DOUBLES} {', '.join(operands)}")

    def _lane(self, vector: str, lane: int) -> str:
        return self._out.value(f"extractelement {DOUBLES} {vector}, i64 {lane}")

    def _joined(self, each: list[str], kind: str = "double") -> str:
        vector = "poison"
        for lane, x in enumerate(each):
            vector = self._vector(
                f"insertelement <{WIDTH} x {kind}> {vector}, {kind} {x}, i64 {lane}"
            )
        return vector

    def _vector(self, text: str) -> str:
        return self._marked(self._out.value(text))

    def _marked(self, vector: str) -> str:
        self._vectors.add(vector)
        return vector
