"""One run of a twin: the headers before it, growth during it, and the clean-up after it."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.errors import TypingError
from numba.core.types import pyobject

from flattape.errors import InputTypeError, LostDerivativeError, describe
from flattape.native import faults
from flattape.native.entry import DoesNotCompile, GaveUp
from flattape.native.leftovers import Restorer, arrays_in_containers, snapshot, values_only
from flattape.native.twin import MASK_BITS
from flattape.tape.recording import Recording
from flattape.tape.storage import Field

Owners = dict[int, Recording]  # by the id of its words: the recording that an array belongs to

# Plain integers index the header faster than members of an enum do.
_NODES, _EDGES, _WRITTEN = int(Field.NODES), int(Field.EDGES), int(Field.WRITTEN)
_write_fields = struct.Struct(f"{len(Field) - _NODES}q").pack_into

# Arguments of these types are neither traced nor containers.
FLAT_TYPES = frozenset({np.ndarray, float, int, bool, np.float64, np.int64})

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
        header[Field.NODE_LIMIT] = recording.node_limit
        header[Field.EDGE_LIMIT] = recording.edge_limit
    except BaseException as error:  # it cannot pass through compiled code
        _growth_errors[address] = error


_GROW_ADDRESS = ctypes.cast(_grow, ctypes.c_void_p).value


def run(
    function: Any,
    entry: Callable[..., Any],
    levels: list[Recording],
    args: tuple[Any, ...],
    owners: Owners | None,
) -> Any:
    """Call `entry`. With `owners` None, the handles that it leaves in its arguments stay there."""
    addresses: tuple[int, ...] = ()
    for level in levels:
        level.flush()
        storage = level.storage
        cursors = level.n_nodes, level.n_edges, level.node_limit, level.edge_limit
        _write_fields(storage.header, 8 * _NODES, *cursors, level.tag, _GROW_ADDRESS, 0, 0, 0)
        _running[storage.header_address] = level
        addresses += (storage.header_address,)
    result = None
    held = () if FLAT_TYPES.issuperset(map(type, args)) else tuple(arrays_in_containers(args))
    try:
        try:
            result = entry(addresses, *args)
        finally:
            for level in levels:
                storage = level.storage
                del _running[storage.header_address]
                level.advance(storage.header[_NODES], storage.header[_EDGES])
            if owners is not None and (written := levels[0].storage.header[_WRITTEN]):
                result = snapshot(result)
                _restore_arguments(levels, args, held, owners, written)
    except DoesNotCompile as error:
        raise error.args[0] from None
    except TypingError:
        _check_types(function, args)
        raise
    except GaveUp:
        raise _fault(function, levels) from None
    except Exception as error:
        error.args = values_only(levels, error.args)
        raise
    return result


def _restore_arguments(
    levels: list[Recording], args: tuple[Any, ...], held: Any, owners: Owners, written: int
) -> None:
    touched = tuple(x for i, x in enumerate(args) if written >> min(i, MASK_BITS) & 1)
    for level in levels:
        level.was_written = True
        restorer = Restorer(level, {key for key, by in owners.items() if by.serial >= level.serial})
        restorer.restore((touched, held))
        if restorer.found_any and level is not levels[0] and level.runs_user_code:
            cause = "An inner derivative wrote values of an outer one into a plain array."
            fix = "Allocate that work array inside the @njit function."
            level.refuse(LostDerivativeError(describe(cause, fix)))


def _check_types(function: Any, args: tuple[Any, ...]) -> None:
    for position, argument in enumerate(args):
        if function.typeof_pyval(argument) == pyobject:
            kind = type(argument).__name__
            cause = (
                f"Argument {position} of {function.__name__} is a {kind} that Numba cannot take."
            )
            fix = "Pass numbers, arrays, tuples or named tuples to an @njit function."
            raise InputTypeError(describe(cause, fix)) from None


def _fault(function: Any, levels: list[Recording]) -> BaseException:
    level = next(level for level in levels if level.storage.header[Field.FAULT])
    header = level.storage.header
    if header[Field.FAULT] == faults.NO_ROOM:
        # Only an interrupt on the callback's very first instruction leaves no error behind.
        return _growth_errors.pop(level.storage.header_address, KeyboardInterrupt())
    return level.refuse(faults.error(header[Field.FAULT], header[Field.LINE], function.__name__))
