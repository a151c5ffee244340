"""Records one expression tree as one node, by reverse mode over the tree at compile time.

The tree's active leaves become the node's edges. Work that serves a single edge is done only if
that leaf turns out to be active. Where zero times infinity could arise, a NaN partial sends the
node to a cold function that writes its edges again, letting zero win.
"""

import ast
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

from flattape.native.analysis.expressions import Expressions
from flattape.native.llvm.ir import constant, symbol
from flattape.native.llvm.writer import TwinWriter, Writer
from flattape.ops.llvm_printer import LlvmPrinter, literal
from flattape.ops.table import BY_NAME
from flattape.tape.storage import Field

CAREFUL = "ft.careful."
Factor = float | str  # known at compile time, or an IR value


class Tree:
    """Holds the active steps below one root, and the leaves that become its node's edges."""

    def __init__(self, expressions: Expressions, root: str, active: set[str] | None = None) -> None:
        self.root, active = root, expressions.active if active is None else active
        self.steps = {x: expressions.steps[x] for x in expressions.trees[root] if x in active}
        # For each step or leaf: the steps that use it, with the partials of those uses.
        self.uses: dict[str, list[tuple[str, ast.expr]]] = {}
        for name, step in self.steps.items():
            for operand, partial in zip(step.operands, step.op.trees, strict=True):
                if partial and operand in active:
                    self.uses.setdefault(operand, []).append((name, partial))
        self.leaves = [name for name in self.uses if name not in self.steps]
        self.leaves_below = {name: {name} for name in self.leaves}
        for name in [*self.leaves, *reversed(self.steps)]:
            for user, _ in self.uses.get(name, ()):
                self.leaves_below.setdefault(user, set()).update(self.leaves_below[name])

    def adds_to(self, leaf: str) -> bool:
        """Say whether the root is `leaf` plus something that does not depend on `leaf`."""
        while leaf != self.root:
            if len(self.uses[leaf]) != 1:
                return False
            leaf, partial = self.uses[leaf][0]
            if not (isinstance(partial, ast.Constant) and partial.value == 1.0):
                return False
        return True

    def is_costly(self, leaf: str) -> bool:
        """Say whether the work that serves only `leaf` has a call, a power or a division."""
        own = [name for name in self.uses if self.leaves_below[name] == {leaf}]
        parts = [x for name in own for _, partial in self.uses[name] for x in ast.walk(partial)]
        return any(isinstance(part, ast.Call | ast.Div | ast.Pow) for part in parts)

    def inputs(self) -> list[str]:
        """Return all the values that the tree reads, passive ones too."""
        used = [x for step in self.steps.values() for x in step.instruction.uses()]
        return [name for name in dict.fromkeys(used) if name not in self.steps]


class Emitter(Protocol):
    """Writes the arithmetic and the branches of `Adjoints`, for scalars or for vectors."""

    printer: LlvmPrinter

    def leave_if(self, condition: str, target: str, /) -> None: ...


class Adjoints:
    """Emits the derivatives of a tree's root in its steps and leaves, on demand."""

    def __init__(
        self, tree: Tree, out: Emitter, value: Callable[[str], str], on_nan: str | None
    ) -> None:
        self._tree, self._out, self._value = tree, out, value
        self._known: dict[str, Factor] = {tree.root: 1.0}
        self._on_nan = on_nan  # where to go if zero times infinity may have spoilt a leaf
        self._unchecked: set[str] = set()
        self.has_checks = False

    def compute_shared(self, checks: bool = True) -> None:
        """Emit the adjoints of the steps that several leaves need. Call this before `of_leaf`."""
        for name in self._tree.steps:
            if len(self._tree.leaves_below[name]) > 1:
                self._compute(name)
                operands = self._tree.steps[name].operands
                is_linear = checks and self._tree.steps[name].op.name in ("add", "subtract")
                if is_linear and all(self._tree.leaves_below.get(x) == {x} for x in operands):
                    self._check(name)  # one test serves both leaves of a sum or a difference

    def of_leaf(self, leaf: str, checks: bool = True) -> str:
        """Emit the root's partial in `leaf`. With `checks`, a NaN there goes to `on_nan`."""
        for name in (*self._tree.steps, leaf):
            if self._tree.leaves_below[name] == {leaf}:
                self._compute(name)
        if checks:
            self._check(leaf)
        return _ir(self._known[leaf])

    def _check(self, name: str) -> None:
        if self._on_nan and name in self._unchecked:
            adjoint = _ir(self._known[name])
            self._out.leave_if(self._out.printer.compare("uno", adjoint, adjoint), self._on_nan)
            self._unchecked.remove(name)
            self.has_checks = True

    def _compute(self, name: str) -> None:
        for user, partial in self._tree.uses.get(name, ()):
            above, slope = self._known[user], self._partial(user, partial)
            if user in self._unchecked or not (is_ordinary(above) or is_ordinary(slope)):
                self._unchecked.add(name)
            term = self._product(above, slope)
            self._known[name] = self._sum(self._known[name], term) if name in self._known else term

    def _partial(self, user: str, partial: ast.expr) -> Factor:
        if isinstance(partial, ast.Constant) and isinstance(partial.value, float):
            return partial.value
        step = self._tree.steps[user]
        names = dict(zip(step.op.operands, map(self._value, step.operands), strict=True))
        slope = self._out.printer.expression(partial, names | {"out": self._value(user)})
        return slope if (number := constant(slope)) is None else number

    def _product(self, a: Factor, b: Factor) -> Factor:
        if a == 1.0 or b == 1.0:
            return b if a == 1.0 else a
        if is_ordinary(a) and is_ordinary(b):
            return float(a) * float(b)
        op = BY_NAME["multiply" if self._on_nan else "chain"]
        return self._out.printer.apply(op, [_ir(a), _ir(b)])

    def _sum(self, a: Factor, b: Factor) -> Factor:
        if isinstance(a, float) and isinstance(b, float):
            return a + b
        return self._out.printer.apply(BY_NAME["add"], [_ir(a), _ir(b)])


def is_ordinary(factor: Factor) -> bool:
    """Say whether a factor is a finite constant other than zero, and so cannot make a new NaN."""
    return isinstance(factor, float) and 0.0 < abs(factor) < math.inf


def _ir(factor: Factor) -> str:
    return literal(factor) if isinstance(factor, float) else factor


def write_edges(
    out: Writer,
    leaves: list[str],
    adjoints: Adjoints,
    node_of: Callable[[str], str],
    place: tuple[str, str, str],
) -> str:
    """Emit an edge for each active leaf, and return the cursor after them.

    `place` holds the addresses of `expr_index` and `partial`, and the cursor to start from.
    """
    expr_index, partials, edge = place
    for leaf in leaves:
        before, done = out.basic_block, out.fresh()
        out.leave_if(out.value(f"icmp eq i64 {node_of(leaf)}, 0"), done, rarely=False)
        partial = adjoints.of_leaf(leaf)
        out.store_index_at(expr_index, edge, node_of(leaf))
        out.store_at(partials, edge, "double", partial)
        following, wrote = out.value(f"add i64 {edge}, 1"), out.basic_block
        out.go_on(done)
        edge = out.value(f"phi i64 [{following}, {wrote}], [{edge}, {before}]")
    return edge


def record(
    out: TwinWriter,
    tree: Tree,
    value: Callable[[str], str],
    node_of: Callable[[str], str],
    careful_name: str,
    shortcut: Callable[[Callable[[str], str], str], None] | None,
    is_needed: str,
) -> str:
    """Emit code that defines the root's node, and return the text of its cold function, or "".

    The node is 0 unless `is_needed` holds at run time. `shortcut` may emit a jump to the label that
    it is given, past the edges.
    """
    any_node = "0"
    for leaf in tree.leaves:
        any_node = out.value(f"or i64 {any_node}, {node_of(leaf)}")
    before, redo, finish, done = out.basic_block, out.fresh(), out.fresh(), out.fresh()
    any_node = out.value(f"select i1 {is_needed}, i64 {any_node}, i64 0")
    out.leave_if(out.value(f"icmp eq i64 {any_node}, 0"), done, rarely=False)
    out.make_room(len(tree.leaves))
    if shortcut:
        shortcut(node_of, finish)
    place = out.get(Field.EXPR_INDEX), out.get(Field.PARTIAL), out.get(Field.EDGES)
    adjoints = Adjoints(tree, out, value, on_nan=redo)
    adjoints.compute_shared()
    out.set(Field.EDGES, write_edges(out, tree.leaves, adjoints, node_of, place))

    careful = ""
    if adjoints.has_checks:
        careful = _careful_function(careful_name, tree, Writer(out.index_bytes))
        arguments = [f"ptr {place[0]}", f"ptr {place[1]}", f"i64 {place[2]}"]
        arguments += [f"double {value(name)}" for name in tree.inputs()]
        arguments += [f"i64 {node_of(leaf)}" for leaf in tree.leaves]
        out.do(f"br label {finish}")
        out.begin(redo)
        out.set(Field.EDGES, out.value(f"call i64 {symbol(careful_name)}({', '.join(arguments)})"))

    out.go_on(finish)
    node = out.close_node(value(tree.root))
    out.go_on(done)
    out.do(f"{node_of(tree.root)} = phi i64 [{node}, {finish}], [0, {before}]")
    return careful


def record_by_call(
    out: TwinWriter,
    tree: Tree,
    value: Callable[[str], str],
    node_of: Callable[[str], str],
    prefix: str,
    is_needed: str,
) -> str:
    """Emit the partials and one call that defines the root's node, and return the callee's text.

    All trees with as many leaves share that callee, whose name starts with `prefix`.
    """
    adjoints = Adjoints(tree, out, value, on_nan=None)
    adjoints.compute_shared()
    arguments, name = (
        ["ptr %H", f"double {value(tree.root)}"],
        symbol(f"{prefix}{len(tree.leaves)}"),
    )
    for leaf in tree.leaves:
        node = out.value(f"select i1 {is_needed}, i64 {node_of(leaf)}, i64 0")
        arguments += [f"i64 {node}", f"double {adjoints.of_leaf(leaf)}"]
    out.do(f"{node_of(tree.root)} = call i64 {name}({', '.join(arguments)})")
    out.leave_if(out.value(f"icmp slt i64 {node_of(tree.root)}, 0"), "%abort")
    return _appending_function(name, len(tree.leaves), out.index_bytes, out.make_room_name)


@lru_cache(maxsize=64)
def _appending_function(name: str, count: int, index_bytes: int, make_room_name: str) -> str:
    """Return a function that appends a node, given its value and `count` nodes with partials.

    It returns that node, or 0 if the given ones are all passive, or -1 if it has to give up.
    """
    out, any_node, parameters = (
        TwinWriter(index_bytes, make_room_name),
        "0",
        "ptr %H, double %value",
    )
    out.enter()
    for k in range(count):
        any_node = out.value(f"or i64 {any_node}, %node{k}")
        parameters += f", i64 %node{k}, double %partial{k}"
    out.leave_if(out.value(f"icmp eq i64 {any_node}, 0"), "%passive", rarely=False)
    out.make_room(count)
    edge = out.get(Field.EDGES)
    for k in range(count):  # a passive node's edge is overwritten
        out.store_index_at(out.get(Field.EXPR_INDEX), edge, f"%node{k}")
        out.store_at(out.get(Field.PARTIAL), edge, "double", f"%partial{k}")
        is_active = out.value(f"zext i1 {out.value(f'icmp ne i64 %node{k}, 0')} to i64")
        edge = out.value(f"add i64 {edge}, {is_active}")
    out.set(Field.EDGES, edge)
    node = out.close_node("%value")
    out.publish()
    ends = [f"ret i64 {node}", "passive:", "ret i64 0", "abort:", "ret i64 -1", "}"]
    return "\n".join([f"define internal i64 {name}({parameters}) noinline {{", *out.lines, *ends])


def _careful_function(name: str, tree: Tree, out: Writer) -> str:
    """Return the text of the cold function that writes a tree's edges with zero winning.

    The function works the tree's values out again, so that the hot path need not keep them.
    """
    parameters = ["ptr %expr_index", "ptr %partial", "i64 %edge"]
    parameters += [f"double {name}" for name in tree.inputs()]
    parameters += [f"i64 {leaf}.node" for leaf in tree.leaves]
    out.begin("%entry")
    out.do(*(f"{x} = {step.instruction.text}" for x, step in reversed(tree.steps.items())))
    adjoints = Adjoints(tree, out, lambda x: x, on_nan=None)
    adjoints.compute_shared()
    place = "%expr_index", "%partial", "%edge"
    out.do(f"ret i64 {write_edges(out, tree.leaves, adjoints, lambda x: f'{x}.node', place)}")
    header = f"define internal i64 {symbol(name)}({', '.join(parameters)}) cold noinline {{"
    return "\n".join([header, *out.lines, "}"])
