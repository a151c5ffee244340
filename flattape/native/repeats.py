"""Linear loops over arrays, such as stencils, whose nodes repeat the last one's edges.

A node that has the partials of the one before it, and operands that are each one node further on,
gets no edges at all. Only a compiled gradient's own sweep reads a tape in that way, so only it sets
the header's `REPEATS`.
"""

import ast
from collections.abc import Callable, Iterator

from flattape.native.expressions import Expressions
from flattape.native.inner_loops import Loop, innermost_loops, is_pure
from flattape.native.ir import Function
from flattape.native.nodes import Tree
from flattape.native.writer import TwinWriter
from flattape.tape.storage import Field

_MOST_LEAVES = 12


class Repeats:
    """Keeps, for each leaf of a loop's only tree, how far behind the last node its own node lay."""

    def __init__(self, out: TwinWriter, tree: Tree, loop: Loop) -> None:
        self._out, self.root, self.entrance = out, tree.root, loop.entrance
        defined = loop.instructions().keys()
        self._lags = {x: f"{tree.root}.lag{i}" for i, x in enumerate(tree.leaves) if x in defined}
        self._unchanging = [leaf for leaf in tree.leaves if leaf not in defined]

    def allocate(self) -> None:
        self._out.do(*(f"{slot} = alloca i64" for slot in self._lags.values()))

    def begin(self, node_of: Callable[[str], str]) -> None:
        """Before the loop. No lag is negative, so a mask of ones rules out all repeats."""
        out = self._out
        out.do(*(f"store i64 -1, ptr {slot}" for slot in self._lags.values()))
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
        out.count_node_without_edges()
        out.do(f"br label {target}")
        out.begin(anew)
        for slot, lag in lags.items():
            out.do(f"store i64 {out.value(f'or i64 {lag}, {self.root}.ban')}, ptr {slot}")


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
