"""From Python, restoring the containers whose contents only compiled code can see."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock

from flattape.native.cache.sources import Sources
from flattape.native.runtime import restoring, word_locations
from flattape.native.runtime.requests import hand_over
from flattape.native.runtime.slots import Header
from flattape.native.twins.entry_points import make_entry_point
from flattape.tape.recording import Recording

_MEMORY = types.MemInfoPointer(types.voidptr)


def is_container(value: Any) -> bool:
    """Whether it is a typed list or dict, a jitclass or a struct that could hold a handle."""
    if not hasattr(type(value), "_numba_type_") or not getattr(value, "_typed", True):
        return False
    return _needs_search(value._numba_type_)


@cache
def _needs_search(kind: Any) -> bool:
    return isinstance(kind, word_locations.CONTAINERS) and word_locations.holds_doubles(kind)


def holds_handles(container: Any, level: Recording) -> bool:
    hand_over(level)
    return _searcher(container._numba_type_)(level.storage.header_address, container)


@cache
def _searcher(kind: Any) -> Any:
    def search(context: Any, builder: Any, args: Sequence[Any]) -> Any:
        return restoring.restored(
            context, builder, Header.at(builder, args[0]), kind, args[1], False
        )[1]

    return make_entry_point(
        types.boolean(types.int64, kind), search, Sources(None, (kind,)), "search"
    )


class Held:
    """A container and all that it holds now, of which a call may write to some and take it out."""

    def __init__(self, container: Any) -> None:
        self.container = container
        hold, self._restore = _doors(container._numba_type_)
        self._lists = hold(container)

    def restore(self, level: Recording) -> bool:
        """Whether it held handles of that level."""
        hand_over(level)
        return self._restore(level.storage.header_address, self.container, self._lists)


@cache
@global_compiler_lock
def _doors(kind: Any) -> tuple[Any, Any]:
    list_types = restoring.held_types([kind])
    memories = types.Tuple([_MEMORY] * len(list_types))

    def hold(context: Any, builder: Any, args: Sequence[Any]) -> Any:
        lists = zip(list_types, restoring.hold(context, builder, [kind], args), strict=True)
        found = [context.make_helper(builder, *pair).meminfo for pair in lists]
        return context.make_tuple(builder, memories, found)

    def restore(context: Any, builder: Any, args: Sequence[Any]) -> Any:
        header = Header.at(builder, args[0])
        found = restoring.restored(context, builder, header, kind, args[1])[1]
        held = cgutils.unpack_tuple(builder, args[2], len(list_types))
        for list_type, memory in zip(list_types, held, strict=True):
            items = context.make_helper(builder, list_type)
            items.meminfo = memory
            _, more = restoring.restored(context, builder, header, list_type, items._getvalue())
            found = builder.or_(found, more)
        return found

    sources = Sources(None, (kind,))
    return (
        make_entry_point(memories(kind), hold, sources, "hold"),
        make_entry_point(types.boolean(types.int64, kind, memories), restore, sources, "restore"),
    )
