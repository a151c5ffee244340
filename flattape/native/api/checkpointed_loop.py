"""`checkpointed_loop` in compiled code.

Recorded code hands such a loop to Python, which makes a block of it. The arguments and the result
travel through the caller's stack, where two small compiled functions read and write them.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba import njit
from numba.core import cgutils, errors, types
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
    """One call site. Functions among its arguments are known from their types."""

    def __init__(self, kind: Any, result: Any) -> None:
        self._kind, self._result = kind, result
        self.sent = _data_type(kind)
        self.returned = _data_type(result)

    def arguments(self, address: int, change: Callable[[Any], Any]) -> Any:
        """As `_loop` takes them."""
        return _assembled(self._kind, map(change, self._read(address)))

    def give(self, address: int, leaves: list[Any]) -> None:
        pairs = zip(leaves_of(self._result), leaves, strict=True)
        self._write(address, tuple(_as_kind(*pair) for pair in pairs if _is_data(pair[0])))

    @cached_property
    def _read(self) -> Any:
        def emit(context: Any, builder: Any, args: Any) -> Any:
            kind = context.get_value_type(self.sent)
            value = builder.load(builder.inttoptr(args[0], kind.as_pointer()))
            context.nrt.incref(builder, self.sent, value)
            return value

        return njit(signature := self.sent(types.int64))(function_of(signature, emit))

    @cached_property
    def _write(self) -> Any:
        def emit(context: Any, builder: Any, args: Any) -> Any:
            context.nrt.incref(builder, self.returned, args[1])
            builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))
            return context.get_dummy_value()

        signature = types.none(types.int64, self.returned)
        return njit(function_of(signature, emit)).compile(signature)


calls: dict[int, Call] = {}  # by their id


def _is_data(leaf: Any) -> bool:
    return not isinstance(leaf, types.Dispatcher)


def _data_type(kind: Any) -> Any:
    return types.BaseTuple.from_types(list(filter(_is_data, leaves_of(kind))))


def _as_kind(kind: Any, leaf: Any) -> Any:
    if not isinstance(kind, types.Array):
        return leaf
    return np.asarray(leaf, as_dtype(kind.dtype), order=kind.layout.replace("A", "K"))


def _assembled(kind: Any, leaves: Iterator[Any]) -> Any:
    from flattape.native.frontend.target import original_of

    if not isinstance(kind, types.BaseTuple):
        return next(leaves) if _is_data(kind) else original_of(kind.dispatcher)
    members = [_assembled(member, leaves) for member in kind]
    return kind.instance_class(*members) if hasattr(kind, "instance_class") else tuple(members)


def _data_in(builder: Any, kind: Any, value: Any) -> list[Any]:
    if not isinstance(kind, types.BaseTuple):
        return [value] if _is_data(kind) else []
    members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
    return [leaf for member in members for leaf in _data_in(builder, *member)]


def _from_data(context: Any, builder: Any, kind: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return next(leaves) if _is_data(kind) else context.get_dummy_value()
    return context.make_tuple(
        builder, kind, [_from_data(context, builder, x, leaves) for x in kind]
    )


def _hand_over(context: Any, builder: Any, kind: Any, value: Any, result: Any) -> Any:
    site = Call(kind, result)
    calls[id(site)] = site
    context.active_code_library.notes.effects.add(OBJECT_MODE)
    leaves = _data_in(builder, kind, value)
    for leaf_kind, leaf in zip(site.sent, leaves, strict=True):
        what = f"checkpointed_loop inside a {leaf_kind}"
        reason = faults.no_rule(what, fix="Pass numbers, arrays, and tuples of them.")
        dtype = leaf_kind.dtype if isinstance(leaf_kind, types.Array) else leaf_kind
        if isinstance(leaf_kind, types.List | types.Set):  # Python would get a copy
            emitting.reject(builder, reason)
        elif dtype != types.float64:
            handle_checks.refuse_active(context, builder, leaf_kind, leaf, reason)
    sent = cgutils.alloca_once_value(builder, context.make_tuple(builder, site.sent, leaves))
    returned = cgutils.alloca_once(builder, context.get_value_type(site.returned), zfill=True)
    addresses = context.add_dynamic_addr(builder, id(site), info="a loop"), sent, returned
    question = [builder.ptrtoint(address, INTEGER) for address in addresses]
    requests.ask_or_give_up(builder, requests.Request.LOOP, question)
    leaves = cgutils.unpack_tuple(builder, builder.load(returned), len(site.returned))
    return _from_data(context, builder, result, iter(leaves))


@cache
def _plain_loop(count: int) -> Any:
    return njit(printed("n, f, state", _LOOP, count))


@intrinsic
def _loop(typing_context: Any, *kinds: Any) -> Any:
    """It takes the number of steps, the step, the state and the step's further arguments."""
    plain = typing_context.resolve_value_type(_plain_loop(len(kinds) - 3))
    signature = typing_context.resolve_function_type(plain, kinds, {})
    result, formal = signature.return_type, signature.args

    def emit(context: Any, builder: Any, _: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed[0], len(kinds))
        if context.target_name != emitting.TARGET:
            return context.get_function(plain, signature)(builder, values)
        values[2] = context.cast(builder, values[2], formal[2], result)
        kind = types.Tuple([*formal[:2], result, *formal[3:]])
        return _hand_over(context, builder, kind, context.make_tuple(builder, kind, values), result)

    return result(types.StarArgTuple(formal)), emit


def compile_as_loop(function: Callable[..., Any]) -> None:
    @overload(function, strict=False)
    def implementation(step: Any, state: Any, n: Any, *args: Any) -> Any:
        if not isinstance(n, types.Integer):
            raise errors.TypingError(f"checkpointed_loop needs an integer n, not {n}.")
        body = "return loop(n, step, state{args})"
        return printed("step, state, n", body, len(args), loop=_loop)
