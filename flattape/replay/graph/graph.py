"""Defines `Graph`, and the types of the values that go into and out of one.

`flattape_kernels.cpu.replay.graph` says what its tables mean.
"""

import threading
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flattape.device import DeviceArray
from flattape.eager.values.array import Array
from flattape.eager.values.traced import Traced
from flattape.replay.graph.op_codes import Code, recipes
from flattape_kernels.cpu.replay import graph as g

if TYPE_CHECKING:
    from flattape.replay.rules.opaque import Opaque

Run = tuple[int, int]  # a word, and the number of floats from there on

Number = float | np.number | np.bool_  # Python's integers and truths too
PlainValue = Number | np.ndarray
Input = PlainValue | Traced | DeviceArray  # what a program takes
Output = np.ndarray | Array | DeviceArray  # what it gives, which is flat


class Store:
    """Holds the constants and opaque steps that graphs refer to. Both lists only ever grow."""

    def __init__(self) -> None:
        self.pool = np.zeros(256)
        self.size = 0
        self.range_flags = 0  # of the overflows and underflows in folding constants
        self.calls: list[Opaque] = []
        self.lock = threading.RLock()  # held by whoever derives a graph from a finished one
        self.append(recipes().constants)

    def append(self, values: np.ndarray | np.float64) -> int:
        """Add constants to the pool, and return the word of the first."""
        start, self.size = self.size, self.size + values.size
        if self.size > len(self.pool):
            self.pool = np.concatenate([self.pool[:start], np.empty(2 * self.size - start)])
        self.pool[start : self.size] = values.ravel()
        return start

    def number_of(self, call: "Opaque") -> int:
        """Add an opaque step, and return the number by which a node refers to it."""
        self.calls.append(call)
        return len(self.calls) - 1


class Graph(NamedTuple):
    """A function as tables of nodes and of operands, with the store that they refer to.

    Its first output is its *guard sum*: a float that is 0 if all its guards have held.
    """

    nodes: np.ndarray
    edges: np.ndarray
    store: Store

    def operands(self, node: int) -> list[Run]:
        first, count = self.nodes[node, g.FIRST : g.COUNT + 1]
        return [(word, length) for word, length in self.edges[first : first + count].tolist()]

    def outputs(self) -> list[Run]:
        return self.operands(-1)

    def having(self, code: Code) -> list[int]:
        """Return the nodes that have this op code."""
        return np.flatnonzero(self.nodes[:, g.CODE] == code).tolist()

    def inputs(self) -> dict[int, int]:
        """Return the node of each input that is still in use, by the input's number."""
        return {int(self.nodes[node, g.P0]): node for node in self.having(g.INPUT)}

    def calls(self) -> dict[int, "Opaque"]:
        """Return the opaque steps, by node."""
        return {node: self.store.calls[self.nodes[node, g.P0]] for node in self.having(g.CALL)}

    @property
    def n_fused(self) -> int:
        """Count the nodes of a laid-out graph that are not tiles within a fused group."""
        is_tile = (self.nodes[:, g.CODE] >= g.COPY) & (self.nodes[:, g.P3] > 0)
        return len(self.nodes) - int(is_tile.sum())

    def copy(self) -> "Graph":
        return Graph(self.nodes.copy(), self.edges.copy(), self.store)

    def with_tables(self, tables: tuple[np.ndarray, np.ndarray]) -> "Graph":
        return Graph(tables[0], tables[1], self.store)

    def keeping(self, outputs: list[int]) -> "Graph":
        """Return the graph with only the outputs at these positions."""
        first, nodes = self.nodes[-1, g.FIRST], self.nodes.copy()
        nodes[-1, g.COUNT] = len(outputs)
        edges = np.concatenate([self.edges[:first], self.edges[first:][outputs]])
        return Graph(nodes, edges, self.store)
