"""Emits a whole gradient as compiled code: take a slot, record, restore the arguments, and sweep.

The same code is the entry point of a call from Python and the body of a call from another `@njit`
function. In the private target it is recorded in turn, like any other code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext

from flattape.errors import ArgumentError
from flattape.native.api import slot_sweeps
from flattape.native.api.hand_over import HandOver
from flattape.native.llvm import emitting, faults, markers
from flattape.native.llvm.convention import call_twin, release_arguments
from flattape.native.llvm.emitting import DOUBLE, INTEGER, VOID
from flattape.native.llvm.notes import RANDOM
from flattape.native.runtime import inputs, requests, restoring, slots
from flattape.native.runtime.array_copies import ArrayCopies
from flattape.native.runtime.ledgers import Ledger
from flattape.native.runtime.slots import Header
from flattape.native.twins.entry_points import TWIN
from flattape.native.twins.twin import Twin
from flattape.tape.storage import Field
from flattape.tape.words import TAG_MASK

_SHARED = faults.code(
    faults.Reason(
        ArgumentError,
        "The function wrote to an array that two of its arguments share.",
        "Pass a copy for one of them.",
    )
)
_STRAY = faults.lost(
    "The result is NaN because code that was not recorded read an array of traced values.",
    "Look for a raw address of that array.",
)


class Declined(Exception):
    """A compiled gradient cannot serve this call.

    The function has not run or has changed nothing, so the caller may take the general path.
    """


class GradientSpec(NamedTuple):
    """Says what a transform was asked for: which gradients, and what to return beside them."""

    positions: tuple[int, ...]
    is_single: bool  # whether `argnums` was one number
    has_aux: bool
    with_value: bool
    is_slope: bool = False  # a last argument is a flat direction, and the result (slope, value)
    has_tangents: bool = False  # the twin carries that slope forwards, and leaves no edges
    may_decline: bool = False  # it does so if an inner slope may have left float64's range

    def twin_types(self, numba_types: Sequence[types.Type]) -> tuple[types.Type, ...]:
        """Return the twin's argument types, in which the differentiated arguments are words."""
        own = numba_types[:-1] if self.is_slope else numba_types
        return tuple(inputs.words_type(x) if i in self.positions else x for i, x in enumerate(own))

    def accepts(self, returned: types.Type) -> bool:
        """Say whether a function returns one real number, or with `has_aux` a pair led by one."""
        if self.has_aux and not (isinstance(returned, types.BaseTuple) and len(returned) == 2):
            return False
        number = returned[0] if self.has_aux else returned
        return isinstance(number, types.Float | types.Integer | types.Boolean)

    def arranged(
        self,
        value: object,
        aux: object,
        gradients: Sequence[object],
        pack: Callable[[Sequence[object]], object],
    ) -> Any:
        """Nest the parts, types or values, as the transform returns them. `pack` makes a tuple."""
        gradient = gradients[0] if self.is_single else pack(gradients)
        if self.with_value:
            return pack([pack([value, aux]) if self.has_aux else value, gradient])
        return pack([gradient, aux]) if self.has_aux else gradient

    def result_type(self, numba_types: Sequence[types.Type], returned: types.Type) -> types.Type:
        """Return the gradient's result type, from the function's argument and return types."""
        if self.is_slope:
            return types.UniTuple(types.float64, 2)
        gradients = [inputs.gradient_type(numba_types[i]) for i in self.positions]
        aux = returned[1] if self.has_aux else None
        return self.arranged(types.float64, aux, gradients, types.BaseTuple.from_types)


def emit_gradient(
    spec: GradientSpec,
    twin: Twin,
    callee: str | int,
    numba_types: Sequence[types.Type],
    context: BaseContext,
    builder: IRBuilder,
    args: Sequence[Value],
) -> Value:
    """Emit the gradient that `spec` asks for, and return its result.

    `callee` is the twin's symbol or address. The code returns early on an error, so it must be a
    function of its own.
    """
    given = numba_types, args
    if spec.is_slope:
        direction, numba_types, args = (numba_types[-1], args[-1]), numba_types[:-1], args[:-1]
    chosen = inputs.Inputs(context, builder, numba_types, args, spec.positions)
    exposed = sorted(twin.written - set(spec.positions))
    exposed_types, exposed_values = [numba_types[i] for i in exposed], [args[i] for i in exposed]
    held_types = restoring.held_types(exposed_types)
    held = restoring.hold(context, builder, exposed_types, exposed_values)
    is_nested = context.target_name == emitting.TARGET
    owner = emitting.call(builder, markers.HEADER, INTEGER) if is_nested else INTEGER(1)
    header = slots.acquire(builder, owner, may_repeat=not (is_nested or spec.is_slope))
    aux: Value | None = None
    copies = ArrayCopies(context, builder)
    if not (is_nested or spec.is_slope):
        copies.add(exposed_types, exposed_values)

    def finish() -> None:
        with cgutils.if_unlikely(builder, _any_set(builder, header, Field.FAULT, slots.ADOPTED)):
            emitting.call(builder, markers.FINISH, VOID, header.pointer, twin.name_code)
        slots.release(builder, header)
        chosen.free(gradients=False)
        copies.free()
        for numba_type, items in zip(held_types, held, strict=True):
            context.nrt.decref(builder, numba_type, items)

    def abandon() -> None:
        if aux is not None:
            context.nrt.decref(builder, twin.return_type[1], aux)
        if _owns_copies(twin, numba_types, is_nested):
            chosen.drop_leaked_references()
        finish()
        chosen.free(gradients=True)
        release_arguments(context, builder, *given)

    def leave_on_fault() -> None:
        with cgutils.if_unlikely(builder, _any_set(builder, header, Field.FAULT)):
            abandon()
            context.call_conv.return_user_exc(builder, requests.Failed)

    _reserve(builder, header, chosen.end, chosen.end if spec.has_tangents else INTEGER(0))
    leave_on_fault()
    words = chosen.begin(header)
    if spec.has_tangents:
        slot_sweeps.seed_tangents(context, builder, header, direction)
    arguments = list(zip(twin.numba_types, words, strict=True))
    # Python's call gets arrays of its own, and a nested twin shares the outermost ledger.
    private = arguments if callee == TWIN else [arguments[i] for i in spec.positions]
    ledger = None if is_nested else Ledger(context, builder, header, arguments, private)
    hand_over = None if spec.is_slope else HandOver(context, builder, header, twin, copies)
    if spec.may_decline:
        slot_sweeps.take_range_flags(builder)
    status, result = call_twin(context, builder, callee, [header.pointer], twin.signature, words)

    for numba_type, value in zip(exposed_types + held_types, exposed_values + held, strict=True):
        restoring.restored(context, builder, header, numba_type, value)
    with cgutils.if_unlikely(builder, chosen.write_back(header, twin.written)):
        header[Field.FAULT], header[Field.LINE] = _SHARED, 0
    if ledger:
        ledger.settle(status, _any_set(builder, header, Field.FAULT))
    leave_on_fault()
    with cgutils.if_unlikely(builder, status.is_error):
        abandon()
        context.call_conv.return_status_propagate(builder, status)
        builder.unreachable()  # it is only reached inside `try`

    if spec.may_decline:
        with cgutils.if_unlikely(builder, slot_sweeps.has_left_range(context, builder, header)):
            abandon()
            context.call_conv.return_user_exc(builder, Declined)

    number, number_type = result, twin.return_type
    if spec.has_aux:
        number, aux = cgutils.unpack_tuple(builder, result, 2)
        number_type, aux_type = twin.return_type
        aux = restoring.restored(context, builder, header, aux_type, aux)[0]
    word = cgutils.alloca_once_value(
        builder, context.cast(builder, number, number_type, types.float64)
    )
    word = builder.load(builder.bitcast(word, INTEGER.as_pointer()))
    bits, node = restoring.open_bits(builder, header, word)
    is_stray = builder.icmp_unsigned("==", builder.and_(bits, INTEGER(TAG_MASK)), header[Field.TAG])
    with cgutils.if_unlikely(builder, is_stray):
        header[Field.FAULT], header[Field.LINE] = _STRAY, 0
    value = builder.bitcast(bits, DOUBLE)
    if spec.has_tangents:
        parts = [builder.load(builder.gep(header.array(Field.PARTIAL, DOUBLE), [node])), value]
        chosen.free(gradients=True)
    elif not hand_over:  # the gradient of a slope probes for it
        parts = [slot_sweeps.slope(context, builder, header, node, chosen.end, direction), value]
        leave_on_fault()
        chosen.free(gradients=True)
    else:
        is_mended = hand_over.has_mended(words, word, chosen.end, spec.has_aux, spec.positions)
        with builder.if_then(builder.not_(is_mended)):
            slot_sweeps.reverse(context, builder, header, node, chosen.end)
        leave_on_fault()
        gradients = chosen.gradients(header.array(Field.VALUES, DOUBLE))
        parts = spec.arranged(value, aux, gradients, list)
    finish()
    return _as_tuples(context, builder, spec.result_type(numba_types, twin.return_type), parts)


def _owns_copies(twin: Twin, numba_types: Sequence[types.Type], is_nested: bool) -> bool:
    """Say whether, after any failure, nothing will use the twin's copies of the inputs again."""
    if is_nested:  # the outermost ledger would have a typed container release them
        from flattape.native.rewrite.allocations import makes_typed_containers  # a slow import

        if makes_typed_containers(twin.ir.text):
            return False
    return twin.effects <= {RANDOM} and not restoring.can_keep_arrays(numba_types)


def _as_tuples(
    context: BaseContext, builder: IRBuilder, numba_type: types.Type, parts: Value | list[Any]
) -> Value:
    """Emit nested lists of values as the tuples of `numba_type`."""
    if not isinstance(parts, list):
        return parts
    members = [_as_tuples(context, builder, *pair) for pair in zip(numba_type, parts, strict=True)]
    return context.make_tuple(builder, numba_type, members)


def _any_set(builder: IRBuilder, header: Header, *fields: int) -> Value:
    flags = INTEGER(0)
    for field in fields:
        flags = builder.or_(flags, header[field])
    return cgutils.is_not_null(builder, flags)


def _reserve(builder: IRBuilder, header: Header, end: Value, edges: Value) -> None:
    """Emit a request for room for `end` nodes and so many `edges`, and a fault if it fails."""

    def lacks_room() -> Value:
        return builder.or_(
            builder.icmp_signed(">", end, header[Field.NODE_LIMIT]),
            builder.icmp_signed(">", edges, header[Field.EDGE_LIMIT]),
        )

    with cgutils.if_unlikely(builder, lacks_room()):
        emitting.call(
            builder, markers.GROW, VOID, header.pointer, builder.sub(end, INTEGER(1)), edges
        )
        with builder.if_then(lacks_room()):
            header[Field.FAULT] = faults.FAILED
