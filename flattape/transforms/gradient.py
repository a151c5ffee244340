"""The gradient of a function that returns one number."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flattape.config import current_settings
from flattape.eager.array import Array
from flattape.errors import NonScalarOutputError, describe
from flattape.native import call as native
from flattape.native.run import FLAT_TYPES
from flattape.tape.recording import Recording
from flattape.transforms import sweeps
from flattape.transforms.argnums import Argnums
from flattape.transforms.inputs import FIRST_INPUT, write_back
from flattape.transforms.leaves import Layout, slot_for
from flattape.transforms.linearize import linearize
from flattape.transforms.results import Linearization, read_result, summary
from flattape_kernels.cpu.append import append_inputs
from flattape_kernels.cpu.sweeps import input_gradient

_FLOAT64 = np.dtype(np.float64)


def value_and_gradient(
    f: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Any, Any]:
    """The value, aux and gradient."""
    if native.is_compiled(f) and argnums.is_single and not (has_aux or kwargs):
        (position,) = argnums.positions(len(args))
        x = args[position]
        is_vector = type(x) is np.ndarray and x.dtype is _FLOAT64 and x.strides == (8,)
        if is_vector and FLAT_TYPES.issuperset(map(type, args)):
            return _of_compiled_function(f, position, args)
    linear = linearize(f, args, kwargs, argnums, has_aux)
    try:
        return _swept(linear)
    finally:
        linear.recording.release()


def _swept(linear: Linearization) -> tuple[Any, Any, Any]:
    recording, value = linear.recording, linear.value
    structure, slots = linear.outputs
    if not (structure is None or structure.is_leaf()) or slots[0].shape:
        cause = f"A gradient needs one number, but the function returned {summary(value)}."
        fix = "Reduce it (with np.sum, say), use jacobian, or set has_aux for further results."
        raise NonScalarOutputError(describe(cause, fix))
    adjoints = sweeps.gradient(recording, recording.outer, int(linear.nodes[0]))
    gradient = linear.inputs.unpack(recording.outer, adjoints[FIRST_INPUT:])
    return value.item() if slots[0].is_array else value, linear.aux, gradient


def _of_compiled_function(f: Any, position: int, args: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """An optimiser's usual call, for which `linearize` would cost more than a short recording."""
    x, recording = args[position], Recording(current_settings())
    try:
        recording.reserve(len(x), 0)
        storage = recording.storage
        handles = append_inputs(storage.values, storage.first_edge, recording.tag, x)
        recording.advance(FIRST_INPUT + len(x), 0)
        words = (*args[:position], handles, *args[position + 1 :])
        try:
            result = native.record_call(f, recording, words, {id(handles): recording})
        finally:
            if recording.was_written and recording.refusal is None:
                write_back(recording, [Array(recording, handles)], [x], args)
        if type(result) is not float:
            inputs = Layout(None, [slot_for(0, x)])
            return _swept(read_result(recording, inputs, result, has_aux=False, is_native=True))
        value, node = recording.open_word(result)
        adjoints = storage.adjoints_for(recording.n_nodes)
        edges = storage.first_edge, storage.expr_index, storage.partial
        return value, None, input_gradient(*edges, adjoints, node, len(x))
    finally:
        recording.release()
