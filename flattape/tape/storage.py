"""The memory behind a tape, and each thread's pool of it."""

import threading
from enum import IntEnum

import numpy as np

from flattape.errors import TapeMemoryError, describe
from flattape.tape.interrupts import despite_interrupts
from flattape_kernels.cpu.segments import WIDTH

FREE_MEMORY = "Free some memory, or differentiate a smaller computation."
INITIAL_CAPACITY = 4096
_INITIAL_SEGMENTS = 64
GROWTH = 1.5
_MEMSET_FROM = 8192  # floats; NumPy fills bytes with memset, which is faster for many
TIES_LENGTH = 14_000
POOL_SIZE = 4  # enough for nested derivatives; more would only hoard memory


class Field(IntEnum):
    """The 64-bit fields of the header, through which compiled code reaches a tape."""

    VALUES = 0  # four addresses
    FIRST_EDGE = 1
    EXPR_INDEX = 2
    PARTIAL = 3
    NODES = 4  # two cursors
    EDGES = 5
    NODE_LIMIT = 6  # how far they may go without asking for room
    EDGE_LIMIT = 7
    TAG = 8
    INSPECTED = 9  # the nodes that `debug_nans` has looked at
    SEGMENT_ROWS = 10  # the segment table's address, its rows in use, and how many fit
    SEGMENTS = 11
    SEGMENT_LIMIT = 12
    STACK_FLOOR = 13  # the lowest address that a recursion may reach
    LEDGER = 14  # the address of the list of what compiled code has allocated
    TIES = 15  # the address of the table of ties, which `compiled_ties` lays out
    NOTICED = 16  # 0 until this recording uses that table; above 1 if a derivative has
    SIGNATURE = 17  # a hash of the ties in it, or 0 if there are none
    FAULT = 18  # why compiled code gave up, or 0
    LINE = 19  # the user's line that last began something which may be refused
    WRITTEN = 20  # a bit for each argument that the call may have written to
    MAY_REPEAT = 21  # 1 if compiled code may write repeats in place of edges


_ADDRESSES = (
    Field.VALUES,
    Field.FIRST_EDGE,
    Field.EXPR_INDEX,
    Field.PARTIAL,
    Field.SEGMENT_ROWS,
    Field.TIES,
)
_SEGMENTS, _SEGMENT_LIMIT = int(Field.SEGMENTS), int(Field.SEGMENT_LIMIT)


class Storage:
    """The five arrays and the segment table at their full capacity. Indices are stored unsigned."""

    def __init__(self, index_bytes: int, header: np.ndarray | None = None) -> None:
        index = np.dtype(f"u{index_bytes}")
        self.values = np.zeros(INITIAL_CAPACITY)
        self.first_edge = np.zeros(INITIAL_CAPACITY + 1, index)
        self.expr_index = np.empty(INITIAL_CAPACITY, index)
        self.partial = np.empty(INITIAL_CAPACITY)
        self.adjoints = np.empty(0)
        self.segment_rows = np.empty(WIDTH * _INITIAL_SEGMENTS, np.int64)
        self.ties = np.zeros(TIES_LENGTH, np.int64)
        self._header_array = np.zeros(len(Field), np.int64) if header is None else header
        self.header = self._header_array.data
        self.header_address: int = self._header_array.ctypes.data
        self._publish()

    def grow(self, in_use: tuple[int, int], needed: tuple[int, int], most: tuple[int, int]) -> None:
        """Make room for the `needed` counts of nodes and edges, but for no more than `most`."""
        try:
            if needed[0] > self.node_capacity:
                capacity = min(int(GROWTH * needed[0]), most[0])
                self.values = _resized(self.values, in_use[0], capacity)
                self.first_edge = _resized(self.first_edge, in_use[0] + 1, capacity + 1)
            if needed[1] > self.edge_capacity:
                capacity = min(int(GROWTH * needed[1]), most[1])
                self.partial = _resized(self.partial, in_use[1], capacity)
                self.expr_index = _resized(self.expr_index, in_use[1], capacity)
        finally:
            try:
                self._publish()
            except BaseException:  # the header must not point to arrays that have been freed
                despite_interrupts(self._publish)
                raise

    def make_room_for_segment(self) -> None:
        """Double the segment table if it is full."""
        if self.header[_SEGMENTS] == self.header[_SEGMENT_LIMIT]:
            size = len(self.segment_rows)
            try:
                self.segment_rows = _resized(self.segment_rows, size, 2 * size)
                self._publish()
            except BaseException:
                despite_interrupts(self._publish)
                raise

    def edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the leading arguments of the kernels that sweep."""
        return self.first_edge, self.expr_index, self.partial

    def adjoints_for(self, count: int) -> np.ndarray:
        """Return the adjoints array, at least `count` long. It is only allocated for a sweep."""
        if count > len(self.adjoints):
            try:
                self.adjoints = np.empty(count + count // 8)
            except MemoryError:
                cause = f"The system has no memory for the {count:,} adjoints of a sweep."
                raise TapeMemoryError(describe(cause, FREE_MEMORY)) from None
        return self.adjoints

    def zeroed_adjoints(self, count: int) -> np.ndarray:
        """Return the whole adjoints array, with its first `count` entries set to zero."""
        adjoints = self.adjoints_for(count)
        used = adjoints[:count]
        (used if count < _MEMSET_FROM else used.view(np.uint8)).fill(0)
        return adjoints

    def _publish(self) -> None:
        """Note the arrays' capacities, and write their addresses to the header."""
        self.node_capacity = min(len(self.values), len(self.first_edge) - 1)
        self.edge_capacity = min(len(self.expr_index), len(self.partial))
        self.header[_SEGMENT_LIMIT] = len(self.segment_rows) // WIDTH
        for field in _ADDRESSES:
            self.header[field] = getattr(self, field.name.lower()).ctypes.data


def _resized(array: np.ndarray, keep: int, size: int) -> np.ndarray:
    resized = np.empty(size, array.dtype)
    resized[:keep] = array[:keep]
    return resized


class _Pools(threading.local):
    """A thread's idle storages, by the size of their indices."""

    def __init__(self) -> None:
        self.by_index_bytes: dict[int, list[Storage]] = {4: [], 8: []}


_pools = _Pools()


class Lease:
    """The use of one `Storage`, which returns to its thread's pool when the lease is collected."""

    __slots__ = ("_pool", "storage")

    def __init__(self, index_bytes: int, pool: list[Storage] | None = None) -> None:
        self._pool = pool = _pools.by_index_bytes[index_bytes] if pool is None else pool
        self.storage = pool.pop() if pool else Storage(index_bytes)

    def __del__(self) -> None:
        if hasattr(self, "storage") and len(self._pool) < POOL_SIZE:
            self._pool.append(self.storage)

    def discard(self) -> None:
        """Have the storage freed with the lease, and not returned to the pool."""
        self._pool = []

    def view(self, array: np.ndarray) -> np.ndarray:
        """Return a read-only view of part of the storage, which keeps this lease alive."""
        return np.asarray(_LeasedMemory(self, array))


class _LeasedMemory:
    """The base of a leased view. It shows NumPy an array as read-only, and holds the lease."""

    def __init__(self, lease: Lease, array: np.ndarray) -> None:
        self._owners = lease, array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, True)}
