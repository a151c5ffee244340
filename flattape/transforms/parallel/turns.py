"""Decides whether the shards of a sum must take turns, because they could race for an object."""

from typing import Any

import numpy as np

from flattape.introspect.objects import ObjectGraph
from flattape.transforms.closures.strided_copies import overlapping
from flattape.transforms.parallel.shard_call import ShardCall
from flattape.transforms.parallel.writes.calls import written_by


def must_take_turns(call: ShardCall, shards: list[Any]) -> bool:
    """Say whether the function may write to anything but what belongs to its own shard."""
    if all(type(shard) is np.ndarray for shard in shards):
        shards = shards if len(overlapping(shards)) < len(shards) else []
    try:
        written = written_by(call.f, shards, call.params)
    except Exception:  # an object cannot be looked at, or the calls go too deep
        return True
    graphs = [ObjectGraph(shard) for shard in shards] if written else []
    return any(sum(_holds(graph, item) for graph in graphs) != 1 for item in written)


def _holds(graph: ObjectGraph, item: object) -> bool:
    if not isinstance(item, np.ndarray):
        return id(item) in graph.objects
    return any(
        isinstance(x, np.ndarray) and np.shares_memory(x, item) for x in graph.leaves.values()
    )
