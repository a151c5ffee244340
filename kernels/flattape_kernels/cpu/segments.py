"""Lays out the segment table, and sweeps repeats forwards.

The table is one flat array, with `WIDTH` integers to a row.
"""

from numpy import ndarray

from flattape_kernels.cpu import bare
from flattape_kernels.cpu.sweeps import chain

WIDTH = 4
START, STOP, TYPE, PAYLOAD = range(WIDTH)
BLOCK, RUN, REPEAT = range(3)  # the types


@bare(fastmath={"contract"})
def forward_repeats(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    tangents: ndarray,
    start: int,
    stop: int,
) -> None:
    """Compute the tangents of the nodes from `start` to `stop`, which repeat the node before."""
    for node in range(start, stop):
        total, lead = 0.0, node - start + 1
        for edge in range(first_edge[start - 1], first_edge[start]):
            total += chain(partial[edge], tangents[expr_index[edge] + lead])
        tangents[node] = total
