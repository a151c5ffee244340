"""Sends each of NumPy's and SciPy's calls on symbols to its rule, or makes it an opaque step."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flattape.replay.refusal import Unreplayable
from flattape.replay.rules import indexing
from flattape.replay.rules.moves import ALIASING
from flattape.replay.rules.opaque_calls import call_opaque
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import RULES, Args, Function, Kwargs
from flattape.replay.symbols.tensor import Tensor

_DEFAULTS = {"out": None, "dtype": None, "where": True}


def dispatch(function: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Return the symbols for a call's results. A call on constants alone needs no rule."""
    if type(function) is np.ufunc:
        if len(args) > function.nin:
            args, kwargs = args[: function.nin], kwargs | {"out": args[function.nin :]}
    elif type(getattr(function, "__self__", None)) is np.ufunc and function.__name__ == "at":
        return indexing.at(function.__self__, *args)
    if kwargs:
        kwargs = {name: x for name, x in kwargs.items() if _DEFAULTS.get(name, kwargs) is not x}
        if "out" in kwargs:
            return _into(kwargs.pop("out"), function, args, kwargs)
    found = RULES.get(function)
    if found is not None and (_varies(args) or function in ALIASING or _varies(kwargs.values())):
        result = found(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return call_opaque(function, args, kwargs)


def _varies(values: Iterable[Any]) -> bool:
    """Say whether any of the values, or of their lists and tuples, holds a symbol that varies."""
    for value in values:
        cls = type(value)
        if cls is Scalar or (cls is Tensor and not value.is_constant()):
            return True
        if issubclass(cls, list | tuple) and _varies(value):
            return True
    return False


def _into(out: object, function: Function, args: Args, kwargs: dict[str, Any]) -> Any:
    """Make a call without its `out` argument, and then store the result there."""
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if out is None:
        return dispatch(function, args, kwargs)
    if type(out) is not Tensor:
        raise Unreplayable("It passes an out argument that is not one array.")
    mask = kwargs.pop("where", True) if type(function) is np.ufunc else True
    result = dispatch(function, args, kwargs)
    fits = np.ndim(result) <= out.ndim if type(function) is np.ufunc else result.shape == out.shape
    if not fits or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise ValueError("The result does not fit out.")
    out[...] = result if mask is True else np.where(mask, result, out)
    return out
