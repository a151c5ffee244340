"""Sweeps a slot's tape in compiled code.

Derivatives take the place of the values, which are in the cache and no longer needed. The inputs
are the nodes before `end`, and `node` is the output.
"""

from collections.abc import Sequence
from functools import cache

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.native.cache.sources import Sources
from flattape.native.llvm import emitting, faults, machine
from flattape.native.llvm.convention import Typed, call_kernel, call_twin
from flattape.native.llvm.emitting import DOUBLE, INTEGER
from flattape.native.runtime import requests, slots
from flattape.native.runtime.slots import Header
from flattape.native.twins import entry_points
from flattape.tape.storage import Field
from flattape_kernels.cpu import plain_sweep, segments, sweeps

PLAIN_SWEEP, _SIGNATURE = "flattape_plain_sweep", types.none(types.int64, types.int64)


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
            call_kernel(context, builder, sweeps.reverse, *_arrays(context, builder, header), *rest)
        else:
            provide_plain_sweep()
            address = builder.ptrtoint(header.pointer, INTEGER)
            call_twin(context, builder, PLAIN_SWEEP, [], _SIGNATURE, [address, node])


def _emit_plain(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
    """Emit the body of `PLAIN_SWEEP`, which takes a header's address and the output's node."""
    header, span = Header.at(builder, args[0]), ((types.int64, INTEGER(0)), (types.int64, args[1]))
    arrays = _arrays(context, builder, header)
    length = builder.mul(header[Field.SEGMENTS], INTEGER(segments.WIDTH))
    rows = _array_at(context, builder, types.int64, header[Field.SEGMENT_ROWS], length)
    return call_kernel(context, builder, plain_sweep.reverse_with_repeats, *arrays, rows, *span)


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
        builder.store(
            requests.ask(builder, requests.Request.SWEEP, [node, end], header.pointer), reply
        )
        with builder.if_then(cgutils.is_neg_int(builder, builder.load(reply))):
            header[Field.FAULT] = faults.FAILED
    return cgutils.is_not_null(builder, builder.load(reply))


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
