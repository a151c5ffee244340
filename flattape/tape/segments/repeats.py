"""Repeats: the nodes of a linear loop, such as a stencil, which need no edges of their own.

Only compiled code writes them (see `flattape.native.rewrite.loops.repeats`), and never onto a tape
whose sweep will be recorded.
"""

from typing import TYPE_CHECKING

import numpy as np

from flattape.tape.segments.segment import Edges, Segment
from flattape_kernels.cpu.plain_sweep import reverse_with_repeats
from flattape_kernels.cpu.segments import REPEAT, forward_repeats

if TYPE_CHECKING:
    from flattape.tape.recording import Recording


class Repeat(Segment):
    """Nodes that each have the edges of the node before them, with every operand one node on."""

    __slots__ = ()
    type, has_edges = REPEAT, False

    def reverse(
        self, recording: "Recording", level: "Recording | None", adjoints: np.ndarray
    ) -> None:
        assert level is None
        first, last = self.start, self.stop - 1
        rows = recording.segments.rows_within(first, last)
        reverse_with_repeats(*recording.storage.edges(), adjoints, rows, first, last)

    def forward(
        self, recording: "Recording", level: "Recording | None", tangents: np.ndarray
    ) -> None:
        assert level is None
        forward_repeats(*recording.storage.edges(), tangents, self.start, self.stop)

    def expand_to_edges(self, recording: "Recording") -> Edges:
        first_edge, expr_index, partial = recording.storage.edges()
        repeated = slice(first_edge[self.start - 1], first_edge[self.start])
        leads = np.arange(1, self.stop - self.start + 1, dtype=expr_index.dtype)
        operands = expr_index[repeated] + leads[:, None]
        return Edges(operands, np.broadcast_to(partial[repeated], operands.shape))
