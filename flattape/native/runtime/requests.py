"""Answers what compiled code asks of Python while it records: room, blocks, twins and errors.

A request is an array of integers: a count, that many headers (innermost first), and from `_REQUEST`
on the question. Each rewrite adds its own header, so a request knows all the levels around it.
An exception cannot pass through compiled code, and waits here until its thread is back in Python.
"""

import ctypes
import struct
import sys
import traceback
from collections.abc import Callable, Sequence
from enum import IntEnum
from threading import get_ident
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from flattape.native.llvm import emitting, faults, machine, markers
from flattape.native.llvm.emitting import INTEGER, VOID
from flattape.native.runtime import slots, stacks
from flattape.origins import module_of_frame
from flattape.registry import Table
from flattape.tape import words
from flattape.tape.recording import Recording
from flattape.tape.storage import Field


class Request(IntEnum):
    """What compiled code can ask for. `flattape.wiring` gives each member a handler."""

    BLOCK = 0  # record a matrix operation
    SWEEP = 1  # sweep a compiled gradient's tape, if it has blocks
    TWIN = 2  # find the twin of a first-class function
    LOOP = 3  # record a checkpointed loop
    PROBE = 4  # judge the ties of a compiled gradient, and mend it if need be


# Each takes the levels and the question's integers, and returns the reply, which is not negative.
handlers: Table[Request, Callable[[list[Recording], Sequence[int]], int]] = Table()
recordings: dict[int, Recording] = {}  # those that compiled code is writing, by their header
_errors: dict[int, BaseException] = {}  # by thread
_tried: dict[int, BaseException] = {}

_REQUEST, _REPLY, _LENGTH, _QUESTION = range(32, 36)
# Plain integers index the header faster than members of an enum do.
_NODES, _EDGES = int(Field.NODES), int(Field.EDGES)
_write_fields = struct.Struct(f"{Field.INSPECTED + 1 - _NODES}q").pack_into


def ask(
    builder: IRBuilder,
    request: Request,
    question: Sequence[Value | int],
    header: Value | None = None,
) -> Value:
    """Emit a request, with `header` as its first level, and return the reply.

    The reply is negative if the request failed.
    """
    array = cgutils.alloca_once(builder, ir.ArrayType(INTEGER, _QUESTION + len(question)))
    array = builder.bitcast(array, INTEGER.as_pointer())
    fields = {0: 0} if header is None else {0: 1, 1: builder.ptrtoint(header, INTEGER)}
    fields |= {_REQUEST: request, _REPLY: -1, _LENGTH: len(question)} | dict(
        enumerate(question, _QUESTION)
    )
    for position, value in fields.items():
        builder.store(emitting.as_value(value), builder.gep(array, [INTEGER(position)]))
    if request == Request.LOOP:
        emitting.call(builder, markers.SHARE, VOID)
    emitting.call(builder, markers.REQUEST, VOID, array)
    return builder.load(builder.gep(array, [INTEGER(_REPLY)]))


def ask_or_give_up(builder: IRBuilder, request: Request, question: Sequence[Value | int]) -> Value:
    """Emit a request from recorded code, which gives up if it fails, and return the reply."""
    reply = ask(builder, request, question)
    with cgutils.if_unlikely(builder, cgutils.is_neg_int(builder, reply)):
        emitting.reject(builder, faults.FAILED)
    return reply


def hand_over(level: Recording) -> None:
    """Write a recording's cursors, limits and tag to its header, for compiled code to go on."""
    level.flush()
    cursors = level.n_nodes, level.n_edges, level.node_limit, level.edge_limit
    _write_fields(level.storage.header, 8 * _NODES, *cursors, level.tag, level.n_nodes)


def take_back(level: Recording) -> Recording:
    """Advance a recording over what compiled code has written, and return the recording."""
    header = level.storage.header
    level.advance(header[_NODES], header[_EDGES])
    return level


def line_of(level: Recording) -> tuple[str, int] | None:
    """Return the user's file and line that compiled code last noted, if such code is writing."""
    is_compiled = level.storage.header_address in recordings
    return faults.meanings.get(level.storage.header[Field.LINE]) if is_compiled else None


def error_of(level: Recording, function_name: str) -> BaseException:
    """Return the exception for the fault in a recording's header.

    The inner gradients that the fault cut short give up their slots.
    """
    header = level.storage.header
    _free_inside(level.storage.header_address)
    if header[Field.FAULT] == faults.FAILED:
        return _take_error()
    return level.refuse(faults.error(header[Field.FAULT], header[Field.LINE], function_name))


class Failed(Exception):
    """Stands for the exception that waits for this thread: calling the class returns that one.

    Compiled code can only raise a class, not an instance.
    """

    def __new__(cls, *args: BaseException) -> Any:
        if args:  # Python 3.11 finds that the instance has another class, and tries again
            return args[0]
        if get_ident() in _errors:  # Numba makes one on trial first
            _tried[get_ident()] = _take_error()
            return _tried[get_ident()]
        return _tried.pop(get_ident(), None) or _take_error()


def _take_error() -> BaseException:
    # Only an interrupt on a callback's very first instruction leaves no error behind.
    return _errors.pop(get_ident(), None) or KeyboardInterrupt()


def _free_inside(address: int) -> None:
    """Free the slots of all the gradients that were running inside the tape with this header."""
    for inner in slots.owned_by(address):
        _free_inside(inner)
        recordings.pop(inner, None)
        slots.disown(inner, failed=True)
        slots.free(inner)


def _level_at(address: int) -> Recording:
    """Return the up-to-date recording of a header, and make one first if it is a slot's."""
    if slots.awaits_adoption(address):
        recordings[address] = slots.adopt(address)
    return take_back(recordings[address])


def _callback(symbol: str, count: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that makes a function of `count` integers the C function `symbol`."""

    def define(function: Callable[..., None]) -> Callable[..., None]:
        def keeping_errors(*args: int) -> None:
            try:
                function(*args)
            except BaseException as error:
                _errors[get_ident()] = error

        pointer = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(keeping_errors)
        machine.add_symbol(symbol, ctypes.cast(pointer, ctypes.c_void_p).value)
        return pointer

    return define


@_callback(markers.GROW, 3)
def _grow(address: int, more_nodes: int, more_edges: int) -> None:
    """Make room on a tape. There is no reply: compiled code sees for itself whether it got any."""
    level = _level_at(address)
    if not level.storage.header[Field.NODE_LIMIT]:  # otherwise a twin may point into the table
        level.storage.make_room_for_segment()
    level.reserve(more_nodes, more_edges)
    hand_over(level)


@_callback(markers.FIND_FLOOR, 2)
def _find_floor(field: int, position: int) -> None:
    """Write to a header's `field` how far the stack may grow, which has reached `position`."""
    ctypes.c_uint64.from_address(field).value = stacks.find_floor(position)


@_callback(markers.REQUEST, 1)
def _answer(address: int) -> None:
    """Link the levels of the request at `address`, run its handler, and write the reply."""
    request = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    levels = [_level_at(header) for header in request[1 : 1 + request[0]]]
    for outer, inner in zip(levels[:0:-1], levels[-2::-1], strict=True):
        inner.outer = outer
        if inner.serial < outer.serial:  # it was adopted first
            inner.serial = words.next_serial()
    question = request[_QUESTION : _QUESTION + request[_LENGTH]]
    earlier = sys.exception()
    try:
        reply = handlers[request[_REQUEST]](levels, question)
    except BaseException as error:
        if request[_REQUEST] == Request.BLOCK:
            _clear_frames(error, earlier)
        raise
    finally:
        for level in levels:
            hand_over(level)
    request[_REPLY] = reply


def _clear_frames(error: BaseException | None, earlier: BaseException | None) -> None:
    """Drop the variables of a failed block, among which are views of arrays that will be freed."""
    while error is not None and error is not earlier:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@_callback(markers.FINISH, 2)
def _finish(address: int, function_name: int) -> None:
    """End a compiled gradient that has asked for something or given up, and keep any error."""
    level = _level_at(address)
    failed = bool(level.storage.header[Field.FAULT])
    if failed:
        error = _errors[get_ident()] = error_of(level, faults.meanings[function_name])
        frames = traceback.walk_stack(sys._getframe())
        if all(module_of_frame(frame) == __name__ for frame, _ in frames):  # no Python has called
            sys.excepthook(type(error), error, None)  # Numba's worker threads lose exceptions
    recordings.pop(address).release()
    slots.disown(address, failed)
