"""Reads the values and the nodes of what a recorded function returned."""

from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.borrowed import check_no_stray_handle
from flattape.eager.values.operands import (
    array_behind,
    as_real,
    hides_traced,
    open_operand,
    shape_of,
)
from flattape.eager.values.stand_in import Real
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var, scalar_from_word
from flattape.errors import OutputTypeError, describe
from flattape.native.calls.restore_handles import values_only
from flattape.tape.recording import Recording
from flattape.transforms.core.leaves import (
    Layout,
    LeafSpan,
    flatten,
    real_leaf,
    span_for,
    unflatten,
)

ONE_NUMBER = Layout(None, [LeafSpan(0, 1, (), False)])


class Linearization(NamedTuple):
    """One recorded call, ready to be swept. Leaving its `with` statement releases the tape."""

    recording: Recording  # ended; whoever holds this holds its memory
    inputs: Layout
    outputs: Layout
    nodes: list[int] | np.ndarray  # of each output entry; 0 if it is passive
    value: Any  # the function's result, traced only by outer levels
    aux: object

    def __enter__(self) -> "Linearization":
        return self

    def __exit__(self, *error: object) -> None:
        self.recording.release()


def read_result(
    recording: Recording, inputs: Layout, result: object, has_aux: bool, is_native: bool
) -> Linearization:
    """Split `result` into values and nodes. If it `is_native`, its leaves are words."""
    aux: Any = None
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            cause = f"With has_aux=True the function must return a pair, not {summary(result)}."
            raise OutputTypeError(describe(cause, "Return (value, aux), or leave out has_aux."))
        result, aux = result
    recording.flush()
    if type(result) is Var and result.recording is recording and not (has_aux or recording.outer):
        value = float(result.primal)  # the commonest result needs none of the steps below
        check_no_stray_handle(recording, value)
        return Linearization(recording, inputs, ONE_NUMBER, [result.node], value, None)
    leaves, structure = flatten(result)
    spans: list[LeafSpan] = []
    values: list[Any] = []
    nodes: list[Any] = []
    leaf: Any
    for leaf in leaves:
        if type(leaf) in array_behind:
            leaf = as_real(leaf)
        leaf = real_leaf(leaf, "The function's result", OutputTypeError)
        if is_native:
            leaf = wrap(recording, leaf)
        elif isinstance(leaf, Traced):
            recording.meet(leaf.recording)
        spans.append(span_for(spans[-1].stop if spans else 0, leaf))
        opened = open_operand(recording, leaf)
        values.append(_owned(opened.value))
        if not isinstance(values[-1], Traced):
            check_no_stray_handle(recording, values[-1])
        nodes.append(opened.nodes().ravel() if spans[-1].is_array else [opened.start])
    if has_aux:
        aux = _native_aux(recording, aux) if is_native else aux
        aux = optree.tree_map(lambda leaf: _aux_leaf(recording, leaf), aux)
    all_nodes = nodes[0] if len(nodes) == 1 else np.concatenate([[], *nodes]).astype(np.int64)
    value = unflatten(structure, values)
    return Linearization(recording, inputs, Layout(structure, spans), all_nodes, value, aux)


def _owned(value: Real) -> Real:
    """Copy an opened value off the tape's memory. A plain number becomes a Python float."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value if type(value) is Var else float(value)


def _aux_leaf(recording: Recording, leaf: object) -> object:
    """Take a leaf of `aux` off `recording`, and refuse an object that hides traced values."""
    if isinstance(leaf, Traced) and leaf.recording is recording:
        return _owned(open_operand(recording, leaf).value)
    if hides_traced(leaf):
        cause = f"aux holds traced values inside a {type(leaf).__name__}, which is not a pytree."
        fix = "Use tuples, lists, dicts or named tuples, or fill it with stop_gradient(value)."
        raise OutputTypeError(describe(cause, fix))
    return leaf


def _native_aux(recording: Recording, aux: Any) -> Any:
    """Wrap the words in the `aux` of compiled code as traced values."""

    def as_traced(leaf: object) -> object:
        if type(leaf) is float:
            traced = scalar_from_word(recording, leaf)
            return traced if type(traced) is Var else leaf
        if type(leaf) is np.ndarray and leaf.dtype == np.float64:
            return Array(recording, leaf)
        return values_only(recording.levels(), leaf)  # complex numbers have no traced form

    return optree.tree_map(as_traced, aux)


def summary(value: object) -> str:
    """Describe a value in a few words, for an error's message."""
    if isinstance(value, np.ndarray):
        return f"an array of shape {shape_of(value)}"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    return "a number" if isinstance(value, float) else "None" if value is None else repr(value)
