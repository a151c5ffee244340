"""Lets compiled code call `checkpointed_loop`.

Recorded code hands such a loop to Python, which makes a block of it. The arguments and the result
travel through the caller's stack, where two small compiled functions read and write them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import njit
from numba.core import cgutils, errors, types
from numba.core.base import BaseContext
from numba.core.registry import CPUDispatcher
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload
from numba.np.numpy_support import as_dtype

from flattape.native.frontend import handle_checks
from flattape.native.llvm import emitting, faults
from flattape.native.llvm.convention import function_of
from flattape.native.llvm.emitting import INTEGER
from flattape.native.llvm.notes import OBJECT_MODE
from flattape.native.runtime import requests
from flattape.native.runtime.inputs import leaves_of
from flattape.native.twins.wrappers import printed

_LOOP = """
for i in range(n):
    state = f(i, state{args})
return state"""


class Call:
    """Moves the arguments and the result of one call site between compiled code and Python.

    Functions among the arguments do not travel, since their types say which they are.
    """

    def __init__(self, numba_type: types.BaseTuple, result: types.Type) -> None:
        self._numba_type, self._result = numba_type, result
        self.sent = _data_type(numba_type)
        self.returned = _data_type(result)

    def arguments(self, address: int, change: Callable[[object], object]) -> tuple[Any, ...]:
        """Read the arguments in the order that `_loop` takes them, with `change` of each leaf."""
        return _assembled(self._numba_type, map(change, self._read(address)))

    def give(self, address: int, leaves: Sequence[object]) -> None:
        """Write the result's leaves to where the compiled caller expects them."""
        pairs = zip(leaves_of(self._result), leaves, strict=True)
        self._write(address, tuple(_as_type(*pair) for pair in pairs if _is_data(pair[0])))

    @cached_property
    def _read(self) -> Callable[[int], tuple[object, ...]]:
        def emit(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
            llvm_type = context.get_value_type(self.sent)
            value = builder.load(builder.inttoptr(args[0], llvm_type.as_pointer()))
            context.nrt.incref(builder, self.sent, value)
            return value

        return njit(signature := self.sent(types.int64))(function_of(signature, emit))

    @cached_property
    def _write(self) -> Callable[[int, tuple[object, ...]], None]:
        def emit(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
            context.nrt.incref(builder, self.returned, args[1])
            builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))
            return context.get_dummy_value()

        signature = types.none(types.int64, self.returned)
        return njit(function_of(signature, emit)).compile(signature)


calls: dict[int, Call] = {}  # by their id


def _is_data(leaf: types.Type) -> bool:
    return not isinstance(leaf, types.Dispatcher)


def _data_type(numba_type: types.Type) -> types.BaseTuple:
    """Return the type of a flat tuple of the leaves that are not functions."""
    return types.BaseTuple.from_types(list(filter(_is_data, leaves_of(numba_type))))


def _as_type(numba_type: types.Type, leaf: object) -> object:
    """Convert an array leaf to the dtype and the layout of its Numba type."""
    if not isinstance(numba_type, types.Array):
        return leaf
    return np.asarray(leaf, as_dtype(numba_type.dtype), order=numba_type.layout.replace("A", "K"))


def _assembled(numba_type: types.Type, leaves: Iterator[object]) -> Any:
    """Build a Python value of this type from its data `leaves`, with its functions put back."""
    from flattape.native.frontend.target import original_of

    if not isinstance(numba_type, types.BaseTuple):
        return next(leaves) if _is_data(numba_type) else original_of(numba_type.dispatcher)
    members = [_assembled(member, leaves) for member in numba_type]
    return (
        numba_type.instance_class(*members)
        if hasattr(numba_type, "instance_class")
        else tuple(members)
    )


def _data_in(builder: IRBuilder, numba_type: types.Type, value: Value) -> list[Value]:
    """Emit the leaves of a value that are not functions."""
    if not isinstance(numba_type, types.BaseTuple):
        return [value] if _is_data(numba_type) else []
    members = zip(numba_type, cgutils.unpack_tuple(builder, value, len(numba_type)), strict=True)
    return [leaf for member in members for leaf in _data_in(builder, *member)]


def _from_data(
    context: BaseContext, builder: IRBuilder, numba_type: types.Type, leaves: Iterator[Value]
) -> Value:
    """Emit a value of this type from the leaves that `_data_in` would give."""
    if not isinstance(numba_type, types.BaseTuple):
        return next(leaves) if _is_data(numba_type) else context.get_dummy_value()
    return context.make_tuple(
        builder, numba_type, [_from_data(context, builder, x, leaves) for x in numba_type]
    )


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
    leaves = _data_in(builder, numba_type, value)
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
    return _from_data(context, builder, result, iter(leaves))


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
