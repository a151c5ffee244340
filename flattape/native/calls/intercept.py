"""Catches the call of an `@njit` function with traced arguments, from code that is not lifted.

Numba asks each argument for its class. A traced one then gives itself a type that no signature
matches, and lends the dispatcher a method that handles the miss, for that one call.
"""

import ctypes
import inspect
import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

from numba.core import dispatcher, types
from numba.core.registry import CPUDispatcher
from numba.extending import typeof_impl

from flattape.origins import is_ours, module_of_frame
from flattape.registry import Upcall

TYPEOF = typeof_impl.__code__  # it is this code that asks
TRACED = types.Opaque("traced value")
# This takes an `@njit` function and its arguments, of which some are traced.
call_compiled: Upcall[Callable[..., Any]] = Upcall("call_compiled")
_ASKING = dispatcher._DispatcherBase.typeof_pyval.__code__
_TYPING_FILES = (TYPEOF.co_filename, typeof_impl.__wrapped__.__code__.co_filename)
_waiting: WeakKeyDictionary[CPUDispatcher, set[int]] = WeakKeyDictionary()  # threads, about to miss
_Entry = tuple[tuple[types.Type, ...], Callable[..., object]]
# Keeps alive the entries that were added to a dispatcher, which holds no reference to them.
_inserted: WeakKeyDictionary[CPUDispatcher, list[_Entry]] = WeakKeyDictionary()


class _TypingMarker:
    """A traced value gives this as its class to a dispatcher, which then types it as `TRACED`."""


typeof_impl.register(_TypingMarker)(lambda value, context: TRACED)


def class_for_numba(usual: type) -> type:
    """Return the class to tell Numba's `typeof`, which has asked a traced value for it."""
    frame: FrameType | None = sys._getframe()
    while frame and (is_ours(module_of_frame(frame)) or frame.f_code.co_filename in _TYPING_FILES):
        frame = frame.f_back
    if frame is None or frame.f_code is not _ASKING:
        return usual
    function = frame.f_locals["self"]  # Numba gives the dispatcher to nothing that it calls
    if isinstance(function, CPUDispatcher):
        _waiting.setdefault(function, set()).add(get_ident())
        setattr(function, _method_of(function), partial(_on_miss, function))
    return _TypingMarker


def _method_of(function: CPUDispatcher) -> str:
    """Return the name of the method that Numba calls when no signature of `function` matches."""
    return "_compile_for_args" if function._can_compile else "_search_new_conversions"


def _take_back(function: CPUDispatcher) -> None:
    """Remove the method that was lent to a dispatcher, unless another thread still needs it."""
    waiting = _waiting.get(function, set())
    waiting.discard(get_ident())
    if not waiting:
        vars(function).pop(_method_of(function), None)


def _on_miss(function: CPUDispatcher, *args: object) -> object:
    """Handle a dispatcher's miss by having it record the call. Other threads get Numba's way."""
    if get_ident() not in _waiting.get(function, ()):
        return getattr(type(function), _method_of(function))(function, *args)
    record = partial(_record, ref(function))
    if not function._can_compile:  # such a miss can only add an entry, and look again
        numba_types = tuple(map(function.typeof_pyval, args))
        record = _as_builtin(record)
        _inserted.setdefault(function, []).append((numba_types, record))
        function._insert([numba_type._code for numba_type in numba_types], record, False)
        return True
    return record


def _record(reference: Callable[[], CPUDispatcher], *args: Any) -> object:
    """Record a call that a dispatcher has missed, with the arguments as the user gave them.

    Numba has filled in the defaults, and gathered any `*args` into one tuple.
    """
    function = reference()
    _take_back(function)
    given = [x.value if type(x) is dispatcher.OmittedArg else x for x in args]
    while given and type(args[len(given) - 1]) is dispatcher.OmittedArg:
        given.pop()
    if function.py_func.__code__.co_flags & inspect.CO_VARARGS:
        given += given.pop()
    return call_compiled.call(function, *given)


class _MethodDefinition(ctypes.Structure):
    """Mirrors CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_CALL = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
_WITH_KEYWORDS = _MethodDefinition(b"record", _CALL, 3, None)
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def _as_builtin(function: Callable[..., object]) -> Any:
    """Wrap a callable as a built-in function, as the entries of Numba's dispatcher must be."""
    return _new_builtin(ctypes.addressof(_WITH_KEYWORDS), function, None)
