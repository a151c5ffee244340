"""Moves the differentiated values of a graph a little, to learn which of its ties move with them.

A tie that stays, as on the diagonal of a distance matrix or behind a dead ReLU, does no harm.
"""

import numpy as np

from flattape.replay.graph.graph import Graph
from flattape.replay.graph.tie_sites import Mark, marks_of
from flattape_kernels.cpu.replay import graph as g

_STEP = 3e-6  # its square is still more than rounding, for a margin that only curves
_EDITS = {Mark.SCALED: (g.MULTIPLY, 1.0), Mark.SHIFTED: (g.ADD, 0.0)}


def nudged(graph: Graph) -> Graph:
    """Return the graph at a point nearby, with only exact ties left in its tie sums."""
    nodes, edges, store = graph = graph.copy()
    marks, random = marks_of(nodes), np.random.default_rng(0)
    for mark, (code, neutral) in _EDITS.items():
        for node in np.flatnonzero(marks == mark).tolist():
            steps = neutral + _STEP * random.uniform(1.0, 2.0, nodes[node, g.SIZE])
            nodes[node, g.CODE], edges[nodes[node, g.FIRST] + 1, g.WORD] = code, store.append(steps)
    nodes[marks == Mark.LASTING, g.CODE] = g.SUBTRACT
    return graph
