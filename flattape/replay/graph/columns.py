"""Splits arrays of many short rows into their columns, for a plan on the CPU.

Broadcasting and reducing along a short last axis costs a loop for each row, and ends a fused group.
Between columns both are plain elementwise operations, of one length, which all fuse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flattape.replay.graph.graph import Graph, Run
from flattape.replay.graph.op_codes import Code
from flattape.replay.graph.passes import compacted
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.adjoint import POOLED_ZERO
from flattape_kernels.cpu.replay.layout import mark_dependents

WIDEST, FEWEST_ROWS = 8, 512


class _Grid(NamedTuple):
    """An operand whose entry in row `i` and column `j` is at `word + i * down + j * across`."""

    word: int
    down: int
    across: int
    width: int


def by_columns(graph: Graph) -> Graph:
    """Return the graph with arrays of many short rows split, or the same object if it has none.

    Sums may then round differently.
    """
    grids = _grids(graph)
    if not grids:
        return graph
    # What needs no column goes first, where it cannot come between them. Calls keep their order.
    is_late = graph.nodes[:, g.CODE] == g.CALL
    is_late[[*grids, -1]] = True
    mark_dependents(graph.nodes, graph.edges, is_late)
    splitter = _Splitter(graph, grids)
    for node in np.argsort(is_late, kind="stable")[1:].tolist():
        splitter.take(node)
    return compacted(splitter.finished())


def _grids(graph: Graph) -> dict[int, _Grid]:
    """Find the views of many short rows that are evenly spaced in one node.

    Only sizes that some reduction takes by rows count: a broadcast alone does not repay a split.
    """
    nodes, edges, _ = graph
    fewest = max(FEWEST_ROWS, len(nodes))  # this pass takes Python's time for each node
    grids = {}
    for view in np.flatnonzero((nodes[:, g.CODE] == g.VIEW) & (nodes[:, g.COUNT] >= fewest)):
        first, count, across = nodes[view, g.FIRST : g.P0 + 1].tolist()
        words, width = edges[first : first + count, g.WORD], int(edges[first, g.LENGTH])
        if 1 < width <= WIDEST and words[0] >> g.SHIFT == words[-1] >> g.SHIFT:
            down = int(words[1] - words[0])
            if (np.diff(words) == down).all():
                grids[int(view)] = _Grid(int(words[0]), down, across, width)
    reductions = [*graph.having(g.SUM), *graph.having(g.PEAK)] if grids else []
    targets = [target for node in reductions for target in graph.operands(node)[1::2]]
    sizes = {length for word, length in targets if word >> g.SHIFT in grids}
    return {view: grid for view, grid in grids.items() if nodes[view, g.SIZE] in sizes}


class _Splitter:
    """Builds the new graph. Operands are the old graph's, and returned words are the new one's."""

    def __init__(self, old: Graph, grids: dict[int, _Grid]) -> None:
        self._old, self._grids, self._rows = old, grids, old.nodes.tolist()
        self._nodes: list[tuple[Code, ...]] = [tuple(self._rows[0])]
        self._edges: list[np.ndarray] = []
        self._n_edges = 0
        self._whole = {0: 0}  # by old node; a view or a split node is entered when first needed
        self._columns: dict[int, list[int]] = {}

    def finished(self) -> Graph:
        return self._old.with_tables((np.array(self._nodes), np.concatenate(self._edges)))

    def take(self, node: int) -> None:
        """Add an old node to the new graph, as columns if it is elementwise and reads any."""
        code, size, _, _, *parameters = self._rows[node]
        if code == g.VIEW:
            return
        operands = self._old.operands(node)
        if code >= g.COPY and (width := self._width_of(operands)):
            self._columns[node] = [
                self._add(code, size // width, [self._column(x, width, j) for x in operands])
                for j in range(width)
            ]
        elif code in (g.SUM, g.PEAK) and parameters[0] != g.IN_ORDER:
            self._whole[node] = self._reduced(code, size, operands)
        else:
            self._whole[node] = self._add(code, size, list(map(self._moved, operands)), parameters)

    def _reduced(self, code: Code, size: int, operands: list[Run]) -> int:
        """Add a sum or a peak. One along the rows becomes elementwise work between columns."""
        pairs: list[Run] = []
        for pair in zip(operands[::2], operands[1::2], strict=True):
            if width := self._width_of(list(pair)):
                pairs += [self._column(x, width, j) for j in range(width) for x in pair]
            else:
                pairs += map(self._moved, pair)
        is_along_rows = len(pairs) > 2 and all(target == (0, size) for target in pairs[1::2])
        if not is_along_rows:
            return self._add(code, size, pairs)
        terms = pairs[::2]
        total = self._strided(POOLED_ZERO, size, 0) if code == g.SUM else terms.pop(0)
        for term in terms:
            total = self._add(g.ADD if code == g.SUM else g.MAXIMUM, size, [term, total]), size
        return total[0]

    def _width_of(self, operands: list[Run]) -> int:
        """Return the number of columns by which to read the operands, or 0 to read them whole."""
        widths = set()
        for word, length in operands:
            node = word >> g.SHIFT
            code, size, _, count, *_ = self._rows[node]
            if node in self._grids:
                widths.add(self._grids[node].width)
            elif node in self._columns and length == size:
                widths.add(len(self._columns[node]))
            elif code == g.VIEW and count > 1:
                return 0
        return widths.pop() if len(widths) == 1 else 0

    def _column(self, operand: Run, width: int, j: int) -> Run:
        (word, length), node = operand, operand[0] >> g.SHIFT
        code, size, first, _, step, *_ = self._rows[node]
        if node in self._columns and length == size:
            return self._columns[node][j], length // width
        if node in self._grids:
            grid = self._grids[node]
        elif code == g.VIEW:
            grid = _Grid(int(self._old.edges[first, g.WORD]), width * step, step, width)
        else:
            grid = _Grid(word, width, 1, width)
        start, _ = self._moved((grid.word + j * grid.across, 1))
        return self._strided(start, length // width, grid.down)

    def _strided(self, word: int, length: int, step: int) -> Run:
        if step != 1:
            word = self._add(g.VIEW, length, [(word, length)], [step, 0, 0, 0])
        return word, length

    def _moved(self, operand: Run) -> Run:
        """Return where an operand lies in the new graph, with its entries in their old order."""
        node = operand[0] >> g.SHIFT
        if node not in self._whole:
            self._whole[node] = self._joined(node) if node in self._columns else self._view(node)
        return self._whole[node] + (operand[0] & g.OFFSET), operand[1]

    def _joined(self, node: int) -> int:
        """Interleave the columns of a split node, for a user that needs it whole."""
        columns, size = self._columns[node], self._rows[node][g.SIZE]
        width, length = len(columns), size // len(columns)
        pairs = [
            [(word, length), self._strided(j, length, width)] for j, word in enumerate(columns)
        ]
        return self._add(g.SUM, size, np.concatenate(pairs), [g.IN_ORDER, 0, 0, 0])

    def _view(self, view: int) -> int:
        code, size, first, count, *parameters = self._rows[view]
        rows = self._old.edges[first : first + count].copy()
        sources, which = np.unique(rows[:, g.WORD] >> g.SHIFT, return_inverse=True)
        starts = np.array([self._moved((node << g.SHIFT, 1))[0] for node in sources.tolist()])
        rows[:, g.WORD] = starts[which] + (rows[:, g.WORD] & g.OFFSET)
        return self._add(code, size, rows, parameters)

    def _add(
        self,
        code: Code,
        size: int,
        operands: list[Run] | np.ndarray,
        parameters: Sequence[int] = g.NO_PARAMETERS,
    ) -> int:
        self._nodes.append((code, size, self._n_edges, len(operands), *parameters))
        self._edges.append(np.array(operands, np.int64).reshape(-1, 2))
        self._n_edges += len(operands)
        return len(self._nodes) - 1 << g.SHIFT
