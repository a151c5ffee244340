"""Calls the twin of an `@njit` function from Python."""

import ctypes
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from numba import njit
from numba.core import ccallback, types
from numba.core.registry import CPUDispatcher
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
from flattape.native.twins.entry_points import EntryPoint, EntryPoints, Find
from flattape.native.twins.globals_audit import audit, audit_cfunc
from flattape.native.twins.twin import twins_of
from flattape.tape.recording import Recording

JITCLASS_MODULE = boxing.__name__
Dispatcher, DUFunc, GUFunc = CPUDispatcher, dufunc.DUFunc, gufunc.GUFunc
Stencil = StencilFunc


def is_compiled(function: object) -> bool:
    """Say whether this is an `@njit` function."""
    return isinstance(function, Dispatcher)


def method_behind(function: Callable[..., object], instance: object) -> CPUDispatcher | None:
    """Return the `@njit` function behind a method, or None unless `instance` is of a jitclass."""
    if not isinstance(instance, _box.Box):
        return None
    method = instance._numba_type_.jit_methods.get(function.__name__)
    return method.original() if hasattr(method, "original") else method  # see `copies`


@cache
def caller_of(callee: Any, count: int) -> CPUDispatcher:
    """Return an `@njit` function that only calls this ufunc, stencil, gradient or `@cfunc`."""
    is_c = isinstance(callee, ccallback.CFunc)
    if is_c:
        audit_cfunc(callee)
    function = forwarder(njit(callee._sig)(callee._pyfunc) if is_c else callee, count)
    function.__name__ = getattr(callee, "__name__", "a stencil")
    return njit(function)


def positional(
    function: CPUDispatcher, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> tuple[Any, ...]:
    """Return all the arguments of a call by position, with the defaults filled in."""
    bound = inspect.signature(function.py_func).bind(*args, **kwargs)
    bound.apply_defaults()
    return (*bound.args, *bound.kwargs.values())


def check_count(function: CPUDispatcher, count: int) -> None:
    """Raise Python's own `TypeError` if a function cannot take `count` positional arguments.

    A function with keyword-only parameters is not checked: Numba takes those by position too.
    """
    parameters = inspect.signature(function.py_func).parameters.values()
    if all(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters):
        inspect.Signature(list(parameters)).bind(*range(count))


def check_signatures(function: CPUDispatcher, positions: Sequence[int]) -> None:
    """Raise if a function's explicit signatures have no float64 at one of these positions.

    Such a signature would convert a promoted argument back, and drop its derivative.
    """
    for position in () if function._can_compile else positions:
        formal = [s.args[position] for s in function.nopython_signatures if position < len(s.args)]
        if formal and not any(map(holds_doubles, formal)):
            cause = f"The signature of {function.__name__} makes argument {position} {formal[0]}."
            fix = "Derivatives are taken in float64: add such a signature, or leave signatures out."
            raise InputTypeError(describe(cause, fix))


def record_call(
    function: CPUDispatcher,
    recording: Recording,
    args: tuple[object, ...],
    owners: Owners | None,
    goes_on: bool = False,
) -> Any:
    """Call the twin of `function` with words for arguments, and return the words that it returns.

    Afterwards no argument holds a handle, except that those in `owners` keep their owner's.
    """
    twins, levels = twins_of(function), recording.levels()
    key = (len(args), *_widths_of(levels))
    entry_points = twins.entry_points.get(key)
    if entry_points is None:
        check_count(function, len(args))
        find = partial(_find, function.__name__, partial(find_entry, twins, key[1:]))
        entry_points = twins.entry_points[key] = EntryPoints(1 + len(args), find)
    return run(function.__name__, entry_points, levels, args, owners, goes_on)


def _widths_of(levels: list[Recording]) -> tuple[int, ...]:
    """Return the levels' index widths, then `CHECKS_NANS` if the outermost checks for NaNs."""
    widths: tuple[int, ...] = ()
    for level in levels:
        widths += (level.settings.index_bytes,)
    return widths if type(level) is Recording else (*widths, CHECKS_NANS)


def record_kernel(kernel: CPUDispatcher, recording: Recording, *args: object) -> None:
    """Run the twin of one of our kernels, whose arguments are meant to keep their handles."""
    record_call(kernel, recording, args, None)


def _find(
    name: str,
    find: Find,
    entry_points: EntryPoints,
    numba_types: tuple[types.Type, ...],
    args: tuple[object, ...],
) -> EntryPoint:
    """Return what `find` returns, unless an argument is one that Numba cannot take."""
    for position, (numba_type, argument) in enumerate(zip(numba_types[1:], args[1:], strict=True)):
        if numba_type == types.pyobject:
            what = type(argument).__name__
            cause = f"Argument {position} of {name} is a {what} that Numba cannot take."
            fix = "Pass numbers, arrays, tuples, named tuples or Numba's typed containers."
            raise InputTypeError(describe(cause, fix))
    return find(entry_points, numba_types, args)


# Each function with its answer. Call sites point to the answer, and know the function by address.
_answers: list[tuple[object, "ctypes.Array[ctypes.c_int64]"]] = []


def first_class_twin(levels: list[Recording], question: Sequence[int]) -> int:
    """Answer a running twin that asks for the twin of a first-class function.

    The reply is the address of two integers: the question's last, and the twin's address or 0.
    """
    owner = function = ctypes.cast(question[0], ctypes.py_object).value
    signature, address = first_class.signatures[question[1]], 0
    if isinstance(function, ccallback.CFunc):
        function = caller_of(function, len(signature.args))
    if is_compiled(function):
        twin = twins_of(function).get(signature.args, _widths_of(levels))
        audit(twin)
        address = twin.address if twin.return_type == signature.return_type else 0
    answer = (ctypes.c_int64 * 2)(question[2], address)
    _answers.append((owner, answer))
    return ctypes.addressof(answer)
