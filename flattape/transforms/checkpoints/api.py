"""Defines `checkpoint` and `checkpointed_loop`, for Python and for compiled code."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from flattape.eager.compiled import leaf_of_twin
from flattape.eager.values.announcements import announcing
from flattape.eager.values.operands import words_of
from flattape.errors import ArgumentError, describe
from flattape.introspect.recipes import Recipe, recipes
from flattape.lifting.hooks.calls import call_lifted
from flattape.native.api import checkpointed_loop as compiled_loop
from flattape.native.runtime import requests
from flattape.tape.recording import Recording
from flattape.tape.words import tags_in_use
from flattape.transforms.checkpoints.first_run import FirstRun
from flattape.transforms.checkpoints.steps import run_steps
from flattape.transforms.closures.captures import Captures
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.ties.for_compiled import passing_ties_to
from flattape.transforms.transformed import Transformed


def checkpoint(f: Function) -> Function:
    """Return a function that calls `f` and keeps none of its work: each sweep records it again.

    `f` must do the same each time, for which its random generators are wound back. Outside a
    transform, the function just calls `f`.
    """
    check_callable("checkpoint", f)

    def function(*args: object, **kwargs: object) -> object:
        return _loop(f, _call, None, 1, (f, args, kwargs))

    made = Transformed(function)
    recipes[made] = Recipe(checkpoint, f, {})
    return functools.update_wrapper(made, f, updated=())


def _call(
    i: int, state: None, f: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Make a checkpoint's call, as the one step of a loop."""
    return call_lifted(f, *args, **kwargs)


def checkpointed_loop(step: Function, state: object, n: int, *args: object) -> Any:
    """Run `state = step(i, state, *args)` for `i` in `range(n)`, and return the last state.

    Its derivative takes memory that grows as log n. `state` is a pytree. `step` must do the same
    each time that it is run for one `i`, for which its random generators are wound back. If it is
    `@njit`, compiled code can call this too.
    """
    check_callable("checkpointed_loop", step)
    try:
        count = operator.index(n)
    except TypeError:
        cause = f"The number of steps cannot be a {n.__class__.__name__}."
        fix = "Call checkpointed_loop(step, state, n, *args) with an integer n."
        raise ArgumentError(describe(cause, fix)) from None
    with announcing("checkpointed_loop", (state, *args)):
        return _loop(step, step, state, count, args) if count > 0 else state


def _loop(
    named: Function, step: Function, state: object, count: int, args: tuple[object, ...]
) -> object:
    """Run a loop, as a block if it can reach a traced value. Errors point at `named`."""
    if tags_in_use or requests.recordings:  # the latter has compiled gradients too
        captures = Captures(named, root := (step, state, args))
        if captures.recording is not None:
            return FirstRun(captures, root, count).record()
    return run_steps(step, state, 0, count, args)[0]


def record_loop(levels: list[Recording], question: Sequence[int]) -> int:
    """Answer a twin's request to record a `checkpointed_loop`, and give it the final state."""
    with np.errstate(all="ignore"):  # compiled code never warns
        call = compiled_loop.calls[question[0]]
        n, step, state, *args = call.arguments(
            question[1], functools.partial(leaf_of_twin, levels[0])
        )
        with passing_ties_to(levels):
            result = checkpointed_loop(step, state, n, *args)
        call.give(question[2], list(map(words_of, optree.tree_leaves(result, none_is_leaf=True))))
    return 0


compiled_loop.compile_as_loop(checkpointed_loop)
