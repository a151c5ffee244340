"""The user's equations as a function of flat arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flattape.eager.array import Array, wrap
from flattape.eager.operands import as_real
from flattape.errors import ArgumentError, OutputTypeError, describe
from flattape.transforms.argnums import FIRST
from flattape.transforms.captures import Captures
from flattape.transforms.jacobians import dense_matrix
from flattape.transforms.leaves import Layout, flatten, real_leaf, slot_for, unflatten
from flattape.transforms.linearize import linearize
from flattape.transforms.user_code import Function, call_lifted, fail, is_active, name_of

# Takes the flat values of the parameters. Its result takes the flat unknowns, and any time.
Equations = Callable[[Any], Function]


class System:
    """The `Equations` of `f(x, *params)` or `f(x, t, *params)`, where `x` is like `start`."""

    def __init__(self, f: Function, start: Any, params: tuple[Any, ...], role: str) -> None:
        self.name, self._role = name_of(f), role
        if type(start) is list and all(isinstance(x, float | int | np.number) for x in start):
            start = as_real(start)  # as in SciPy
        leaves, structure = flatten(start)
        self._layout = layout = Layout(structure, [])
        for leaf in leaves:
            layout.slots.append(slot_for(layout.size, real_leaf(leaf, role)))
        if not layout.size:
            raise ArgumentError(describe(f"{role} is empty.", "Pass at least one unknown."))
        self.start = wrap(*layout.pack(start, role, role))
        self._is_vector = structure is None and len(layout.slots[0].shape) == 1
        self.is_of_vectors = self._is_vector  # until a result turns out to be something else
        self.captures = Captures(f, (f, params))

    def __call__(self, values: Any) -> Function:
        f, params = self.captures.rebuilt(self.captures.leaves(values))[0]
        return lambda x, *time: self._flat(call_lifted(f, self.unpacked(x), *time, *params))

    def unpacked(self, flat: Any) -> Any:
        """Any leading axes of `flat` lead each leaf."""
        if self._is_vector:
            return flat.copy()
        leaves = []
        for slot in self._layout.slots:
            leaf = flat[..., slot.start : slot.stop].reshape(flat.shape[:-1] + slot.shape).copy()
            leaves.append(leaf if slot.is_array else leaf[()])
        return unflatten(self._layout.structure, leaves)

    def passive(self, result: Any) -> np.ndarray:
        """A result from plain values, which cannot be traced unless `f` found some elsewhere."""
        if is_active(result):
            self.captures.fail_as_hidden()
        return result if type(result) is np.ndarray else result.plain()

    def _flat(self, result: Any) -> Any:
        layout, kind = self._layout, type(result)
        is_array = kind is Array or (kind is np.ndarray and result.dtype == np.float64)
        if self._is_vector and is_array and result.shape == (layout.size,):
            return result.copy()  # `f` may fill the same array each time
        self.is_of_vectors &= kind in (tuple, list) and all(isinstance(x, float) for x in result)
        if layout.structure is None or layout.structure.is_leaf():
            result = as_real(result) if isinstance(result, list | tuple) else result
            if layout.size == 1 == getattr(result, "size", isinstance(result, float | int)):
                result = np.reshape(result, layout.slots[0].shape)
        elif layout.structure.type is tuple and isinstance(result, list | np.ndarray):
            result = tuple(result)
        try:
            return wrap(*layout.pack(result, f"The result of {self.name}", self._role))
        except (ArgumentError, TypeError) as error:
            cause, *_, fix = str(error).splitlines()
        fail(OutputTypeError, cause, fix, self.captures.function)


def jacobian_of(function: Function, x: Any, *rest: Any) -> tuple[Any, Any]:
    """The value, and the Jacobian in `x`."""
    with linearize(function, (x, *rest), FIRST) as linear:
        return linear.value, wrap(linear.recording.outer, dense_matrix(linear))


def check_method(method: Any, methods: tuple[str, ...]) -> None:
    if method not in methods:
        fix = f"Pass one of {', '.join(methods)}."
        raise ArgumentError(describe(f"method cannot be {method!r}.", fix))


def tolerance(name: str, value: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    try:
        numbers = np.broadcast_to(np.asarray(value, float), shape)
    except (TypeError, ValueError):
        numbers = np.zeros(1)
    if not (numbers > 0).all():
        fix = "Pass a positive number" + (", or one for each unknown." if shape else ".")
        raise ArgumentError(describe(f"{name} cannot be {value!r}.", fix))
    return numbers
