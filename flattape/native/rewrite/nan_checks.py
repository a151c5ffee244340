"""Makes twins for `debug_nans`, with a check after each operation of the unoptimised code.

A check uses its operation's result, so each operation gets a node of its own.
"""

import ctypes
import re
from math import isfinite
from typing import Any

import numpy as np
from numba import carray, cfunc

from flattape.native.analysis.expressions import as_step
from flattape.native.llvm import faults, ir, machine, markers
from flattape.native.runtime import requests
from flattape.tape.anomalies import Anomaly
from flattape.tape.storage import Field
from flattape_kernels.cpu.non_finite import first_anomaly
from flattape_kernels.cpu.pointers import floats, integers, short_integers

_COMPUTES = re.compile(r"^  (%.* = (?:f(?:add|sub|mul|div|rem)|call) double .*)$", re.M)
_VALUES, _FIRST_EDGE, _EXPR_INDEX, _PARTIAL, _NODES, _EDGES = map(int, list(Field)[:6])
_INSPECTED = int(Field.INSPECTED)
_OWN_NODE, _CONSTANT = -1, -2  # otherwise `_inspect` gives the first of some earlier nodes, or 0


def with_checks(text: str) -> str:
    """Return the IR with a `CHECK` marker after each instruction that is a row of the op table."""

    def checked(match: re.Match[str]) -> str:
        step = as_step(ir.parse_instruction(match[1]))
        if step is None:
            return match[0]
        doubles = [step.instruction.result, *step.operands[: len(step.op.operands)], "0.0", "0.0"]
        arguments = "".join(f", double {x}" for x in doubles[:4])
        return (
            f"{match[0]}\n  call void @{markers.CHECK}(i64 {faults.code(step.op.name)}{arguments})"
        )

    return _COMPUTES.sub(checked, text)


@cfunc("int64(int64, int64, int64, float64, float64, float64, float64)")
def _inspect(address: int, width: int, node: int, out: float, x: float, y: float, z: float) -> int:
    """Look for a NaN or an infinity in an operation's node, then in all nodes since the last check.

    Under nesting, an operation's partials are nodes too, which have no checks of their own.
    """
    header = integers(address)
    start, stop, n_edges = header[_INSPECTED], header[_NODES], header[_EDGES]
    header[_INSPECTED] = stop
    values, partial = (
        carray(floats(header[_VALUES]), stop),
        carray(floats(header[_PARTIAL]), n_edges),
    )
    for first, last in ((node, node + (node > 0)), (start, stop)):
        if width == 4:
            first_edge = carray(short_integers(header[_FIRST_EDGE]), stop + 1)
            expr_index = carray(short_integers(header[_EXPR_INDEX]), n_edges)
            found = first_anomaly(values, first_edge, expr_index, partial, first, last)
        else:
            wide_first = carray(integers(header[_FIRST_EDGE]), stop + 1)
            wide_index = carray(integers(header[_EXPR_INDEX]), n_edges)
            found = first_anomaly(values, wide_first, wide_index, partial, first, last)
        if found:
            return _OWN_NODE if found == node else found
    begins_here = not isfinite(out) and isfinite(x) and isfinite(y) and isfinite(z)
    return _CONSTANT if begins_here and not node else 0


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4, *[ctypes.c_double] * 3)
def _note(address: int, found: int, name: int, node: int, *operands: float) -> None:
    """Add the operation that `_inspect` has found to its recording's anomalies."""
    recording: Any = requests.recordings[address]  # a `NanCheckingRecording`
    anomalies, op = recording.anomalies, markers.RULES[faults.meanings[name]]
    values = [np.array(x) for x in operands[: len(op.operands)]]
    anomaly = Anomaly(op.name, values, requests.line_of(recording), op)
    if found == _CONSTANT:
        anomalies.constant = anomaly
        return
    if found == _OWN_NODE:
        anomalies.by_node.setdefault(node, anomaly._replace(constant=anomalies.constant))
    unclaimed = range(recording.storage.header[Field.NODES])  # earlier spans take precedence
    anomalies.by_span.append((unclaimed, anomaly._replace(is_derivative=True)))


machine.add_symbol(markers.INSPECT, _inspect.address)
machine.add_symbol(markers.NOTE, ctypes.cast(_note, ctypes.c_void_p).value)
