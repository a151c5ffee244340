"""Sweeps a slot's tape in compiled code.

Derivatives take the place of the values, which are in the cache and no longer needed. The inputs
are the nodes before `end`, and `node` is the output.
"""

from collections.abc import Sequence
from ctypes import c_void_p, cast
from functools import cache

from llvmlite.ir import IntType, IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.native.cache.sources import Sources
from flattape.native.llvm import emitting, faults, machine
from flattape.native.llvm.convention import Typed, call_kernel, call_twin
from flattape.native.llvm.emitting import DOUBLE, INTEGER
from flattape.native.runtime import requests, slots
from flattape.native.runtime.slots import Header
from flattape.native.twins import entry_points
from flattape.tape import float_flags
from flattape.tape.storage import Field
from flattape_kernels.cpu import plain_sweep, scaled_sweeps, segments, sweeps

PLAIN_SWEEP, _SIGNATURE = "flattape_plain_sweep", types.boolean(*[types.int64] * 3)
_TEST_FLAGS, _CLEAR_FLAGS, _INT = "flattape_test_flags", "flattape_clear_flags", IntType(32)
machine.add_symbol(_TEST_FLAGS, cast(float_flags.test, c_void_p).value)
machine.add_symbol(_CLEAR_FLAGS, cast(float_flags.clear, c_void_p).value)


def reverse(
    context: BaseContext, builder: IRBuilder, header: Header, node: Value, end: Value
) -> None:
    """Emit the reverse sweep, which leaves the inputs' adjoints in place of their values."""
    with builder.if_then(builder.not_(_swept_by_python(builder, header, node, end))):
        adjoints = header.array(Field.VALUES, DOUBLE)
        cgutils.memset(builder, adjoints, builder.mul(header[Field.NODES], INTEGER(8)), 0)
        builder.store(DOUBLE(1.0), builder.gep(adjoints, [node]))
        if context.target_name == emitting.TARGET:
            bits = _array_at(
                context, builder, types.uint64, header[Field.VALUES], header[Field.NODES]
            )
            rest = bits, (types.int64, INTEGER(0)), (types.int64, node)
            take_range_flags(builder)
            call_kernel(context, builder, sweeps.reverse, *_arrays(context, builder, header), *rest)
            may_be_wrong = take_range_flags(builder)
        else:
            provide_plain_sweep()
            address = builder.ptrtoint(header.pointer, INTEGER)
            _, may_be_wrong = call_twin(
                context, builder, PLAIN_SWEEP, [], _SIGNATURE, [address, node, end]
            )
        with cgutils.if_unlikely(builder, may_be_wrong):
            _ask_for_sweep(builder, header, node, end, has_left_range=True)


def take_range_flags(builder: IRBuilder) -> Value:
    """Emit a test for an overflow or underflow since the last such test."""
    found = emitting.call(builder, _TEST_FLAGS, _INT, _INT(float_flags.OUT_OF_RANGE))
    with cgutils.if_unlikely(builder, is_set := cgutils.is_not_null(builder, found)):
        emitting.call(builder, _CLEAR_FLAGS, _INT, found)
    return is_set


def has_left_range(context: BaseContext, builder: IRBuilder, header: Header) -> Value:
    """Emit a test that the recording has left the range, and has a large or infinite partial."""
    found = cgutils.alloca_once_value(builder, cgutils.false_bit)
    with cgutils.if_unlikely(builder, take_range_flags(builder)):
        partial = _arrays(context, builder, header)[2]
        largest = call_kernel(context, builder, scaled_sweeps.largest_size, partial)
        builder.store(builder.fcmp_ordered(">", largest, DOUBLE(scaled_sweeps.LARGE)), found)
    return builder.load(found)


def _emit_plain(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
    """Emit the body of `PLAIN_SWEEP`, which takes a header's address, `node` and `end`.

    It returns whether the inputs' adjoints may be wrong, for having left float64's range.
    """
    header, span = Header.at(builder, args[0]), ((types.int64, INTEGER(0)), (types.int64, args[1]))
    arrays = _arrays(context, builder, header)
    length = builder.mul(header[Field.SEGMENTS], INTEGER(segments.WIDTH))
    rows = _array_at(context, builder, types.int64, header[Field.SEGMENT_ROWS], length)
    take_range_flags(builder)
    call_kernel(context, builder, plain_sweep.reverse_with_repeats, *arrays, rows, *span)
    may_be_wrong = cgutils.alloca_once_value(builder, cgutils.false_bit)
    with cgutils.if_unlikely(builder, take_range_flags(builder)):
        rest = rows, (types.int64, args[2]), span[1]
        found = call_kernel(context, builder, scaled_sweeps.may_be_wrong, *arrays, *rest)
        builder.store(found, may_be_wrong)
    return builder.load(may_be_wrong)


@cache
def provide_plain_sweep() -> None:
    """Define the symbol of the plain reverse sweep, which all gradients share.

    A copy in each would take a third of their time to compile.
    """
    sources = Sources(plain_sweep.reverse_with_repeats, ())
    code = entry_points.code_for(_SIGNATURE, _emit_plain, sources, PLAIN_SWEEP, for_python=False)
    machine.add_symbol(PLAIN_SWEEP, machine.load(code))


def slope(
    context: BaseContext,
    builder: IRBuilder,
    header: Header,
    node: Value,
    end: Value,
    direction: Typed,
) -> Value:
    """Emit the sweep that gives the output's slope along `direction`, and return that slope."""
    is_swept = types.boolean, _swept_by_python(builder, header, node, end)
    rest = direction, (types.int64, node), is_swept
    return call_kernel(context, builder, sweeps.slope, *_arrays(context, builder, header), *rest)


def seed_tangents(
    context: BaseContext, builder: IRBuilder, header: Header, direction: Typed
) -> None:
    """Emit the inputs' tangents, for a twin that carries tangents and keeps them in `partial`."""
    header[Field.EDGES] = header[Field.NODES]
    tangents, entries = (
        header.array(Field.PARTIAL, DOUBLE),
        context.make_helper(builder, *direction),
    )
    builder.store(DOUBLE(0.0), tangents)
    cgutils.memcpy(builder, builder.gep(tangents, [INTEGER(1)]), entries.data, entries.nitems)


def _swept_by_python(builder: IRBuilder, header: Header, node: Value, end: Value) -> Value:
    """Emit a request for the reverse sweep, and return whether Python has dealt with it.

    Python sweeps a tape that has blocks, or that is for a GPU.
    """
    reply = cgutils.alloca_once_value(builder, INTEGER(0))
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, header[slots.ADOPTED])):
        builder.store(_ask_for_sweep(builder, header, node, end, has_left_range=False), reply)
    return cgutils.is_not_null(builder, builder.load(reply))


def _ask_for_sweep(
    builder: IRBuilder, header: Header, node: Value, end: Value, has_left_range: bool
) -> Value:
    question = [node, end, has_left_range]
    reply = requests.ask(builder, requests.Request.SWEEP, question, header.pointer)
    with builder.if_then(cgutils.is_neg_int(builder, reply)):
        header[Field.FAULT] = faults.FAILED
    return reply


def _arrays(context: BaseContext, builder: IRBuilder, header: Header) -> list[Typed]:
    """Emit views of the tape's `first_edge`, `expr_index`, `partial` and `values`."""
    nodes, edges = header[Field.NODES], header[Field.EDGES]
    return [
        _array_at(context, builder, dtype, header[field], length)
        for dtype, field, length in (
            (types.uint32, Field.FIRST_EDGE, builder.add(nodes, INTEGER(1))),
            (types.uint32, Field.EXPR_INDEX, edges),
            (types.float64, Field.PARTIAL, edges),
            (types.float64, Field.VALUES, nodes),
        )
    ]


def _array_at(
    context: BaseContext, builder: IRBuilder, dtype: types.Number, address: Value, length: Value
) -> Typed:
    """Emit a flat array over memory that it does not own."""
    numba_type, size = dtype[::1], INTEGER(dtype.bitwidth // 8)
    array = context.make_array(numba_type)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(
        array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None
    )
    return numba_type, array._getvalue()
