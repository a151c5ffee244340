"""Running an `@njit` function on a recording."""

import ctypes
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from numba.core import registry
from numba.core.compiler_lock import global_compiler_lock

from flattape.errors import FrozenGlobalError, LostDerivativeError, describe
from flattape.native import faults, frozen, target
from flattape.native.entry import DoesNotCompile, GaveUp, NewlyCompiled, make_entry
from flattape.native.leftovers import Restorer, snapshot
from flattape.native.twin import MASK_BITS
from flattape.tape.recording import Recording
from flattape.tape.storage import Field

_NODES, _EDGES, _NODE_LIMIT, _EDGE_LIMIT, _TAG, _GROW, _FAULT, _LINE, _WRITTEN = range(
    Field.NODES, Field.WRITTEN + 1
)

Owners = dict[int, Recording]  # by the id of its words: the recording that an array belongs to

# By the address of their header: the recordings that twins are writing, and why one did not grow.
_running: dict[int, Recording] = {}
_growth_errors: dict[int, BaseException] = {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
def _grow(address: int, more_edges: int) -> None:
    """A twin's request for room. It sees for itself whether it got any."""
    try:
        recording = _running[address]
        header = recording.storage.header
        recording.advance(header[_NODES], header[_EDGES])
        recording.reserve(1, more_edges)
        header[_NODE_LIMIT], header[_EDGE_LIMIT] = recording.node_limit, recording.edge_limit
    except BaseException as error:  # it cannot pass through compiled code
        _growth_errors[address] = error


_GROW_ADDRESS = ctypes.cast(_grow, ctypes.c_void_p).value or 0


def is_compiled(function: Any) -> bool:
    return isinstance(function, registry.CPUDispatcher)


def positional(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = inspect.signature(function.py_func).bind(*args, **kwargs)
    bound.apply_defaults()
    return (*bound.args, *bound.kwargs.values())


class _Entries:
    """A function's entries, by the index widths of the levels."""

    def __init__(self, function: Any) -> None:
        self._function = ref(function)
        self._by_widths: dict[tuple[int, ...], Any] = {}
        self.overloads = list(function.overloads.values())  # the plain ones, at the last audit

    def for_levels(self, levels: list[Recording]) -> Any:
        widths = tuple([level.settings.index_bytes for level in levels])
        entry = self._by_widths.get(widths)
        return entry or self._by_widths.setdefault(widths, make_entry(self._function, widths))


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
    entry = entries.for_levels(levels)
    try:
        return _run(function, entry, levels, args, owners)
    except NewlyCompiled:
        pass
    audit, expected = frozen.Audit(function, args), None
    try:
        if audit.needs_trial and not audit.changed:
            expected = frozen.plain_result(function, args, partial(_values_only, levels))
            entries.overloads = list(function.overloads.values())
        result = None if audit.changed else _run(function, entry, levels, args, owners)
        if expected is not None and not frozen.agree(
            _values_only(levels, snapshot(result)), expected
        ):
            audit.changed = f"{function.__name__} gives another result when it is compiled again"
    finally:
        if audit.changed:
            _forget(audit)
    if audit.changed:
        cause = (
            f"{audit.changed}: a global has changed since Numba compiled it and froze its value."
        )
        fix = "Pass that value as an argument, or call .recompile() on the function that reads it."
        raise FrozenGlobalError(describe(cause, fix))
    return result


def record_kernel(kernel: Any, recording: Recording, *args: Any) -> None:
    """Run the twin of one of our kernels, whose arguments are meant to keep their handles."""
    levels = recording.levels()
    entry = _entries_of(kernel).for_levels(levels)
    try:
        _run(kernel, entry, levels, args, None)
    except NewlyCompiled:
        _run(kernel, entry, levels, args, None)


def _values_only(levels: list[Recording], words: Any) -> Any:
    for level in levels:
        words = Restorer(level).restore(words)
    return words


def _run(
    function: Any,
    entry: Callable[..., Any],
    levels: list[Recording],
    args: tuple[Any, ...],
    owners: Owners | None,
) -> Any:
    addresses = tuple([_prepare_header(level) for level in levels])
    try:
        try:
            result = entry(addresses, *args)
            if owners is not None and levels[0].storage.header[_WRITTEN]:
                result = snapshot(result)
        finally:
            for level in levels:
                del _running[level.storage.header_address]
                level.advance(level.storage.header[_NODES], level.storage.header[_EDGES])
            if owners is not None and (written := levels[0].storage.header[_WRITTEN]):
                _restore_arguments(levels, args, owners, written)
    except DoesNotCompile as error:
        raise error.args[0] from None
    except GaveUp:
        raise _fault(function, levels) from None
    except Exception as error:
        error.args = _values_only(levels, error.args)
        raise
    return result


def _prepare_header(recording: Recording) -> int:
    recording.flush()
    storage = recording.storage
    header = storage.header
    header[_NODES], header[_EDGES] = recording.n_nodes, recording.n_edges
    header[_NODE_LIMIT], header[_EDGE_LIMIT] = recording.node_limit, recording.edge_limit
    header[_TAG], header[_GROW] = recording.tag, _GROW_ADDRESS
    header[_FAULT] = header[_LINE] = header[_WRITTEN] = 0
    _running[storage.header_address] = recording
    return storage.header_address


def _restore_arguments(
    levels: list[Recording], args: tuple[Any, ...], owners: Owners, written: int
) -> None:
    touched = tuple(x for i, x in enumerate(args) if written >> min(i, MASK_BITS) & 1)
    for level in levels:
        level.was_written = True
        restorer = Restorer(level, {key for key, by in owners.items() if by.serial >= level.serial})
        restorer.restore(touched)
        if restorer.found_any and level is not levels[0] and level.runs_user_code:
            cause = "An inner derivative wrote values of an outer one into a plain array."
            fix = "Allocate that work array inside the @njit function, or with np.zeros_like(x)."
            level.refuse(LostDerivativeError(describe(cause, fix)))


def _fault(function: Any, levels: list[Recording]) -> BaseException:
    level = next(level for level in levels if level.storage.header[_FAULT])
    header = level.storage.header
    if header[_FAULT] == faults.NO_ROOM:
        # Only an interrupt on the callback's very first instruction leaves no error behind.
        return _growth_errors.pop(level.storage.header_address, KeyboardInterrupt())
    return level.refuse(faults.error(header[_FAULT], header[_LINE], function.__name__))
