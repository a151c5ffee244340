"""A graph as Python holds it. `flattape_kernels.cpu.replay.graph` says what its tables mean."""

import threading
from typing import Any, NamedTuple

import numpy as np

from flattape.replay.graph.op_codes import recipes
from flattape_kernels.cpu.replay import graph as g

Run = tuple[int, int]  # a word, and the number of floats from there on


class Store:
    """The constants and opaque functions that graphs refer to. Both lists only ever grow."""

    def __init__(self) -> None:
        self.pool = np.zeros(256)
        self.size = 0
        self.calls: list[Any] = []
        self.lock = threading.RLock()  # held by whoever derives a graph from a finished one
        self.append(recipes().constants)

    def append(self, values: np.ndarray) -> int:
        start, self.size = self.size, self.size + values.size
        if self.size > len(self.pool):
            self.pool = np.concatenate([self.pool[:start], np.empty(2 * self.size - start)])
        self.pool[start : self.size] = values.ravel()
        return start

    def number_of(self, call: Any) -> int:
        self.calls.append(call)
        return len(self.calls) - 1


class Graph(NamedTuple):
    """Its first output is its *fault*: a float that is 0 if all its guards have held."""

    nodes: np.ndarray
    edges: np.ndarray
    store: Store

    def operands(self, node: int) -> list[Run]:
        first, count = self.nodes[node, g.FIRST : g.COUNT + 1]
        return [(word, length) for word, length in self.edges[first : first + count].tolist()]

    def outputs(self) -> list[Run]:
        return self.operands(-1)

    def having(self, code: Any) -> list[int]:
        return np.flatnonzero(self.nodes[:, g.CODE] == code).tolist()

    def inputs(self) -> dict[int, int]:
        """The node of each input that is still in use, by its number."""
        return {int(self.nodes[node, g.P0]): node for node in self.having(g.INPUT)}

    def calls(self) -> dict[int, Any]:
        return {node: self.store.calls[self.nodes[node, g.P0]] for node in self.having(g.CALL)}

    @property
    def n_fused(self) -> int:
        """Once it is laid out, the number of its nodes that are not tiles."""
        is_tile = (self.nodes[:, g.CODE] >= g.COPY) & (self.nodes[:, g.P3] > 0)
        return len(self.nodes) - int(is_tile.sum())

    def copy(self) -> "Graph":
        return Graph(self.nodes.copy(), self.edges.copy(), self.store)

    def with_tables(self, tables: tuple[np.ndarray, np.ndarray]) -> "Graph":
        return Graph(tables[0], tables[1], self.store)

    def keeping(self, outputs: list[int]) -> "Graph":
        """With just these of its outputs."""
        first, nodes = self.nodes[-1, g.FIRST], self.nodes.copy()
        nodes[-1, g.COUNT] = len(outputs)
        edges = np.concatenate([self.edges[:first], self.edges[first:][outputs]])
        return Graph(nodes, edges, self.store)
