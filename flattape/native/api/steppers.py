"""A compiled loop of an `@njit` step, for Python to call."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba.core import errors, types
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
_verdicts: WeakKeyDictionary[Any, dict[Any, bool]] = WeakKeyDictionary()  # of `_keeps_type`


def stepper_for(step: Any, state: Any, args: tuple[Any, ...]) -> Any:
    """A compiled `((first, last, limit), state, *args)` that gives the state and the next step.

    It stops once its tape has `limit` bytes. None if the step would change the type of `state`.
    """
    verdicts, key = _verdicts.setdefault(step, {}), _sketch((state, args))
    if key not in verdicts:
        verdicts[key] = not isinstance(state, list) and _keeps_type(step, state, args)
    if not verdicts[key]:
        return None
    return wrapper_of(step, "span, state", _STRETCH, len(args), tape_bytes=_tape_bytes)


def _sketch(value: Any) -> Any:
    """It tells types apart well enough, and much faster than typing a call."""
    if isinstance(value, tuple):
        return type(value), *map(_sketch, value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    return getattr(value, "_numba_type_", type(value))


def _keeps_type(step: Any, state: Any, args: tuple[Any, ...]) -> bool:
    kinds = types.int64, *map(step.typeof_pyval, (state, *args))
    try:
        signature = step._type.get_call_type(step.typingctx, kinds, {})
    except (errors.NumbaError, TypeError):  # the call itself will say why
        return False
    return signature is not None and _outline(signature.return_type) == _outline(kinds[1])


def may_write(recording: Recording, args: tuple[Any, ...]) -> bool:
    """Whether the step or stepper that was last recorded can write to these arguments."""
    return any(touched(recording, (False, False, *[True] * len(args))))


def _outline(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return getattr(kind, "instance_class", None), list(map(_outline, kind))
    return (kind.dtype, kind.ndim) if isinstance(kind, types.Array) else types.unliteral(kind)


@intrinsic
def _tape_bytes(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        if context.target_name != emitting.TARGET:
            return INTEGER(0)
        return emitting.call(builder, markers.SIZE, INTEGER)

    return types.int64(), emit
