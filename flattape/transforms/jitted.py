"""Defines `jit`, and the base class that its functions share with those of `vmap`."""

import functools
from typing import Any

import numpy as np

from flattape.config import current_settings
from flattape.device import device_named, is_cupy_loaded, warn_once
from flattape.eager.values.borrowed import loans
from flattape.errors import ArgumentError, describe, name_of
from flattape.introspect.recipes import Recipe, recipe_of, recipes
from flattape.lifting.bytecode.tables import tracer
from flattape.lifting.hooks.calls import call, call_lifted
from flattape.native.calls import call as native
from flattape.replay.cache import NO_RESULT, PlanCache
from flattape.replay.capture.tracing import Enter
from flattape.replay.plans.compiler import BATCHING, Options
from flattape.replay.plans.tied_calls import Tie
from flattape.tape.recording import running
from flattape.transforms.batches.host_copies import on_host
from flattape.transforms.core.user_code import Function, check_callable, code_of
from flattape.transforms.transformed import MadeByRecipe

_QUIET = frozenset({"ignore", "warn"})  # the modes of `np.errstate` that a plan may pass over


def jit(
    f: Function, *, optimize: bool = True, batching: str = "auto", device: str | None = None
) -> Function:
    """Return a function that traces `f` at its first call, and replays the trace after that.

    A replay equals the plain call. `optimize=False` turns the passes off. `batching` is "auto",
    "agenda", "depth", "timed" or "off". `device` is "cpu" or "cuda"; None leaves that to `config`
    and to the arrays.
    """
    check_callable("jit", f)
    if not isinstance(batching, str) or batching not in BATCHING:
        fix = f"Pass one of {', '.join(map(repr, BATCHING))}."
        raise ArgumentError(describe(f"batching cannot be {batching!r}.", fix))
    if optimize is not True and optimize is not False:
        raise ArgumentError(describe(f"optimize cannot be {optimize!r}.", "Pass True or False."))
    device_named(device)
    if type(f) is Jitted:
        device, f = device or f.options.device, f.function
    elif isinstance(f, Replayed) and device == "cuda":  # a vmap, whose lanes can have threads
        transform, inner, options = recipes[f]
        return transform(jit(inner, optimize=optimize, batching=batching, device=device), **options)
    return Jitted(f, Options(optimize, batching, device))


def innermost_function(function: Function) -> Function:
    """Return the user's function behind any transforms."""
    recipe = recipe_of(function)
    return innermost_function(recipe.f) if recipe else function


def is_compiled_within(function: Function) -> bool:
    """Say whether the user's function behind any transforms is `@njit`."""
    return native.is_compiled(innermost_function(function))


def can_replay() -> bool:
    """Say whether a plan may stand in for a call now.

    Plans neither check for NaNs nor act on float errors; and while an array is borrowed, any array
    may hold traced values.
    """
    checks_nans = current_settings().debug_nans or not _QUIET.issuperset(np.geterr().values())
    return not (checks_nans or (loans and running.get()))


class Replayed(MadeByRecipe):
    """The base of `jit`'s and `vmap`'s functions, which keep plans for the user's `function`."""

    def __init__(self, function: Function, name: str, enter: Enter, options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options
        inner = innermost_function(function)
        code = code_of(inner) or code_of(type(inner).__call__)
        home = code and (code.co_filename, code.co_firstlineno)
        self.cache = PlanCache(function, enter, f"{name}({name_of(function)})", home, options)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        raise NotImplementedError

    def afresh(self, function: Function, /, *args: object, **kwargs: object) -> Any:
        """Make the plain call on the host in place of a replay, and give any warnings due."""
        try:
            result, had_device_arrays = on_host(function, args, kwargs)
        except Exception as error:
            self.cache.forgive()
            if isinstance(error, TypeError) and self._wants_gpu():
                error.add_note("This call had no plan, and ran on the CPU. See docs/gpu.md.")
            raise
        self.cache.warn()
        if had_device_arrays or self._wants_gpu():
            self._warn_of_cpu()
        return result

    def at_tie(self, tie: Tie, function: Function, /, *args: object, **kwargs: object) -> Any:
        """Make the plain call, which mends what the tie has spoilt, or finds it harmless."""
        with tie.learning():
            result = on_host(function, args, kwargs)[0]
        self.cache.warn()
        return result

    def _wants_gpu(self) -> bool:
        names = [self.options.device, *(path.captured.device for path in self.cache.paths)]
        return "cuda" in names or (names[0] is None and current_settings().device is not None)

    def _warn_of_cpu(self) -> None:
        name = name_of(innermost_function(self.function))
        if is_compiled_within(self.function):
            cause = f"{name} has run on the CPU, for which Numba compiled it."
            warn_once(cause, f"For the GPU, pass its Python source: {name}.py_func.")
        else:
            cause = f"{name} has run on the CPU, for a call or for lanes that have no plan."
            steps = [x for path in self.cache.paths for x in path.program.graph.calls().values()]
            cause += f" Its call of {steps[0].name} is an opaque step." if steps else ""
            warn_once(cause, "The results are right. See docs/gpu.md for what stays on the CPU.")


class Jitted(Replayed):
    """A function that `jit` has made."""

    def __init__(self, function: Function, options: Options) -> None:
        super().__init__(function, "jit", _enter, options)
        recipes[self] = Recipe(jit, function, options._asdict())
        self._is_compiled = is_compiled_within(function)

    def around(self, function: Function) -> "Jitted":
        """Jit another function with the options of this one."""
        return Jitted(function, self.options)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if tracer.get() is not None:
            return call(self, *args, **kwargs)
        if self._is_compiled or not can_replay():
            if is_cupy_loaded():
                return self.afresh(self.function, *args, **kwargs)
            return call_lifted(self.function, *args, **kwargs)
        result = self.cache.call(args, kwargs)[0]
        if type(result) is Tie:
            return self.at_tie(result, self.function, *args, **kwargs)
        return self.afresh(self.function, *args, **kwargs) if result is NO_RESULT else result


def _enter(function: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return call(function, *args, **kwargs)
