"""Works out what lies on the stack before each instruction, as far as a call's hook needs it."""

import sys
from inspect import CO_GENERATOR
from typing import Any

from bytecode import Bytecode, Instr, Label
from bytecode.instr import TryBegin

from flattape.lifting.bytecode.opcodes import NULL_COMES_FIRST

NULL = object()
# Each entry is NULL, or else a guess at the name that it was loaded by, or None.
Stack = tuple[Any, ...]

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def loads_method(instruction: Instr) -> bool:
    """Say whether an instruction pushes both entries that begin a call; lifted, one is NULL."""
    name = instruction.name
    arg: Any = instruction.arg
    flagged = name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR") and type(arg) is tuple
    return name == "LOAD_METHOD" or (flagged and arg[0])


def name_in(instruction: Instr) -> str | None:
    """Return the name of the variable or attribute that an instruction refers to, if any."""
    arg: Any = instruction.arg
    name = arg[-1] if type(arg) is tuple and arg else getattr(arg, "name", arg)
    return name if type(name) is str else None


def _after(stack: Stack, instruction: Instr, jump: bool) -> Stack:
    effect = instruction.stack_effect(jump)
    stack = stack + (None,) * effect if effect >= 0 else stack[:effect]
    if instruction.name == "PUSH_NULL":
        return (*stack[:-1], NULL)
    if instruction.name in _CALLS:
        return (*stack[:-1], None)
    if loads_method(instruction):
        entries = NULL, name_in(instruction)
        return stack[:-2] + (entries if NULL_COMES_FIRST else entries[::-1])
    if instruction.name.startswith("LOAD_"):
        return (*stack[:-1], name_in(instruction))
    return stack


def stacks_before(code: Bytecode) -> dict[int, Stack]:
    """Return the stack before each position in `code`, except those that nothing leads to."""
    items = list(code)
    places = {item: i for i, item in enumerate(items) if isinstance(item, Label)}
    # RETURN_GENERATOR pushes a value, but its declared effect used not to say so.
    is_sent_first = code.flags & CO_GENERATOR and sys.version_info < (3, 13)
    stacks: dict[int, Stack] = {}
    pending: list[tuple[int, Stack]] = [(0, (None,) if is_sent_first else ())]
    handlers = {}
    protected: TryBegin | None = None
    for position, item in enumerate(items):  # a jump may enter a protected range anywhere
        if not isinstance(item, Instr | Label):
            protected = item if isinstance(item, TryBegin) else None
        handlers[position] = protected
    while pending:
        position, stack = pending.pop()
        while position < len(items) and position not in stacks:
            item, stacks[position] = items[position], stack
            if isinstance(item, Instr):
                handler: Any = handlers[position]
                if handler is not None and len(stack) >= handler.stack_depth:
                    unwound = stack[: handler.stack_depth] + (None,) * (1 + handler.push_lasti)
                    pending.append((places[handler.target], unwound))
                if isinstance(item.arg, Label):
                    pending.append((places[item.arg], _after(stack, item, jump=True)))
                if item.is_final():
                    break
                stack = _after(stack, item, jump=False)
            position += 1
    return stacks
