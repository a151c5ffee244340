"""The two ways in which code reaches what lies above it: tables of rules, and upcalls."""

import pkgutil
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Generic, NoReturn, TypeVar, cast

Key = TypeVar("Key")
Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., object])


class Table(dict[Key, Entry]):
    """A dict that refuses a second entry for a key, so that the order of imports cannot matter."""

    def __setitem__(self, key: Key, entry: Entry) -> None:
        if key in self:
            raise KeyError(f"{key!r} has an entry already: {self[key]!r}")
        super().__setitem__(key, entry)

    def enter(self, keys: Iterable[Key], entry: Entry) -> None:
        """Give each of the keys this entry. Two names for one function count as one key."""
        for key in dict.fromkeys(keys):
            self[key] = entry

    def register(self, *keys: Key) -> Callable[[Function], Function]:
        """Return a decorator that enters its function under each of the keys."""

        def decorator(function: Function) -> Function:
            self.enter(keys, cast(Entry, function))
            return function

        return decorator

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A Table is filled by item assignment, `enter` or `register`.")

    update = setdefault = __ior__ = _refuse


def if_present(name: str) -> tuple[Callable[..., Any], ...]:
    """Return the library's function with this dotted name as a key, or no key if it is missing.

    Rules for private, deprecated or legacy names use this, so that a lost name costs only its rule.
    """
    with warnings.catch_warnings(action="ignore"):  # looking up a deprecated name may warn
        try:
            return (pkgutil.resolve_name(name),)
        except (ImportError, AttributeError):
            return ()


class Upcall(Generic[Function]):
    """A function of a higher layer, which `flattape.wiring` supplies. Use it as `upcall.call`."""

    def __init__(self, name: str) -> None:
        def unset(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f"{name} was called before flattape.wiring had connected it.")

        self.call, self.is_connected = cast(Function, unset), False

    def connect(self, function: Function) -> None:
        """Supply the function that `call` runs. This may be done only once."""
        assert not self.is_connected
        self.call, self.is_connected = function, True
