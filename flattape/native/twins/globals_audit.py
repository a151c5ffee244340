"""Notices that a function and its private copy were compiled with different globals.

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
from numba.core import caching
from numba.core.registry import CPUDispatcher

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
_ToValues = Callable[[object], Any]  # replaces the handles in its argument with their values
_Outcome = tuple[object, tuple[object, ...]]  # a call's result, and its arguments afterwards


class Audit:
    """Compares what a twin has frozen with what its function and all the callees have."""

    _trial: _Outcome | None

    def __init__(self, twin: Twin) -> None:
        """Raise `FrozenGlobalError` if the frozen values are already known to differ."""
        self._twin, self._trial = twin, None
        self._functions = [f for f in twin.sources.dispatchers if f.py_func in twin.sources.reads]
        if difference := frozen_values.difference(twin.sources):
            self._fail(difference)

    def call(
        self,
        args: tuple[object, ...],
        run: Callable[[bool], tuple[Result, object]],
        values_of_args: _ToValues = lambda args: args,
        values_of_result: _ToValues = lambda words: words,
    ) -> Result:
        """Make one of a twin's first calls, and raise if a plain call with `args` disagrees.

        `run` returns its result and, if it is passed True, the words that the function returned.
        """
        if not self._try_plain_call(args, values_of_args):
            self._twin.is_audited = True
            return run(False)[0]
        result, words = run(True)
        self._judge(words, values_of_result)
        return result

    def _try_plain_call(self, args: tuple[object, ...], to_values: _ToValues) -> bool:
        """Make a trial of the plain call on copies of the arguments, and say whether it ran.

        A trial is made only if nothing else can tell, and if its effects would go unnoticed.
        """
        unnoticed = set() if self._has_option("parallel") else {RANDOM}
        if self._twin.effects <= unnoticed and self._is_uncertain():
            try:
                self._args = to_values(copy.deepcopy(args))
            except Exception:
                return False
            self._trial = _plain_outcome(self._twin.function(), self._args)
        return self._trial is not None

    def _judge(self, words: object, to_values: _ToValues) -> None:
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
        """Say whether Numba may have frozen a value that cannot be compared directly."""
        constants = Number | tuple | np.ndarray | CPUDispatcher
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
        """Return the key under which a passed trial is kept, or None if it cannot be kept.

        A trial holds in later processes too, until Numba writes to its own cache again.
        """
        indices = [f._cache._cache_file._index_path for f in self._functions if _is_cached(f)]
        stamps = sorted((path, stamp(path)) for path in indices)
        return self._twin.sources.key("trial", stamps) if stamps else None

    def _fail(self, difference: str) -> None:
        for function in self._twin.sources.dispatchers:
            forget(function)
        cause = f"{difference}: a global has changed since Numba compiled it and froze its value."
        fix = "Pass that value as an argument, or call .recompile() on the function that reads it."
        raise FrozenGlobalError(describe(cause, fix))


def _is_cached(function: CPUDispatcher) -> bool:
    return isinstance(getattr(function, "_cache", None), caching.FunctionCache)


def _plain_outcome(function: CPUDispatcher, args: tuple[object, ...]) -> _Outcome | None:
    """Call a function on copies of `args`, and return the result and those copies.

    Return None if the call fails. It uses up no random numbers.
    """
    states = random_states.get()
    try:
        args = copy.deepcopy(args)
        return function(*args), args
    except Exception as error:
        raise_interrupt_behind(error)
        return None
    finally:
        random_states.put(states)


def _agree(ours: Any, theirs: object, words: Any = None) -> bool:
    """Say whether the floats of two results are equal, up to rounding.

    Given the twin's `words`, only active entries count, since others may be uninitialised.
    """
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


def _recompiled(value: object, done: dict[CPUDispatcher, CPUDispatcher]) -> object:
    """Return a new dispatcher for a function, whose callees get new ones too.

    Anything but an `@njit` function is returned as it is.
    """
    if not isinstance(value, CPUDispatcher):
        return value
    if value not in done:
        old = value.py_func
        names, cells = dict(old.__globals__), [CellType() for _ in old.__closure__ or ()]
        new = FunctionType(old.__code__, names, old.__name__, old.__defaults__, tuple(cells))
        done[value] = CPUDispatcher(new, value.locals, dict(value.targetoptions))
        for name in names.keys() & old.__code__.co_names:
            names[name] = _recompiled(names[name], done)
        for cell, source in zip(cells, old.__closure__ or (), strict=True):
            cell.cell_contents = _recompiled(source.cell_contents, done)
    return done[value]


def _can_change_unseen(value: object) -> bool:
    """Say whether Numba may freeze this global without keeping a value to compare with."""
    if isinstance(value, tuple):
        return any(map(_can_change_unseen, value))
    if isinstance(value, ModuleType):
        return not is_stable(value.__name__)
    if isinstance(value, FunctionType):  # an overload, which reads globals of its own
        return not is_stable(value.__module__)
    if isinstance(value, CPUDispatcher):
        return value.targetoptions.get("inline", "never") != "never"
    return isinstance(value, np.ndarray)
