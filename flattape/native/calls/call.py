"""Calling the twin of an `@njit` function from Python."""

import ctypes
import inspect
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from numba import njit
from numba.core import ccallback, registry, types
from numba.experimental.jitclass import _box, boxing
from numba.np.ufunc import dufunc, gufunc
from numba.stencils.stencil import StencilFunc

from flattape.errors import InputTypeError, describe
from flattape.native.calls.recording_entry import find_entry
from flattape.native.calls.run import Owners, run
from flattape.native.frontend import first_class
from flattape.native.llvm.convention import forwarder
from flattape.native.llvm.markers import CHECKS_NANS
from flattape.native.runtime.word_locations import holds_doubles
from flattape.native.twins.entry_points import EntryPoints
from flattape.native.twins.globals_audit import Audit
from flattape.native.twins.twin import twins_of
from flattape.tape.recording import Recording

JITCLASS_MODULE = boxing.__name__
Dispatcher, DUFunc, GUFunc = registry.CPUDispatcher, dufunc.DUFunc, gufunc.GUFunc
Stencil = StencilFunc


def is_compiled(function: Any) -> bool:
    return isinstance(function, Dispatcher)


def method_behind(function: Any, instance: Any) -> Any:
    """The `@njit` function of a jitclass's method, or None."""
    if not isinstance(instance, _box.Box):
        return None
    method = instance._numba_type_.jit_methods.get(function.__name__)
    return method.original() if hasattr(method, "original") else method  # see `copies`


@cache
def caller_of(callee: Any, count: int) -> Any:
    """An `@njit` function that only calls this ufunc, stencil, gradient or `@cfunc`."""
    is_c = isinstance(callee, ccallback.CFunc)
    function = forwarder(njit(callee._sig)(callee._pyfunc) if is_c else callee, count)
    function.__name__ = getattr(callee, "__name__", "a stencil")
    return njit(function)


def positional(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = inspect.signature(function.py_func).bind(*args, **kwargs)
    bound.apply_defaults()
    return (*bound.args, *bound.kwargs.values())


def check_count(function: Any, count: int) -> None:
    """Raise Python's own error. Numba takes keyword-only arguments by position too."""
    parameters = inspect.signature(function.py_func).parameters.values()
    if all(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters):
        inspect.Signature(list(parameters)).bind(*range(count))


def check_signatures(function: Any, positions: Sequence[int]) -> None:
    """An explicit signature could convert a promoted argument back, dropping its derivative."""
    for position in () if function._can_compile else positions:
        formal = [s.args[position] for s in function.nopython_signatures if position < len(s.args)]
        if formal and not any(map(holds_doubles, formal)):
            cause = f"The signature of {function.__name__} makes argument {position} {formal[0]}."
            fix = "Derivatives are taken in float64: add such a signature, or leave signatures out."
            raise InputTypeError(describe(cause, fix))


def record_call(
    function: Any,
    recording: Recording,
    args: tuple[Any, ...],
    owners: Owners | None,
    goes_on: bool = False,
) -> Any:
    """Call the twin of `function` with words for arguments, and return the words that it returns.

    Afterwards no argument holds a handle, except that those in `owners` keep their owner's.
    """
    twins, levels = twins_of(function), recording.levels()
    key = (len(args), *_widths_of(levels))
    doors = twins.doors.get(key)
    if doors is None:
        check_count(function, len(args))
        find = partial(_find, function.__name__, partial(find_entry, twins, key[1:]))
        doors = twins.doors[key] = EntryPoints(1 + len(args), find)
    return run(function.__name__, doors, levels, args, owners, goes_on)


def _widths_of(levels: list[Recording]) -> tuple[int, ...]:
    widths: tuple[int, ...] = ()
    for level in levels:
        widths += (level.settings.index_bytes,)
    return widths if type(level) is Recording else (*widths, CHECKS_NANS)


def record_kernel(kernel: Any, recording: Recording, *args: Any) -> None:
    """Run the twin of one of our kernels, whose arguments are meant to keep their handles."""
    record_call(kernel, recording, args, None)


def _find(name: str, find: Any, doors: EntryPoints, kinds: Any, args: Any) -> Any:
    for position, (kind, argument) in enumerate(zip(kinds[1:], args[1:], strict=True)):
        if kind == types.pyobject:
            what = type(argument).__name__
            cause = f"Argument {position} of {name} is a {what} that Numba cannot take."
            fix = "Pass numbers, arrays, tuples, named tuples or Numba's typed containers."
            raise InputTypeError(describe(cause, fix))
    return find(doors, kinds, args)


_answers: list[Any] = []  # call sites point to these, and know a function by its address


def first_class_twin(levels: list[Recording], question: Sequence[int]) -> int:
    owner = function = ctypes.cast(question[0], ctypes.py_object).value
    signature, address = first_class.signatures[question[1]], 0
    if isinstance(function, ccallback.CFunc):
        function = caller_of(function, len(signature.args))
    if is_compiled(function):
        twin = twins_of(function).get(signature.args, _widths_of(levels))
        Audit(twin)
        address = twin.address if twin.return_type == signature.return_type else 0
    answer = (ctypes.c_int64 * 2)(question[2], address)
    _answers.append((owner, answer))
    return ctypes.addressof(answer)
