"""Runs `vmap` of an `@njit` function, or of its gradient, with a compiled loop over the lanes."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape import threads
from flattape.config import current_settings
from flattape.introspect.changes import same_contents
from flattape.introspect.recipes import Recipe, recipe_of
from flattape.lifting.hooks.calls import call_lifted
from flattape.native.calls import call as native
from flattape.native.calls.nogil import is_self_contained
from flattape.native.twins.wrappers import wrapper_of
from flattape.tape.interrupts import raise_interrupt_behind
from flattape.transforms.batches.axes import Arguments
from flattape.transforms.core.user_code import Function
from flattape.transforms.gradient import may_bypass_python

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher

_TRIAL_SHARE = 16  # one lane in so many is timed
_THREADS_FROM, _SECONDS_PER_BYTE = 1e-3, 2e-9  # what threads and their copies must be worth


def in_compiled_code(function: Function, given: Arguments) -> list[object] | None:
    """Return the result of each lane, or None if compiled code cannot make this call."""
    args, kwargs = given.of_lane(given.mapped)
    is_mapped = [any(arg is array for array in given.mapped) for arg in args]
    is_also_shared = any(x is array for x in given.shared for array in given.mapped)
    if current_settings().debug_nans:  # compiled gradients do not check for NaNs
        return None
    if kwargs or sum(is_mapped) != len(given.mapped) or is_also_shared:
        return None
    source = function
    if recipe := recipe_of(function):
        is_gradient = hasattr(function, "_numba_type_") and native.is_compiled(recipe.f)
        if not is_gradient or not _are_differentiable(recipe, args):
            return None
        function, source = native.caller_of(function, len(args)), recipe.f
    names = [f"x{i}" for i in range(len(args))]
    lane = ", ".join(name + "[i]" * flag for name, flag in zip(names, is_mapped, strict=True))
    body = f"return [f({lane}) for i in range(n)]"
    loop = wrapper_of(function, ", ".join(["n", *names]), body, 0)
    if may_bypass_python(args) and threads.count() > 1 and all(map(_is_flat, args)):
        return _in_threads(loop, source, given.count, args, is_mapped)
    return call_lifted(loop, given.count, *args)


def _is_flat(arg: object) -> bool:
    """Say whether `arg` is a number, or an array whose slices and copies have its Numba type."""
    if type(arg) is np.ndarray:
        return arg.flags.c_contiguous
    return isinstance(arg, float | int | np.number)


def _in_threads(
    loop: "CPUDispatcher",
    source: "CPUDispatcher",
    count: int,
    args: tuple[Any, ...],
    is_mapped: list[bool],
) -> list[object]:
    """Run the lanes, on threads if a trial shows that they are slow enough and they cannot tell.

    They cannot tell if `source`, the user's function, draws nothing and changes nothing.
    """

    def parts(span: range) -> list[Any]:
        return [x[span.start : span.stop] if m else x for x, m in zip(args, is_mapped, strict=True)]

    def on_copies(span: range) -> list[object] | None:
        own = parts(span)
        copies = [x.copy() if type(x) is np.ndarray and x.flags.writeable else x for x in own]
        try:
            results = loop(len(span), *copies)
        except Exception as error:  # in turn, the first lane to fail does so after those before it
            raise_interrupt_behind(error)
            return None
        pairs = zip(copies, own, strict=True)
        return results if all(x is y or same_contents(x, y) for x, y in pairs) else None

    trial = range(1, 1 + count // _TRIAL_SHARE)
    if not trial:
        return loop(count, *args)
    results, start = loop(1, *args), time.perf_counter()  # the first may have to compile
    results += loop(len(trial), *parts(trial))
    seconds, rest = (time.perf_counter() - start) * _TRIAL_SHARE, range(trial.stop, count)
    size = sum(
        getattr(x, "nbytes", 0) * (1 if m else threads.count())
        for x, m in zip(args, is_mapped, strict=True)
    )
    if seconds > _THREADS_FROM + size * _SECONDS_PER_BYTE and is_self_contained(source):
        found: list[Any] = threads.each(on_copies, threads.spans(rest))
        if None not in found:
            return results + [result for some in found for result in some]
    return results + loop(len(rest), *parts(rest))


def _are_differentiable(recipe: Recipe, args: tuple[object, ...]) -> bool:
    """Say whether the arguments that a gradient's `argnums` chooses are all float64."""
    chosen = [
        args[i] for i in np.atleast_1d(recipe.options["argnums"]) if -len(args) <= i < len(args)
    ]
    return all(isinstance(x, float) or getattr(x, "dtype", None) == np.float64 for x in chosen)
