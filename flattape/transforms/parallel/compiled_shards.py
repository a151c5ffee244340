"""Differentiates the usual shard, an `@njit` function that gives a number, in compiled code."""

import numpy as np
import optree

from flattape.native.api.gradient import Declined, GradientSpec
from flattape.native.api.gradient_entry import GradientEntryPoints
from flattape.native.calls.call import is_compiled
from flattape.transforms.gradient import may_bypass_python
from flattape.transforms.parallel.shard_call import Hole, ShardCall
from flattape.transforms.parallel.sharing import unwritten


def value_and_gradient(
    call: ShardCall, shard: object, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a shard's value and gradient in `x`, or None, with nothing run, if this cannot serve.

    Each parameter must be wholly traced or not at all.
    """
    if not is_compiled(call.f) or not may_bypass_python(()):
        return None
    args, positions, holes, numbers = [shard, *call.params], [], [], []
    for position, param in enumerate(call.params, 1):
        leaves, structure = optree.tree_flatten(param)
        if any(type(leaf) is Hole for leaf in leaves):
            if not all(type(leaf) is Hole and leaf.is_handle.all() for leaf in leaves):
                return None
            own = [hole.filled_plainly(x) for hole in leaves]
            args[position] = structure.unflatten(own)
            positions.append(position)
            holes += leaves
            numbers += own
    if not holes:
        return None
    arrays = [number for number in numbers if type(number) is np.ndarray]
    spec = GradientSpec(tuple(positions), False, False, True)
    try:
        with unwritten(call.f, arrays):
            value, gradients = GradientEntryPoints(call.f, lambda _: spec)[len(args)](*args)
    except Declined:
        return None
    gradient = np.zeros(len(x))
    for hole, part in zip(holes, optree.tree_leaves(gradients), strict=True):
        gradient[hole.start :][: hole.passive.size] += np.ravel(part)
    return np.array([value]), gradient
