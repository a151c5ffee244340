"""Takes a traced graph to its derivatives and to a plan, and logs the sizes after each pass."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flattape.replay.graph import batching, passes
from flattape.replay.graph.columns import by_columns
from flattape.replay.graph.graph import Graph
from flattape.replay.graph.op_codes import NAMES, recipes
from flattape.replay.graph.tie_sites import without_marks
from flattape.replay.plans.plan import Plan
from flattape.replay.refusal import Unreplayable
from flattape_kernels.cpu.replay import adjoint
from flattape_kernels.cpu.replay import graph as g

if TYPE_CHECKING:
    from flattape.replay.plans.cuda.plan import DevicePlan

BATCHING = ("auto", "agenda", "depth", "off", "timed")
UNSEEDED, SEEDED_WITH_ONE = -1, -2
_TIMED_RUNS = 3


class Options(NamedTuple):
    """The keyword arguments of `jit`."""

    optimize: bool = True
    batching: str = "auto"
    device: str | None = None


class PassSizes(NamedTuple):
    """The size of a graph before and after one pass, for `explain`."""

    name: str
    nodes_before: int
    nodes_after: int
    edges_before: int
    edges_after: int


class Compiler:
    """Runs the passes on the graphs of one trace, and on all that are derived from them."""

    def __init__(self, optimize: bool, strategy: str) -> None:
        self.optimize, self.strategy = optimize, strategy
        self._n_sequential = 0  # nodes of long, narrow stretches and of their adjoints
        self.has_derivatives = False
        self.log: list[PassSizes] = []

    def plan(self, graph: Graph, make: "Callable[..., Plan | DevicePlan]" = Plan) -> Any:
        """Return what `make` gives for the prepared graph, and for whether it `fuses`."""
        graph = without_marks(graph)
        if self.optimize:
            graph = passes.no_steering(graph)
        # What would not batch forwards will not backwards, and the passes would cost the most.
        if len(graph.nodes) > 1.1 * self._n_sequential or graph.having(g.PRODUCT):
            graph, _ = self._prepared(graph, [])
        if self.optimize and make is Plan and (split := by_columns(graph)) is not graph:
            graph = self.noted("columns", graph, split)
        plan = make(graph, fuses=self.optimize)
        if self.optimize:
            sizes = len(graph.nodes), plan.graph.n_fused, len(graph.edges), len(graph.edges)
            self.log.append(PassSizes("fusion", *sizes))
        return plan

    def differentiated(self, graph: Graph, sizes: dict[int, int], seeds: list[int]) -> Graph:
        """Return the graph with the adjoints of some inputs as further outputs.

        `sizes` has those inputs' sizes, by number. `seeds` has for each output the number of the
        new input that is its cotangent, or `UNSEEDED` or `SEEDED_WITH_ONE`. Batching comes first,
        so that a batch has one product backwards.
        """
        self.has_derivatives = True
        graph, is_sequential = self._prepared(graph, list(sizes))
        is_active = passes.needs_derivative(graph, list(sizes))
        kept = int(is_active.sum()), int(graph.nodes[:, g.COUNT] @ is_active)
        self.log.append(PassSizes("pruning", len(graph.nodes), kept[0], len(graph.edges), kept[1]))
        inputs = graph.inputs()
        wanted = np.array([(inputs.get(i, 0), size) for i, size in sizes.items()], np.int64)
        rules = recipes().table, recipes().steps, *_pullbacks(graph, is_active)
        tables, lacking = adjoint.with_adjoints(
            graph.nodes, graph.edges, is_active, *rules, np.array(seeds), wanted.reshape(-1, 2)
        )
        if lacking:
            raise Unreplayable(f"A parameter of {NAMES[lacking]} has no derivative rule.")
        new = passes.compacted(graph.with_tables(tables))
        self._n_sequential += len(new.nodes) if is_sequential else 0
        return self.noted("adjoints", graph, new)

    def simplified(self, graph: Graph) -> Graph:
        for simplify in passes.SIMPLIFICATIONS if self.optimize else ():
            graph = self.noted(simplify.__name__.replace("_", " "), graph, simplify(graph))
        return graph

    def _prepared(self, graph: Graph, wanted: list[int]) -> tuple[Graph, bool]:
        """Simplify and batch a graph, and say whether it was too sequential to be batched."""
        graph = self.simplified(graph)
        if self.strategy == "off":
            return graph, False
        names = (self.strategy,) if self.strategy in batching.STRATEGIES else batching.STRATEGIES
        is_active = (
            passes.needs_derivative(graph, wanted) if wanted else np.zeros(len(graph.nodes), bool)
        )
        schedules = dict(zip(names, batching.schedules(graph, is_active, names), strict=True))
        if self.strategy == "timed":
            graphs = {name: batching.batched(graph, x)[0] for name, x in schedules.items()}
            graphs["off"] = graph
            best = min(graphs, key=lambda name: self._seconds(graphs[name]))
            return self.noted(f"batching ({best})", graph, graphs[best]), False
        best = min(schedules, key=lambda name: batching.cost(graph, schedules[name]))
        if self.strategy == "auto" and batching.is_sequential(graph, schedules[best]):
            return graph, True
        new, _ = batching.batched(graph, schedules[best])
        return self.noted(f"batching ({best})", graph, new), False

    def _seconds(self, graph: Graph) -> float:
        """Time a graph on inputs of 1, without the opaque steps, which all strategies share."""
        plan = Plan(graph, self.optimize, makes_calls=False)
        inputs = {i: np.ones(graph.nodes[node, g.SIZE]) for i, node in graph.inputs().items()}
        times = []
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            plan.run(inputs)
            times.append(time.perf_counter() - start)
        return min(times)

    def noted(self, name: str, old: Graph, new: Graph) -> Graph:
        """Log the sizes before and after a pass, and return the `new` graph."""
        if self.optimize or name != "dead code":
            self.log.append(
                PassSizes(name, len(old.nodes), len(new.nodes), len(old.edges), len(new.edges))
            )
        return new


def _pullbacks(graph: Graph, is_active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of each active opaque step's pullback, by node, and the edges served."""
    pullbacks, is_served = np.zeros(len(graph.nodes), np.int64), np.zeros(len(graph.edges), bool)
    for node, call in graph.calls().items():
        if is_active[node]:
            if any(form.dtype.kind == "f" and form.dtype.itemsize < 8 for form in call.results):
                raise Unreplayable(f"Its call of {call.name} rounds a traced value.")
            moving = [is_active[word >> g.SHIFT] for word, _ in graph.operands(node)[1:]]
            pullback = call.pullback(moving)
            pullbacks[node] = graph.store.number_of(pullback)
            is_served[graph.nodes[node, g.FIRST] + 1 + np.array(pullback.served, int)] = True
    return pullbacks, is_served
