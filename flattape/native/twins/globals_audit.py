"""Noticing that a function and its private copy were compiled with different globals.

Numba freezes globals when it compiles, so after `K = 2; f(x); K = 5` the function uses 2, and a
copy compiled now uses 5. What Numba froze is compared directly, as far as it has kept that. For the
rest (folded arrays, modules' attributes, Numba's disk cache), a trial of the plain call decides.
"""

import copy
from collections.abc import Callable
from numbers import Number
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
from numba.core import caching, registry

from flattape.errors import FrozenGlobalError, describe
from flattape.native.cache import disk, frozen_values
from flattape.native.cache.sources import stamp
from flattape.native.llvm.notes import RANDOM
from flattape.native.runtime import random_states
from flattape.native.twins.twin import Twin, forget
from flattape.origins import is_stable
from flattape.tape.interrupts import raise_interrupt_behind

_MOST_TRIALS = 5
Result = TypeVar("Result")


class Audit:
    """Compares what a twin has frozen with what its function and all the callees have."""

    def __init__(self, twin: Twin) -> None:
        """Raises if they are known to differ."""
        self._twin, self._trial = twin, None
        self._functions = [f for f in twin.sources.dispatchers if f.py_func in twin.sources.reads]
        if difference := frozen_values.difference(twin.sources):
            self._fail(difference)

    def call(
        self,
        args: Any,
        run: Callable[[bool], tuple[Result, Any]],
        values_of_args: Callable[[Any], Any] = lambda args: args,
        values_of_result: Callable[[Any], Any] = lambda words: words,
    ) -> Result:
        """Make one of a twin's first calls, and raise if a plain call with `args` disagrees.

        `run` returns its result and, if it is passed True, the words of the function's own.
        """
        if not self._try_plain_call(args, values_of_args):
            self._twin.is_audited = True
            return run(False)[0]
        result, words = run(True)
        self._judge(words, values_of_result)
        return result

    def _try_plain_call(self, args: Any, to_values: Callable[[Any], Any]) -> bool:
        """Make one on copies of the arguments, if only that can tell and it would go unnoticed."""
        unnoticed = set() if self._has_option("parallel") else {RANDOM}
        if self._twin.effects <= unnoticed and self._is_uncertain():
            try:
                self._args = to_values(copy.deepcopy(args))
            except Exception:
                return False
            self._trial = _plain_outcome(self._twin.function(), self._args)
        return self._trial is not None

    def _judge(self, words: Any, to_values: Callable[[Any], Any]) -> None:
        """Raise unless the twin's result, `words`, agrees with the plain call's."""
        twin = self._twin
        assert self._trial is not None
        expected = self._trial[0]
        if expected is None or not _agree(to_values(words), expected, words):
            # The twin may round differently, so ask Numba itself for a second opinion.
            again = _plain_outcome(_recompiled(twin.function(), {}), self._args)
            if again is not None and not (
                _agree(again[0], expected, words) and _agree(again[1], self._trial[1])
            ):
                self._fail(f"{twin.name} gives another result when it is compiled again")
        twin.trials += 1
        if isinstance(expected, float) and not expected and twin.trials < _MOST_TRIALS:
            return  # a zero would come out of the wrong constants too
        disk.write(self._key_of_trial(), [], True)
        twin.is_audited = True

    def _has_option(self, name: str) -> bool:
        return any(function.targetoptions.get(name) for function in self._functions)

    def _is_uncertain(self) -> bool:
        constants = Number | tuple | np.ndarray | registry.CPUDispatcher
        for function in self._functions:
            reads = self._twin.sources.reads[function.py_func]
            ours = [x for name, x in reads.items() if "." not in name or not is_stable(name)]
            if function.overloads and any(map(_can_change_unseen, ours)):
                return True
            if any(isinstance(value, constants) for value in ours):
                if function.overloads and function.targetoptions.get("parallel"):
                    return True  # Numba folds constants into its parallel loops
                if _is_cached(function) and not disk.read(self._key_of_trial(), []):
                    return True
        return False

    def _key_of_trial(self) -> str | None:
        """A trial holds in later processes too, until Numba writes to its own cache again."""
        indices = [f._cache._cache_file._index_path for f in self._functions if _is_cached(f)]
        stamps = sorted((path, stamp(path)) for path in indices)
        return self._twin.sources.key("trial", stamps) if stamps else None

    def _fail(self, difference: str) -> None:
        for function in self._twin.sources.dispatchers:
            forget(function)
        cause = f"{difference}: a global has changed since Numba compiled it and froze its value."
        fix = "Pass that value as an argument, or call .recompile() on the function that reads it."
        raise FrozenGlobalError(describe(cause, fix))


def _is_cached(function: Any) -> bool:
    return isinstance(getattr(function, "_cache", None), caching.FunctionCache)


def _plain_outcome(function: Any, args: Any) -> Any:
    """A plain call's result and arguments, or None if it fails. It uses up no random numbers."""
    states = random_states.get()
    try:
        args = copy.deepcopy(args)
        return function(*args), args
    except Exception as error:
        raise_interrupt_behind(error)
        return None
    finally:
        random_states.put(states)


def _agree(ours: Any, theirs: Any, words: Any = None) -> bool:
    """Given the twin's `words`, only active entries count, since others may be uninitialised."""
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        parts = [ours, theirs] if words is None else [ours, theirs, words]
        return len(ours) == len(theirs) and all(map(_agree, *parts))
    if isinstance(theirs, np.ndarray) and theirs.dtype == np.float64:
        if not np.shape(ours) == np.shape(theirs if words is None else words) == theirs.shape:
            return False
        if words is not None:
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
