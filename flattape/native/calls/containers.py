"""Lets Python search and restore the containers whose contents only compiled code can see."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock

from flattape.native.cache.sources import Sources
from flattape.native.runtime import restoring, word_locations
from flattape.native.runtime.requests import hand_over
from flattape.native.runtime.slots import Header
from flattape.native.twins.entry_points import EntryPoint, make_entry_point
from flattape.tape.recording import Recording

_MEMORY = types.MemInfoPointer(types.voidptr)


def is_container(value: Any) -> bool:
    """Say whether a value is a typed list or dict, jitclass or struct that could hold a handle."""
    if not hasattr(type(value), "_numba_type_") or not getattr(value, "_typed", True):
        return False
    return _needs_search(value._numba_type_)


@cache
def _needs_search(numba_type: types.Type) -> bool:
    has_contents = isinstance(numba_type, word_locations.CONTAINERS)
    return has_contents and word_locations.holds_doubles(numba_type)


def holds_handles(container: Any, level: Recording) -> bool:
    """Say whether a container holds a handle of `level`, and change nothing in it."""
    hand_over(level)
    return _searcher(container._numba_type_)(level.storage.header_address, container)


@cache
def _searcher(numba_type: types.Type) -> EntryPoint:
    def search(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
        return restoring.restored(
            context, builder, Header.at(builder, args[0]), numba_type, args[1], False
        )[1]

    return make_entry_point(
        types.boolean(types.int64, numba_type), search, Sources(None, (numba_type,)), "search"
    )


class Held:
    """Keeps a container and all that it holds now, as a call may write to a part and remove it."""

    def __init__(self, container: Any) -> None:
        self.container = container
        hold, self._restore = _hold_and_restore(container._numba_type_)
        self._lists = hold(container)

    def restore(self, level: Recording) -> bool:
        """Replace the container's handles of `level` with their values, and say if it had any."""
        hand_over(level)
        return self._restore(level.storage.header_address, self.container, self._lists)


@cache
@global_compiler_lock
def _hold_and_restore(numba_type: types.Type) -> tuple[EntryPoint, EntryPoint]:
    """Compile the two entry points of `Held` for one type of container."""
    list_types = restoring.held_types([numba_type])
    memories = types.Tuple([_MEMORY] * len(list_types))

    def hold(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
        lists = zip(list_types, restoring.hold(context, builder, [numba_type], args), strict=True)
        found = [context.make_helper(builder, *pair).meminfo for pair in lists]
        return context.make_tuple(builder, memories, found)

    def restore(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
        header = Header.at(builder, args[0])
        found = restoring.restored(context, builder, header, numba_type, args[1])[1]
        held = cgutils.unpack_tuple(builder, args[2], len(list_types))
        for list_type, memory in zip(list_types, held, strict=True):
            items = context.make_helper(builder, list_type)
            items.meminfo = memory
            _, more = restoring.restored(context, builder, header, list_type, items._getvalue())
            found = builder.or_(found, more)
        return found

    sources = Sources(None, (numba_type,))
    return (
        make_entry_point(memories(numba_type), hold, sources, "hold"),
        make_entry_point(
            types.boolean(types.int64, numba_type, memories), restore, sources, "restore"
        ),
    )


def readable_fields(item: object) -> list[str]:
    """Return a jitclass's fields of numbers and arrays. Reading another crashes if it is unset."""
    fields = getattr(getattr(item, "_numba_type_", None), "struct", {})
    readable = types.Boolean | types.Number | types.Array
    return [name for name, numba_type in fields.items() if isinstance(numba_type, readable)]
