"""The steps that the substitutes share. All are for compiled code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic, overload, register_jitable

from flattape.native.llvm import emitting, faults
from flattape.native.llvm.emitting import INTEGER, TARGET
from flattape.native.runtime import requests
from flattape.native.runtime.routines import ARRAY_FIELDS

# Loops are the faster up to about twice this many multiplications, but a block takes less memory.
MOST_TERMS = 1 << 15
WORDS = (types.float64, types.complex128)

private = register_jitable(error_model="numpy")


def substitute(*functions: Any) -> Callable[[Any], Any]:
    """An overload for the private target. Where it returns None, Numba's own is used."""

    def register(choose: Any) -> Any:
        for function in functions:
            options = {"error_model": "numpy"}
            overload(function, target=TARGET, jit_options=options, strict=False)(choose)
        return choose

    return register


def numbas(choose: Any, *kinds: Any) -> Any:
    """Numba's own implementation for these types, as a function that compiled code can call."""
    implementation = choose(*kinds)
    return implementation and register_jitable(implementation)


def are_words(*kinds: Any) -> bool:
    return all(isinstance(kind, types.Array) and kind.dtype in WORDS for kind in kinds)


@intrinsic
def with_value(typing_context: Any, composed: Any, value: Any) -> Any:
    """The passive number `value`, with the derivatives of a composition that equals it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emitting.with_value(builder, *args)

    return value(value, value), emit


@private
def attach_to(values: Any, composed: Any) -> None:
    """`with_value` for each entry of an array, in place."""
    for index in np.ndindex(values.shape):
        values[index] = with_value(composed[index], values[index])


@intrinsic
def record_block(typing_context: Any, routine: Any, operands: Any, results: Any) -> Any:
    """Have Python fill the arrays `results` with the words of `routine(*operands)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        question = [args[0], len(operands)]
        for kinds, values in zip((operands, results), args[1:], strict=True):
            for kind, value in zip(kinds, cgutils.unpack_tuple(builder, values), strict=True):
                array = context.make_array(kind)(context, builder, value)
                padding = [0] * (ARRAY_FIELDS // 2 - 1 - kind.ndim)
                question += [builder.ptrtoint(array.data, INTEGER), kind.ndim]
                for sizes in (array.shape, array.strides):
                    question += cgutils.unpack_tuple(builder, sizes) + padding
        requests.ask_or_give_up(builder, requests.Request.BLOCK, question)
        return context.get_dummy_value()

    return types.none(routine, operands, results), emit


@intrinsic
def _refuse_complex(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitting.reject(
            builder, faults.no_rule("the determinant of a nearly singular complex matrix")
        )
        return context.get_dummy_value()

    return types.none(), emit


def are_real(*kinds: Any) -> bool:
    return are_words(*kinds) and all(kind.dtype == types.float64 for kind in kinds)


def block_for(*kinds: Any) -> Any:
    """Complex matrices have no blocks, and are recorded as loops at any size."""
    return (True, record_block) if are_real(*kinds) else (False, _no_block)


@private
def _no_block(routine: int, operands: Any, results: Any) -> None:
    _refuse_complex()
