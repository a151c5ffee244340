"""Records linear loops over arrays, such as stencils, whose nodes repeat the last one's edges.

A node that has the partials of the one before it, and operands that are each one node further on,
gets no edges at all. Consecutive ones share a row of the segment table. The header's `MAY_REPEAT`
says whether the tape's readers allow that.
"""

import ast
from collections.abc import Callable, Iterator

from flattape.native.analysis.expressions import Expressions
from flattape.native.analysis.inner_loops import Loop, innermost_loops, is_pure
from flattape.native.analysis.straight_loops import StraightLoop
from flattape.native.analysis.tie_tests import TieTests
from flattape.native.llvm.ir import Function, Instruction
from flattape.native.llvm.writer import Arrival, TwinWriter
from flattape.native.rewrite.loops.vector_body import DOUBLES, INTEGERS, WIDTH, VectorBody
from flattape.native.rewrite.nodes import Tree
from flattape.tape.storage import Field
from flattape_kernels.cpu.segments import REPEAT

_MOST_LEAVES = 12


class Repeats:
    """Writes the code that lets a loop's only tree repeat the edges of the node before.

    That code keeps each leaf's *lag*: how far behind the last node the leaf's own node lay.
    """

    def __init__(
        self, out: TwinWriter, tree: Tree, loop: Loop, expressions: Expressions, ties: TieTests
    ) -> None:
        self._out, self.root, self.entrance = out, tree.root, loop.entrance
        defined = loop.instructions().keys()
        self._lags = {x: f"{tree.root}.lag{i}" for i, x in enumerate(tree.leaves) if x in defined}
        self._unchanging = [leaf for leaf in tree.leaves if leaf not in defined]
        self._straight = StraightLoop(loop, expressions, ties)
        self.header, self._is_warm = self._straight.header, f"{tree.root}.has_repeated"
        self._onward, self._handles = f"{self.header}.onward", f"{tree.root}.handles"
        self._stop = f"{tree.root}.stop"  # the address of the open segment's stop, or null
        self._is_wide = self._straight.is_fit and _is_elementwise(self._straight, tree)

    def allocate(self) -> None:
        """Emit the loop's cells, which belong in the twin's first basic block."""
        self._out.do(*(f"{cell} = alloca i64" for cell in self._lags.values()))
        self._out.do(f"{self._stop} = alloca ptr")
        self._out.do(f"{self._is_warm} = alloca i1", f"{self._handles} = alloca {INTEGERS}")

    def begin(self, node_of: Callable[[str], str]) -> None:
        """Emit the reset of the lags that comes before the loop.

        Repeats are banned without `MAY_REPEAT`, or if an unchanging leaf is active. No lag is
        negative, so a mask of ones rules them all out.
        """
        out = self._out
        self.forget()
        obstacles = out.value(f"xor i64 {out.read_header(Field.MAY_REPEAT)}, 1")
        for leaf in self._unchanging:
            obstacles = out.value(f"or i64 {obstacles}, {node_of(leaf)}")
        out.do(f"{self.root}.ban = sext i1 {out.value(f'icmp ne i64 {obstacles}, 0')} to i64")

    def forget(self) -> None:
        """Emit code that keeps the next node from repeating the last."""
        self._out.do(*(f"store i64 -1, ptr {cell}" for cell in self._lags.values()))
        self._out.do(f"store i1 false, ptr {self._is_warm}", f"store ptr null, ptr {self._stop}")

    def leave_if_repeated(self, node_of: Callable[[str], str], target: str) -> None:
        """Emit a jump to `target`, past the edges, for a node whose lags are the last node's."""
        out, differs, repeated, node = self._out, "0", self._out.fresh(), self._out.get(Field.NODES)
        lags = {}
        for leaf, cell in self._lags.items():
            is_active = out.value(f"icmp ne i64 {node_of(leaf)}, 0")
            behind = out.value(f"sub i64 {node}, {node_of(leaf)}")
            lags[cell] = out.value(f"select i1 {is_active}, i64 {behind}, i64 0")
            change = out.value(f"xor i64 {lags[cell]}, {out.value(f'load i64, ptr {cell}')}")
            differs = out.value(f"or i64 {differs}, {change}")
        anew = out.fresh()
        out.do(f"br i1 {out.value(f'icmp eq i64 {differs}, 0')}, label {repeated}, label {anew}")
        out.begin(repeated)
        self._join_segment(anew)
        out.count_nodes_without_edges()
        is_warm = "true"
        for lag in lags.values():  # the operands of all vector elements must exist already
            is_far = out.value(f"icmp uge i64 {out.value(f'sub i64 {lag}, 1')}, {WIDTH - 1}")
            is_warm = out.value(f"and i1 {is_warm}, {is_far}")
        out.do(f"store i1 {is_warm}, ptr {self._is_warm}")
        if self._is_wide:
            # The next nodes' handles: adding to them is quicker than making them anew.
            handle = out.spread(out.value(f"add i64 {node}, %tag"), "i64", WIDTH)
            steps = ", ".join(f"i64 {element + 1}" for element in range(WIDTH))
            handles = out.value(f"add {INTEGERS} {handle}, <{steps}>")
            out.do(f"store {INTEGERS} {handles}, ptr {self._handles}")
        out.do(f"br label {target}")
        out.begin(anew)
        out.do(f"store ptr null, ptr {self._stop}")
        for cell, lag in lags.items():
            out.do(f"store i64 {out.value(f'or i64 {lag}, {self.root}.ban')}, ptr {cell}")

    def _join_segment(self, if_full: str) -> None:
        """Have a row of the segment table cover the next node."""
        out, is_open = self._out, self._out.fresh()
        stop, closed = out.value(f"load ptr, ptr {self._stop}"), out.fresh()
        out.leave_if(out.value(f"icmp eq ptr {stop}, null"), closed)
        out.do(f"br label {is_open}")
        out.begin(closed)
        out.do(f"store ptr {out.begin_segment(REPEAT, if_full)}, ptr {self._stop}")
        out.go_on(is_open)
        self._end_segment_at(out.value(f"add i64 {out.get(Field.NODES)}, 1"))

    def _end_segment_at(self, stop: str) -> None:
        self._out.do(f"store i64 {stop}, ptr {self._out.value(f'load ptr, ptr {self._stop}')}")

    def arrivals(self, phi: Instruction) -> list[Arrival]:
        """Return the further choice that a phi of the header has after a step in vectors."""
        is_own = self._is_wide and phi in self._straight.phis
        return [Arrival(self._onward, f"{phi.result}.onward", "0")] if is_own else []

    def repeat_in_vectors(self, value: Callable[[str], str]) -> None:
        """Emit code that tries several iterations at once, as soon as a node has repeated.

        The code belongs right after the header's phis.
        """
        if not self._is_wide:
            return
        out, loop, singly, tried = self._out, self._straight, self._out.fresh(), self._out.fresh()
        out.do(f"br i1 {out.value(f'load i1, ptr {self._is_warm}')}, label {tried}, label {singly}")
        cooled = out.fresh()
        out.begin(tried)
        body = VectorBody(loop, out, value, cooled)
        onward = body.count({str(phi.result): str(phi.result) for phi in loop.phis})
        out.leave_unless_room(WIDTH, cooled)
        if loop.up_to_late_tests():  # all loads come first, and follow on from the last iteration's
            body.leave_at_page_end([i for i in loop.wide if i.opcode == "load"], cooled, behind=1)
        target = body.run_of(next(i for i in loop.wide if i.opcode == "store"), cooled)
        handles = body.marked(out.value(f"load {INTEGERS}, ptr {self._handles}"))
        values = self._leaves(body, target, handles, cooled)
        body.compute(lambda load: values[str(load.result)])
        out.count_nodes_without_edges(WIDTH)
        out.close_node(body.value(self.root), WIDTH)
        out.do(f"store {INTEGERS} {handles}, ptr {target}, align 1")
        following = body.integers("add", handles, str(WIDTH))
        out.do(f"store {INTEGERS} {following}, ptr {self._handles}")
        out.go_on(self._onward)
        for phi in loop.phis:
            out.do(f"{phi.result}.onward = freeze {phi.type} {onward[str(phi.result)]}")
        out.do(f"br label {self.header}")
        out.begin(cooled)  # the vectors always end here, and so need not keep the row up to date
        self._end_segment_at(out.get(Field.NODES))
        out.go_on(singly)
        out.do(f"store i1 false, ptr {self._is_warm}")

    def _leaves(self, body: VectorBody, target: str, handles: str, singly: str) -> dict[str, str]:
        """Emit the loads of the leaves, and return their values as vectors.

        The code goes to `singly` unless each lag is the last iteration's in every vector element.
        """
        out, values, nearest = self._out, {}, "-1"
        changes = body.marked("zeroinitializer")
        for load in (i for i in self._straight.wide if i.opcode == "load"):
            source, plain, done = body.run_of(load, singly), out.fresh(), out.fresh()
            writes, reads = (out.value(f"ptrtoint ptr {x} to i64") for x in (target, source))
            ahead = out.value(f"sub i64 {out.value(f'sub i64 {writes}, {reads}')}, 1")
            nearest = out.value(f"call i64 @llvm.umin.i64(i64 {nearest}, i64 {ahead})")
            words = out.value(f"load {DOUBLES}, ptr {source}, align 1")
            lag = out.value(f"load i64, ptr {self._lags[str(load.result)]}")
            bits = body.bits(words)
            out.leave_if(out.value(f"icmp eq i64 {lag}, 0"), plain)
            change = body.integers("xor", body.integers("sub", handles, bits), lag)
            changed = body.integers("or", changes, change)
            # These nodes exist whatever the words are: a warm lag is at least WIDTH.
            first = out.value(f"sub i64 {out.get(Field.NODES)}, {lag}")
            behind, active = (
                out.load_at(out.get(Field.VALUES), first, "double", WIDTH),
                out.basic_block,
            )
            out.do(f"br label {done}")
            out.begin(plain)
            body.leave_unless_plain(bits, singly)
            passive = out.basic_block
            out.go_on(done)
            values[str(load.result)] = out.value(
                f"phi {DOUBLES} [{behind}, {active}], [{words}, {passive}]"
            )
            changes = out.value(f"phi {INTEGERS} [{changed}, {active}], [{changes}, {passive}]")
            body.marked(changes)
        # No vector element may read what an earlier one writes.
        out.leave_if(out.value(f"icmp ult i64 {nearest}, {8 * WIDTH - 1}"), singly)
        body.leave_if(body.integers("icmp ne", changes, "0"), singly)
        return values


def _is_elementwise(loop: StraightLoop, tree: Tree) -> bool:
    """Say whether the loop loads only the tree's leaves, and then stores only its root."""
    accesses = [i for i in loop.body if i.opcode in ("load", "store")]
    is_last = bool(accesses) and accesses[-1].text.startswith(f"store double {tree.root},")
    return is_last and all(i.result in tree.leaves for i in accesses[:-1])


def linear_loops(function: Function, expressions: Expressions) -> Iterator[tuple[Tree, Loop]]:
    """Yield each innermost loop whose only tree is linear in what it loads, with that tree."""
    for loop in innermost_loops(function, expressions):
        defined = loop.instructions()
        roots = defined.keys() & expressions.trees.keys()
        others = [i for x in loop.basic_blocks for i in x.instructions if i.opcode != "store"]
        gathers = any(i.opcode == "load" and i.type in ("i32", "i64") for i in others)
        if len(roots) == 1 and not gathers and all(is_pure(i, expressions) for i in others):
            tree = Tree(expressions, roots.pop())
            if len(tree.leaves) <= _MOST_LEAVES and _is_linear(tree, set(defined)):
                yield tree, loop


def _is_linear(tree: Tree, changing: set[str]) -> bool:
    """Say whether the tree has changing leaves, and their partials read only unchanging values."""
    leaves = changing.intersection(tree.leaves)
    for name in (x for x in tree.uses if tree.leaves_below[x] & leaves):
        for user, partial in tree.uses[name]:
            step = tree.steps[user]
            values = dict(zip(step.op.operands, step.operands, strict=True)) | {"out": user}
            names = [x.id for x in ast.walk(partial) if isinstance(x, ast.Name)]
            if not changing.isdisjoint(map(values.get, names)):
                return False
    return bool(leaves)
