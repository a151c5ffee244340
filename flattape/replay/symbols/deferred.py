"""Stands in for objects that NumPy or SciPy makes from what varies, such as a spline.

A plan cannot hold one, so each opaque step that uses it makes it again.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn, final

from flattape.lifting.hooks.calls import call_lifted
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.symbol import OPERATORS, Function, apply
from flattape.replay.symbols.tensor import Tensor

if TYPE_CHECKING:
    from flattape.replay.outside.templates import Builder, Template


@final
class Deferred:
    """A library's object, kept as the call that makes it. Each use of it is an opaque step."""

    __slots__ = ("example", "template")
    __array_ufunc__ = None

    def __init__(self, template: "Template", example: object) -> None:
        """Keep the `template` of the call that makes the object, and the `example` it gave now."""
        self.template, self.example = template, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def attribute(self, name: str) -> object:
        if callable(getattr(self.example, name)):
            return partial(apply, call_method, self, name)
        value = apply(getattr, self, name)
        if type(value) is Tensor:
            value.memory.is_frozen = True  # a write would not reach the object
        return value

    def __call__(self, *args: object, **kwargs: object) -> object:
        return apply(call_method, self, "__call__", *args, **kwargs)

    def _refuse(self, *args: object) -> NoReturn:
        raise Unreplayable(
            f"It uses a {type(self.example).__name__} in a way that cannot be traced."
        )


def call_method(owner: object, name: str, /, *args: object, **kwargs: object) -> object:
    return call_lifted(getattr(owner, name), *args, **kwargs)


def made(build: "Builder", values: Sequence[object]) -> object:
    """Make a deferred object again, from real values for the symbols of its call."""
    function, args, kwargs = build(values)
    return call_lifted(function, *args, **kwargs)


def _operator(function: Function, is_reflected: bool) -> Function:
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
