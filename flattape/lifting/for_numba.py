"""Calls of `@njit` functions, and of the methods of jitclasses."""

from functools import partial
from typing import Any

from flattape.eager import compiled
from flattape.eager.borrowed import loans
from flattape.lifting.calls import BY_KIND, BY_MODULE, callee, on_views_unchecked
from flattape.lifting.foreign import guarded
from flattape.lifting.views import carries_traced
from flattape.native import call as native
from flattape.native.containers import is_container
from flattape.tape.recording import running

__tracebackhide__ = True


def _for_compiled(function: Any, args: tuple[Any, ...]) -> Any:
    if carries_traced(args):
        return partial(on_views_unchecked, compiled.call_compiled, function)
    recording = running.get()
    if loans and recording and any(map(is_container, args)):  # one may hold a borrowed array
        return partial(_on_recording, recording, function)
    return guarded(function, args)


def _on_recording(recording: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return compiled.call_on(recording, function, native.positional(function, args, kwargs))


def _for_method(function: Any, args: tuple[Any, ...]) -> Any:
    """A jitclass's method is a Python function around a compiled one."""
    method = native.method_behind(function, args[0]) if args else None
    return method and callee(method, *args)


BY_KIND[native.Dispatcher] = _for_compiled
BY_MODULE[native.JITCLASS_MODULE] = _for_method
