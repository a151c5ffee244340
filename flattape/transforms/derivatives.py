"""Defines `grad`, `value_and_grad`, `jvp` and `vjp`."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from flattape.errors import InputTypeError, describe
from flattape.introspect.recipes import Recipe, recipes
from flattape.native.api.gradient_type import compile_as_transform
from flattape.transforms.core.argnums import all_of
from flattape.transforms.core.linearize import transformed
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.gradient import gradient_function, read_options
from flattape.transforms.jitted import Jitted
from flattape.transforms.sweep import non_finite, sweeps
from flattape.transforms.ties.settling import settled
from flattape.transforms.transformed import Transformed


def derived(function: Function, transform: Function, f: Function, **options: object) -> Function:
    """Make the result of `transform(f, **options)` from the `function` that records `f`.

    It gets a name, and a recipe to be pickled by. The derivative of a jitted `f` is jitted too,
    unless it is sparse.
    """
    name = transform.__name__
    check_callable(name, f)
    if type(f) is Jitted:
        inner = transform(f.function, **options)
        return inner if options.get("sparse") else f.around(inner)
    transformed.add(function)
    made = Transformed(function)
    vars(made).update(vars(function))
    made.__name__ = made.__qualname__ = f"{name}({getattr(f, '__name__', 'f')})"
    recipes[made] = Recipe(transform, f, options)
    return made


def value_and_grad(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Return a function that gives `f`'s value and its gradient.

    `f` is Python or `@njit`, and returns one number. The arguments that `argnums` selects are
    floats, arrays or pytrees of them; the gradient has the same structure, or is a tuple of such if
    `argnums` is. With `has_aux`, `f` returns `(value, aux)` and the result is
    `((value, aux), gradient)`. If `f` is `@njit`, compiled code can call the function too.
    """
    function = gradient_function(f, argnums, has_aux, True)
    return derived(function, value_and_grad, f, argnums=argnums, has_aux=has_aux)


def grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the gradient of `f`, or `(gradient, aux)` with `has_aux`.

    The arguments are those of `value_and_grad`.
    """
    function = gradient_function(f, argnums, has_aux, False)
    return derived(function, grad, f, argnums=argnums, has_aux=has_aux)


compile_as_transform(value_and_grad, True, read_options)
compile_as_transform(grad, False, read_options)


def jvp(
    f: Function, primals: Sequence[object], tangents: Sequence[object], has_aux: bool = False
) -> Any:
    """Return `f(*primals)` and its derivative along `tangents`; then `aux`, with `has_aux`."""
    check_callable("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        cause = "jvp takes the primals and the tangents as tuples, with an item for each argument."
        raise InputTypeError(describe(cause, "Write jvp(f, (x,), (v,))."))
    with settled(f, tuple(primals), all_of(len(primals)), has_aux=has_aux) as linear:
        non_finite.check_value(linear)
        result = linear.value, pushed_forward(linear, tuple(tangents))
        return (*result, linear.aux) if has_aux else result


def pushed_forward(linear: Linearization, tangent: object) -> Any:
    """Return the tangent of a recorded call's result, given a pytree of its inputs' tangents."""
    seeds_level, seeds = linear.inputs.pack(tangent, "A tangent", "the primals")
    level = sweeps.level_for(linear.recording, seeds_level)
    tangents = sweeps.push_forward(linear, level, seeds)
    non_finite.check_forward_sweep(linear, seeds, tangents)
    return linear.outputs.unpack(level, tangents)


def pulled_back(linear: Linearization, cotangent: object) -> Any:
    """Return the cotangents of a recorded call's inputs, given a pytree of its result's."""
    seeds_level, seeds = linear.outputs.pack(cotangent, "The cotangent", "the function's result")
    level = sweeps.level_for(linear.recording, seeds_level)
    non_finite.check_value(linear, seeds)
    adjoints = sweeps.pull_back(linear, level, seeds)
    non_finite.check_reverse_sweep(linear, seeds, adjoints)
    return linear.inputs.unpack(level, adjoints)


def vjp(f: Function, *primals: object, has_aux: bool = False) -> Any:
    """Return `f(*primals)` and its pullback; then `aux`, with `has_aux`.

    The pullback maps a cotangent, shaped like `f`'s result, to a tuple with one for each primal. It
    can be called many times, and keeps the tape until it is collected.
    """
    check_callable("vjp", f)
    linear = settled(f, primals, all_of(len(primals)), has_aux=has_aux)
    one_sweep_at_a_time = threading.Lock()

    def pullback(cotangent: object) -> tuple[object, ...]:
        with one_sweep_at_a_time:
            return pulled_back(linear, cotangent)

    weakref.finalize(pullback, linear.recording.release)
    non_finite.check_value(linear)
    return (linear.value, pullback, linear.aux) if has_aux else (linear.value, pullback)
