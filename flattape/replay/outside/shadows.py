"""What traced code gets in place of a module's globals, and of objects that it cannot follow."""

from collections.abc import Callable
from operator import getitem
from typing import Any, NoReturn

from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.classify import is_atom


class Namespace(dict[str, Any]):
    """Globals that are read from the `real` ones on first use. Stores stay here."""

    def __init__(self, real: dict[str, Any], read: Callable[[str], Any]) -> None:
        kept = ("__name__", "__builtins__", "__package__", "__spec__", "__file__")
        self.as_read = {name: real[name] for name in kept if name in real}
        super().__init__(self.as_read)
        self.real, self._read = real, read

    def __missing__(self, name: str) -> Any:
        self[name] = self.as_read[name] = value = self._read(name)
        return value


class Foreign:
    """It can be passed on, but not used. A table's columns can be read, through `derive`."""

    __slots__ = ("_derive", "_dtype", "_kind")

    def __init__(self, kind: type, derive: Callable[..., Any] | None, dtype: str) -> None:
        self._kind, self._derive, self._dtype = kind, derive, dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self._dtype:
            what = f"{self._kind.__name__} of {self._dtype}"
            raise Unreplayable(f"It uses a {what}, whose entries a plan cannot hold as floats.")
        raise Unreplayable(f"It uses a {self._kind.__name__}, in which a change cannot be seen.")

    def __getitem__(self, key: Any) -> Any:
        names = key if type(key) is list else [key]
        return self.part(getitem, key) if all(map(is_atom, names)) else self.refuse()

    def __len__(self) -> int:
        return self.part(getattr, "shape")[0]

    def part(self, get: Callable[..., Any], key: Any) -> Any:
        return self._derive(get, key) if self._derive else self.refuse()


_SPECIAL = (
    "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow rpow neg abs lt le eq ne gt ge "
    "bool iter next contains setitem delitem call enter exit hash index int float "
    "array str repr format reduce_ex"
)
for _name in _SPECIAL.split():
    setattr(Foreign, f"__{_name}__", Foreign.refuse)
