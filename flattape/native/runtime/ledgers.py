"""Frees what a failed twin has allocated, since it returns at once and releases nothing.

A *ledger* lists the living objects that one call has allocated. It lies on the caller's stack, and
the outermost header points to it. An object's entry lies in the object's own memory and poses as
its allocator, so that whoever frees the object also takes it off the list.

After a failure all that is listed is garbage, unless an argument holds it. Python could hold
anything that it has been given, so a twin *closes* its ledger before it passes objects there.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import callconv, cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import default_manager

from flattape.native.llvm import emitting
from flattape.native.llvm.emitting import INTEGER, VOID
from flattape.native.runtime import word_locations
from flattape.native.runtime.slots import Header
from flattape.tape.storage import Field

TRACK, CLOSE = "ft.track", "ft.close_ledger"
ROOM = 56  # further bytes that a twin allocates, for an aligned entry

_FIRST, _IS_OPEN = range(2)  # the fields of a ledger
_NEXT, _BACK, _FREE, _SELF, _MEMINFO, _KIND = range(6)  # of an entry; Numba reads the middle two
_COUNT, _DESTRUCTOR, _DETAIL, _DATA, _SIZE, _ALLOCATOR = range(6)  # of Numba's MemInfo
_BYTES = 48  # of an entry, and of a MemInfo
_PINNED = 1 << 50  # a reference count that no destructor brings to zero
_POINTER = cgutils.voidptr_t
_SEARCHABLE = types.List | word_locations.CONTAINERS
Typed = tuple[types.Type, Value]


class Kind(IntEnum):
    """Says what an object owns beside its own memory.

    Only destructors written in C are run: a twin may have left any other object half made.
    """

    PLAIN = 0
    RESIZABLE = 1  # the items of a list or a set
    TYPED = 2  # the table of a typed container


class Ledger:
    """Emits the ledger of one call of a twin. Create it before the call, and `settle` it after.

    `private` are arguments whose arrays no other thread can refer to.
    """

    def __init__(
        self,
        context: BaseContext,
        builder: IRBuilder,
        header: Header,
        arguments: Sequence[Typed],
        private: Sequence[Typed],
    ) -> None:
        self._context, self._builder, self._header = context, builder, header
        self._keepers = [x for x in _leaves(builder, arguments) if _can_keep(x[0])]
        self._fields = Header(builder, cgutils.alloca_once(builder, INTEGER, size=2))
        self._fields[_FIRST] = 0
        self._can_search = all(_is_searchable(numba_type) for numba_type, _ in self._keepers)
        self._fields[_IS_OPEN] = int(self._can_search)
        self._held: list[Typed] = []  # cells with the containers that were in objects' fields
        for keeper in self._keepers if self._can_search else ():
            self._hold_fields(*keeper)
        self._outer = header[Field.LEDGER]
        header[Field.LEDGER] = _address(builder, self._fields)
        arrays = [x for x in _leaves(builder, private) if isinstance(x[0], types.Array)]
        self._private = [(x, x[_COUNT]) for array in arrays for x in self._meminfos(*array)]

    def settle(self, status: callconv.Status, has_fault: Value) -> None:
        """Free the garbage if the twin has failed, and let go of all that is left."""
        builder = self._builder
        has_failed = cgutils.alloca_once_value(builder, builder.or_(has_fault, status.is_error))
        with cgutils.if_unlikely(builder, status.is_user_exc):
            flag = cgutils.gep_inbounds(builder, status.excinfoptr, 0, callconv.ALLOC_FLAG_IDX)
            # An exception whose arguments are made at run time may hold any of the objects.
            builder.store(cgutils.is_null(builder, builder.load(flag)), has_failed)
        is_open = cgutils.is_not_null(builder, self._fields[_IS_OPEN])
        with cgutils.if_unlikely(builder, builder.and_(builder.load(has_failed), is_open)):
            if self._can_search:
                self._collect()
        _let_go(builder, self._fields)
        self._header[Field.LEDGER] = self._outer
        for numba_type, cell in self._held:
            self._context.nrt.decref(builder, numba_type, builder.load(cell))

    def _hold_fields(self, keeper: types.Type, value: Value) -> None:
        """Keep the containers within an object, which the twin might fill and then replace."""
        builder = self._builder
        if isinstance(keeper, word_locations.OBJECTS):
            for part, item in self._items(keeper, value):
                if _can_keep(part):
                    cell = cgutils.alloca_once(builder, item.type, zfill=True)
                    builder.store(item, cell)
                    self._context.nrt.incref(builder, part, item)
                    self._held.append((part, cell))
                    self._hold_fields(part, item)

    def _search(self, keeper: types.Type, value: Value) -> None:
        """Spare all that a container holds."""
        for part, item in self._items(keeper, value):
            for meminfo in self._meminfos(part, item):
                _spare(self._builder, meminfo)
            if _can_keep(part):
                self._search(part, item)

    def _items(self, keeper: types.Type, value: Value) -> Iterator[Typed]:
        """Emit a loop over a container's items, unless it is null as an unset field is."""
        context, builder = self._context, self._builder
        meminfo = context.make_helper(builder, keeper, value).meminfo
        with builder.if_then(cgutils.is_not_null(builder, meminfo)):
            for part, address in word_locations.items(context, builder, keeper, value, keys=True):
                if _is_counted(part):
                    model = context.data_model_manager[part]
                    pointer = builder.bitcast(address, model.get_data_type().as_pointer())
                    yield part, model.load_from_data_pointer(builder, pointer)

    def _collect(self) -> None:
        """Free what no argument holds, and drop the twin's references to the private arrays."""
        builder = self._builder
        for meminfo, _ in self._private:  # each gets a list of its own, for the search to empty
            alone = Header(builder, cgutils.alloca_once(builder, INTEGER, size=1 + _BYTES // 8))
            alone[_FIRST] = 0
            _link(builder, alone, Header(builder, alone.address(1)), meminfo)
        for keeper in (*self._keepers, *((x, builder.load(cell)) for x, cell in self._held)):
            self._search(*keeper)
        _free_all(builder, self._fields)
        for meminfo, count in self._private:
            with builder.if_then(cgutils.is_not_null(builder, meminfo[_ALLOCATOR])):
                meminfo[_ALLOCATOR], meminfo[_COUNT] = 0, count

    def _meminfos(self, numba_type: types.Type, value: Value) -> list[Header]:
        found = self._context.nrt.get_meminfos(self._builder, numba_type, value)
        return [_fields_at(self._builder, pointer) for _, pointer in found]


def _leaves(builder: IRBuilder, values: Sequence[Typed]) -> Iterator[Typed]:
    """Yield all that is in these nested tuples."""
    for numba_type, value in values:
        if isinstance(numba_type, types.BaseTuple):
            members = cgutils.unpack_tuple(builder, value, len(numba_type))
            yield from _leaves(builder, list(zip(numba_type, members, strict=True)))
        else:
            yield numba_type, value


def _is_counted(numba_type: types.Type) -> bool:
    return bool(default_manager.lookup(numba_type).contains_nrt_meminfo())


def _can_keep(numba_type: types.Type) -> bool:
    """Say whether a function could store an object in a value of this type."""
    if isinstance(numba_type, _SEARCHABLE | types.Set | types.SetType):
        return any(map(_is_counted, word_locations.item_types(numba_type)))
    if isinstance(numba_type, types.BaseTuple | types.Optional):
        return any(map(_can_keep, word_locations.parts_of(numba_type)))
    is_inert = isinstance(
        numba_type, types.Buffer | types.UnicodeType | types.NumPyRandomGeneratorType
    )
    return not is_inert and _is_counted(numba_type)


def _is_searchable(keeper: types.Type) -> bool:
    """Say whether all that a function has stored in a container can be found afterwards.

    A container within a list or a dict might have been filled, and then taken out.
    """
    if not isinstance(keeper, _SEARCHABLE):
        return False
    inner = list(filter(_can_keep, word_locations.item_types(keeper)))
    return (
        all(map(_is_searchable, inner)) if isinstance(keeper, word_locations.OBJECTS) else not inner
    )


def _fields_at(builder: IRBuilder, pointer: Value) -> Header:
    return Header(builder, builder.bitcast(pointer, INTEGER.as_pointer()))


def _address(builder: IRBuilder, fields: Header) -> Value:
    return builder.ptrtoint(fields.pointer, INTEGER)


def _link(builder: IRBuilder, ledger: Header, entry: Header, meminfo: Header) -> None:
    entry[_NEXT] = first = ledger[_FIRST]
    entry[_BACK], entry[_MEMINFO] = _address(builder, ledger), _address(builder, meminfo)
    ledger[_FIRST] = entry[_SELF] = meminfo[_ALLOCATOR] = _address(builder, entry)
    with builder.if_then(cgutils.is_not_null(builder, first)):
        Header.at(builder, first)[_BACK] = _address(builder, entry)


def _unlink(builder: IRBuilder, entry: Header) -> None:
    following, back = entry[_NEXT], entry[_BACK]
    Header.at(builder, back)[_NEXT] = following
    Header.at(builder, entry[_MEMINFO])[_ALLOCATOR] = 0
    with builder.if_then(cgutils.is_not_null(builder, following)):
        Header.at(builder, following)[_BACK] = back


def _spare(builder: IRBuilder, meminfo: Header) -> None:
    """Take an object off its ledger, if it is on one. `meminfo` may be null."""
    with builder.if_then(cgutils.is_not_null(builder, meminfo.pointer)):
        address = meminfo[_ALLOCATOR]
        with builder.if_then(cgutils.is_not_null(builder, address)):
            entry = Header.at(builder, address)
            with builder.if_then(builder.icmp_unsigned("==", entry[_SELF], address)):
                _unlink(builder, entry)


@contextmanager
def _each(builder: IRBuilder, ledger: Header) -> Iterator[tuple[Header, Header]]:
    """Emit a loop whose body gets each entry and its MemInfo, and may free them."""
    cursor = cgutils.alloca_once_value(builder, ledger[_FIRST])
    test, body, done = (builder.append_basic_block(x) for x in ("test", "entry", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    entry = Header.at(builder, builder.load(cursor))
    builder.cbranch(cgutils.is_null(builder, entry.pointer), done, body)
    builder.position_at_end(body)
    builder.store(entry[_NEXT], cursor)
    yield entry, Header.at(builder, entry[_MEMINFO])
    builder.branch(test)
    builder.position_at_end(done)


def _let_go(builder: IRBuilder, ledger: Header) -> None:
    """Make all the listed objects ordinary ones, and have no more listed."""
    with _each(builder, ledger) as (_, meminfo):
        meminfo[_ALLOCATOR] = 0
    ledger[_FIRST] = ledger[_IS_OPEN] = 0


def _free_all(builder: IRBuilder, ledger: Header) -> None:
    """Free all the listed objects, which may refer to each other."""
    with _each(builder, ledger) as (_, meminfo):
        meminfo[_COUNT] = _PINNED
    with _each(builder, ledger) as (entry, meminfo):
        is_typed, table = _is(builder, entry, Kind.TYPED), Header.at(builder, meminfo[_DATA])
        with builder.if_then(is_typed), builder.if_then(cgutils.is_not_null(builder, table[0])):
            signature = ir.FunctionType(VOID, [INTEGER] * 3).as_pointer()
            destructor = builder.inttoptr(meminfo[_DESTRUCTOR], signature)
            builder.call(destructor, [meminfo[x] for x in (_DATA, _SIZE, _DETAIL)])
    with _each(builder, ledger) as (entry, meminfo):
        frees_items = _is(builder, entry, Kind.RESIZABLE)
        meminfo[_DESTRUCTOR] = builder.select(frees_items, meminfo[_DESTRUCTOR], INTEGER(0))
        meminfo[_DETAIL] = 0
        pointer = builder.bitcast(meminfo.pointer, _POINTER)
        emitting.call(builder, "NRT_MemInfo_call_dtor", VOID, pointer)


def _is(builder: IRBuilder, entry: Header, kind: Kind) -> Value:
    return builder.icmp_unsigned("==", entry[_KIND], INTEGER(int(kind)))


@cache
def twin_functions() -> str:
    """Return the IR of `TRACK` and `CLOSE`, which take the outermost header first.

    `TRACK` also takes a new MemInfo, its size without `ROOM`, and its `Kind`. It returns the
    MemInfo, which may have moved.
    """
    module = ir.Module()

    def define(name: str, result: ir.Type, *parameters: ir.Type) -> IRBuilder:
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        function.attributes.add("noinline")
        return IRBuilder(function.append_basic_block())

    free = define("ft.untrack", VOID, _POINTER, _POINTER)
    _unlink(free, _fields_at(free, free.function.args[1]))
    emitting.call(free, "PyMem_RawFree", VOID, free.function.args[0])  # Numba's own allocator
    free.ret_void()
    close = define(CLOSE, VOID, _POINTER)
    _let_go(close, Header.at(close, _fields_at(close, close.function.args[0])[Field.LEDGER]))
    close.ret_void()
    _track(define(TRACK, _POINTER, _POINTER, _POINTER, INTEGER, INTEGER), free.function)
    return "\n".join(map(str, module.functions))


def _track(builder: IRBuilder, free: ir.Function) -> None:
    """Emit the body of `TRACK`, without branch weights, whose numbers would clash."""
    header, pointer, size, kind = builder.function.args
    ledger = Header.at(builder, _fields_at(builder, header)[Field.LEDGER])

    def finish(pointer: Value, place: Value) -> None:
        with builder.if_then(cgutils.is_not_null(builder, ledger[_IS_OPEN])):
            entry = Header.at(builder, place)
            entry[_FREE], entry[_KIND] = builder.ptrtoint(free, INTEGER), kind
            _link(builder, ledger, entry, _fields_at(builder, pointer))
        builder.ret(pointer)

    with builder.if_then(cgutils.is_null(builder, pointer)):
        builder.ret(pointer)
    with builder.if_then(builder.icmp_unsigned("==", kind, INTEGER(int(Kind.RESIZABLE)))):
        larger = emitting.call(builder, "PyMem_RawRealloc", _POINTER, pointer, 2 * _BYTES)
        with builder.if_then(cgutils.is_null(builder, larger)):
            builder.ret(pointer)
        finish(larger, builder.add(builder.ptrtoint(larger, INTEGER), INTEGER(_BYTES)))
    meminfo = _fields_at(builder, pointer)
    meminfo[_SIZE] = size
    with builder.if_then(builder.icmp_unsigned("==", kind, INTEGER(int(Kind.TYPED)))):
        Header.at(builder, meminfo[_DATA])[0] = 0  # until it has its table
    end = builder.add(builder.add(meminfo[_DATA], size), INTEGER(7))
    finish(pointer, builder.and_(end, INTEGER(-8)))
