"""Linear loops over arrays, such as stencils, whose nodes repeat the last one's edges.

A node that has the partials of the one before it, and operands that are each one node further on,
gets no edges at all. Only a compiled gradient's own sweep reads a tape in that way, so only it sets
the header's `REPEATS`.
"""

import ast
from collections.abc import Callable, Iterator

from flattape.native.expressions import Expressions
from flattape.native.inner_loops import Loop, innermost_loops, is_pure
from flattape.native.ir import Function, Instruction
from flattape.native.lanes import DOUBLES, INTEGERS, WIDTH, Lanes
from flattape.native.nodes import Tree
from flattape.native.straight_loops import StraightLoop
from flattape.native.writer import Arrival, TwinWriter
from flattape.tape.storage import Field

_MOST_LEAVES = 12


class Repeats:
    """Keeps, for each leaf of a loop's only tree, how far behind the last node its own node lay."""

    def __init__(self, out: TwinWriter, tree: Tree, loop: Loop, expressions: Expressions) -> None:
        self._out, self.root, self.entrance = out, tree.root, loop.entrance
        defined = loop.instructions().keys()
        self._lags = {x: f"{tree.root}.lag{i}" for i, x in enumerate(tree.leaves) if x in defined}
        self._unchanging = [leaf for leaf in tree.leaves if leaf not in defined]
        self._straight = StraightLoop(loop, expressions)
        self.header, self._is_warm = self._straight.header, f"{tree.root}.has_repeated"
        self._onward = f"{self.header}.onward"
        self._is_wide = self._straight.is_fit and _is_elementwise(self._straight, tree)

    def allocate(self) -> None:
        self._out.do(*(f"{slot} = alloca i64" for slot in self._lags.values()))
        self._out.do(f"{self._is_warm} = alloca i1")

    def begin(self, node_of: Callable[[str], str]) -> None:
        """Before the loop. No lag is negative, so a mask of ones rules out all repeats."""
        out = self._out
        out.do(*(f"store i64 -1, ptr {slot}" for slot in self._lags.values()))
        out.do(f"store i1 false, ptr {self._is_warm}")
        obstacles = out.value(f"xor i64 {out.read_header(Field.REPEATS)}, 1")
        for leaf in self._unchanging:
            obstacles = out.value(f"or i64 {obstacles}, {node_of(leaf)}")
        out.do(f"{self.root}.ban = sext i1 {out.value(f'icmp ne i64 {obstacles}, 0')} to i64")

    def leave_if_repeated(self, node_of: Callable[[str], str], target: str) -> None:
        out, differs, repeated, node = self._out, "0", self._out.fresh(), self._out.get(Field.NODES)
        lags = {}
        for leaf, slot in self._lags.items():
            is_active = out.value(f"icmp ne i64 {node_of(leaf)}, 0")
            behind = out.value(f"sub i64 {node}, {node_of(leaf)}")
            lags[slot] = out.value(f"select i1 {is_active}, i64 {behind}, i64 0")
            change = out.value(f"xor i64 {lags[slot]}, {out.value(f'load i64, ptr {slot}')}")
            differs = out.value(f"or i64 {differs}, {change}")
        anew = out.fresh()
        out.do(f"br i1 {out.value(f'icmp eq i64 {differs}, 0')}, label {repeated}, label {anew}")
        out.begin(repeated)
        out.count_nodes_without_edges()
        is_warm = "true"
        for lag in lags.values():  # the operands of all lanes must exist already
            is_far = out.value(f"icmp uge i64 {out.value(f'sub i64 {lag}, 1')}, {WIDTH - 1}")
            is_warm = out.value(f"and i1 {is_warm}, {is_far}")
        out.do(f"store i1 {is_warm}, ptr {self._is_warm}")
        out.do(f"br label {target}")
        out.begin(anew)
        for slot, lag in lags.items():
            out.do(f"store i64 {out.value(f'or i64 {lag}, {self.root}.ban')}, ptr {slot}")

    def arrivals(self, phi: Instruction) -> list[Arrival]:
        is_own = self._is_wide and phi in self._straight.phis
        return [Arrival(self._onward, f"{phi.result}.onward", "0")] if is_own else []

    def repeat_in_lanes(self, value: Callable[[str], str]) -> None:
        """After the header's phis: once a node has repeated, try several iterations at once."""
        if not self._is_wide:
            return
        out, loop, singly, tried = self._out, self._straight, self._out.fresh(), self._out.fresh()
        out.do(f"br i1 {out.value(f'load i1, ptr {self._is_warm}')}, label {tried}, label {singly}")
        out.begin(tried)
        lanes, node = Lanes(loop, out, value, singly), out.get(Field.NODES)
        onward = lanes.count({str(phi.result): str(phi.result) for phi in loop.phis})
        out.leave_unless_room(WIDTH, singly)
        target = lanes.run_of(next(i for i in loop.wide if i.opcode == "store"), singly)
        lanes.compute(lambda load: self._values_behind(lanes, load, target, singly))
        out.count_nodes_without_edges(WIDTH)
        out.close_node(lanes.value(self.root), WIDTH)
        handles = out.value(
            f"add {INTEGERS} {lanes.counted_from(node)}, {lanes.wide('%tag', 'i64')}"
        )
        out.do(f"store {INTEGERS} {handles}, ptr {target}, align 1")
        out.go_on(self._onward)
        for phi in loop.phis:
            out.do(f"{phi.result}.onward = freeze {phi.type} {onward[str(phi.result)]}")
        out.do(f"br label {self.header}")
        out.begin(singly)
        out.do(f"store i1 false, ptr {self._is_warm}")

    def _values_behind(self, lanes: Lanes, load: Instruction, target: str, singly: str) -> str:
        """Those of a leaf, whose lag must be the last iteration's in every lane."""
        out, plain, done = self._out, self._out.fresh(), self._out.fresh()
        source, node = lanes.run_of(load, singly), out.get(Field.NODES)
        writes, reads = (out.value(f"ptrtoint ptr {x} to i64") for x in (target, source))
        ahead = out.value(f"sub i64 {out.value(f'sub i64 {writes}, {reads}')}, 1")
        # No lane may read what an earlier one writes.
        out.leave_if(out.value(f"icmp ult i64 {ahead}, {8 * WIDTH - 1}"), singly)
        words = out.value(f"load {DOUBLES}, ptr {source}, align 1")
        nodes, lag = (
            lanes.offsets(words),
            out.value(f"load i64, ptr {self._lags[str(load.result)]}"),
        )
        out.leave_if(out.value(f"icmp eq i64 {lag}, 0"), plain, rarely=False)
        wanted = out.value(f"sub {INTEGERS} {lanes.counted_from(node)}, {lanes.wide(lag, 'i64')}")
        lanes.leave_if(lanes.compared("ne", nodes, lanes.marked(wanted)), singly)
        first = out.value(f"sub i64 {node}, {lag}")
        values, looked = out.load_at(out.get(Field.VALUES), first, "double", WIDTH), out.block
        out.do(f"br label {done}")
        out.begin(plain)
        lanes.leave_if(lanes.compared("ult", nodes, node), singly)
        choices = f"[{values}, {looked}], [{words}, {out.block}]"
        out.go_on(done)
        return out.value(f"phi {DOUBLES} {choices}")


def _is_elementwise(loop: StraightLoop, tree: Tree) -> bool:
    """Whether it reads the tree's leaves alone, and then writes its root alone."""
    accesses = [i for i in loop.body if i.opcode in ("load", "store")]
    is_last = bool(accesses) and accesses[-1].text.startswith(f"store double {tree.root},")
    return is_last and all(i.result in tree.leaves for i in accesses[:-1])


def linear_loops(function: Function, expressions: Expressions) -> Iterator[tuple[Tree, Loop]]:
    for loop in innermost_loops(function, expressions):
        defined = loop.instructions()
        roots = defined.keys() & expressions.trees.keys()
        others = [i for block in loop.blocks for i in block.instructions if i.opcode != "store"]
        gathers = any(i.opcode == "load" and i.type in ("i32", "i64") for i in others)
        if len(roots) == 1 and not gathers and all(is_pure(i, expressions) for i in others):
            tree = Tree(expressions, roots.pop())
            if len(tree.leaves) <= _MOST_LEAVES and _is_linear(tree, set(defined)):
                yield tree, loop


def _is_linear(tree: Tree, changing: set[str]) -> bool:
    """Whether it has changing leaves, whose partials are made of values that do not change."""
    leaves = changing.intersection(tree.leaves)
    for name in (x for x in tree.uses if tree.leaves_below[x] & leaves):
        for user, partial in tree.uses[name]:
            step = tree.steps[user]
            values = dict(zip(step.op.operands, step.operands, strict=True)) | {"out": user}
            names = [x.id for x in ast.walk(partial) if isinstance(x, ast.Name)]
            if not changing.isdisjoint(map(values.get, names)):
                return False
    return bool(leaves)
