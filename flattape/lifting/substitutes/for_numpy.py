"""Chooses for calls of NumPy's functions and ufuncs.

NumPy hands a call to us only if it sees a traced value among certain arguments. It does not look
in lists, or see that a plain array is borrowed, and it never hands over `np.array` and its kin.
"""

from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import loans
from flattape.eager.values.dispatch import NO_RULE, RULES, dispatch
from flattape.eager.values.labelled import Labelled, labelled_like
from flattape.eager.values.operands import as_real
from flattape.eager.values.traced import Traced, has_labels
from flattape.eager.values.var import Var
from flattape.introspect.search import are_plain_data, needs_lifting
from flattape.lifting.bytecode.tables import OPERANDS, SCALARS, Arguments, Callee
from flattape.lifting.hooks.calls import (
    BY_TYPE,
    call,
    on_traced_views,
    on_views_unchecked,
    python_method,
)
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import carries_traced, is_plain_array, traced_views
from flattape.lifting.substitutes.for_methods import BY_OWNER, BoundMethod
from flattape.origins import Origin, origin_of

_OF_SEQUENCES = (
    "block column_stack concatenate dstack hstack lexsort multi_dot select stack vstack histogramdd"
)
_TAKE_SEQUENCES = frozenset(_OF_SEQUENCES.split())
_LIKE = "eye fromfunction full genfromtxt identity loadtxt ones require tri"
_ONLY_FOR_LIKE = frozenset(_LIKE.split())  # NumPy's inner versions, which take `like` first
_MAKE_LIKE = frozenset({np.empty_like, np.full_like, np.ones_like, np.zeros_like})
_OVERRIDABLE = type(np.sum)
_TRACED = frozenset({*SCALARS.types, Array})  # NumPy hands calls with these over by itself
__tracebackhide__ = True


def _as_array(argument: object) -> object:
    if type(argument) in (Var, Array, Labelled) or not carries_traced([argument]):
        return argument
    return as_real(argument)


def _call_ufunc(function: Callee, /, *args: object, **kwargs: object) -> Any:
    if not args:
        args = (kwargs.pop("array"),)
    if kwargs.get("out") is ...:  # asks for an array, where NumPy would give a scalar
        return _call_ufunc(function, *args, **kwargs | {"out": None})[...]
    return function(*map(_as_array, args), **kwargs)


def _for_ufunc(function: "np.ufunc | BoundMethod[np.ufunc]", args: Arguments) -> Callee:
    if function in RULES and (_TRACED.issuperset(map(type, args)) or are_plain_data(args)):
        return function
    if carries_traced(args) and not any(
        _special(x, "__array__") or _special(x, "__array_ufunc__") for x in args
    ):
        if function.__name__.endswith("(vectorized)"):
            return partial(on_traced_views, partial(_call_on_objects, function))
        return partial(on_traced_views, partial(_call_ufunc, function))
    return for_objects(function, args)


def _call_on_objects(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Call a ufunc from `np.frompyfunc`, with traced values as arrays of objects."""
    return function(*[x.astype(object) if isinstance(x, Traced) else x for x in args], **kwargs)


def _special(value: object, name: str) -> FunctionType | None:
    """Return a container's special method if it can be lifted. Those of ndarrays are left alone."""
    method = python_method(type(value), name)
    is_liftable = method and origin_of(method) is not Origin.SEALED and not is_plain_array(value)
    return method if is_liftable else None


def for_objects(function: Callee, args: Arguments) -> Callee:
    """Choose for a call whose arguments may take it over in Python, or turn into traced arrays."""
    protocol = "__array_function__" if type(function) is _OVERRIDABLE else "__array_ufunc__"
    is_ufunc = type(getattr(function, "__self__", function)) is np.ufunc
    takes_over = (is_ufunc or type(function) is _OVERRIDABLE) and _owner(args, protocol)
    if (takes_over or any(_special(x, "__array__") for x in args)) and needs_lifting(
        function, args
    ):
        if takes_over:
            return partial(_hand_over, function, takes_over[0], protocol)
        return partial(_call_converted, function)
    return handle_checked(function, args)


def _owner(args: Iterable[Any], protocol: str) -> list[object]:
    """Return the arguments and the items of lists that have `protocol` in Python, one of a type."""
    items: list[object] = []
    for arg in args:
        if type(arg) not in (list, tuple):
            items.append(arg)
        elif not _TRACED.issuperset(map(type, arg)):
            items += dict(zip(map(type, arg), arg, strict=True)).values()
    return [x for x in items if _special(x, protocol)]


def _hand_over(
    function: Callee, owner: Any, protocol: str, /, *args: object, **kwargs: object
) -> object:
    """Call `owner`'s override of a NumPy function as NumPy would, but lifted."""
    if protocol == "__array_function__":
        result = call(owner.__array_function__, function, (type(owner),), args, kwargs)
    else:
        ufunc = getattr(function, "__self__", function)
        method = "__call__" if ufunc is function else function.__name__
        if kwargs.get("out") is not None and type(kwargs["out"]) is not tuple:
            kwargs["out"] = (kwargs["out"],)
        result = call(owner.__array_ufunc__, ufunc, method, *args, **kwargs)
    return handle_checked(function, args)(*args, **kwargs) if result is NotImplemented else result


def _converted(value: object) -> object:
    method = _special(value, "__array__")
    return call(method, value) if method else value


def _call_converted(function: Callee, /, *args: object, **kwargs: object) -> object:
    return call(function, *map(_converted, args), **{k: _converted(x) for k, x in kwargs.items()})


def _call_overridable(function: Callee, /, *args: Any, **kwargs: object) -> Any:
    """Send a call to its rule, although NumPy itself might not see the traced values in it."""
    if function is np.clip and args and has_labels(args[0]):  # NumPy leaves it to pandas
        return labelled_like(args[0], [args, list(kwargs.values())]).clip(*args[1:], **kwargs)
    if args and function.__name__ not in _TAKE_SEQUENCES:
        args = (_as_array(args[0]), *args[1:])
    return dispatch(function, args, kwargs)


def _make_like(function: Callee, /, *args: object, **kwargs: object) -> object:
    """Call `np.zeros_like` or its kin. A blank result is plain, to be kept as a workspace."""
    array = _call_overridable(function, *traced_views(args), **traced_views(kwargs))
    is_blank = type(array) is Array and (function is not np.full_like or not array.is_active())
    return array.words if is_blank else array


def _for_overridable(function: Callee, args: Arguments) -> Callee:
    """Choose for a function that NumPy dispatches by `__array_function__`."""
    if are_plain_data(args):
        return function
    if function in _MAKE_LIKE and carries_traced(args):
        return partial(_make_like, function)
    if OPERANDS.types.issuperset(map(type, args)):
        if not loans and (not args or type(args[0]) is Array or not carries_traced(args)):
            return function
    elif _owner(args, "__array_function__") or (
        function in RULES and any(_special(x, "__array__") for x in args)
    ):
        return for_objects(function, args)
    if function.__name__ in _ONLY_FOR_LIKE:
        return function
    if args and type(args[0]) is Labelled:
        return partial(on_traced_views, function)
    if carries_traced(args):
        return partial(
            on_traced_views if function in RULES else on_views_unchecked,
            partial(_call_overridable, function),
        )
    if function not in RULES or function is np.pad:  # an argument may be a callback
        return partial(RULES[NO_RULE], function) if needs_lifting(function, args) else function
    return handle_checked(function, args)


BY_TYPE[np.ufunc], BY_TYPE[_OVERRIDABLE] = _for_ufunc, _for_overridable
BY_OWNER[np.ufunc] = _for_ufunc
