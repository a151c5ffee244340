"""From a graph as it was traced to its derivatives and to a plan, with a log of the sizes."""

import time
from typing import Any, NamedTuple

import numpy as np

from flattape.replay import batching, passes
from flattape.replay.graph import Graph
from flattape.replay.plan import Plan
from flattape.replay.refusal import Unreplayable
from flattape.replay.rows import NAMES, RECIPE_STEPS, RECIPES
from flattape_kernels.cpu.replay import adjoint
from flattape_kernels.cpu.replay import graph as g

BATCHING = ("auto", "agenda", "depth", "off", "timed")
UNSEEDED, SEEDED_WITH_ONE = -1, -2
_TIMED_RUNS = 3


class PassSizes(NamedTuple):
    name: str
    nodes_before: int
    nodes_after: int
    edges_before: int
    edges_after: int


class Compiler:
    def __init__(self, optimize: bool, strategy: str) -> None:
        self.optimize, self.strategy = optimize, strategy
        self.log: list[PassSizes] = []

    def plan(self, graph: Graph) -> Plan:
        if self.optimize:
            graph = passes.no_markers(graph)
        plan = Plan(self._prepared(graph, []), self.optimize)
        if self.optimize:
            before = _counts(plan.graph)
            self.log.append(PassSizes("fusion", before[0], plan.n_fused, before[1], before[1]))
        return plan

    def differentiated(self, graph: Graph, sizes: dict[int, int], seeds: list[int]) -> Graph:
        """With further outputs: the adjoints of the inputs whose `sizes` are given, by number.

        `seeds` has for each output the number of the new input that is its cotangent, or one of
        the two constants above. Batching comes first, so that a batch has one product backwards.
        """
        graph = self._prepared(graph, list(sizes))
        is_active = passes.needs_derivative(graph, list(sizes))
        (nodes, edges), kept = _counts(graph), _counts(graph, is_active)
        self.log.append(PassSizes("pruning", nodes, kept[0], edges, kept[1]))
        pullbacks, is_served = (
            np.zeros(len(graph.nodes), np.int64),
            np.zeros(len(graph.edges), bool),
        )
        for node, call in graph.calls().items():
            if is_active[node]:
                if any(form.dtype.kind == "f" and form.dtype.itemsize < 8 for form in call.results):
                    raise Unreplayable(f"Its call of {call.name} rounds a traced value.")
                moving = [is_active[word >> g.SHIFT] for word, _ in graph.operands(node)[1:]]
                pullback = call.pullback(moving)
                pullbacks[node] = graph.store.number_of(pullback)
                is_served[graph.nodes[node, g.FIRST] + 1 + np.array(pullback.served, int)] = True
        inputs = graph.inputs()
        wanted = np.array([(inputs.get(i, 0), size) for i, size in sizes.items()], np.int64)
        rules = RECIPES, RECIPE_STEPS, pullbacks, is_served
        tables, lacking = adjoint.with_adjoints(
            graph.nodes, graph.edges, is_active, *rules, np.array(seeds), wanted.reshape(-1, 2)
        )
        if lacking:
            raise Unreplayable(f"A parameter of {NAMES[lacking]} has no derivative rule.")
        return self._noted("adjoints", graph, passes.dead_code(Graph(*tables, graph.store)))

    def simplified(self, graph: Graph) -> Graph:
        for simplify in passes.SIMPLIFICATIONS if self.optimize else ():
            graph = self._noted(simplify.__name__.replace("_", " "), graph, simplify(graph))
        return graph

    def _prepared(self, graph: Graph, wanted: list[int]) -> Graph:
        graph = self.simplified(graph)
        if self.strategy == "off":
            return graph
        names = (self.strategy,) if self.strategy in batching.STRATEGIES else batching.STRATEGIES
        schedules = batching.schedules(graph, passes.needs_derivative(graph, wanted), names)
        if self.strategy == "timed":
            graphs = {"off": graph}
            graphs |= {
                x: batching.batched(graph, y)[0] for x, y in zip(names, schedules, strict=True)
            }
            best = min(graphs, key=lambda name: self._seconds(graphs[name]))
            return self._noted(f"batching ({best})", graph, graphs[best])
        which = int(np.argmin([batching.cost(graph, schedule) for schedule in schedules]))
        new = batching.batched(graph, schedules[which])[0]
        return self._noted(f"batching ({names[which]})", graph, new)

    def _seconds(self, graph: Graph) -> float:
        """On inputs that are all 1, and without the opaque steps, which all strategies share."""
        plan = Plan(graph, self.optimize, makes_calls=False)
        inputs = {i: np.ones(graph.nodes[node, g.SIZE]) for i, node in graph.inputs().items()}
        times = []
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            plan.run(inputs)
            times.append(time.perf_counter() - start)
        return min(times)

    def _noted(self, name: str, old: Graph, new: Graph) -> Graph:
        (nodes, edges), (new_nodes, new_edges) = _counts(old), _counts(new)
        self.log.append(PassSizes(name, nodes, new_nodes, edges, new_edges))
        return new


def _counts(graph: Graph, which: Any = slice(None)) -> tuple[int, int]:
    """Of the operations and inputs, and of all their operands."""
    codes, counts = graph.nodes[which, g.CODE], graph.nodes[which, g.COUNT]
    return int(np.count_nonzero((codes > g.VIEW) | (codes == g.INPUT))), int(counts.sum())
