"""Hands plain values to formatting and logging, in place of traced and borrowed arrays."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

from flattape.eager.values.borrowed import loans
from flattape.eager.values.labelled import Labelled
from flattape.eager.values.noticing import for_text
from flattape.eager.values.traced import Traced
from flattape.introspect.search import hides_handles
from flattape.lifting.bytecode.tables import HOOKS, PASSIVE, Callee, Result, hook, tracer
from flattape.lifting.hooks.calls import BY_CALLABLE, BY_MODULE, Arguments, call, lookup
from flattape.lifting.hooks.views import MAX_DEPTH, carries_traced, traced_view
from flattape.native.calls.typed_trees import rebuilt
from flattape.origins import package_of

_LOGS = ("log", "exception")  # the methods that are not named after a level
__tracebackhide__ = True


def printed(function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """Call a function that only makes text of its arguments, with their plain values."""
    home = getattr(function, "func", function)
    is_output = home is print or package_of(home) == "logging"
    show = partial(_shown, is_output=is_output)
    return function(*map(show, args), **{name: show(x) for name, x in kwargs.items()})


def _shown(value: Any, depth: int = 0, is_output: bool = False) -> Any:
    """Return what to print in place of `value`. Containers are copied only if that changes them.

    Unless the text `is_output`, the function may read it again.
    """
    cls = type(value)
    if cls in PASSIVE.types:
        return value
    if depth > MAX_DEPTH:
        return _Printable(value) if hides_handles(value) else value
    if (tracing := tracer.get()) is not None:
        tracing.check_printable(value)
        return value
    value = traced_view(value)
    if isinstance(value, Traced) or cls is Labelled:
        return value.plain() if is_output or cls is Labelled else for_text(value)
    if cls is SimpleNamespace:
        return SimpleNamespace(**_shown(vars(value), depth + 1, is_output))
    if cls in (dict, list, tuple, deque) or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        old = list(value.values() if cls is dict else value)
        new = [_shown(item, depth + 1, is_output) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        return dict(zip(value, new, strict=True)) if cls is dict else rebuilt(value, new)
    return _Printable(value) if hides_handles(value) else value


class _Printable:
    """A wrapper that makes an object's text by lifted calls, since it holds a borrowed array."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def _text(self, name: str, default: Callable[[object], str], *args: str) -> str:
        method = lookup(type(self._value), name)
        return default(self) if method is vars(object)[name] else call(method, self._value, *args)

    def __repr__(self) -> str:
        return self._text("__repr__", lambda _: repr(self._value))

    def __str__(self) -> str:
        return self._text("__str__", repr)

    def __format__(self, spec: str) -> str:
        return self._text(
            "__format__", lambda _: format(self._value, spec) if spec else str(self), spec
        )

    def __float__(self) -> float:
        return _shown(call(float, self._value))

    def __getitem__(self, key: object) -> object:
        return _shown(HOOKS["get_item"](self._value, key))

    def __getattr__(self, name: str) -> object:
        found = call(getattr, self._value, name)
        return partial(call, found) if callable(found) else _shown(found)


def for_printing(function: Callee, args: Arguments) -> Callee:
    """Choose for a function that only makes text, so that it gets plain values."""
    needs_values = loans or carries_traced(args) or dict in map(type, args)
    return partial(printed, function) if needs_values else function


def _for_logger(function: FunctionType, args: Arguments) -> Callee | None:
    """Choose for a function of `logging`. A message that will be dropped needs no copies."""
    level = logging.getLevelName(function.__name__.upper())
    if args and isinstance(args[0], logging.Logger) and type(level) is int:
        if not args[0].isEnabledFor(level):
            return function
        return partial(_logged, function)
    return (
        for_printing(function, args) if type(level) is int or function.__name__ in _LOGS else None
    )


def _logged(
    function: FunctionType, logger: logging.Logger, /, *args: object, **kwargs: Any
) -> object:
    kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 2  # this frame and `printed`
    return printed(partial(function, logger), *args, **kwargs)


@hook
def printable(value: object) -> object:
    """Return what an f-string formats in place of `value`."""
    return _shown(value)


_PRINTERS: tuple[Callee, ...] = (print, str, repr, ascii, format)
BY_CALLABLE.enter(_PRINTERS, for_printing)
BY_MODULE["logging"] = _for_logger
BY_MODULE.enter(("pprint", "json"), for_printing)
