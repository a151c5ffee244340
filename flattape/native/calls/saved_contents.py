"""Saves what Numba's typed lists, dicts and jitclasses hold, which Python's searches cannot see.

Only what has changed is written back, since other threads may be reading the rest.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numba.core import types

from flattape.native.calls.containers import readable_fields

_WITH_CONTENTS = types.ListType | types.DictType | types.ClassInstanceType


def restorers(values: Iterable[Any], is_inside: bool = False) -> Iterator[Callable[[], None]]:
    """Yield functions that put back the present contents of the containers among these values."""
    for value in values:
        if _has_contents(value):
            items = _items(value)
            yield partial(_refill, value, items)
            yield from restorers((item for _, item in items), True)
        elif is_inside and isinstance(value, tuple):
            yield from restorers(value, True)
        elif is_inside and isinstance(value, np.ndarray) and value.flags.writeable:
            yield partial(_rewrite, value, value.copy())


def _has_contents(value: Any) -> bool:
    is_typed = hasattr(type(value), "_numba_type_") and getattr(value, "_typed", True)
    return bool(is_typed) and isinstance(value._numba_type_, _WITH_CONTENTS)


def _items(container: Any) -> list[tuple[Any, object]]:
    """Return a container's items, each with its position, its key or its field's name."""
    if isinstance(container._numba_type_, types.ClassInstanceType):
        return [(name, getattr(container, name)) for name in readable_fields(container)]
    is_list = isinstance(container._numba_type_, types.ListType)
    return list(enumerate(container) if is_list else container.items())


def _identity(item: Any) -> object:
    """Return what stays equal for one item, though Numba makes a new object for it at each read."""
    if isinstance(item, np.ndarray):
        return item.__array_interface__
    if isinstance(item, tuple | list):
        return [_identity(part) for part in item]
    return repr(item) if isinstance(item, float | complex | int | str) else type(item)


def _refill(container: Any, items: list[tuple[Any, object]]) -> None:
    if _identity(_items(container)) == _identity(items):
        return
    if isinstance(container._numba_type_, types.ClassInstanceType):
        put = partial(setattr, container)
    else:
        container.clear()
        is_list = isinstance(container._numba_type_, types.ListType)
        put = partial(container.insert if is_list else container.__setitem__)
    for key, item in items:
        put(key, item)


def _rewrite(array: np.ndarray, before: np.ndarray) -> None:
    if array.tobytes() != before.tobytes():
        array[...] = before
