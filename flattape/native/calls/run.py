"""Runs a twin once on Python's recordings: writes the headers before, and cleans up after."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from flattape.errors import ON_PURPOSE, LostDerivativeError, describe
from flattape.native.calls.containers import Held
from flattape.native.calls.recording_entry import MASK_BITS, GaveUp
from flattape.native.calls.restore_handles import Restorer, snapshot, values_only, within_containers
from flattape.native.runtime import requests
from flattape.native.twins.entry_points import EntryPoint
from flattape.tape.interrupts import despite_interrupts, raise_interrupt_behind
from flattape.tape.recording import Recording
from flattape.tape.storage import Field

Owners = dict[int, Recording]  # by the id of its words: the recording that an array belongs to

_FAULT, _WRITTEN = int(Field.FAULT), int(Field.WRITTEN)
_clear_outcome = struct.Struct(f"{8 * (len(Field) - _FAULT)}x").pack_into

# Arguments of these types are neither traced nor containers.
FLAT_TYPES = frozenset({np.ndarray, float, int, bool, np.float64, np.int64})


def run(
    name: str,
    entry: EntryPoint,
    levels: list[Recording],
    args: tuple[object, ...],
    owners: Owners | None,
    goes_on: bool,
) -> object:
    """Call `entry` on these levels, restore the handles in its arguments, and return its result.

    With `owners` None, the handles that it leaves in its arguments stay there. If the recording
    `goes_on` afterwards, it would miss any handle that has to be restored, so that is an error.
    """
    held = () if FLAT_TYPES.issuperset(map(type, args)) else tuple(within_containers(args))
    addresses: tuple[int, ...] = ()
    outermost: list[int] = []  # a request can run a twin in the middle of another
    for level in levels:
        requests.hand_over(level)
        _clear_outcome(level.storage.header, 8 * _FAULT)
    result = None
    try:
        try:
            for level in levels:
                addresses += (address := level.storage.header_address,)
                if address not in requests.recordings:
                    outermost.append(address)
                    requests.recordings[address] = level
            result = entry(addresses, *args)
        finally:
            call = name, levels, outermost, args, held, owners, goes_on
            try:
                result = _clean_up(*call, result)
            except BaseException:
                despite_interrupts(_clean_up, *call, None)
                raise
    except GaveUp:
        level = next(level for level in levels if level.storage.header[_FAULT])
        raise requests.error_of(level, name) from None
    except Exception as error:
        raise_interrupt_behind(error)
        with suppress(AttributeError):  # it is frozen
            error.args = values_only(levels, error.args)
        raise
    return result


def _clean_up(
    name: str,
    levels: list[Recording],
    outermost: list[int],
    args: tuple[object, ...],
    held: tuple[np.ndarray | Held, ...],
    owners: Owners | None,
    goes_on: bool,
    result: object,
) -> object:
    """Take the levels back and restore the arguments. An interrupt may have this run again."""
    for address in outermost:
        requests.recordings.pop(address, None)
    for level in levels:
        requests.take_back(level)
    written = levels[0].storage.header[_WRITTEN]
    if not goes_on and (written or type(result) not in FLAT_TYPES):
        result = snapshot(result)
    if written and owners is not None:
        values = *_mutable_within(touched(levels[0], args)), held
        _restore_arguments(name, levels, values, owners, goes_on)
    return result


def touched(recording: Recording, args: tuple[object, ...]) -> tuple[object, ...]:
    """Return the arguments that the last run may have written to."""
    written = recording.storage.header[_WRITTEN]
    return tuple(x for i, x in enumerate(args) if written >> min(i, MASK_BITS) & 1)


def _mutable_within(args: tuple[object, ...]) -> Iterator[object]:
    """Yield all that is in these nested tuples, but floats.

    A handle that is just a member of a tuple was passed in, and is seen by nobody.
    """
    for item in args:
        if isinstance(item, tuple):
            yield from _mutable_within(item)
        elif not isinstance(item, float):
            yield item


def _restore_arguments(
    name: str, levels: list[Recording], values: tuple[object, ...], owners: Owners, goes_on: bool
) -> None:
    """Restore each level's handles in `values`, and refuse where Python code would lose one."""
    error = None
    for level in levels:
        level.was_written = True
        restorer = Restorer(level, {key for key, by in owners.items() if by.serial >= level.serial})
        restorer.restore(values)
        is_missed = goes_on or (level is not levels[0] and level.runs_user_code)
        if restorer.found_in is not None and is_missed:
            what = type(restorer.found_in).__name__
            what = "plain array" if what == "ndarray" else what
            cause = f"After {name}, a {what} holds traced values, which Python code would lose."
            fix = (
                "Make that object inside the @njit function, or return the values, or pass an "
                f"array from np.zeros_like(x) as an argument of its own.\n{ON_PURPOSE}"
            )
            error = level.refuse(LostDerivativeError(describe(cause, fix)))
    if error is not None and goes_on:
        raise error
