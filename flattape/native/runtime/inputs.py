"""Puts a compiled gradient's arguments on the tape, passes writes back, and collects adjoints."""

import mmap
from collections.abc import Callable, Iterator, Sequence

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.native.llvm import emitting
from flattape.native.llvm.emitting import DOUBLE, INTEGER
from flattape.native.runtime import word_locations
from flattape.native.runtime.restoring import open_bits
from flattape.native.runtime.slots import Header
from flattape.tape.storage import Field

_REAL = types.Float | types.Integer | types.Boolean
_HUGE_FROM = 2**22  # bytes


def leaves_of(numba_type: types.Type) -> Iterator[types.Type]:
    """Yield the types in a nest of tuples that are not tuples themselves."""
    if isinstance(numba_type, types.BaseTuple):
        for member in numba_type:
            yield from leaves_of(member)
    else:
        yield numba_type


def _dtype(leaf: types.Type) -> types.Type:
    return leaf.dtype if isinstance(leaf, types.Array) else leaf


def is_real(numba_type: types.Type) -> bool:
    """Say whether every leaf is a float, an integer, a boolean or an array of them."""
    return all(isinstance(_dtype(leaf), _REAL) for leaf in leaves_of(numba_type))


def _mapped(change: Callable[[types.Type], types.Type], numba_type: types.Type) -> types.Type:
    """Return a type of the same nest of tuples, with `change` applied to each leaf."""
    if not isinstance(numba_type, types.BaseTuple):
        return change(numba_type)
    members = [_mapped(change, member) for member in numba_type]
    return types.BaseTuple.from_types(members, getattr(numba_type, "instance_class", None))


def words_type(numba_type: types.Type) -> types.Type:
    """Return the type with float64 in every leaf.

    The twin gets such a copy of an argument, because only a float64 can hold a handle.
    """
    return _mapped(
        lambda x: x.copy(dtype=types.float64) if isinstance(x, types.Array) else types.float64,
        numba_type,
    )


def gradient_type(numba_type: types.Type) -> types.Type:
    """Return the type of an argument's gradient: in C order, and float64 unless it is float32."""

    def of_leaf(leaf: types.Type) -> types.Type:
        dtype = types.float32 if _dtype(leaf) == types.float32 else types.float64
        return types.Array(dtype, leaf.ndim, "C") if isinstance(leaf, types.Array) else dtype

    return _mapped(of_leaf, numba_type)


def _ask_for_huge_pages(builder: IRBuilder, data: Value, size: Value) -> None:
    """Ask for huge pages under a large array, as NumPy does and Numba does not.

    Page faults would otherwise take half of a large gradient's time.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with cgutils.if_unlikely(builder, builder.icmp_signed(">=", size, INTEGER(_HUGE_FROM))):
            page = builder.and_(builder.ptrtoint(data, INTEGER), INTEGER(-mmap.PAGESIZE))
            advice = cgutils.int32_t(mmap.MADV_HUGEPAGE)
            emitting.call(builder, "madvise", cgutils.int32_t, page, size, advice)


class _Leaf:
    """A number or an array among the inputs. Its entries are consecutive nodes, in C order."""

    def __init__(
        self,
        context: BaseContext,
        builder: IRBuilder,
        numba_type: types.Type,
        value: Value,
        first: Value,
    ) -> None:
        self._context, self._builder = context, builder
        self.type, self.value, self.first = numba_type, value, first
        self.is_array = isinstance(numba_type, types.Array)
        self.size = INTEGER(1)
        if self.is_array:
            self.size = context.make_array(numba_type)(context, builder, value).nitems
            self.words = self._allocate(words_type(numba_type))
            self.gradient = self._allocate(gradient_type(numba_type))

    def _allocate(self, like: types.Array) -> Value:
        """Emit a new, contiguous array with the leaf's shape and the dtype and order of `like`."""
        from numba.np.arrayobj import _empty_nd_impl  # a slow import

        context, builder = self._context, self._builder
        shape = cgutils.unpack_tuple(
            builder, context.make_helper(builder, self.type, self.value).shape
        )
        dense = types.Array(like.dtype, like.ndim, "F" if like.layout == "F" else "C")
        array = _empty_nd_impl(context, builder, dense, shape)
        _ask_for_huge_pages(builder, array.data, builder.mul(array.nitems, array.itemsize))
        return array._getvalue()

    def entries(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Emit a loop over an array's entries, and yield once for its body.

        The body gets the entry's node, and the addresses of its original, its word and its adjoint.
        """
        context, builder = self._context, self._builder
        numba_types = self.type, words_type(self.type), gradient_type(self.type)
        values = self.value, self.words, self.gradient
        arrays = [
            context.make_helper(builder, *pair) for pair in zip(numba_types, values, strict=True)
        ]
        shape = cgutils.unpack_tuple(builder, arrays[0].shape, self.type.ndim)
        with cgutils.loop_nest(builder, shape, INTEGER) as indices:
            offset = INTEGER(0)
            for length, index in zip(shape, indices, strict=True):
                offset = builder.add(builder.mul(offset, length), index)
            original, word, adjoint = (
                cgutils.get_item_pointer(context, builder, numba_type, array, indices)
                for numba_type, array in zip(numba_types, arrays, strict=True)
            )
            word = builder.bitcast(word, INTEGER.as_pointer())
            yield builder.add(self.first, offset), original, word, adjoint


class Inputs:
    """Emits the code for the arguments at `positions`, in which a gradient is taken.

    All that can fail for want of memory is done at once, before there is a tape to give back.
    """

    def __init__(
        self,
        context: BaseContext,
        builder: IRBuilder,
        numba_types: Sequence[types.Type],
        values: Sequence[Value],
        positions: Sequence[int],
    ) -> None:
        self._context, self._builder = context, builder
        self._numba_types, self._values, self._positions = numba_types, values, positions
        self.end = INTEGER(1)  # the node after the last input
        self._leaves: dict[int, list[_Leaf]] = {position: [] for position in positions}
        for position in positions:
            self._add(self._leaves[position], numba_types[position], values[position])

    def _add(self, leaves: list[_Leaf], numba_type: types.Type, value: Value) -> None:
        if isinstance(numba_type, types.BaseTuple):
            for i, member in enumerate(numba_type):
                self._add(leaves, member, self._builder.extract_value(value, i))
        else:
            leaves.append(_Leaf(self._context, self._builder, numba_type, value, self.end))
            self.end = self._builder.add(self.end, leaves[-1].size)

    def _all(self) -> list[_Leaf]:
        return [leaf for leaves in self._leaves.values() for leaf in leaves]

    def _assembled(self, numba_type: types.Type, leaves: Iterator[Value]) -> Value:
        """Build a value of this type, taking the next of `leaves` for each of its leaves."""
        if not isinstance(numba_type, types.BaseTuple):
            return next(leaves)
        members = [self._assembled(member, leaves) for member in numba_type]
        return self._context.make_tuple(self._builder, numba_type, members)

    def begin(self, header: Header) -> list[Value]:
        """Write the input nodes, for which there must be room, and return the twin's arguments."""
        context, builder, tag = self._context, self._builder, header[Field.TAG]
        values = header.array(Field.VALUES, DOUBLE)

        def add_node(leaf: _Leaf, node: Value, number: Value) -> None:
            number = context.cast(builder, number, _dtype(leaf.type), types.float64)
            builder.store(number, builder.gep(values, [node]))

        for leaf in self._all():
            if not leaf.is_array:
                add_node(leaf, leaf.first, leaf.value)
                leaf.words = builder.bitcast(builder.add(tag, leaf.first), DOUBLE)
                continue
            # In one loop, LLVM would put each vector of handles together element by element.
            for node, original, _, _ in leaf.entries():
                add_node(leaf, node, context.unpack_value(builder, leaf.type.dtype, original, 1))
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
            arguments[position] = self._assembled(words_type(self._numba_types[position]), words)
        return arguments

    def write_back(self, header: Header, written: frozenset[int]) -> Value:
        """Pass on what the twin wrote to its copies, and return whether it wrote shared memory."""
        context, builder = self._context, self._builder
        clash = cgutils.alloca_once_value(builder, cgutils.false_bit)
        arrays = [(i, x) for i, leaves in self._leaves.items() for x in leaves if x.is_array]
        for _, leaf in arrays:
            # `written` knows only of arrays of float64.
            if leaf.type.dtype != types.float64 or written - set(self._positions):
                for node, original, _, _ in leaf.entries():
                    differs = self._has_changed(header, leaf, node, original)
                    builder.store(builder.or_(builder.load(clash), differs), clash)
        for position, leaf in arrays:
            if (
                position in written
                and leaf.type.mutable
                and isinstance(leaf.type.dtype, types.Float)
            ):
                changed = cgutils.alloca_once_value(builder, cgutils.false_bit)
                is_shared = self._is_shared(leaf)
                for node, original, word, _ in leaf.entries():
                    bits, found = open_bits(builder, header, builder.load(word))
                    with builder.if_then(builder.icmp_unsigned("!=", found, node)):
                        builder.store(cgutils.true_bit, changed)
                        with builder.if_then(builder.not_(is_shared)):
                            number = builder.bitcast(bits, DOUBLE)
                            number = context.cast(builder, number, types.float64, leaf.type.dtype)
                            builder.store(number, original, align=1)
                both = builder.and_(builder.load(changed), is_shared)
                builder.store(builder.or_(builder.load(clash), both), clash)
        return builder.load(clash)

    def _has_changed(self, header: Header, leaf: _Leaf, node: Value, original: Value) -> Value:
        """Emit the test whether an entry of the caller's array differs from its node's value."""
        context, builder, dtype = self._context, self._builder, leaf.type.dtype
        if dtype == types.float64:  # it may be an outer level's handle, so its bits are compared
            now = builder.load(builder.bitcast(original, INTEGER.as_pointer()), align=1)
            then = builder.load(builder.gep(header.array(Field.VALUES, INTEGER), [node]))
            return builder.icmp_unsigned("!=", now, then)
        now = context.unpack_value(builder, dtype, original, 1)
        now = context.cast(builder, now, dtype, types.float64)
        then = builder.load(builder.gep(header.array(Field.VALUES, DOUBLE), [node]))
        is_either_a_number = builder.or_(*[builder.fcmp_ordered("==", x, x) for x in (now, then)])
        return builder.and_(builder.fcmp_unordered("!=", now, then), is_either_a_number)

    def _is_shared(self, leaf: _Leaf) -> Value:
        """Emit the test whether another array among the arguments spans some of a leaf's memory."""
        from numba.np import arrayobj

        context, builder = self._context, self._builder

        def extent(numba_type: types.Array, value: Value) -> tuple[Value, Value]:
            array = context.make_helper(builder, numba_type, value)
            shape, strides = (
                cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides)
            )
            return arrayobj.get_array_memory_extents(
                context, builder, numba_type, array, shape, strides, array.data
            )

        own, count = extent(leaf.type, leaf.value), cgutils.alloca_once_value(builder, INTEGER(0))

        def on_object(builder: IRBuilder, numba_type: types.Type, value: Value) -> None:
            if isinstance(numba_type, types.Array):
                overlaps = arrayobj.extents_may_overlap(
                    context, builder, *own, *extent(numba_type, value)
                )
                builder.store(
                    builder.add(builder.load(count), builder.zext(overlaps, INTEGER)), count
                )

        walk = word_locations.Walk(context, on_object=on_object, enters=word_locations.holds_arrays)
        for numba_type, value in zip(self._numba_types, self._values, strict=True):
            walk.value(builder, numba_type, value)
        return builder.icmp_unsigned(">", builder.load(count), emitting.as_value(1))

    def gradients(self, adjoints: Value) -> list[Value]:
        """Return the gradient for each position, given the address of the tape's adjoints."""
        context, builder = self._context, self._builder

        def adjoint_of(leaf: _Leaf, node: Value) -> Value:
            adjoint = builder.load(builder.gep(adjoints, [node]))
            return context.cast(builder, adjoint, types.float64, _dtype(gradient_type(leaf.type)))

        for leaf in self._all():
            if not leaf.is_array:
                leaf.gradient = adjoint_of(leaf, leaf.first)
            for node, _, _, adjoint in leaf.entries() if leaf.is_array else ():
                builder.store(adjoint_of(leaf, node), adjoint)
        return [
            self._assembled(gradient_type(self._numba_types[i]), (leaf.gradient for leaf in leaves))
            for i, leaves in self._leaves.items()
        ]

    def drop_leaked_references(self) -> None:
        """Reset each copy's reference count to 1, since Numba releases nothing when it raises.

        The copies must have no other owner.
        """
        for leaf in self._all():
            if leaf.is_array:
                numba_type, builder = words_type(leaf.type), self._builder
                meminfo = self._context.make_helper(builder, numba_type, leaf.words).meminfo
                builder.store(INTEGER(1), builder.bitcast(meminfo, INTEGER.as_pointer()))

    def free(self, gradients: bool) -> None:
        """Release the arrays of the gradients, or else the twin's copies of the arguments."""
        for leaf in self._all():
            if leaf.is_array:
                numba_type = gradient_type(leaf.type) if gradients else words_type(leaf.type)
                self._context.nrt.decref(
                    self._builder, numba_type, leaf.gradient if gradients else leaf.words
                )
