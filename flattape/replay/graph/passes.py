"""Simplifies graphs. Each pass returns a graph that gives the same outputs, bit for bit."""

from collections.abc import Callable

import numpy as np

from flattape.replay.graph.graph import Graph
from flattape.replay.graph.op_codes import recipes
from flattape.tape.float_flags import take_range_flags
from flattape_kernels.cpu.replay import adjoint, passes
from flattape_kernels.cpu.replay import graph as g

Pass = Callable[[Graph], Graph]


def dead_code(graph: Graph) -> Graph:
    return compacted(graph.copy())


def compacted(own: Graph) -> Graph:
    """Drop the dead code in place, from a graph that nothing else refers to."""
    n_nodes, n_edges = passes.drop_dead_code(own.nodes, own.edges)
    return Graph(own.nodes[:n_nodes], own.edges[:n_edges], own.store)


def constant_folding(graph: Graph) -> Graph:
    graph, store = graph.copy(), graph.store
    is_marked = (graph.nodes[:, g.P0] > 0) & (graph.nodes[:, g.CODE] >= g.COPY)
    take_range_flags()
    folded = passes.fold_constants(graph.nodes, graph.edges, store.pool[: store.size])
    store.range_flags |= take_range_flags()
    store.append(folded)
    graph.nodes[is_marked & (graph.nodes[:, g.CODE] == g.VIEW), g.P0 :] = 0  # a mark is no stride
    return compacted(graph)


def peepholes(graph: Graph) -> Graph:
    graph = graph.copy()
    passes.apply_peepholes(graph.nodes, graph.edges, graph.store.pool)
    return compacted(graph)


def common_subexpressions(graph: Graph) -> Graph:
    graph = graph.copy()
    passes.share_common(graph.nodes, graph.edges)
    return compacted(graph)


def fused_sums(graph: Graph) -> Graph:
    return graph.with_tables(passes.with_fused_sums(graph.nodes, graph.edges))


def no_steering(graph: Graph) -> Graph:
    """Turn STOP and ATTACH, which only steer derivatives, into copies. Differentiate first."""
    nodes = graph.nodes
    only_steers = (nodes[:, g.CODE] == g.STOP) | (nodes[:, g.CODE] == g.ATTACH)
    if not only_steers.any():
        return graph
    nodes, edges, store = graph.copy()
    nodes[only_steers, g.CODE], nodes[only_steers, g.COUNT] = g.COPY, 1
    return compacted(Graph(nodes, edges, store))


def needs_derivative(graph: Graph, wanted: list[int]) -> np.ndarray:
    """Mark the nodes that lie on a smooth path from one of the `wanted` inputs to an output."""
    is_wanted = np.zeros(max([*graph.inputs(), *wanted], default=0) + 1, bool)
    is_wanted[wanted] = True
    return adjoint.needs_derivative(graph.nodes, graph.edges, recipes().table, is_wanted)


SIMPLIFICATIONS: list[Pass] = [
    dead_code,
    constant_folding,
    peepholes,
    common_subexpressions,
    fused_sums,
]
