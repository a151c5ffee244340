"""Reads and writes attributes for traced code, with guards on those of objects from outside."""

import logging
import math
from enum import Enum
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.lifting.bytecode.tables import Types
from flattape.lifting.hooks import attributes
from flattape.lifting.hooks.calls import call, lookup, python_method
from flattape.origins import Origin, origin_of_module, package_of
from flattape.replay.outside import reads
from flattape.replay.outside.outside import Write
from flattape.replay.outside.reads import MISSING
from flattape.replay.outside.shadows import Foreign
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.rules.opaque_calls import as_constants
from flattape.replay.symbols.classify import is_from_numpy_or_scipy, is_library_function
from flattape.replay.symbols.deferred import Deferred
from flattape.replay.symbols.forms import form_of
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Args, Kwargs
from flattape.replay.symbols.tensor import Tensor

if TYPE_CHECKING:
    import pandas as pd

    from flattape.replay.capture.tracing import Tracing

_FIXED_IN_NUMPY = {float, type, np.ufunc, type(np.sum), type(math.exp), type(None), ModuleType}
_OF_TABLES = ("values", "shape", "size", "ndim", "dtype")
__tracebackhide__ = True


def get_attribute(tracing: "Tracing", owner: Any, name: str) -> object:
    """Return what traced code gets for `owner.name`, and guard it if it could change."""
    cls, outside = type(owner), tracing.outside
    if owner is np or owner is math:
        if type(value := getattr(owner, name)) in _FIXED_IN_NUMPY:
            return value
    elif cls is Tensor or cls is Scalar:
        if not hasattr(owner.__class__, name):
            raise AttributeError(name)
        if lookup(cls, name) is None:
            raise Unreplayable(f"It uses .{name} of a traced value.")
        return getattr(owner, name)
    if cls is Foreign:
        return _of_table(owner, name)
    if cls is super:
        return _through_super(tracing, owner, name)
    if cls is Deferred:
        return owner.attribute(name)
    if isinstance(owner, Enum) and name in ("name", "value"):
        return outside.adopt(getattr(owner, name))
    if (write := outside.stored.get((id(owner), name))) is not None:
        return write.value
    if cls is ModuleType or issubclass(cls, type):
        return _of_namespace(tracing, owner, name)
    if cls.__module__ in ("builtins", "collections", "itertools") and not callable(owner):
        return getattr(owner, name)
    if python_method(cls, "__getattribute__"):
        raise Unreplayable(f"It uses a {cls.__name__}, which has a __getattribute__.")
    tracing.outside.guard_class(cls)
    found = lookup(cls, name)
    if attributes.runs_code(found, "__get__"):
        has_own = name in getattr(owner, "__dict__", ()) and not lookup(type(found), "__set__")
        if not has_own:
            return _of_library_object(tracing, owner, attributes.get_without_override(owner, name))
    if outside.knows(owner) and not isinstance(owner, tuple):
        value = outside.read(reads.own_attribute, outside.register_of(owner), name)
    elif found is None or name in getattr(owner, "__dict__", ()) or lookup(type(found), "__get__"):
        value = _of_library_object(tracing, owner, reads.own_attribute(owner, name))
    else:
        value = _of_namespace(tracing, cls, name)
    if value is not MISSING:
        return value
    if method := python_method(cls, "__getattr__"):
        return call(method, owner, name)
    raise AttributeError(name)


def _of_library_object(tracing: "Tracing", owner: object, value: object) -> object:
    """Freeze an array that an object of NumPy's or SciPy's holds, which a write would not reach."""
    if type(value) is np.ndarray and form_of(value) and is_from_numpy_or_scipy(type(owner)):
        value = as_constants(tracing.trace, value.copy())
    if type(value) is Tensor and is_from_numpy_or_scipy(type(owner)):
        value.memory.is_frozen = True
    return value


def _through_super(tracing: "Tracing", proxy: Any, name: str) -> object:
    """Read an attribute through `super()`, with guards on the classes that it searches."""
    order = getattr(proxy.__self_class__, "__mro__", ())
    tracing.outside.guard_class(proxy.__self_class__ or object)
    for base in order[order.index(proxy.__thisclass__) + 1 :] if order else ():
        if name in vars(base):
            if lookup(type(vars(base)[name]), "__get__") is None and name != "__new__":
                return _of_namespace(tracing, base, name)
            break
    return attributes.get_attribute(proxy, Types(name=name))


def _of_namespace(tracing: "Tracing", owner: ModuleType | type, name: str) -> object:
    """Read an attribute of a module or a class, with a guard unless it is a library's code."""
    outside = tracing.outside
    is_module = type(owner) is ModuleType
    if origin_of_module(owner.__name__ if is_module else owner.__module__) is not Origin.USER:
        value = getattr(owner, name)
        if (
            is_library_function(value)
            or type(value) is ModuleType
            or package_of(owner) == "builtins"
        ):
            return value
    if is_module and name in vars(owner):
        return outside.namespace(vars(owner))[name]
    if is_library_function(owner):
        return outside.adopt(getattr(owner, name))
    value = outside.read(_attribute_or_missing, outside.register_of(owner), name)
    if value is MISSING:
        raise AttributeError(name)
    return value


def _attribute_or_missing(owner: object, name: str) -> object:
    return getattr(owner, name, MISSING)


def _of_table(table: Foreign, name: str) -> object:
    """Read an attribute of a `Foreign`: a way from pandas to an array, or a silent logger's method.

    A replay reads it again. Any other is refused.
    """
    if issubclass(table.__class__, logging.Logger):
        level = logging.getLevelNamesMapping().get(name.upper())
        is_silent = level is not None and not table.part(_is_enabled, level)
        return _do_nothing if is_silent else table.refuse()
    if name == "to_numpy":
        return lambda *args, **kwargs: table.part(_to_numpy, (args, kwargs))
    if name not in _OF_TABLES and hasattr(table.__class__, name):
        table.refuse()
    return table.part(getattr, name)


def _is_enabled(logger: logging.Logger, level: int) -> bool:
    return logger.isEnabledFor(level)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _to_numpy(
    table: "pd.DataFrame | pd.Series | pd.Index", arguments: tuple[Args, Kwargs]
) -> np.ndarray:
    return table.to_numpy(*arguments[0], **arguments[1])


def set_attribute(
    tracing: "Tracing", owner: Any, name: str, value: object, is_plain: bool = False
) -> None:
    """Set `owner.name` for traced code. A store in an object from outside is held back.

    One that `is_plain` skips the class's own `__setattr__`.
    """
    cls, outside = type(owner), tracing.outside
    if cls in (Tensor, Scalar, Foreign, Deferred) or is_from_numpy_or_scipy(cls):
        raise Unreplayable(f"It sets .{name} of a {owner.__class__.__name__}.")
    if not is_plain and (method := python_method(cls, "__setattr__")):
        call(method, owner, name, value)
    elif attributes.runs_code(lookup(cls, name), "__set__"):
        attributes.set_without_override(owner, name, value)
    elif cls is ModuleType:
        outside.namespace(vars(owner))[name] = value
    elif issubclass(cls, type):
        raise Unreplayable(f"It changes the class {owner.__name__}.")
    elif outside.knows(owner):
        if not hasattr(owner, "__dict__") and lookup(cls, name) is None:
            raise AttributeError(name)
        real = outside.found[outside.register_of(owner)]
        if real is not owner:
            raise Unreplayable(f"It changes a {cls.__name__}, which is a pytree.")
        outside.stored[id(owner), name] = Write(
            object.__setattr__, owner, name, value, traced_line()
        )
    else:
        object.__setattr__(owner, name, value)
