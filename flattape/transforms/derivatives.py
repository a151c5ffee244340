"""`grad`, `value_and_grad`, `jvp`, `vjp`, `jacobian` and `hvp`."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flattape.errors import InputTypeError, describe
from flattape.native.gradient_type import compile_as_transform
from flattape.transforms import sweeps
from flattape.transforms.argnums import Argnums
from flattape.transforms.gradient import gradient_function, read_options
from flattape.transforms.leaves import Slot, unflatten
from flattape.transforms.linearize import linearize, transformed
from flattape.transforms.results import Linearization, summary

Function = Callable[..., Any]


def _check_callable(f: Any) -> None:
    if not callable(f):
        cause = f"A transform needs a function, but got {summary(f)}."
        raise InputTypeError(
            describe(cause, "Pass the function itself: grad(f)(x), not grad(f(x)).")
        )


def _derived(function: Function, name: str, f: Function) -> Function:
    _check_callable(f)
    function.__name__ = function.__qualname__ = f"{name}({getattr(f, '__name__', 'f')})"
    transformed.add(function)
    return function


def value_and_grad(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that returns `f`'s value and its gradient.

    `f` is Python or `@njit`, and returns one number. The arguments that `argnums` selects are
    floats, arrays or pytrees of them; the gradient has the same structure, or is a tuple of such if
    `argnums` is. With `has_aux`, `f` returns `(value, aux)` and the result is
    `((value, aux), gradient)`. If `f` is `@njit`, compiled code can call the function too.
    """
    return _derived(gradient_function(f, argnums, has_aux, True), "value_and_grad", f)


def grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `value_and_grad`, but the result is the gradient, or `(gradient, aux)`."""
    return _derived(gradient_function(f, argnums, has_aux, False), "grad", f)


compile_as_transform(value_and_grad, True, read_options)
compile_as_transform(grad, False, read_options)


@functools.cache
def _all_of(count: int) -> Argnums:
    return Argnums(range(count))


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`f(*primals)` and its derivative in the direction `tangents`; then `aux`, with `has_aux`."""
    _check_callable(f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        cause = "jvp takes the primals and the tangents as tuples, with an item for each argument."
        raise InputTypeError(describe(cause, "Write jvp(f, (x,), (v,))."))
    linear = linearize(f, tuple(primals), {}, _all_of(len(primals)), has_aux)
    try:
        seeds_level, seeds = linear.inputs.pack(tuple(tangents), "A tangent", "the primals")
        level = sweeps.level_for(linear.recording, seeds_level)
        result = (
            linear.value,
            linear.outputs.unpack(level, sweeps.push_forward(linear, level, seeds)),
        )
        return (*result, linear.aux) if has_aux else result
    finally:
        linear.recording.release()


def _pull_back(linear: Linearization, cotangent: Any, role: str, like: str) -> Any:
    seeds_level, seeds = linear.outputs.pack(cotangent, role, like)
    level = sweeps.level_for(linear.recording, seeds_level)
    return linear.inputs.unpack(level, sweeps.pull_back(linear, level, seeds))


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`f(*primals)` and its pullback; then `aux`, with `has_aux`.

    The pullback maps a cotangent, shaped like `f`'s result, to a tuple with one for each primal. It
    can be called many times, and keeps the tape until it is collected.
    """
    _check_callable(f)
    linear = linearize(f, primals, {}, _all_of(len(primals)), has_aux)
    one_sweep_at_a_time = threading.Lock()

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        with one_sweep_at_a_time:
            return _pull_back(linear, cotangent, "The cotangent", "the function's result")

    weakref.finalize(pullback, linear.recording.release)
    return (linear.value, pullback, linear.aux) if has_aux else (linear.value, pullback)


def jacobian(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that returns the Jacobian of `f`, of shape `out.shape + x.shape`.

    For pytrees, each leaf of the result's structure holds the argument's structure. With
    `has_aux`, the result is `(jacobian, aux)`.
    """
    selected = Argnums(argnums)

    def function(*args: Any, **kwargs: Any) -> Any:
        linear = linearize(f, args, kwargs, selected, has_aux)
        try:
            matrix = sweeps.jacobian_matrix(linear)
        finally:
            linear.recording.release()

        def block(out: Slot, x: Slot) -> Any:
            words = np.ascontiguousarray(matrix[out.start : out.stop, x.start : x.stop])
            form = x._replace(shape=out.shape + x.shape, is_array=out.is_array or x.is_array)
            return form.present(linear.recording.outer, words.reshape(-1))

        inputs, outputs = linear.inputs, linear.outputs
        rows = [
            unflatten(inputs.structure, [block(y, x) for x in inputs.slots]) for y in outputs.slots
        ]
        result = unflatten(outputs.structure, rows)
        return (result, linear.aux) if has_aux else result

    return _derived(function, "jacobian", f)


def hvp(f: Function) -> Function:
    """A function `(x, v, *args)` that multiplies `v` by the Hessian of `f(x, *args)` in `x`."""
    gradient, first = grad(f), Argnums(0)

    def function(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        linear = linearize(gradient, (x, *args), kwargs, first, False)
        try:
            return _pull_back(linear, v, "The vector", "x")  # a Hessian is its own transpose
        finally:
            linear.recording.release()

    return _derived(function, "hvp", f)
