"""Holds the steps that the substitutes share, for choosing an implementation and inside one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload, register_jitable

from flattape.native.llvm import emitting, faults
from flattape.native.llvm.convention import TypedLowering
from flattape.native.llvm.emitting import INTEGER, TARGET
from flattape.native.runtime import requests
from flattape.native.runtime.routines import ARRAY_FIELDS

# Loops are the faster up to about twice this many multiplications, but a block takes less memory.
MOST_TERMS = 1 << 15
WORDS = (types.float64, types.complex128)

Arrays = tuple[np.ndarray, ...]
Implementation = Callable[..., Any]  # a Python function that Numba compiles
Overload = Callable[..., Implementation | None]  # chooses one, given the arguments' Numba types

private = register_jitable(error_model="numpy")


def substitute(*functions: Callable[..., object]) -> Callable[[Overload], Overload]:
    """Return a decorator that registers an overload of `functions` for the private target.

    Where the overload returns None, Numba's own is used.
    """

    def register(choose: Overload) -> Overload:
        for function in functions:
            options = {"error_model": "numpy"}
            overload(function, target=TARGET, jit_options=options, strict=False)(choose)
        return choose

    return register


def numbas(choose: Overload, *numba_types: types.Type | float) -> Any:
    """Return what Numba's overload `choose` gives for these types, callable from compiled code.

    The result is None if the overload declines. An omitted argument is given as its default.
    """
    implementation = choose(*numba_types)
    return implementation and register_jitable(implementation)


def are_words(*numba_types: types.Type) -> bool:
    """Say whether all these types are arrays of float64 or complex128."""
    return all(isinstance(x, types.Array) and x.dtype in WORDS for x in numba_types)


@intrinsic
def with_value(typing_context: Context, composed: types.Type, value: types.Type) -> TypedLowering:
    """Give the passive number `value` the derivatives of `composed`, which equals it."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        return emitting.with_value(builder, *args)

    return value(value, value), emit


@private
def attach_to(values: np.ndarray, composed: np.ndarray) -> None:
    """Give each entry of `values` the derivatives of that entry of `composed`, in place."""
    for index in np.ndindex(values.shape):
        values[index] = with_value(composed[index], values[index])


@intrinsic
def record_block(
    typing_context: Context,
    routine: types.Integer,
    operands: types.BaseTuple,
    results: types.BaseTuple,
) -> TypedLowering:
    """Have Python fill the arrays `results` with the words of `routine(*operands)`."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        question = [args[0], len(operands)]
        for numba_types, values in zip((operands, results), args[1:], strict=True):
            for numba_type, value in zip(
                numba_types, cgutils.unpack_tuple(builder, values), strict=True
            ):
                array = context.make_array(numba_type)(context, builder, value)
                padding = [0] * (ARRAY_FIELDS // 2 - 1 - numba_type.ndim)
                question += [builder.ptrtoint(array.data, INTEGER), numba_type.ndim]
                for sizes in (array.shape, array.strides):
                    question += cgutils.unpack_tuple(builder, sizes) + padding
        requests.ask_or_give_up(builder, requests.Request.BLOCK, question)
        return context.get_dummy_value()

    return types.none(routine, operands, results), emit


@intrinsic
def _refuse_complex(typing_context: Context) -> TypedLowering:
    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        emitting.reject(
            builder, faults.no_rule("the determinant of a nearly singular complex matrix")
        )
        return context.get_dummy_value()

    return types.none(), emit


def are_real(*numba_types: types.Type) -> bool:
    """Say whether all these types are arrays of float64."""
    return are_words(*numba_types) and all(x.dtype == types.float64 for x in numba_types)


def block_for(*numba_types: types.Type) -> tuple[bool, Callable[[int, Arrays, Arrays], None]]:
    """Return whether these types have blocks, and the function that records one or else refuses.

    Complex matrices have no blocks, and are recorded as loops at any size.
    """
    return (True, record_block) if are_real(*numba_types) else (False, _no_block)


@private
def _no_block(routine: int, operands: Arrays, results: Arrays) -> None:
    _refuse_complex()
