"""Defines `Segment`, the base of every type of segment."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from flattape_kernels.cpu import sweeps

if TYPE_CHECKING:
    from flattape.tape.recording import Recording


class Link(NamedTuple):
    """Two matrices of nodes, in which a row of results may depend on the same row of operands."""

    results: np.ndarray
    operands: np.ndarray


class Edges(NamedTuple):
    """The edges of a segment, as two matrices with a row for each of its nodes."""

    expr_index: np.ndarray
    partial: np.ndarray


class Segment:
    """The nodes from `start` to `stop`. The methods here serve a type whose edges are on the tape.

    In a sweep, `level` is the recording whose words the derivatives are, or None if they are plain.
    """

    __slots__ = ("start", "stop")
    type: ClassVar[int]  # as the table's rows have it
    has_edges: ClassVar[bool]  # whether the flat loop could sweep it too

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop

    def reverse(
        self, recording: "Recording", level: "Recording | None", adjoints: np.ndarray
    ) -> None:
        """Add to the adjoints of the segment's operands what its own nodes pass back."""
        raise NotImplementedError

    def forward(
        self, recording: "Recording", level: "Recording | None", tangents: np.ndarray
    ) -> None:
        """Compute the tangents of the segment's nodes, which are zero to begin with."""
        assert level is None
        sweeps.forward(*recording.storage.edges(), tangents, self.start, self.stop - 1)

    def sweep_directions(
        self, recording: "Recording", directions: np.ndarray, is_forward: bool
    ) -> None:
        """Sweep each column of a plain matrix that has a row for each node of the tape."""
        sweep = self.forward if is_forward else self.reverse
        is_live = directions[self.start : self.stop].any(axis=0) | is_forward
        for column in np.flatnonzero(is_live):
            sweep(recording, None, directions[:, column])

    def operand_nodes(self, recording: "Recording") -> np.ndarray:
        """Return in a row the nodes that the segment reads, with 0 for a passive entry."""
        return np.concatenate([link.operands.ravel() for link in self.links(recording)])

    def links(self, recording: "Recording") -> list[Link]:
        """Say which of the segment's nodes depend on which operands."""
        edges = self.expand_to_edges(recording)
        assert edges is not None
        return [Link(np.arange(self.start, self.stop)[:, None], edges.expr_index)]

    def expand_to_edges(self, recording: "Recording") -> Edges | None:
        """Return the edges that the segment stands for, or None if they would be too many."""
        first_edge, expr_index, partial = recording.storage.edges()
        own, count = slice(first_edge[self.start], first_edge[self.stop]), self.stop - self.start
        return Edges(expr_index[own].reshape(count, -1), partial[own].reshape(count, -1))
