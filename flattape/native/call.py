"""Calling the twin of an `@njit` function, and keeping that twin true to the function."""

import inspect
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from numba.core import registry
from numba.core.compiler_lock import global_compiler_lock

from flattape.errors import FrozenGlobalError, InputTypeError, describe
from flattape.native import frozen, marks, target
from flattape.native.entry import NewlyCompiled, make_entry
from flattape.native.leftovers import snapshot, values_only
from flattape.native.run import Owners, run
from flattape.tape.recording import Recording


def is_compiled(function: Any) -> bool:
    return isinstance(function, registry.CPUDispatcher)


def positional(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = inspect.signature(function.py_func).bind(*args, **kwargs)
    bound.apply_defaults()
    return (*bound.args, *bound.kwargs.values())


def _check_count(function: Any, count: int) -> None:
    """Raise Python's own error. Numba takes keyword-only arguments by position too."""
    parameters = inspect.signature(function.py_func).parameters.values()
    if all(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters):
        inspect.Signature(list(parameters)).bind(*range(count))


def check_signatures(function: Any, positions: list[int]) -> None:
    """An explicit signature could convert a promoted argument back, dropping its derivative."""
    for position in () if function._can_compile else positions:
        formal = [s.args[position] for s in function.nopython_signatures if position < len(s.args)]
        if formal and not any(map(marks.holds_doubles, formal)):
            cause = f"The signature of {function.__name__} makes argument {position} {formal[0]}."
            fix = "Derivatives are taken in float64: add such a signature, or leave signatures out."
            raise InputTypeError(describe(cause, fix))


class _Entries:
    """A function's entries, by the number of arguments and the index widths of the levels."""

    def __init__(self, function: Any) -> None:
        self._function: Any = ref(function)
        self._by_key: dict[tuple[int, ...], Any] = {}
        self.overloads = list(function.overloads.values())  # the plain ones, at the last audit

    def get(self, levels: list[Recording], count: int) -> Any:
        key: tuple[int, ...] = (count,)
        for level in levels:
            key += (level.settings.index_bytes,)
        entry = self._by_key.get(key)
        if entry is None:
            _check_count(self._function(), count)
            entry = self._by_key.setdefault(key, make_entry(self._function, key[1:], count))
        return entry


_entries: WeakKeyDictionary[Any, _Entries] = WeakKeyDictionary()


def _entries_of(function: Any) -> _Entries:
    return _entries.get(function) or _entries.setdefault(function, _Entries(function))


def _forget(audit: frozen.Audit) -> None:
    """Have what was audited compiled afresh when it is next needed."""
    with global_compiler_lock:
        for function in audit.functions:
            target.copies.pop(function, None)
            _entries.pop(function, None)


def record_call(function: Any, recording: Recording, args: tuple[Any, ...], owners: Owners) -> Any:
    """Call the twin of `function` with words for arguments, and return the words that it returns.

    Afterwards no argument holds a handle, except that those in `owners` keep their owner's.
    """
    entries, levels = _entries_of(function), recording.levels()
    if entries.overloads != list(function.overloads.values()):  # Numba has compiled it since
        entries.overloads = list(function.overloads.values())
        audit = frozen.Audit(function, args)
        if audit.changed or audit.needs_trial:
            _forget(audit)
            entries = _entries_of(function)
    entry = entries.get(levels, len(args))
    try:
        return run(function, entry, levels, args, owners)
    except NewlyCompiled:
        pass
    return _first_run(function, entries, levels, args, owners)


def _first_run(
    function: Any, entries: _Entries, levels: list[Recording], args: tuple[Any, ...], owners: Owners
) -> Any:
    entry = entries.get(levels, len(args))
    audit, expected = frozen.Audit(function, args), None
    _raise_if_changed(audit)
    if audit.needs_trial:
        plain_args = frozen.copied(args, partial(values_only, levels))
        expected = frozen.plain_result(function, plain_args)
        entries.overloads = list(function.overloads.values())
    result = run(function, entry, levels, args, owners)
    if expected is not None:
        audit.compare(result, values_only(levels, snapshot(result)), expected, plain_args)
        _raise_if_changed(audit)
    return result


def _raise_if_changed(audit: frozen.Audit) -> None:
    if audit.changed:
        _forget(audit)
        cause = (
            f"{audit.changed}: a global has changed since Numba compiled it and froze its value."
        )
        fix = "Pass that value as an argument, or call .recompile() on the function that reads it."
        raise FrozenGlobalError(describe(cause, fix))


def record_kernel(kernel: Any, recording: Recording, *args: Any) -> None:
    """Run the twin of one of our kernels, whose arguments are meant to keep their handles."""
    levels = recording.levels()
    entry = _entries_of(kernel).get(levels, len(args))
    try:
        run(kernel, entry, levels, args, None)
    except NewlyCompiled:
        run(kernel, entry, levels, args, None)
