"""Finds what a traced function has changed outside itself, so that it can be done for real."""

import dis
from collections.abc import Iterator
from operator import setitem
from types import CodeType
from typing import Any

import numpy as np

from flattape.device import cuda_device, is_on_device
from flattape.errors import Line
from flattape.introspect.objects import same_parts
from flattape.replay.graph.graph import Output
from flattape.replay.outside.outside import Outside, Write, contents
from flattape.replay.refusal import Unreplayable

_UNSET = object()


def writes(outside: Outside, codes: list[CodeType]) -> Iterator[Write]:
    """Yield the writes that were held back. The `codes` that have run give their lines."""
    yield from outside.stored.values()
    for namespace in outside.namespaces.values():
        for name, value in namespace.items():
            if value is not namespace.as_read.get(name, _UNSET):
                yield Write(setitem, namespace.real, name, value, _store_of(name, codes))
    for cell, own, first, name in outside.cells:
        if own.cell_contents is not first[0]:
            yield Write(setattr, cell, "cell_contents", own.cell_contents, _store_of(name, codes))
    for container, shadow, held in outside.containers:
        owners = [id(owner) for owner in outside.owner_of(shadow)]
        has_changed = not same_parts(contents(shadow), held)
        if owners and (has_changed or any(key in owners for key, _ in outside.stored)):
            cause = "It changes an object whose __dict__ it uses."
            raise Unreplayable(cause, line=outside.reads.line(outside.register_of(shadow)))
        if has_changed:
            items = list(shadow.items() if isinstance(shadow, dict) else shadow)
            line = outside.lines.get(id(shadow)) or outside.reads.line(outside.register_of(shadow))
            yield Write(_refill, container, None, items, line)
    for array, tensor in outside.arrays:
        if id(tensor) in outside.lines:
            line = outside.lines[id(tensor)]
            others = [x for x, _ in outside.arrays if x is not array and type(x) is np.ndarray]
            if any(np.may_share_memory(array, other) for other in others):
                raise Unreplayable("It writes to an array that overlaps another.", line=line)
            yield Write(_overwrite, array, None, tensor.copy(), line)


def _overwrite(array: np.ndarray, key: None, values: Output) -> None:
    array[...] = cuda_device().download(values) if is_on_device(values) else values


def _refill(container: Any, key: None, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _store_of(name: str, codes: list[CodeType]) -> Line | None:
    """Return the first line in `codes` that assigns to a global or nonlocal `name`."""
    for code in codes:
        for step in dis.get_instructions(code):
            is_to_cell = step.opname == "STORE_DEREF" and name in code.co_freevars
            if (is_to_cell or step.opname == "STORE_GLOBAL") and step.argval == name:
                return code.co_filename, step.positions.lineno  # type: ignore[union-attr, return-value]
    return None
