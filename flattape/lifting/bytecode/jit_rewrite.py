"""Rewrites code that `jit` traces, so that every call and attribute goes to the tracer.

The tracer must also see what such code reads of globals and closures. Traced copies of functions
therefore get globals that are filled on demand, and cells that hold an `Unread` until first loaded.
"""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from bytecode import Label

from flattape.lifting.bytecode import opcodes, tables
from flattape.lifting.bytecode.opcodes import Step, apply, call
from flattape.lifting.bytecode.rewrite import RULES, Rule, Site, choose_callee, type_of, unless_is
from flattape.lifting.bytecode.stack import loads_method, name_in
from flattape.lifting.bytecode.tables import live_tracer

__tracebackhide__ = True


class Unread:
    """The content of a closure's cell until it is first loaded, when `read` gives the real one."""

    def __init__(self, read: Callable[[], object]) -> None:
        self.read = read


def _get(owner: object, name: str) -> object:
    return live_tracer.get().get_attribute(owner, name)


def _set(value: object, owner: object, name: str) -> None:
    live_tracer.get().set_attribute(owner, name, value)


def _set_item(value: object, container: object, key: object) -> None:
    live_tracer.get().set_item(container, key, value)


def _key(key: object) -> object:
    live_tracer.get().check_key(key)
    return key


def _is(a: object, b: object) -> bool:
    return live_tracer.get().callee(operator.is_, ())(a, b)


def _refuse(cause: str) -> None:
    live_tracer.get().refuse(cause)


def _handle() -> None:
    """Refuse to trace an exception handler: what raises may depend on unguarded numbers."""
    if not isinstance(sys.exception(), GeneratorExit):
        raised: Any = sys.exc_info()[2]
        line = raised.tb_frame.f_code.co_filename, raised.tb_lineno
        live_tracer.get().refuse(f"It handles a {type(sys.exception()).__name__}.", True, line)


def _load_attribute(site: Site) -> list[Step]:
    steps = call(1) if site.instruction.name == "LOAD_SUPER_ATTR" else []
    steps += [("LOAD_CONST", name_in(site.instruction)), *apply(_get, 2)]
    return steps + opcodes.make_callable() if loads_method(site.instruction) else steps


def _load_cell(site: Site) -> list[Step]:
    done = Label()
    test = [*type_of(1), *unless_is(Unread, done)]
    return [site.original, *test, opcodes.load_attribute("read"), *apply(_invoke, 1), done]


def _invoke(function: Callable[[], object]) -> object:
    return function()


def _store_item(site: Site) -> list[Step]:
    return [*apply(_set_item, 3), ("POP_TOP",)]


def _with_key(name: str, depth: int) -> Rule:
    """Return the usual rule, preceded by a check of the operand that may be a key or an index."""

    def rule(site: Site) -> list[Step] | None:
        if name == "BINARY_OP" and site.arg != opcodes.SUBSCRIPT:
            return RULES[name](site)
        swap: list[Step] = [("SWAP", depth)] * (depth > 1)
        look = site.either([(tables.OPERANDS, depth)], [], [*swap, *apply(_key, 1), *swap])
        return look + (RULES[name](site) or [])

    return rule


def _identity_test(site: Site) -> list[Step] | None:
    if site.name_at(-1) in opcodes.CONSTANTS and site.near(-1).arg is None:
        return None
    return apply(_is, 2) + [("UNARY_NOT",)] * site.arg


def _refused(cause: str) -> Rule:
    return lambda site: [("LOAD_CONST", cause), *apply(_refuse, 1), ("POP_TOP",), site.original]


JIT_RULES: dict[str, Rule] = {
    **RULES,
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), _load_attribute),
    **dict.fromkeys(
        ("KW_NAMES", "PRECALL", "CALL", "CALL_KW"), partial(choose_callee, has_shortcuts=False)
    ),
    "IMPORT_FROM": lambda site: [("COPY", 1), ("LOAD_CONST", site.arg), *apply(_get, 2)],
    "STORE_ATTR": lambda site: [("LOAD_CONST", site.arg), *apply(_set, 3), ("POP_TOP",)],
    **{name: _with_key(name, 1) for name in ("BINARY_SUBSCR", "BINARY_OP")},
    "CONTAINS_OP": _with_key("CONTAINS_OP", 2),
    "STORE_SUBSCR": _store_item,
    "LOAD_DEREF": _load_cell,
    "IS_OP": _identity_test,
    "PUSH_EXC_INFO": lambda site: [
        site.original,
        *opcodes.load_callable(_handle),
        *call(0),
        ("POP_TOP",),
    ],
    "DELETE_ATTR": _refused("It deletes an attribute."),
    "DELETE_GLOBAL": _refused("It deletes a global."),
    "MATCH_CLASS": _refused("It matches a class pattern."),
}


def admit(scalar: type, array: type) -> None:
    """Let operators on these types of symbol do without their hooks."""
    for types in (tables.NUMBERS, tables.NUMERIC, tables.OPERANDS, tables.SCALARS, tables.TESTABLE):
        types.types.add(scalar)
    for types in (
        tables.NUMERIC,
        tables.OPERANDS,
        tables.TESTABLE,
        tables.INDEXABLE,
        tables.ITERABLE,
    ):
        types.types.add(array)
