"""Cuts a long function, such as generated code, into pieces that are functions of their own.

A twin has several basic blocks for each node, and LLVM's time and memory grow with their number
times that of the living values. In pieces they grow linearly. A piece has one way in, and returns
the number of the next. Values pass between pieces as words, in a *frame* on the stack. Loops that
are not long themselves stay whole.
"""

from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import count

from numba.core.controlflow import Loop

from flattape.native.analysis.expressions import graph_of
from flattape.native.llvm import ir
from flattape.native.llvm.ir import BasicBlock, Function, Instruction, Module

PIECE = "ft.piece."
_LONG, _FULL = 1000, 250  # doubles that a function and a piece compute
_RESULT, _RETURN = "%result", "%return"
_numbers = count()  # pieces of several modules can meet in one


def split(module: Module) -> Module:
    """Return the module with its long functions in pieces."""
    functions: dict[str, Function] = {}
    for function in module.functions.values():
        is_long = _weight(function.instructions()) > _LONG and _can_split(function)
        functions |= _Pieces(function).functions() if is_long else {function.name: function}
    return Module(module.preamble, functions)


def _weight(instructions: list[Instruction]) -> int:
    return sum(i.type == "double" for i in instructions)


def _can_split(function: Function) -> bool:
    """Say whether all the types are known, and all the function's stack is there from its start."""
    first, *others = function.basic_blocks
    later = [i for x in others for i in x.instructions]
    later += [i for i in first.instructions if not ir.is_fixed_alloca(i)]
    return all(i.opcode != "alloca" and (not i.result or ir.result_type(i)) for i in later)


class _Pieces:
    """Assigns one function's basic blocks to pieces, which go by the labels of their first ones."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._allocas = list(filter(ir.is_fixed_alloca, function.basic_blocks[0].instructions))
        loops = _short_loops(function)
        self._whole = {loop.header: loop.body | loop.exits for loop in loops}
        self._blocks = _in_short_blocks(function, {x for loop in loops for x in loop.body})
        self._piece_of = self._assign()
        self._types = {x.name: x.type for x in function.parameters}
        self._types |= {i.result: ir.result_type(i) for i in function.instructions() if i.result}
        self._types[_RESULT] = function.return_type
        self._offsets: dict[str, int] = {}
        self._frame_bytes = 0
        self._fresh = (f"%p{number}" for number in count())

    def _assign(self) -> dict[str, str]:
        """Put each basic block in the piece of all its predecessors, or have it start a new one."""
        graph = graph_of(replace(self._function, basic_blocks=list(self._blocks.values())))
        before = {x: sorted(source for source, _ in graph.predecessors(x)) for x in self._blocks}
        back = graph._back_edges
        forward = {x: [y for y in sources if (y, x) not in back] for x, sources in before.items()}
        piece_of, weights = dict[str, str](), defaultdict[str, int](int)
        for label in TopologicalSorter(forward).static_order():
            if label not in piece_of:
                members = self._whole.get(label, {label})
                sources = forward[label] if label in self._whole else before[label]
                piece, *others = {piece_of.get(x) for x in sources} or {None}
                if (
                    piece is None
                    or others
                    or (weights[piece] >= _FULL and label not in self._whole)
                ):
                    piece = label
                for member in members:
                    piece_of[member] = piece
                    weights[piece] += _weight(self._blocks[member].instructions)
        return piece_of

    def functions(self) -> dict[str, Function]:
        """Return the pieces, and under the function's own name what calls them in turn."""
        pieces = defaultdict(list)
        for label, basic_block in self._blocks.items():
            pieces[self._piece_of[label]].append(basic_block)
        inputs = {first: self._inputs(first, own) for first, own in pieces.items()}
        shared = {name for names in inputs.values() for name in names}
        numbers = {label: number for number, label in enumerate([*pieces, _RETURN])}
        texts, calls = [], []
        for first, own in pieces.items():
            lines, targets = self._piece(first, own, inputs[first], shared, numbers)
            name = ir.symbol(f"{PIECE}{next(_numbers)}")
            texts += [f"define internal i32 {name}(ptr %frame) noinline {{", *lines, "}"]
            cases = " ".join(f"i32 {numbers[x]}, label {x}" for x in targets[1:])
            calls += [f"{first[1:]}:", f"{first}.next = call i32 {name}(ptr %frame)"]
            switch = f"switch i32 {first}.next, label {targets[0]} [ {cases} ]" if targets else ""
            calls.append(switch or "unreachable")
        function = self._function
        found = ir.parse("\n".join([*texts, *self._caller(calls, shared), ""])).functions
        # The original stays whole, for whatever takes its address.
        return found | {function.name: replace(found[function.name], source=function.source)}

    def _caller(self, calls: list[str], shared: set[str]) -> list[str]:
        """Return the lines of the function that fills the frame and makes these calls."""
        function, llvm_type = self._function, self._function.return_type
        given = [x.name for x in function.parameters] + [str(i.result) for i in self._allocas]
        start = [line for x in given if x in shared for line in self._store(x, x)]
        end = (
            ["ret void"]
            if llvm_type == "void"
            else [*self._load(_RESULT), f"ret {llvm_type} {_RESULT}"]
        )
        parameters = ", ".join(map(str, function.parameters))
        return [
            f"define {llvm_type} {ir.symbol(function.name)}({parameters}) {{",
            "start:",
            *(f"{i.result} = {i.text}" for i in self._allocas),
            f"%frame = alloca [{self._frame_bytes} x i8], align 8",
            *start,
            f"br label {function.basic_blocks[0].label}",
            *calls,
            f"{_RETURN[1:]}:",
            *end,
            "}",
        ]

    def _phis(self, label: str) -> list[Instruction]:
        return [i for i in self._blocks[label].instructions if i.opcode == "phi"]

    def _leaves_for(self, basic_block: BasicBlock) -> list[str]:
        """Return the pieces to which a basic block may branch."""
        return [x for x in dict.fromkeys(basic_block.successors()) if self._piece_of[x] == x]

    def _arrivals(self, source: str, target: str) -> dict[str, str]:
        """Return what each phi of `target` gets from `source`."""
        return {str(i.result): i.operands[i.sources.index(source)] for i in self._phis(target)}

    def _inputs(self, first: str, own: list[BasicBlock]) -> list[str]:
        """Return the values that a piece loads from the frame, its first phis among them."""
        body = [
            i for x in own for i in x.instructions if not (x.label == first and i.opcode == "phi")
        ]
        used = [name for i in body for name in i.uses()]
        used += [
            value
            for basic_block in own
            for target in self._leaves_for(basic_block)
            for value in self._arrivals(basic_block.label, target).values()
        ]
        defined = {i.result for i in body}
        return [x for x in dict.fromkeys(used) if x in self._types and x not in defined]

    def _piece(
        self,
        first: str,
        own: list[BasicBlock],
        inputs: list[str],
        shared: set[str],
        numbers: dict[str, int],
    ) -> tuple[list[str], list[str]]:
        """Return the lines of a piece's body, and the pieces that may follow it."""
        lines, targets = ["start:", *(x for name in inputs for x in self._load(name))], []
        lines.append(f"br label {first}")
        for basic_block in own:
            label, phis, (*body, last) = (
                basic_block.label,
                self._phis(basic_block.label),
                basic_block.instructions,
            )
            lines.append(f"{label[1:]}:")
            for group in [[] if label == first else phis, *([i] for i in body[len(phis) :])]:
                lines += [f"{i.result} = {i.text}" if i.result else i.text for i in group]
                lines += [
                    x for i in group if i.result in shared for x in self._store(i.result, i.result)
                ]
            if last.opcode == "ret":
                value = last.text.removeprefix(f"ret {self._function.return_type}").strip()
                lines += [
                    *(self._store(_RESULT, value) if value else ()),
                    f"ret i32 {numbers[_RETURN]}",
                ]
                targets.append(_RETURN)
                continue
            ways_out = {target: next(self._fresh) for target in self._leaves_for(basic_block)}
            lines.append(last.substituted(lambda x, ways_out=ways_out: ways_out.get(x, x)))  # type: ignore[misc]
            for target, way_out in ways_out.items():
                lines.append(f"{way_out[1:]}:")
                for phi, value in self._arrivals(label, target).items():
                    lines += self._store(phi, value)
                lines.append(f"ret i32 {numbers[target]}")
            targets += ways_out
        return lines, list(dict.fromkeys(targets))

    def _place(self, name: str) -> tuple[str, str]:
        """Return a pointer to a value's place in the frame, and the line that defines it."""
        if name not in self._offsets:
            self._offsets[name] = self._frame_bytes
            self._frame_bytes += ir.most_bytes(self._types[name])
        pointer = next(self._fresh)
        return pointer, f"{pointer} = getelementptr i8, ptr %frame, i64 {self._offsets[name]}"

    def _load(self, name: str) -> list[str]:
        pointer, line = self._place(name)
        return [line, f"{name} = load {self._types[name]}, ptr {pointer}, align 8"]

    def _store(self, name: str, value: str) -> list[str]:
        pointer, line = self._place(name)
        return [line, f"store {self._types[name]} {value}, ptr {pointer}, align 8"]


def _short_loops(function: Function) -> list[Loop]:
    """Return the loops that stay whole. Each keeps its exits, whose phis hold its results."""
    graph, found = graph_of(function), []
    weights = {x.label: _weight(x.instructions) for x in function.basic_blocks}
    for loop in graph.loops().values():
        sources = [x for label in loop.body | loop.exits for x, _ in graph.predecessors(label)]
        has_one_way_in = sum(x not in loop.body for x in sources) == 1
        if has_one_way_in and sum(weights[x] for x in loop.body) <= _LONG:
            found.append(loop)
    return found


def _in_short_blocks(function: Function, in_loops: set[str]) -> dict[str, BasicBlock]:
    """Return a function's basic blocks by label, cut after their phis and wherever they are long.

    Those `in_loops` are not cut. What concerns the function's stack is left out.
    """
    found, ends = [], {}
    for basic_block in function.basic_blocks:
        parts = [BasicBlock(basic_block.label, [])]
        for i in basic_block.instructions:
            if i.opcode == "alloca" or (i.callee or "").startswith("llvm.lifetime"):
                continue
            follows_phis = len(parts) == 1 and i.opcode != "phi"
            is_cut = follows_phis or len(parts[-1].instructions) >= _FULL // 4
            if is_cut and i.opcode != "phi" and basic_block.label not in in_loops:
                label = f"{basic_block.label}.{len(parts)}"
                parts[-1].instructions.append(ir.parse_instruction(f"br label {label}"))
                parts.append(BasicBlock(label, []))
            parts[-1].instructions.append(i)
        found += parts
        ends[basic_block.label] = parts[-1].label
    for basic_block in found:
        basic_block.instructions = [
            ir.parse_instruction(f"{i.result} = {i.substituted(lambda x: ends.get(x, x))}")
            if i.opcode == "phi"
            else i
            for i in basic_block.instructions
        ]
    return {basic_block.label: basic_block for basic_block in found}
