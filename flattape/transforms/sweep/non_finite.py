"""Finds for `debug_nans` the node where a result stopped being finite, and raises.

Only a tape of plain numbers is searched. Under nesting that is the outermost, which has it all.
"""

from typing import TYPE_CHECKING, NoReturn, cast

import numpy as np

from flattape.eager.blocks.block_step import BlockWithRule
from flattape.eager.values.nan_checks import NanCheckingRecording
from flattape.errors import NonFiniteError, describe
from flattape.tape.recording import Recording
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import sweeps
from flattape.transforms.sweep.non_finite_text import raise_for_constant, raise_for_node
from flattape_kernels.cpu.non_finite import mark_operands, spoiling_edge

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def _checks_nans(linear: Linearization) -> bool:
    return type(linear.recording) is NanCheckingRecording and linear.recording.outer is None


def _checking(linear: Linearization) -> NanCheckingRecording:
    return cast(NanCheckingRecording, linear.recording)  # once `_checks_nans` has said so


def check_value(linear: Linearization, seeds: np.ndarray | None = None) -> None:
    """Raise if an output is not finite. With `seeds`, only outputs whose seeds are not 0 count."""
    if _checks_nans(linear):
        values = linear.outputs.pack(linear.value, "The result", "itself")[1]
        is_bad = ~np.isfinite(values) & (True if seeds is None else seeds != 0.0)
        _search_values(_checking(linear), np.asarray(linear.nodes)[is_bad], linear.inputs.size)


def check_reverse_sweep(linear: Linearization, seeds: np.ndarray, adjoints: np.ndarray) -> None:
    """Raise if finite `seeds` have given the inputs `adjoints` that are not finite."""
    if _checks_nans(linear) and np.isfinite(seeds).all() and not np.isfinite(adjoints).all():
        _search_derivatives(linear, seeds, np.ones(len(adjoints), bool))


def check_forward_sweep(linear: Linearization, seeds: np.ndarray, tangents: np.ndarray) -> None:
    """Raise if finite `seeds` have given the outputs `tangents` that are not finite."""
    if _checks_nans(linear) and np.isfinite(seeds).all() and not np.isfinite(tangents).all():
        first = np.arange(len(tangents)) == np.argmin(np.isfinite(tangents))
        _search_derivatives(linear, 1.0 * first, seeds != 0.0)


def check_matrix(linear: Linearization, matrix: "np.ndarray | csr_array") -> None:
    """Raise if an entry of a Jacobian, dense or sparse, is not finite."""
    if _checks_nans(linear):
        with np.errstate(all="ignore"):
            rows = abs(matrix * 0.0) @ np.ones(matrix.shape[1])
        check_forward_sweep(linear, np.ones(matrix.shape[1]), rows)


def check_node(recording: Recording, node: int) -> None:
    """Raise if the value of a node on a `Tape` is not finite."""
    if type(recording) is NanCheckingRecording and not np.isfinite(recording.storage.values[node]):
        _search_values(recording, np.array([node]), 0)


def check_adjoints(recording: Recording) -> None:
    """Raise if the adjoint of a `Tape`'s input, which is any node without edges, is not finite."""
    if type(recording) is NanCheckingRecording:
        adjoints = recording.storage.adjoints[: recording.n_nodes]
        is_input = np.diff(recording.storage.first_edge[: recording.n_nodes + 1]) == 0
        for block in recording.segments.blocks():
            is_input[block.start : block.stop] = False
        if (is_marked := is_input & ~np.isfinite(adjoints)).any():
            _follow_adjoints(recording, adjoints, is_marked, 0)


def _search_values(recording: NanCheckingRecording, nodes: np.ndarray, n_inputs: int) -> None:
    """Follow values that are not finite back from `nodes`, if any, and raise at their origin."""
    if not len(nodes):
        return
    if not nodes.any():
        raise_for_constant(recording.anomalies.constant)
    storage, is_marked = recording.storage, np.zeros(recording.n_nodes, bool)
    is_marked[nodes] = True
    for piece in recording.segments.pieces(1, recording.n_nodes - 1, backwards=True):
        if isinstance(piece, range):
            mark_operands(storage.values, *storage.edges()[:2], is_marked, piece.start, piece.stop)
        elif is_marked[piece.start : piece.stop].any():
            operands = piece.operand_nodes(recording)
            is_marked[operands] |= ~np.isfinite(storage.values[operands])
    origin = 1 + int(np.argmax(is_marked[1:]))
    for block in recording.segments.blocks():
        records_again = isinstance(block, BlockWithRule) and block.rule.takes_directions
        if records_again and block.start <= origin < block.stop:
            # A checkpoint is recorded again for this, and then searched.
            block.reverse(recording, None, 1.0 * (np.arange(len(is_marked)) == origin))
    raise_for_node(recording, origin, None, is_input=origin < FIRST_INPUT + n_inputs)


def _search_derivatives(linear: Linearization, seeds: np.ndarray, is_moved: np.ndarray) -> NoReturn:
    """Sweep back from `seeds`, and raise at what spoils the adjoints of the inputs that moved."""
    recording, inputs = _checking(linear), slice(FIRST_INPUT, FIRST_INPUT + len(is_moved))
    adjoints = sweeps.all_adjoints(linear, None, seeds)[: recording.n_nodes].copy()
    is_marked = np.zeros(len(adjoints), bool)
    is_marked[inputs] = is_moved & ~np.isfinite(adjoints[inputs])
    _follow_adjoints(recording, adjoints, is_marked, len(is_moved))


def _follow_adjoints(
    recording: NanCheckingRecording, adjoints: np.ndarray, is_marked: np.ndarray, n_inputs: int
) -> NoReturn:
    """Go forwards from the marked inputs, and raise at the first edge or block that spoils them."""
    edges, values = recording.storage.edges(), recording.storage.values
    for piece in recording.segments.pieces(1, len(adjoints) - 1):
        if isinstance(piece, range):
            if (edge := spoiling_edge(*edges, adjoints, is_marked, piece.start, piece.stop)) >= 0:
                node = int(np.searchsorted(edges[0][: len(adjoints) + 1], edge, "right")) - 1
                operands = edges[1][edges[0][node] : edges[0][node + 1]]
                near = np.append(operands, node).astype(np.int64)
                _search_values(recording, near[~np.isfinite(values[near])], n_inputs)
                raise_for_node(recording, node, edge)
        elif is_marked[operands := piece.operand_nodes(recording)].any():
            results = slice(piece.start, piece.stop)
            is_marked[results] = ~np.isfinite(adjoints[results])
            own = np.zeros(len(adjoints))
            own[results] = np.where(is_marked[results], 0.0, adjoints[results])
            piece.reverse(recording, None, own)
            if not np.isfinite(own[operands][is_marked[operands]]).all():
                _search_values(recording, operands[~np.isfinite(values[operands])], n_inputs)
                raise_for_node(recording, piece.start, -1)
    cause = "A derivative has overflowed in a sum or product of partials that are all finite."
    raise NonFiniteError(describe(cause, "Rescale the problem, or work with logarithms."))
