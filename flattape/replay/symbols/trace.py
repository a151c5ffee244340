"""Defines `Trace`, a graph while it grows, whose values are only computed when Python asks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from flattape.config import current_settings
from flattape.device import DeviceArray, cuda_device, is_on_device
from flattape.errors import Line
from flattape.lifting.bytecode.tables import with_tracer
from flattape.replay.graph import batching, passes
from flattape.replay.graph.graph import Graph, Number, PlainValue, Run, Store
from flattape.replay.graph.op_codes import LOOPS, Code
from flattape.replay.graph.tie_sites import Mark
from flattape.replay.plans.compiler import Compiler
from flattape.replay.plans.steps import python_steps, run_steps
from flattape.replay.refusal import OUT_OF_DOMAIN, Unreplayable, traced_frame
from flattape.tape.memory import available_bytes
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay import layout, machine

NODE = 1 << g.SHIFT  # from one node's word to the next; all constants have words below it
_ADD, _VIEW, _COPY = int(g.ADD), int(g.VIEW), int(g.COPY)
_STAGE_NODES = 1 << 16
_FEW_ROWS = _SHORT_PIECE = 32
_BATCH_FROM = 16  # pending products, from which scheduling them pays
Decision = tuple[Line | None, Number]  # where Python learnt a value, and the value or its hash


class Trace:
    """Collects the nodes and guards of one run on symbols. It refers to nodes by their words."""

    def __init__(self, compiler: Compiler, store: Store | None = None) -> None:
        self.compiler, self.store = compiler, store or Store()
        self.stage: list[int] = []
        self.next_word, self.flush_at = NODE, _STAGE_NODES * NODE
        self.numbers: dict[Number, int] = {1.0: 1}  # pooled numbers' words
        self.guard_sum = 0  # the word of the sum of all that must be 0 for the trace to hold
        self.tie_sum = 0  # the word of the sum of its derivatives' tie sums
        self.n_open = self.n_derivatives = 0  # the derivatives that it is within, and has begun
        self._mark, self._sites = Mark.BRANCH, dict[object, int]()
        self.decisions: list[Decision] = []
        self.asks_left = math.inf  # how often Python may still have pending nodes run
        self.first_writable = 0  # the serial number of the oldest array that may be written to
        self.n_inputs = 0
        self._nodes, self._edges = np.zeros((256, 8), np.int64), np.zeros((512, 2), np.int64)
        self._addresses = np.zeros(256, np.int64)
        self._n_nodes = self._n_evaluated = 1
        self._n_edges = 0
        self._held: list[np.ndarray] = [np.empty(machine.SPARE)]  # what the addresses point into
        self._on_device: list[tuple[int, DeviceArray]] = []  # inputs, fetched if needed
        self._spare = self._held[0].ctypes.data

    def close(self) -> None:
        """Free the memory now, since symbols and hooks form cycles that await the collector."""
        del self._nodes, self._edges, self._addresses, self._held, self._on_device, self.store

    # Adding nodes

    def number(self, value: float) -> int:
        """Return the word of a constant, which is added to the pool if it is new."""
        word = self.numbers.get(value)
        if word is None:
            if value == 0 and math.copysign(1.0, value) > 0:
                return 0
            word = self.store.append(np.float64(value))
            if value:
                self.numbers[value] = word
        return word

    def scalar(self, code: int, x: int, y: int = -1) -> int:
        """Add an operation on one or two scalars, and return its word."""
        word = self.next_word
        if word > self.flush_at:
            self._flush()
        self.stage += (code, x, y)
        self.next_word = word + NODE
        return word

    def add(self, code: Code, size: int, edges: Sequence[int], p: Sequence[int] = (0,) * 4) -> int:
        """Add a node, and return its word. `edges` has each operand's word and length in turn."""
        word = self.next_word
        if word > self.flush_at:
            self._flush()
        self.stage += (-int(code), size, *p, len(edges) // 2, *edges)
        self.next_word = word + NODE
        return word

    def filled(self, word: int, size: int) -> int:
        """Return an operand that repeats one float `size` times. Its user must be added next."""
        return word if size == 1 else self.add(_VIEW, size, (word, size))

    def view(self, words: np.ndarray) -> int:
        """Return an operand that reads these words in C order. Its user must be added next."""
        flat = words.flatten()
        if not len(flat):
            return 0
        width, step = g.regularity(flat, 1, 1)
        if width == len(flat) and step == 1:
            return flat.item(0)
        if len(flat) < _FEW_ROWS * width:
            rows = [x for start in flat[::width].tolist() for x in (start, width)]
            return self.add(_VIEW, len(flat), rows, (step, 0, 0, 0))
        if width < _SHORT_PIECE and (word := self._from_pieces(flat)):
            return word
        edges = np.empty((len(flat) // width, 2), np.int64)
        edges[:, g.WORD], edges[:, g.LENGTH] = flat[::width], width
        word = self.add(_VIEW, len(flat), (), (step, 0, 0, 0))
        self._flush()  # the rows are too many for the stage
        start, self._n_edges = self._n_edges, self._n_edges + len(edges)
        self._make_room(0, self._n_edges)
        self._edges[start : self._n_edges], self._nodes[word >> g.SHIFT, g.COUNT] = (
            edges,
            len(edges),
        )
        return word

    def _from_pieces(self, words: np.ndarray) -> int:
        """Join long runs of uneven length, as a stencil leaves them. Return 0 for other words."""
        starts = np.flatnonzero(np.diff(words, prepend=words[0]) != 1)
        if len(starts) > len(words) // _SHORT_PIECE or words.max() < NODE:
            return 0
        lengths = np.diff(starts, append=len(words))
        if len(starts) * (lengths.max() // machine.TILE) > len(words) // _SHORT_PIECE:
            return 0  # each tile of the longest would visit all the others
        edges = np.stack([words[starts], lengths, starts, lengths], axis=1).ravel().tolist()
        return self.add(g.SUM, len(words), edges, (g.IN_ORDER, 0, 0, 0))

    def run_of(self, words: np.ndarray) -> int:
        """Return a word from which these floats lie one after another, copied there if need be."""
        before = self.next_word
        word = self.view(words)
        return self.add(_COPY, words.size, (word, words.size)) if word == before else word

    def add_input(self, values: PlainValue | DeviceArray) -> int:
        word = self.add(g.INPUT, getattr(values, "size", 1), (), (self.n_inputs, 0, 0, 0))
        self.n_inputs += 1
        if is_on_device(values):
            self._on_device.append((word, values))
        else:
            self.give_values(word, values)
        return word

    def give_values(self, word: int, values: PlainValue) -> None:
        """Set the values that a node has in this call, so that it is not computed."""
        self._held.append(np.ascontiguousarray(values, np.float64))
        self._make_room(self.next_word >> g.SHIFT, 0)
        self._addresses[word >> g.SHIFT] = self._held[-1].ctypes.data

    def require_zero(self, word: int, size: int = 1) -> None:
        """Add a guard that these floats are all 0. None may be negative, since they are summed."""
        if size > 1:
            word = self.add(g.SUM, 1, (word, size, self.filled(0, size), size))
        self.guard_sum = self.scalar(_ADD, self.guard_sum, word)

    def add_ties(self, word: int) -> None:
        """Add a derivative's tie sum to that of the trace."""
        self.tie_sum = self.scalar(_ADD, self.tie_sum, word)

    def watch(self, word: int) -> None:
        """Keep a comparison that nothing reads for the tests of ties. No plan computes it."""
        self.guard_sum = self.scalar(int(g.ATTACH), self.guard_sum, word)

    def nudgeable(self, word: int, size: int) -> int:
        """Add a copy of a differentiated value, with the marks by which a nudge will move it."""
        for mark in (Mark.SCALED, Mark.SHIFTED):
            word = self.add(g.ATTACH, size, (word, size, word, size), (mark, 0, 0, 0))
        return word

    def marked(self) -> Sequence[int]:
        """Return the parameters of a comparison that is being made: its mark and its site."""
        if not self._mark:
            return (0,) * 4
        frame = traced_frame()
        place = frame and (id(frame.f_code), frame.f_lasti)
        return int(self._mark), self._sites.setdefault(place, len(self._sites)), 0, 0

    @contextmanager
    def marking(self, mark: Mark) -> Iterator[None]:
        """Give this mark to the comparisons that a rule makes for itself."""
        before, self._mark = self._mark, mark
        try:
            yield
        finally:
            self._mark = before

    def _flush(self) -> None:
        """Move the staged nodes into the tables."""
        if self.stage:
            count = self.next_word >> g.SHIFT
            self._make_room(count, self._n_edges + len(self.stage) * 2 // 3)
            stage, cursors = np.array(self.stage, np.int64), (self._n_nodes, self._n_edges)
            self._n_edges = g.unpack(stage, self._nodes, self._edges, *cursors)
            self._n_nodes = count
            self.stage.clear()
        self.flush_at = self.next_word + _STAGE_NODES * NODE

    def _make_room(self, nodes: int, edges: int) -> None:
        if nodes > len(self._nodes):
            check_room(3 * 72 * nodes)  # the passes hold two more copies
            self._nodes, self._addresses = (
                _grown(self._nodes, nodes),
                _grown(self._addresses, nodes),
            )
        if edges > len(self._edges):
            check_room(3 * 16 * edges)
            self._edges = _grown(self._edges, edges)

    # Values

    def values(self, words: np.ndarray) -> np.ndarray:
        """Return the values of these words, and first run the pending nodes if one needs that."""
        flat = words.flatten()
        self._make_room(self.next_word >> g.SHIFT, 0)
        self._addresses[0] = self.store.pool.ctypes.data
        if not self._addresses[flat >> g.SHIFT].all():
            self.catch_up()
        values = np.empty(len(flat))
        machine.read_words(self._addresses, flat, values)
        return values.reshape(words.shape)

    def catch_up(self) -> None:
        """Run all pending nodes, and give up the trace if a guard fails on this very call."""
        self.asks_left -= 1
        if self.asks_left < 0:
            raise Unreplayable("It depends on too many values.")
        while self._on_device:
            word, array = self._on_device.pop()
            self.give_values(word, cuda_device().download(array))
        self._flush()
        start, stop, addresses = self._n_evaluated, self._n_nodes, self._addresses
        addresses[0] = self.store.pool.ctypes.data
        is_many = stop - start >= _BATCH_FROM and self.compiler.strategy != "off"
        if (
            is_many
            and np.count_nonzero(self._nodes[start:stop, g.CODE] == g.PRODUCT) >= _BATCH_FROM
        ):
            self._evaluate_in_batches(start, stop)
        else:
            self._evaluate(Graph(self._nodes, self._edges, self.store), addresses, start, stop)
        self._n_evaluated = stop
        if self.values(np.array([self.guard_sum]))[0]:
            raise Unreplayable(OUT_OF_DOMAIN, may_pass=True)

    def _evaluate(self, graph: Graph, addresses: np.ndarray, start: int, stop: int) -> None:
        steps, memory = layout.one_by_one(graph.nodes, graph.edges, LOOPS, addresses, start, stop)
        self._held.append(memory)
        in_python = python_steps(graph, steps) if steps[:, 0].any() else {}
        span = 0, len(steps)
        with_tracer(None, run_steps, graph, steps, in_python, addresses, self._spare, span, {})

    def _evaluate_in_batches(self, start: int, stop: int) -> None:
        graph, feeds = self.carve(start << g.SHIFT, [])
        strategy = "depth" if self.compiler.strategy == "depth" else "agenda"
        (schedule,) = batching.schedules(graph, np.zeros(len(graph.nodes), bool), (strategy,))
        graph, place = batching.batched(graph, schedule)
        addresses = np.zeros(len(graph.nodes), np.int64)
        addresses[0] = self._addresses[0]
        for number, node in graph.inputs().items():
            addresses[node] = self._addresses[feeds[number] >> g.SHIFT]
        self._evaluate(graph, addresses, 1, len(addresses))
        place, own = place[1 + len(feeds) : -1], self._addresses[start:stop]
        own[:] = np.where(own, own, addresses[place >> g.SHIFT] + 8 * (place & g.OFFSET))

    # Graphs

    def carve(
        self, start: int, outputs: list[Run], inputs: Sequence[int] = ()
    ) -> tuple[Graph, np.ndarray]:
        """Cut out the nodes from the word `start` on. Return their graph and its inputs' words.

        Those are the `inputs`, and whatever else it reads of older nodes and of the trace's inputs.
        """
        self._flush()
        start >>= g.SHIFT
        own = self._nodes[start : self._n_nodes]
        first = own[0, g.FIRST] if len(own) else self._n_edges
        edges = np.concatenate(
            [self._edges[first : self._n_edges], [(self.guard_sum, 1), *outputs]]
        )
        owners = edges[:, g.WORD] >> g.SHIFT
        is_input = own[:, g.CODE] == g.INPUT
        is_fed = np.concatenate([[True], is_input])[np.maximum(owners - start + 1, 0)]
        outer = np.flatnonzero(is_fed)
        older = owners[outer]
        feeds = np.setdiff1d(np.concatenate([older, np.array(inputs, np.int64) >> g.SHIFT]), [0])
        edges[:, g.WORD] += 1 + len(feeds) - start << g.SHIFT
        numbers = np.searchsorted(feeds, older, "right")
        edges[outer, g.WORD] = numbers << g.SHIFT | edges[outer, g.WORD] & g.OFFSET

        nodes = np.zeros((len(feeds) + len(own) + 2, 8), np.int64)
        fed, body = nodes[1 : 1 + len(feeds)], nodes[1 + len(feeds) : -1]
        body[:] = own
        body[:, g.FIRST] -= first
        body[is_input, g.CODE] = g.POOL  # which does nothing
        fed[:, g.CODE], fed[:, g.SIZE] = g.INPUT, self._nodes[feeds, g.SIZE]
        fed[:, g.P0] = np.arange(len(feeds))
        nodes[-1, : g.P0] = g.OUTPUT, 0, self._n_edges - first, 1 + len(outputs)
        return Graph(nodes, edges, self.store), feeds << g.SHIFT

    def whole(self, outputs: list[Run]) -> Graph:
        """End the trace, and return its graph. What `inline` has superseded is always dropped."""
        self.add(g.OUTPUT, 0, [x for run in [(self.guard_sum, 1), *outputs] for x in run])
        self._flush()
        graph = Graph(self._nodes[: self._n_nodes], self._edges[: self._n_edges], self.store)
        return self.compiler.noted("dead code", graph, passes.compacted(graph).copy())

    def inline(self, graph: Graph, feeds: np.ndarray) -> np.ndarray:
        """Add a copy of `graph` for each row of input words, and return rows of output words."""
        self._flush()
        lanes, ends = len(feeds), (self._n_nodes, self._n_edges)
        self._make_room(ends[0] + lanes * len(graph.nodes), ends[1] + lanes * len(graph.edges))
        found = g.copy_in(self._nodes, self._edges, graph[:2], np.ascontiguousarray(feeds), *ends)
        outputs, self._n_nodes, self._n_edges = found
        self.next_word = self._n_nodes << g.SHIFT
        return outputs


def _grown(table: np.ndarray, length: int) -> np.ndarray:
    make = np.zeros if table.ndim == 1 else np.empty  # an address of 0 means no value yet
    grown = make((2 * length, *table.shape[1:]), table.dtype)
    grown[: len(table)] = table
    return grown


def check_room(size: int) -> None:
    """Give up the trace if `size` bytes exceed `max_bytes`, or else half of the free memory."""
    limit = current_settings().max_bytes
    if (limit or size > 1 << 24) and size > (limit or available_bytes() // 2):
        raise Unreplayable(f"Its plan needs {size:,} bytes, which is past max_bytes.")
