"""Rewrites the functions of a module into recording twins.

A twin takes the address of a tape's header as a further first argument. In its registers a double
that may be active is a value and a node, 0 if passive; in memory and across calls it is a word.
The rewrite's output is fit to be optimised and rewritten again, for the level outside.
"""

from itertools import count

from flattape.native.analysis.expressions import Expressions, is_choice, reads_values
from flattape.native.analysis.refcounts import is_counting, only_borrows
from flattape.native.analysis.tie_tests import TieTests
from flattape.native.llvm import faults
from flattape.native.llvm.ir import (
    Function,
    Instruction,
    Module,
    is_fixed_alloca,
    symbol,
    with_callee,
)
from flattape.native.llvm.markers import (
    CHECK,
    HEADER,
    INDIRECT,
    INSPECT,
    LINE,
    NOTE,
    OUTER,
    REFUSE,
    REJECT,
    REQUEST,
    SIZE,
)
from flattape.native.llvm.writer import (
    Arrival,
    CompactWriter,
    TwinWriter,
    end_of,
    make_room_function,
)
from flattape.native.rewrite import allocations, nodes, stack_checks
from flattape.native.rewrite.loops.pure_loops import VECTOR, pure_loops
from flattape.native.rewrite.loops.register_slopes import QuickLoop
from flattape.native.rewrite.loops.repeats import Repeats, linear_loops
from flattape.native.rewrite.noticing import Noticing, Sites
from flattape.native.rewrite.pieces import PIECE
from flattape.native.runtime import ledgers
from flattape.ops.llvm_printer import ARITHMETIC
from flattape.tape.storage import Field

_NEED_HEADER = {REJECT, LINE, REQUEST, HEADER, INDIRECT, SIZE}
_MOST_OPTIMISED = 40  # pieces; beyond that, optimising them would take most of the compile time
_rewrites = count()  # twins of several rewrites can meet in one module


def rewrite(
    module: Module,
    entry: str,
    index_bytes: int,
    salt: str | None,
    is_last: bool,
    cls: "type[Body] | None" = None,
) -> tuple[str, str]:
    """Return the module's text with twins of `entry` and its callees, and the entry twin's name.

    `salt` is for `Sites`. `is_last` says that no rewrite for an outer level follows. `cls` writes
    each twin, if given.
    """
    callees = {
        name: {i.callee for i in function.instructions() if i.callee}
        for name, function in module.functions.items()
    }
    recursive = stack_checks.may_recurse(callees) if is_last else set()
    allocating = {name for name in callees if is_last and callees[name] & allocations.CALLS}
    twinned = _needing_twins(module, callees, recursive | allocating) | {entry, INDIRECT}
    suffix, reached, pending = f".twin{next(_rewrites)}", {entry, INDIRECT}, [entry]
    while pending:
        new = callees[pending.pop()] & twinned - reached
        reached |= new
        pending += new
    recursive &= reached
    is_vast = is_last and sum(name.startswith(PIECE) for name in reached) > _MOST_OPTIMISED
    make_room, sites = "ft.make_room" + suffix, Sites(module, salt)
    parts = [module.preamble, make_room_function(make_room, index_bytes)]
    if recursive:
        parts.append(stack_checks.cold_function())
    if allocating & reached:
        parts.append(ledgers.twin_functions())
    if is_last and CHECK in module.preamble:
        parts.append(f"declare i64 @{INSPECT}(ptr, i64, i64, double, double, double, double)")
        parts.append(f"declare void @{NOTE}(ptr, i64, i64, i64, double, double, double)")
    for name, function in module.functions.items():
        # Originals stay for whatever takes their address; LLVM drops the rest.
        parts.append(function.source)
        if name in reached:
            out = TwinWriter(index_bytes, make_room)
            body = (cls or Body)(function, twinned, suffix, out, sites, is_last, name == entry)
            parts += body.texts(recursive, is_vast)
    return "\n".join(dict.fromkeys(parts)), entry + suffix


def _needing_twins(module: Module, callees: dict[str, set[str]], chosen: set[str]) -> set[str]:
    """Return the functions that are `chosen`, touch a double or may refuse, and their callers."""
    found = chosen | {
        name
        for name, function in module.functions.items()
        if "double" in function.source or callees[name] & _NEED_HEADER
    }
    while callers := {name for name in callees.keys() - found if callees[name] & found}:
        found |= callers
    return found


class Body:
    """Writes one function's twin."""

    def __init__(
        self,
        function: Function,
        twinned: set[str],
        suffix: str,
        out: TwinWriter,
        sites: Sites,
        is_last: bool,
        is_entry: bool,
    ) -> None:
        self._function, self._twinned, self._suffix = function, twinned, suffix
        self._expressions = Expressions(function, twinned)
        if function.name.startswith(PIECE) and not self._expressions.graph.loops():
            out = CompactWriter(out.index_bytes, out.make_room_name)
        self._out, self._is_last, self._is_entry = out, is_last, is_entry
        self._helpers: list[str] = []
        self._borrows = only_borrows(function, self._expressions)
        self._quick_loops: dict[str, QuickLoop] = {}  # by the basic block before each
        self._repeats: dict[str, Repeats] = {}  # by their tree's root
        self._sites, self._ties = sites, TieTests(function, self._expressions, sites.is_derivative)
        self._noticing = Noticing(function.name, self._ties, sites, out)
        self._find_loops()

    def _find_loops(self) -> None:
        """Choose the loops that get a quick copy, and those whose nodes may repeat."""
        function, out, is_last = self._function, self._out, self._is_last
        for loop in pure_loops(function, self._expressions):
            # A further rewrite could not take vectors apart.
            width = min((1, VECTOR) if is_last else (1,), key=loop.products)
            if loop.is_worthwhile(width):
                names = self._value, self._node, self._taint
                quick = QuickLoop(loop, out, *names, self._noticing, width, is_last)
                self._quick_loops[loop.entrance] = quick
        linear = linear_loops(function, self._expressions) if is_last else ()
        self._repeats = {
            x.root: Repeats(out, x, loop, self._expressions, self._ties) for x, loop in linear
        }

    def texts(self, recursive: set[str], is_vast: bool) -> list[str]:
        """Return the twin's definition, followed by those of the helpers that it calls.

        `recursive` names the functions of its module that must check the depth of the stack. If
        that module `is_vast`, its pieces without loops are not optimised.
        """
        function, out = self._function, self._out
        out.enter()
        # An alloca is only cheap, and only turned into registers, in the entry basic block.
        allocas = [i for i in function.basic_blocks[0].instructions if is_fixed_alloca(i)]
        out.do(*(f"{alloca.result} = {alloca.text}" for alloca in allocas))
        for loop in self._quick_loops.values():
            loop.allocate()
        for repeats in self._repeats.values():
            repeats.allocate()
        self._noticing.allocate()
        if self._is_entry:
            self._sites.open_bounds(out)
        if recursive and self._is_entry:
            stack_checks.forget_floor(out)
        if function.name in recursive:
            stack_checks.check(out)
        for parameter in function.parameters:
            self._open(parameter.name)
        out.do(f"br label {function.basic_blocks[0].label}")
        for loop in self._quick_loops.values():
            loop.write()
        for basic_block in function.basic_blocks:
            out.begin(basic_block.label)
            phis = [i for i in basic_block.instructions if i.opcode == "phi"]
            for phi in phis:
                self._phi(phi)
            for repeats in (x for x in self._repeats.values() if x.header == basic_block.label):
                repeats.repeat_in_vectors(self._value)
            for instruction in basic_block.instructions[len(phis) : -1]:
                if basic_block is not function.basic_blocks[0] or not is_fixed_alloca(instruction):
                    self._instruction(instruction)
            for repeats in (x for x in self._repeats.values() if x.entrance == basic_block.label):
                repeats.begin(self._node)
            self._noticing.leave(basic_block.label)
            quick = self._quick_loops.get(basic_block.label)
            out.do(f"br label {quick.entry if quick else end_of(basic_block.label)}")
            out.begin(end_of(basic_block.label))
            self._instruction(basic_block.instructions[-1])
        out.begin("%abort")
        llvm_type = function.return_type
        result = -1 if llvm_type == "i32" else "zeroinitializer"
        out.do("ret void" if llvm_type == "void" else f"ret {llvm_type} {result}")

        parameters = ", ".join(["ptr %H", *map(str, function.parameters)])
        attributes = "cold noinline" if function.name.startswith(nodes.CAREFUL) else ""
        if function.name.startswith(PIECE):
            attributes = "noinline" + " optnone" * (is_vast and isinstance(out, CompactWriter))
        name = symbol(function.name + self._suffix)
        header = f"define {llvm_type} {name}({parameters}) {attributes} {{"
        return ["\n".join([header, *out.lines, "}"]), *self._helpers]

    def _value(self, name: str) -> str:
        return f"{name}.value" if name in self._expressions.words else name

    def _node(self, name: str) -> str:
        return f"{name}.node" if name in self._expressions.active else "0"

    def _taint(self, name: str) -> str:
        """Return an integer that is 0 if a value is passive, for the tests for ties."""
        return f"{name}.taint" if name in self._ties.tainted else self._node(name)

    def _word(self, name: str) -> str:
        """Return a value as memory or a callee must get it, emitting its handle if it has one."""
        if name in self._expressions.words or name not in self._expressions.active:
            return name
        return self._out.box(name, self._node(name))

    def _open(self, name: str | None) -> None:
        """Emit the value and the node of `name`, if it arrives as a word."""
        if name in self._expressions.words:
            self._out.open(name, self._value(name), self._node(name))

    def _emit(self, instruction: Instruction, text: str) -> None:
        self._out.do(f"{instruction.result} = {text}" if instruction.result else text)

    def _instruction(self, instruction: Instruction) -> None:
        name, out = instruction.result, self._out
        if "x double>" in instruction.text and _computes(instruction):
            raise NotImplementedError(f"the vector instruction {instruction.opcode}")
        if instruction.callee == OUTER:
            out.do(f"{name} = freeze double {self._value(instruction.operands[0])}")
        elif instruction.callee == HEADER:
            out.do(f"{name} = ptrtoint ptr %H to i64")
        elif instruction.callee == CHECK:
            self._check(instruction)
        elif instruction.callee == SIZE:
            self._emit(instruction, out.bytes_in_use())
        elif name in self._expressions.steps or reads_values(instruction):
            self._emit(instruction, instruction.substituted(self._value))
            self._differentiate(name or "")
            self._notice(instruction)
        elif is_choice(instruction):
            self._select(instruction)
        elif instruction.callee in self._twinned:
            self._call_twin(instruction)
        elif instruction.callee == REQUEST:
            out.publish()
            out.join_request(instruction.operands[0])
            out.do(instruction.text)
            out.reload()
        elif self._is_last and instruction.callee in allocations.CALLS:
            allocations.emit(out, instruction)
        elif instruction.opcode == "call":
            if not (self._borrows and is_counting(instruction)):
                self._call_other(instruction)
        else:
            text = instruction.substituted(self._word)
            if instruction.opcode == "ret":
                out.publish()
            self._emit(instruction, text)
            self._open(name)

    def _notice(self, instruction: Instruction) -> None:
        self._noticing.emit(instruction, self._value, self._taint)

    def _differentiate(self, name: str) -> None:
        if name in self._expressions.trees and name not in self._expressions.optional:
            self._record(name, "true")

    def _record(self, root: str, is_needed: str) -> None:
        tree = nodes.Tree(self._expressions, root)
        if isinstance(self._out, CompactWriter):
            prefix = f"{PIECE}append{self._suffix}."
            names = self._value, self._node
            self._helpers.append(nodes.record_by_call(self._out, tree, *names, prefix, is_needed))
            return
        careful = f"{nodes.CAREFUL}{self._function.name}{self._suffix}.{root[1:]}"
        self._helpers += nodes.record(
            self._out, tree, self._value, self._node, careful, self._repeats.get(root), is_needed
        )

    def _select(self, select: Instruction) -> None:
        """Emit a select of values and nodes. An `optional` operand gets a node only if chosen."""
        out, name = self._out, str(select.result)
        self._emit(select, select.substituted(self._value))
        for operand, unless in zip(select.operands, ("false", "true"), strict=True):
            if operand in self._expressions.optional:
                condition = out.value(f"freeze {select.condition}")
                self._record(operand, out.value(f"xor i1 {condition}, {unless}"))
        if name in self._expressions.active:
            choices = ", ".join(f"i64 {self._node(x)}" for x in select.operands)
            out.do(f"{self._node(name)} = select {select.condition}, {choices}")
        elif name in self._ties.tainted:
            choices = ", ".join(f"i64 {self._taint(x)}" for x in select.operands)
            out.do(f"{self._taint(name)} = select {select.condition}, {choices}")

    def _phi(self, phi: Instruction) -> None:
        node = self._taint if phi.result in self._ties.tainted else self._node
        arrivals = [
            Arrival(end_of(source), self._value(x), node(x))
            for x, source in zip(phi.operands, phi.sources, strict=True)
        ]
        for loop in self._quick_loops.values():
            arrivals += loop.arrivals.get(str(phi.result), ())
        for repeats in self._repeats.values():
            arrivals += repeats.arrivals(phi)
        values_in = ", ".join(f"[{x.value}, {x.basic_block}]" for x in arrivals)
        self._emit(phi, f"phi {phi.type} {values_in}")
        if phi.result in self._expressions.active or phi.result in self._ties.tainted:
            nodes_in = ", ".join(f"[{x.node}, {x.basic_block}]" for x in arrivals)
            self._out.do(f"{node(phi.result)} = phi i64 {nodes_in}")

    def _check(self, call: Instruction) -> None:
        """Emit a check for NaNs, or pass it on: only the outermost tape holds plain numbers."""
        out, (name, result, *operands) = self._out, call.operands
        if not self._is_last:
            out.do(call.substituted(self._value))
            return
        node, done = f"i64 {self._node(result)}", out.fresh()
        value, *others = [f"double {self._value(x)}" for x in (result, *operands)]
        out.publish()
        arguments = ", ".join([f"i64 {out.index_bytes}", node, value, *others])
        found = out.value(f"call i64 @{INSPECT}(ptr %H, {arguments})")
        out.leave_if(out.value(f"icmp eq i64 {found}, 0"), done, rarely=False)
        out.do(f"call void @{NOTE}(ptr %H, i64 {found}, i64 {name}, {node}, {', '.join(others)})")
        out.go_on(done)

    def _call_twin(self, call: Instruction) -> None:
        out = self._out
        twin = INDIRECT if call.callee == INDIRECT else f"{call.callee}{self._suffix}"
        text = with_callee(call.substituted(self._word), twin, "ptr %H")
        out.publish()
        self._emit(call, text)
        out.abort_on_fault()
        out.reload()
        self._open(call.result)

    def _call_other(self, call: Instruction) -> None:
        """Emit a call of a marker or of unrecorded code, which gives up if an operand is active.

        Markers stay in the twin, for the level outside.
        """
        out = self._out
        if call.callee == LINE:
            out.write_header(Field.LINE, call.operands[0])
        elif call.callee == REJECT:
            out.abort_if("true", call.operands[0])
        for name in call.uses():
            if name in self._expressions.active:
                operation = f"the C function {call.callee}" if call.callee else "a function pointer"
                fault = call.operands[0] if call.callee == REFUSE else faults.no_rule(operation)
                out.abort_if(out.value(f"icmp ne i64 {self._node(name)}, 0"), str(fault))
        self._emit(call, call.substituted(self._value))


def _computes(instruction: Instruction) -> bool:
    return instruction.opcode in ARITHMETIC | {"call"} or reads_values(instruction)
