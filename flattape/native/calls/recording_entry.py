"""Makes the entry point by which a twin writes Python's recordings: `entry(headers, *words)`."""

from collections.abc import Sequence
from functools import partial, reduce

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.native.llvm.convention import call_twin, release_arguments
from flattape.native.runtime.ledgers import Ledger
from flattape.native.runtime.slots import Header
from flattape.native.twins.entry_points import TWIN, EntryPoint, EntryPoints, make_entry_point
from flattape.native.twins.globals_audit import audit
from flattape.native.twins.twin import Twin, Twins
from flattape.tape.storage import Field

MASK_BITS = 62  # further arguments share the last bit of the header's WRITTEN


class GaveUp(Exception):
    """A twin left a fault in a header."""


def find_entry(
    twins: Twins,
    index_bytes: tuple[int, ...],
    entry_points: EntryPoints,
    numba_types: tuple[types.Type, ...],
    args: tuple[object, ...],
) -> EntryPoint:
    """Return the entry point for these types, of which the first is that of the headers.

    `entry_points` gets it too, so that later calls go straight there.
    """
    twin = twins.get(numba_types[1:], index_bytes, args[1:])
    if "entry" not in twin.entry_points:
        signature = twin.return_type(numba_types[0], *twin.numba_types)
        purpose = "entry", index_bytes
        twin.entry_points["entry"] = make_entry_point(
            signature, partial(_emit, twin), twin.sources, purpose, twin.address
        )
    entry = twin.entry_points["entry"]
    audit(twin)
    if twin.numba_types == numba_types[1:]:  # the dispatcher cannot tell literals apart
        entry_points.add(numba_types, entry)
    return entry


def _emit(twin: Twin, context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
    """Emit an entry point: call the twin, note what it may have written, and raise if it failed."""
    addresses = cgutils.unpack_tuple(builder, args[0])
    headers = [Header.at(builder, x) for x in addresses]
    pointers = [header.pointer for header in headers]
    arguments = list(zip(twin.numba_types, args[1:], strict=True))
    ledger = Ledger(context, builder, headers[-1], arguments, private=arguments)
    status, value = call_twin(context, builder, TWIN, pointers, twin.signature, args[1:])
    headers[0][Field.WRITTEN] = sum({1 << min(i, MASK_BITS) for i in twin.written})
    has_fault = cgutils.is_not_null(builder, reduce(builder.or_, (x[Field.FAULT] for x in headers)))
    ledger.settle(status, has_fault)
    with cgutils.if_unlikely(builder, has_fault):
        release_arguments(context, builder, twin.numba_types, args[1:])
        context.call_conv.return_user_exc(builder, GaveUp)
    with cgutils.if_unlikely(builder, status.is_error):
        release_arguments(context, builder, twin.numba_types, args[1:])
        context.call_conv.return_status_propagate(builder, status)
    return value
