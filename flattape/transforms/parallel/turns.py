"""Decides whether the shards of a sum must take turns, because they could race for an object."""

from collections import Counter
from typing import Any

import numpy as np

from flattape.introspect.objects import ObjectGraph
from flattape.introspect.search import reachable
from flattape.transforms.closures.strided_copies import overlapping
from flattape.transforms.parallel.shard_call import ShardCall
from flattape.transforms.parallel.writes.calls import written_by


def must_take_turns(call: ShardCall, shards: list[Any]) -> bool:
    """Say whether the function may write to anything but what its own shard alone can reach."""
    written = {id(x): x for x in written_by(call.f, shards, *([x] for x in call.params))}
    if not written:
        return False
    graphs = list(map(ObjectGraph, shards))
    counts = Counter(key for graph in graphs for key in graph.objects)
    if any(counts[key] != 1 for key in written):
        return True
    common = list(reachable([call.f, call.params]))
    if any(id(x) in written for x in common):
        return True
    own = [(i, x) for i, graph in enumerate(graphs) for x in graph.leaves.values()]
    arrays = [(i, x) for i, x in own + [(-1, x) for x in common] if isinstance(x, np.ndarray)]
    for *_, members in overlapping([x for _, x in arrays]):
        group = [arrays[k] for k in members]
        for i, target in [pair for pair in group if id(pair[1]) in written]:
            if any(i != j and np.shares_memory(target, x) for j, x in group):
                return True
    return False
