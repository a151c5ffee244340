"""Batches a graph: like operations that do not wait for each other become one."""

from typing import NamedTuple

import numpy as np

from flattape.replay.graph.graph import Graph
from flattape_kernels.cpu.replay import batches, schedule
from flattape_kernels.cpu.replay import graph as g

STRATEGIES = ("agenda", "depth")
# The fewest members for which gathering a batch's operands pays.
_FEWEST_SCALARS, _FEWEST_ARRAYS, _FEWEST_PRODUCTS = 8, 4, 2
_FEWEST_USES = 4  # of a small operand, for its users to be kept apart from others
_LONG = 10_000  # nodes
_STEP_COST = 16  # of starting an operation on arrays, where one on scalars costs 1


class Schedule(NamedTuple):
    """An order for a graph's nodes, cut into batches."""

    order: np.ndarray  # of the nodes, without the views
    ends: np.ndarray  # of the batches in that order


def shared_sides(graph: Graph) -> np.ndarray:
    """Return which operand of each product or gather has the most uses; -1 if none stands out.

    Such nodes need their operands in memory, so they are batched by the one that they share.
    """
    nodes, edges, _ = graph
    sides = np.full(len(nodes), -1)
    which = np.flatnonzero((nodes[:, g.CODE] >= g.PRODUCT) & (nodes[:, g.CODE] <= g.GATHER))
    if len(which):
        words, lengths = edges[nodes[which, g.FIRST][:, None] + [0, 1]].transpose(2, 0, 1)
        _, inverse, counts = np.unique(words.ravel(), return_inverse=True, return_counts=True)
        uses = counts[inverse].reshape(words.shape)
        uses[(uses < _FEWEST_USES) & (lengths <= schedule.LARGE)] = 0
        sides[which] = np.where(uses.any(axis=1), np.argmax((uses << 32) + lengths, axis=1), -1)
    return sides


def schedules(graph: Graph, is_active: np.ndarray, strategies: tuple[str, ...]) -> list[Schedule]:
    """Return a schedule for each strategy. Active nodes are never batched with passive ones."""
    nodes, edges, _ = graph
    signatures = schedule.signatures(nodes, edges, shared_sides(graph), is_active)
    _, groups, counts = np.unique(signatures, return_inverse=True, return_counts=True)
    found = []
    for strategy in strategies:
        if strategy == "depth":
            turns = 2 * (schedule.depths(nodes, edges) * len(counts) + groups)
        else:
            by_urgency = np.argsort(-schedule.heights(nodes, edges), kind="stable")
            turns = schedule.agenda(nodes, edges, groups, counts, by_urgency)
        turns[-1] = turns.max() + 1
        found.append(_in_turns(nodes, turns))
    return found


def _in_turns(nodes: np.ndarray, turns: np.ndarray) -> Schedule:
    """Make a batch of the nodes of each turn, unless the turn is odd or has too few to pay."""
    codes = nodes[:, g.CODE]
    order = np.flatnonzero((codes != g.VIEW) & (codes != g.POOL))
    order = order[np.argsort(turns[order], kind="stable")]
    is_last = np.append(np.diff(turns[order]) != 0, True) | (turns[order] % 2 == 1)
    ends = np.flatnonzero(is_last)
    leaders, counts = order[ends], np.diff(ends, prepend=-1)
    fewest = np.where(nodes[leaders, g.SIZE] == 1, _FEWEST_SCALARS, _FEWEST_ARRAYS)
    fewest[codes[leaders] < g.COPY] = _FEWEST_ARRAYS
    fewest[(codes[leaders] == g.PRODUCT) | (codes[leaders] == g.GATHER)] = _FEWEST_PRODUCTS
    return Schedule(order, np.flatnonzero(is_last | np.repeat(counts < fewest, counts)) + 1)


def cost(graph: Graph, plan: Schedule) -> int:
    """Estimate what differs between schedules: starting each batch, and reading its matrices."""
    nodes, leaders = graph.nodes, plan.order[plan.ends - 1]
    is_scalar = (nodes[leaders, g.SIZE] == 1) & (np.diff(plan.ends, prepend=0) == 1)
    firsts = nodes[leaders[nodes[leaders, g.CODE] == g.PRODUCT], g.FIRST]
    matrices = graph.edges[firsts[:, None] + [0, 1], g.LENGTH].sum()
    return int(_STEP_COST * len(leaders) - (_STEP_COST - 1) * is_scalar.sum() + matrices // 8)


def is_sequential(graph: Graph, plan: Schedule) -> bool:
    """Say whether the graph is a long stretch of scalars, of which hardly any would be batched."""
    is_narrow = len(plan.ends) > max(_LONG, 0.9 * len(graph.nodes))
    return (
        is_narrow
        and not graph.having(g.PRODUCT)
        and np.count_nonzero(graph.nodes[:, g.SIZE] > 1) < len(graph.nodes) // 100
    )


def batched(graph: Graph, plan: Schedule) -> tuple[Graph, np.ndarray]:
    """Return the graph with each batch as one node, and each old node's word in it."""
    tables, place = batches.batched(graph.nodes, graph.edges, *plan)
    return graph.with_tables(tables), place
