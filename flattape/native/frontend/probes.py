"""Asking, in compiled code, whether a value could have a derivative."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from flattape.native.llvm import emitting, markers
from flattape.native.llvm.emitting import INTEGER
from flattape.native.runtime import word_locations
from flattape.tape.words import END_OF_TAGS, FIRST_TAG


def is_handle(builder: Any, address: Any) -> Any:
    """Whether the word there is a handle of any tape."""
    bits = builder.load(builder.bitcast(address, INTEGER.as_pointer()), align=1)
    offset = builder.sub(bits, INTEGER(FIRST_TAG))
    return builder.icmp_unsigned("<", offset, INTEGER(END_OF_TAGS - FIRST_TAG))


@intrinsic
def may_be_active(typing_context: Any, value: Any) -> Any:
    """Whether it holds a handle of any tape."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        found = cgutils.alloca_once_value(builder, cgutils.false_bit)

        def on_word(builder: Any, address: Any, state: Any) -> None:
            builder.store(builder.or_(builder.load(found), is_handle(builder, address)), found)

        word_locations.Walk(context, on_word).value(builder, value, args[0])
        return builder.load(found)

    return types.boolean(value), emit


@intrinsic
def for_outer(typing_context: Any, value: Any) -> Any:
    """The number, with its derivatives on all tapes but the innermost."""
    return value(value), lambda _, builder, __, args: emitting.call(
        builder, markers.OUTER, emitting.DOUBLE, *args
    )
