"""Defines `hvp`, as the gradient of the slope along a vector.

Recorded, a forward sweep makes fewer nodes than a reverse one, and none where `f` is linear. A
tape with blocks is swept backwards all the same, since a custom rule has only a reverse step.
"""

from typing import Any

import numpy as np

from flattape.eager.rules.products import product
from flattape.eager.values.array import wrap
from flattape.eager.values.stand_in import RealScalar
from flattape.native.api.gradient_entry import ProductEntryPoints
from flattape.native.calls import call as native
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.linearize import transformed
from flattape.transforms.core.user_code import Function
from flattape.transforms.derivatives import derived, grad
from flattape.transforms.gradient import scalar_node, through_entry_points
from flattape.transforms.sweep import sweeps
from flattape.transforms.ties.settling import settled


def hvp(f: Function) -> Function:
    """Return a function of `(x, v, *args)`: the Hessian of `f(x, *args)` in `x`, times `v`."""

    def slope(x: object, v: object, /, *args: object, **kwargs: object) -> RealScalar:
        with settled(f, (x, *args), FIRST, kwargs) as linear:
            recording, node = linear.recording, scalar_node(linear)
            seeds_level, seeds = linear.inputs.pack(v, "The vector", "x")
            level = sweeps.level_for(recording, seeds_level)
            if not recording.segments.blocks():
                return wrap(level, sweeps.push_forward(linear, level, seeds)[0])
            adjoints = sweeps.gradient(recording, recording.outer, node, len(seeds))
            gradient = adjoints[FIRST_INPUT : FIRST_INPUT + len(seeds)].copy()
            with np.errstate(all="ignore"):
                return product(wrap(level, gradient), wrap(level, seeds))

    transformed.add(slope)
    vars(slope)["__wrapped__"] = f
    general = grad(slope)

    def reordered(x: np.ndarray, *rest: Any) -> tuple[object, None]:
        return general(x, rest[-1].reshape(x.shape), *rest[:-1]), None

    compiled = native.is_compiled(f) and through_entry_points(f, ProductEntryPoints(f), reordered)

    def function(x: object, v: Any, *args: object, **kwargs: object) -> object:
        is_usual = type(x) is type(v) is np.ndarray and x.shape == v.shape and v.dtype == float
        if compiled and is_usual and not kwargs:
            return compiled(x, *args, v.flatten())[0]
        return general(x, v, *args, **kwargs)

    return derived(function, hvp, f)
