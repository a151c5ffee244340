"""Converts between borrowed plain arrays and the traced views through which they are used."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np

from flattape.eager.values.array import Array, Flat
from flattape.eager.values.borrowed import borrower, loans
from flattape.eager.values.operands import SEQUENCES, array_behind, hides_traced
from flattape.eager.values.var import Var, scalar_from_word
from flattape.introspect.search import check_nothing_hidden, hides_handles
from flattape.lifting.bytecode.tables import PASSIVE
from flattape.native.calls.typed_trees import rebuilt

_PASSIVE = PASSIVE.types
MAX_DEPTH = 64  # the most axes that an array has; deeper lists may contain themselves


def is_plain_array(value: object) -> TypeGuard[np.ndarray]:
    return issubclass(type(value), np.ndarray)  # isinstance would believe an Array


def carries_traced(items: Iterable[Any], depth: int = 0) -> bool:
    """Say whether any item is traced or borrowed, or is a sequence that holds such a value."""
    for item in items:
        cls = type(item)
        if cls in _PASSIVE:
            continue
        if cls is Var or cls is Array or cls in array_behind:
            return True
        if cls is np.flatiter:
            cls, item = np.ndarray, item.base
        if issubclass(cls, np.ndarray):
            if loans and borrower(item):
                return True
            item = item.ravel().tolist() if cls is np.ndarray and item.dtype.kind == "O" else ()
        elif not issubclass(cls, SEQUENCES):
            continue
        if _PASSIVE.issuperset(map(type, item)):
            continue
        if depth >= MAX_DEPTH:
            if hides_traced(item) or hides_handles(item):
                return True
        elif carries_traced(item, depth + 1):
            return True
    return False


def traced_view(value: object) -> Any:
    """Return a borrowed array as a traced one with the same memory, and anything else as it is."""
    if type(value) is np.flatiter and loans and borrower(value.base):
        return Flat(traced_view(value.base))
    if not loans or not is_plain_array(value) or (recording := borrower(value)) is None:
        return value
    if type(value) is not np.ndarray or value.dtype != np.float64:
        what = value.dtype if type(value) is np.ndarray else type(value).__name__
        Array(recording, np.empty(0)).lack_rule(f"a view of its memory as {what}")
    return Array(recording, value)


def traced_views(
    value: Any, containers: type | tuple[type, ...] = (list, tuple, dict), depth: int = 0
) -> Any:
    """Apply `traced_view`, also within containers, which are copied only if that changes them."""
    if not loans or not issubclass(type(value), containers):
        return traced_view(value)
    if depth > MAX_DEPTH:
        check_nothing_hidden(f"Code that takes containers nested over {MAX_DEPTH} deep", value)
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    if _PASSIVE.issuperset(map(type, old)):
        return value
    new = [traced_views(item, containers, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        value = value.copy()
        value.update(zip(list(value), new, strict=True))
        return value
    return rebuilt(value, new)


def plain_views(result: Any) -> Any:
    """Undo `traced_view`, so that an array stays itself and its views outlive the recording."""
    if not loans:
        return result
    if type(result) is Array and not result.start and borrower(result.words):
        return result.words
    if type(result) in (tuple, list) and Array in map(type, result):
        items = [plain_views(item) for item in result]
        if any(a is not b for a, b in zip(result, items, strict=True)):
            return type(result)(items)
    return result


def entry_of(array: np.ndarray, word: float) -> Var | float:
    """Return the `Var` that a NaN read from `array` stands for, or the NaN if it is no handle."""
    recording = borrower(array) if loans else None
    if recording is None:
        return word
    recording.check_live()
    return scalar_from_word(recording, word)
