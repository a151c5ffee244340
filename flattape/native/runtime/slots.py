"""Keeps the tapes of compiled gradients, which take and return them without Python.

A slot is a header in a table that all threads share. It has tags of its own, and no memory until
its first request for room. Python makes a `Recording` of a slot only when asked for something.
"""

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from flattape.config import current_settings, open_configs
from flattape.native.llvm import emitting, machine
from flattape.native.llvm.emitting import INTEGER
from flattape.tape import words
from flattape.tape.recording import Recording
from flattape.tape.storage import Field, Lease, Storage

INDEX_BYTES = 4
_COUNT, _WIDTH = 512, 32  # slots, and fields in each: neighbours share no cache line
_TAGS_EACH = words.TAG_COUNT // _COUNT
# Further fields. OWNER is 0 if the slot is free, the header of the tape outside if any, or else 1.
OWNER, USES, ADOPTED = range(len(Field), len(Field) + 3)

_table = np.zeros((_COUNT, _WIDTH), np.int64)
_storages: dict[int, Storage] = {}
_TABLE, _OPEN_CONFIGS = "flattape_slots", "flattape_open_configs"
machine.add_symbol(_TABLE, _table.ctypes.data)
machine.add_symbol(_OPEN_CONFIGS, open_configs.ctypes.data)


class Header:
    """Emits loads and stores of a tape header's fields, as `header[field]`."""

    def __init__(self, builder: IRBuilder, pointer: Value) -> None:
        self._builder, self.pointer = builder, pointer

    @classmethod
    def at(cls, builder: IRBuilder, address: Value) -> "Header":
        """Return the header at an address that is given as an integer."""
        return cls(builder, builder.inttoptr(address, INTEGER.as_pointer()))

    def address(self, field: int) -> Value:
        return self._builder.gep(self.pointer, [INTEGER(int(field))])

    def array(self, field: Field, element: ir.Type) -> Value:
        """Load a field that holds an array's address, as a pointer to such elements."""
        return self._builder.inttoptr(self[field], element.as_pointer())

    def __getitem__(self, field: int) -> Value:
        return self._builder.load(self.address(field))

    def __setitem__(self, field: int, value: Value | int) -> None:
        self._builder.store(emitting.as_value(value), self.address(field))


def acquire(builder: IRBuilder, owner: Value, may_repeat: bool) -> Header:
    """Emit the search for a free slot, and the start of an empty tape in it."""
    table = emitting.external_integer(builder, _TABLE)
    before = builder.block
    search, found = builder.append_basic_block("search"), builder.append_basic_block("found")
    builder.branch(search)
    builder.position_at_end(search)
    index = builder.phi(INTEGER)
    index.add_incoming(INTEGER(0), before)
    index.add_incoming(builder.urem(builder.add(index, INTEGER(1)), INTEGER(_COUNT)), search)
    header = Header(builder, builder.gep(table, [builder.mul(index, INTEGER(_WIDTH))]))
    swap = builder.cmpxchg(header.address(OWNER), INTEGER(0), owner, "acquire", "monotonic")
    builder.cbranch(builder.extract_value(swap, 1), found, search)

    builder.position_at_end(found)
    header[USES] = uses = builder.add(header[USES], INTEGER(1))
    # A slot's first tag is left out: the very first is the signalling NaN of C++ and Fortran.
    first = builder.add(builder.mul(index, INTEGER(_TAGS_EACH)), INTEGER(1))
    turn = builder.urem(uses, INTEGER(_TAGS_EACH - 1))
    offset = builder.shl(builder.add(first, turn), INTEGER(words.NODE_BITS))
    header[Field.TAG] = builder.add(offset, INTEGER(words.FIRST_COMPILED_TAG))
    header[Field.NODES] = 1
    header[Field.EDGES] = header[Field.FAULT] = header[Field.LINE] = header[ADOPTED] = 0
    header[Field.SEGMENTS], header[Field.MAY_REPEAT] = 0, int(may_repeat)
    header[Field.NOTICED] = header[Field.SIGNATURE] = 0
    n_open = builder.load_atomic(emitting.external_integer(builder, _OPEN_CONFIGS), "monotonic", 8)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, n_open)):
        # Python then works out the limits, and may sweep on a GPU.
        header[Field.NODE_LIMIT] = 0
    return header


def release(builder: IRBuilder, header: Header) -> None:
    """Emit the store that makes a slot free again."""
    builder.store_atomic(INTEGER(0), header.address(OWNER), "release", 8)


def _index_of(address: int) -> int:
    return (address - _table.ctypes.data) // _table.strides[0]


def awaits_adoption(address: int) -> bool:
    """Say whether the header at `address` is a slot's, and has no `Recording` yet."""
    index = _index_of(address)
    return 0 <= index < _COUNT and not _table[index, ADOPTED]


def adopt(address: int) -> Recording:
    """Make a `Recording` that continues a slot's tape, and give the slot memory if it has none."""
    index = _index_of(address)
    header = _table[index]
    if index not in _storages:
        _storages[index] = Storage(INDEX_BYTES, header)
    header[ADOPTED] = 1
    settings = current_settings()._replace(index_bytes=INDEX_BYTES)
    if settings.max_bytes is not None or settings.device:
        header[Field.MAY_REPEAT] = 0  # a limit counts edges, and a GPU reads them
    lease = Lease(INDEX_BYTES, [_storages[index]])
    recording = Recording(settings, begun=(lease, int(header[Field.TAG])))
    recording.runs_user_code = False
    return recording


def disown(address: int, failed: bool) -> None:
    """Undo `adopt`. After a fault the memory goes too, in case a runaway loop took it."""
    index = _index_of(address)
    header = _table[index]
    header[ADOPTED] = header[Field.NODE_LIMIT] = header[Field.EDGE_LIMIT] = 0
    if failed:
        _storages.pop(index, None)
    elif storage := _storages.get(index):
        header[Field.NODE_LIMIT] = storage.node_capacity
        header[Field.EDGE_LIMIT] = storage.edge_capacity


def owned_by(address: int) -> list[int]:
    """Return the headers of the slots that are in use directly inside the tape at `address`."""
    return [_table[index].ctypes.data for index in np.flatnonzero(_table[:, OWNER] == address)]


def free(address: int) -> None:
    """Free a slot from Python, for a gradient that was cut short before it could release it."""
    _table[_index_of(address), OWNER] = 0
