"""The arguments of a compiled gradient: onto the tape, back to the caller, and their adjoints."""

import mmap
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import cgutils, types

from flattape.native.llvm import emitting
from flattape.native.llvm.emitting import DOUBLE, INTEGER
from flattape.native.runtime import word_locations
from flattape.native.runtime.restoring import open_bits
from flattape.native.runtime.slots import Header
from flattape.tape.storage import Field

_REAL = types.Float | types.Integer | types.Boolean
_HUGE_FROM = 2**22  # bytes


def leaves_of(kind: Any) -> Iterator[Any]:
    if isinstance(kind, types.BaseTuple):
        for member in kind:
            yield from leaves_of(member)
    else:
        yield kind


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if isinstance(leaf, types.Array) else leaf


def is_real(kind: Any) -> bool:
    return all(isinstance(_dtype(leaf), _REAL) for leaf in leaves_of(kind))


def _mapped(change: Callable[[Any], Any], kind: Any) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return change(kind)
    members = [_mapped(change, member) for member in kind]
    return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))


def words_type(kind: Any) -> Any:
    """That of the copy which the twin gets."""
    return _mapped(
        lambda x: x.copy(dtype=types.float64) if isinstance(x, types.Array) else types.float64, kind
    )


def gradient_type(kind: Any) -> Any:
    def of_leaf(leaf: Any) -> Any:
        dtype = types.float32 if _dtype(leaf) == types.float32 else types.float64
        return types.Array(dtype, leaf.ndim, "C") if isinstance(leaf, types.Array) else dtype

    return _mapped(of_leaf, kind)


def _ask_for_huge_pages(builder: Any, data: Any, size: Any) -> None:
    """As NumPy does and Numba does not. Page faults would take half of a large gradient's time."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with cgutils.if_unlikely(builder, builder.icmp_signed(">=", size, INTEGER(_HUGE_FROM))):
            page = builder.and_(builder.ptrtoint(data, INTEGER), INTEGER(-mmap.PAGESIZE))
            advice = cgutils.int32_t(mmap.MADV_HUGEPAGE)
            emitting.call(builder, "madvise", cgutils.int32_t, page, size, advice)


class _Leaf:
    """A number or an array, whose entries are consecutive nodes in C order."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any, first: Any) -> None:
        self._context, self._builder = context, builder
        self.kind, self.value, self.first = kind, value, first
        self.is_array = isinstance(kind, types.Array)
        self.size = INTEGER(1)
        if self.is_array:
            self.size = context.make_array(kind)(context, builder, value).nitems
            self.words = self._allocate(words_type(kind))
            self.gradient = self._allocate(gradient_type(kind))

    def _allocate(self, kind: Any) -> Any:
        from numba.np.arrayobj import _empty_nd_impl  # a slow import

        context, builder = self._context, self._builder
        shape = cgutils.unpack_tuple(
            builder, context.make_helper(builder, self.kind, self.value).shape
        )
        dense = types.Array(kind.dtype, kind.ndim, "F" if kind.layout == "F" else "C")
        array = _empty_nd_impl(context, builder, dense, shape)
        _ask_for_huge_pages(builder, array.data, builder.mul(array.nitems, array.itemsize))
        return array._getvalue()

    def entries(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """One loop: each node, with the addresses of its original, its word and its adjoint."""
        context, builder = self._context, self._builder
        kinds = self.kind, words_type(self.kind), gradient_type(self.kind)
        values = self.value, self.words, self.gradient
        arrays = [context.make_helper(builder, *pair) for pair in zip(kinds, values, strict=True)]
        shape = cgutils.unpack_tuple(builder, arrays[0].shape, self.kind.ndim)
        with cgutils.loop_nest(builder, shape, INTEGER) as indices:
            offset = INTEGER(0)
            for length, index in zip(shape, indices, strict=True):
                offset = builder.add(builder.mul(offset, length), index)
            original, word, adjoint = (
                cgutils.get_item_pointer(context, builder, kind, array, indices)
                for kind, array in zip(kinds, arrays, strict=True)
            )
            word = builder.bitcast(word, INTEGER.as_pointer())
            yield builder.add(self.first, offset), original, word, adjoint


class Inputs:
    """All that can fail for want of memory is done at once, before there is a tape to give back."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any, positions: Any) -> None:
        self._context, self._builder = context, builder
        self._kinds, self._values, self._positions = kinds, values, positions
        self.end = INTEGER(1)  # the node after the last input
        self._leaves: dict[int, list[_Leaf]] = {position: [] for position in positions}
        for position in positions:
            self._add(self._leaves[position], kinds[position], values[position])

    def _add(self, leaves: list[_Leaf], kind: Any, value: Any) -> None:
        if isinstance(kind, types.BaseTuple):
            for i, member in enumerate(kind):
                self._add(leaves, member, self._builder.extract_value(value, i))
        else:
            leaves.append(_Leaf(self._context, self._builder, kind, value, self.end))
            self.end = self._builder.add(self.end, leaves[-1].size)

    def _all(self) -> list[_Leaf]:
        return [leaf for leaves in self._leaves.values() for leaf in leaves]

    def _assembled(self, kind: Any, leaves: Iterator[Any]) -> Any:
        if not isinstance(kind, types.BaseTuple):
            return next(leaves)
        members = [self._assembled(member, leaves) for member in kind]
        return self._context.make_tuple(self._builder, kind, members)

    def begin(self, header: Header) -> list[Any]:
        """Write the input nodes, for which there must be room. Returns the twin's arguments."""
        context, builder, tag = self._context, self._builder, header[Field.TAG]
        values = header.array(Field.VALUES, DOUBLE)

        def add_node(leaf: _Leaf, node: Any, number: Any) -> None:
            number = context.cast(builder, number, _dtype(leaf.kind), types.float64)
            builder.store(number, builder.gep(values, [node]))

        for leaf in self._all():
            if not leaf.is_array:
                add_node(leaf, leaf.first, leaf.value)
                leaf.words = builder.bitcast(builder.add(tag, leaf.first), DOUBLE)
                continue
            # In one loop, LLVM would put each vector of handles together lane by lane.
            for node, original, _, _ in leaf.entries():
                add_node(leaf, node, context.unpack_value(builder, leaf.kind.dtype, original, 1))
            for node, _, word, _ in leaf.entries():
                builder.store(builder.add(tag, node), word)
        first_edge = header.array(Field.FIRST_EDGE, cgutils.int32_t)
        cgutils.memset(
            builder, first_edge, builder.mul(builder.add(self.end, INTEGER(1)), INTEGER(4)), 0
        )
        header[Field.NODES] = self.end
        arguments = list(self._values)
        for position, leaves in self._leaves.items():
            words = (leaf.words for leaf in leaves)
            arguments[position] = self._assembled(words_type(self._kinds[position]), words)
        return arguments

    def write_back(self, header: Header, written: frozenset[int]) -> Any:
        """Pass on what the twin wrote to its copies. Returns whether shared memory was written."""
        context, builder = self._context, self._builder
        clash = cgutils.alloca_once_value(builder, cgutils.false_bit)
        arrays = [(i, x) for i, leaves in self._leaves.items() for x in leaves if x.is_array]
        for _, leaf in arrays if written - set(self._positions) else ():
            for node, original, _, _ in leaf.entries() if leaf.kind.dtype == types.float64 else ():
                now = builder.load(builder.bitcast(original, INTEGER.as_pointer()), align=1)
                then = builder.load(builder.gep(header.array(Field.VALUES, INTEGER), [node]))
                differs = builder.icmp_unsigned("!=", now, then)
                builder.store(builder.or_(builder.load(clash), differs), clash)
        for position, leaf in arrays:
            if (
                position in written
                and leaf.kind.mutable
                and isinstance(leaf.kind.dtype, types.Float)
            ):
                changed = cgutils.alloca_once_value(builder, cgutils.false_bit)
                is_shared = self._is_shared(leaf)
                for node, original, word, _ in leaf.entries():
                    bits, found = open_bits(builder, header, builder.load(word))
                    with builder.if_then(builder.icmp_unsigned("!=", found, node)):
                        builder.store(cgutils.true_bit, changed)
                        with builder.if_then(builder.not_(is_shared)):
                            number = builder.bitcast(bits, DOUBLE)
                            number = context.cast(builder, number, types.float64, leaf.kind.dtype)
                            builder.store(number, original, align=1)
                both = builder.and_(builder.load(changed), is_shared)
                builder.store(builder.or_(builder.load(clash), both), clash)
        return builder.load(clash)

    def _is_shared(self, leaf: _Leaf) -> Any:
        """Whether another array among the arguments spans some of its memory."""
        from numba.np import arrayobj

        context, builder = self._context, self._builder

        def extent(kind: Any, value: Any) -> Any:
            array = context.make_helper(builder, kind, value)
            shape, strides = (
                cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides)
            )
            return arrayobj.get_array_memory_extents(
                context, builder, kind, array, shape, strides, array.data
            )

        own, count = extent(leaf.kind, leaf.value), cgutils.alloca_once_value(builder, INTEGER(0))

        def on_object(builder: Any, kind: Any, value: Any) -> None:
            if isinstance(kind, types.Array):
                overlaps = arrayobj.extents_may_overlap(
                    context, builder, *own, *extent(kind, value)
                )
                builder.store(
                    builder.add(builder.load(count), builder.zext(overlaps, INTEGER)), count
                )

        for kind, value in zip(self._kinds, self._values, strict=True):
            word_locations.Walk(context, on_object=on_object).value(builder, kind, value)
        return builder.icmp_unsigned(">", builder.load(count), emitting.as_value(1))

    def gradients(self, adjoints: Any) -> list[Any]:
        """One for each position, from the address of the tape's adjoints."""
        context, builder = self._context, self._builder

        def adjoint_of(leaf: _Leaf, node: Any) -> Any:
            adjoint = builder.load(builder.gep(adjoints, [node]))
            return context.cast(builder, adjoint, types.float64, _dtype(gradient_type(leaf.kind)))

        for leaf in self._all():
            if not leaf.is_array:
                leaf.gradient = adjoint_of(leaf, leaf.first)
            for node, _, _, adjoint in leaf.entries() if leaf.is_array else ():
                builder.store(adjoint_of(leaf, node), adjoint)
        return [
            self._assembled(gradient_type(self._kinds[i]), (leaf.gradient for leaf in leaves))
            for i, leaves in self._leaves.items()
        ]

    def drop_leaked_references(self) -> None:
        """Numba releases nothing when it raises. The copies must have no other owner."""
        for leaf in self._all():
            if leaf.is_array:
                kind, builder = words_type(leaf.kind), self._builder
                meminfo = self._context.make_helper(builder, kind, leaf.words).meminfo
                builder.store(INTEGER(1), builder.bitcast(meminfo, INTEGER.as_pointer()))

    def free(self, gradients: bool) -> None:
        for leaf in self._all():
            if leaf.is_array:
                kind = gradient_type(leaf.kind) if gradients else words_type(leaf.kind)
                self._context.nrt.decref(
                    self._builder, kind, leaf.gradient if gradients else leaf.words
                )
