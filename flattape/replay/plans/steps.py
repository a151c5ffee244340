"""Runs a plan's steps. Python does BLAS and opaque calls, between runs of the compiled loop."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.eager.blocks import zero_wins
from flattape.replay.graph.graph import Graph, Run
from flattape.replay.graph.op_codes import LOOPS, ROWS
from flattape.tape.float_flags import take_range_flags
from flattape_kernels.cpu.blocks import any_nan
from flattape_kernels.cpu.pointers import array_at
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay import machine

if TYPE_CHECKING:
    from flattape.replay.rules.opaque import Opaque, Pullback

# What one run keeps for the pullbacks of its opaque steps: a function, by the pullback and the
# address of the step's result. A run on a GPU also keeps that result, by its `Run`.
Kept = dict[tuple["Pullback", int] | Run, Any]
# A step that Python does. It takes the nodes' addresses.
Step = Callable[[np.ndarray, Kept], None]


def array_of(addresses: np.ndarray, run: Run) -> np.ndarray:
    """Return a view of an operand in a plan's memory, which must not outlive the plan's run."""
    return array_at(addresses.item(run[0] >> g.SHIFT) + 8 * (run[0] & g.OFFSET), run[1])


def python_steps(graph: Graph, steps: np.ndarray, makes_calls: bool = True) -> dict[int, Step]:
    """Return a function for each step that Python must do, by the step's position."""
    positions = np.flatnonzero(steps[:, 0] == machine.PYTHON).tolist()
    nodes = steps[positions, 1].tolist()
    calls = {n: graph.store.calls[graph.nodes[n, g.P0]] for n in nodes if _is_call(graph, n)}
    pullbacks = pullbacks_of(graph, calls)
    found: dict[int, Step] = {}
    for position, node in zip(positions, nodes, strict=True):
        result = node << g.SHIFT, int(graph.nodes[node, g.SIZE])
        if node in calls:
            call = calls[node] if makes_calls else None
            found[position] = _call(call, graph.operands(node), result, pullbacks.get(node))
        elif graph.nodes[node, g.CODE] == g.PRODUCT:
            found[position] = _product(graph, node, result)
        else:
            found[position] = _row(graph, node, result)
    return found


def pullbacks_of(graph: Graph, calls: dict[int, "Opaque"]) -> dict[int, Any]:
    """Return the `Pullback`s among `calls`, each by the node of the step that it differentiates."""
    return {
        graph.operands(node)[-2][0] >> g.SHIFT: call for node, call in calls.items() if call.forward
    }


def make_call(
    call: "Opaque | None",
    operands: list[np.ndarray],
    out: np.ndarray,
    kept: Kept,
    pullback: "Pullback | None",
) -> None:
    """Make an opaque step, unless a guard has failed. `out[0]` is 1 if it gives no results."""
    guard_sum, *arrays = operands
    if call is None or guard_sum[0] or not call.run(arrays, out, kept, pullback):
        out[0], out[1:] = 1.0, 0.0


def _is_call(graph: Graph, node: int) -> bool:
    return graph.nodes[node, g.CODE] == g.CALL


def _call(
    call: "Opaque | None", operands: list[Run], result: Run, pullback: "Pullback | None"
) -> Step:
    def step(addresses: np.ndarray, kept: Kept) -> None:
        arrays = [array_of(addresses, run) for run in operands]
        make_call(call, arrays, array_of(addresses, result), kept, pullback)

    return step


def _product(graph: Graph, node: int, result: Run) -> Step:
    """Return the step that multiplies a stack of matrices with NumPy's BLAS."""
    stack, rows, inner, flags = graph.nodes[node, g.P0 :].tolist()
    columns, (left, right) = result[1] // (stack * rows), graph.operands(node)
    lead = (stack,) * (stack > 1)
    multiply: np.ufunc = (
        np.multiply if inner == 1 else np.matmul
    )  # BLAS does not get an outer product

    def matrix(array: np.ndarray, height: int, width: int, is_transposed: int) -> np.ndarray:
        if is_transposed:
            return array.reshape(*lead, width, height).mT
        return array.reshape(*lead, height, width)

    def step(addresses: np.ndarray, kept: Kept) -> None:
        a = matrix(array_of(addresses, left), rows, inner, flags & g.LEFT_TRANSPOSED)
        b = matrix(array_of(addresses, right), inner, columns, flags & g.RIGHT_TRANSPOSED)
        out = array_of(addresses, result)
        multiply(a, b, out=out.reshape(*lead, rows, columns))
        if flags & g.ZERO_WINS and any_nan(out):
            out[:] = zero_wins.matmul(a, b).ravel()

    return step


def _row(graph: Graph, node: int, result: Run) -> Step:
    """Return the step for a row of the op table that has no inner loop, as it is not a ufunc."""
    function, operands = ROWS[graph.nodes[node, g.CODE]].numpy, graph.operands(node)

    def values(addresses: np.ndarray, word: int, size: int) -> np.ndarray:
        view = word >> g.SHIFT
        if graph.nodes[view, g.CODE] != g.VIEW:
            return array_of(addresses, (word, size))
        spare = np.empty(size + machine.SPARE)
        at = machine.read_view(
            graph.nodes, graph.edges, addresses, view, 0, size, spare.ctypes.data
        )
        return array_at(at, size).copy()

    def step(addresses: np.ndarray, kept: Kept) -> None:
        array_of(addresses, result)[:] = function(*[values(addresses, *run) for run in operands])

    return step


def run_steps(
    graph: Graph,
    steps: np.ndarray,
    in_python: dict[int, Step],
    addresses: np.ndarray,
    spare: int,
    span: tuple[int, int],
    kept: Kept,
    *,
    met_large: np.ndarray | None = None,
) -> int:
    """Run the steps in `span`, with the compiled loop for all but those `in_python`.

    Return the flags for overflow and underflow. A large result sets the one entry of `met_large`.
    """
    (position, stop), flags = span, 0
    alarm = 0 if met_large is None else met_large.ctypes.data
    tables = steps, graph.nodes, graph.edges, addresses, LOOPS, spare
    if not in_python:
        machine.run(*tables, position, stop, alarm)
        return take_range_flags()
    with np.errstate(all="ignore"):
        while position < stop:
            if position in in_python:
                in_python[position](addresses, kept)
                position += 1
            else:
                position = machine.run(*tables, position, stop, alarm)
            flags |= take_range_flags()  # before NumPy clears them
    return flags
