"""Loading a word for each lane, and opening them: they must be all active or all passive.

The words may lie anywhere. Mostly their nodes are spaced alike, so one node gives all four.
"""

from typing import NamedTuple

from flattape.native.llvm.ir import Instruction
from flattape.native.llvm.writer import TwinWriter
from flattape.native.rewrite.loops.vector_body import DOUBLES, INTEGERS, WIDTH, VectorBody
from flattape.tape.storage import Field

_IN_A_RUN = [str(lane) for lane in range(WIDTH)]


class _Opened(NamedTuple):
    values: str
    nodes: str
    is_passive: str
    block: str


class WideLoads:
    def __init__(self, lanes: VectorBody, out: TwinWriter, fallback: str) -> None:
        self._lanes, self._out, self._fallback = lanes, out, fallback
        self.nodes: dict[str, str] = {}
        self.is_passive: dict[str, str] = {}

    def values_of(self, load: Instruction) -> str:
        lanes, out, name = self._lanes, self._out, str(load.result)
        apart, done = out.fresh(), out.fresh()
        words = out.value(f"load {DOUBLES}, ptr {lanes.run_of(load, apart)}, align 1")
        ways = self._open(words, _IN_A_RUN, done)
        out.begin(apart)
        addresses = [out.value(f"ptrtoint ptr {x} to i64") for x in lanes.places(load)]
        spans = [out.value(f"sub i64 {x}, {addresses[0]}") for x in addresses]
        words = lanes.joined([lanes.in_lane(load, lane) for lane in range(WIDTH)])
        ways += self._open(words, [out.value(f"ashr i64 {x}, 3") for x in spans], done)
        out.begin(done)
        values, self.nodes[name], self.is_passive[name] = (
            out.value(f"phi {kind} " + ", ".join(f"[{way[i]}, {way.block}]" for way in ways))
            for i, kind in enumerate((DOUBLES, INTEGERS, "i1"))
        )
        return values

    def _open(self, words: str, steps: list[str], done: str) -> list[_Opened]:
        """Each way to `done`. `steps` are the words' distances from the first lane's."""
        lanes, out, count = self._lanes, self._out, self._out.get(Field.NODES)
        plain, scattered, bits = out.fresh(), out.fresh(), lanes.bits(words)
        nodes, ways = lanes.integers("sub", bits, "%tag"), []

        def finish(values: str, is_passive: str = "false") -> None:
            ways.append(_Opened(values, nodes, is_passive, out.block))
            out.do(f"br label {done}")

        each = [out.value(f"extractelement {INTEGERS} {nodes}, i64 {k}") for k in range(WIDTH)]
        out.leave_if(out.value(f"icmp uge i64 {each[0]}, {count}"), plain, rarely=False)
        guess = lanes.integers("add", lanes.first_in_all(nodes), lanes.joined(steps, "i64"))
        lanes.leave_if(lanes.integers("icmp ne", nodes, guess), scattered, rarely=False)
        finish(self._values_from(each[0], steps))
        out.begin(scattered)
        lanes.leave_if(lanes.integers("icmp uge", nodes, count), self._fallback)
        finish(self._gathered(each))
        out.begin(plain)
        lanes.leave_unless_plain(bits, self._fallback)
        finish(words, is_passive="true")
        return ways

    def _values_from(self, first: str, steps: list[str]) -> str:
        """Falls back unless the outermost two nodes exist. LLVM mostly knows which they are."""
        out = self._out
        for extreme in ("smin", "smax"):
            furthest = "0"
            for step in steps:
                furthest = out.value(f"call i64 @llvm.{extreme}.i64(i64 {furthest}, i64 {step})")
            node = out.value(f"add i64 {first}, {furthest}")
            out.leave_if(out.value(f"icmp uge i64 {node}, {out.get(Field.NODES)}"), self._fallback)
        if steps == _IN_A_RUN:
            return out.load_at(out.get(Field.VALUES), first, "double", WIDTH)
        return self._gathered([out.value(f"add i64 {first}, {step}") for step in steps])

    def _gathered(self, nodes: list[str]) -> str:
        values = self._out.get(Field.VALUES)
        return self._lanes.joined([self._out.load_at(values, x, "double") for x in nodes])
