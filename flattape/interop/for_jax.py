"""Wraps a function as a JAX callback, with a reverse-mode rule that is such a callback too."""

import functools
from collections.abc import Callable, Hashable, Sequence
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
from flattape.interop.subnormals import keeping_subnormals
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
    `result_like` is a pytree with the result's shapes. Without it `f` is called once more whenever
    JAX traces the call, and if JAX has no values yet, on ones.
    """
    check_callable("to_jax", f)
    jax = library("jax", "to_jax")
    known: dict[Hashable, tuple[PyTreeDef, list[Shape]]]  # the last result, by the arguments' forms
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
        try:
            example = _example(jax, f, call, arrays) if result_like is None else result_like
        except _NoExample as failure:
            if key not in known:
                raise ArgumentError(*failure.args) from failure.__cause__
        else:
            results, outputs = tree.tree_flatten(example)
            known[key] = outputs, [tuple(getattr(x, "shape", ())) for x in results]
            if result_like is None and not any(isinstance(x, jax.core.Tracer) for x in arrays):
                dtype = _result_type(jax, arrays)
                found = [np.array(x, dtype) for x in as_results(results)]
                return outputs.unflatten(map(jax.numpy.asarray, found))
        outputs, shapes = known[key]

        def flat(*values: ArrayLike) -> "list[Real]":
            results, own = tree.tree_flatten(call(*values))
            if own != outputs:
                cause = f"{name_of(f)} returned {own}, where JAX was told of {outputs}."
                fail(OutputTypeError, cause, "Give result_like the result's own structure.", f)
            found = as_results(results)
            if (own := list(map(np.shape, found))) != shapes:
                cause = f"{name_of(f)} returned the shapes {own}, where JAX was told of {shapes}."
                fail(OutputTypeError, cause, "Give result_like the result's own shapes.", f)
            return found

        return outputs.unflatten(_differentiable(jax, Repeatable(f, flat, flat), shapes)(*arrays))

    return functools.update_wrapper(function, f, updated=())


def _signature(leaf: Any) -> tuple[Shape, str] | int | np.integer | str | type:
    """Return the part of an argument's leaf that most often decides the result's shapes."""
    if hasattr(leaf, "shape") and not isinstance(leaf, np.integer):
        return leaf.shape, str(leaf.dtype)
    return leaf if isinstance(leaf, int | np.integer | str) else type(leaf)


class _NoExample(Exception):
    """The function failed on invented values. The argument is the text of an error for that."""


def _example(jax: ModuleType, f: Function, call: Function, arrays: list["Array"]) -> object:
    """Run the call once to see its result's shapes, on ones where JAX has no values yet."""
    known = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in arrays]
    values = [
        np.full(array.shape, _is_float(jax, array), array.dtype) if x is None else x
        for x, array in zip(known, arrays, strict=True)
    ]
    is_invented = any(x is None for x in known)
    try:
        with keeping_subnormals(), np.errstate(all="ignore" if is_invented else None):
            return call(*map(as_argument, values))
    except Exception as error:
        if not is_invented:
            raise
        cause = f"{name_of(f)} failed on the ones that were to show its result's shapes: {error}"
        fix = "Tell them to to_jax: result_like=0.0 for one number, or an array of that shape."
        raise _NoExample(describe(cause, fix)) from error


def _result_type(jax: ModuleType, arrays: Sequence["Array"]) -> np.dtype:
    return jax.numpy.result_type(float, *[x for x in arrays if _is_float(jax, x)])


def _is_float(jax: ModuleType, array: "Array") -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.numpy.floating))


def _differentiable(
    jax: ModuleType, flat: Flat, shapes: list[Shape]
) -> Callable[..., list["Array"]]:
    """Wrap a flat call, whose results have these shapes, as a callback with a `custom_vjp`."""
    function: custom_vjp

    def called(*arrays: "Array") -> "list[Array]":
        dtype = _result_type(jax, arrays)

        def on_host(*values: "np.ndarray | Array") -> "list[np.ndarray]":
            with keeping_subnormals():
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
