"""Notes on long runs of nodes. Their edges are on the tape, but a sweep need not read where to."""

from typing import NamedTuple

SHORTEST_NOTED = 2048  # nodes; for fewer, the calls would cost more than they save


class Column(NamedTuple):
    """The edges from all the nodes of a run to one operand."""

    edge: int  # the first
    stride: int  # from one partial to the next; 0 if they are all the same
    start: int  # the operand's first node
    size: int
    repeat: int  # how many nodes in a row use each of its entries, in cycles


class Run(NamedTuple):
    start: int
    stop: int
    columns: list[Column]
