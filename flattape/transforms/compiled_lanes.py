"""`vmap` of an `@njit` function, or of its gradient: the loop over the lanes is compiled too."""

from typing import Any

import numpy as np

from flattape.lifting import call_lifted
from flattape.lifting.recipes import Recipe, recipe_of
from flattape.native import call as native
from flattape.native.wrappers import wrapper_of
from flattape.transforms.axes import Arguments


def in_compiled_code(function: Any, given: Arguments) -> list[Any] | None:
    """The result of each lane, unless compiled code cannot make this call."""
    args, kwargs = given.of_lane(given.mapped)
    is_mapped = [any(arg is array for array in given.mapped) for arg in args]
    is_also_shared = any(x is array for x in given.shared for array in given.mapped)
    if kwargs or sum(is_mapped) != len(given.mapped) or is_also_shared:
        return None
    if recipe := recipe_of(function):
        is_gradient = hasattr(function, "_numba_type_") and native.is_compiled(recipe.f)
        if not is_gradient or not _are_differentiable(recipe, args):
            return None
        function = native.caller_of(function, len(args))
    names = [f"x{i}" for i in range(len(args))]
    lane = ", ".join(name + "[i]" * flag for name, flag in zip(names, is_mapped, strict=True))
    body = f"return [f({lane}) for i in range(n)]"
    return call_lifted(wrapper_of(function, ", ".join(["n", *names]), body, 0), given.count, *args)


def _are_differentiable(recipe: Recipe, args: tuple[Any, ...]) -> bool:
    chosen = [
        args[i] for i in np.atleast_1d(recipe.options["argnums"]) if -len(args) <= i < len(args)
    ]
    return all(isinstance(x, float) or getattr(x, "dtype", None) == np.float64 for x in chosen)
