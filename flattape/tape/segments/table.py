"""The segment table: a row of start, stop, type and payload for each segment, in the tape's order.

The rows are integers in the tape's storage, and its header counts them, so that compiled code can
append and sweep them too. The payload numbers the Python object of a segment that has one.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from flattape.tape.segments.blocks import Block
from flattape.tape.segments.repeats import Repeat
from flattape.tape.segments.segment import Segment
from flattape.tape.storage import Field, Storage
from flattape_kernels.cpu.segments import REPEAT, RUN, START, TYPE, WIDTH

if TYPE_CHECKING:
    from flattape.tape.recording import Recording

WITH_EDGES = (RUN,)  # the types that any flat loop can sweep
_COUNT = int(Field.SEGMENTS)  # a plain integer indexes the header faster
_ROW = struct.Struct(f"{WIDTH}q")


class SegmentTable:
    """The segments of one recording."""

    __slots__ = ("_payloads", "_storage")

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._payloads: list[Segment] = []

    def __len__(self) -> int:
        return self._storage.header[_COUNT]

    @property
    def has_repeats(self) -> bool:
        return self._storage.header[_COUNT] > len(self._payloads)

    def blocks(self) -> list[Block]:
        return [segment for segment in self._payloads if isinstance(segment, Block)]

    def append(self, segment: Segment) -> None:
        """Add a row for a segment, which must lie after all the others."""
        storage, payload = self._storage, len(self._payloads)
        storage.make_room_for_segment()
        count, row = storage.header[_COUNT], (segment.start, segment.stop, segment.type, payload)
        _ROW.pack_into(storage.segment_rows.data, count * _ROW.size, *row)
        self._payloads.append(segment)
        storage.header[_COUNT] = count + 1

    def clear(self) -> None:
        """Drop the segments and what they keep alive, from a tape that will never be swept."""
        self._storage.header[_COUNT] = 0
        self._payloads.clear()

    def rows_within(self, first: int, last: int) -> np.ndarray:
        """Return the flat rows of the segments that start at the nodes `first` to `last`."""
        rows = self._storage.segment_rows
        starts = rows[START : WIDTH * len(self) : WIDTH]
        return rows[WIDTH * bisect_left(starts, first) : WIDTH * bisect_right(starts, last)]

    def pieces(
        self, first: int, last: int, backwards: bool = False, flat: Collection[int] = WITH_EDGES
    ) -> list[range | Segment]:
        """Cut the nodes `first` to `last` into segments and the flat stretches between them.

        A segment of one of the types in `flat` is left within its stretch, and so is one that has
        edges and goes on past `last`. One without edges is given whole.
        """
        pieces: list[range | Segment] = []
        for segment in self._segments(flat):
            if segment.start > last:
                break
            if segment.start < first or (segment.has_edges and segment.stop > last + 1):
                continue
            if first < segment.start:
                pieces.append(range(first, segment.start))
            pieces.append(segment)
            first = segment.stop
        if first <= last:
            pieces.append(range(first, last + 1))
        return pieces[::-1] if backwards else pieces

    def without_edges(self) -> Iterator[Segment]:
        """Yield the segments that a flat loop would miss."""
        return self._segments(WITH_EDGES)

    def _segments(self, but: Collection[int]) -> Iterator[Segment]:
        """Yield the segments in the tape's order, but not those of the types in `but`."""
        if REPEAT in but or not self.has_repeats:  # repeats may be many, and have no objects
            return (segment for segment in self._payloads if segment.type not in but)
        rows = self._storage.segment_rows[: WIDTH * len(self)].reshape(-1, WIDTH)
        return (
            Repeat(start, stop) if type_ == REPEAT else self._payloads[payload]
            for start, stop, type_, payload in rows[~np.isin(rows[:, TYPE], list(but))].tolist()
        )


def expanded_edges(recording: "Recording") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `first_edge`, `expr_index` and `partial`, with the edges of all segments but blocks.

    They end where the tape does, and are views of it unless some segment had to be expanded.
    """
    first_edge, expr_index, partial = recording.storage.edges()
    first_edge = first_edge[: recording.n_flushed + 1]
    expr_index, partial = expr_index[: recording.n_edges], partial[: recording.n_edges]
    found = [(x, x.expand_to_edges(recording)) for x in recording.segments.without_edges()]
    expanded = [(segment, edges) for segment, edges in found if edges is not None]
    if not expanded:
        return first_edge, expr_index, partial
    arities = np.diff(first_edge, prepend=first_edge[:1]).astype(np.uint64)
    for segment, edges in expanded:
        arities[segment.start + 1 : segment.stop + 1] = edges.partial.shape[1]
    places = np.repeat(
        [int(first_edge[segment.start]) for segment, _ in expanded],
        [edges.partial.size for _, edges in expanded],
    )
    operands = np.concatenate([edges.expr_index.ravel() for _, edges in expanded])
    slopes = np.concatenate([edges.partial.ravel() for _, edges in expanded])
    # Repeats count against no limit on edges, so the indices may need 64 bits.
    operands = np.insert(expr_index.astype(np.uint64), places, operands)
    return np.cumsum(arities), operands, np.insert(partial, places, slopes)
