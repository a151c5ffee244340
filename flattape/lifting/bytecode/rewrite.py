"""Rewrites a function's bytecode so that whatever looks inside a value goes through a hook.

Most instructions become `original if the operands' types are harmless else hook(operands)`, which
keeps passive code fast. New instructions take the position of the one that they replace, so
tracebacks and debuggers show the user's lines. No local is added, and nested code is left alone:
an inner function is lifted when it is called.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import BuiltinMethodType, CodeType
from typing import Any

from bytecode import Bytecode, Instr, Label

from flattape.eager.values.callers import LIFTED
from flattape.lifting.bytecode import opcodes, tables
from flattape.lifting.bytecode.opcodes import Item, Step, apply, call, jump_if, load_callable
from flattape.lifting.bytecode.pure_arithmetic import Formula, formula_at, unpaired
from flattape.lifting.bytecode.stack import NULL, Stack, loads_method, name_in, stacks_before
from flattape.lifting.bytecode.tables import HOOKS, Types
from flattape.registry import Table

_SPARE_ENTRIES = 8  # of the stack, beyond a copy of a call's arguments
_SIMPLE_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF", *opcodes.CONSTANTS)
_TESTS = (
    "UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE "
    "POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE"
)
_GIVE_TRUTH = ("IS_OP", "CONTAINS_OP", "CHECK_EXC_MATCH", "COMPARE_OP")  # the last, before a test


class CannotLift(Exception):
    """A code object cannot be rewritten. The message says why."""


def rewritten(code: CodeType, rules: "Mapping[str, Rule] | None" = None) -> CodeType:
    """Return `code` rewritten by `rules`, by default `RULES`, or raise `CannotLift`."""
    if not opcodes.IS_KNOWN_VERSION:
        raise CannotLift(f"flattape does not know the bytecode of Python {sys.version.split()[0]}")
    if code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
        raise CannotLift("it is asynchronous")
    bytecode = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    original = list(unpaired(list(bytecode)))
    bytecode[:] = original
    bytecode[:] = list(_Rewriter(original, stacks_before(bytecode), rules or RULES).everything())
    size = 2 * code.co_stacksize + _SPARE_ENTRIES
    lifted = bytecode.to_code(stacksize=size, compute_exception_stack_depths=False)
    return lifted.replace(co_consts=(*lifted.co_consts, LIFTED))


class _Rewriter:
    """One pass over a function's instructions, which yields their replacements."""

    _code: list[Any]  # each an `Item`; within a formula, always an `Instr`

    def __init__(
        self, code: list[Item], stacks: dict[int, Stack], rules: "Mapping[str, Rule]"
    ) -> None:
        self._code, self._stacks, self._rules = code, stacks, rules

    def everything(self) -> Iterator[Item]:
        position = 0
        while position < len(self._code):
            formula = formula_at(self._code, position)
            yield from self._formula(position, formula) if formula else self._one(position)
            position = formula.stop if formula else position + 1

    def _one(self, position: int) -> list[Item]:
        item = self._code[position]
        if not isinstance(item, Instr):
            return [item]
        if item.name not in self._rules:
            if item.name in opcodes.INERT:
                return [item]
            raise CannotLift(f"flattape does not know its instruction {item.name}")
        if position not in self._stacks:
            return [item]
        steps = self._rules[item.name](Site(self._code, position, self._stacks[position]))
        return [item] if steps is None else _placed(steps, item)

    def _formula(self, start: int, formula: Formula) -> Iterator[Item]:
        """Yield a formula unchanged for when its variables are numbers, and with hooks otherwise.

        Arithmetic on numbers gives numbers, so its intermediate results need no test.
        """
        otherwise, done = Label(), Label()
        for load in formula.variables:
            test = [*load_callable(type), load, *call(1), *_unless_in(tables.NUMBERS, otherwise)]
            yield from _placed(test, self._code[start])
        yield from (item.copy() for item in self._code[start : formula.stop])
        yield from _placed([("JUMP_FORWARD", done), otherwise], self._code[formula.stop - 1])
        for position in range(start, formula.stop):
            yield from self._one(position)
        yield done


def _placed(steps: list[Step], at: Instr) -> list[Item]:
    """Turn steps into instructions that have the source position of `at`."""
    return [x if isinstance(x, Label) else Instr(*x, location=at.location) for x in steps]


class Site:
    """One instruction and what is known around it, from which a rule makes its replacement.

    A `depth` counts from the top of the stack, which is 1.
    """

    def __init__(self, code: list[Any], position: int, stack: Stack) -> None:
        self._code, self._position, self.stack = code, position, stack
        self.instruction: Any = code[position]
        self.arg = self.instruction.arg
        self.original: Step = self.instruction.name, self.arg

    def near(self, offset: int) -> Any:
        """Return the item that is `offset` places on, which may be a label."""
        return self._code[self._position + offset]

    def name_at(self, offset: int) -> str:
        return getattr(self.near(offset), "name", "")

    def is_constant_in(self, types: Types, depth: int) -> bool:
        """Say whether the value at `depth` is known to be a constant of one of `types`."""
        if depth > 2 or (depth == 2 and self.name_at(-1) not in _SIMPLE_LOADS):
            return False
        return (
            self.name_at(-depth) in opcodes.CONSTANTS and type(self.near(-depth).arg) in types.types
        )

    def unless_typed(self, types: Types, depth: int, target: Label) -> list[Step]:
        """Jump unless the value that is `depth` from the top has one of `types`."""
        if self.is_constant_in(types, depth):
            return []
        test = [*type_of(depth), *_unless_in(types, target)]
        if not types.name:
            return test
        known = Label()
        first = [("LOAD_CONST", types), opcodes.load_attribute("first"), ("IS_OP", 0)]
        return [*type_of(depth), *first, jump_if(True, known), *test, known]

    def either(
        self, checks: Sequence[tuple[Types, int]], fast: list[Step], slow: list[Step]
    ) -> list[Step]:
        """Run `fast` if the value at each check's depth has one of its types, or else `slow`."""
        otherwise, done = Label(), Label()
        tests = [step for check in checks for step in self.unless_typed(*check, otherwise)]
        return [*tests, *fast, ("JUMP_FORWARD", done), otherwise, *slow, done]

    def or_hook(self, name: str, count: int, *checks: tuple[Types, int]) -> list[Step]:
        """Run the original instruction if the checks pass, or else the hook on `count` operands."""
        return self.either(checks, [self.original], apply(HOOKS[name], count))

    def after_hook(self, name: str, types: Types, depth: int = 1) -> list[Step]:
        """Run the original instruction, after a hook has replaced an operand not of `types`."""
        swap: list[Step] = [("SWAP", depth)] * (depth > 1)
        replace = [*swap, *apply(HOOKS[name], 1), *swap]
        return [*self.either([(types, depth)], [], replace), self.original]


def type_of(depth: int, attribute: str = "") -> list[Step]:
    """Push the type of the value at `depth`, or that of its `attribute`."""
    read = [opcodes.load_attribute(attribute)] if attribute else []
    return [*load_callable(type), ("COPY", depth + 2), *read, *call(1)]


def _unless_in(types: Types, target: Label) -> list[Step]:
    """Pop a type, and jump unless it is one of `types`."""
    members = [("LOAD_CONST", types), opcodes.load_attribute("types")]
    return [*members, ("CONTAINS_OP", 0), jump_if(False, target)]


def unless_is(constant: object, target: Label) -> list[Step]:
    """Pop a value, and jump unless it is `constant`."""
    return [("LOAD_CONST", constant), ("IS_OP", 0), jump_if(False, target)]


Rule = Callable[[Site], list[Step] | None]  # None keeps the instruction
RULES: Table[str, Rule] = Table()


def _rewrites(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.enter(names.split(), function)
        return function

    return register


# Operators


@_rewrites("BINARY_OP")
def _binary(site: Site) -> list[Step] | None:
    if site.arg == opcodes.SUBSCRIPT:
        return _subscript(site)
    name = opcodes.BINARY_NAMES[site.arg]
    left = tables.NUMERIC if name.endswith("mod") else tables.OPERANDS  # str % x formats x
    return site.or_hook(name, 2, (left, 2), (tables.OPERANDS, 1))


@_rewrites("COMPARE_OP")
def _compare(site: Site) -> list[Step]:
    slow = apply(HOOKS[opcodes.COMPARISON_NAMES[site.arg % opcodes.COMPARISON_TO_BOOL]], 2)
    if site.arg & opcodes.COMPARISON_TO_BOOL or site.name_at(1) in _TESTS.split():
        slow += apply(HOOKS["truth"], 1)
    return site.either([(tables.OPERANDS, 2), (tables.OPERANDS, 1)], [site.original], slow)


@_rewrites("CONTAINS_OP")
def _contains(site: Site) -> list[Step]:
    slow = apply(HOOKS["is_in"], 2) + [("UNARY_NOT",)] * site.arg
    return site.either([(tables.HASHED, 1)], [site.original], slow)


@_rewrites("UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT CALL_INTRINSIC_1")
def _unary(site: Site) -> list[Step] | None:
    name = getattr(site.arg, "name", site.instruction.name).rpartition("UNARY_")[2]
    hook = {"NEGATIVE": "neg", "POSITIVE": "pos", "INVERT": "invert"}.get(name)
    return site.or_hook(hook, 1, (tables.OPERANDS, 1)) if hook else None


@_rewrites("TO_BOOL")
def _to_bool(site: Site) -> list[Step]:
    return site.or_hook("truth", 1, (tables.TESTABLE, 1))


@_rewrites(_TESTS)
def _test(site: Site) -> list[Step] | None:
    if not opcodes.TESTS_CONVERT or site.name_at(-1) in _GIVE_TRUTH:
        return None
    return site.after_hook("truth", tables.TESTABLE)


@_rewrites("JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP")
def _short_circuit(site: Site) -> list[Step]:
    otherwise, done = Label(), Label()
    test = [*type_of(1), *_unless_in(tables.TESTABLE, otherwise), ("JUMP_FORWARD", done)]
    leave = jump_if("TRUE" in site.instruction.name, site.arg)
    return [("COPY", 1), *test, otherwise, *apply(HOOKS["truth"], 1), done, leave, ("POP_TOP",)]


# Items and attributes


@_rewrites("BINARY_SUBSCR")
def _subscript(site: Site) -> list[Step]:
    return site.or_hook("get_item", 2, (tables.INDEXABLE, 2))


@_rewrites("BINARY_SLICE")
def _slice(site: Site) -> list[Step]:
    slow = [("BUILD_SLICE", 2), *apply(HOOKS["get_item"], 2)]
    return site.either([(tables.INDEXABLE, 3)], [site.original], slow)


@_rewrites("STORE_SUBSCR")
def _store_item(site: Site) -> list[Step]:
    slow = [*apply(HOOKS["set_item"], 3), ("POP_TOP",)]
    # A list would iterate over a value that is stored in a slice of it.
    checks = [(tables.HOLDERS, 2), (tables.PASSIVE, 1)]
    return site.either(checks, [site.original], slow)


@_rewrites("STORE_SLICE")
def _store_slice(site: Site) -> list[Step]:
    return [("BUILD_SLICE", 2), *apply(HOOKS["set_item"], 3), ("POP_TOP",)]


@_rewrites("DELETE_SUBSCR")
def _delete_item(site: Site) -> list[Step]:
    return [*apply(HOOKS["delete_item"], 2), ("POP_TOP",)]


@_rewrites("LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR")
def _load_attribute(site: Site) -> list[Step]:
    """Load an attribute. A method is bound here, so that its call looks like any other."""
    name = str(name_in(site.instruction))
    known = tables.attribute_site(name, False)
    steps: list[Step] = [("LOAD_CONST", known), *apply(HOOKS["get_attribute"], 2)]
    if site.instruction.name == "LOAD_SUPER_ATTR":  # the stack has super, the class and self
        steps = call(1) + steps
    else:
        steps = site.either([(known, 1)], [opcodes.load_attribute(name)], steps)
    return steps + opcodes.make_callable() if loads_method(site.instruction) else steps


@_rewrites("STORE_ATTR")
def _store_attribute(site: Site) -> list[Step]:
    known = tables.attribute_site(site.arg, True)
    slow = [("LOAD_CONST", known), *apply(HOOKS["set_attribute"], 3), ("POP_TOP",)]
    return site.either([(known, 1)], [site.original], slow)


# Instructions that are handed a safe replacement for their operand


@_rewrites("GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE")
def _iterate(site: Site) -> list[Step]:
    return site.after_hook("iterable", tables.ITERABLE)


@_rewrites("DICT_UPDATE DICT_MERGE")
def _merge(site: Site) -> list[Step]:
    return site.after_hook("mapping", tables.HOLDERS)


@_rewrites("BEFORE_WITH LOAD_SPECIAL")
def _with(site: Site) -> list[Step]:
    return [*apply(HOOKS["manager"], 1), site.original]


@_rewrites("FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE")
def _format(site: Site) -> list[Step]:
    name = site.instruction.name
    has_spec = name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and site.arg & 4)
    return site.after_hook("printable", tables.PASSIVE, 2 if has_spec else 1)


@_rewrites("MATCH_CLASS")
def _match(site: Site) -> list[Step]:
    return [("COPY", 3), *apply(HOOKS["check_subject"], 1), ("POP_TOP",), site.original]


# Calls. The hook chooses what to call, and the original instruction calls it. So there is no
# frame in between, and `super()`, `locals()` and warnings see the one that they expect.


def choose_callee(site: Site, has_shortcuts: bool = True) -> list[Step] | None:
    """Have the hook replace a call's callable, unless a shortcut shows that there is no need."""
    if site.name_at(-1) in ("KW_NAMES", "PRECALL"):  # these stay together
        return None
    name = site.instruction.name
    count = site.near(1).arg if name == "KW_NAMES" else site.arg
    above = int(name == "CALL_KW")  # the tuple of keywords
    entries = site.stack[-above - count - 2 :][:2]
    first, depth = above + count, above + count + 2
    if NULL not in entries:
        # A decorator or a comprehension gets its argument as `self`. The rest belong to `with`.
        if count or site.name_at(-1) == "LOAD_SPECIAL":
            return None
        return [*_choose("callee", 2, [1]), site.original]
    depth -= opcodes.NULL_COMES_FIRST
    arguments = list(range(first, above, -1))
    hooked = _choose("callee", depth, arguments)
    if not has_shortcuts:
        return [*hooked, site.original]
    otherwise = Label()
    guess = entries[opcodes.NULL_COMES_FIRST]
    shortcut = _shortcut(site, guess, depth, arguments, otherwise)
    done = Label()
    return [*shortcut, ("JUMP_FORWARD", done), otherwise, *hooked, done, site.original]


_rewrites("KW_NAMES PRECALL CALL CALL_KW")(choose_callee)


def _choose(hook: str, depth: int, arguments: list[int]) -> list[Step]:
    """Replace the callable at `depth` with the hook's choice, given it and the arguments."""
    depths = [depth, *arguments]
    copies: list[Step] = [("COPY", at + 2 + i) for i, at in enumerate(depths)]
    chosen = [*load_callable(HOOKS[hook]), *copies, *call(len(depths))]
    return [*chosen, ("SWAP", depth + 1), ("POP_TOP",)]


def _shortcut(
    site: Site, guess: str | None, depth: int, arguments: list[int], otherwise: Label
) -> list[Step]:
    """Skip the hook if the callable is the one that its name suggests, or was chosen before."""
    if guess in tables.HOLDER_METHODS:
        is_builtin = [*type_of(depth), *unless_is(BuiltinMethodType, otherwise)]
        return [*is_builtin, *type_of(depth, "__self__"), *_unless_in(tables.HOLDERS, otherwise)]
    if guess is None or guess not in tables.SHORTCUTS:
        return _known_callee(depth, otherwise)
    function, types = tables.SHORTCUTS[guess]
    steps = [("COPY", depth), *unless_is(function, otherwise)]
    for at in arguments if types else ():
        steps += site.unless_typed(types, at, otherwise)  # type: ignore[arg-type]
    return steps


def _known_callee(depth: int, otherwise: Label) -> list[Step]:
    """Replace the callable at `depth` with its entry in `chosen_callees`, or else jump."""
    found = Label()
    steps = [*type_of(depth), *_unless_in(tables.PYTHON_CALLABLES, otherwise)]
    steps += [*load_callable(tables.chosen_callees.get), ("COPY", depth + 2), *call(1)]
    steps += [("COPY", 1), opcodes.jump_unless_none(found), ("POP_TOP",)]
    return [*steps, ("JUMP_FORWARD", otherwise), found, ("SWAP", depth + 1), ("POP_TOP",)]


@_rewrites("CALL_FUNCTION_EX")
def _call_unpacking(site: Site) -> list[Step]:
    above = 1 if opcodes.KEYWORDS_ALWAYS_PUSHED else site.arg & 1
    swap: list[Step] = [("SWAP", 2)] * above
    keywords = [1] if above and site.stack[-1] is not NULL else []
    depth = above + 3 - opcodes.NULL_COMES_FIRST
    spread = [*swap, *apply(HOOKS["spread"], 1), *swap]
    return [*spread, *_choose("callee_unpacking", depth, [above + 1, *keywords]), site.original]
