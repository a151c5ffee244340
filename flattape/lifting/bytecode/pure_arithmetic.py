"""Finds stretches of pure arithmetic, in which it is enough to test each input's type once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from bytecode import Instr

from flattape.lifting.bytecode import opcodes
from flattape.lifting.bytecode.opcodes import Item, Step

_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST_BORROW", "LOAD_FAST_BORROW"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
}
_CALL_ENTRIES = 2  # on the stack, for the call to `type` that tests a variable


class Formula(NamedTuple):
    """A stretch of instructions on one line that only load values and do arithmetic on them."""

    stop: int  # the position after its last operator
    variables: list[Step]  # a load of each variable that is an operand


def unpaired(items: list[Item]) -> Iterator[Item]:
    """Yield the items, splitting each instruction that does two loads, or a store and a load."""
    for item in items:
        if isinstance(item, Instr) and item.name in _PAIRS:
            args: Any = item.arg
            for name, arg in zip(_PAIRS[item.name], args, strict=True):
                yield Instr(name, arg, location=item.location)
        else:
            yield item


def _load(item: Instr) -> Step | None:
    """Return a step that loads the same variable as `item`, or None if `item` loads none."""
    if item.name.startswith("LOAD_FAST") and item.name != "LOAD_FAST_AND_CLEAR":
        return opcodes.LOAD_CHECKED, item.arg
    if item.name == "LOAD_DEREF" or (item.name == "LOAD_GLOBAL" and not item.arg[0]):  # type: ignore[index]
        return item.name, item.arg
    return None


def formula_at(items: list[Any], start: int) -> Formula | None:
    """Return the formula that begins at `start`, if testing only its variables saves tests."""
    stack: list[Step | str] = []  # a variable's load, "constant" or "result"
    variables: list[Step] = []
    tests, beneath, stop = 0, 0, start
    for position in range(start, len(items)):
        item = items[position]
        if not isinstance(item, Instr) or item.lineno != items[start].lineno:
            break
        is_binary = item.name == "BINARY_OP" and item.arg != opcodes.SUBSCRIPT
        count = 2 if is_binary or item.name == "COMPARE_OP" else int(item.name == "UNARY_NEGATIVE")
        if item.name in opcodes.CONSTANTS and type(item.arg) in (int, float):
            stack.append("constant")
        elif load := _load(item):
            stack.append(load)
        elif count:
            while len(stack) < count:  # it was on the stack before the formula began
                beneath += 1
                stack.insert(0, ("COPY", beneath + _CALL_ENTRIES))
            for operand in stack[-count:]:
                tests += operand != "constant"
                if not isinstance(operand, str) and operand not in variables:
                    variables.append(operand)
            stack[-count:], stop = ["result"], position + 1
        else:
            break
    return Formula(stop, variables) if len(variables) < tests else None
