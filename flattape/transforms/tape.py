"""Defines `Tape`, for recording and sweeping by hand."""

import weakref
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.config import settings_with
from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import give_back
from flattape.eager.values.nan_checks import new_recording
from flattape.eager.values.operands import shape_of
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var
from flattape.errors import (
    FlattapeError,
    NonScalarOutputError,
    TapeEndedError,
    TapeMismatchError,
    describe,
)
from flattape.tape.interrupts import despite_interrupts
from flattape.tape.recording import Recording
from flattape.transforms.core.inputs import add_input
from flattape.transforms.core.leaves import real_leaf
from flattape.transforms.core.results import summary
from flattape.transforms.sweep import non_finite, sweeps
from flattape.transforms.ties.by_hand import check_path


def _end(recording: Recording) -> None:
    give_back(recording)
    recording.end()


class Tape:
    """A tape to record on by hand.

        with Tape() as t:
            x = t.var(2.0)
            y = x * x
            t.backward(y)
            t.adjoint(x)

    Recording stops at the end of the `with` statement; sweeping and reading go on working. An
    option that is None comes from `config`.
    """

    def __init__(self, index_dtype: DTypeLike | None = None, max_bytes: int | None = None) -> None:
        settings = settings_with(
            ... if index_dtype is None else index_dtype, ... if max_bytes is None else max_bytes
        )
        self._recording = new_recording(settings, may_nest=False)
        self._inputs: list[range] = []
        self._n_adjoints = 0  # how many adjoints are valid
        weakref.finalize(self, self._recording.release)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(
        self, cls: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._flushed()
        except FlattapeError:
            if error is None:
                raise
        finally:
            try:
                _end(self._recording)
            except BaseException:
                despite_interrupts(_end, self._recording)
                raise
        if isinstance(error, ValueError) and isinstance(error.__cause__, FlattapeError):
            raise error.__cause__ from None  # NumPy has disguised it

    def var(self, value: ArrayLike) -> Any:
        """Return a new input, which is a traced copy of a number or an array."""
        self._check_open()
        start = self._recording.n_nodes
        traced = add_input(self._recording, value)
        self._inputs.append(range(start, self._recording.n_nodes))
        return traced

    def backward(self, output: ArrayLike) -> None:
        """Reset the adjoints, and fill them with the derivatives of `output`, a traced scalar."""
        if isinstance(output, tuple | list) or shape_of(real_leaf(output, "The output")):
            cause = f"backward needs one number, but got {summary(output)}."
            raise NonScalarOutputError(describe(cause, "Reduce it first, with np.sum for example."))
        recording = self._flushed()
        node = int(self._nodes_of(output))
        non_finite.check_node(recording, node)
        sweeps.gradient(recording, None, node)
        self._n_adjoints = recording.n_nodes
        non_finite.check_adjoints(recording)
        check_path(recording, self._inputs, node)

    def adjoint(self, value: ArrayLike) -> Any:
        """Return the derivative of the last `backward`'s output with respect to a traced value."""
        if isinstance(value, tuple | list):
            return np.array([self.adjoint(item) for item in value])
        adjoints = self._valid_adjoints()[self._nodes_of(value)]
        return np.array(adjoints) if isinstance(value, np.ndarray) else float(adjoints)

    @property
    def n_nodes(self) -> int:
        """The number of nodes, counting the reserved node 0."""
        return self._flushed().n_nodes

    @property
    def n_edges(self) -> int:
        return self._flushed().n_edges

    @property
    def n_blocks(self) -> int:
        """The number of matrix operations and custom rules whose results have no edges."""
        return len(self._recording.segments.blocks())

    @property
    def nbytes(self) -> int:
        """The bytes in use.

        That is 20 a node and 12 an edge (24 and 16 with 64-bit indices), plus what blocks hold.
        """
        return self._flushed().bytes_in_use()

    @property
    def values(self) -> np.ndarray:
        """The value of each node."""
        return self._view("values", self.n_nodes)

    @property
    def adjoints(self) -> np.ndarray:
        """The derivative of the last `backward`'s output with respect to each node."""
        self._valid_adjoints()
        return self._view("adjoints", self.n_nodes)

    @property
    def first_edge(self) -> np.ndarray:
        """The bounds of the nodes' edges: node `i` owns `first_edge[i]:first_edge[i + 1]`."""
        return self._view("first_edge", self.n_nodes + 1)

    @property
    def expr_index(self) -> np.ndarray:
        """The operand's node, for each edge."""
        return self._view("expr_index", self.n_edges)

    @property
    def partial(self) -> np.ndarray:
        """The derivative of a node in one operand, for each edge."""
        return self._view("partial", self.n_edges)

    def __repr__(self) -> str:
        return f"Tape(n_nodes={self.n_nodes}, n_edges={self.n_edges}, nbytes={self.nbytes})"

    def _flushed(self) -> Recording:
        if self._recording.stage:
            self._recording.flush()
        return self._recording

    def _check_open(self) -> None:
        if not self._recording.flush_at:
            raise TapeEndedError(describe("This tape has ended.", "Record on a new Tape()."))

    def _view(self, name: str, count: int) -> np.ndarray:
        array = getattr(self._recording.storage, name)[:count]
        signed = array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array
        return self._recording.lease.view(signed)

    def _valid_adjoints(self) -> np.ndarray:
        """Return the adjoints, with zeros for the nodes recorded since the last sweep."""
        recording, known = self._flushed(), self._n_adjoints
        if known < recording.n_nodes:
            kept = recording.storage.adjoints[:known].copy()
            recording.storage.zeroed_adjoints(recording.n_nodes)[:known] = kept
            self._n_adjoints = recording.n_nodes
        return recording.storage.adjoints

    def _nodes_of(self, value: ArrayLike) -> int | np.ndarray:
        if not isinstance(value, Traced):  # it depends on nothing
            return np.zeros(shape_of(real_leaf(value, "The value")), np.int64)
        if value.recording is not self._recording:
            cause = "This traced value belongs to another tape."
            raise TapeMismatchError(describe(cause, "Ask the tape on which it was recorded."))
        if type(value) is Var and value.node >= self._recording.n_nodes:
            self._recording.check_live()  # it was lost when an error ended the tape
        return value.nodes() if type(value) is Array else value.node  # type: ignore[attr-defined]
