"""Records one expression tree as one node, by reverse mode over the tree at compile time.

The tree's active leaves become the node's edges. Work that serves a single edge is done only if
that leaf turns out to be active. A product of slopes is spoilt by zero times infinity, or by
leaving float64's range. So where a partial is NaN, or something is so large that it could bring a
product back into range, a cold function gives each step a node, and leaves products to the sweep.
"""

import ast
import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Protocol

from flattape.native.analysis.expressions import Expressions, Step
from flattape.native.llvm.ir import constant, symbol
from flattape.native.llvm.writer import TwinWriter, Writer
from flattape.ops.llvm_printer import LlvmPrinter, literal
from flattape.ops.op import parse
from flattape.ops.quotients import splits
from flattape.ops.table import BY_NAME
from flattape.tape.storage import Field
from flattape_kernels.cpu.scaled_sweeps import LARGE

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
        self,
        tree: Tree,
        out: Emitter,
        value: Callable[[str], str],
        on_nan: str | None,
        is_thorough: bool = False,
    ) -> None:
        """Test all the factors if `is_thorough`. Most quick copies can afford only denominators."""
        self._tree, self._out, self._value, self._is_thorough = tree, out, value, is_thorough
        self._known: dict[str, Factor] = {tree.root: 1.0}
        self._on_nan = on_nan  # where to go if a product may have spoilt a leaf
        # For each adjoint that is such a product: the factors that could amplify an underflow.
        self._unchecked: dict[str, list[str]] = {}
        self.has_checks = self._has_quotient = False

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
        """Emit the root's partial in `leaf`, and a branch to `on_nan` if it may be spoilt.

        Without `checks`, the caller notices a partial that is not finite.
        """
        for name in (*self._tree.steps, leaf):
            if self._tree.leaves_below[name] == {leaf}:
                self._compute(name)
        self._check(leaf, checks)
        return _ir(self._known[leaf])

    def _check(self, name: str, with_adjoint: bool = True) -> None:
        """Emit one test that nothing is NaN or `LARGE`, of all that could spoil or amplify."""
        if not (self._on_nan and name in self._unchecked):
            return
        printer, tested = self._out.printer, self._unchecked.pop(name)
        adjoint = _ir(self._known[name])
        if with_adjoint and not (tested or self._is_thorough or self._has_quotient):
            self._out.leave_if(printer.compare("uno", adjoint, adjoint), self._on_nan)
            return
        tested += [adjoint] * with_adjoint + [self._value(name)] * self._is_thorough
        if sizes := [printer.apply(BY_NAME["absolute"], [x]) for x in dict.fromkeys(tested)]:
            total = reduce(lambda a, b: printer.apply(BY_NAME["add"], [a, b]), sizes)
            self._out.leave_if(printer.compare("ugt", total, literal(LARGE)), self._on_nan)
            self.has_checks = True

    def _compute(self, name: str) -> None:
        for user, partial in self._tree.uses.get(name, ()):
            above, slope = self._known[user], self._partial(user, partial)
            is_product = not (_is_moderate(above) or _is_moderate(slope))
            tested = self._denominators(user, partial)
            self._has_quotient |= tested is not None
            if is_product or tested is not None or user in self._unchecked:
                tested = [*self._unchecked.get(user, ()), *(tested or ())]
                if _is_large(slope) or (
                    self._is_thorough and user in self._unchecked and not _is_moderate(slope)
                ):
                    tested.append(_ir(slope))
                # Without repeats, which would double at each step that is used twice.
                self._unchecked[name] = [*dict.fromkeys([*self._unchecked.get(name, ()), *tested])]
            term = self._product(above, slope)
            self._known[name] = self._sum(self._known[name], term) if name in self._known else term

    def _denominators(self, user: str, partial: ast.expr) -> list[str] | None:
        """Return the values whose size could make a partial underflow.

        Return None if it is no quotient, or has a moderate divisor, and so cannot overflow either.
        """
        step = self._tree.steps[user]
        position, divisor = step.op.trees.index(partial), constant(step.operands[-1]) or 0.0
        if position not in step.op.quotients or (
            step.op.name == "divide" and _is_moderate(divisor)
        ):
            return None
        is_fixed = isinstance(parse(step.op.quotients[position][0]), ast.Constant)
        return [] if is_fixed else [self._value(step.operands[position])]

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


def _is_moderate(factor: Factor) -> bool:
    """Say whether a factor is a constant that moves a product only a little way in the range."""
    return isinstance(factor, float) and 1e-20 < abs(factor) < 1e20


def _is_large(factor: Factor) -> bool:
    return isinstance(factor, float) and LARGE < abs(factor) < math.inf


def _ir(factor: Factor) -> str:
    return literal(factor) if isinstance(factor, float) else factor


class Shortcut(Protocol):
    """Lets a node do without edges, by repeating those of the node before."""

    def leave_if_repeated(self, node_of: Callable[[str], str], target: str, /) -> None: ...
    def forget(self) -> None: ...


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
    shortcut: Shortcut | None,
    is_needed: str,
) -> list[str]:
    """Emit code that defines the root's node, and return the texts of its cold functions.

    The node is 0 unless `is_needed` holds at run time.
    """
    any_node = "0"
    for leaf in tree.leaves:
        any_node = out.value(f"or i64 {any_node}, {node_of(leaf)}")
    before, redo, finish, done = out.basic_block, out.fresh(), out.fresh(), out.fresh()
    any_node = out.value(f"select i1 {is_needed}, i64 {any_node}, i64 0")
    out.leave_if(out.value(f"icmp eq i64 {any_node}, 0"), done, rarely=False)
    out.make_room(len(tree.leaves))
    if shortcut:
        shortcut.leave_if_repeated(node_of, finish)
    place = out.get(Field.EXPR_INDEX), out.get(Field.PARTIAL), out.get(Field.EDGES)
    adjoints = Adjoints(tree, out, value, on_nan=redo, is_thorough=True)
    adjoints.compute_shared()
    out.set(Field.EDGES, write_edges(out, tree.leaves, adjoints, node_of, place))

    out.go_on(finish)
    arrivals = f"[{out.close_node(value(tree.root))}, {finish}], [0, {before}]"
    careful = []
    if adjoints.has_checks:
        out.do(f"br label {done}")
        out.begin(redo)
        if shortcut:
            shortcut.forget()
        careful = _careful_function(
            careful_name, tree, TwinWriter(out.index_bytes, out.make_room_name)
        )
        arguments = ["ptr %H", *(f"double {value(name)}" for name in tree.inputs())]
        arguments += [f"i64 {node_of(leaf)}" for leaf in tree.leaves]
        out.publish()
        node = out.value(f"call i64 {symbol(careful_name)}({', '.join(arguments)})")
        out.abort_on_fault()
        out.reload()
        arrivals += f", [{node}, {out.basic_block}]"
    out.go_on(done)
    out.do(f"{node_of(tree.root)} = phi i64 {arrivals}")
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


def _careful_function(name: str, tree: Tree, out: TwinWriter) -> list[str]:
    """Return the texts of the cold function that gives each step a node, and of its callees.

    It returns the root's node, or -1 if it has to give up. It works the tree's values out again,
    so that the hot path need not keep them.
    """
    callees, node_of = [], {leaf: f"{leaf}.node" for leaf in tree.leaves}

    def append(value: str, edges: list[tuple[str, str]]) -> str:
        callee = symbol(f"{out.make_room_name}.append{len(edges)}")
        callees.append(_appending_function(callee, len(edges), out.index_bytes, out.make_room_name))
        arguments = "".join(f", i64 {node}, double {partial}" for node, partial in edges)
        node = out.value(f"call i64 {callee}(ptr %H, double {value}{arguments})")
        out.leave_if(out.value(f"icmp slt i64 {node}, 0"), "%abort")
        return node

    def edge(step: Step, position: int, partial: ast.expr) -> tuple[str, str]:
        operand, printer = step.operands[position], out.printer
        names = dict(zip(step.op.operands, step.operands, strict=True))
        names["out"] = str(step.instruction.result)
        node, slope = node_of[operand], printer.expression(partial, names)
        if not (split := splits(step.op).get(position)):
            return node, slope
        is_needed = printer.expression(split.is_needed, names)
        *leading, last = (printer.expression(factor, names) for factor in split.factors)
        chain = out.value(f"select i1 {is_needed}, i64 {node}, i64 0")
        for factor in leading:
            chain = append(operand, [(chain, factor)])
        return (
            out.value(f"select i1 {is_needed}, i64 {chain}, i64 {node}"),
            out.value(f"select i1 {is_needed}, double {last}, double {slope}"),
        )

    out.begin("%entry")
    for result, step in reversed(tree.steps.items()):
        out.do(f"{result} = {step.instruction.text}")
        pairs = enumerate(zip(step.operands, step.op.trees, strict=True))
        edges = [edge(step, i, partial) for i, (x, partial) in pairs if partial and x in node_of]
        node_of[result] = append(result, edges)
    parameters = ["ptr %H", *(f"double {x}" for x in tree.inputs())]
    parameters += [f"i64 {node_of[leaf]}" for leaf in tree.leaves]
    header = f"define internal i64 {symbol(name)}({', '.join(parameters)}) cold noinline {{"
    ends = [f"ret i64 {node_of[tree.root]}", "abort:", "ret i64 -1", "}"]
    return ["\n".join([header, *out.lines, *ends]), *callees]
