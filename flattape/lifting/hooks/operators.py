"""Has the hooks for operators. They find special methods as Python does, and lift them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flattape.eager.values.borrowed import loans
from flattape.eager.values.operands import SEQUENCES, as_real
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import takes_over_operators
from flattape.introspect.search import are_plain_data, check_nothing_hidden
from flattape.lifting.bytecode.opcodes import BINARY_NAMES
from flattape.lifting.bytecode.tables import HOOKS, PASSIVE, SCALARS, Callee, hook
from flattape.lifting.hooks.calls import always, call, lookup, python_method
from flattape.lifting.hooks.foreign import operand
from flattape.lifting.hooks.items import CONTAINERS, delete_item, get_item, iterable, set_item
from flattape.lifting.hooks.printing import printed
from flattape.lifting.hooks.views import carries_traced, plain_views, traced_view, traced_views

_MIRRORS = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_ARRAYS = (np.ndarray, np.generic, Traced)
_SEQUENCE_METHODS = ("__add__", "__iadd__", "__mul__", "__imul__", "__rmul__")
_KEYS: type = type({}.keys())
__tracebackhide__ = True


def _binary(name: str, plain: Callable[[Any, Any], object]) -> Callable[[object, object], object]:
    """Return the hook for the operator `name`, such as "add" or "iadd", which `plain` computes."""
    is_comparison = name in _MIRRORS
    is_in_place = name in BINARY_NAMES[len(BINARY_NAMES) // 2 :]
    base = name[is_in_place:]
    own = (f"__{name}__", f"__{base}__")[not is_in_place :]
    reflected = f"__{_MIRRORS[name]}__" if is_comparison else f"__r{base}__"

    def run(a: object, b: object) -> object:
        if are_plain_data((a, b)):
            return plain(a, b)
        left, right = type(a), type(b)
        if (
            python_method(left, own[0])
            or python_method(left, own[-1])
            or python_method(right, reflected)
            or (name == "ne" and python_method(left, "__eq__"))
        ):
            attempts = [(a, method, b) for method in own]
            if is_comparison or right is not left:
                overrides = is_comparison or lookup(right, reflected) is not lookup(left, reflected)
                goes_first = right is not left and issubclass(right, left) and overrides
                attempts.insert(len(own) - goes_first, (b, reflected, a))
            for attempt in attempts:
                if (result := _attempt(*attempt)) is not NotImplemented:
                    return result
            if name in ("eq", "ne"):
                return (a is b) == (name == "eq")
            return plain(a, b)  # a sequence's operator, or Python's own error
        if base == "mod" and issubclass(left, str | bytes):
            return printed(plain, a, b)
        if issubclass(left, _ARRAYS) or issubclass(right, _ARRAYS):
            return plain_views(plain(_beside_array(a, b), _beside_array(b, a)))
        if issubclass(left, CONTAINERS) and not is_comparison:
            return plain(a, iterable(b) if name == "iadd" and not isinstance(a, tuple) else b)
        if is_comparison and loans:
            return _compared(name, plain, a, b)
        return plain(operand(a, "An operator"), operand(b, "An operator"))

    return run


def _compared(name: str, plain: Callable[[Any, Any], object], a: Any, b: Any) -> object:
    """Compare two objects whose methods are in C, and look no further into them than C would."""
    left, right = type(a), type(b)
    kind: Any = next((x for x in CONTAINERS if issubclass(left, x) and issubclass(right, x)), None)
    is_equality = name in ("eq", "ne")
    if kind and is_equality and kind.__len__(a) != kind.__len__(b):
        return name == "ne"
    if kind in SEQUENCES:
        for x, y in zip(kind.__iter__(a), kind.__iter__(b), strict=False):
            if not is_match(x, y):
                return name == "ne" if is_equality else _operated(name, plain, x, y)
        return plain(kind.__len__(a), kind.__len__(b))
    if all(x in PASSIVE.types or lookup(x, "__eq__") is object.__eq__ for x in (left, right)):
        return plain(a, b)
    return plain(operand(a, "An operator"), operand(b, "An operator"))


def _operated(name: str, plain: Callable[[Any, Any], object], a: object, b: object) -> object:
    are_scalars = type(a) in SCALARS.types and type(b) in SCALARS.types
    return plain(a, b) if are_scalars else HOOKS[name](a, b)


def is_match(a: object, b: object) -> bool:
    """Say whether two items are the same or equal, as containers ask it, but by the hooks."""
    if a is b:
        return True
    equal = _operated("eq", operator.eq, a, b)
    return equal if type(equal) is bool else truth(equal)


def is_less(a: object, b: object) -> bool:
    """Say whether `a < b`, by the hooks."""
    less = _operated("lt", operator.lt, a, b)
    return less if type(less) is bool else truth(less)


def _beside_array(value: object, other: object) -> object:
    """Prepare an operand of an array's operator. NumPy would fail on a list of traced values."""
    if isinstance(value, SEQUENCES) and carries_traced(value) and isinstance(other, np.ndarray):
        return as_real(traced_views(value))
    return operand(value, "An array's operator") if loans else value


def _attempt(this: object, name: str, other: object) -> object:
    """Try one special method of a binary operator, and return its result or `NotImplemented`."""
    cls = type(this)
    if method := python_method(cls, name):
        return call(method, this, other)
    method = lookup(cls, name)
    if method is object.__ne__:
        equal = _attempt(this, "__eq__", other)
        return equal if equal is NotImplemented else not truth(equal)
    if method is None or method is vars(object).get(name):
        return NotImplemented
    if issubclass(cls, _ARRAYS):
        is_array_like = hasattr(other, "__array__") or (
            python_method(type(other), "__len__") and python_method(type(other), "__getitem__")
        )
        defers = takes_over_operators(other) or not (isinstance(this, np.ndarray) or is_array_like)
        if defers and python_method(type(other), name.replace("__", "__r", 1)):
            return NotImplemented
        if not defers:
            other = operand(other, "An array's operator")
        return plain_views(getattr(traced_view(this), name)(other))
    if issubclass(cls, (*SEQUENCES, str, bytes)) and name in _SEQUENCE_METHODS:
        return NotImplemented  # Python tries these last
    if cls in PASSIVE.types and cls is not str:
        return method(this, other)
    return call(method, this, other)


def unary(name: str, plain: Callee) -> Callee:
    """Return a hook for `plain`, which calls the special method `name` of its first argument."""

    def run(value: object, /, *args: object, **kwargs: object) -> object:
        if method := python_method(type(value), name):
            return call(method, value, *args, *kwargs.values())
        return plain_views(plain(operand(value, plain), *args, **kwargs))

    return run


@hook
def truth(value: object) -> bool:
    cls = type(value)
    name = "__bool__" if lookup(cls, "__bool__") else "__len__"
    method = python_method(cls, name)
    return bool(call(method, value) if method else traced_view(value))


@hook
def is_in(item: object, container: Any) -> bool:
    cls = type(container)
    if method := python_method(cls, "__contains__"):
        return truth(call(method, container, item))
    if issubclass(cls, SEQUENCES) or lookup(cls, "__contains__") is None:
        if type(item) in PASSIVE.types and not loans and issubclass(cls, SEQUENCES):
            return item in container
        return any(is_match(x, item) for x in iterable(container))
    if not issubclass(cls, (*CONTAINERS, _KEYS)):
        container = traced_view(container)
        check_nothing_hidden("The operator in", container)
    return traced_view(item) in container


for _name in [*BINARY_NAMES, *_MIRRORS]:
    _plain = getattr(operator, f"__{_name}__")
    HOOKS[_name] = always(_plain)(_binary(_name, _plain))
for _name in ("neg", "pos", "invert", "abs"):
    _plain = getattr(operator, _name)
    HOOKS[_name] = always(_plain)(unary(f"__{_name}__", _plain))
always(divmod)(_binary("divmod", divmod))
always(operator.truth)(truth)
always(operator.not_)(lambda value: not truth(value))
always(operator.contains)(lambda container, item: is_in(item, container))
always(operator.getitem)(get_item)
always(operator.setitem)(lambda container, key, value: set_item(value, container, key))
always(operator.delitem)(delete_item)
always(operator.call)(call)
