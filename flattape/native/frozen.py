"""Noticing that a function and its private copy were compiled with different globals.

Numba freezes globals when it compiles, so after `K = 2; f(x); K = 5` the function uses 2, and a
copy compiled now uses 5. The frozen objects are compared directly. Where that cannot tell (arrays,
modules' attributes, overloads, Numba's disk cache), a trial call of the plain function decides.
"""

import copy
import ctypes
from collections import defaultdict
from collections.abc import Callable
from numbers import Number
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import _helperlib
from numba.core import caching, ir, registry

from flattape.errors import FrozenGlobalError, describe
from flattape.native.notes import RANDOM
from flattape.native.reads import is_stable, with_nested
from flattape.native.twin import Twin, forget

_RANDOM_STATE_BYTES = 2516


class Audit:
    """Compares what a twin has frozen with what its function and all the callees have."""

    def __init__(self, twin: Twin) -> None:
        """Raises if they are known to differ."""
        self._twin, self._expected = twin, None
        reads = twin.sources.reads
        self._functions = [f for f in twin.sources.dispatchers if f.py_func in reads]
        # A compilation holds the statements of the functions that Numba has inlined, too.
        readers = defaultdict(list)
        for function, values in reads.items():
            for code in with_nested(function.__code__):
                for line in {line for _, _, line in code.co_lines()}:
                    readers[code.co_filename, line].append(values)
        for function in self._functions:
            for compiled in function.overloads.values():
                self._compare_directly(function.py_func.__name__, compiled, readers)

    def try_plain_call(self, args: Any, to_values: Callable[[Any], Any]) -> bool:
        """Make one on copies of the arguments, if only that can tell and it would go unnoticed."""
        unnoticed = set() if self._has_option("parallel") else {RANDOM}
        if self._twin.effects <= unnoticed and self._is_uncertain():
            try:
                self._args = to_values(copy.deepcopy(args))
            except Exception:
                return False
            self._expected = _plain_result(self._twin.function(), self._args)
        return self._expected is not None

    def judge(self, words: Any, to_values: Callable[[Any], Any]) -> None:
        """Raise unless the twin's result, `words`, agrees with the plain call's."""
        if self._expected is not None and not _agree(to_values(words), self._expected, words):
            again = None
            if is_rounded := self._has_option("fastmath") or self._has_option("parallel"):
                # These round differently from the twin, so ask Numba itself for a second opinion.
                again = _plain_result(_recompiled(self._twin.function(), {}), self._args)
            if not is_rounded or not (again is None or _agree(again, self._expected, words)):
                self._fail(f"{self._twin.name} gives another result when it is compiled again")
        self._twin.is_audited = True

    def _has_option(self, name: str) -> bool:
        return any(function.targetoptions.get(name) for function in self._functions)

    def _is_uncertain(self) -> bool:
        constants = Number | tuple | np.ndarray | registry.CPUDispatcher
        for function in self._functions:
            ours = self._twin.sources.reads[function.py_func].values()
            if function.overloads and any(map(_can_change_unseen, ours)):
                return True
            is_cached = isinstance(getattr(function, "_cache", None), caching.FunctionCache)
            if is_cached and any(isinstance(value, constants) for value in ours):
                return True
        return False

    def _compare_directly(self, name: str, compiled: Any, readers: dict[Any, Any]) -> None:
        for theirs in _frozen_values(compiled):
            candidates = readers[theirs.loc.filename, theirs.loc.line]
            ours = [values[theirs.name] for values in candidates if theirs.name in values]
            if ours and not any(_same(theirs.value, value) for value in ours):
                self._fail(f"{name} was compiled with {theirs.name} = {theirs.value!r}")

    def _fail(self, difference: str) -> None:
        for function in self._twin.sources.dispatchers:
            forget(function)
        cause = f"{difference}: a global has changed since Numba compiled it and froze its value."
        fix = "Pass that value as an argument, or call .recompile() on the function that reads it."
        raise FrozenGlobalError(describe(cause, fix))


def _plain_result(function: Any, args: Any) -> Any:
    """What a plain call returns; None if there is no telling. It uses up no random numbers."""
    states = _helperlib.rnd_get_np_state_ptr(), _helperlib.rnd_get_py_state_ptr()
    saved = [ctypes.string_at(state, _RANDOM_STATE_BYTES) for state in states]
    try:
        return function(*copy.deepcopy(args))
    except Exception:
        return None
    finally:
        for state, content in zip(states, saved, strict=True):
            ctypes.memmove(state, content, _RANDOM_STATE_BYTES)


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


def _frozen_values(compiled: Any) -> list[Any]:
    """The globals and closure variables that a compilation read; none if it came from disk."""
    blocks = getattr(compiled.type_annotation, "blocks", {})
    sources = [s.value for block in blocks.values() for s in block.find_insts(ir.Assign)]
    return [source for source in sources if isinstance(source, ir.Global | ir.FreeVar)]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | Number) and isinstance(b, np.ndarray | Number):
        a, b = np.asarray(a), np.asarray(b)
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")
    return a == b if isinstance(a, str) else a is b


def _can_change_unseen(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change_unseen, value))
    if isinstance(value, ModuleType):
        return not is_stable(value.__name__)
    if isinstance(value, FunctionType):  # an overload, which reads globals of its own
        return not is_stable(value.__module__)
    if isinstance(value, registry.CPUDispatcher):
        return value.targetoptions.get("inline", "never") != "never"
    return isinstance(value, np.ndarray)
