"""What a function reads from outside: globals, closure variables and attributes of modules."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

_STABLE = {"numpy", "numba", "llvmlite", "scipy", "flattape", "flattape_kernels"}
UNKNOWN = object()  # in place of what the bytecode does not tell


def is_stable(module: str | None) -> bool:
    """Whether its contents follow from the versions of the packages."""
    package = (module or "?").partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _STABLE
    filename = getattr(sys.modules.get(package), "__file__", None)  # a script may have its name
    return filename is None or filename.startswith((sys.base_prefix, sys.base_exec_prefix))


def reads_of(function: FunctionType) -> dict[str, Any]:
    """By name; an attribute of one of the user's modules as "module.name"."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is still empty
            cells[name] = cell.cell_contents
    found = dict(cells)
    for code in with_nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            name = step.argval
            if step.opname == "IMPORT_NAME" and not is_stable(name):
                found[f"import {name}"] = UNKNOWN
            namespace = _namespace(step.opname, function.__globals__, cells)
            if namespace and name in namespace:
                found[name] = namespace[name]
                found |= _attributes(found[name], steps, position + 1)
    return found


def _namespace(opname: str, names: dict[str, Any], cells: dict[str, Any]) -> Any:
    return names if opname == "LOAD_GLOBAL" else cells if opname == "LOAD_DEREF" else None


def _attributes(value: Any, steps: list[dis.Instruction], position: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while isinstance(value, ModuleType) and not is_stable(value.__name__):
        step = steps[position]
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return found | {f"{value.__name__}.*": UNKNOWN}  # the module is passed on
        name = f"{value.__name__}.{step.argval}"
        value = found[name] = getattr(value, step.argval, None)
        position += 1
    return found


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
