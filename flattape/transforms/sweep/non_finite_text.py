"""Writes the message of a `NonFiniteError`."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from flattape.eager.values.nan_checks import NanCheckingRecording
from flattape.errors import NonFiniteError, describe
from flattape.tape.anomalies import Anomaly

_IN_DOMAIN = "Keep its operands within its domain and its range: constrain, clip or rescale them."
_OFF_THE_POINT = (
    "Keep its operands away from that point, or use a form with a finite slope there, such as "
    "np.hypot, np.linalg.norm or scipy.special.xlogy."
)


def raise_for_node(
    recording: NanCheckingRecording, node: int, edge: int | None, is_input: bool = False
) -> NoReturn:
    """Raise for the node at which a NaN or an infinity began, naming its operation and its line.

    `edge` is the edge to blame: None if it is the node's value, and -1 if a block's derivative.
    """
    storage, anomaly = recording.storage, recording.anomalies.of(node)
    value = storage.values[node]
    if is_input:
        cause = f"Entry {node - 1} of the arguments to differentiate is {value} to begin with."
        raise NonFiniteError(describe(cause, "Look at what gave them, such as the last step."))
    operands = storage.values[storage.expr_index[slice(*storage.first_edge[node : node + 2])]]
    call = _call_text(anomaly, value, operands) if anomaly else f"an operation on {_text(operands)}"
    if anomaly and anomaly.is_derivative:
        cause, fix = f"A derivative of {call} is not finite.", _OFF_THE_POINT
    elif edge is None:
        cause, fix = f"{call} gave {value}, which reaches the result.", _IN_DOMAIN
    elif edge < 0:
        cause, fix = f"The derivative of {call} is not finite.", _IN_DOMAIN
    elif np.isfinite(slope := storage.partial[edge]):
        cause = f"The chain rule overflows at {call}, whose slope is {slope}."
        fix = "Rescale the problem, or work with logarithms."
    else:
        cause = f"{call} gave {value}, but its slope is {slope}, which reaches the derivative."
        fix = _OFF_THE_POINT
    if anomaly and _has_bad_constant(anomaly, value, operands):
        cause += " Its operand that is not finite does not depend on the inputs."
        fix = "Look at the data, and at what is computed from the data alone."
        if (constant := anomaly.constant) and constant.line:
            place = ":".join(map(str, constant.line))
            fix += f" The latest such value came from {_call_text(constant)}, at {place}."
    raise NonFiniteError(describe(cause, fix, anomaly and anomaly.line))


def raise_for_constant(anomaly: Anomaly | None) -> NoReturn:
    """Raise for a result that is not finite and has no node."""
    cause = "The result is NaN or infinite, and is a constant: no input has a part in it."
    cause += f" The latest such value came from {_call_text(anomaly)}." if anomaly else ""
    fix = "Look at the data, at early returns, and at densities that are outside their support."
    raise NonFiniteError(describe(cause, fix, anomaly and anomaly.line))


def _entry(
    anomaly: Anomaly, value: float | None, active: Iterable[float]
) -> tuple[list[Any], tuple[int, ...]]:
    """Return an anomaly's operands and an index, which is empty unless one entry can be picked.

    That is so for a row of the op table: the entry gives `value`, and has the `active` operands.
    """
    if anomaly.op is None or not any(x.ndim for x in anomaly.operands):
        return anomaly.operands, ()
    arrays = np.broadcast_arrays(*anomaly.operands)
    with np.errstate(all="ignore"):
        fits = np.isclose(anomaly.op.numpy(*arrays), value, rtol=1e-14, atol=0.0, equal_nan=True)
    for number in active:
        fits &= reduce(np.logical_or, [array == number for array in arrays])
    index = tuple(map(int, np.unravel_index(np.argmax(fits), fits.shape)))
    return [array[index] for array in arrays], index


def _has_bad_constant(anomaly: Anomaly, value: float, active: Iterable[float]) -> bool:
    """Say whether a passive operand is not finite. At an origin, all the active ones are finite."""
    operands = _entry(anomaly, value, active)[0]
    return any(
        type(x) is not str and x.dtype.kind == "f" and not np.isfinite(x).all() for x in operands
    )


def _call_text(anomaly: Anomaly, value: float | None = None, active: Iterable[float] = ()) -> str:
    operands, index = _entry(anomaly, value, active)
    text = f"{anomaly.name}({', '.join(map(_text, operands))})"
    text += f" at index {index[0] if len(index) == 1 else index}" if index else ""
    return text + (f", within {anomaly.within}," if anomaly.within else "")


def _text(operand: Any) -> str:
    """Print an operand, which is a NumPy array or number, or is text already."""
    if type(operand) is str or not operand.ndim:
        return str(operand)
    if operand.size > 16 and operand.dtype.kind == "f" and not np.isfinite(operand).all():
        index = tuple(np.argwhere(~np.isfinite(operand))[0].tolist())
        return f"an array with {operand[index]} at index {index[0] if len(index) == 1 else index}"
    return " ".join(np.array2string(operand, separator=", ", threshold=16, edgeitems=2).split())
