"""Copies the arrays that a twin may write to, so that a probe can start where its call did.

The copies form a list. Each begins with the next one's address, its array's address and its size.
"""

import ctypes
from collections.abc import Sequence

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.native.llvm import emitting
from flattape.native.llvm.emitting import INTEGER, VOID

_FIELDS = 3


class ArrayCopies:
    """Emits the copies of the contiguous arrays among some values, and in their tuples."""

    def __init__(self, context: BaseContext, builder: IRBuilder) -> None:
        self._context, self._builder = context, builder
        self.first = cgutils.alloca_once_value(builder, INTEGER(0))
        self._blocks: list[Value] = []

    def add(self, numba_types: Sequence[types.Type], values: Sequence[Value]) -> None:
        builder = self._builder
        for numba_type, value in zip(numba_types, values, strict=True):
            if isinstance(numba_type, types.BaseTuple):
                self.add(list(numba_type), cgutils.unpack_tuple(builder, value, len(numba_type)))
            elif (
                isinstance(numba_type, types.Array)
                and numba_type.layout != "A"
                and numba_type.mutable
            ):
                self._copy(self._context.make_helper(builder, numba_type, value))

    def _copy(self, array: cgutils.Structure) -> None:
        builder = self._builder
        size = builder.mul(array.nitems, array.itemsize)
        total = builder.add(size, INTEGER(8 * _FIELDS))
        self._blocks.append(block := emitting.call(builder, "malloc", cgutils.voidptr_t, total))
        with cgutils.if_likely(builder, cgutils.is_not_null(builder, block)):
            fields = builder.bitcast(block, INTEGER.as_pointer())
            head = builder.load(self.first), builder.ptrtoint(array.data, INTEGER), size
            for i, field in enumerate(head):
                builder.store(field, builder.gep(fields, [INTEGER(i)]))
            cgutils.raw_memcpy(
                builder, builder.gep(fields, [INTEGER(_FIELDS)]), array.data, size, 1
            )
            builder.store(builder.ptrtoint(block, INTEGER), self.first)

    def free(self) -> None:
        for block in self._blocks:
            emitting.call(self._builder, "free", VOID, block)


def put_back(address: int) -> None:
    """Write the copies in a list, or in none if `address` is 0, back into their arrays."""
    while address:
        following, target, size = (ctypes.c_int64 * _FIELDS).from_address(address)
        ctypes.memmove(target, address + 8 * _FIELDS, size)
        address = following
