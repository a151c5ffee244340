"""Defines the markers that keep LLVM's optimiser from losing derivatives, and runs the optimiser.

An optimiser keeps values, not derivatives: under `if a == 1.0` it turns `a * b` into `b`. So
comparisons are hidden behind *markers*, which are calls of undefined functions. Other markers carry
instructions for the rewrite. `reveal` defines them all after the last rewrite.

A plain `bitcast` of a double moves a word. The user's own casts, which read bits, are refused.
"""

import re
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace

import llvmlite.binding as llvm

from flattape.native.llvm import faults, ir
from flattape.ops.llvm_printer import ARITHMETIC, COMPARE, DETACH, RULE
from flattape.ops.op import REALS, Op
from flattape.ops.table import BY_LLVM, BY_NAME

REFUSE = "ft.refuse"  # (reason, x): give up if x is active
REJECT = "ft.reject"  # (reason): give up
LINE = "ft.line"  # (line): what is refused next belongs to this line of the user's
HEADER = "ft.header"  # (): the address of the innermost tape's header
SIZE = "ft.size"  # (): the bytes of the innermost tape's nodes and edges
OUTER = "ft.outer"  # (x): x, with its derivatives at all levels but the innermost
INDIRECT = "ft.indirect"  # (arguments..., address): calls the twin at that address
SHARE = "ft.share"  # (): Python is about to get objects, which it may keep
STATEMENT = "ft.statement"  # (line): becomes a LINE for `debug_nans`, and is otherwise dropped
CHECK = "ft.check"  # (name, out, x, y, z): see `rewrite.nan_checks`, which defines the next two
INSPECT, NOTE = "ft.inspect", "ft.note"
KEEP = "ft.keep"  # (x): the level outside must see the step that gives x, though nothing reads it
NOTICE = "ft.notice"  # (header, site, line, detail, two doubles' bits): see `runtime.margins`
MARGINS = "flattape_margins"  # the symbol of the function that is behind `NOTICE`
# These are defined in `runtime.requests`.
GROW, REQUEST, FINISH = "ft.grow", "ft.request", "ft.finish"
FIND_FLOOR = "ft.find_floor"
CHECKS_NANS = 0  # after the index widths of a twin's levels: it is for `debug_nans`

# Its result is x, plus z times any change in y. That is not a function, so not a row of the table.
WITH_SLOPE = Op("with_slope", lambda x, y, z: x, ["1", "z", "0"], [REALS] * 3)
# `chain` as a recorded sweep has it: where zero has won over inf or NaN, the result is a constant.
SWEPT_CHAIN = replace(
    BY_NAME["chain"],
    name="swept_chain",
    partials=[f"{other} if x * y == x * y else out" for other in "yx"],
)
RULES = ChainMap(BY_NAME, {op.name: op for op in (WITH_SLOPE, SWEPT_CHAIN)})

POWER = "ft.pow"  # LLVM would turn x**0.5 into abs(sqrt(x)), which has no slope at 0

# The markers that return nothing and must stay in order, with their parameters.
_MARKS = {REFUSE: "i64, double", REJECT: "i64", LINE: "i64", CHECK: "i64" + ", double" * 4}
_MARKS |= {KEEP: "double", NOTICE: "ptr" + ", i64" * 5}
_PURE = "memory(none) nounwind willreturn speculatable nosync nofree"
_ORDERED = "memory(inaccessiblemem: readwrite) nounwind willreturn"
_MARKER = rf"{re.escape(COMPARE)}\w+|{re.escape(RULE)}\w+|" + "|".join(
    map(re.escape, [DETACH, OUTER, POWER, *_MARKS])
)
_MARKER_USE = re.compile(rf"@((?:{_MARKER})(?:-\d+-\d+)?)\(")
_LABEL = re.compile(r"(@ft\.[\w.]+)-\d+-\d+\(")
_MARKER_DECLARATION = re.compile(rf"^declare [^@\n]*@(?:{_MARKER})[-\d]*\(.*$", re.M)
_INDIRECT_CALL = re.compile(rf'call i32 \(\.\.\.\) @"?{INDIRECT}"?\((.*), ptr[^,]* (%[\w.]+)\)')
_STATEMENT = re.compile(rf"  call void @{re.escape(STATEMENT)}\((.*)\)\n")
_FAST_MATH = re.compile(rf'("[^"]*")| (?:{ir.FAST_MATH})(?= )')
_COMPARISON = re.compile(r'= fcmp (\w+) double (%"[^"]*"|[^ ,]+), (%"[^"]*"|[^ ,\n]+)')
_DROPS_DERIVATIVE = re.compile(r'^  %.* = (fptrunc|bitcast) double (%"[^"]*"|\S+) to ', re.M)
_ALLOCATION = re.compile(
    r'^  (%"[^"]*"|%\S+) = call ptr @NRT_MemInfo_alloc(?:_safe)?_aligned\((i64 [^,]+),.*$', re.M
)

# Freed memory may hold this recording's handles, which a handle check would take for active values.
_SCRUB = """
define internal void @ft.scrub(ptr %meminfo, i64 %size) {
entry:
  %failed = icmp eq ptr %meminfo, null
  br i1 %failed, label %done, label %clear
clear:
  %data = call ptr @NRT_MemInfo_data_fast(ptr %meminfo)
  call void @llvm.memset.p0.i64(ptr %data, i8 0, i64 %size, i1 false)
  br label %done
done:
  ret void
}
"""

# The caller keeps its integer registers. `preserve_allcc` would lose the upper halves of vectors.
_REPORT = f"""
declare i32 @{MARGINS}(ptr, ptr, ptr, i64, i64, i64, double, double)
define internal preserve_mostcc void @ft.report({_MARKS[NOTICE]}) cold noinline nounwind {{
  %none = alloca ptr
  %a = bitcast i64 %4 to double
  %b = bitcast i64 %5 to double
  call i32 @{MARGINS}(ptr %none, ptr %none, ptr %0, i64 %1, i64 %2, i64 %3, double %a, double %b)
  ret void
}}"""


def hide(text: str, keeps_lines: bool, label: Callable[[str], str]) -> str:
    """Make unoptimised IR safe to optimise, and to search for handles.

    Comparisons become markers, fast-math flags go, casts that would drop a derivative refuse an
    active value, and fresh memory is cleared. `keeps_lines` keeps every line for `debug_nans`.
    `label` gets the text while it has all the markers and all the lines.
    """
    reasons = {
        "fptrunc": faults.lost(
            "Narrowing a traced value to float32 would drop its derivative.", "Keep it in float64."
        ),
        "bitcast": faults.no_rule("a cast of its bits to an integer"),
    }
    text = _FAST_MATH.sub(lambda match: match[1] or "", text)
    text = _COMPARISON.sub(rf"= call i1 @{COMPARE}\1(double \2, double \3)", text)
    text = _STATEMENT.sub(rf"  call void @{LINE}(\1)\n" if keeps_lines else "", label(text))
    text = _DROPS_DERIVATIVE.sub(
        lambda m: f"  call void @{REFUSE}(i64 {reasons[m[1]]}, double {m[2]})\n{m[0]}", text
    )
    return _ALLOCATION.sub(r"\g<0>\n  call void @ft.scrub(ptr \1, \2)", text) + _SCRUB


def reveal(text: str) -> str:
    """Define the markers, for inlining, once no rewrite needs them any more."""
    text = _INDIRECT_CALL.sub(r"call i32 \2(\1)", _MARKER_DECLARATION.sub("", text))
    text = _LABEL.sub(r"\1(", text)
    for name in sorted(set(_MARKER_USE.findall(text))):
        result, parameters = _signature(name)
        if name.startswith(COMPARE):
            body = f"%c = fcmp {name.removeprefix(COMPARE)} double %0, %1\nret i1 %c"
        elif name == POWER:
            body = "%p = call double @llvm.pow.f64(double %0, double %1)\nret double %p"
        elif name == NOTICE:
            arguments = ", ".join(f"{x} %{i}" for i, x in enumerate(parameters.split(", ")))
            text, body = (
                text + _REPORT,
                f"call preserve_mostcc void @ft.report({arguments})\nret void",
            )
        else:
            body = "ret void" if name in _MARKS else "ret double %0"
        text += f"\ndefine internal {result} @{name}({parameters}) alwaysinline {{\n{body}\n}}"
    return _declare_externals(text)


def declared(text: str) -> str:
    """Declare the markers, with what the optimiser may assume of them."""
    text = text.replace("call double @llvm.pow.f64(", f"call double @{POWER}(")
    text = _declare_externals(_MARKER_DECLARATION.sub("", text))
    for name in sorted(set(_MARKER_USE.findall(text))):
        result, parameters = _signature(name.partition("-")[0])
        promises = "nounwind" if name == NOTICE else _ORDERED if name in _MARKS else _PURE
        text += f"\ndeclare {result} @{name}({parameters}) {promises}"
    return text


def run_passes(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, unroll: bool, vectorise: bool = False
) -> None:
    """Inline and simplify a module in place. Unrolling lets a sum's terms share a node."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=3 if unroll else 2)
    tuning.loop_vectorization, tuning.slp_vectorization = vectorise, False
    tuning.loop_unrolling = unroll
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.add_refprune_pass()
    passes.run(module, builder)


def close_loops(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Give each loop one entrance, and a phi for each value that leaves it.

    A light round of passes comes first: loads can be merged now that reference counts are pruned.
    """
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.add_loop_simplify_pass()
    passes.add_lcssa_pass()
    passes.run(module, builder)


def _signature(name: str) -> tuple[str, str]:
    """Return a marker's result type and parameter list, as IR."""
    if name in _MARKS:
        return "void", _MARKS[name]
    if name == POWER or name.startswith(COMPARE):
        return "double" if name == POWER else "i1", "double, double"
    operands = RULES[name.removeprefix(RULE)].operands if name.startswith(RULE) else ()
    return "double", ", ".join(["double"] * (1 + len(operands)))


def _declare_externals(text: str) -> str:
    """Declare the functions that a rewrite has begun to call. Intrinsics need no declaration."""
    declared = set(re.findall(r"^declare [^@\n]*@([\w.]+)\(", text, re.M))
    called = set(re.findall(r"call double @(\w+)\(", text))
    for name in sorted((called & BY_LLVM.keys()) - declared - ARITHMETIC):
        parameters = ", ".join(["double"] * len(BY_LLVM[name].operands))
        text += f"\ndeclare double @{name}({parameters}) memory(none) nounwind willreturn"
    return text if GROW in declared else text + f"\ndeclare void @{GROW}(ptr, i64, i64)"
