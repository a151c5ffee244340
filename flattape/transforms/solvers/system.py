"""Turns the user's equations into a function of flat arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.operands import as_real, innermost, plain, words_of
from flattape.eager.values.stand_in import RealArray, RealScalar, Shape
from flattape.errors import (
    ArgumentError,
    LostDerivativeError,
    NoRuleError,
    OutputTypeError,
    describe,
    name_of,
)
from flattape.introspect.changes import ArraySnapshot
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.closures.captures import Captures, holds_active
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.leaves import Layout, flatten, real_leaf, span_for, unflatten
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.user_code import Function, fail, is_active
from flattape.transforms.jacobians import dense_matrix

Evaluator = Callable[..., RealArray]  # from the flat unknowns, and any time, to a residual or slope
Equations = Callable[[RealArray], Evaluator]  # takes the flat values of the parameters


class System:
    """The `Equations` of `f(x, *params)` or `f(x, t, *params)`, where `x` is like `start`.

    A solver calls `try_out`, then its `BlockOp` on `captures.values`, then `finish` and `unpacked`
    on the solution. The block's derivatives run within `captures.rewound()`.
    """

    def __init__(
        self,
        f: Function,
        start: object,
        params: tuple[object, ...],
        role: str,
        ts: RealArray | None = None,
    ) -> None:
        """Capture `f` and `params`. With `ts`, the solution depends on them and on `start` too.

        `role` is what errors call `start`.
        """
        self.name, self._role = name_of(f), role
        if type(start) is list and all(isinstance(x, float | int | np.number) for x in start):
            start = as_real(start)  # as in SciPy
        leaves, structure = flatten(start)
        self._layout = layout = Layout(structure, [])
        for leaf in leaves:
            layout.spans.append(span_for(layout.size, real_leaf(leaf, role)))
        if not layout.size:
            raise ArgumentError(describe(f"{role} is empty.", "Pass at least one unknown."))
        self.start = wrap(*layout.pack(start, role, role))
        self._is_vector = structure is None and len(layout.spans[0].shape) == 1
        self._params, self.captures = (
            params,
            Captures(f, (f, params), *(() if ts is None else (ts, self.start))),
        )
        # `try_out` sets these.
        self.is_recordable = self.gives_vectors = self._stores = False
        self._changed: set[int] = set()
        self._old_arrays = self.captures.as_they_were(())

    def __call__(self, values: RealArray, is_recorded: bool = True) -> Evaluator:
        """Return `f` as a function of the flat unknowns and any time, at these `values`.

        Pass `is_recorded=False` if it will only get plain numbers, which can spare it copies.
        """
        captures = self.captures
        if not (self._stores and (is_recorded or captures.recording)):
            return partial(self._evaluate, *captures.rebuilt(captures.leaves(values))[0])

        def on_copies(*point: Any) -> RealArray:
            leaves = captures.leaves(wrap(innermost([values, *point]), words_of(values)))
            root = captures.rebuilt(self._old_arrays() | leaves, self._changed)[0]
            return self._evaluate(*root, *point)

        return on_copies

    def try_out(self, *time: float) -> None:
        """Record `f` at the start, to see whether that works, and whether it stores traced values.

        If it does, as a cache would, it runs on copies of what it changes until `finish`.
        """
        captures, size = self.captures, self.start.size
        stored: list[int] = []

        def observed(inputs: RealArray) -> RealArray:
            f, params = captures.rebuilt(captures.leaves(inputs[size:]))[0]
            given = ObjectGraph((f, params))
            before = ArraySnapshot(
                {key: x.words for key, x in given.leaves.items() if type(x) is Array}
            )
            result = call_lifted(f, self.unpacked(inputs[:size]), *time, *params)
            arrays = [key for key, x in given.leaves.items() if type(x) is np.ndarray]
            stored.extend(k for k in [*given.changed(), *arrays] if holds_active(given.objects[k]))
            stored.extend(before.changed())
            is_flat = isinstance(result, np.ndarray) and result.shape == (size,)
            is_row = type(result) in (tuple, list) and all(isinstance(x, float) for x in result)
            self.gives_vectors = self._is_vector and (is_flat or is_row)
            return self._flat(result)

        inputs = np.concatenate(plain([self.start, captures.values]))
        try:
            with linearize(observed, (inputs,), FIRST) as linear:
                self.passive(linear.value)
            self.is_recordable = True
        except (NoRuleError, LostDerivativeError):
            if captures.recording:
                raise
        if stored:
            self._stores, self._changed = True, captures.graph.changed()
            arrays = captures.overwritten() | set(stored).intersection(captures.graph.leaves)
            captures.graph.undo(self._changed)
            captures.restore(captures.overwritten())
            self._old_arrays = captures.as_they_were(arrays)

    def finish(self, flat: RealArray, *time: RealScalar) -> None:
        """End the first run. If `f` stores values, first call it once at the traced solution."""
        if self._stores:
            call_lifted(self.captures.function, self.unpacked(flat), *time, *self._params)
        self.captures.end_first_run(self._stores)

    def _evaluate(
        self, f: Function, params: tuple[object, ...], x: RealArray, *time: RealScalar
    ) -> RealArray:
        return self._flat(call_lifted(f, self.unpacked(x), *time, *params))

    def unpacked(self, flat: RealArray) -> object:
        """Give flat unknowns the form of `start`. Any leading axes of `flat` lead each leaf."""
        if self._is_vector:
            return flat.copy()
        leaves = []
        for span in self._layout.spans:
            leaf = flat[..., span.start : span.stop].reshape(flat.shape[:-1] + span.shape).copy()
            leaves.append(leaf if span.is_array else leaf[()])
        return unflatten(self._layout.structure, leaves)

    def passive(self, result: Any) -> np.ndarray:
        """Return as an ndarray what `f` gave for plain values, and raise if it has a derivative.

        It can have one only if `f` found a traced value elsewhere.
        """
        if is_active(result):
            self.captures.fail_as_hidden()
        return result if type(result) is np.ndarray else result.plain()

    def _flat(self, result: Any) -> RealArray:
        """Flatten a result of `f` into a new array, and raise unless it is like the unknowns."""
        layout, cls = self._layout, type(result)
        is_array = cls is Array or (cls is np.ndarray and result.dtype == np.float64)
        if self._is_vector and is_array and result.shape == (layout.size,):
            return result.copy()  # `f` may fill the same array each time
        if layout.structure is None or layout.structure.is_leaf():
            result = as_real(result) if isinstance(result, list | tuple) else result
            if layout.size == 1 == getattr(result, "size", isinstance(result, float | int)):
                result = np.reshape(result, layout.spans[0].shape)
        elif layout.structure.type is tuple and isinstance(result, list | np.ndarray):
            result = tuple(result)
        try:
            return wrap(*layout.pack(result, f"The result of {self.name}", self._role))
        except (ArgumentError, TypeError) as error:
            cause, *_, fix = str(error).splitlines()
        fail(OutputTypeError, cause, fix, self.captures.function)


def jacobian_of(
    function: Evaluator, x: RealArray, *rest: RealScalar
) -> tuple[RealArray, RealArray]:
    """Return the value of `function(x, *rest)`, and its Jacobian in `x`."""
    with linearize(function, (x, *rest), FIRST) as linear:
        return linear.value, wrap(linear.recording.outer, dense_matrix(linear))


def check_method(method: str, methods: tuple[str, ...]) -> None:
    if method not in methods:
        fix = f"Pass one of {', '.join(methods)}."
        raise ArgumentError(describe(f"method cannot be {method!r}.", fix))


def tolerance(name: str, value: ArrayLike, shape: Shape = ()) -> np.ndarray:
    """Broadcast a tolerance to `shape`, and raise unless it is positive."""
    try:
        numbers = np.broadcast_to(np.asarray(value, float), shape)
    except (TypeError, ValueError):
        numbers = np.zeros(1)
    if not (numbers > 0).all():
        fix = "Pass a positive number" + (", or one for each unknown." if shape else ".")
        raise ArgumentError(describe(f"{name} cannot be {value!r}.", fix))
    return numbers
