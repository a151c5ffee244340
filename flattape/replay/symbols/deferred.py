"""Objects that NumPy or SciPy makes from what varies: a transposed sparse matrix, say, or a spline.

A plan cannot hold one, so each opaque step that uses it makes it again.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from flattape.lifting.hooks.calls import call_lifted
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.symbol import OPERATORS, apply
from flattape.replay.symbols.tensor import Tensor


class Deferred:
    __slots__ = ("example", "template")
    __array_ufunc__ = None

    def __init__(self, template: Any, example: Any) -> None:
        """`template` builds the call that makes it."""
        self.template, self.example = template, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def attribute(self, name: str) -> Any:
        if callable(getattr(self.example, name)):
            return partial(apply, call_method, self, name)
        value = apply(getattr, self, name)
        if type(value) is Tensor:
            value.memory.is_frozen = True  # a write would not reach the object
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return apply(call_method, self, "__call__", *args, **kwargs)

    def _refuse(self, *args: Any) -> Any:
        raise Unreplayable(
            f"It uses a {type(self.example).__name__} in a way that cannot be traced."
        )


def call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return call_lifted(getattr(owner, name), *args, **kwargs)


def made(build: Callable[..., Any], values: list[Any]) -> Any:
    function, args, kwargs = build(values)
    return call_lifted(function, *args, **kwargs)


def _operator(function: Any, is_reflected: bool) -> Callable[..., Any]:
    return lambda *operands: apply(function, *operands[:: -1 if is_reflected else 1])


for _name in (*OPERATORS, "neg", "getitem"):
    setattr(Deferred, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), False))
for _name in OPERATORS:
    setattr(Deferred, f"__i{_name}__", Deferred._refuse)
    setattr(Deferred, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
_UNTRACEABLE = """
    bool len iter contains eq ne hash setitem str repr format array
"""
for _name in _UNTRACEABLE.split():
    setattr(Deferred, f"__{_name}__", Deferred._refuse)
