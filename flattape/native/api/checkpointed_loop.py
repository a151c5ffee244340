"""Lets compiled code call `checkpointed_loop`.

Recorded code hands such a loop to Python, which makes a block of it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType

from llvmlite.ir import IRBuilder, Value
from numba import njit
from numba.core import cgutils, errors, types
from numba.core.base import BaseContext
from numba.core.registry import CPUDispatcher
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload

from flattape.native.api.carrying import Call, data_in, from_data
from flattape.native.frontend import handle_checks
from flattape.native.llvm import emitting, faults
from flattape.native.llvm.emitting import INTEGER
from flattape.native.llvm.notes import OBJECT_MODE
from flattape.native.runtime import requests
from flattape.native.twins.wrappers import printed

_LOOP = """
for i in range(n):
    state = f(i, state{args})
return state"""


calls: dict[int, Call] = {}  # by their id


def _hand_over(
    context: BaseContext,
    builder: IRBuilder,
    numba_type: types.BaseTuple,
    value: Value,
    result: types.Type,
) -> Value:
    """Emit the request that has Python record a loop, and return the loop's result."""
    site = Call(numba_type, result)
    calls[id(site)] = site
    context.active_code_library.notes.effects.add(OBJECT_MODE)
    leaves = data_in(builder, numba_type, value)
    for leaf_type, leaf in zip(site.sent, leaves, strict=True):
        what = f"checkpointed_loop inside a {leaf_type}"
        reason = faults.no_rule(what, fix="Pass numbers, arrays, and tuples of them.")
        dtype = leaf_type.dtype if isinstance(leaf_type, types.Array) else leaf_type
        if isinstance(leaf_type, types.List | types.Set):  # Python would get a copy
            emitting.reject(builder, reason)
        elif dtype != types.float64:
            handle_checks.refuse_active(context, builder, leaf_type, leaf, reason)
    sent = cgutils.alloca_once_value(builder, context.make_tuple(builder, site.sent, leaves))
    returned = cgutils.alloca_once(builder, context.get_value_type(site.returned), zfill=True)
    addresses = context.add_dynamic_addr(builder, id(site), info="a loop"), sent, returned
    question = [builder.ptrtoint(address, INTEGER) for address in addresses]
    requests.ask_or_give_up(builder, requests.Request.LOOP, question)
    leaves = cgutils.unpack_tuple(builder, builder.load(returned), len(site.returned))
    return from_data(context, builder, result, iter(leaves))


@cache
def _plain_loop(count: int) -> CPUDispatcher:
    return njit(printed("n, f, state", _LOOP, count))


@intrinsic
def _loop(
    typing_context: Context, *numba_types: types.Type
) -> tuple[Signature, Callable[..., Value]]:
    """Run a plain loop, or in recorded code hand it to Python.

    The arguments are the number of steps, the step, the state and the step's further arguments.
    """
    plain = typing_context.resolve_value_type(_plain_loop(len(numba_types) - 3))
    signature = typing_context.resolve_function_type(plain, numba_types, {})
    result, formal = signature.return_type, signature.args

    def emit(
        context: BaseContext, builder: IRBuilder, _: Signature, packed: Sequence[Value]
    ) -> Value:
        values = cgutils.unpack_tuple(builder, packed[0], len(numba_types))
        if context.target_name != emitting.TARGET:
            return context.get_function(plain, signature)(builder, values)
        values[2] = context.cast(builder, values[2], formal[2], result)
        numba_type = types.Tuple([*formal[:2], result, *formal[3:]])
        return _hand_over(
            context, builder, numba_type, context.make_tuple(builder, numba_type, values), result
        )

    return result(types.StarArgTuple(formal)), emit


def compile_as_loop(function: Callable[..., object]) -> None:
    """Let compiled code call `function`, which is `checkpointed_loop`."""

    @overload(function, strict=False)
    def implementation(
        step: types.Type, state: types.Type, n: types.Type, *args: types.Type
    ) -> FunctionType:
        if not isinstance(n, types.Integer):
            raise errors.TypingError(f"checkpointed_loop needs an integer n, not {n}.")
        body = "return loop(n, step, state{args})"
        return printed("step, state, n", body, len(args), loop=_loop)
