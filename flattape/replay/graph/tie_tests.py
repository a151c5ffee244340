"""Adds to a graph the tests that notice when its derivative may lie on a tie.

They are ordinary nodes, which end in one further output: the *tie sum*. It weighs the number of
ties at each site differently, so it is 0 without ties, and otherwise tells sets of them apart.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from flattape.replay.graph import passes
from flattape.replay.graph.graph import Graph, Run
from flattape.replay.graph.op_codes import CODES, Code
from flattape.replay.graph.tie_sites import (
    BOUNDS,
    EXTREMA,
    NORMS,
    SIGNS,
    STEPS,
    Mark,
    Sites,
    marks_of,
    operand_words,
    uniform_operands,
)
from flattape.tape.margins import DEEP
from flattape.tape.ties import LOGGED, NEAR, WIDEST
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.layout import mark_dependents

_HEAVIEST = 1 << 24  # sums of weighted counts stay exact
_SURPRISE = 30.0  # times as many entries within a tolerance as chance would put there
_WINDOW, _MOST_SAMPLED = 3, 16  # comparisons whose largest margin is taken; entries of an array
_WIDENINGS = (1, 0), (3, 1), (7, 2)  # for slower searches: windows joined, from three so far apart
_TINY = 1e-300
_SIZES = (g.ABSOLUTE, g.SQRT, g.SQUARE)  # what an array's error is measured with
_Operand = Run | float


def with_tie_sum(graph: Graph, sites: Sites) -> Graph:
    """Return the graph with the tests for these sites, and their tie sum as its last output."""
    return _Tests(graph, sites).finished()


class _Tests:
    """Appends the tests for one graph's sites. Like scalars are gathered, and tested together."""

    def __init__(self, graph: Graph, sites: Sites) -> None:
        self._old, self._sites = graph, sites
        self._nodes: list[tuple[Code, ...]] = []
        self._edges = [graph.edges[: graph.nodes[-1, g.FIRST]]]
        self._n_edges = len(self._edges[0])
        self._numbers: dict[float, int] = {}
        self._random = np.random.default_rng(graph.store.size)

    def finished(self) -> Graph:
        nodes, sites = self._old.nodes, self._sites
        kinks, n_kinks, others = [], [], []
        for group in self._groups():
            count = self._sum(self._ties(group))
            if sites.is_kink[group[0]]:
                kinks.append(count)
                n_kinks.append(count if len(group) > 1 else self._op(g.LESS, 0.0, count))
            else:
                others.append(count)
        lasting: list[Run] = []
        for site in self._inequalities():
            lasting += self._searches(site)
            for n_zeros, n_others in self._early_exits(site):
                others.append(n_zeros)
                lasting.append(n_others)
        total = self._weighted(others)
        if lasting:
            part = self._add(g.ATTACH, 1, [self._weighted(lasting)] * 2, Mark.LASTING)
            total = self._op(g.ADD, total, part)
        if kinks:  # one alone keeps its convention
            are_several = self._op(g.LESS, 1.0 - sites.n_opaque, self._sum(self._joined(n_kinks)))
            total = self._op(g.ADD, total, self._op(g.MULTIPLY, are_several, self._weighted(kinks)))
        self._add(g.OUTPUT, 0, [*self._old.outputs(), total])
        tables = np.concatenate([nodes[:-1], self._nodes]), np.concatenate(self._edges)
        return passes.compacted(self._old.with_tables(tables))

    def _groups(self) -> Iterator[np.ndarray]:
        """Yield each array among the sites by itself, and the scalars by their code and site."""
        nodes, which = self._old.nodes, self._sites.nodes
        is_scalar = nodes[which, g.SIZE] == 1
        yield from which[~is_scalar, None]
        yield from _by_key(which[is_scalar], nodes[which[is_scalar]][:, [g.CODE, g.P0, g.P1]])

    def _inequalities(self) -> list[np.ndarray]:
        """Return the nodes of each of the user's inequalities, in the order in which they ran."""
        nodes, which = self._old.nodes, self._sites.nodes
        rows = nodes[which]
        which = which[(marks_of(rows) == Mark.BRANCH) & (rows[:, g.CODE] <= g.LESS_EQUAL)]
        which = which[nodes[which, g.CODE] >= g.LESS]
        return _by_key(which, nodes[which][:, [g.P1, g.SIZE]])

    # The tests

    def _ties(self, group: np.ndarray) -> Run:
        """Return a number for each entry of these like nodes, which is not 0 if it is tied."""
        code, size, _, n_operands, mark, row = self._old.nodes[group[0], : g.P2].tolist()
        op, x = self._op, self._operand(group, 0)
        y = self._operand(group, 1) if n_operands > 1 else 0.0
        out = op(g.STOP, self._gathered(group << g.SHIFT) if size == 1 else _whole(group, size))
        if mark == Mark.PEAK:
            return op(g.SUBTRACT, self._sum(out), float(out[1] // row))
        if mark == Mark.BRANCH:
            return self._near(x, y)
        if mark or code in EXTREMA or code == g.ABSOLUTE:
            return op(g.EQUAL, x, y)
        if code in STEPS:
            ratio = op(g.DIVIDE, x, y) if n_operands > 1 else x
            is_nearest = code in (CODES["rint"], CODES["ieee_remainder"])
            ratio = op(g.ADD, ratio, 0.5) if is_nearest else ratio
            return op(g.EQUAL, op(CODES["floor"], ratio), ratio)
        if code in NORMS:
            return op(g.MULTIPLY, op(g.EQUAL, x, 0.0), op(g.EQUAL, y, 0.0))
        if code in SIGNS:
            ends = [(0, 0.0), (1, 0.0)][: 1 + (code == CODES["copysign"])]
        else:
            ends = BOUNDS[code]
        found = [op(g.EQUAL, self._operand(group, side), end, size=out[1]) for side, end in ends]
        for other in found[1:]:
            found[0] = op(g.ADD, found[0], other)
        return found[0]

    def _near(self, x: _Operand, y: _Operand) -> Run:
        """Return whether two operands differ by no more than rounding. Infinities never do."""
        op = self._op
        x, y = (y, x) if type(x) is float else (x, y)
        if y == 0.0:
            return op(g.EQUAL, x, y)
        margin = op(g.ABSOLUTE, op(g.SUBTRACT, x, y))
        if type(y) is float:
            return op(g.LESS, margin, NEAR * abs(y))
        excess = op(g.SUBTRACT, margin, op(g.MULTIPLY, op(g.ABSOLUTE, x), NEAR))
        return op(g.LESS_EQUAL, excess, 0.0)

    def _tolerance_side(self, site: np.ndarray) -> int | None:
        """Return which operand of an inequality is passive, and one number for all entries."""
        nodes = self._old.nodes
        for side in range(2):
            sources = operand_words(self._old, site, side) >> g.SHIFT
            is_filled = (nodes[sources, g.CODE] == g.VIEW) & (nodes[sources, g.P0] == 0)
            is_filled &= nodes[sources, g.COUNT] == 1
            is_one = nodes[site[0], g.SIZE] == 1 or is_filled.all()
            if is_one and not self._sites.is_active[sources].any():
                return side
        return None

    def _early_exits(self, site: np.ndarray) -> Iterator[tuple[Run, Run]]:
        """Yield counts of the values that lie within a tolerance, and have not closed in on it.

        The first of each pair counts those that are 0, and the second any others.
        """
        op, side = self._op, self._tolerance_side(site)
        size = self._old.nodes.item(site[0], g.SIZE)
        if side is not None:
            known = abs(uniform_operands(self._old, site, side))
            if ((known == 0) | (known > WIDEST)).all():
                return
        elif size > 1:  # a relative tolerance, if a side is a size
            sources = [word >> g.SHIFT for word, _ in self._old.operands(site[0])]
            if not np.isin(self._old.nodes[sources, g.CODE], _SIZES).any():
                return
        first: _Operand = np.inf
        before: _Operand = np.inf
        for group in [site] if size == 1 else site[:, None]:
            x, y = (op(g.ABSOLUTE, self._operand(group, i), size=len(group)) for i in range(2))
            larger = op(g.MAXIMUM, x, y)
            value, width = (op(g.MINIMUM, x, y), larger) if side is None else ((y, x), (x, y))[side]
            width = op(g.SELECT, op(g.LESS_EQUAL, width, WIDEST), width, 0.0)
            if size == 1:
                words = np.append(self._number(np.inf), larger[0] + np.arange(len(site) - 1))
                first, before = (larger[0], 1), self._gathered(words)
            reach = op(g.MULTIPLY, op(g.SQRT, width), 10.0)  # a step of Newton's squares an error
            is_sudden = op(g.LESS, op(g.MINIMUM, reach, op(g.DIVIDE, first, 30.0)), before)
            if size == 1:  # the test before may have ended another loop
                is_sudden = op(g.MAXIMUM, is_sudden, op(g.LESS_EQUAL, before, width))
            elif group[0] != site[0]:  # an entry may wait for the others
                is_sudden = op(g.MULTIPLY, is_sudden, op(g.LESS, width, before))
            width = op(g.MULTIPLY, width, is_sudden)
            n_zeros, n_deep, n_within = (
                self._sum(op(g.LESS, value, bound))
                for bound in (op(g.MINIMUM, width, _TINY), op(g.MULTIPLY, width, DEEP), width)
            )
            chance = op(g.MULTIPLY, self._sum(width), _SURPRISE * value[1] / width[1])
            is_surprise = op(g.LESS, op(g.ADD, chance, n_zeros), n_within)
            yield n_zeros, op(g.SUBTRACT, op(g.SELECT, is_surprise, n_within, n_deep), n_zeros)
            first, before = larger if group[0] == site[0] else first, larger

    def _may_steer(self, site: np.ndarray) -> bool:
        """Say whether a site's outcomes may go to and fro, and choose what it compares next."""
        graph = self._old
        guards = site + 1  # where Python has learnt them at once
        if (graph.nodes[guards, g.CODE] == g.NOT_EQUAL).all():
            known = uniform_operands(graph, guards, 1)
            if (operand_words(graph, guards, 0) == site << g.SHIFT).all() and known.min() >= 0:
                return np.count_nonzero(np.diff(known)) >= 2
        follows = np.zeros(len(graph.nodes), bool)
        follows[site[0]] = True
        mark_dependents(graph.nodes, graph.edges, follows)
        return bool(follows[site[1:]].any() or follows[graph.outputs()[0][0] >> g.SHIFT])

    def _searches(self, site: np.ndarray) -> Iterator[Run]:
        """Yield whether the first margins at a site shrink steadily, while the outcome varies."""
        op, n_windows = self._op, min(len(site), LOGGED) // _WINDOW
        site, size = site[: _WINDOW * n_windows], self._old.nodes.item(site[0], g.SIZE)
        if n_windows < 3 or not self._may_steer(site):
            return
        entries = np.linspace(0, size - 1, min(size, _MOST_SAMPLED)).astype(int)
        site = site.reshape(n_windows, _WINDOW).T.ravel()
        sources = *(operand_words(self._old, site, i) for i in range(2)), site << g.SHIFT
        x, y, outcomes = (
            op(g.STOP, self._gathered(_entries(self._old, words, entries).ravel()))
            for words in sources
        )

        def shifted(run: Run, step: int) -> list[Run]:
            """Return three slices of a run, which start `step` windows apart."""
            step *= len(entries)
            return [(run[0] + i * step, run[1] - 2 * step) for i in range(3)]

        def combined(code: Code, run: Run, step: int) -> Run:
            a, b, c = shifted(run, step)
            return op(code, op(code, a, b), c)

        largest = combined(g.MAXIMUM, op(g.ABSOLUTE, op(g.SUBTRACT, x, y)), n_windows)
        n_true, n_all = combined(g.ADD, outcomes, n_windows), float(_WINDOW)
        for width, step in [x for x in _WIDENINGS if 3 * x[0] <= n_windows]:
            if step:
                largest = combined(g.MAXIMUM, largest, step)
                n_true, n_all = combined(g.ADD, n_true, step), 3 * n_all
            (a, b, c), trues = shifted(largest, width), combined(g.ADD, n_true, width)
            least = op(g.MAXIMUM, op(g.ADD, b, b), op(g.MULTIPLY, c, 12.0))
            descends = op(g.MULTIPLY, op(g.LESS, least, a), op(g.LESS, op(g.ADD, c, c), b))
            varies = op(g.MULTIPLY, trues, op(g.SUBTRACT, 3 * n_all, trues))
            yield op(g.LESS, 0.0, self._sum(op(g.MULTIPLY, descends, varies)))

    # Adding nodes

    def _operand(self, group: np.ndarray, side: int) -> _Operand:
        """Return one operand of like nodes, side by side and without its derivative."""
        known, words = (
            uniform_operands(self._old, group, side),
            operand_words(self._old, group, side),
        )
        if (known == known[0]).all():
            return float(known[0])
        size = self._old.nodes.item(group[0], g.SIZE)
        return self._op(g.STOP, self._gathered(words) if size == 1 else (words.item(), size))

    def _weighted(self, counts: list[Run]) -> Run:
        if not counts:
            return self._number(0.0), 1
        weights = self._random.integers(1, _HEAVIEST, len(counts)).astype(float)
        constants = self._old.store.append(weights), len(counts)
        return self._sum(self._op(g.MULTIPLY, self._joined(counts), constants))

    def _joined(self, floats: list[Run]) -> Run:
        return self._gathered(np.array([word for word, _ in floats]))

    def _gathered(self, words: np.ndarray) -> Run:
        if len(words) == 1:
            return words.item(), 1
        rows = np.stack([words, np.ones_like(words)], axis=1)
        return self._add(g.VIEW, len(words), rows, 1)

    def _sum(self, terms: Run) -> Run:
        return terms if terms[1] == 1 else self._add(g.SUM, 1, [terms, self._filled(0, terms[1])])

    def _op(self, code: Code, *operands: _Operand, size: int = 1) -> Run:
        """Add an elementwise node. An operand of one float is repeated to the others' size."""
        runs = [x if isinstance(x, tuple) else (self._number(x), 1) for x in operands]
        size = max(size, *(length for _, length in runs))
        return self._add(
            code, size, [x if x[1] == size else self._filled(x[0], size) for x in runs]
        )

    def _filled(self, word: int, size: int) -> Run:
        return self._add(g.VIEW, size, [(word, size)])

    def _number(self, value: float) -> int:
        if value not in self._numbers:
            self._numbers[value] = self._old.store.append(np.float64(value))
        return self._numbers[value]

    def _add(self, code: Code, size: int, operands: Sequence[Run] | np.ndarray, p0: int = 0) -> Run:
        self._nodes.append((code, size, self._n_edges, len(operands), p0, 0, 0, 0))
        self._edges.append(np.asarray(operands, np.int64))
        self._n_edges += len(operands)
        return len(self._old.nodes) + len(self._nodes) - 2 << g.SHIFT, size


def _whole(group: np.ndarray, size: int) -> Run:
    return group.item() << g.SHIFT, size


def _by_key(nodes: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split nodes into those with equal rows of `keys`, each part in its old order."""
    order = np.lexsort(keys.T)
    starts = np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1
    return np.split(nodes[order], starts) if len(nodes) else []


def _entries(graph: Graph, operands: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return the words of some entries of each operand, which may be a view."""
    words = operands[:, None] + entries
    is_view = graph.nodes[operands >> g.SHIFT, g.CODE] == g.VIEW
    views = graph.nodes[operands[is_view] >> g.SHIFT]
    firsts = views[:, g.FIRST, None]
    rows, columns = np.divmod(entries, graph.edges[firsts, g.LENGTH])
    words[is_view] = graph.edges[firsts + rows, g.WORD] + columns * views[:, g.P0, None]
    return words
