"""Blocks: operations with too many partials for edges, kept in a side table.

A block's results are consecutive nodes without edges. Its record says where its operands and
results are, and holds a rule that carries derivatives between them. A sweep runs the flat loop
between records, and calls the rule at each.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from flattape_kernels.cpu.blocks import same_bytes

RECORD_BYTES = 1024  # about what the Python objects of one record take
_SAMPLES, _CANDIDATES = 16, 4  # entries that find the earlier copies to compare, and how many


class Place(NamedTuple):
    """The nodes of an array's entries."""

    shape: tuple[int, ...]
    start: int  # if not 0, they are consecutive from here
    is_fortran: bool = False  # the order in which they are consecutive
    scattered: Any = None  # otherwise an array of each entry's node, 0 where it is passive

    def read(self, per_node: np.ndarray) -> np.ndarray:
        """These entries of an array with an item for each node; a view, if they are consecutive."""
        shape, start = self.shape, self.start
        if not start:
            return np.asarray(per_node[self.scattered])
        run = per_node[start : start + math.prod(shape)]
        return run.reshape(shape[::-1]).T if self.is_fortran else run.reshape(shape)

    def nodes(self) -> np.ndarray:
        if not self.start:
            return self.scattered
        run = np.arange(self.start, self.start + math.prod(self.shape))
        return run.reshape(self.shape[::-1]).T if self.is_fortran else run.reshape(self.shape)


class Link(NamedTuple):
    """Two matrices of nodes: a row of results may depend on the same row of operands."""

    results: np.ndarray
    operands: np.ndarray


class Rule(Protocol):
    """Derivatives come and go as arrays, traced under nesting, with None for a plain zero."""

    takes_directions: bool  # whether plain ones may have a last axis of lanes

    def pull_back(self, recording: Any, block: "Block", cotangents: list[Any]) -> Sequence[Any]:
        """The operands' cotangents, given the results'."""

    @property
    def push_forward(self) -> Callable[[Any, "Block", list[Any]], Sequence[Any]] | None:
        """Likewise the results' tangents, given the operands'. If None, pullbacks find them."""

    @property
    def links(self) -> Callable[[Any, "Block"], list[Link]] | None:
        """Which results depend on which operands. If None, all do on all."""


class Block(NamedTuple):
    start: int  # the results are the nodes from start to stop
    stop: int
    operands: Sequence[Place | None]  # None for a passive one
    results: Sequence[Place | None]
    rule: Rule


def all_to_all(recording: Any, block: Block) -> list[Link]:
    operands = [place.nodes().ravel() for place in block.operands if place is not None]
    return [Link(np.arange(block.start, block.stop)[None], np.concatenate(operands)[None])]


class Constants:
    """Private copies of the passive arrays that blocks need, safe from the user's later writes.

    A loop that passes the same matrix at each step pays for one copy, and then for comparisons.
    """

    def __init__(self) -> None:
        self._by_sample: dict[Any, list[np.ndarray]] = {}

    def keep(self, array: np.ndarray) -> tuple[np.ndarray, int]:
        """A copy that nobody may write to, and how many new bytes it took."""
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
