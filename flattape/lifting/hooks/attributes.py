"""Has the hooks for attributes and `with`, which lift descriptors and special methods."""

import functools
import types
import weakref
from collections import namedtuple
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from flattape.eager.values.addresses import is_raw
from flattape.eager.values.borrowed import loans
from flattape.eager.values.var import Var
from flattape.introspect.search import check_nothing_hidden
from flattape.lifting.bytecode.tables import PASSIVE, Types, attribute_site, hook, learned
from flattape.lifting.hooks.calls import always, call, lookup, python_method
from flattape.lifting.hooks.items import set_item
from flattape.lifting.hooks.kept_pointers import call_watched
from flattape.origins import Origin, is_extension, origin_of_module

Getter = Callable[[Any, str], Any]  # a `__getattribute__`
Setter = Callable[[Any, str, object], None]  # a `__setattr__`

_IMMUTABLE_TYPE = 1 << 8
# Descriptors that only fetch or bind.
_INERT = {
    *(types.FunctionType, staticmethod, classmethod, types.MethodType, functools.partial),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
    type(vars(namedtuple("Pair", "a"))["a"]),
    type(functools.cache(abs)),
    type(np.sum),
}
# Such descriptors of Cython, pybind11 and nanobind, by name: each module makes the types afresh.
_BINDERS = ("cython_function_or_method", "fused_cython_function", "instancemethod", "nb_method")
_PLAIN_IN_A_CLASS = _INERT | PASSIVE.types
_READERS = ("__getattribute__", "__getattr__")
__tracebackhide__ = True


def runs_code(found: object, method: str) -> bool:
    """Say whether a class's attribute is a descriptor whose `method` may run other code."""
    cls = type(found)
    return cls not in _INERT and cls.__name__ not in _BINDERS and lookup(cls, method) is not None


def _is_computed_in_c(found: Any) -> bool:
    """Say whether a class's attribute is a property of an extension module."""
    is_property = type(found) is types.GetSetDescriptorType and found.__name__[:2] != "__"
    return is_property and is_extension(found.__objclass__)


def _learn_if_inert(site: Types, cls: type, method: str, overrides: tuple[str, ...]) -> bool:
    """Add `cls` to `site` if using the attribute on it runs no code. Say whether it was added."""
    is_ours = origin_of_module(cls.__module__) is Origin.OURS
    if not is_ours and (
        cls is super
        or (method == "__get__" and issubclass(cls, type))
        or cls in weakref.ProxyTypes
        or is_raw(cls)
        or _is_computed_in_c(lookup(cls, site.name))
        or runs_code(lookup(cls, site.name), method)
        or any(python_method(cls, name) for name in overrides)
    ):
        return False
    site.types.add(cls)
    site.first = cls
    if not is_ours and not cls.__flags__ & _IMMUTABLE_TYPE:
        learned.append((site, cls))
    return True


@hook
def get_attribute(owner: Any, site: Types) -> object:
    """Read the attribute `site.name` as Python does, but call any Python code as lifted code."""
    cls, name = type(owner), site.name
    if getter := site.getters.get(cls):
        return call(getter, owner)
    if cls is type and type(lookup(owner, name)) in _PLAIN_IN_A_CLASS:
        return getattr(owner, name)
    if cls in site.types or _learn_if_inert(site, cls, "__get__", _READERS):
        return getattr(owner, name)
    found = lookup(cls, name)
    if type(found) is property and not any(python_method(cls, reader) for reader in _READERS):
        site.getters[cls] = found.fget
        learned.append((site, cls))
    if cls is super:
        return _through_super(owner, name)
    try:
        if method := python_method(cls, "__getattribute__"):
            return call(method, owner, name)
        return get_without_override(owner, name, lookup(cls, "__getattribute__"))
    except AttributeError:
        if not (method := python_method(cls, "__getattr__")):
            raise
    return call(method, owner, name)


def get_without_override(owner: Any, name: str, plain: Getter = object.__getattribute__) -> object:
    """Read an attribute as `plain`, a `__getattribute__` in C, does, but lift descriptors."""
    if type(owner) in weakref.ProxyTypes:
        return get_attribute(owner.__repr__.__self__, attribute_site(name, False))
    if loans and is_raw(type(owner)):
        check_nothing_hidden(f"Reading .{name} of a C value", owner)
    found = lookup(type(owner), name)
    if loans and _is_computed_in_c(found):
        return call_watched(found.__get__, owner)
    if runs_code(found, "__get__"):
        takes_precedence = lookup(type(found), "__set__") or lookup(type(found), "__delete__")
        if takes_precedence or name not in _own_attributes(owner, plain):
            return _describe(found, owner)
    if issubclass(type(owner), type):
        found = lookup(owner, name)
        if getter := python_method(type(found), "__get__"):
            return call(getter, found, None, owner)
    return plain(owner, name)


def _own_attributes(owner: object, plain: Getter) -> Container[str]:
    try:
        return plain(owner, "__dict__")
    except AttributeError:
        return ()


def _describe(descriptor: Any, owner: object) -> object:
    """Call a descriptor's `__get__`, lifted if it is written in Python."""
    getter = lookup(type(descriptor), "__get__")
    if getter is property.__get__ and descriptor.fget is not None:
        return call(descriptor.fget, owner)
    if type(getter) is types.FunctionType:
        return call(getter, descriptor, owner, type(owner))
    check_nothing_hidden(descriptor, descriptor, owner)
    return getter(descriptor, owner, type(owner))


def _through_super(proxy: Any, name: str) -> object:
    instance, order = proxy.__self__, getattr(proxy.__self_class__, "__mro__", ())
    if order and instance is not proxy.__self_class__:
        later = order[order.index(proxy.__thisclass__) + 1 :]
        found = next((vars(base)[name] for base in later if name in vars(base)), None)
        if runs_code(found, "__get__"):
            return _describe(found, instance)
    return getattr(proxy, name)


@hook
def set_attribute(value: object, owner: Any, site: Types) -> None:
    """Write the attribute `site.name` as Python does, but call any Python code as lifted code."""
    cls, name = type(owner), site.name
    if cls is np.ndarray and name == "flat":
        set_item(call(np.resize, value, owner.shape), owner, ...)
    elif issubclass(cls, np.ndarray) and name in ("real", "imag"):
        set_item(value, getattr(owner, name), ...)
    elif cls in site.types or _learn_if_inert(site, cls, "__set__", ("__setattr__",)):
        setattr(owner, name, value)
    elif method := python_method(cls, "__setattr__"):
        call(method, owner, name, value)
    else:
        set_without_override(owner, name, value, setattr)


def set_without_override(
    owner: object, name: str, value: object, plain: Setter = object.__setattr__
) -> None:
    """Write an attribute as `plain`, a `__setattr__` in C, does, but lift descriptors."""
    found = lookup(type(owner), name)
    if runs_code(found, "__set__"):
        setter = lookup(type(found), "__set__")
        if setter is property.__set__ and found.fset is not None:
            call(found.fset, owner, value)
            return
        if type(setter) is types.FunctionType:
            call(setter, found, owner, value)
            return
        check_nothing_hidden(found, found, owner, value)
    plain(owner, name, value)


@always(getattr)
def _getattr(owner: object, name: str, /, *default: object) -> object:
    if type(name) is not str or len(default) > 1:
        return getattr(owner, name, *default)
    try:
        if type(owner) is Var and not hasattr(owner.__class__, name):
            return getattr(owner.plain(), name)  # a float has less than a Var
        return get_attribute(owner, attribute_site(name, False))
    except AttributeError:
        if not default:
            raise
    return default[0]


@always(hasattr)
def _hasattr(owner: object, name: str, /) -> bool:
    return _getattr(owner, name, _hasattr) is not _hasattr


@always(setattr)
def _setattr(owner: object, name: str, value: object, /) -> None:
    if type(name) is not str:
        setattr(owner, name, value)
    else:
        set_attribute(value, owner, attribute_site(name, True))


class _Manager:
    """A context manager that enters and leaves another one by lifted calls."""

    def __init__(self, manager: object) -> None:
        self._manager = manager

    def __enter__(self) -> object:
        return call(lookup(type(self._manager), "__enter__"), self._manager)

    def __exit__(self, *outcome: object) -> object:
        return call(lookup(type(self._manager), "__exit__"), self._manager, *outcome)


@hook
def manager(value: object) -> object:
    """Return what a `with` statement uses in place of `value`, so that its methods are lifted."""
    cls = type(value)
    is_python = python_method(cls, "__enter__") and python_method(cls, "__exit__")
    if not is_python or origin_of_module(cls.__module__) is Origin.SEALED:
        return value
    return _Manager(value)


@hook
def check_subject(subject: object) -> None:
    """Make a handle check on the subject of a class pattern, whose descriptors cannot be lifted."""
    if loans:
        found = [value for base in type(subject).__mro__ for value in vars(base).values()]
        if any(runs_code(value, "__get__") for value in found):
            check_nothing_hidden("A class pattern", subject)
