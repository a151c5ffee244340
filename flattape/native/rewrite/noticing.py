"""Emits the tests by which a twin notices ties, and its reports of them to `runtime.margins`.

Only values are tested, so noticing makes no node. Each level of nesting reports to its own header.
"""

import hashlib
import re
from collections.abc import Callable

from flattape.native.analysis.tie_tests import TieTest, TieTests
from flattape.native.llvm.ir import Instruction, Module
from flattape.native.llvm.markers import GROW, NOTICE
from flattape.native.llvm.writer import TwinWriter
from flattape.native.runtime import margins
from flattape.ops.llvm_printer import DETACH
from flattape.ops.op import parse
from flattape.tape.compiled_ties import BOUNDS
from flattape.tape.storage import Field
from flattape.tape.ties import TieType

Names = Callable[[str], str]
_COMPARING = (TieType.BRANCH, TieType.EQUALITY)
_MARGIN = parse("absolute(x - y)")
_LABEL = re.compile(r"@ft\.[\w.]+-([1-9]\d*-\d+)\(")


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


class Sites:
    """Numbers the sites of one module, and gives each labelled comparison a bound.

    `salt` tells its function from all others, and is the same for each of that function's twins.
    """

    def __init__(self, module: Module, salt: str | None) -> None:
        text = "".join(function.source for function in module.functions.values())
        self.is_derivative = f"@{GROW}(" in text  # an earlier rewrite has written some of it
        self._salt, labels = _hashed(salt or text), dict.fromkeys(_LABEL.findall(text))
        self.functions = {name: i for i, name in enumerate(module.functions)}  # names may vary
        self._count = min(len(labels), BOUNDS)
        self._first = self._salt % (BOUNDS + 1 - self._count)  # twins seldom share a bound
        self.bounds = {label: self._first + i % BOUNDS for i, label in enumerate(labels)}

    def number(self, name: str) -> int:
        return _hashed(f"{self._salt} {name}")

    def open_bounds(self, out: TwinWriter) -> None:
        """Emit code that has each site report its next event, whatever another twin has left."""
        if self._count:
            first = out.value(
                f"getelementptr i64, ptr {out.read_header(Field.TIES)}, i64 {self._first}"
            )
            size = 8 * self._count
            out.do(f"call void @llvm.memset.p0.i64(ptr {first}, i8 -1, i64 {size}, i1 false)")


class Noticing:
    """Writes the tests and the taints of one function, for its twin and for its quick copies."""

    def __init__(self, function: str, ties: TieTests, sites: Sites, out: TwinWriter) -> None:
        self._function, self._sites, self._out = function, sites, out
        self.ties, self.tainted = ties, ties.tainted
        self._running = {
            x: test.entrances for x, (test, *_) in ties.by_result.items() if test.entrances
        }

    def allocate(self) -> None:
        """Emit a cell for each running extremum, which says that it has reported a tie."""
        self._out.do(*(f"{name}.reported = alloca i1" for name in self._running))

    def leave(self, label: str) -> None:
        """Emit the reset of the running extrema that begin after this basic block."""
        for name, entrances in self._running.items():
            if label in entrances:
                self._out.do(f"store i1 false, ptr {name}.reported")

    def emit(self, instruction: Instruction, value: Names, taint: Names) -> None:
        """Emit an instruction's taint and its tests, after the instruction itself."""
        if instruction.result in self.tainted:
            taints = [taint(x) for x in self.tainted[instruction.result]]  # one or two
            self._out.do(f"{taint(instruction.result)} = or i64 {taints[0]}, {taints[-1]}")
        for test in self.ties.by_result.get(instruction.result or "", ()):
            taints = [taint(x) for x in test.operands]
            if set(taints) != {"0"}:
                self._emit(instruction, test, value, taints)

    def _emit(
        self, instruction: Instruction, test: TieTest, value: Names, taints: list[str]
    ) -> None:
        out, sites, report, done = self._out, self._sites, self._out.fresh(), self._out.fresh()

        def plain(name: str) -> str:
            return out.value(f"call double @{DETACH}(double {value(name)})")

        def bits(number: str) -> str:
            return out.value(f"bitcast double {number} to i64")

        line, detail = instruction.label.partition("-")[2] or "0", int(test.type)
        pair = [plain(x) for x in test.operands] if test.type in _COMPARING else ["0.0", "0.0"]
        if test.is_logged:  # the copies that LLVM has made of a comparison share one log
            site, position = sites.number(instruction.label), sites.bounds[instruction.label]
            detail += margins.IS_LOGGED + margins.MAY_SEARCH * (line != "0")
            detail += margins.BOUND_AT * position
            margin = out.printer.expression(_MARGIN, {"x": pair[0], "y": pair[1]})
            bound = out.load_at(out.read_header(Field.TIES), str(position), "i64")
            is_close = out.value(f"icmp ule i64 {bits(margin)}, {bound}")
        else:
            site = sites.number(f"{sites.functions[self._function]} {instruction.result}")
            is_close = out.printer.expression(
                test.test, {k: plain(x) for k, x in test.names.items()}
            )
        is_active = out.value(f"icmp ne i64 {out.value(f'or i64 {taints[0]}, {taints[-1]}')}, 0")
        is_event = out.value(f"and i1 {is_active}, {out.value(f'freeze i1 {is_close}')}")
        out.leave_if(is_event, report)
        out.do(f"br label {done}")
        out.begin(report)
        if test.entrances:
            out.leave_if(
                out.value(f"load i1, ptr {instruction.result}.reported"), done, rarely=False
            )
            out.do(f"store i1 true, ptr {instruction.result}.reported")
        details = str(detail + margins.IN_DERIVATIVE * sites.is_derivative)
        for own, flag in zip(taints, (margins.FIRST_ACTIVE, margins.SECOND_ACTIVE), strict=False):
            chosen = out.value(f"select i1 {out.value(f'icmp ne i64 {own}, 0')}, i64 {flag}, i64 0")
            details = out.value(f"or i64 {details}, {chosen}")
        arguments = ", ".join(f"i64 {x}" for x in (site, line, details, *map(bits, pair)))
        out.do(f"call void @{NOTICE}(ptr %H, {arguments})")
        out.go_on(done)
