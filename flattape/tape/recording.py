"""A tape while it is written: its cursors, its limits and its place among nested recordings.

Recordings nest. If `outer` is set, this tape's values, partials and adjoints are words of that
recording. The link is made when the first outer value turns up, so that an inner derivative which
has nothing to do with the outer one stays on the plain path.
"""

import struct
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from threading import get_ident
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from flattape.config import Settings
from flattape.errors import (
    FlattapeError,
    IndexOverflowError,
    TapeEndedError,
    TapeMemoryError,
    TapeMismatchError,
    describe,
)
from flattape.ops.op import Op
from flattape.tape import words
from flattape.tape.compiled_ties import compiled_ties
from flattape.tape.margins import Margins
from flattape.tape.memory import available_bytes
from flattape.tape.segments.blocks import Constants
from flattape.tape.segments.table import SegmentTable
from flattape.tape.storage import FREE_MEMORY, Field, Lease
from flattape_kernels.cpu.append import append_staged
from flattape_kernels.cpu.words import open_words

if TYPE_CHECKING:
    from weakref import ref

    from flattape.transforms.sweep.device_sweep import ResidentTape

STAGE_NODES = 1024  # scalar nodes that wait in a Python list before a flush
STAGE_WIDTH = 5  # value, operand, partial, operand or 0, partial
_SEGMENTS, _NOTICED, _SIGNATURE = int(Field.SEGMENTS), int(Field.NOTICED), int(Field.SIGNATURE)


# The recording of the innermost transform whose function is running in this thread.
running: ContextVar["Recording | None"] = ContextVar("flattape_running", default=None)


def refused(error: FlattapeError) -> FlattapeError:
    """Return `error`, after the running recording, if there is one, has noted it with `refuse`."""
    recording = running.get()
    return error if recording is None else recording.refuse(error)


class Recording:
    """One tape, from its first node until its memory is released.

    Scalar nodes wait in `stage` for a `flush`. Array operations call `reserve`, write at the
    `cursor`, and then `advance`.
    """

    __slots__ = (
        "constants",
        "edge_limit",
        "flush_at",
        "lease",
        "margins",
        "may_nest",
        "n_edges",
        "n_flushed",
        "n_nodes",
        "node_limit",
        "operand_mask",
        "outer",
        "refusal",
        "resident",
        "runs_user_code",
        "saved_bytes",
        "saved_limit",
        "segments",
        "serial",
        "settings",
        "snapshots",
        "stage",
        "storage",
        "tag",
        "thread",
        "was_written",
    )

    def __init__(
        self, settings: Settings, may_nest: bool = True, begun: tuple[Lease, int] | None = None
    ) -> None:
        """Lease memory and take a tag, or adopt those in `begun` from compiled code."""
        self.settings = settings
        if begun is None:
            self.lease = Lease(settings.index_bytes)
            header = self.lease.storage.header
            header[_SEGMENTS] = 0
            if header[_NOTICED]:
                header[_NOTICED] = header[_SIGNATURE] = 0
            self.serial, self.tag = words.take_tag()
        else:
            (self.lease, self.tag), self.serial = begun, words.next_serial()
        self.storage = storage = self.lease.storage
        self.thread = get_ident()
        self.n_nodes = self.n_flushed = 1  # n_nodes counts staged nodes too
        self.n_edges = 0
        self.stage: list[Any] = []  # nodes as integers; numbers as floats or, if nested, `Var`s
        self.flush_at = STAGE_NODES  # 0 once ended, which sends every scalar operation to `flush`
        self.outer: Recording | None = None
        self.may_nest = may_nest
        self.runs_user_code = True  # false if the recorded function is just another transform
        self.was_written = False  # whether any traced array was changed in place
        # Plain copies that stand in for views, each with the words that it shows: see `Array`.
        self.snapshots: tuple[tuple[ref[object], np.ndarray], ...] = ()
        self.refusal: FlattapeError | None = None
        self.segments = SegmentTable(storage)
        self.margins = Margins()
        self.constants: Constants | None = None
        self.operand_mask: np.ndarray | None = None
        self.resident: dict[Hashable, ResidentTape] = {}  # the tape's copy on a GPU
        self.saved_bytes = self.saved_limit = 0  # what blocks hold outside the five arrays
        limited = settings.max_bytes is not None  # then the first node works out the limits
        self.node_limit = 0 if limited else storage.node_capacity
        self.edge_limit = 0 if limited else storage.edge_capacity

    def end(self) -> None:
        """Accept no more nodes. The tape can still be swept."""
        if self.flush_at:
            words.release_tag(self.tag)
            self.flush_at = 0
            self.n_nodes = self.n_flushed
            self.stage.clear()

    def release(self) -> None:
        """End the recording and give up its memory, even if traced values are still around."""
        self.end()
        del self.storage, self.lease, self.segments
        del self.constants, self.operand_mask, self.resident

    def nbytes(self, n_nodes: int, n_edges: int) -> int:
        """Return the bytes that the five arrays need for so many nodes and edges."""
        index_bytes = self.settings.index_bytes
        return n_nodes * (16 + index_bytes) + n_edges * (8 + index_bytes)

    def bytes_in_use(self) -> int:
        return self.nbytes(self.n_nodes, self.n_edges) + self.saved_bytes

    def max_bytes(self) -> int:
        return self.settings.max_bytes or available_bytes() // 2

    def levels(self) -> list["Recording"]:
        """Return this recording and those outside it, innermost first."""
        return [self, *self.outer.levels()] if self.outer else [self]

    def has_ties(self) -> bool:
        """Say whether anything has been noticed that might be a tie."""
        header = self.storage.header
        if header[_SIGNATURE]:  # move the ties of twins to the margins
            for ties in compiled_ties(self.storage) if header[_NOTICED] else ():
                self.margins.add_unweighed(ties)
            self.margins.is_higher_order |= header[_NOTICED] > 1
            header[_NOTICED] = header[_SIGNATURE] = 0
        return bool(self.margins) and self.margins.has_notes()

    def refuse(self, error: FlattapeError) -> FlattapeError:
        """Remember `error`, so that it is raised even if the user's code swallows it."""
        if self.refusal is None and self.flush_at:
            self.refusal = type(error)(*error.args)  # a copy: its traceback would pin the frames
        return error

    def check_live(self) -> None:
        """Raise if the recording has ended, or belongs to another thread."""
        if not self.flush_at:
            cause = "This traced value was used after its tape had ended."
            fix = (
                "Do not keep traced values in globals, caches or attributes between calls. "
                "Return them (see has_aux), or take stop_gradient(value) before the tape ends."
            )
            raise refused(TapeEndedError(describe(cause, fix)))
        if self.thread != get_ident():
            cause = "This traced value belongs to a tape that another thread is recording."
            fix = "Use a traced value only in the thread that made it; give each thread a gradient."
            raise self.refuse(TapeMismatchError(describe(cause, fix)))

    def meet(self, other: "Recording") -> "Recording":
        """Nest two recordings whose values meet in one operation, and return the inner one."""
        if other is self:
            return self
        self.check_live()
        other.check_live()
        inner, outer = (self, other) if self.serial > other.serial else (other, self)
        if inner.outer is None or inner.outer.serial < outer.serial:
            if not inner.may_nest:
                cause = "This operation mixes traced values from two different tapes."
                fix = "Make them on one tape, or pass stop_gradient(value) to the other."
                raise outer.refuse(TapeMismatchError(describe(cause, fix)))
            if inner.outer is not None:
                outer.meet(inner.outer)
            inner.outer = outer
        else:
            inner.outer.meet(outer)
        return inner

    def admit(self, other: "Recording") -> None:
        """Check that this recording's words may include those of `other`."""
        if self.meet(other) is not self:
            cause = "A value of an inner derivative cannot be stored on an outer tape."
            fix = "Make arrays from the inner function's argument: np.zeros_like(x, shape=...)."
            raise self.refuse(TapeMismatchError(describe(cause, fix)))

    def flush(self) -> None:
        """Move the staged scalar nodes onto the arrays, or raise if the tape may not be used."""
        if not self.flush_at or self.thread != get_ident():
            self.check_live()
        stage = self.stage
        if not stage:
            return
        count = len(stage) // STAGE_WIDTH
        if self.n_flushed + 2 * count > self.node_limit or (
            self.n_edges + 2 * count > self.edge_limit
        ):
            self.reserve(count, 2 * count - stage[3::STAGE_WIDTH].count(0))
        if self.outer is not None:
            stage = [x if type(x) in (int, float, np.float64) else x.word for x in stage]
        staged = np.frombuffer(_stage_format(count).pack(*stage))
        self.n_edges = append_staged(*self.cursor(), staged)
        self.n_flushed += count
        del self.stage[: count * STAGE_WIDTH]
        self.flush_at = self.n_flushed + STAGE_NODES

    def flush_before(
        self,
        entry: tuple[SupportsFloat, ...],
        op: Op | None = None,
        operands: Sequence[ArrayLike] = (),
    ) -> None:
        """Flush at `flush_at`, before `entry` is staged. Only `debug_nans` reads the arguments."""
        self.flush()

    def note_row(self, op: Op, operands: Sequence[ArrayLike]) -> None:
        """Tell `debug_nans` which row of the op table the next `advance` is for."""

    def cursor(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, int]:
        """Return the leading arguments of the kernels that append nodes."""
        s = self.storage
        return s.values, s.first_edge, s.expr_index, s.partial, self.n_flushed, self.n_edges

    def advance(self, n_nodes: int, n_edges: int) -> None:
        """Move the cursors past nodes that were written straight to the arrays."""
        if self.stage:
            cause = "Another thread recorded onto this tape."
            fix = "Use a traced value only in the thread that made it."
            raise self.refuse(TapeMismatchError(describe(cause, fix)))
        self.n_nodes = self.n_flushed = n_nodes
        self.n_edges = n_edges
        self.flush_at = n_nodes + STAGE_NODES

    def add_inputs(self, values: np.ndarray) -> int:
        """Append a node without edges for each value, in C order, and return the first node."""
        self.flush()
        self.reserve(values.size, 0)
        start, storage = self.n_nodes, self.storage
        stop = start + values.size
        target = storage.values[start:stop]
        (target if values.ndim == 1 else target.reshape(values.shape))[...] = values
        storage.first_edge[start + 1 : stop + 1].fill(self.n_edges)
        self.advance(stop, self.n_edges)
        return start

    def open(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the values and nodes of an array of words, in C order, and count its handles."""
        self.flush()
        flat = (array if array.flags.carray else array.copy()).reshape(-1)
        values, nodes = np.empty(flat.size), np.empty(flat.size, np.int64)
        active = open_words(flat, self.tag, self.n_nodes, self.storage.values, values, nodes)
        return values.reshape(array.shape), nodes.reshape(array.shape), active

    def open_word(self, word: float) -> tuple[float, int]:
        """Return a word's value and its node, which is 0 for a number. The stage must be empty."""
        node = words.to_bits(word) - self.tag
        return (self.storage.values.item(node), node) if 0 < node < self.n_nodes else (word, 0)

    def reserve(self, more_nodes: int, more_edges: int) -> None:
        """Make room after the flushed nodes, or raise."""
        nodes, edges = self.n_flushed + more_nodes, self.n_edges + more_edges
        if nodes > self.node_limit or edges > self.edge_limit:
            try:
                self._extend_limits(nodes, edges)
            except FlattapeError as error:
                self.lease.discard()  # or the pool would keep what a runaway loop took
                raise self.refuse(error) from None

    def count_saved(self, size: int) -> None:
        """Count bytes that a block holds against the tape's limit, or raise."""
        self.saved_bytes += size
        if self.saved_bytes > self.saved_limit:
            self.node_limit = 0  # has `reserve` share out the budget afresh
            try:
                self.reserve(0, 0)
            except FlattapeError:
                self.saved_bytes -= size
                raise

    def keep(self, array: np.ndarray) -> np.ndarray:
        """Return a copy of a passive array that lives as long as the tape. Do not write to it."""
        constants = self.constants or Constants()
        self.constants = None  # if the copy is refused, it must not be found later for free
        copy, size = constants.keep(array)
        self.count_saved(size)
        self.constants = constants
        return copy

    def is_operand(self) -> np.ndarray:
        """Return a mask of the nodes that an edge or a segment reads. The stage must be empty."""
        mask = self.operand_mask
        if mask is None or len(mask) < self.n_nodes:
            mask = np.zeros(self.n_nodes, bool)
            mask[self.storage.expr_index[: self.n_edges]] = True
            for segment in self.segments.without_edges():
                mask[segment.operand_nodes(self)] = True
            self.operand_mask = mask
        return mask

    def _extend_limits(self, nodes: int, edges: int) -> None:
        """Grow the storage to so many nodes and edges, and set how far the cursors may then go."""
        budget = self._checked_budget(nodes, edges)
        countable = largest_index(self.settings.index_bytes)

        def affordable(size: int) -> tuple[int, int]:
            return size // self.nbytes(1, 0), size // self.nbytes(0, 1)

        try:
            self.storage.grow((self.n_flushed, self.n_edges), (nodes, edges), affordable(budget))
        except MemoryError:
            cause = f"The system has no memory for {_size(nodes, edges)} (max_bytes={budget:,})."
            raise TapeMemoryError(describe(cause, FREE_MEMORY)) from None
        # Nodes, edges and any blocks share what is left, so the limits never add up to too much.
        shares = 3 if self.saved_bytes else 2
        share = (budget - self.nbytes(nodes, edges) - self.saved_bytes) // shares
        more_nodes, more_edges = affordable(share)
        self.saved_limit = self.saved_bytes + share if self.saved_bytes else 0
        most_nodes = min(countable, words.MAX_NODES, self.storage.node_capacity)
        self.node_limit = min(nodes + more_nodes, most_nodes)
        self.edge_limit = min(edges + more_edges, countable, self.storage.edge_capacity)

    def _checked_budget(self, nodes: int, edges: int) -> int:
        """Return the bytes that the tape may take, or raise if one of this size is not allowed."""
        index_bytes, max_bytes = self.settings.index_bytes, self.settings.max_bytes
        needs = f"The tape needs {_size(nodes, edges)}"
        if max(nodes, edges) > largest_index(index_bytes) or nodes > words.MAX_NODES:
            cause = f"{needs}, more than index_dtype=np.int{8 * index_bytes} allows."
            fix = "Record under config(index_dtype=np.int64), or use Tape(index_dtype=np.int64)."
            raise IndexOverflowError(describe(cause, fix))
        budget = self.max_bytes()
        if self.nbytes(nodes, edges) + self.saved_bytes > budget:
            if self.saved_bytes:
                needs += f", and {self.saved_bytes:,} bytes for its blocks"
            origin = " (half the available memory)" if max_bytes is None else ""
            cause = f"{needs}, which is past max_bytes={budget:,}{origin}."
            fix = "Raise the limit with config(max_bytes=...), or record less with checkpoints."
            raise TapeMemoryError(describe(cause, fix))
        return budget


def _size(nodes: int, edges: int) -> str:
    return f"{nodes:,} nodes and {edges:,} edges"


def largest_index(index_bytes: int) -> int:
    return (1 << (8 * index_bytes - 1)) - 1


@lru_cache(maxsize=64)
def _stage_format(count: int) -> struct.Struct:
    """Return the format that packs `count` staged nodes for `append_staged`."""
    return struct.Struct("dqdqd" * count)
