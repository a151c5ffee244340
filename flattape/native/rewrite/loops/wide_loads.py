"""Loads and opens a word for each vector element. The words must be all active or all passive.

The words may lie anywhere. Mostly their nodes are spaced alike, so one node gives all four.
"""

from typing import NamedTuple

from flattape.native.llvm.ir import Instruction
from flattape.native.llvm.writer import TwinWriter
from flattape.native.rewrite.loops.vector_body import DOUBLES, INTEGERS, WIDTH, VectorBody
from flattape.tape.storage import Field

_IN_A_RUN = [str(element) for element in range(WIDTH)]


class _Opened(NamedTuple):
    """Holds what one way of opening a vector of words gives, and the basic block where it ends."""

    values: str
    nodes: str
    is_passive: str
    basic_block: str


class WideLoads:
    """Writes a vector body's loads, and keeps the `nodes` of each and whether it `is_passive`."""

    def __init__(self, body: VectorBody, out: TwinWriter, fallback: str) -> None:
        self._body, self._out, self._fallback = body, out, fallback
        self.nodes: dict[str, str] = {}
        self.is_passive: dict[str, str] = {}

    def values_of(self, load: Instruction) -> str:
        """Emit a load for all vector elements, open its words, and return their values."""
        body, out, name = self._body, self._out, str(load.result)
        apart, done = out.fresh(), out.fresh()
        words = out.value(f"load {DOUBLES}, ptr {body.run_of(load, apart)}, align 1")
        ways = self._open(words, _IN_A_RUN, done)
        out.begin(apart)
        addresses = [out.value(f"ptrtoint ptr {x} to i64") for x in body.places(load)]
        distances = [out.value(f"sub i64 {x}, {addresses[0]}") for x in addresses]
        words = body.joined([body.for_element(load, element) for element in range(WIDTH)])
        ways += self._open(words, [out.value(f"ashr i64 {x}, 3") for x in distances], done)
        out.begin(done)
        values, self.nodes[name], self.is_passive[name] = (
            out.value(
                f"phi {llvm_type} " + ", ".join(f"[{way[i]}, {way.basic_block}]" for way in ways)
            )
            for i, llvm_type in enumerate((DOUBLES, INTEGERS, "i1"))
        )
        return values

    def _open(self, words: str, steps: list[str], done: str) -> list[_Opened]:
        """Emit the ways to open `words`, which all end at `done`, and return what each gives.

        `steps` are the distances of the words' addresses from the first one's, counted in words.
        """
        body, out, count = self._body, self._out, self._out.get(Field.NODES)
        plain, scattered, bits = out.fresh(), out.fresh(), body.bits(words)
        nodes, ways = body.integers("sub", bits, "%tag"), []

        def finish(values: str, is_passive: str = "false") -> None:
            ways.append(_Opened(values, nodes, is_passive, out.basic_block))
            out.do(f"br label {done}")

        each = [out.value(f"extractelement {INTEGERS} {nodes}, i64 {k}") for k in range(WIDTH)]
        out.leave_if(out.value(f"icmp uge i64 {each[0]}, {count}"), plain, rarely=False)
        guess = body.integers("add", body.first_in_all(nodes), body.joined(steps, "i64"))
        body.leave_if(body.integers("icmp ne", nodes, guess), scattered, rarely=False)
        finish(self._values_from(each[0], steps))
        out.begin(scattered)
        body.leave_if(body.integers("icmp uge", nodes, count), self._fallback)
        finish(self._gathered(each))
        out.begin(plain)
        body.leave_unless_plain(bits, self._fallback)
        finish(words, is_passive="true")
        return ways

    def _values_from(self, first: str, steps: list[str]) -> str:
        """Emit the load of the values at the nodes `first + steps`, falling back unless they exist.

        Only the outermost two nodes are tested, and LLVM mostly knows which they are.
        """
        out = self._out
        for extreme in ("smin", "smax"):
            node = out.value(f"add i64 {first}, {out.extreme(extreme, steps)}")
            out.leave_if(out.value(f"icmp uge i64 {node}, {out.get(Field.NODES)}"), self._fallback)
        if steps == _IN_A_RUN:
            return out.load_at(out.get(Field.VALUES), first, "double", WIDTH)
        return self._gathered([out.value(f"add i64 {first}, {step}") for step in steps])

    def _gathered(self, nodes: list[str]) -> str:
        values = self._out.get(Field.VALUES)
        return self._body.joined([self._out.load_at(values, x, "double") for x in nodes])
