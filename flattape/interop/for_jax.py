"""Wraps a function as a JAX callback, with a reverse-mode rule that is such a callback too."""

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.stand_in import Real, Shape
from flattape.errors import ArgumentError, InputTypeError, OutputTypeError, describe, name_of
from flattape.interop.flat_calls import (
    Flat,
    Repeatable,
    as_argument,
    as_results,
    frozen,
    library,
    linearized,
    replaced,
    reverse_of,
)
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.core.user_code import Function, check_callable, fail

if TYPE_CHECKING:
    from jax import Array, custom_vjp
    from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
    from jax.tree_util import PyTreeDef

    # The arguments; those that move, by position; and their gradients if the result is a number.
    Residuals = tuple[list[Array], dict[int, Array], list[Array] | None]


def to_jax(f: Function, result_like: object = None) -> Function:
    """Wrap `f` for JAX's arrays, under `jax.jit`, `jax.vmap` and reverse mode of any order.

    `f` gets float64 arrays, and floats for 0-d ones. What is not JAX's is passed on as it is.
    `result_like` is a pytree with the result's shapes. Without it `f` is called once more for each
    set of shapes, and if JAX has no values yet, on ones.
    """
    check_callable("to_jax", f)
    jax = library("jax", "to_jax")
    known: dict[Hashable, tuple[PyTreeDef, list[Shape]]]  # the result, by the arguments' forms
    tree, known = jax.tree_util, {}

    def function(*args: object, **kwargs: object) -> object:
        leaves, structure = tree.tree_flatten((args, kwargs))
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        arrays = [leaves[i] for i in positions]
        static = frozen(replaced(leaves, positions, [None] * len(positions)))  # and no tracer

        def call(*values: ArrayLike) -> object:
            args, kwargs = structure.unflatten(replaced(frozen(static), positions, values))
            return call_lifted(f, *args, **kwargs)

        key = structure, *map(_signature, leaves)
        if key not in known:
            example = _example(jax, f, call, arrays) if result_like is None else result_like
            results, outputs = tree.tree_flatten(example)
            known[key] = outputs, [tuple(getattr(x, "shape", ())) for x in results]
        outputs, shapes = known[key]

        def flat(*values: ArrayLike) -> "list[Real]":
            results, own = tree.tree_flatten(call(*values))
            if own != outputs:
                cause = f"{name_of(f)} returned {own}, where JAX was told of {outputs}."
                fail(OutputTypeError, cause, "Give result_like the result's own structure.", f)
            return as_results(results)

        return outputs.unflatten(_differentiable(jax, Repeatable(f, flat, flat), shapes)(*arrays))

    return functools.update_wrapper(function, f, updated=())


def _signature(leaf: Any) -> tuple[Shape, str] | int | np.integer | str | type:
    """Return as much of an argument's leaf as may decide the result's shapes."""
    if hasattr(leaf, "shape") and not isinstance(leaf, np.integer):
        return leaf.shape, str(leaf.dtype)
    return leaf if isinstance(leaf, int | np.integer | str) else type(leaf)


def _example(jax: ModuleType, f: Function, call: Function, arrays: list["Array"]) -> object:
    """Run the call once to see its result's shapes, on ones where JAX has no values yet."""

    def value(array: "Array") -> "np.ndarray | complex":
        if not isinstance(array, jax.core.Tracer):
            return as_argument(array)
        return as_argument(np.full(array.shape, _is_float(jax, array), array.dtype))

    try:
        with np.errstate(all="ignore"):
            return call(*map(value, arrays))
    except Exception as error:
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            cause = (
                f"{name_of(f)} failed on the ones that were to show its result's shapes: {error}"
            )
            fix = "Tell them to to_jax: result_like=0.0 for one number, or an array of that shape."
            raise ArgumentError(describe(cause, fix)) from error
        raise


def _is_float(jax: ModuleType, array: "Array") -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.numpy.floating))


def _differentiable(
    jax: ModuleType, flat: Flat, shapes: list[Shape]
) -> Callable[..., list["Array"]]:
    """Wrap a flat call, whose results have these shapes, as a callback with a `custom_vjp`."""
    function: custom_vjp

    def called(*arrays: "Array") -> "list[Array]":
        dtype = jax.numpy.result_type(float, *[x for x in arrays if _is_float(jax, x)])

        def on_host(*values: "np.ndarray | Array") -> "list[np.ndarray]":
            return [np.asarray(x, dtype) for x in flat(*map(as_argument, values))]

        forms = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return jax.pure_callback(on_host, forms, *arrays, vmap_method="sequential")

    def forward(*primals: "CustomVJPPrimal") -> "tuple[list[Array], Residuals]":
        arrays = [primal.value for primal in primals]
        if any(x.perturbed and jax.numpy.iscomplexobj(x.value) for x in primals):
            cause = "An argument to differentiate is complex, but must be real."
            raise InputTypeError(describe(cause, "Pass its real and imaginary parts separately."))
        # Its keys stay Python's integers on the way to `backward`.
        moving = {
            i: x.value for i, x in enumerate(primals) if x.perturbed and _is_float(jax, x.value)
        }
        if shapes != [()]:
            return function(*arrays), (arrays, moving, None)

        # This takes one recording, where `reverse_of` would need a second.
        def with_gradient(*values: ArrayLike) -> "list[Real]":
            results, pullback = linearized(flat, values, list(moving))
            return [*results, *pullback([1.0])]

        both = _differentiable(jax, with_gradient, [(), *(x.shape for x in moving.values())])
        value, *gradients = both(*arrays)
        return [value], (arrays, moving, gradients)

    def backward(
        residuals: "Residuals", cotangents: "list[Array | np.ndarray | SymbolicZero]"
    ) -> "tuple[Array | None, ...]":
        (arrays, moving, gradients), zero = residuals, jax.custom_derivatives.SymbolicZero
        seeds = [jax.numpy.zeros(x.shape, x.dtype) if type(x) is zero else x for x in cotangents]
        if gradients is None:
            reverse = reverse_of(flat, len(arrays), list(moving))
            found = _differentiable(jax, reverse, [x.shape for x in moving.values()])(
                *arrays, *seeds
            )
        else:  # zero wins
            is_kept = [(seeds[0] != 0) | jax.numpy.isfinite(x) for x in gradients]
            found = [
                seeds[0] * jax.numpy.where(k, x, 0) for k, x in zip(is_kept, gradients, strict=True)
            ]
        found = [x.astype(y.dtype) for x, y in zip(found, moving.values(), strict=True)]
        return tuple(replaced([None] * len(arrays), list(moving), found))

    function = jax.custom_vjp(called)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
