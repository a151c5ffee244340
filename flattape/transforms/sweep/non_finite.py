"""`debug_nans`: once a result is not finite, find the node where that began, and raise.

Only a tape of plain numbers is searched. Under nesting that is the outermost, which has it all.
"""

from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.nan_checks import NanCheckingRecording
from flattape.errors import NonFiniteError, describe
from flattape.tape.segments.blocks import Block
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization
from flattape.transforms.sweep import block_step, sweeps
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
        for block in recording.blocks:
            is_input[block.start : block.stop] = False
        if (is_marked := is_input & ~np.isfinite(adjoints)).any():
            _follow_adjoints(recording, adjoints, is_marked, 0)


def _operands_of(block: Block) -> np.ndarray:
    return np.concatenate([place.nodes().ravel() for place in block.operands if place is not None])


def _search_values(recording: Any, nodes: np.ndarray, n_inputs: int) -> None:
    if not len(nodes):
        return
    if not nodes.any():
        raise_for_constant(recording.suspects.constant)
    storage, stop = recording.storage, recording.n_nodes
    is_marked, arrays = np.zeros(stop, bool), (storage.values, *sweeps.edges_of(recording)[:2])
    is_marked[nodes] = True
    for block in reversed(recording.blocks):
        mark_operands(*arrays, is_marked, block.stop, stop)
        if is_marked[block.start : block.stop].any():
            operands = _operands_of(block)
            is_marked[operands] |= ~np.isfinite(storage.values[operands])
        stop = block.start
    mark_operands(*arrays, is_marked, 1, stop)
    origin = 1 + int(np.argmax(is_marked[1:]))
    for block in recording.blocks:
        if block.start <= origin < block.stop and block.rule.takes_directions:
            # A checkpoint is recorded again for this, and then searched.
            block_step.backwards(
                recording, block, None, 1.0 * (np.arange(len(is_marked)) == origin)
            )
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
    edges, values, start = sweeps.edges_of(recording), recording.storage.values, 1
    for block in [*recording.blocks, None]:
        stop = block.start if block else len(adjoints)
        if (edge := spoiling_edge(*edges, adjoints, is_marked, start, stop)) >= 0:
            node = int(np.searchsorted(edges[0][: len(adjoints) + 1], edge, "right")) - 1
            near = np.append(edges[1][edges[0][node] : edges[0][node + 1]], node).astype(np.int64)
            _search_values(recording, near[~np.isfinite(values[near])], n_inputs)
            raise_for_node(recording, node, edge)
        if block is not None and is_marked[operands := _operands_of(block)].any():
            results = slice(block.start, block.stop)
            is_marked[results] = ~np.isfinite(adjoints[results])
            own = np.zeros(len(adjoints))
            own[results] = np.where(is_marked[results], 0.0, adjoints[results])
            block_step.backwards(recording, block, None, own)
            if not np.isfinite(own[operands][is_marked[operands]]).all():
                _search_values(recording, operands[~np.isfinite(values[operands])], n_inputs)
                raise_for_node(recording, block.start, -1)
        start = block.stop if block else start
    cause = "A derivative has overflowed in a sum or product of partials that are all finite."
    raise NonFiniteError(describe(cause, "Rescale the problem, or work with logarithms."))
