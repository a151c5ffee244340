"""Runs: long ranges of elementwise nodes, whose edges a plain reverse sweep need not read."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flattape.tape.segments.segment import Segment
from flattape_kernels.cpu.runs import push_to_operand
from flattape_kernels.cpu.segments import RUN

if TYPE_CHECKING:
    from flattape.tape.recording import Recording

SHORTEST_NOTED = 2048  # nodes; for fewer, the calls would cost more than they save


class Column(NamedTuple):
    """The edges from all the nodes of a run to one operand."""

    edge: int  # the first
    stride: int  # from one partial to the next; 0 if they are all the same
    start: int  # the operand's first node
    size: int
    repeat: int  # how many nodes in a row use each of its entries, in cycles


class Run(Segment):
    """Consecutive nodes whose operands are consecutive too, so that vectors can sweep them."""

    __slots__ = ("_columns",)
    type, has_edges = RUN, True

    def __init__(self, start: int, stop: int, columns: list[Column]) -> None:
        self.start, self.stop, self._columns = start, stop, columns

    def reverse(
        self, recording: "Recording", level: "Recording | None", adjoints: np.ndarray
    ) -> None:
        assert level is None
        partial, count = recording.storage.partial, self.stop - self.start
        for column in reversed(self._columns):
            push_to_operand(partial, adjoints, self.start, count, *column)
