"""`hvp`: the gradient of the slope along a vector.

Recorded, a forward sweep makes fewer nodes than a reverse one, and none where `f` is linear. A
tape with blocks is swept backwards all the same, since a custom rule has only a pullback.
"""

from typing import Any

import numpy as np

from flattape.eager.rules.products import product
from flattape.eager.values.array import wrap
from flattape.native.api.gradient_entry import ProductEntryPoints
from flattape.native.calls import call as native
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.linearize import linearize, transformed
from flattape.transforms.derivatives import Function, derived, grad
from flattape.transforms.gradient import scalar_node, through_entry_points
from flattape.transforms.sweep import sweeps


def hvp(f: Function) -> Function:
    """A function `(x, v, *args)` that multiplies `v` by the Hessian of `f(x, *args)` in `x`."""

    def slope(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        with linearize(f, (x, *args), FIRST, kwargs) as linear:
            recording, node = linear.recording, scalar_node(linear)
            seeds_level, seeds = linear.inputs.pack(v, "The vector", "x")
            level = sweeps.level_for(recording, seeds_level)
            if not recording.segments.blocks():
                return wrap(level, sweeps.push_forward(linear, level, seeds)[0])
            adjoints = sweeps.gradient(recording, recording.outer, node)
            gradient = adjoints[FIRST_INPUT : FIRST_INPUT + len(seeds)].copy()
            with np.errstate(all="ignore"):
                return product(wrap(level, gradient), wrap(level, seeds))

    transformed.add(slope)
    general = grad(slope)

    def reordered(x: Any, *rest: Any) -> Any:
        return general(x, rest[-1].reshape(x.shape), *rest[:-1]), None

    compiled = native.is_compiled(f) and through_entry_points(f, ProductEntryPoints(f), reordered)

    def function(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = type(x) is type(v) is np.ndarray and x.shape == v.shape and v.dtype == float
        if compiled and is_usual and not kwargs:
            return compiled(x, *args, v.flatten())[0]
        return general(x, v, *args, **kwargs)

    return derived(function, hvp, f)
