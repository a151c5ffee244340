"""Mends a sweep in which a derivative has left float64's range.

An underflow is common, and matters only if the rest of the sweep amplifies it enormously. One
sweep in the opposite direction measures that. Only if it might matter, or if a result is not
finite, is the tape swept again with an exponent beside each derivative.
"""

from functools import cached_property

import numpy as np

from flattape.eager.values.kernel_calls import run_kernel
from flattape.tape.float_flags import take_range_flags
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Block, Place
from flattape.tape.segments.segment import Segment
from flattape.tape.segments.table import expanded_edges
from flattape.tape.storage import Lease
from flattape_kernels.cpu import plain_sweep, scaled_sweeps
from flattape_kernels.cpu.segments import REPEAT, RUN


def has_left_range(
    piece: range | Segment, level: Recording | None, per_node: np.ndarray, is_forward: bool
) -> bool:
    """Say whether the sweep of a piece, which has just ended, may have left the range.

    NumPy clears the flags within a block, which is therefore also judged by what it was given.
    """
    if take_range_flags():
        return True
    if isinstance(piece, Block):
        for place in piece.operands if is_forward else piece.results:
            if place is not None:
                given = per_node[place.nodes()] if per_node.ndim > 1 else place.read(per_node)
                if scaled_sweeps.has_extremes(_plain(level, given).ravel("K")):
                    return True
    return False


class Rescaler:
    """Mends the sweeps of one tape, in one direction, that reach no further than the node `last`.

    `level` is the recording whose words the derivatives are, or None.
    """

    def __init__(
        self, recording: Recording, level: Recording | None, is_forward: bool, last: int
    ) -> None:
        self._recording, self._level = recording, level
        self._is_forward, self._last = is_forward, last

    def is_needed(self, results: np.ndarray) -> bool:
        """Say whether these results, of a sweep that has left the range, may be wrong."""
        harmless = scaled_sweeps.harmless_amplification(_plain(self._level, results).ravel())
        return not (harmless and self._amplification <= harmless)

    def sweep(self, nodes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sweep from the `seeds` of `nodes`, and return the derivative of each node."""
        recording, level = self._recording, self._level
        mantissas, edges = np.zeros(recording.n_nodes), expanded_edges(recording)
        scaled = mantissas, mantissas.view(np.uint64), np.zeros(len(mantissas), np.int64)
        run_kernel(scaled_sweeps.add_terms, level, *scaled, nodes, np.array(seeds, float), 0)
        scratch = np.zeros_like(mantissas)
        for piece in self._pieces(backwards=not self._is_forward):
            if isinstance(piece, range):
                span = piece.start, piece.stop - 1, self._is_forward
                run_kernel(scaled_sweeps.sweep, level, *scaled, *edges, *span)
            else:
                self._cross(piece, scaled, scratch)
        run_kernel(scaled_sweeps.to_floats, level, *scaled)
        take_range_flags()
        return mantissas

    def _pieces(self, backwards: bool) -> list[range | Segment]:
        """Cut the tape into blocks and the stretches between them."""
        return self._recording.segments.pieces(0, self._last, backwards, (RUN, REPEAT))

    def _cross(self, block: Segment, scaled: tuple[np.ndarray, ...], scratch: np.ndarray) -> None:
        """Carry derivatives across a block, which is linear, by one step for each exponent."""
        recording, level, (mantissas, bits, exponents) = self._recording, self._level, scaled
        operands = np.unique(block.operand_nodes(recording)).astype(np.int64)
        results = np.arange(block.start, block.stop)
        sources, targets = (operands, results) if self._is_forward else (results, operands)
        sources = sources[bits[sources] << np.uint64(1) != 0]
        for exponent in np.unique(exponents[sources]).tolist():
            chosen = sources[exponents[sources] == exponent]
            scratch[chosen] = mantissas[chosen]
            (block.forward if self._is_forward else block.reverse)(recording, level, scratch)
            run_kernel(scaled_sweeps.add_terms, level, *scaled, targets, scratch[targets], exponent)
            scratch[chosen] = scratch[targets] = 0.0

    @cached_property
    def _amplification(self) -> float:
        """Estimate the largest factor by which a change at any node reaches a result."""
        recording, storage = self._recording, self._recording.storage
        partial = _plain(recording.outer, storage.partial[: recording.n_edges])
        edges = storage.first_edge, storage.expr_index, partial
        lease = Lease(recording.settings.index_bytes)  # fresh memory would take longer than a sweep
        sizes, largest = lease.storage.adjoints_for(recording.n_nodes)[: recording.n_nodes], 1.0
        if self._is_forward:  # any node may be a result
            sizes[:] = 1.0 + np.arange(len(sizes)) * 0.6180339887 % 1.0
        for piece in self._pieces(backwards=self._is_forward):
            if not isinstance(piece, range):
                assert isinstance(piece, Block)
                largest = max(largest, self._estimate_across(piece, sizes))
                continue
            span = piece.start, piece.stop - 1
            rows = recording.segments.rows_within(*span)
            if self._is_forward:
                plain_sweep.reverse_with_repeats(*edges, sizes, rows, *span)
            else:
                largest = max(largest, scaled_sweeps.largest_tangent(*edges, sizes, rows, 0, *span))
        take_range_flags()
        return max(largest, scaled_sweeps.largest_size(sizes)) if self._is_forward else largest

    def _estimate_across(self, block: Block, sizes: np.ndarray) -> float:
        """Estimate derivatives across a block from the sizes of its values, and return the largest.

        Its rule is not asked, since that may be costly, or refuse a direction that nobody wants.
        """
        outer, values = self._recording.outer, self._recording.storage.values

        def size(place: Place, per_node: np.ndarray) -> float:
            return scaled_sweeps.largest_size(_plain(outer, place.read(per_node)).ravel("K"))

        results, largest = Place((block.stop - block.start,), block.start), 1.0
        of_results = size(results, values)
        for place in filter(None, block.operands):
            of_operand = size(place, values)
            gain = of_results / of_operand if of_operand else np.inf  # zeros tell nothing
            found = gain * size(results if self._is_forward else place, sizes)
            largest = max(largest, found) if found == found else np.inf
            if self._is_forward:
                sizes[place.nodes()] = max(found, size(place, sizes))
        if not self._is_forward:
            sizes[block.start : block.stop] = largest
        return largest


def _plain(level: Recording | None, words: np.ndarray) -> np.ndarray:
    """Return the numbers that words of `level` stand for."""
    while level is not None:
        words, level = level.open(words)[0], level.outer
    return words
