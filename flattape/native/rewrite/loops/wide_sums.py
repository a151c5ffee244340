"""Writes the start of a running sum's quick copy, which takes several terms at a time.

That part appends the terms' edges leaf by leaf, and keeps a vector of slopes for each seed. The
scalar quick copy goes on from wherever it stops.
"""

from collections.abc import Callable
from typing import NamedTuple

from flattape.native.analysis.straight_loops import StraightLoop
from flattape.native.analysis.tie_tests import TieTests
from flattape.native.llvm.writer import TwinWriter
from flattape.native.rewrite import nodes
from flattape.native.rewrite.loops.pure_loops import PureLoop
from flattape.native.rewrite.loops.vector_body import DOUBLES, WIDTH, VectorBody
from flattape.native.rewrite.loops.wide_loads import WideLoads
from flattape.tape.storage import Field

_FLAGS = ("has_terms", "has_ended")


class Progress(NamedTuple):
    """Names the IR values that say how far the vectors got, for the scalar copy to go on from."""

    phis: dict[str, str]
    cursor: str
    slopes: dict[str, str]  # of the terms so far, in each seed
    has_terms: str
    has_ended: str


class WideSum:
    """Writes the loop that adds `WIDTH` terms at a time to the phi `total`."""

    def __init__(
        self, loop: PureLoop, out: TwinWriter, ties: TieTests, tree: nodes.Tree, total: str
    ) -> None:
        self._loop, self._out, self._tree, self.total = loop, out, tree, total
        carried = [total, *(x for x in tree.steps if total in tree.leaves_below[x])]
        self._straight = StraightLoop(loop.loop, loop.expressions, ties, carried)
        self._seeds = [x for x in tree.leaves if x in loop.seeds]
        self._streamed = [x for x in loop.defined if x in loop.streamed and x in tree.leaves]
        # The way out at the loop's end, if all that it needs is the sum.
        ends = [x for x in loop.exits if x[0] == self._straight.latch and self._straight.counter()]
        needed = {x for end in ends for x in loop.exits[end].values() if x in loop.defined}
        self.end = ends[0] if ends and needed <= {tree.root} else None

    @classmethod
    def of(cls, loop: PureLoop, out: TwinWriter, ties: TieTests) -> "WideSum | None":
        """Return the writer for a loop, or None unless it is one running sum that fits vectors."""
        if len(loop.trees) != 1 or len(loop.sum) != 2 or loop.defined.keys() & {*loop.seeds}:
            return None
        (tree,) = loop.trees.values()
        found = cls(loop, out, ties, tree, *loop.sum - {tree.root})
        return found if found._straight.is_fit else None

    def write(
        self, value: Callable[[str], str], node: Callable[[str], str], start: str, limit: str
    ) -> Progress:
        """Emit the vector loop, whose edges begin at `start` and must end by `limit`."""
        out, straight, before = self._out, self._straight, self._out.basic_block
        llvm_types = {str(i.result): i.type for i in straight.phis}
        firsts = {
            str(i.result): value(i.operands[i.sources.index(self._loop.entrance)])
            for i in straight.phis
        }
        llvm_types |= (
            dict.fromkeys(self._seeds, DOUBLES) | {"cursor": "i64"} | dict.fromkeys(_FLAGS, "i1")
        )
        firsts |= dict.fromkeys(self._seeds, "zeroinitializer")
        firsts |= {"cursor": start} | dict.fromkeys(_FLAGS, "false")
        now, header, done = {x: out.fresh() for x in llvm_types}, out.fresh(), out.fresh()
        out.go_on(header)
        place = len(out.lines)
        then = self._terms(VectorBody(straight, out, value, done), now, node, limit, done)
        out.lines[place:place] = [
            f"{now[x]} = phi {llvm_type} [{firsts[x]}, {before}], [{then[x]}, {out.basic_block}]"
            for x, llvm_type in llvm_types.items()
        ]
        out.do(f"br label {header}")
        out.begin(done)
        reduce = f"call reassoc double @llvm.vector.reduce.fadd.v{WIDTH}f64(double -0.0, {DOUBLES}"
        slopes = {x: out.value(f"{reduce} {now[x]})") for x in self._seeds}
        phis = {str(i.result): now[str(i.result)] for i in straight.phis}
        return Progress(phis, now["cursor"], slopes, now["has_terms"], now["has_ended"])

    def _terms(
        self,
        body: VectorBody,
        now: dict[str, str],
        node: Callable[[str], str],
        limit: str,
        done: str,
    ) -> dict[str, str]:
        """Emit one round of terms from the phis' values `now`, and return their next values."""
        out, cursor = self._out, now["cursor"]
        out.leave_if(now["has_ended"], done)
        then = body.count({x: now[x] for x in now if x in self._loop.defined}, bool(self.end))
        end = out.value(f"add i64 {cursor}, {WIDTH * len(self._streamed)}")
        out.leave_if(out.value(f"icmp sgt i64 {end}, {limit}"), done)
        body.test_in_order_at_page_end()
        loads = WideLoads(body, out, done)
        body.compute(loads.values_of)
        adjoints = nodes.Adjoints(self._tree, body, body.value, on_nan=done)
        adjoints.compute_shared()
        for leaf in self._streamed:
            before, onward = out.basic_block, out.fresh()
            out.leave_if(loads.is_passive[leaf], onward, rarely=False)
            partials = body.wide(adjoints.of_leaf(leaf))
            out.store_index_at(out.get(Field.EXPR_INDEX), cursor, loads.nodes[leaf], WIDTH)
            out.store_at(out.get(Field.PARTIAL), cursor, "double", partials, WIDTH)
            following, wrote = out.value(f"add i64 {cursor}, {WIDTH}"), out.basic_block
            out.go_on(onward)
            cursor = out.value(f"phi i64 [{following}, {wrote}], [{cursor}, {before}]")
        for seed in self._seeds:
            before, onward = out.basic_block, out.fresh()
            if self._tree.is_costly(seed):
                out.leave_if(out.value(f"icmp eq i64 {node(seed)}, 0"), onward, rarely=False)
            partials = body.wide(adjoints.of_leaf(seed, checks=False))
            then[seed], added = (
                out.value(f"fadd {DOUBLES} {now[seed]}, {partials}"),
                out.basic_block,
            )
            out.go_on(onward)
            if self._tree.is_costly(seed):
                choices = f"[{then[seed]}, {added}], [{now[seed]}, {before}]"
                then[seed] = out.value(f"phi {DOUBLES} {choices}")
        total = body.add_up(self._loop.defined[self.total], now[self.total])
        return then | {
            self.total: total,
            "cursor": cursor,
            "has_terms": "true",
            "has_ended": body.has_ended,
        }
