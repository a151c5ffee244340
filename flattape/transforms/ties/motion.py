"""Finds how the nodes of a tape move when its inputs do, in fixed directions with no pattern."""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np

from flattape.tape.margins import Margins
from flattape.tape.recording import Recording
from flattape.tape.segments.table import expanded_edges
from flattape.transforms.core.results import ONE_NUMBER, Linearization
from flattape.transforms.sweep.sweeps import all_adjoints
from flattape_kernels.cpu import sweeps
from flattape_kernels.cpu.ties import forward_bends

_ROUNDED_ZERO = 1e-12


@lru_cache(maxsize=8)
def _few_generic(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(0.5, 1.0, count)


def generic(count: int, seed: int) -> np.ndarray:
    """Return numbers from 0.5 to 1 that have no pattern, and are the same at each call."""
    return (_few_generic if count <= 4096 else _few_generic.__wrapped__)(count, seed)


def plain_words(level: Recording | None, words: np.ndarray) -> np.ndarray:
    """Return the numbers behind words of `level`."""
    for outer in level.levels() if level else ():
        words = outer.open(words)[0]
    return words


def scales_of(point: np.ndarray, margins: Margins) -> np.ndarray:
    """Return the size of each input, against which a move counts as small. That of a zero is 1.

    What rounding leaves of a zero counts as one too, if it lies far within a tolerance.
    """
    sizes, zero = np.abs(point), min(_ROUNDED_ZERO, 1e-4 * margins.widest_tolerance)
    return np.where((sizes > zero) & (sizes < np.inf), sizes, 1.0)


def feeding(recording: Recording, targets: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Mark the `nodes` in which any of the `targets` may have a slope. This spoils the adjoints."""
    if recording.outer or not all(x.is_transparent for x in recording.segments.blocks()):
        return np.ones(len(nodes), bool)
    linear = Linearization(recording, ONE_NUMBER, ONE_NUMBER, targets, None, None)
    return all_adjoints(linear, None, generic(len(targets), 3))[nodes] != 0.0


class Motion:
    """The slopes of a tape's nodes up to `last`. They are NaN behind a block that hides them."""

    def __init__(self, recording: Recording, inputs: np.ndarray, last: int) -> None:
        self._recording, self._inputs, self._last = recording, inputs, last
        first_edge, expr_index, partial = expanded_edges(recording)
        self._edges = first_edge, expr_index, plain_words(recording.outer, partial)
        self._values = plain_words(recording.outer, recording.storage.values[: last + 1])
        point = plain_words(recording.outer, recording.storage.values[inputs])
        self.scales = scales_of(point, recording.margins)

    @cached_property
    def slopes(self) -> np.ndarray:
        return self.along(0)

    def along(self, seed: int) -> np.ndarray:
        """Return each node's slope along the direction with this seed."""
        tangents = np.zeros(self._recording.n_nodes)
        for first, last in self._stretches(tangents):
            own = slice(*np.searchsorted(self._inputs, [first, last + 1]))
            start = first
            for node_range, numbers in self._runs_of_inputs(own, seed):
                sweeps.forward(*self._edges, tangents, start, node_range.start - 1)
                tangents[node_range], start = numbers, node_range.stop
            sweeps.forward(*self._edges, tangents, start, last)
        return tangents

    def bends(self) -> np.ndarray:
        """Return how much each node moves in a way that its slope does not show."""
        return np.abs(self._spread(self._values, self.slopes, np.zeros(self._recording.n_nodes)))

    def behind_poles(self) -> np.ndarray:
        """Mark the nodes that have an infinite partial, and all that have a path from them."""
        first_edge, _, partial = self._edges
        bends, zeros = np.zeros(self._recording.n_nodes), np.zeros(self._recording.n_nodes)
        bends[np.searchsorted(first_edge, np.flatnonzero(np.isinf(partial)), "right") - 1] = 1.0
        return self._spread(zeros, zeros, bends) != 0.0

    def _spread(self, values: np.ndarray, tangents: np.ndarray, bends: np.ndarray) -> np.ndarray:
        for first, last in self._stretches(bends):
            forward_bends(*self._edges, values, tangents, bends, first, last)
        return bends

    def _runs_of_inputs(self, own: slice, seed: int) -> list[tuple[slice, np.ndarray]]:
        """Return the consecutive inputs among some, with their entries of a direction."""
        nodes = self._inputs[own]
        if not len(nodes):
            return []
        numbers = (generic(len(self._inputs), seed) * self.scales)[own]
        is_one_run = nodes[-1] - nodes[0] == len(nodes) - 1
        cuts = [] if is_one_run else (np.flatnonzero(np.diff(nodes) > 1) + 1).tolist()
        bounds = zip([0, *cuts], [*cuts, len(nodes)], strict=True)
        return [(slice(nodes[i], nodes[j - 1] + 1), numbers[i:j]) for i, j in bounds]

    def _stretches(self, per_node: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield the first and last nodes of the flat stretches, and sweep the blocks between."""
        recording, first = self._recording, 1
        for block in recording.segments.blocks():
            if first <= block.start <= self._last:
                yield first, block.start - 1
                first = block.stop
                if block.is_transparent and recording.outer is None:
                    with np.errstate(all="ignore"):
                        block.forward(recording, None, per_node)
                elif per_node[block.operand_nodes(recording)].any():
                    per_node[block.start : block.stop] = np.nan
        if first <= self._last:
            yield first, self._last
