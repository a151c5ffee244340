"""Records the partials that float64 cannot hold as chains of nodes: see `ops.quotients`."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from flattape.eager.values.operands import append_nodes, open_operand, plain, words_of
from flattape.eager.values.stand_in import Real
from flattape.eager.values.var import stage_node
from flattape.ops.call_printer import as_function
from flattape.ops.op import Op
from flattape.ops.python_printer import NUMPY_ROWS, Partial
from flattape.ops.quotients import splits
from flattape.tape.recording import Recording
from flattape_kernels.cpu.scaled_sweeps import has_extremes

Factors = Callable[..., Sequence[Real]]  # takes the operands, then `out`


class SlopeOutOfRange(Exception):
    """A fast path has computed its value, but has partials that it cannot record."""


@cache
def _test(op: Op, position: int) -> Partial:
    tree = splits(op)[position].is_needed
    return np.errstate(all="ignore")(as_function(tree, [*op.operands, "out"], NUMPY_ROWS))


def needs_split(op: Op, position: int, *inputs: Real) -> Any:
    """Say, for each entry, whether a partial is out of range. `inputs` are operands and result."""
    if position not in op.quotients:
        return False
    numbers = [np.asarray(plain(x), np.float64) for x in inputs]
    return any(has_extremes(x.ravel("K")) for x in numbers) and _test(op, position)(*numbers)


def checked(op: Op, position: int, partial: Partial) -> Partial:
    """Have a plain partial raise `SlopeOutOfRange` if it needs a split.

    It raises `FloatingPointError` at a pole, and is otherwise silent.
    """
    lenient = np.errstate(all="ignore", divide="raise")(partial)
    if position not in op.quotients:
        return lenient
    strict = np.errstate(all="raise", invalid="ignore")(partial)

    @wraps(partial)
    def slopes(*inputs: Real) -> Real:
        try:
            return strict(*inputs)
        except FloatingPointError:
            if np.any(_test(op, position)(*inputs)):
                raise SlopeOutOfRange from None
            return lenient(*inputs)

    return slopes


@np.errstate(all="ignore")
def split_edge(
    recording: Recording, factors: Factors, value: Real, node: int, *inputs: Real
) -> tuple[int, Real]:
    """Stage the chain for one number's partial, and return the edge that replaces it."""
    *leading, last = factors(*inputs)
    for factor in leading:
        node = stage_node(recording, value, [(node, factor)]).node
    return node, last


@np.errstate(all="ignore")
def split_edges(
    recording: Recording,
    factors: Factors,
    position: int,
    where: np.ndarray,
    edges: tuple[np.ndarray, np.ndarray],
    *inputs: Real,
) -> None:
    """Append the chains for some of an array's partials, and lead their `edges` to those.

    `edges` are the nodes and the slopes for the operand at `position`, in the result's shape.
    """
    nodes, slopes = edges
    where = where & (nodes != 0)
    if where.any():
        chosen = [np.broadcast_to(x, nodes.shape)[where] for x in inputs]
        *leading, last = factors(*chosen)
        for factor in leading:
            column = np.reshape(factor, (-1, 1))
            chain = append_nodes(recording, chosen[position], nodes[where][:, None], column)
            nodes[where] = open_operand(recording, chain).nodes()
        slopes[where] = words_of(last)
