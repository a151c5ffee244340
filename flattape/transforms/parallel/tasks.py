"""Defines the tasks that a worker computes for one shard. All can be pickled.

A task takes the call, the shard, a sample of what it gave the first time, and flat arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.operands import plain
from flattape.eager.values.stand_in import RealArray
from flattape.errors import NotRepeatableError, name_of
from flattape.transforms.checkpoints.recomputed import swept
from flattape.transforms.closures.skeletons import agree, sample_of
from flattape.transforms.core.argnums import FIRST, all_of
from flattape.transforms.core.leaves import Layout
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.results import ONE_NUMBER
from flattape.transforms.core.user_code import fail
from flattape.transforms.jacobians import matrix_of
from flattape.transforms.parallel.compiled_shards import value_and_gradient
from flattape.transforms.parallel.shard_call import ShardCall
from flattape.transforms.ties.settling import settled

MOST_RESULTS = 32  # past which their Jacobian is not worked out in advance

FlatArrays = tuple[RealArray, ...]
Task = Callable[..., FlatArrays]


class Found(NamedTuple):
    """What a shard gave: the layout of its result, and flat arrays."""

    layout: Layout
    arrays: FlatArrays  # the value, and then the Jacobian unless that is large


def first_run(call: ShardCall, shard: object, sample: None, x: np.ndarray) -> Found:
    """Compute a shard's value at a plain `x`, and its Jacobian unless that is large."""
    arrays = value_and_gradient(call, shard, x)
    return Found(ONE_NUMBER, arrays) if arrays else _linearized(call, shard, x)


def again(
    layout: Layout, call: ShardCall, shard: object, sample: np.ndarray, x: Array
) -> FlatArrays:
    """Compute the first run's arrays again from a traced `x`, and check them against `sample`."""
    if layout.size <= MOST_RESULTS:
        arrays = _linearized(call, shard, x).arrays
    else:
        arrays = (wrap(*layout.pack(call(shard, x), "The result", "the first run's")),)
    found = sample_of(plain(arrays[0]))
    if found.shape != sample.shape or not agree(found, sample):
        cause = f"{name_of(call.f)} gave something else when a derivative ran it again."
        fix = "Leave the shards alone until the transform ends, and give each its own default_rng."
        fail(NotRepeatableError, cause, fix, call.f)
    return arrays


def derivative(
    task: Task,
    is_forward: bool,
    count: int,
    call: ShardCall,
    shard: object,
    sample: np.ndarray,
    *arrays: RealArray,
) -> FlatArrays:
    """Record `task` on the first `count` arrays, and sweep it with the rest as seeds."""
    with linearize(partial(task, call, shard, sample), arrays[:count], all_of(count)) as linear:
        return swept(linear, is_forward, arrays[count:])


def _linearized(call: ShardCall, shard: object, x: RealArray) -> Found:
    with settled(partial(call, shard), (x,), FIRST) as linear:
        outer, layout = linear.recording.outer, linear.outputs
        parts = [layout.pack(linear.value, "The result", "itself")[1]]
        if layout.size <= MOST_RESULTS:
            parts.append(matrix_of(linear).ravel())
        return Found(layout, tuple(wrap(outer, part) for part in parts))
