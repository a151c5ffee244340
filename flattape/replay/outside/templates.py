"""Takes the symbols out of a value, so that it can be built again around real values."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from flattape.introspect.objects import attributes_of
from flattape.introspect.recipes import recipe_of
from flattape.native.calls.typed_trees import rebuilt
from flattape.replay.outside.outside import Outside
from flattape.replay.outside.shadows import Namespace
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.classify import (
    GENERATORS,
    is_atom,
    is_from_numpy_or_scipy,
    is_library_function,
    is_python_object,
)
from flattape.replay.symbols.deferred import Deferred, made
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Args, Function, Kwargs
from flattape.replay.symbols.tensor import Tensor

Builder = Callable[[Sequence[object]], Any]  # takes a value for each symbol


class Template:
    """Splits a value into its `symbols` and a function, `build`, that makes it from their values.

    An object from outside the trace comes as itself. So do its containers with `keeps_identity`,
    and its arrays with `keeps_arrays`; otherwise they are built too. Only the parts of an opaque
    call, which does not change them, may be shared between builds.
    """

    def __init__(
        self,
        value: object,
        outside: Outside,
        keeps_identity: bool = False,
        keeps_arrays: bool = False,
        is_call: bool = False,
    ) -> None:
        self.symbols: list[Scalar | Tensor] = []
        self.has_code = False  # of the user's
        self.has_objects = False  # of NumPy's or SciPy's classes
        self.pinned: list[object] = []  # the objects from outside, which may change
        self._positions: dict[int, int] = {}
        self._outside, self._keeps_identity = outside, keeps_identity
        self._keeps_arrays, self._is_call = keeps_arrays, is_call
        self.build = self._builder(value)
        del self._outside

    def _builder(self, value: Any) -> Builder:
        cls = type(value)
        if cls is Tensor and self._keeps_arrays and value.memory.on_write is not None:
            if not self._outside.knows(value):
                raise Unreplayable("It stores a view of an array that is not its own.")
        elif cls is Scalar or cls is Tensor:
            position = self._positions.setdefault(id(value), len(self.symbols))
            if position == len(self.symbols):
                self.symbols.append(value)
            return lambda values: values[position]
        if is_atom(value) or is_library_function(value):
            return lambda values: value
        is_container = issubclass(cls, (tuple, list, dict, deque, set, frozenset))
        if (self._keeps_identity or not is_container) and self._outside.knows(value):
            real = self._outside.pinned(value)
            self.has_code |= callable(real) and not is_from_numpy_or_scipy(type(real))
            self.has_objects = True
            self.pinned.append(real)
            return lambda values: real
        if is_container:
            return self._container(value)
        if cls is np.ndarray:
            return lambda values: value.copy("K")
        if cls is Deferred:
            self.has_objects = True
            self.pinned += value.template.pinned
            return self._made_by(partial(made, value.template.build), value.template.symbols)
        if cls is slice:
            return self._made_by(slice, value.start, value.stop, value.step)
        if cls is MethodType:
            return self._made_by(MethodType, value.__func__, value.__self__)
        if cls is partial:
            return self._made_by(_partial, value.func, value.args, value.keywords)
        if cls is CellType:
            return self._made_by(CellType, value.cell_contents)
        if cls is FunctionType or recipe_of(value):
            return self._function(value)
        if (is_from_numpy_or_scipy(cls) and cls not in GENERATORS) or isinstance(value, type):
            self.has_objects = True
            return (lambda values: value) if self._is_call else lambda values: copy.deepcopy(value)
        if is_python_object(cls):
            self.has_code |= callable(value) or hasattr(cls, "__array__")
            return self._made_by(partial(_instance, cls), attributes_of(value))
        raise Unreplayable(f"A plan cannot keep a {cls.__name__}.")

    def _made_by(self, make: Function, *parts: object) -> Builder:
        """Return a builder that calls `make` on the rebuilt `parts`."""
        builders = [self._builder(part) for part in parts]
        return lambda values: make(*[build(values) for build in builders])

    def _container(self, value: Any) -> Builder:
        is_dict = isinstance(value, dict)
        parts = [self._builder(part) for part in (value.items() if is_dict else value)]
        cls = type(value)
        if cls in (tuple, list, dict, set, frozenset):
            return lambda values: cls([build(values) for build in parts])
        if isinstance(value, tuple):
            sample = rebuilt(value, [None] * len(value))
            return lambda values: rebuilt(sample, [build(values) for build in parts])
        empty = copy.copy(value)
        empty.clear()

        def build(values: Sequence[object]) -> object:
            filled = copy.copy(empty)
            (filled.update if is_dict else filled.extend)([part(values) for part in parts])
            return filled

        return build

    def _function(self, function: Function) -> Builder:
        """Return a builder for a transform's result, or for a function that traced code defined."""
        count = len(self.symbols)
        if recipe := recipe_of(function):
            build = self._made_by(_cooked, *recipe)
        elif type(function.__globals__) is not Namespace:
            return lambda values: function
        else:
            make = partial(_function, function.__code__, function.__globals__.real)
            parts = function.__defaults__, function.__kwdefaults__, function.__closure__
            self._keeps_identity, before = True, self._keeps_identity
            build = self._made_by(make, *parts)
            self._keeps_identity = before
        self.has_code = True
        if count or self.symbols:
            return build
        made = build([])
        return lambda values: made


def _partial(function: Function, args: Args, keywords: Kwargs) -> Function:
    return partial(function, *args, **keywords)


def _instance(cls: type, attributes: dict[str, object]) -> object:
    instance: Any = (cls if cls is SimpleNamespace else object).__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def _cooked(transform: Callable[..., Function], f: Function, options: Kwargs) -> Function:
    """Apply a transform again, from its recipe."""
    return transform(f, **options)


def _function(
    code: CodeType,
    namespace: dict[str, object],
    defaults: Args | None,
    by_keyword: Kwargs | None,
    closure: tuple[CellType, ...] | None,
) -> FunctionType:
    function = FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = by_keyword
    return function
