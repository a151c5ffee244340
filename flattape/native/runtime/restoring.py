"""Compiled loops that turn the handles left in a value back into their values."""

from collections.abc import Sequence
from typing import Any

from numba.core import cgutils, types

from flattape.native.llvm.emitting import INTEGER
from flattape.native.runtime import word_locations
from flattape.native.runtime.slots import Header
from flattape.tape.storage import Field


def open_bits(builder: Any, header: Header, bits: Any) -> tuple[Any, Any]:
    """The bits of a word's value, and its node or 0."""
    offset = builder.sub(bits, header[Field.TAG])
    is_handle = builder.icmp_unsigned("<", offset, header[Field.NODES])
    node = builder.select(is_handle, offset, INTEGER(0))
    value = builder.load(builder.gep(header.array(Field.VALUES, INTEGER), [node]))
    return builder.select(is_handle, value, bits), node


def restored(
    context: Any, builder: Any, header: Header, kind: Any, value: Any, writes: bool = True
) -> tuple[Any, Any]:
    """Changes mutable things in place. Returns the new value, and whether it held a handle."""
    state = cgutils.alloca_once(builder, INTEGER, size=4)
    for i, field in enumerate((Field.TAG, Field.NODES, Field.VALUES)):
        builder.store(header[field], builder.gep(state, [INTEGER(i)]))
    builder.store(INTEGER(0), builder.gep(state, [INTEGER(3)]))

    def on_word(builder: Any, address: Any, state: Any) -> None:
        state = builder.bitcast(state, INTEGER.as_pointer())
        tag, count, values, found = (builder.gep(state, [INTEGER(i)]) for i in range(4))
        node = builder.sub(builder.load(address, align=1), builder.load(tag))
        with builder.if_then(builder.icmp_unsigned("<", node, builder.load(count))):
            if writes:
                values = builder.inttoptr(builder.load(values), INTEGER.as_pointer())
                builder.store(builder.load(builder.gep(values, [node])), address, align=1)
            builder.store(INTEGER(1), found)

    value = word_locations.Walk(context, on_word).value(builder, kind, value, state)
    return value, cgutils.is_not_null(builder, builder.load(builder.gep(state, [INTEGER(3)])))


def held_types(kinds: Sequence[Any]) -> list[Any]:
    """A list type for each kind of mutable thing that a call could take out of its arguments."""
    within = word_locations.with_parts(kinds)
    inner = [x for kind in filter(_is_mutable, within) for x in word_locations.types_within(kind)]
    return [
        types.List(kind)
        for kind in dict.fromkeys(filter(_is_mutable, inner))
        if word_locations.holds_doubles(kind) and kind not in word_locations.types_within(kind)
    ]


def can_keep_arrays(kinds: Sequence[Any]) -> bool:
    """Whether a function could store an array in arguments of these types."""
    return any(
        isinstance(x, types.List | word_locations.CONTAINERS)
        for x in word_locations.with_parts(kinds)
    )


def _is_mutable(kind: Any) -> bool:
    return isinstance(kind, word_locations.MUTABLE) and not isinstance(kind, types.NestedArray)


def hold(context: Any, builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """New lists of the `held_types`, of all such things in `values`, to restore after a call."""
    from numba.cpython.listobj import ListInstance  # a slow import

    lists = {x.dtype: ListInstance.allocate(context, builder, x, 0) for x in held_types(kinds)}

    def on_object(builder: Any, kind: Any, value: Any) -> None:
        if items := lists.get(kind):
            position = items.size
            items.resize(builder.add(position, INTEGER(1)))
            items.inititem(position, value)

    for kind, value in zip(kinds, values, strict=True) if lists else ():
        word_locations.Walk(context, on_object=on_object).value(builder, kind, value)
    return [items.value for items in lists.values()]
