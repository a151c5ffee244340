"""Where a value of a Numba type keeps its words, and compiled loops over all of them."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import _helperlib
from numba.core import cgutils, types
from numba.core.datamodel import default_manager, models

from flattape.native.llvm import emitting
from flattape.native.llvm.emitting import INTEGER, VOID

_OBJECTS = types.ClassInstanceType | types.StructRef
CONTAINERS = types.ListType | types.DictType | _OBJECTS  # whose contents Python cannot see
MUTABLE = types.Buffer | types.List | CONTAINERS
_VISITING = 1 << 40  # added to an object's reference count, to stop at cycles


def parts_of(kind: Any) -> list[Any]:
    """The types of what a value holds. Keys and members of sets are hashed, and so passive."""
    if isinstance(kind, types.Record):
        return [kind.typeof(name) for name in kind.fields]
    if isinstance(kind, types.Buffer | types.List | types.ListType):
        return [kind.dtype]
    if isinstance(kind, types.DictType):
        return [kind.value_type]
    if isinstance(kind, types.DeferredType):
        return [kind.get()]
    if isinstance(kind, _OBJECTS):
        return [kind.get_data_type()]
    if isinstance(kind, types.BaseTuple):
        return list(kind)
    if isinstance(kind, types.BoundFunction):
        return [kind.this]
    if isinstance(kind, types.Generator):
        return [*kind.arg_types, *kind.state_types]
    if isinstance(kind, types.Set | types.SetType):
        return []
    try:
        model = default_manager.lookup(kind)
    except KeyError:
        return []
    return list(model._members) if isinstance(model, models.StructModel) else []


def types_within(kind: Any) -> list[Any]:
    """Those at any depth. Among them is `kind` itself only if it is recursive."""
    found = list(dict.fromkeys(parts_of(kind)))
    for part in found:
        found += [inner for inner in dict.fromkeys(parts_of(part)) if inner not in found]
    return found


def with_parts(kinds: Iterable[Any]) -> list[Any]:
    return [part for kind in kinds for part in [kind, *types_within(kind)]]


def holds_doubles(kind: Any) -> bool:
    """Whether a value of this Numba type could hold a handle."""
    return kind == types.float64 or types.float64 in types_within(kind)


def can_walk(kind: Any) -> bool:
    return not any(isinstance(x, types.Generator) for x in with_parts([kind]))


Visit = Callable[[Any, Any, Any], None]


class Walk:
    """Emits `on_word(builder, address, state)` for the address of each word in a value.

    `on_object(builder, kind, value)` is emitted for each array and container that is not recursive.
    `state` is a pointer that reaches `on_word` through recursive calls.
    """

    def __init__(
        self, context: Any, on_word: Visit | None = None, on_object: Visit | None = None
    ) -> None:
        self._context, self._on_word, self._on_object = context, on_word, on_object
        self._functions: dict[Any, Any] = {}

    def value(self, builder: Any, kind: Any, value: Any, state: Any = None) -> Any:
        """Returns `value` with the changes that `on_word` made."""
        if not holds_doubles(kind):
            return value
        state = builder.bitcast(state or cgutils.voidptr_t(None), cgutils.voidptr_t)
        if isinstance(kind, types.Record):  # the value is its address
            self._at(builder, kind, value, state)
        elif isinstance(kind, types.BaseTuple):
            for i, part in enumerate(kind):
                member = self.value(builder, part, builder.extract_value(value, i), state)
                value = builder.insert_value(value, member, i)
        else:
            model = self._context.data_model_manager[kind]
            slot = cgutils.alloca_once_value(builder, model.as_data(builder, value))
            self._at(builder, kind, slot, state)
            value = model.load_from_data_pointer(builder, slot)
        return value

    def _at(self, builder: Any, kind: Any, address: Any, state: Any) -> None:
        if not holds_doubles(kind):
            return
        model = self._context.data_model_manager[kind]
        if kind == types.float64:
            if self._on_word:
                self._on_word(builder, builder.bitcast(address, INTEGER.as_pointer()), state)
        elif isinstance(kind, types.Record):
            for name in kind.fields:
                field = cgutils.pointer_add(builder, address, kind.offset(name))
                self._at(builder, kind.typeof(name), field, state)
        elif isinstance(kind, types.NestedArray):
            self._run(builder, kind.dtype, address, INTEGER(kind.nitems), state)
        elif isinstance(kind, types.DeferredType | types.BoundFunction):
            self._at(builder, parts_of(kind)[0], address, state)
        elif isinstance(kind, MUTABLE):
            address = builder.bitcast(address, model.get_data_type().as_pointer())
            self._object(builder, kind, model.load_from_data_pointer(builder, address), state)
        elif isinstance(kind, types.Optional):
            address = builder.bitcast(address, model.get_data_type().as_pointer())
            is_valid = builder.load(cgutils.gep_inbounds(builder, address, 0, 1))
            with builder.if_then(cgutils.is_not_null(builder, is_valid)):
                self._at(builder, kind.type, address, state)
        elif not isinstance(kind, types.Generator):
            self._members(
                builder, kind, builder.bitcast(address, model.get_data_type().as_pointer()), state
            )

    def _members(self, builder: Any, kind: Any, address: Any, state: Any) -> None:
        for i, part in enumerate(parts_of(kind)):
            self._at(builder, part, cgutils.gep_inbounds(builder, address, 0, i), state)

    def _run(self, builder: Any, kind: Any, first: Any, count: Any, state: Any) -> None:
        if self._on_word or any(isinstance(x, MUTABLE) for x in with_parts([kind])):
            first = builder.bitcast(first, self._context.get_data_type(kind).as_pointer())
            with cgutils.for_range(builder, count) as loop:
                self._at(builder, kind, builder.gep(first, [loop.index]), state)

    def _object(self, builder: Any, kind: Any, value: Any, state: Any) -> None:
        """The fields of an object may still be null."""
        fields = self._context.make_helper(builder, kind, value)
        is_set = fields.nitems if isinstance(kind, types.Buffer) else fields.meminfo
        with builder.if_then(cgutils.is_not_null(builder, is_set)):
            if isinstance(kind, _OBJECTS) and kind in types_within(kind):
                builder.call(self._recursive(builder.module, kind), [value, state])
                return
            if self._on_object:
                self._on_object(builder, kind, value)
            self._contents(builder, kind, value, state)

    def _contents(self, builder: Any, kind: Any, value: Any, state: Any) -> None:
        from numba.cpython.listobj import ListInstance  # these imports are slow

        context = self._context
        fields = context.make_helper(builder, kind, value)
        if isinstance(kind, types.Buffer) and kind.layout in "CF":
            self._run(builder, kind.dtype, fields.data, fields.nitems, state)
        elif isinstance(kind, types.Buffer):
            with elements(context, builder, kind, value) as address:
                self._at(builder, kind.dtype, address, state)
        elif isinstance(kind, types.List):
            items = ListInstance(context, builder, kind, value)
            self._run(builder, kind.dtype, items.data, items.size, state)
        elif isinstance(kind, types.ListType):
            first = emitting.call(builder, "numba_list_base_ptr", cgutils.voidptr_t, fields.data)
            count = emitting.call(builder, "numba_list_length", INTEGER, fields.data)
            self._run(builder, kind.dtype, first, count, state)
        elif isinstance(kind, types.DictType):
            with _dict_values(builder, fields.data) as address:
                self._at(builder, kind.value_type, address, state)
        else:
            payload = kind.get_data_type()
            data = context.nrt.meminfo_data(builder, fields.meminfo)
            layout = context.data_model_manager[payload].get_value_type()
            self._members(builder, payload, builder.bitcast(data, layout.as_pointer()), state)

    def _recursive(self, module: Any, kind: Any) -> Any:
        if kind not in self._functions:
            parameters = [self._context.get_value_type(kind), cgutils.voidptr_t]
            signature = ir.FunctionType(VOID, parameters)
            function = ir.Function(module, signature, module.get_unique_name("ft.walk"))
            function.linkage = "internal"
            self._functions[kind] = function
            builder = ir.IRBuilder(function.append_basic_block("entry"))
            meminfo = self._context.make_helper(builder, kind, function.args[0]).meminfo
            count = builder.bitcast(meminfo, INTEGER.as_pointer())
            before = builder.atomic_rmw("add", count, INTEGER(_VISITING), "monotonic")
            on_object, self._on_object = self._on_object, None  # it belongs to another function
            with builder.if_then(builder.icmp_unsigned("<", before, INTEGER(_VISITING))):
                self._contents(builder, kind, *function.args)
            self._on_object = on_object
            builder.atomic_rmw("sub", count, INTEGER(_VISITING), "monotonic")
            builder.ret_void()
        return self._functions[kind]


@contextmanager
def elements(context: Any, builder: Any, kind: Any, value: Any) -> Iterator[Any]:
    """A loop over the addresses of an array's elements, in C order."""
    array = context.make_array(kind)(context, builder, value)
    shape = cgutils.unpack_tuple(builder, array.shape, kind.ndim)
    with cgutils.loop_nest(builder, shape, INTEGER) as indices:
        yield cgutils.get_item_pointer(context, builder, kind, array, indices)


@contextmanager
def _dict_values(builder: Any, table: Any) -> Iterator[Any]:
    size = ctypes.CFUNCTYPE(ctypes.c_size_t)(_helperlib.c_helpers["dict_iter_sizeof"])()
    iterator = cgutils.alloca_once(builder, ir.ArrayType(INTEGER, size // 8 + 1))
    iterator = builder.bitcast(iterator, cgutils.voidptr_t)
    key, value = (cgutils.alloca_once(builder, cgutils.voidptr_t) for _ in range(2))
    emitting.call(builder, "numba_dict_iter", VOID, iterator, table)
    with cgutils.for_range(builder, emitting.call(builder, "numba_dict_length", INTEGER, table)):
        emitting.call(builder, "numba_dict_iter_next", ir.IntType(32), iterator, key, value)
        yield builder.load(value)
