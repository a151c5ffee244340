"""Blocks: operations with too many partials for edges.

A block's results are consecutive nodes without edges. It knows where its operands and results are,
and a subclass carries derivatives between them: see `flattape.eager.blocks.block_step`.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flattape.tape.segments.segment import Link, Segment
from flattape_kernels.cpu.blocks import same_bytes
from flattape_kernels.cpu.segments import BLOCK

if TYPE_CHECKING:
    from flattape.tape.recording import Recording

RECORD_BYTES = 1024  # about what the Python objects of one record take
_SAMPLES, _CANDIDATES = 16, 4  # entries that find the earlier copies to compare, and how many


class Place(NamedTuple):
    """The nodes of an array's entries."""

    shape: tuple[int, ...]
    start: int  # if not 0, the nodes are consecutive from here
    is_fortran: bool = False  # the order in which they are consecutive
    scattered: Any = None  # otherwise an array of each entry's node, 0 where it is passive

    def read(self, per_node: np.ndarray) -> np.ndarray:
        """Return these nodes' items of `per_node`, which are a view if they are consecutive."""
        shape, start = self.shape, self.start
        if not start:
            return np.asarray(per_node[self.scattered])
        run = per_node[start : start + math.prod(shape)]
        return run.reshape(shape[::-1]).T if self.is_fortran else run.reshape(shape)

    def nodes(self) -> np.ndarray:
        """Return each entry's node, in the array's shape."""
        if not self.start:
            return self.scattered
        run = np.arange(self.start, self.start + math.prod(self.shape))
        return run.reshape(self.shape[::-1]).T if self.is_fortran else run.reshape(self.shape)


class Block(Segment):
    """The results of one operation. A place is None where an operand or a result is passive."""

    __slots__ = ("operands", "results")
    type, has_edges = BLOCK, False
    operands: Sequence[Place | None]
    results: Sequence[Place | None]

    @property
    def has_cheap_forward(self) -> bool:
        """Say whether `forward` costs about as much as `reverse`, and not that for each result."""
        return True

    @property
    def is_transparent(self) -> bool:
        """Say whether a sweep across it cannot fail, and runs none of the user's code."""
        return False

    def operand_nodes(self, recording: "Recording") -> np.ndarray:
        nodes = [place.nodes().ravel() for place in self.operands if place is not None]
        return np.concatenate([np.empty(0, np.int64), *nodes])

    def forward(
        self, recording: "Recording", level: "Recording | None", tangents: np.ndarray
    ) -> None:
        raise NotImplementedError

    def links(self, recording: "Recording") -> list[Link]:
        """Link every result to every operand."""
        return [Link(np.arange(self.start, self.stop)[None], self.operand_nodes(recording)[None])]

    def expand_to_edges(self, recording: "Recording") -> None:
        """Return None, because a block's edges would be too many."""
        return None


class Constants:
    """Private copies of the passive arrays that blocks need, safe from the user's later writes.

    A loop that passes the same matrix at each step pays for one copy, and then for comparisons.
    """

    def __init__(self) -> None:
        self._by_sample: dict[tuple[tuple[int, ...], np.dtype, bytes], list[np.ndarray]] = {}

    def keep(self, array: np.ndarray) -> tuple[np.ndarray, int]:
        """Return a copy that nobody may write to, and how many new bytes it took."""
        if array.flags.fnc:
            transposed, size = self.keep(array.T)
            return transposed.T, size
        if array.nbytes <= RECORD_BYTES:
            return array.copy(), array.nbytes
        dense = array if array.flags.carray else array.copy()
        sample = dense.reshape(-1)[:: dense.size // _SAMPLES | 1].tobytes()
        candidates = self._by_sample.setdefault((array.shape, array.dtype, sample), [])
        for copy in candidates[-_CANDIDATES:]:
            if same_bytes(_bytes_of(copy), _bytes_of(dense)):
                return copy, 0
        candidates.append(array.copy() if dense is array else dense)
        return candidates[-1], array.nbytes


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
