"""`debug_nans`: once a result is not finite, find the node where that began, and raise.

Only a tape of plain numbers is searched. Under nesting that is the outermost, which has it all.
"""

from typing import Any, NoReturn

import numpy as np

from flattape.eager.blocks.block_step import BlockWithRule
from flattape.eager.values.nan_checks import NanCheckingRecording
from flattape.errors import NonFiniteError, describe
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import sweeps
from flattape.transforms.sweep.non_finite_text import raise_for_constant, raise_for_node
from flattape_kernels.cpu.non_finite import mark_operands, spoiling_edge


def _checks_nans(linear: Linearization) -> bool:
    return type(linear.recording) is NanCheckingRecording and linear.recording.outer is None


def check_value(linear: Linearization, seeds: np.ndarray | None = None) -> None:
    """The outputs, or those whose seeds are not 0."""
    if _checks_nans(linear):
        values = linear.outputs.pack(linear.value, "The result", "itself")[1]
        is_bad = ~np.isfinite(values) & (True if seeds is None else seeds != 0.0)
        _search_values(linear.recording, np.asarray(linear.nodes)[is_bad], linear.inputs.size)


def check_pullback(linear: Linearization, seeds: np.ndarray, adjoints: np.ndarray) -> None:
    if _checks_nans(linear) and np.isfinite(seeds).all() and not np.isfinite(adjoints).all():
        _search_derivatives(linear, seeds, np.ones(len(adjoints), bool))


def check_pushforward(linear: Linearization, seeds: np.ndarray, tangents: np.ndarray) -> None:
    if _checks_nans(linear) and np.isfinite(seeds).all() and not np.isfinite(tangents).all():
        first = np.arange(len(tangents)) == np.argmin(np.isfinite(tangents))
        _search_derivatives(linear, 1.0 * first, seeds != 0.0)


def check_matrix(linear: Linearization, matrix: Any) -> None:
    """A Jacobian, which may be sparse."""
    if _checks_nans(linear):
        with np.errstate(all="ignore"):
            rows = abs(matrix * 0.0) @ np.ones(matrix.shape[1])
        check_pushforward(linear, np.ones(matrix.shape[1]), rows)


def check_node(recording: Any, node: int) -> None:
    if type(recording) is NanCheckingRecording and not np.isfinite(recording.storage.values[node]):
        _search_values(recording, np.array([node]), 0)


def check_adjoints(recording: Any) -> None:
    """Of a tape that was recorded by hand, whose inputs are the nodes without edges."""
    if type(recording) is NanCheckingRecording:
        adjoints = recording.storage.adjoints[: recording.n_nodes]
        is_input = np.diff(recording.storage.first_edge[: recording.n_nodes + 1]) == 0
        for block in recording.segments.blocks():
            is_input[block.start : block.stop] = False
        if (is_marked := is_input & ~np.isfinite(adjoints)).any():
            _follow_adjoints(recording, adjoints, is_marked, 0)


def _search_values(recording: Any, nodes: np.ndarray, n_inputs: int) -> None:
    if not len(nodes):
        return
    if not nodes.any():
        raise_for_constant(recording.suspects.constant)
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
    recording, inputs = linear.recording, slice(FIRST_INPUT, FIRST_INPUT + len(is_moved))
    adjoints = sweeps.all_adjoints(linear, None, seeds)[: recording.n_nodes].copy()
    is_marked = np.zeros(len(adjoints), bool)
    is_marked[inputs] = is_moved & ~np.isfinite(adjoints[inputs])
    _follow_adjoints(recording, adjoints, is_marked, len(is_moved))


def _follow_adjoints(
    recording: Any, adjoints: np.ndarray, is_marked: np.ndarray, n_inputs: int
) -> NoReturn:
    """Forwards from the marked inputs, to the first edge or block that spoils them by itself."""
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
