"""Compiles a loop around an `@njit` step, for Python to call."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import errors, types
from numba.core.base import BaseContext
from numba.core.registry import CPUDispatcher
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from flattape.native.calls.run import touched
from flattape.native.llvm import emitting, markers
from flattape.native.llvm.emitting import INTEGER
from flattape.native.twins.wrappers import wrapper_of
from flattape.tape.recording import Recording

_STRETCH = """
first, last, limit = span
for i in range(first, last):
    state = f(i, state{args})
    if tape_bytes() > limit:
        return state, i + 1
return state, last"""
# What `_keeps_type` has said, by the step and the sketch of its arguments.
_verdicts: WeakKeyDictionary[CPUDispatcher, dict[object, bool]] = WeakKeyDictionary()


def stepper_for(
    step: CPUDispatcher, state: object, args: tuple[object, ...]
) -> CPUDispatcher | None:
    """Return a compiled loop of `step`, or None if a step would change the type of `state`.

    The loop takes `((first, last, limit), state, *args)`, and returns the state and the next step.
    It stops once its tape has `limit` bytes.
    """
    verdicts, key = _verdicts.setdefault(step, {}), _sketch((state, args))
    if key not in verdicts:
        verdicts[key] = not isinstance(state, list) and _keeps_type(step, state, args)
    if not verdicts[key]:
        return None
    return wrapper_of(step, "span, state", _STRETCH, len(args), tape_bytes=_tape_bytes)


def _sketch(value: object) -> object:
    """Return a key that tells Numba types apart well enough, much faster than typing a call."""
    if isinstance(value, tuple):
        return type(value), *map(_sketch, value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    return getattr(value, "_numba_type_", type(value))


def _keeps_type(step: CPUDispatcher, state: object, args: tuple[object, ...]) -> bool:
    numba_types = types.int64, *map(step.typeof_pyval, (state, *args))
    try:
        signature = step._type.get_call_type(step.typingctx, numba_types, {})
    except (errors.NumbaError, TypeError):  # the call itself will say why
        return False
    return signature is not None and _outline(signature.return_type) == _outline(numba_types[1])


def may_write(recording: Recording, args: tuple[object, ...]) -> bool:
    """Say whether the step or stepper that was last recorded can write to these arguments."""
    return any(touched(recording, (False, False, *[True] * len(args))))


def _outline(numba_type: types.Type) -> object:
    """Return what must stay the same in a state's type: all but layouts, flags and literals."""
    if isinstance(numba_type, types.BaseTuple):
        return getattr(numba_type, "instance_class", None), list(map(_outline, numba_type))
    return (
        (numba_type.dtype, numba_type.ndim)
        if isinstance(numba_type, types.Array)
        else types.unliteral(numba_type)
    )


@intrinsic
def _tape_bytes(typing_context: Context) -> tuple[Signature, Callable[..., Value]]:
    """Give the bytes in use on the innermost tape, or 0 in code that is not recorded."""

    def emit(context: BaseContext, builder: IRBuilder, *_: object) -> Value:
        if context.target_name != emitting.TARGET:
            return INTEGER(0)
        return emitting.call(builder, markers.SIZE, INTEGER)

    return types.int64(), emit
