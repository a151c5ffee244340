"""Noticing that a function and its private copy were compiled with different globals.

Numba freezes globals when it compiles, so after `K = 2; f(x); K = 5` the function uses 2, and a
copy compiled now uses 5. Numbers and functions are compared directly. Where that cannot be done
(arrays, modules' attributes, code loaded from Numba's cache), the two results are compared.
"""

import copy
import types
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import numpy as np
from numba.core import ir, registry

from flattape.native import target

_STABLE_MODULES = {"numpy", "math", "cmath", "operator", "numba", "scipy", "flattape", "random"}


class Audit:
    """Compares `function`, called with `args`, and all that it calls with their private copies."""

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self.changed: str | None = None  # says what differs
        self._needs_trial = False
        self.functions: set[Any] = set()
        self._has_effects = False
        for root in [function, *_dispatchers_in(args)]:
            self._visit(root)

    @property
    def needs_trial(self) -> bool:
        """Whether only a plain call can tell, and making one would go unnoticed."""
        return self._needs_trial and not self._has_effects

    def _visit(self, function: Any) -> None:
        if function in self.functions or function not in target.copies:
            return
        self.functions.add(function)
        ours: dict[str, Any] = {}
        for compiled in target.copies[function].overloads.values():
            ours |= _frozen_values(compiled) or {}
            self._has_effects |= _has_effects(compiled)
        for compiled in function.overloads.values():
            theirs = _frozen_values(compiled)
            for name, value in ours.items():
                if theirs and name in theirs and not _same(theirs[name], value):
                    self.changed = (
                        f"{function.__name__} was compiled with {name} = {theirs[name]!r}"
                    )
                self._needs_trial |= _can_change_unseen(value) or (
                    theirs is None and isinstance(value, Number | tuple | registry.CPUDispatcher)
                )
        for callee in _dispatchers_in(tuple(ours.values())):
            self._visit(callee)


def plain_result(function: Any, args: tuple[Any, ...], to_values: Callable[[Any], Any]) -> Any:
    """What a plain call returns, on copies of the arguments; None if there is no telling."""
    try:
        return function(*to_values(copy.deepcopy(args)))
    except Exception:
        return None


def agree(ours: Any, theirs: Any) -> bool:
    """The tolerance leaves room for the reordered sums of `fastmath` and `parallel`."""
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if isinstance(theirs, float) or (isinstance(theirs, np.ndarray) and theirs.dtype == np.float64):
        scale = np.max(np.abs(theirs), initial=0.0, where=np.isfinite(theirs))
        return np.shape(ours) == np.shape(theirs) and np.allclose(
            ours, theirs, rtol=1e-7, atol=1e-9 * scale + 1e-12, equal_nan=True
        )
    return True


def _frozen_values(compiled: Any) -> dict[str, Any] | None:
    """The globals and closure variables that a compilation read; None if it came from disk."""
    blocks = getattr(compiled.type_annotation, "blocks", None)
    if blocks is None:
        return None
    values, modules = {}, {}
    for block in blocks.values():
        for statement in block.find_insts(ir.Assign):
            value = statement.value
            if isinstance(value, ir.Global | ir.FreeVar):
                values[value.name] = value.value
                modules[statement.target.name] = value.value
            elif isinstance(value, ir.Expr) and value.op == "getattr":
                module = modules.get(value.value.name)
                if _can_change_unseen(module) and isinstance(module, types.ModuleType):
                    member = modules[statement.target.name] = getattr(module, value.attr, None)
                    values[f"{module.__name__}.{value.attr}"] = member
    return values


def _has_effects(compiled: Any) -> bool:
    """Whether it draws random numbers, prints, or calls Python or C through a pointer."""
    text = compiled.library.get_llvm_str()
    return any(
        sign in text for sign in ("random_state", "numba_gil_ensure", "numba.dynamic.globals")
    )


def _dispatchers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _dispatchers_in(item)
    elif isinstance(value, registry.CPUDispatcher):
        yield value


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | Number) and isinstance(b, np.ndarray | Number):
        a, b = np.asarray(a), np.asarray(b)
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")
    if isinstance(a, str | registry.CPUDispatcher):
        return a == b
    return True


def _can_change_unseen(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change_unseen, value))
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] not in _STABLE_MODULES
    return isinstance(value, np.ndarray)
