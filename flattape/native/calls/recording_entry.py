"""The door through which a twin writes onto Python's recordings: `entry(headers, *words)`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numba.core import cgutils

from flattape.native.calls.restore_handles import snapshot, values_only
from flattape.native.llvm.convention import call_twin, release_arguments
from flattape.native.runtime import requests
from flattape.native.runtime.slots import Header
from flattape.native.twins import entry_points
from flattape.native.twins.globals_audit import Audit
from flattape.native.twins.twin import Twin, Twins
from flattape.tape.storage import Field

MASK_BITS = 62  # further arguments share the last bit of the header's WRITTEN


class GaveUp(Exception):
    """A twin left a fault in a header."""


def find_entry(
    twins: Twins,
    index_bytes: tuple[int, ...],
    doors: entry_points.EntryPoints,
    kinds: Any,
    args: Any,
) -> Callable[..., Any]:
    twin = twins.get(kinds[1:], index_bytes, args[1:])
    if "entry" not in twin.doors:
        signature = twin.return_type(kinds[0], *twin.kinds)
        purpose = "entry", index_bytes
        twin.doors["entry"] = entry_points.make_entry_point(
            signature, partial(_emit, twin), twin.sources, purpose, twin.address
        )
    entry = twin.doors["entry"]
    if not twin.is_audited:
        return partial(_audited, twin, entry)
    if twin.kinds == kinds[1:]:  # not so with literals, which the dispatcher cannot tell apart
        doors.add(kinds, entry)
    return entry


def _audited(twin: Twin, entry: Any, headers: tuple[int, ...], *args: Any) -> Any:
    levels = [requests.recordings[header] for header in headers]

    def run(needs_words: bool) -> tuple[Any, Any]:
        result = entry(headers, *args)
        for level in levels:
            requests.take_back(level)
        return result, result

    to_values = partial(values_only, levels)
    return Audit(twin).call(args, run, to_values, lambda words: to_values(snapshot(words)))


def _emit(twin: Twin, context: Any, builder: Any, args: Sequence[Any]) -> Any:
    addresses = cgutils.unpack_tuple(builder, args[0])
    headers = [Header.at(builder, x) for x in addresses]
    pointers = [header.pointer for header in headers]
    status, value = call_twin(
        context, builder, entry_points.TWIN, pointers, twin.signature, args[1:]
    )
    headers[0][Field.WRITTEN] = sum({1 << min(i, MASK_BITS) for i in twin.written})
    for header in headers:
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, header[Field.FAULT])):
            release_arguments(context, builder, twin.kinds, args[1:])
            context.call_conv.return_user_exc(builder, GaveUp)
    with cgutils.if_unlikely(builder, status.is_error):
        release_arguments(context, builder, twin.kinds, args[1:])
        context.call_conv.return_status_propagate(builder, status)
    return value
