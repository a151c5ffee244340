"""Has a compiled gradient ask Python to probe, when its twin has noticed ties that may mislead."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.registry import CPUDispatcher

from flattape.native.api.carrying import Call, data_in
from flattape.native.cache.sources import Sources
from flattape.native.llvm import emitting, faults, machine, markers
from flattape.native.llvm.convention import call_kernel
from flattape.native.llvm.emitting import INTEGER, VOID
from flattape.native.llvm.notes import RANDOM
from flattape.native.runtime import random_states, requests
from flattape.native.runtime.array_copies import ArrayCopies
from flattape.native.runtime.slots import Header
from flattape.native.twins import entry_points
from flattape.native.twins.twin import Twin, origin_of
from flattape.tape import ties
from flattape.tape.storage import Field

_MIXER = 0x2545F4914F6CDD1D  # odd, and without a pattern
_HARMLESS = "flattape_harmless"
machine.add_symbol(_HARMLESS, ties.harmless.ctypes.data)


class Question(NamedTuple):
    """What a request to probe says first. The positions of the inputs follow."""

    signature: int  # of the ties, and the number of inputs
    with_options: int  # the same, and the arguments that are plain numbers
    twin: int  # its `identity`
    has_aux: int
    result: int  # the bits of its word
    end: int  # the node after the last input
    arguments: int  # their address
    draws: int  # the address of Numba's generators as they were before the call, or 0
    copies: int  # likewise, of the `ArrayCopies`

    def call(self, change: Callable[[object], object]) -> tuple[CPUDispatcher, tuple[Any, ...]]:
        """Return the function and the twin's arguments, with `change` of each leaf."""
        function, numba_types = origin_of(self.twin)
        return function, _carrier(numba_types).arguments(self.arguments, change)[1:]


@lru_cache(maxsize=64)
def _carrier(numba_types: tuple[types.Type, ...]) -> Call:
    """Return what carries None and then these arguments. A leading function would confuse Numba."""
    return Call(types.Tuple((types.none, *numba_types)), types.Tuple(()))


class HandOver:
    """Emits the request of one gradient. Create it before the call of the twin."""

    def __init__(
        self,
        context: BaseContext,
        builder: IRBuilder,
        header: Header,
        twin: Twin,
        copies: ArrayCopies,
    ) -> None:
        self._context, self._builder, self._header, self._twin = context, builder, header, twin
        self._copies = builder.load(copies.first)
        self._draws = random_states.emit_copy(builder) if RANDOM in twin.effects else INTEGER(0)

    def has_mended(
        self,
        words: Sequence[Value],
        result: Value,
        end: Value,
        has_aux: bool,
        positions: Sequence[int],
    ) -> Value:
        """Emit the request, and return whether Python has failed or has given the gradient.

        That gradient then lies in place of the inputs' values.
        """
        context, builder, header = self._context, self._builder, self._header
        reply = cgutils.alloca_once_value(builder, INTEGER(0))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, header[Field.SIGNATURE])):
            signature = builder.add(header[Field.SIGNATURE], end)
            signatures = signature, self._with_options(signature, words, positions)
            with builder.if_then(builder.and_(*map(self._is_unknown, signatures))):
                typed = zip(self._twin.numba_types, words, strict=True)
                leaves = [context.get_dummy_value()]
                leaves += [leaf for pair in typed for leaf in data_in(builder, *pair)]
                sent = context.make_tuple(builder, _carrier(self._twin.numba_types).sent, leaves)
                address = builder.ptrtoint(cgutils.alloca_once_value(builder, sent), INTEGER)
                question = Question(
                    *signatures,
                    self._twin.identity(),
                    has_aux,
                    result,
                    end,
                    address,
                    self._draws,
                    self._copies,
                )
                if context.target_name == emitting.TARGET:
                    emitting.call(builder, markers.SHARE, VOID)
                request = requests.Request.PROBE, [*question, *positions], header.pointer
                builder.store(requests.ask(builder, *request), reply)
                with builder.if_then(cgutils.is_neg_int(builder, builder.load(reply))):
                    header[Field.FAULT] = faults.FAILED
        return cgutils.is_not_null(builder, builder.load(reply))

    def _is_unknown(self, signature: Value) -> Value:
        builder = self._builder
        position = builder.and_(signature, INTEGER(len(ties.harmless) - 1))
        known = builder.load(builder.gep(emitting.external_integer(builder, _HARMLESS), [position]))
        return builder.icmp_signed("!=", known, signature)

    def _with_options(
        self, signature: Value, words: Sequence[Value], positions: Sequence[int]
    ) -> Value:
        """Emit a signature that also depends on the numbers among the other arguments."""
        context, builder = self._context, self._builder
        if context.target_name == emitting.TARGET:  # they may be handles
            return signature
        for i, (numba_type, word) in enumerate(zip(self._twin.numba_types, words, strict=True)):
            if i not in positions and isinstance(
                numba_type, types.Float | types.Integer | types.Boolean
            ):
                bits = builder.bitcast(
                    context.cast(builder, word, numba_type, types.float64), INTEGER
                )
                signature = builder.mul(builder.add(signature, bits), INTEGER(_MIXER))
                signature = builder.xor(signature, builder.lshr(signature, INTEGER(32)))
        return signature


@cache
def provide_margins() -> None:
    """Define the symbol of `margins.notice`, which all twins share."""
    from flattape.native.runtime import margins  # not needed before then

    signature = types.none(*[types.int64] * 4, *[types.float64] * 2)

    def emit(context: BaseContext, builder: IRBuilder, args: Sequence[Value]) -> Value:
        return call_kernel(
            context, builder, margins.notice, *zip(signature.args, args, strict=True)
        )

    code = entry_points.code_for(
        signature, emit, Sources(None, ()), markers.MARGINS, for_python=False
    )
    machine.add_symbol(markers.MARGINS, machine.load(code))
