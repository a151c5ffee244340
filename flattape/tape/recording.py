"""A tape while it is written: its cursors, its limits and its place among nested recordings.

Recordings nest. If `outer` is set, this tape's values, partials and adjoints are words of that
recording. The link is made when the first outer value turns up, so that an inner derivative which
has nothing to do with the outer one stays on the plain path.
"""

import struct
from functools import lru_cache
from threading import get_ident
from typing import Any

import numpy as np

from flattape.config import Settings
from flattape.errors import (
    FlattapeError,
    IndexOverflowError,
    TapeEndedError,
    TapeMemoryError,
    TapeMismatchError,
    describe,
)
from flattape.tape import words
from flattape.tape.memory import available_bytes
from flattape.tape.storage import Lease
from flattape_kernels.cpu.append import append_staged
from flattape_kernels.cpu.words import open_words

STAGE_NODES = 1024  # scalar nodes that wait in a Python list before a flush
STAGE_WIDTH = 5  # value, operand, partial, operand or 0, partial


class Recording:
    __slots__ = (
        "edge_limit",
        "flush_at",
        "lease",
        "may_nest",
        "n_edges",
        "n_flushed",
        "n_nodes",
        "node_limit",
        "outer",
        "refusal",
        "runs_user_code",
        "serial",
        "settings",
        "stage",
        "storage",
        "tag",
        "thread",
        "was_written",
    )

    def __init__(self, settings: Settings, may_nest: bool = True) -> None:
        self.settings = settings
        self.lease = Lease(settings.index_bytes)
        self.storage = storage = self.lease.storage
        self.serial, self.tag = words.take_tag()
        self.thread = get_ident()
        self.n_nodes = self.n_flushed = 1  # n_nodes counts staged nodes too
        self.n_edges = 0
        self.stage: list[Any] = []
        self.flush_at = STAGE_NODES  # 0 once ended, which sends every scalar operation to `flush`
        self.outer: Recording | None = None
        self.may_nest = may_nest
        self.runs_user_code = True  # false if the recorded function is just another transform
        self.was_written = False  # whether any traced array was changed in place
        self.refusal: FlattapeError | None = None
        limited = settings.max_bytes is not None  # then the first node works out the limits
        self.node_limit = 0 if limited else storage.node_capacity
        self.edge_limit = 0 if limited else storage.edge_capacity

    def end(self) -> None:
        """Accept no more nodes. The tape can still be swept."""
        if self.flush_at:
            self.flush_at = 0
            self.n_nodes = self.n_flushed
            self.stage.clear()
            words.release_tag(self.tag)

    def release(self) -> None:
        """End, and give up the memory even if traced values are still around."""
        self.end()
        del self.storage, self.lease

    def nbytes(self, n_nodes: int, n_edges: int) -> int:
        index_bytes = self.settings.index_bytes
        return n_nodes * (16 + index_bytes) + n_edges * (8 + index_bytes)

    def levels(self) -> list["Recording"]:
        """This recording and those outside it, innermost first."""
        return [self, *self.outer.levels()] if self.outer else [self]

    def refuse(self, error: FlattapeError) -> FlattapeError:
        """Remember `error`, so that it is raised even if the user's code swallows it."""
        if self.refusal is None and self.flush_at:
            self.refusal = type(error)(*error.args)  # a copy: its traceback would pin the frames
        return error

    def check_live(self) -> None:
        if not self.flush_at:
            cause = "This traced value was used after its tape had ended."
            fix = (
                "Do not keep traced values in globals, caches or attributes between calls. "
                "Return them (see has_aux), or keep stop_gradient(value)."
            )
            raise TapeEndedError(describe(cause, fix))
        if self.thread != get_ident():
            cause = "This traced value belongs to a tape that another thread is recording."
            fix = "Use a traced value only in the thread that made it; give each thread a gradient."
            raise self.refuse(TapeMismatchError(describe(cause, fix)))

    def meet(self, other: "Recording") -> "Recording":
        """Nest two recordings whose values meet in one operation. Returns the inner one."""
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

    def flush(self) -> None:
        """Move the staged scalar nodes onto the arrays. Raises if the tape may not be used."""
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

    def cursor(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, int]:
        """The leading arguments of the kernels that append nodes."""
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
        """Append a node without edges for each value, in C order. Returns the first."""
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
        """The values and nodes of an array of words, in C order, and the count of its handles."""
        self.flush()
        flat = (array if array.flags.carray else array.copy()).reshape(-1)
        values, nodes = np.empty(flat.size), np.empty(flat.size, np.int64)
        active = open_words(flat, self.tag, self.n_nodes, self.storage.values, values, nodes)
        return values.reshape(array.shape), nodes.reshape(array.shape), active

    def open_word(self, word: float) -> tuple[float, int]:
        """The value and node of one word. The stage must be empty."""
        node = words.to_bits(word) - self.tag
        return (self.storage.values.item(node), node) if 0 < node < self.n_nodes else (word, 0)

    def reserve(self, more_nodes: int, more_edges: int) -> None:
        """Make room after the flushed nodes, or raise."""
        nodes, edges = self.n_flushed + more_nodes, self.n_edges + more_edges
        if nodes > self.node_limit or edges > self.edge_limit:
            try:
                self._extend_limits(nodes, edges)
            except FlattapeError as error:
                raise self.refuse(error) from None

    def _extend_limits(self, nodes: int, edges: int) -> None:
        index_bytes, max_bytes = self.settings
        most_edges = largest_index(index_bytes)
        most_nodes = min(most_edges, words.MAX_NODES)
        size = f"{nodes:,} nodes and {edges:,} edges"
        if nodes > most_nodes or edges > most_edges:
            cause = f"The tape needs {size}, more than index_dtype=np.int{8 * index_bytes} allows."
            fix = "Record under config(index_dtype=np.int64), or use Tape(index_dtype=np.int64)."
            raise IndexOverflowError(describe(cause, fix))
        budget = available_bytes() // 2 if max_bytes is None else max_bytes
        spare = budget - self.nbytes(nodes, edges)
        fix = "Raise the limit with config(max_bytes=...), or differentiate a smaller computation."
        if spare < 0:
            origin = " (half the available memory)" if max_bytes is None else ""
            cause = f"The tape needs {size}, which is past max_bytes={budget:,}{origin}."
            raise TapeMemoryError(describe(cause, fix))
        # Nodes and edges each get half of what is left, so the limits never add up to too much.
        most_nodes = min(most_nodes, nodes + spare // 2 // self.nbytes(1, 0))
        most_edges = min(most_edges, edges + spare // 2 // self.nbytes(0, 1))
        in_use = self.n_flushed, self.n_edges
        whole_budget = budget // self.nbytes(1, 0), budget // self.nbytes(0, 1)
        most = tuple(min(count, largest_index(index_bytes)) for count in whole_budget)
        try:
            self.storage.grow(in_use, (nodes, edges), (most[0], most[1]))
        except MemoryError:
            cause = f"The system has no memory for a tape of {size} (max_bytes={budget:,})."
            fix = "Free some memory, or differentiate a smaller computation."
            raise TapeMemoryError(describe(cause, fix)) from None
        self.node_limit = min(most_nodes, self.storage.node_capacity)
        self.edge_limit = min(most_edges, self.storage.edge_capacity)


def largest_index(index_bytes: int) -> int:
    return (1 << (8 * index_bytes - 1)) - 1


@lru_cache(maxsize=64)
def _stage_format(count: int) -> struct.Struct:
    return struct.Struct("dqdqd" * count)
