"""Gives a traced function a guarded shadow of everything that it takes from outside itself.

It gets symbols for arrays, copies of containers, and cells and globals of its own. What it stores
in these or in an attribute is held back until the trace has succeeded, so a trace can be given up.
"""

import builtins
import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import partial
from operator import getitem
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.device import DeviceArray, axis_order, is_on_device, template_of
from flattape.eager.values.array import Array
from flattape.eager.values.layout import with_gaps_of
from flattape.eager.values.operands import plain
from flattape.eager.values.var import Var
from flattape.errors import Line
from flattape.introspect.objects import parts_of
from flattape.introspect.recipes import recipe_of
from flattape.lifting.bytecode.jit_rewrite import Unread
from flattape.native.calls.typed_trees import rebuilt
from flattape.origins import is_ours, package_of
from flattape.replay.graph.graph import Input
from flattape.replay.outside import reads
from flattape.replay.outside.ledger import Ledger
from flattape.replay.outside.reads import MISSING, Getter
from flattape.replay.outside.shadows import Foreign, Namespace
from flattape.replay.refusal import traced_line
from flattape.replay.symbols.classify import (
    GENERATORS,
    is_atom,
    is_library_function,
    is_python_object,
)
from flattape.replay.symbols.forms import NUMBERS, form_of, is_exact
from flattape.replay.symbols.scalar import scalar
from flattape.replay.symbols.symbol import Args, Function, Kwargs
from flattape.replay.symbols.tensor import Tensor, from_run, from_words, laid_out_like
from flattape.replay.symbols.trace import Trace

_DICTS, _SEQUENCES = (dict, OrderedDict, defaultdict), (list, deque)


class Write(NamedTuple):
    """A write that is held back, and will be made as `put(target, key, value)`."""

    put: Callable[[Any, Any, Any], None]
    target: object
    key: str | None
    value: object
    line: Line | None


class Outside(Ledger):
    """Chooses the shadow and the guard for each object that a trace reads, and holds its writes."""

    def __init__(self, trace: Trace, args: Args, kwargs: Kwargs) -> None:
        super().__init__(args, kwargs)
        self.stored: dict[tuple[int, str], Write] = {}  # attributes, by their owner's id and name
        self.lines: dict[int, Line | None] = {}  # of the first write to each shadow, by its id
        self.namespaces: dict[int, Namespace] = {}
        # Each container or cell, its shadow, and what that first held; for a cell, also its name.
        self.containers: list[tuple[Collection[object], Collection[object], list[object]]] = []
        self.cells: list[tuple[CellType, CellType, Sequence[object], str]] = []
        self.arrays: list[tuple[np.ndarray | Array, Tensor]] = []
        self.on_device: list[bool] = []  # for each CuPy array, whether it is in the arguments
        self._trace = trace
        self._done: dict[tuple[Getter, int, object], int] = {}  # the register of each read

    def arguments(self) -> tuple[Args, Kwargs]:
        """Return the shadows of the positional and keyword arguments."""
        return self.read(reads.itself, 0, None), self.read(reads.itself, 1, None)

    def adopt(self, value: object) -> Any:
        """Return the shadow of an object that every replay will have too, such as the function."""
        return self.read(reads.constant, 0, value, id(value))

    def owner_of(self, shadow: object) -> list[object]:
        """Return, in a list, the object whose `__dict__` a shadow stands for, if there is one."""
        _, parent, key, _, _ = self.reads[self._registers[id(shadow)]]
        return [self.found[parent]] if type(key) is str and key == "__dict__" else []

    def has_read(self, owner: object, names: set[object]) -> bool:
        """Say whether traced code has seen these parts of an object, or an array or container."""
        if type(owner) is np.ndarray:
            return any(
                type(x) is np.ndarray and np.may_share_memory(x, owner) for x, _ in self.arrays
            )
        if id(owner) in self.namespaces:
            return not names.isdisjoint(self.namespaces[id(owner)])
        register = self._registers.get(id(owner))
        if register is None or any(owner is container for container, _, _ in self.containers):
            return register is not None
        return any(
            parent == register and (key in names or key == "__dict__" or get is reads.cell_contents)
            for get, parent, key in self._done
        )

    def read(self, get: Getter, parent: int, key: object, token: object = MISSING) -> Any:
        """Return the shadow of `get(the parent's object, key)`, and guard that read.

        A `token` stands in for a key that cannot be hashed.
        """
        place = get, parent, key if token is MISSING else token
        if place not in self._done:
            register = self._done[place] = self._append(get, parent, key)
            self._shadows[register] = self._shadow(register, self.found[register])
        return self._shadows[self._done[place]]

    def namespace(self, real: dict[str, object]) -> Namespace:
        """Return the shadow of a module's globals."""

        def read(name: str) -> object:
            value = self.read(reads.global_variable, 0, (real, name), (id(real), name))
            if value is MISSING:
                return vars(builtins)[name]
            return value

        if id(real) not in self.namespaces:
            self.namespaces[id(real)] = Namespace(real, read)
        return self.namespaces[id(real)]

    def _shadow(self, register: int, value: Any) -> object:
        """Return what traced code gets for a value from outside, and choose the guard on it.

        If no guard is chosen here, a replay needs the very same object.
        """
        cls, is_argument = type(value), self._is_argument[register]
        if cls is Var or (is_argument and _is_input(value)):
            self._guard(register, reads.is_number, (value.__class__,))
            return scalar(self._trace, self._input(register, value), value.__class__)
        if is_atom(value):
            self._guard(register, reads.equals, value)
            return value
        if value is MISSING or is_library_function(value):
            return value
        if self.knows(value):
            self._guard(register, reads.is_register, (self._registers[id(value)],))
            return self._shadows[self._registers[id(value)]]
        if cls is Array or (cls is np.ndarray and form_of(value) and is_exact(value)):
            return self._remember(register, self._array(register, value))
        if is_on_device(value) and value.dtype.type in NUMBERS and is_exact(value):
            return self._remember(register, self._device_array(register, value))
        if cls is tuple or (issubclass(cls, tuple) and not getattr(value, "__dict__", None)):
            return rebuilt(value, self._items(register, value))
        if cls in _SEQUENCES or (cls in (*_DICTS, set, frozenset) and all(map(_is_key, value))):
            return self._container(register, value)
        if cls is CellType:
            return self._cell(register, value)
        if cls in _PARTS or _is_bound(value):
            self._guard(register, reads.has_type, (cls,))
            names, make = _PARTS.get(cls, (("__self__", "__name__"), _bound))
            return make(*[self.read(getattr, register, name) for name in names])
        return self._object(register, value)

    def _object(self, register: int, value: Any) -> object:
        """Return a user's object or a callable as its own shadow, and a `Foreign` for the rest."""
        cls, is_argument = type(value), self._is_argument[register]
        if is_python_object(cls) and optree.register_pytree_node.get(cls):
            self._guard(register, reads.has_type, (cls,))
            return self._remember(register, self._pytree(register))
        is_function = cls is FunctionType and recipe_of(value) is None
        is_object = is_python_object(cls) and not is_ours(cls.__module__)
        if is_object:
            self.guard_class(cls)
        if is_argument and (is_function or (is_object and not isinstance(value, Enum))):
            self._guard(register, reads.has_type, (cls,))
        if (
            is_object
            or callable(value)
            or cls in GENERATORS
            or isinstance(value, ModuleType | Enum)
        ):
            return self._remember(register, value)
        self._guard(register, reads.has_type, (cls,))
        has_fields = cls is np.ndarray and value.dtype.names
        has_parts = has_fields or package_of(cls) in ("pandas", "logging")
        derive = partial(self._derived, register) if has_parts else None
        dtype = str(value.dtype) if cls is np.ndarray else ""
        return self._remember(register, Foreign(cls, derive, dtype))

    def _derived(self, register: int, get: Getter, key: object) -> object:
        """Read a part of a `Foreign`, such as a column of a table."""
        self._is_argument[register] = False
        shadow = self.read(get, register, key, repr(key))
        if type(shadow) is Tensor:
            shadow.memory.is_frozen = True  # it may be a view or a copy
        if self.reads.distinct[-1:] == [self._registers.get(id(shadow))]:
            self.reads.distinct.pop()  # pandas may or may not make a new object each time
        return shadow

    def _input(self, register: int, value: Input) -> int:
        """Make a register an input of the graph, and return its word."""
        self.reads.inputs.append(register)
        return self._trace.add_input(plain(value))

    def _array(self, register: int, array: Any) -> Tensor:
        """Make an input of an ndarray or an `Array`, and return a tensor with the same layout."""
        strides, trace, dtype = reads.strides_of(array), self._trace, array.dtype
        self._guard(register, reads.is_array, (array.shape, dtype, strides))
        if strides and array.flags.f_contiguous:  # its transpose can be read in place
            transposed = self.read(getattr, register, "T")
            return transposed.viewing(transposed.words().T)
        tensor = from_run(trace, self._input(register, array), dtype, array.shape)
        if strides:
            words = with_gaps_of(array, tensor.words().view(np.float64)).view(np.int64)
            tensor = from_words(trace, words, dtype)
        tensor.memory.is_frozen = type(array) is Array or not array.flags.writeable
        tensor.memory.on_write = partial(_note_write, self.lines, id(tensor))
        self.arrays.append((array, tensor))
        return tensor

    def _device_array(self, register: int, array: DeviceArray) -> Tensor:
        self._guard(register, reads.is_device_array, (array.shape, array.dtype, axis_order(array)))
        self.on_device.append(self._is_argument[register])
        tensor = from_run(self._trace, self._input(register, array), array.dtype, array.shape)
        tensor.memory.is_frozen = True
        return laid_out_like(template_of(array), tensor)

    def _items(self, register: int, items: Collection[object]) -> list[object]:
        """Return the shadows of a sequence's items. Atoms that are no inputs share one guard."""
        if all(map(is_atom, items)) and not (
            self._is_argument[register] and any(map(_is_input, items))
        ):
            self._guard(register, reads.has_items, (type(items), list(items)))
            return list(items)
        self._guard(register, reads.has_length, (type(items), len(items)))
        return [self.read(getitem, register, i) for i in range(len(items))]

    def _container(self, register: int, container: Any) -> Collection[object]:
        """Return a copy of a container, with shadows for its items."""
        cls, shadow = type(container), copy.copy(container)
        self._guard(register, reads.has_items, (cls, list(container)))
        self._remember(register, shadow)
        if cls is defaultdict:
            shadow.default_factory = self.read(getattr, register, "default_factory")
        elif cls is deque:
            self.read(getattr, register, "maxlen")
        if cls in _DICTS:
            shadow.update({key: self.read(getitem, register, key) for key in container})
        elif cls in _SEQUENCES:
            shadow.clear()
            shadow.extend(self._items(register, container))
        self.containers.append((container, shadow, contents(shadow)))
        return shadow

    def _pytree(self, register: int) -> object:
        """Rebuild, around shadows, a node of a class that optree takes apart unseen.

        Its attributes still come from the original.
        """
        leaves, structure = self.read(reads.flattened, register, None)
        return structure.unflatten(leaves)

    def _cell(self, register: int, cell: CellType) -> CellType:
        """Return a cell that reads the real one's contents on first use."""

        def read() -> object:
            shadow.cell_contents = held[0] = self.read(reads.cell_contents, register, name)
            return held[0]

        _, function, position, _, _ = self.reads[register]
        name, held = self.found[function].__code__.co_freevars[position], [Unread(read)]
        shadow = CellType(held[0])
        if self._is_argument[register]:
            self._guard(register, reads.has_type, (CellType,))
        self.cells.append((cell, shadow, held, name))
        if name == "__class__":  # super() does not load it
            read()
        return self._remember(register, shadow)


def contents(container: Collection[object]) -> list[object]:
    """Return what a container holds, for a later comparison by identity."""
    return parts_of(container) or list(container)


def _note_write(lines: dict[int, Line | None], key: int) -> None:
    if key not in lines:
        lines[key] = traced_line()


def _is_input(value: object) -> bool:
    """Say whether an argument is a number that becomes an input of the graph.

    Python's integers and truths usually steer the code, and are guarded instead.
    """
    return (
        type(value) not in (int, bool)
        and is_atom(value)
        and bool(form_of(value))
        and is_exact(value)
    )


def _is_key(key: object) -> bool:
    """Say whether a key of a dict or a set can be guarded by equality alone."""
    return (
        all(map(_is_key, key))
        if type(key) is tuple
        else is_atom(key) or isinstance(key, Enum | type)
    )


def _is_bound(value: Any) -> bool:
    """Say whether a value is a built-in method that is bound to an object."""
    is_compiled = type(value) is BuiltinFunctionType or type(value).__name__ == "method-wrapper"
    return is_compiled and value.__self__ is not None


def _bound(owner: object, name: str) -> object:
    return owner if type(owner) is Foreign else getattr(owner, name)


# The classes that are rebuilt around the shadows of some attributes: their names, and the maker.
_PARTS: dict[type, tuple[tuple[str, ...], Function]] = {
    MethodType: (("__func__", "__self__"), MethodType),
    partial: (
        ("func", "args", "keywords"),
        lambda f, args, keywords: partial(f, *args, **keywords),
    ),
    slice: (("start", "stop", "step"), slice),
}
