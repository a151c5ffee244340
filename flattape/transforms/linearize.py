"""Recording one call of a function, eagerly or natively. All the transforms start here."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import optree

from flattape.config import current_settings
from flattape.eager.array import Array, wrap
from flattape.eager.operands import open_operand, shape_of, store, words_of
from flattape.eager.traced import Traced
from flattape.eager.var import Var, make_var, scalar_from_word
from flattape.errors import FlattapeError, OutputTypeError, describe
from flattape.native import call as native
from flattape.native.leftovers import rebuilt, values_only
from flattape.native.run import Owners
from flattape.tape.recording import Recording
from flattape.transforms.argnums import Argnums
from flattape.transforms.leaves import Layout, Slot, flatten, real_leaf, slot_for, unflatten

FIRST_INPUT = 1  # the inputs are the nodes from here on, in the order of their layout
transformed: WeakSet[Callable[..., Any]] = WeakSet()  # the functions that transforms have made


class Linearization(NamedTuple):
    recording: Recording  # ended; whoever holds this holds its memory
    inputs: Layout
    outputs: Layout
    nodes: list[int] | np.ndarray  # of each output entry; 0 if it is passive
    value: Any
    aux: Any


def linearize(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool,
) -> Linearization:
    positions = argnums.positions(len(args))
    chosen = args[positions[0]] if argnums.is_single else tuple([args[i] for i in positions])
    originals, structure = flatten(chosen)
    recording = Recording(current_settings())
    try:
        traced = [add_input(recording, leaf) for leaf in originals]
        inputs = Layout(structure, _input_slots(traced, originals))
        arguments = list(args)
        tree = unflatten(structure, traced)
        for position, argument in zip(
            positions, [tree] if argnums.is_single else tree, strict=True
        ):
            arguments[position] = argument
        is_native = native.is_compiled(function)
        try:
            if is_native:
                result = _call_natively(function, recording, arguments, kwargs)
            else:
                recording.runs_user_code = (
                    type(function) is not FunctionType or function not in transformed
                )
                result = function(*arguments, **kwargs)
        except Exception as error:
            if recording.refusal is None or isinstance(error, FlattapeError):
                raise
            raise recording.refusal from error  # NumPy or the user's code has disguised it
        finally:
            if recording.was_written and recording.refusal is None:
                write_back(recording, traced, originals)
        if recording.refusal is not None:
            raise recording.refusal  # the user's code has swallowed it
        return read_result(recording, inputs, result, has_aux, is_native)
    except BaseException:
        recording.release()
        raise
    finally:
        recording.end()


def add_input(recording: Recording, leaf: Any) -> Var | Array:
    """A traced copy of `leaf`, whose entries are new nodes without edges."""
    real = real_leaf(leaf, "An argument to differentiate")
    if isinstance(real, Traced):
        recording.meet(real.recording)
    words = np.asarray(words_of(real))
    start = recording.add_inputs(words)
    if not isinstance(real, np.ndarray):
        return make_var(recording, start, real)
    array = Array(recording, None, start, words.shape)
    if words.ndim > 1 and not words.flags.c_contiguous:  # keep its layout, as views depend on it
        laid_out = np.empty_like(words)
        laid_out[...] = array.words
        return Array(recording, laid_out)
    return array


def _input_slots(traced: list[Any], originals: list[Any]) -> list[Slot]:
    slots, start = [], 0
    for leaf, original in zip(traced, originals, strict=True):
        slots.append(slot_for(start, leaf, original))
        start = slots[-1].stop
    return slots


def _call_natively(
    function: Any, recording: Recording, arguments: list[Any], kwargs: dict[str, Any]
) -> Any:
    owners: Owners = {}
    args = native.positional(function, tuple(arguments), kwargs) if kwargs else arguments
    words = tuple([_as_words(recording, owners, argument) for argument in args])
    return native.record_call(function, recording, words, owners)


def _as_words(recording: Recording, owners: Owners, value: Any) -> Any:
    kind = type(value)
    if kind is Array or kind is Var:
        recording.meet(value.recording)
        words = words_of(value)
        owners[id(words)] = value.recording
        return words
    if isinstance(value, tuple | list):
        items = [_as_words(recording, owners, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return rebuilt(value, items)
    return value


def write_back(recording: Recording, traced: list[Any], originals: list[Any]) -> None:
    """If the function changed an argument in place, the caller's array changes too."""
    start = FIRST_INPUT
    for leaf, original in zip(traced, originals, strict=True):
        stop = start + leaf.size
        if type(leaf) is Array and not leaf.start and original.dtype.kind == "f":
            values, nodes, _ = recording.open(leaf.words)
            changed = (nodes.ravel() != np.arange(start, stop)).reshape(original.shape)
            if changed.any() and words_of(original).flags.writeable:
                new = wrap(recording.outer, values.reshape(original.shape)[changed])
                if type(original) is not Array and not _outer_user_code(recording):
                    new = new.plain() if isinstance(new, Traced) else new
                store(original, changed, new)
        start = stop


def _outer_user_code(recording: Recording) -> bool:
    return any(level.runs_user_code for level in recording.levels()[1:])


def read_result(
    recording: Recording, inputs: Layout, result: Any, has_aux: bool, is_native: bool
) -> Linearization:
    aux: Any = None
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            cause = f"With has_aux=True the function must return a pair, not {summary(result)}."
            raise OutputTypeError(describe(cause, "Return (value, aux), or leave out has_aux."))
        result, aux = result
    recording.flush()
    leaves, structure = flatten(result)
    slots: list[Slot] = []
    values, nodes = [], []
    for leaf in leaves:
        leaf = real_leaf(leaf, "The function's result", OutputTypeError)
        if is_native:
            leaf = wrap(recording, leaf)
        elif isinstance(leaf, Traced):
            recording.meet(leaf.recording)
        slots.append(slot_for(slots[-1].stop if slots else 0, leaf))
        opened = open_operand(recording, leaf)
        values.append(_owned(opened.value))
        nodes.append(opened.nodes().ravel() if slots[-1].is_array else [opened.start])
    if has_aux:
        aux = _native_aux(recording, aux) if is_native else aux
        aux = optree.tree_map(lambda leaf: _aux_leaf(recording, leaf), aux)
    all_nodes = nodes[0] if len(nodes) == 1 else np.concatenate([[], *nodes]).astype(np.int64)
    value = unflatten(structure, values)
    return Linearization(recording, inputs, Layout(structure, slots), all_nodes, value, aux)


def _owned(value: Any) -> Any:
    """An opened value that shares no memory with the tape, with scalars as Python floats."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value if type(value) is Var else float(value)


def _aux_leaf(recording: Recording, leaf: Any) -> Any:
    if isinstance(leaf, Traced) and leaf.recording is recording:
        return _owned(open_operand(recording, leaf).value)
    return leaf


def _native_aux(recording: Recording, aux: Any) -> Any:
    def as_traced(leaf: Any) -> Any:
        if type(leaf) is float:
            traced = scalar_from_word(recording, leaf)
            return traced if type(traced) is Var else leaf
        if type(leaf) is np.ndarray and leaf.dtype == np.float64:
            return Array(recording, leaf)
        return values_only(recording.levels(), leaf)  # complex numbers have no traced form

    return optree.tree_map(as_traced, aux)


def summary(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {shape_of(value)}"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    return "a number" if isinstance(value, float) else "None" if value is None else repr(value)
