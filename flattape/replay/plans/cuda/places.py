"""Decides where a plan's results lie on the device, and which one thread computes together."""

import numpy as np

from flattape.ops import cuda_printer
from flattape.replay.graph.graph import Graph, Run
from flattape.replay.graph.op_codes import LOOPS, ROWS
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay import layout
from flattape_kernels.cuda.tasks import CELL, LANED, N_CELLS, REGION_BITS, SHARED, VIEW

ENTRY = 1 << REGION_BITS  # from the place of one float to that of the next


class Places:
    """Maps a graph's words to places in the two arenas, and its nodes to fused groups."""

    def __init__(self, graph: Graph, n_mapped: int, fuses: bool) -> None:
        """Lay out a graph whose first `n_mapped` inputs have lanes. What has none comes first."""
        self.graph = graph = Graph(graph.nodes.copy(), graph.edges, graph.store)  # tiles get marked
        nodes, edges, store = graph
        self.pool = store.pool[: store.size]
        is_laned = (nodes[:, g.CODE] == g.INPUT) & (nodes[:, g.P0] < n_mapped)
        layout.mark_dependents(nodes, edges, is_laned)
        self.arena_of = np.where(is_laned, LANED, SHARED)
        self.extents = _extents(graph)
        self.used, offsets = [len(self.pool), 0], np.full(len(nodes), -1)
        offsets[0] = 0
        for _, node in sorted(graph.inputs().items()):
            arena = self.arena_of[node]
            offsets[node] = self.used[arena]
            self.used[arena] += int(nodes[node, g.SIZE])
        self.groups = [self._lay_out(arena, offsets, fuses) for arena in (SHARED, LANED)]

        self._first = offsets * ENTRY + self.arena_of
        is_tile = (nodes[:, g.CODE] >= g.COPY) & (nodes[:, g.P3] > 0)
        self._first[is_tile] = (nodes[is_tile, g.P3] - 1) * ENTRY + CELL
        self.views = self._tabled_views()

    def _lay_out(self, arena: int, offsets: np.ndarray, fuses: bool) -> list[np.ndarray]:
        """Fill in one arena's `offsets`, and return the nodes of each of its groups in order."""
        nodes, edges, _ = self.graph
        extents = np.where(self.arena_of == arena, self.extents, layout.IDLE)
        group = layout.groups(nodes, edges, extents, fuses)
        order = np.flatnonzero(extents != layout.IDLE)
        order = order[np.argsort(group[order], kind="stable")]
        later = np.flatnonzero((self.arena_of > arena) & (self.extents != layout.IDLE))
        later = np.append(later, len(nodes) - 1)
        group[later] = -1
        _, self.used[arena] = layout.lay_out(
            nodes, edges, group, extents, order, later, offsets, self.used[arena], 0, N_CELLS
        )
        return np.split(order, np.flatnonzero(np.diff(group[order])) + 1) if len(order) else []

    def _tabled_views(self) -> np.ndarray:
        """Return the views' records, with which the table starts. A sum's targets need none."""
        nodes, edges, _ = self.graph
        readers = np.repeat(np.arange(len(nodes)), nodes[:, g.COUNT])
        sides = _positions(nodes[:, g.COUNT])
        is_target = np.isin(nodes[readers, g.CODE], (g.SUM, g.PEAK)) & (sides % 2 == 1)
        is_read = np.zeros(len(nodes), bool)
        is_read[edges[(nodes[readers, g.FIRST] + sides)[~is_target], g.WORD] >> g.SHIFT] = True
        views = np.flatnonzero(is_read & (nodes[:, g.CODE] == g.VIEW))
        firsts, counts = nodes[views, g.FIRST], nodes[views, g.COUNT]
        starts, rows = np.cumsum(counts + 2) - counts - 2, _positions(counts)
        table = np.empty(int(counts.sum()) + 2 * len(views), np.int64)
        table[starts], table[starts + 1] = edges[firsts, g.LENGTH], nodes[views, g.P0]
        words = edges[np.repeat(firsts, counts) + rows, g.WORD]
        table[np.repeat(starts + 2, counts) + rows] = self.of_words(words)
        self._first[views] = starts * ENTRY + VIEW
        return table

    def of_words(self, words: np.ndarray) -> np.ndarray:
        return self._first[words >> g.SHIFT] + ENTRY * (words & g.OFFSET)

    def of(self, word: int) -> int:
        return self._first.item(word >> g.SHIFT) + ENTRY * (word & g.OFFSET)

    def rows(self, run: Run) -> tuple[np.ndarray, int, int]:
        """Return the first words of an operand's rows, their width and their stride."""
        nodes, edges, _ = self.graph
        code, _, first, count, step = nodes[run[0] >> g.SHIFT, : g.P1].tolist()
        if code != g.VIEW:
            return np.array(run[:1]), run[1], 1
        return edges[first : first + count, g.WORD], edges.item(first, g.LENGTH), step

    def words(self, run: Run) -> np.ndarray:
        starts, width, step = self.rows(run)
        return (starts[:, None] + step * np.arange(width)).ravel()


def _extents(graph: Graph) -> np.ndarray:
    """Return each node's extent, by which it is fused with others.

    Only elementwise operations are fused, since a sum's entries are not those of its terms.
    """
    nodes, edges, _ = graph
    on_device = np.zeros_like(LOOPS)
    on_device[[code for code, op in ROWS.items() if cuda_printer.body(op)]] = 1
    extents = layout.extents_of(nodes, edges, on_device, np.zeros(len(nodes), bool))
    extents[(nodes[:, g.CODE] > g.VIEW) & (nodes[:, g.CODE] < g.COPY)] = layout.ALONE
    return extents


def _positions(counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(count)` for each count."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
