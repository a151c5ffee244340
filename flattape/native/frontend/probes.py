"""Lets compiled code ask whether a value could have a derivative."""

from collections.abc import Sequence

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from flattape.native.llvm import emitting, markers
from flattape.native.llvm.convention import TypedLowering
from flattape.native.llvm.emitting import INTEGER
from flattape.native.runtime import word_locations
from flattape.tape.words import END_OF_TAGS, FIRST_TAG


def is_handle(builder: IRBuilder, address: Value) -> Value:
    """Emit the test whether the word at `address` is a handle of any tape."""
    bits = builder.load(builder.bitcast(address, INTEGER.as_pointer()), align=1)
    offset = builder.sub(bits, INTEGER(FIRST_TAG))
    return builder.icmp_unsigned("<", offset, INTEGER(END_OF_TAGS - FIRST_TAG))


@intrinsic
def may_be_active(typing_context: Context, value: types.Type) -> TypedLowering:
    """Say whether `value` holds a handle of any tape, in compiled code."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        found = cgutils.alloca_once_value(builder, cgutils.false_bit)

        def on_word(builder: IRBuilder, address: Value, state: Value) -> None:
            builder.store(builder.or_(builder.load(found), is_handle(builder, address)), found)

        word_locations.Walk(context, on_word).value(builder, value, args[0])
        return builder.load(found)

    return types.boolean(value), emit


@intrinsic
def for_outer(typing_context: Context, value: types.Type) -> TypedLowering:
    """Return a number with its derivatives on all tapes but the innermost, in compiled code."""
    return value(value), lambda _, builder, __, args: emitting.call(
        builder, markers.OUTER, emitting.DOUBLE, *args
    )
