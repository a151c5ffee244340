"""Stands in for a module's globals, and for the objects that traced code cannot follow."""

from collections.abc import Callable
from operator import getitem
from typing import Any, NoReturn, final

from flattape.replay.outside.reads import Getter
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.classify import is_atom


@final
class Namespace(dict[str, object]):
    """The globals of traced code, each read from the `real` ones on first use. Stores stay here."""

    def __init__(self, real: dict[str, object], read: Callable[[str], object]) -> None:
        kept = ("__name__", "__builtins__", "__package__", "__spec__", "__file__")
        self.as_read = {name: real[name] for name in kept if name in real}
        super().__init__(self.as_read)
        self.real, self._read = real, read

    def __missing__(self, name: str) -> object:
        self[name] = self.as_read[name] = value = self._read(name)
        return value


@final
class Foreign:
    """Stands in for an object whose changes no guard could see. It can be passed on, but not used.

    Only the columns of a table can be read, through `derive`.
    """

    __slots__ = ("_cls", "_derive", "_dtype")

    def __init__(
        self, cls: type, derive: Callable[[Getter, object], object] | None, dtype: str
    ) -> None:
        self._cls, self._derive, self._dtype = cls, derive, dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cls

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        if self._dtype:
            what = f"{self._cls.__name__} of {self._dtype}"
            raise Unreplayable(f"It uses a {what}, whose entries a plan cannot hold as floats.")
        raise Unreplayable(f"It uses a {self._cls.__name__}, in which a change cannot be seen.")

    def __getitem__(self, key: object) -> object:
        names = key if type(key) is list else [key]
        return self.part(getitem, key) if all(map(is_atom, names)) else self.refuse()

    def __len__(self) -> int:
        return self.part(getattr, "shape")[0]

    def part(self, get: Getter, key: object) -> Any:
        """Return the shadow of `get(the object, key)`, which is a guarded read, or refuse."""
        return self._derive(get, key) if self._derive else self.refuse()


_SPECIAL = (
    "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow rpow neg abs lt le eq ne gt ge "
    "bool iter next contains setitem delitem call enter exit hash index int float "
    "array str repr format reduce_ex"
)
for _name in _SPECIAL.split():
    setattr(Foreign, f"__{_name}__", Foreign.refuse)
