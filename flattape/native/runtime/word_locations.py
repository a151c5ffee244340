"""Knows where a value of a Numba type keeps its words, and emits loops over all of them."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import _helperlib
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import default_manager, models

from flattape.native.llvm import emitting
from flattape.native.llvm.emitting import INTEGER, VOID

OBJECTS = types.ClassInstanceType | types.StructRef
CONTAINERS = types.ListType | types.DictType | OBJECTS  # whose contents Python cannot see
MUTABLE = types.Buffer | types.List | CONTAINERS
_VISITING = 1 << 40  # added to an object's reference count, to stop at cycles


def parts_of(numba_type: types.Type) -> list[types.Type]:
    """Return the types of what a value holds directly.

    Keys and members of sets are left out: they are hashed, and so passive.
    """
    if isinstance(numba_type, types.Record):
        return [numba_type.typeof(name) for name in numba_type.fields]
    if isinstance(numba_type, types.Buffer | types.List | types.ListType):
        return [numba_type.dtype]
    if isinstance(numba_type, types.DictType):
        return [numba_type.value_type]
    if isinstance(numba_type, types.DeferredType):
        return [numba_type.get()]
    if isinstance(numba_type, OBJECTS):
        return [numba_type.get_data_type()]
    if isinstance(numba_type, types.BaseTuple):
        return list(numba_type)
    if isinstance(numba_type, types.BoundFunction):
        return [numba_type.this]
    if isinstance(numba_type, types.Generator):
        return [*numba_type.arg_types, *numba_type.state_types]
    if isinstance(numba_type, types.Set | types.SetType):
        return []
    try:
        model = default_manager.lookup(numba_type)
    except KeyError:
        return []
    return list(model._members) if isinstance(model, models.StructModel) else []


def item_types(container: types.Type) -> list[types.Type]:
    """Return the types of a container's items, keys included, or of an object's fields."""
    if isinstance(container, OBJECTS):
        return parts_of(container.get_data_type())
    if isinstance(container, types.DictType):
        return [container.key_type, container.value_type]
    return [container.key_type if isinstance(container, types.SetType) else container.dtype]


def types_within(numba_type: types.Type) -> list[types.Type]:
    """Return the types that a value holds at any depth, its own only if that is recursive."""
    found = list(dict.fromkeys(parts_of(numba_type)))
    for part in found:
        found += [inner for inner in dict.fromkeys(parts_of(part)) if inner not in found]
    return found


def with_parts(numba_types: Iterable[types.Type]) -> list[types.Type]:
    """Return these types and all the types within them."""
    return [part for numba_type in numba_types for part in [numba_type, *types_within(numba_type)]]


def holds_doubles(numba_type: types.Type) -> bool:
    """Say whether a value of this Numba type could hold a handle."""
    return numba_type == types.float64 or types.float64 in types_within(numba_type)


def holds_arrays(numba_type: types.Type) -> bool:
    """Say whether a value of this Numba type is an array or could hold one, of any dtype."""
    return any(isinstance(x, types.Array) for x in with_parts([numba_type]))


def can_walk(numba_type: types.Type) -> bool:
    """Say whether a `Walk` reaches all the words of such a value. It cannot enter a generator."""
    return not any(isinstance(x, types.Generator) for x in with_parts([numba_type]))


OnWord = Callable[[IRBuilder, Value, Value], None]
OnObject = Callable[[IRBuilder, types.Type, Value], None]


class Walk:
    """Emits `on_word(builder, address, state)` for the address of each word in a value.

    `on_object(builder, numba_type, value)` is emitted for each array and container that is not
    recursive. `state` is a pointer that reaches `on_word` through recursive calls. Only the types
    that pass `enters` are walked.
    """

    def __init__(
        self,
        context: BaseContext,
        on_word: OnWord | None = None,
        on_object: OnObject | None = None,
        enters: Callable[[types.Type], bool] = holds_doubles,
    ) -> None:
        self._enters = enters
        self._context, self._on_word, self._on_object = context, on_word, on_object
        self._functions: dict[types.Type, ir.Function] = {}

    def value(
        self, builder: IRBuilder, numba_type: types.Type, value: Value, state: Value | None = None
    ) -> Value:
        """Emit the walk over `value`, and return it with the changes that `on_word` made."""
        if not self._enters(numba_type):
            return value
        state = builder.bitcast(state or cgutils.voidptr_t(None), cgutils.voidptr_t)
        if isinstance(numba_type, types.Record):  # the value is its address
            self._at(builder, numba_type, value, state)
        elif isinstance(numba_type, types.BaseTuple):
            for i, part in enumerate(numba_type):
                member = self.value(builder, part, builder.extract_value(value, i), state)
                value = builder.insert_value(value, member, i)
        else:
            model = self._context.data_model_manager[numba_type]
            cell = cgutils.alloca_once_value(builder, model.as_data(builder, value))
            self._at(builder, numba_type, cell, state)
            value = model.load_from_data_pointer(builder, cell)
        return value

    def _at(self, builder: IRBuilder, numba_type: types.Type, address: Value, state: Value) -> None:
        """Walk the value that is stored at `address`."""
        if not self._enters(numba_type):
            return
        model = self._context.data_model_manager[numba_type]
        if numba_type == types.float64:
            if self._on_word:
                self._on_word(builder, builder.bitcast(address, INTEGER.as_pointer()), state)
        elif isinstance(numba_type, types.Record):
            for name in numba_type.fields:
                field = cgutils.pointer_add(builder, address, numba_type.offset(name))
                self._at(builder, numba_type.typeof(name), field, state)
        elif isinstance(numba_type, types.NestedArray):
            self._run(builder, numba_type.dtype, address, INTEGER(numba_type.nitems), state)
        elif isinstance(numba_type, types.DeferredType | types.BoundFunction):
            self._at(builder, parts_of(numba_type)[0], address, state)
        elif isinstance(numba_type, MUTABLE):
            address = builder.bitcast(address, model.get_data_type().as_pointer())
            self._object(builder, numba_type, model.load_from_data_pointer(builder, address), state)
        elif isinstance(numba_type, types.Optional):
            address = builder.bitcast(address, model.get_data_type().as_pointer())
            is_valid = builder.load(cgutils.gep_inbounds(builder, address, 0, 1))
            with builder.if_then(cgutils.is_not_null(builder, is_valid)):
                self._at(builder, numba_type.type, address, state)
        elif not isinstance(numba_type, types.Generator):
            self._members(
                builder,
                numba_type,
                builder.bitcast(address, model.get_data_type().as_pointer()),
                state,
            )

    def _members(
        self, builder: IRBuilder, numba_type: types.Type, address: Value, state: Value
    ) -> None:
        for i, part in enumerate(parts_of(numba_type)):
            self._at(builder, part, cgutils.gep_inbounds(builder, address, 0, i), state)

    def _run(
        self, builder: IRBuilder, numba_type: types.Type, first: Value, count: Value, state: Value
    ) -> None:
        """Walk `count` values that lie side by side from the address `first` on."""
        if self._on_word or any(isinstance(x, MUTABLE) for x in with_parts([numba_type])):
            first = builder.bitcast(first, self._context.get_data_type(numba_type).as_pointer())
            with cgutils.for_range(builder, count) as loop:
                self._at(builder, numba_type, builder.gep(first, [loop.index]), state)

    def _object(
        self, builder: IRBuilder, numba_type: types.Type, value: Value, state: Value
    ) -> None:
        """Walk an array or a container, unless it is null, as an object's unset fields are."""
        fields = self._context.make_helper(builder, numba_type, value)
        is_set = fields.nitems if isinstance(numba_type, types.Buffer) else fields.meminfo
        with builder.if_then(cgutils.is_not_null(builder, is_set)):
            if isinstance(numba_type, OBJECTS) and numba_type in types_within(numba_type):
                builder.call(self._recursive(builder.module, numba_type), [value, state])
                return
            if self._on_object:
                self._on_object(builder, numba_type, value)
            self._contents(builder, numba_type, value, state)

    def _contents(
        self, builder: IRBuilder, numba_type: types.Type, value: Value, state: Value
    ) -> None:
        context = self._context
        fields = context.make_helper(builder, numba_type, value)
        if isinstance(numba_type, types.Buffer) and numba_type.layout in "CF":
            self._run(builder, numba_type.dtype, fields.data, fields.nitems, state)
        elif isinstance(numba_type, types.Buffer):
            with elements(context, builder, numba_type, value) as address:
                self._at(builder, numba_type.dtype, address, state)
        else:
            for part, address in items(context, builder, numba_type, value):
                self._at(builder, part, address, state)

    def _recursive(self, module: ir.Module, numba_type: types.Type) -> ir.Function:
        """Return the function that walks an object of a recursive type, and stops at cycles."""
        if numba_type not in self._functions:
            parameters = [self._context.get_value_type(numba_type), cgutils.voidptr_t]
            signature = ir.FunctionType(VOID, parameters)
            function = ir.Function(module, signature, module.get_unique_name("ft.walk"))
            function.linkage = "internal"
            self._functions[numba_type] = function
            builder = ir.IRBuilder(function.append_basic_block("entry"))
            meminfo = self._context.make_helper(builder, numba_type, function.args[0]).meminfo
            count = builder.bitcast(meminfo, INTEGER.as_pointer())
            before = builder.atomic_rmw("add", count, INTEGER(_VISITING), "monotonic")
            on_object, self._on_object = self._on_object, None  # it belongs to another function
            with builder.if_then(builder.icmp_unsigned("<", before, INTEGER(_VISITING))):
                self._contents(builder, numba_type, *function.args)
            self._on_object = on_object
            builder.atomic_rmw("sub", count, INTEGER(_VISITING), "monotonic")
            builder.ret_void()
        return self._functions[numba_type]


def items(
    context: BaseContext,
    builder: IRBuilder,
    container: types.Type,
    value: Value,
    keys: bool = False,
) -> Iterator[tuple[types.Type, Value]]:
    """Emit a loop over a container's items, and yield their types and addresses for its body.

    Of a dict these are the values, and with `keys` those too. Of an object they are the fields.
    """
    from numba.cpython.listobj import ListInstance  # a slow import

    fields = context.make_helper(builder, container, value)
    if isinstance(container, types.DictType):
        with _dict_entries(builder, fields.data) as addresses:
            yield from list(zip(item_types(container), addresses, strict=True))[not keys :]
    elif isinstance(container, OBJECTS):
        layout = context.data_model_manager[container.get_data_type()].get_value_type()
        data = context.nrt.meminfo_data(builder, fields.meminfo)
        data = builder.bitcast(data, layout.as_pointer())
        for i, part in enumerate(item_types(container)):
            yield part, cgutils.gep_inbounds(builder, data, 0, i)
    else:
        if isinstance(container, types.List):
            instance = ListInstance(context, builder, container, value)
            first, count = instance.data, instance.size
        else:
            first = emitting.call(builder, "numba_list_base_ptr", cgutils.voidptr_t, fields.data)
            count = emitting.call(builder, "numba_list_length", INTEGER, fields.data)
        first = builder.bitcast(first, context.get_data_type(container.dtype).as_pointer())
        with cgutils.for_range(builder, count) as loop:
            yield container.dtype, builder.gep(first, [loop.index])


@contextmanager
def elements(
    context: BaseContext, builder: IRBuilder, numba_type: types.Buffer, value: Value
) -> Iterator[Value]:
    """Emit a loop over an array in C order, and give its body the address of the element."""
    array = context.make_array(numba_type)(context, builder, value)
    shape = cgutils.unpack_tuple(builder, array.shape, numba_type.ndim)
    with cgutils.loop_nest(builder, shape, INTEGER) as indices:
        yield cgutils.get_item_pointer(context, builder, numba_type, array, indices)


@contextmanager
def _dict_entries(builder: IRBuilder, table: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over a typed dict, and give its body the addresses of a key and its value."""
    size = ctypes.CFUNCTYPE(ctypes.c_size_t)(_helperlib.c_helpers["dict_iter_sizeof"])()
    iterator = cgutils.alloca_once(builder, ir.ArrayType(INTEGER, size // 8 + 1))
    iterator = builder.bitcast(iterator, cgutils.voidptr_t)
    key, value = (cgutils.alloca_once(builder, cgutils.voidptr_t) for _ in range(2))
    emitting.call(builder, "numba_dict_iter", VOID, iterator, table)
    with cgutils.for_range(builder, emitting.call(builder, "numba_dict_length", INTEGER, table)):
        emitting.call(builder, "numba_dict_iter_next", ir.IntType(32), iterator, key, value)
        yield builder.load(key), builder.load(value)
