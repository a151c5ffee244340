"""Tells apart the sorts of object that a traced function can meet."""

import argparse
import random
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import optree

from flattape.introspect.recipes import recipes
from flattape.origins import Origin, origin_of, origin_of_module, package_of
from flattape.replay.symbols.forms import NUMBERS

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ATOMS = NUMBERS | {
    *(NoneType, str, bytes, complex, range, type(...), type(NotImplemented)),
    *(np.str_, np.complex128, optree.PyTreeSpec),
}
_COMPILED_FUNCTIONS = (np.ufunc, type(np.sum))
_IS_HEAP, _IS_IMMUTABLE = 1 << 9, 1 << 8


def is_atom(value: object) -> bool:
    """Say whether a value cannot change, and equality says all about it."""
    return type(value) in ATOMS or issubclass(type(value), np.dtype)


def is_from_numpy_or_scipy(value: object) -> bool:
    return package_of(value) in ("numpy", "scipy")


def is_library_function(value: Any) -> bool:
    """Say whether a value is code with no data of the user's in or behind it. Classes count."""
    cls = type(value)
    if cls is FunctionType:
        is_closed = "<locals>" not in value.__qualname__ and value not in recipes
        return is_closed and origin_of(value) in (Origin.FAMILIAR, Origin.SEALED, Origin.OURS)
    if cls is BuiltinFunctionType:
        owner = type(value.__self__)
        return owner in (NoneType, ModuleType, np.ufunc, type) or "pybind11" in owner.__name__
    if issubclass(cls, type):
        return origin_of_module(value.__module__) not in (Origin.USER, Origin.LIBRARY)
    return cls in _COMPILED_FUNCTIONS and not value.__name__.endswith("(vectorized)")


def is_python_object(cls: type) -> bool:
    """Say whether a class keeps all its state in attributes, which only lifted code will read."""
    if cls in (SimpleNamespace, argparse.Namespace, object):
        return True
    if cls.__flags__ & (_IS_HEAP | _IS_IMMUTABLE) != _IS_HEAP:
        return False
    makers = [vars(x).get("__new__") for x in cls.__mro__ if x not in (object, SimpleNamespace)]
    is_sealed = origin_of_module(cls.__module__) is Origin.SEALED
    return not is_sealed and BuiltinFunctionType not in map(type, makers)
