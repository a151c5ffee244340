"""Finds the nodes of a graph at which a derivative can meet a tie.

Most are known by their code. But rules and partials make comparisons too, so a trace marks the
user's own: P0 has a `Mark`, and P1 the number of its site in the user's code.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from flattape.replay.graph import passes
from flattape.replay.graph.graph import Graph
from flattape.replay.graph.op_codes import CODES, ROWS, recipes
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.adjoint import NO_PARTIAL
from flattape_kernels.cpu.replay.layout import mark_dependents


class Mark(IntEnum):
    """What a marked node stands for."""

    NONE = 0
    BRANCH = 1  # a comparison whose outcome the user's code gets
    CHOICE = 2  # one by which `max`, `min` or `clip` takes a side
    PEAK = 3  # one of entries with their maximum; P1 is the number of entries for each maximum
    ORDER = 4  # one of neighbours in a sort
    SCALED = 5  # this and all later marks are on copies, which only `nudges` changes
    SHIFTED = 6
    LASTING = 7  # the part of a tie sum that a nudge would not end


def _codes(names: str) -> list[int]:
    return [CODES[name] for name in names.split()]


EXTREMA = _codes("maximum minimum fmax fmin")
STEPS = _codes("floor ceil trunc fraction rint remainder fmod floor_divide ieee_remainder")
SIGNS = _codes("sign copysign heaviside")
POWERS = _codes("power float_power")
NORMS = _codes("hypot arctan2")
_POLES = _codes("divide reciprocal log log2 log10 log1p")  # the value is infinite there too

# By code: the operands and their values at which a partial may be infinite. Any other end of a
# row's domain only keeps its result from overflowing.
BOUNDS = {
    code: ends
    for code, op in ROWS.items()
    if (
        ends := [
            (side, end)
            for side, interval in enumerate(op.domain)
            for end in interval[:2]
            if op.trees[side] is not None and abs(end) <= 2.0
        ]
    )
} | {int(g.DIVIDE): [(1, 0.0)]}
BOUNDS |= {code: [(0, 0.0)] for code in _codes("reciprocal cbrt scipy_cbrt")}
_ON_SLOPES = [g.ABSOLUTE, *BOUNDS, *NORMS]  # these mislead only by way of their own partials
_ANYWHERE = [*EXTREMA, *STEPS, *SIGNS]


class Sites(NamedTuple):
    """The nodes of a graph that need a test for ties, and what is known of all its nodes."""

    nodes: np.ndarray
    is_active: np.ndarray  # by node: whether it moves smoothly with the differentiated inputs
    is_kink: np.ndarray  # by node: whether a tie there does no harm to a slope if it is alone
    n_opaque: int  # active opaque steps, which may have kinks of their own


def marks_of(nodes: np.ndarray) -> np.ndarray:
    return nodes[:, g.P0] * (nodes[:, g.CODE] >= g.COPY)


def without_marks(graph: Graph) -> Graph:
    """Return the graph without its marks, which would keep like comparisons from being batched."""
    marked = np.flatnonzero(marks_of(graph.nodes))
    if not len(marked):
        return graph
    nodes = graph.nodes.copy()
    nodes[marked, g.P0 :] = 0
    return graph._replace(nodes=nodes)


def operand_words(graph: Graph, nodes: np.ndarray, side: int) -> np.ndarray:
    return graph.edges[graph.nodes[nodes, g.FIRST] + side, g.WORD]


def uniform_operands(graph: Graph, nodes: np.ndarray, side: int) -> np.ndarray:
    """Return the constant in every entry of each node's operand, or NaN if there is none."""
    words = operand_words(graph, nodes, side)
    rows = graph.nodes[words >> g.SHIFT]
    is_filled = (rows[:, g.CODE] == g.VIEW) & (rows[:, g.COUNT] == 1) & (rows[:, g.P0] == 0)
    words = np.where(is_filled, graph.edges[rows[:, g.FIRST] * is_filled, g.WORD], words)
    is_constant = (words <= g.OFFSET) & (is_filled | (graph.nodes[nodes, g.SIZE] == 1))
    return np.where(is_constant, graph.store.pool[words * is_constant], np.nan)


def find_sites(graph: Graph, wanted: list[int], is_lone_slope: bool) -> Sites | None:
    """Return where a derivative in the `wanted` inputs needs tests, or None if nowhere.

    It `is_lone_slope` if it is a first derivative of this graph, and of nothing around it.
    """
    codes, marks = graph.nodes[:, g.CODE], marks_of(graph.nodes)
    on_slopes = _has_code(codes, _ON_SLOPES)
    on_slopes[_always_finite(graph, on_slopes, is_lone_slope)] = False
    is_site = _has_code(codes, _ANYWHERE) | ((marks > 0) & (marks < Mark.SCALED))
    if not (is_site.any() or on_slopes.any()):
        return None
    smooth = _smooth_edges(graph)
    is_active = _active_nodes(graph, smooth, wanted)
    if on_slopes.any():
        is_site |= on_slopes & passes.needs_derivative(graph, wanted)
    nodes = np.flatnonzero(is_site)
    last_sides = np.minimum(graph.nodes[nodes, g.COUNT] - 1, 1)
    operands = graph.edges[graph.nodes[nodes, g.FIRST] + [0 * last_sides, last_sides], g.WORD]
    is_site[nodes] = is_active[operands >> g.SHIFT].any(axis=0)

    is_even = is_site & _has_code(codes, [g.ABSOLUTE, *EXTREMA])
    is_kink = is_even | (is_site & (_has_code(codes, STEPS) | (marks > Mark.BRANCH)))
    n_opaque = int(np.count_nonzero(is_active & (codes == g.CALL)))
    if not is_lone_slope:
        is_kink[:] = False
    elif np.count_nonzero(is_kink) + n_opaque < 2 or (
        not n_opaque and (is_kink == is_even).all() and not _are_nested(graph, smooth, is_even)
    ):
        # Even shares, side by side, give the mean of the slopes from two opposite directions.
        is_site &= ~is_kink
    return Sites(np.flatnonzero(is_site), is_active, is_kink, n_opaque) if is_site.any() else None


def with_recorded_tests(graph: Graph, wanted: list[int]) -> Graph:
    """Have a tape record the user's opaque steps that turn active values into truths or integers.

    They have no pullback, whose tape would otherwise notice their ties.
    """
    steps = {
        node: step
        for node, step in graph.calls().items()
        if not step.is_pure and all(form.dtype.kind != "f" for form in step.results)
    }
    if not steps:
        return graph
    is_active, nodes = _active_nodes(graph, _smooth_edges(graph), wanted), graph.nodes.copy()
    for node, step in steps.items():
        moving = [is_active[word >> g.SHIFT] for word, _ in graph.operands(node)[1:]]
        nodes[node, g.P0] = graph.store.number_of(step.recorded(moving))
    return graph._replace(nodes=nodes)


def _active_nodes(graph: Graph, smooth: np.ndarray, wanted: list[int]) -> np.ndarray:
    is_active = (graph.nodes[:, g.CODE] == g.INPUT) & np.isin(graph.nodes[:, g.P0], wanted)
    mark_dependents(graph.nodes, smooth, is_active)
    return is_active


def _has_code(codes: np.ndarray, chosen: list[int]) -> np.ndarray:
    is_chosen = np.zeros(max(CODES.values()) + 1, bool)
    is_chosen[chosen] = True
    return is_chosen[codes]


def _always_finite(graph: Graph, is_candidate: np.ndarray, is_lone_slope: bool) -> np.ndarray:
    """Return the nodes whose partials stay finite for as long as the guards hold."""
    nodes = np.flatnonzero(is_candidate)
    codes = graph.nodes[nodes, g.CODE]
    powers = nodes[_has_code(codes, POWERS)]
    exponents = uniform_operands(graph, powers, 1)
    is_whole = (exponents >= 0) & (exponents == np.floor(exponents))
    powers = powers[is_whole | (is_lone_slope & (exponents >= 1))]
    divisions = nodes[codes == g.DIVIDE]
    divisions = divisions[abs(uniform_operands(graph, divisions, 1)) > 0]
    # Where Python would raise on a pole, `x - x` guards the result.
    poles = nodes[_has_code(codes, _POLES)]
    checks = poles[graph.nodes[poles + 1, g.CODE] == g.SUBTRACT] + 1
    words = (checks - 1) << g.SHIFT
    is_guard = (operand_words(graph, checks, 0) == words) & (
        operand_words(graph, checks, 1) == words
    )
    return np.concatenate([powers, divisions, checks[is_guard] - 1])


def _smooth_edges(graph: Graph) -> np.ndarray:
    """Return the graph's edges, with the pool in place of each operand that passes on no slope."""
    nodes, edges = graph.nodes, graph.edges.copy()
    codes, firsts = nodes[:, g.CODE], nodes[:, g.FIRST]
    is_cut = recipes().table[:, :, 0] == NO_PARTIAL
    is_cut[: g.COPY] = False
    is_cut[[g.PEAK, g.CALL], 0] = is_cut[[g.GATHER, g.SCATTER], 1] = True
    which = np.flatnonzero(is_cut.any(axis=1)[codes] & ((codes < g.ADD) | (codes > g.CHAIN)))
    for side in range(3):
        cut = which[is_cut[codes[which], side] & (nodes[which, g.COUNT] > side)]
        edges[firsts[cut] + side, g.WORD] = 0
    return edges


def _are_nested(graph: Graph, smooth: np.ndarray, is_kink: np.ndarray) -> bool:
    """Say whether an operand of one kink moves with the result of another."""
    is_behind = is_kink.copy()
    mark_dependents(graph.nodes, smooth, is_behind)
    kinks = graph.nodes[is_kink]
    ends = np.concatenate([kinks[:, g.FIRST], kinks[:, g.FIRST] + kinks[:, g.COUNT] - 1])
    return bool(is_behind[smooth[ends, g.WORD] >> g.SHIFT].any())
