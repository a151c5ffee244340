"""Parses the IR that LLVM prints, just far enough to rewrite its floating-point instructions.

Local names are replaced by plain ones. Promises that a twin might break (fast-math flags, value
ranges, function attributes, metadata other than branch weights) are dropped on the way in.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from flattape.ops.llvm_printer import ARITHMETIC

FAST_MATH = "fast|nnan|ninf|nsz|arcp|contract|afn|reassoc"
_NAME = r'(?:"[^"]*"|[-\w.$]+)'
_LOCAL = re.compile(rf'@"[^"]*"|%{_NAME}')  # the first choice skips quoted globals
_LABEL = re.compile(rf"({_NAME}):")
_CALLEE = re.compile(rf"([@%]{_NAME})\(")
_DEFINITION = re.compile(r"^(define [^\n]*)\n(.*?)^}$", re.M | re.S)
_PROMISES = re.compile(
    rf'("[^"]*")|(?<![^ ])(?:{FAST_MATH}|tail|noundef'
    r"|returned|nofpclass\([^)]*\)|range\([^)]*\)) |, !(?!prof)[\w.]+ !\d+"
)
_PUNCTUATION = re.compile(r'"[^"]*"|[][(){}<>,]')
_NAMED_TYPE = re.compile(rf"^(%{_NAME}) = type (.*)$", re.M)
_LINKAGE = re.compile(r"^define (?:(?:internal|private|linkonce_odr|weak_odr|dso_local|hidden) )*")

CONVERSIONS = {"bitcast", "fpext", "fptosi", "fptoui", "fptrunc", "sitofp", "uitofp"}
_LIKE_ITS_OPERAND = {
    *("add", "sub", "mul", "sdiv", "udiv", "srem", "urem", "shl", "lshr", "ashr"),
    *("and", "or", "xor", "insertvalue"),
}


@dataclass
class Instruction:
    """One instruction: its text, and those of its parts that a rewrite needs."""

    result: str | None
    opcode: str
    text: str  # all that stands right of the "="
    type: str = ""  # the result's, wherever that could be floating-point
    # Of arithmetic, conversions, calls (the arguments), phi and select (the choices):
    operands: list[str] = field(default_factory=list)
    callee: str | None = None  # without "@"; None if the call is indirect
    label: str = ""  # of a marker at which ties count: see `sites`
    condition: str = ""  # of a select
    sources: list[str] = field(default_factory=list)  # of a phi: the basic blocks

    def uses(self) -> list[str]:
        """Return the local names that the instruction reads, labels included."""
        return [name for name in _LOCAL.findall(self.text) if name[0] == "%"]

    def substituted(self, replace: Callable[[str], str]) -> str:
        """Return the instruction's text, with each local name passed through `replace`."""
        return _LOCAL.sub(lambda m: replace(m[0]) if m[0][0] == "%" else m[0], self.text)


@dataclass
class BasicBlock:
    """A label and its instructions, of which only the last may branch."""

    label: str  # with "%"
    instructions: list[Instruction]

    def successors(self) -> list[str]:
        """Return the labels to which the last instruction may branch."""
        return re.findall(r"label (%[\w.]+)", self.instructions[-1].text)


@dataclass
class Parameter:
    """One parameter of a function's definition."""

    type: str
    attributes: list[str]
    name: str

    def __str__(self) -> str:
        return " ".join([self.type, *self.attributes, self.name])


@dataclass
class Function:
    """The definition of a function, both parsed and as its `source` text."""

    name: str
    return_type: str
    parameters: list[Parameter]
    basic_blocks: list[BasicBlock]
    source: str

    def instructions(self) -> list[Instruction]:
        return [
            instruction
            for basic_block in self.basic_blocks
            for instruction in basic_block.instructions
        ]


@dataclass
class Module:
    """The functions that a module defines, by name, and the rest of its text."""

    preamble: str  # globals, declarations, attributes and metadata
    functions: dict[str, Function]


def parse(text: str) -> Module:
    """Parse the text of a module. Named types are replaced by their definitions."""
    while named := _NAMED_TYPE.search(text):  # pointers are opaque, so none contains itself
        text = text.replace(named[0], "")
        text = _LOCAL.sub(lambda m, named=named: named[2] if m[0] == named[1] else m[0], text)  # type: ignore[misc]
    functions = [_function(match) for match in _DEFINITION.finditer(text)]
    return Module(_DEFINITION.sub("", text), {function.name: function for function in functions})


def symbol(name: str) -> str:
    """Spell the name of a global as the IR does."""
    return f'@"{name}"'


def constant(operand: str) -> float | None:
    """Return the number that a double operand spells, or None if it is not a literal."""
    if operand.startswith("0x"):
        return struct.unpack(">d", bytes.fromhex(operand[2:].zfill(16)))[0]
    return float(operand) if re.fullmatch(r"-?\d\.\d+e[-+]\d+", operand) else None


def is_fixed_alloca(instruction: Instruction) -> bool:
    return instruction.opcode == "alloca" and "%v" not in instruction.text


def result_type(instruction: Instruction) -> str:
    """Return the type of any instruction's result, or "" if that cannot be told."""
    opcode, _, rest = instruction.text.partition(" ")
    if instruction.type.endswith(")"):  # that ends the parameters of a callee like `printf`
        return _take_type(rest)[0] if re.match(r"(i\d+|ptr) \(", rest) else ""
    if instruction.type:
        return instruction.type
    if "<" in rest:  # vectors
        return ""
    if opcode in ("zext", "sext", "trunc", "ptrtoint", "inttoptr"):
        return rest.rpartition(" to ")[2]
    if opcode in _LIKE_ITS_OPERAND:
        return _take_type(re.sub(r"^((nuw|nsw|exact|disjoint) )+", "", rest))[0]
    if opcode in ("atomicrmw", "cmpxchg"):
        own = _take_type(_split(rest)[1])[0]
        return own if opcode == "atomicrmw" else f"{{ {own}, i1 }}"
    return {"icmp": "i1", "fcmp": "i1", "alloca": "ptr", "getelementptr": "ptr"}.get(opcode, "")


def most_bytes(llvm_type: str) -> int:
    """Return a multiple of 8 that is no less than the size of a type."""
    if repeated := re.fullmatch(r"[\[<](\d+) x (.*)[]>]", llvm_type):
        return int(repeated[1]) * most_bytes(repeated[2])
    if "{" in llvm_type:
        return sum(map(most_bytes, _enclosed(llvm_type, llvm_type.index("{"))))
    bits = int(llvm_type[1:]) if llvm_type[0] == "i" else 64
    return 8 if bits <= 64 else bits // 8 * 2 // 8 * 8  # twice, for its alignment


def with_callee(call: str, name: str, first_argument: str) -> str:
    """Turn the text of a call into a call of `name`, with a further argument in front."""
    match = _CALLEE.search(call)
    assert match is not None
    arguments = _enclosed(call, match.end() - 1)
    head = call[: match.start()].replace("fastcc ", "")  # as in the definition of a twin
    return f"{head}{symbol(name)}({', '.join([first_argument, *arguments])})"


def _drop_promises(line: str) -> str:
    return _PROMISES.sub(lambda match: match[1] or "", line)


def _split(text: str) -> list[str]:
    """Split at the commas that are outside all brackets, up to an unmatched closing one."""
    parts, depth, start, end = [], 0, 0, len(text)
    for match in _PUNCTUATION.finditer(text):
        token = match[0]
        depth += (token in "[({<") - (token in "])}>")
        if depth < 0:
            end = match.start()
            break
        if token == "," and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, last] if (last := text[start:end].strip()) else parts


def _enclosed(text: str, opening: int) -> list[str]:
    """Return the comma-separated items inside the bracket at position `opening`."""
    return _split(text[opening + 1 :])


def _take_type(text: str) -> tuple[str, str]:
    """Split `text` into the type that it begins with and the rest."""
    if text[0] not in "[{<":
        llvm_type, _, rest = text.partition(" ")
        return llvm_type, rest
    depth = 0
    for match in _PUNCTUATION.finditer(text):
        depth += (match[0] in "[({<") - (match[0] in "])}>")
        if depth == 0:
            break
    return text[: match.end()], text[match.end() :].strip()


def _member_type(aggregate: str, index: int) -> str:
    if aggregate[0] == "[":
        return aggregate[1:-1].partition(" x ")[2]
    return _enclosed(aggregate, aggregate.index("{"))[index]


def _function(match: re.Match[str]) -> Function:
    header = _drop_promises(match[1])
    callee = _CALLEE.search(header)
    assert callee is not None
    lines = _logical_lines(match[2])
    parameters = _enclosed(header, callee.end() - 1)
    if not _LABEL.match(lines[0]):  # an unnamed first basic block takes the next free number
        lines.insert(0, f"{sum(bool(re.search(r'%[0-9]+$', p)) for p in parameters)}:")

    defined = [_LOCAL.findall(parameter)[-1] for parameter in parameters]
    for line in lines:
        if label := _LABEL.match(line):
            defined.append("%" + label[1])
        elif result := _LOCAL.match(line):
            defined.append(result[0])
    names = {old: f"%v{i}" for i, old in enumerate(defined)}

    def renamed(text: str) -> str:
        return _LOCAL.sub(lambda name: names.get(name[0], name[0]), text)

    basic_blocks: list[BasicBlock] = []
    for line in lines:
        if label := _LABEL.match(line):
            basic_blocks.append(BasicBlock(names["%" + label[1]], []))
        else:
            basic_blocks[-1].instructions.append(parse_instruction(renamed(_drop_promises(line))))
    return Function(
        callee[1][1:].strip('"'),
        _return_type(_LINKAGE.sub("", header[: callee.start()])),
        [_parameter(renamed(parameter)) for parameter in parameters],
        basic_blocks,
        match[0],
    )


def _logical_lines(body: str) -> list[str]:
    """Return one line for each label or instruction of a body, without the debug records."""
    lines: list[str] = []
    for line in body.splitlines():
        if line.startswith(("    ", "  ]")) and "#dbg_" not in line:  # the cases of a switch
            lines[-1] += " " + line.strip()
        elif line.strip() and "#dbg_" not in line:
            lines.append(line.strip())
    return lines


def _return_type(text: str) -> str:
    """Return the type at the end of `text`, after any attributes."""
    aggregate = re.search(r"[\[{<]", text)
    return text[aggregate.start() :].strip() if aggregate else text.split()[-1]


def _parameter(text: str) -> Parameter:
    llvm_type, rest = _take_type(text)
    *attributes, name = rest.split(" ")
    return Parameter(llvm_type, attributes, name)


def parse_instruction(line: str) -> Instruction:
    """Parse one instruction. Only those that may give a float get a type or operands."""
    result, _, text = line.partition(" = ") if line[0] == "%" else ("", "", line)
    opcode, _, rest = text.partition(" ")
    parsed = Instruction(result or None, opcode, text)
    if opcode in ARITHMETIC:
        parsed.type, rest = _take_type(rest)
        parsed.operands = _split(rest)
    elif opcode in CONVERSIONS:
        source, _, parsed.type = rest.rpartition(" to ")
        parsed.operands = [source.rpartition(" ")[2]]
    elif opcode == "call":
        callee = _CALLEE.search(rest)
        if callee is None:  # a constant address
            parsed.operands = re.findall(r"double (%[\w.]+)", rest)
            return parsed
        parsed.type = _return_type(rest[: callee.start()])
        parsed.callee = callee[1][1:].strip('"') if callee[1][0] == "@" else None
        if parsed.callee and parsed.callee.startswith("ft."):
            parsed.callee, _, parsed.label = parsed.callee.partition("-")
        parsed.operands = [x.rpartition(" ")[2] for x in _enclosed(rest, callee.end() - 1)]
    elif opcode == "phi":
        parsed.type, rest = _take_type(rest)
        pairs = [_enclosed(pair, 0) for pair in _split(rest)]
        parsed.operands, parsed.sources = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    elif opcode == "select":
        parsed.condition, chosen, other = _split(rest)[:3]
        parsed.type = _take_type(chosen)[0]
        parsed.operands = [_take_type(chosen)[1], _take_type(other)[1]]
    elif opcode in ("load", "freeze"):
        parsed.type = _take_type(re.sub(r"^(atomic |volatile )+", "", _split(rest)[0]))[0]
    elif opcode == "extractvalue":
        aggregate, *indices = _split(rest)
        parsed.type = _take_type(aggregate)[0]
        for index in indices:
            parsed.type = _member_type(parsed.type, int(index))
    elif opcode == "extractelement":
        parsed.type = _take_type(rest)[0][1:-1].partition(" x ")[2]
    return parsed
