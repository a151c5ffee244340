"""Runs a stretch of a loop's steps, in Python or in compiled code."""

import sys
from typing import Any

from flattape.eager.values.operands import words_of
from flattape.lifting.hooks.calls import call, call_lifted
from flattape.native.api import steppers
from flattape.native.calls.call import is_compiled
from flattape.native.calls.typed_trees import rebuilt
from flattape.tape.recording import running
from flattape.transforms.core.user_code import Function


def run_steps(
    step: Function,
    state: object,
    first: int,
    last: int,
    args: tuple[object, ...],
    limit: int = sys.maxsize,
) -> tuple[object, int]:
    """Run the steps from `first` up to `last`, and return the state and the next step.

    They stop early once the tape has `limit` bytes.
    """
    recording, may_compile = running.get(), is_compiled(step)
    for i in range(first, last):
        if may_compile and (stepper := steppers.stepper_for(step, _words(state), _words(args))):
            return call_lifted(stepper, (i, last, limit), state, *args)
        if recording is None:
            state = step(i, state, *args)
            continue
        state = call(step, i, state, *args)
        if recording.bytes_in_use() > limit:
            return state, i + 1
    return state, last


def _words(value: object) -> Any:
    if not isinstance(value, tuple):
        return words_of(value)
    return rebuilt(value, list(map(_words, value)))
