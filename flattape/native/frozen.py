"""Noticing that a function and its private copy were compiled with different globals.

Numba freezes globals when it compiles, so after `K = 2; f(x); K = 5` the function uses 2, and a
copy compiled now uses 5. The frozen objects are compared directly. Where that cannot tell (arrays,
modules' attributes, overloads, Numba's disk cache), a trial call of the plain function decides.
"""

import copy
from collections.abc import Callable, Iterator
from numbers import Number
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import caching, ir, registry, types

from flattape.native import target

_STABLE_MODULES = {"numpy", "math", "cmath", "operator", "numba", "scipy", "flattape", "random"}


class Audit:
    """Compares `function`, called with `args`, and all that it calls with their private copies."""

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self.changed: str | None = None  # says what differs
        self.functions: set[Any] = set()
        self._root = function
        self._is_uncertain = self._has_effects = False
        for root in [function, *_dispatchers_in(args)]:
            self._visit(root)

    @property
    def needs_trial(self) -> bool:
        """Whether only a plain call can tell, and making one would go unnoticed."""
        return self._is_uncertain and not self._has_effects

    def compare(self, words: Any, values: Any, expected: Any, args: Any) -> None:
        """Judge a trial: the twin returned `words` with these `values`, the function `expected`."""
        if _agree(values, expected, words):
            return
        options = [function.targetoptions for function in self.functions]
        if any(option.get("fastmath") or option.get("parallel") for option in options):
            # These round differently from the twin, so ask Numba itself for a second opinion.
            again = plain_result(_recompiled(self._root, {}), args)
            if again is None or _agree(again, expected, words):
                return
        self.changed = f"{self._root.__name__} gives another result when it is compiled again"

    def _visit(self, function: Any) -> None:
        if function in self.functions or function not in target.copies:
            return
        self.functions.add(function)
        ours: dict[str, Any] = {}
        for compiled in target.copies[function].overloads.values():
            ours |= _frozen_values(compiled)
            self._has_effects |= _has_effects(compiled)
        if function.overloads:
            self._is_uncertain |= any(map(_can_change_unseen, ours.values()))
        if not isinstance(function._cache, caching.NullCache):
            constants = Number | tuple | np.ndarray | registry.CPUDispatcher
            self._is_uncertain |= any(isinstance(value, constants) for value in ours.values())
        code = function.py_func.__code__
        for compiled in function.overloads.values():
            for name, theirs in _frozen_values(compiled).items():
                is_named = name in code.co_names or name in code.co_freevars
                if name in ours and not _same(theirs, ours[name], by_identity=is_named):
                    self.changed = f"{function.__name__} was compiled with {name} = {theirs!r}"
        for callee in _dispatchers_in(tuple(ours.values())):
            self._visit(callee)


def copied(args: tuple[Any, ...], to_values: Callable[[Any], Any]) -> Any:
    """Plain copies of the arguments for a trial; None if they cannot be copied."""
    try:
        return to_values(copy.deepcopy(args))
    except Exception:
        return None


def plain_result(function: Any, args: Any) -> Any:
    """What a plain call returns; None if there is no telling."""
    try:
        return function(*copy.deepcopy(args))
    except Exception:
        return None


def _agree(ours: Any, theirs: Any, words: Any) -> bool:
    """Of an array only the active entries count, since the others may be uninitialised."""
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs, words))
    if isinstance(theirs, np.ndarray) and theirs.dtype == np.float64:
        if not np.shape(ours) == np.shape(words) == theirs.shape:
            return False
        ours, theirs = ours[np.isnan(words)], theirs[np.isnan(words)]
    elif not isinstance(theirs, float):
        return True
    scale = np.max(np.abs(theirs), initial=0.0, where=np.isfinite(theirs))
    return bool(np.allclose(ours, theirs, rtol=1e-9, atol=1e-12 * scale, equal_nan=True))


def _recompiled(value: Any, done: dict[Any, Any]) -> Any:
    """A new dispatcher for the function and, through its globals, for those that it calls."""
    if not isinstance(value, registry.CPUDispatcher):
        return value
    if value not in done:
        old = value.py_func
        names, cells = dict(old.__globals__), [CellType() for _ in old.__closure__ or ()]
        new = FunctionType(old.__code__, names, old.__name__, old.__defaults__, tuple(cells))
        done[value] = registry.CPUDispatcher(new, value.locals, dict(value.targetoptions))
        for name in names.keys() & old.__code__.co_names:
            names[name] = _recompiled(names[name], done)
        for cell, source in zip(cells, old.__closure__ or (), strict=True):
            cell.cell_contents = _recompiled(source.cell_contents, done)
    return done[value]


def _frozen_values(compiled: Any) -> dict[str, Any]:
    """The globals and closure variables that a compilation read; none if it came from disk."""
    blocks = getattr(compiled.type_annotation, "blocks", {})
    values, modules = {}, {}
    for block in blocks.values():
        for statement in block.find_insts(ir.Assign):
            value = statement.value
            if isinstance(value, ir.Global | ir.FreeVar):
                values[value.name] = value.value
                modules[statement.target.name] = value.value
            elif isinstance(value, ir.Expr) and value.op == "getattr":
                module = modules.get(value.value.name)
                if _can_change_unseen(module) and isinstance(module, ModuleType):
                    member = modules[statement.target.name] = getattr(module, value.attr, None)
                    values[f"{module.__name__}.{value.attr}"] = member
    return values


def _has_effects(compiled: Any) -> bool:
    """Whether it draws random numbers, prints, or calls Python or C through a pointer."""
    text = compiled.library.get_llvm_str()
    kinds = compiled.type_annotation.typemap.values()
    calls_c = any(
        isinstance(x, types.ExternalFunctionPointer | types.ExternalFunction) for x in kinds
    )
    return calls_c or "random_state()" in text or "call void @numba_gil_ensure" in text


def _dispatchers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _dispatchers_in(item)
    elif isinstance(value, registry.CPUDispatcher):
        yield value


def _same(a: Any, b: Any, by_identity: bool) -> bool:
    """Without `by_identity`, other objects pass: Numba makes some afresh for each compilation."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(_same(x, y, by_identity) for x, y in zip(a, b, strict=True))
    if isinstance(a, np.ndarray | Number) and isinstance(b, np.ndarray | Number):
        a, b = np.asarray(a), np.asarray(b)
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")
    if isinstance(a, str | registry.CPUDispatcher):
        return a == b
    return a is b or not by_identity


def _can_change_unseen(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change_unseen, value))
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in _STABLE_MODULES
    if isinstance(value, FunctionType):  # an overload, which reads globals of its own
        return str(value.__module__).partition(".")[0] not in _STABLE_MODULES
    return isinstance(value, np.ndarray)
