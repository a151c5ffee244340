"""Emits loops that turn the handles left in a value back into their values."""

from collections.abc import Sequence

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.native.llvm.emitting import INTEGER
from flattape.native.runtime import word_locations
from flattape.native.runtime.slots import Header
from flattape.tape.storage import Field


def open_bits(builder: IRBuilder, header: Header, bits: Value) -> tuple[Value, Value]:
    """Open the word with these bits, and return the bits of its value and its node, or 0."""
    offset = builder.sub(bits, header[Field.TAG])
    is_handle = builder.icmp_unsigned("<", offset, header[Field.NODES])
    node = builder.select(is_handle, offset, INTEGER(0))
    value = builder.load(builder.gep(header.array(Field.VALUES, INTEGER), [node]))
    return builder.select(is_handle, value, bits), node


def restored(
    context: BaseContext,
    builder: IRBuilder,
    header: Header,
    numba_type: types.Type,
    value: Value,
    writes: bool = True,
) -> tuple[Value, Value]:
    """Replace the handles in `value`, and return the new value and whether it held any.

    Mutable things change in place. Without `writes`, the code only searches.
    """
    state = cgutils.alloca_once(builder, INTEGER, size=4)
    for i, field in enumerate((Field.TAG, Field.NODES, Field.VALUES)):
        builder.store(header[field], builder.gep(state, [INTEGER(i)]))
    builder.store(INTEGER(0), builder.gep(state, [INTEGER(3)]))

    def on_word(builder: IRBuilder, address: Value, state: Value) -> None:
        state = builder.bitcast(state, INTEGER.as_pointer())
        tag, count, values, found = (builder.gep(state, [INTEGER(i)]) for i in range(4))
        node = builder.sub(builder.load(address, align=1), builder.load(tag))
        with builder.if_then(builder.icmp_unsigned("<", node, builder.load(count))):
            if writes:
                values = builder.inttoptr(builder.load(values), INTEGER.as_pointer())
                builder.store(builder.load(builder.gep(values, [node])), address, align=1)
            builder.store(INTEGER(1), found)

    value = word_locations.Walk(context, on_word).value(builder, numba_type, value, state)
    return value, cgutils.is_not_null(builder, builder.load(builder.gep(state, [INTEGER(3)])))


def held_types(numba_types: Sequence[types.Type]) -> list[types.List]:
    """Return a list type for each type of mutable thing that a call could take out of arguments."""
    within = word_locations.with_parts(numba_types)
    inner = [x for outer in filter(_is_mutable, within) for x in word_locations.types_within(outer)]
    return [
        types.List(held)
        for held in dict.fromkeys(filter(_is_mutable, inner))
        if word_locations.holds_doubles(held) and held not in word_locations.types_within(held)
    ]


def can_keep_arrays(numba_types: Sequence[types.Type]) -> bool:
    """Say whether a function could store an array in arguments of these types."""
    return any(
        isinstance(x, types.List | word_locations.CONTAINERS)
        for x in word_locations.with_parts(numba_types)
    )


def _is_mutable(part: types.Type) -> bool:
    return isinstance(part, word_locations.MUTABLE) and not isinstance(part, types.NestedArray)


def hold(
    context: BaseContext,
    builder: IRBuilder,
    numba_types: Sequence[types.Type],
    values: Sequence[Value],
) -> list[Value]:
    """Collect the mutable things inside `values` in new lists, one for each of the `held_types`.

    The lists are restored after a call, which may write to such a thing and then take it out.
    """
    from numba.cpython.listobj import ListInstance  # a slow import

    lists = {
        x.dtype: ListInstance.allocate(context, builder, x, 0) for x in held_types(numba_types)
    }

    def on_object(builder: IRBuilder, numba_type: types.Type, value: Value) -> None:
        if items := lists.get(numba_type):
            position = items.size
            items.resize(builder.add(position, INTEGER(1)))
            items.inititem(position, value)

    for numba_type, value in zip(numba_types, values, strict=True) if lists else ():
        word_locations.Walk(context, on_object=on_object).value(builder, numba_type, value)
    return [items.value for items in lists.values()]
