"""Formatting and logging, which see values where there are handles."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flattape.eager.borrowed import loans, showing_values
from flattape.eager.operands import plain
from flattape.lifting.calls import BY_CALLABLE, BY_MODULE
from flattape.lifting.hooks import hook
from flattape.lifting.reach import hides_handles
from flattape.lifting.views import carries_traced, traced_views


def printed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that only makes text of its arguments."""
    args, kwargs = _values(traced_views(args)), _values(traced_views(kwargs))
    if not hides_handles(args, kwargs):
        return function(*args, **kwargs)
    with showing_values():
        return function(*args, **kwargs)


def _values(value: Any) -> Any:
    if type(value) is dict:
        return {key: _values(item) for key, item in value.items()}
    return tuple(map(_values, value)) if type(value) is tuple else plain(value)


def for_printing(function: Any, args: tuple[Any, ...]) -> Any:
    return partial(printed, function) if loans or carries_traced(args) else function


class _Printable:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        return printed(format, self._value, spec)

    def __str__(self) -> str:
        return printed(str, self._value)

    def __repr__(self) -> str:
        return printed(repr, self._value)


@hook
def printable(value: Any) -> Any:
    """What an f-string formats in place of `value`."""
    return _Printable(value) if loans else value


_PRINTERS: tuple[Any, ...] = (print, str, repr, ascii, format)
BY_CALLABLE.update(dict.fromkeys(_PRINTERS, for_printing))
BY_MODULE.update(dict.fromkeys(("logging", "pprint"), for_printing))
