"""Finds what a function reads from outside: globals, closure variables and modules' attributes."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from numbers import Number
from types import CodeType, FunctionType, ModuleType

from flattape.origins import is_pure, is_stable

_IMPURE_BUILTINS = {"eval", "exec", "globals", "input", "open", "__import__"}
UNKNOWN = object()  # in place of what the bytecode does not tell


def reads_of(function: FunctionType) -> dict[str, object]:
    """Return the values that a function reads, by name. A module's attribute is "module.name"."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is still empty
            cells[name] = cell.cell_contents
    found = dict(cells)
    for code in with_nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            name = step.argval
            if step.opname == "IMPORT_NAME" and not is_pure(name):
                found[f"import {name}"] = UNKNOWN
            elif step.opname == "LOAD_GLOBAL" and name in _IMPURE_BUILTINS:
                found[name] = UNKNOWN
            namespace = _namespace(step.opname, function.__globals__, cells)
            if namespace and name in namespace:
                found[name] = namespace[name]
                found |= _attributes(found[name], steps, position + 1)
    return found


def _namespace(
    opname: str, names: dict[str, object], cells: dict[str, object]
) -> dict[str, object] | None:
    """Return the globals or the cells, if the instruction loads from one of them."""
    return names if opname == "LOAD_GLOBAL" else cells if opname == "LOAD_DEREF" else None


def _attributes(value: object, steps: list[dis.Instruction], position: int) -> dict[str, object]:
    """Return the attributes that the instructions from `position` on read of a module."""
    found: dict[str, object] = {}
    while isinstance(value, ModuleType):
        step, module = steps[position], value.__name__
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if not is_pure(module) and (is_stable(module) or not is_attribute):
            return found | {f"{module}.*": UNKNOWN}  # it is like `os`, or is passed on
        if not is_attribute:
            break
        value = (
            vars(value).get(step.argval) if is_pure(module) else getattr(value, step.argval, None)
        )
        if not is_pure(module) or isinstance(value, Number):
            found[f"{module}.{step.argval}"] = value
        position += 1
    return found


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all those that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
