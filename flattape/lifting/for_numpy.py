"""NumPy's functions, as lifted code calls them.

NumPy hands a call to us only if it sees a traced value among certain arguments. It does not look
in lists, or see that a plain array is borrowed, and it never hands over `np.array` and its kin.
"""

from functools import partial
from typing import Any

import numpy as np

from flattape.eager.array import Array
from flattape.eager.borrowed import borrower, loans
from flattape.eager.dispatch import NO_RULE, RULES, dispatch
from flattape.eager.operands import (
    array_behind,
    as_real,
)
from flattape.eager.traced import Traced
from flattape.eager.var import Var
from flattape.lifting.calls import (
    BY_KIND,
    call,
    on_traced_views,
    python_method,
)
from flattape.lifting.for_builtins import BY_OWNER
from flattape.lifting.foreign import guarded
from flattape.lifting.hooks import HOOKS, OPERANDS
from flattape.lifting.items import get_item, iterable, set_item
from flattape.lifting.origins import Origin, origin_of
from flattape.lifting.reach import hides_handles, needs_lifting
from flattape.lifting.views import carries_traced

_OF_SEQUENCES = (
    "block column_stack concatenate dstack hstack lexsort multi_dot select stack vstack histogramdd"
)
_TAKE_SEQUENCES = frozenset(_OF_SEQUENCES.split())
__tracebackhide__ = True


def _as_array(argument: Any) -> Any:
    if type(argument) in (Var, Array) or not carries_traced([argument]):
        return argument
    return as_real(argument)


def _call_ufunc(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(_as_array, args), **kwargs)


def _for_ufunc(function: Any, args: tuple[Any, ...]) -> Any:
    for argument in args:
        kind = type(argument)
        if kind not in OPERANDS.types or (kind is np.ndarray and argument.dtype.hasobject):
            break
    else:
        return function
    if carries_traced(args):
        if getattr(function, "types", [""])[0].endswith("->O") and function.ntypes == 1:
            return partial(on_traced_views, partial(_call_on_objects, function))
        return partial(on_traced_views, partial(_call_ufunc, function))
    return for_objects(function, args)


def _call_on_objects(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A ufunc from `np.frompyfunc`."""
    return function(*[x.astype(object) if isinstance(x, Traced) else x for x in args], **kwargs)


def for_objects(function: Any, args: tuple[Any, ...]) -> Any:
    """The user's containers may take the call over, or turn into traced arrays."""
    for argument in args:
        for name in ("__array_ufunc__", "__array_function__", "__array__"):
            method = python_method(type(argument), name)
            if method and origin_of(method) is Origin.USER:
                if name == "__array__":
                    return partial(_call_converted, function)
                if name == "__array_ufunc__" and not isinstance(function, type(np.sum)):
                    ufunc = getattr(function, "__self__", function)
                    how = "__call__" if ufunc is function else function.__name__
                    return partial(call, method, argument, ufunc, how)
    return guarded(function, args)


def _converted(value: Any) -> Any:
    method = python_method(type(value), "__array__")
    return call(method, value) if method and origin_of(method) is Origin.USER else value


def _call_converted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call(function, *map(_converted, args), **{k: _converted(x) for k, x in kwargs.items()})


def _call_overridable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and function.__name__ not in _TAKE_SEQUENCES:
        args = (_as_array(args[0]), *args[1:])
    for argument in args:
        if type(argument) in array_behind and hasattr(argument, "__array_function__"):
            return argument.__array_function__(function, (), args, kwargs)
    return dispatch(function, args, kwargs)


def _for_overridable(function: Any, args: tuple[Any, ...]) -> Any:
    if carries_traced(args):
        if not loans and type(args[0]) is Array and OPERANDS.types.issuperset(map(type, args)):
            return function
        return partial(on_traced_views, partial(_call_overridable, function))
    if OPERANDS.types.issuperset(map(type, args)):
        return function
    if function.__name__ in ("apply_along_axis", "apply_over_axes", "piecewise", "pad"):
        if needs_lifting(function, args):  # it has a callback
            return partial(RULES[NO_RULE], function)
        return function
    return for_objects(function, args)


BY_KIND.update({np.ufunc: _for_ufunc, type(np.sum): _for_overridable})
BY_OWNER[np.ufunc] = _for_ufunc


# Methods of plain arrays

_OF_SHAPE_ALONE = {"__len__", "setflags", "__array_namespace__", "__sizeof__"}


def _call_method(array: np.ndarray, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "fill":
        return set_item(*args, array, ...)
    if name == "__setitem__":
        return set_item(args[1], array, args[0])
    if name == "__getitem__":
        return get_item(array, *args)
    if name == "__iter__":
        return iter(iterable(array))
    if name == "__array__":
        return call(np.asarray, array, *args, **kwargs)
    if name.strip("_") in HOOKS:
        return HOOKS[name.strip("_")](array, *args)
    if array.dtype.kind == "O":
        if name != "astype":
            return getattr(array, name)(*args, **kwargs)
        return call(np.array, array, args[0] if args else kwargs["dtype"])
    if borrower(array):
        return on_traced_views(lambda x, *a, **k: getattr(x, name)(*a, **k), array, *args, **kwargs)
    return on_traced_views(getattr(Traced, name, getattr(np.ndarray, name)), array, *args, **kwargs)


def _for_array_method(method: Any, args: tuple[Any, ...]) -> Any:
    array, name = method.__self__, method.__name__
    if name in _OF_SHAPE_ALONE:
        return method
    if name == "__iter__" or carries_traced((array, *args)):
        return partial(_call_method, array, name)
    return method if not hides_handles(array, args) else guarded(method, args)


BY_OWNER[np.ndarray] = _for_array_method
