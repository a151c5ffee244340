"""Recording one call of a function, eagerly or natively. All the transforms start here."""

from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakSet

import numpy as np

from flattape import lifting
from flattape.config import current_settings
from flattape.eager import borrowed
from flattape.eager.array import Array
from flattape.eager.callers import called_by_lifted_code
from flattape.eager.operands import words_of
from flattape.eager.var import Var
from flattape.errors import FlattapeError
from flattape.native import call as native
from flattape.native.leftovers import rebuilt
from flattape.native.run import Owners
from flattape.tape.recording import Recording, running
from flattape.transforms.argnums import Argnums
from flattape.transforms.inputs import add_input, write_back
from flattape.transforms.leaves import Layout, Slot, flatten, slot_for, unflatten
from flattape.transforms.results import Linearization, read_result

transformed: WeakSet[Callable[..., Any]] = WeakSet()  # the functions that transforms have made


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
    is_outermost, loans_before = running.get() is None, set(borrowed.loans)
    if is_outermost:
        lifting.forget()
    token = running.set(recording)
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
                native.check_signatures(function, positions)
                result = _call_natively(function, recording, arguments, kwargs)
            else:
                recording.runs_user_code = (
                    type(function) is not FunctionType or function not in transformed
                )
                result = lifting.traced_views(lifting.call(function, *arguments, **kwargs))
        except Exception as error:
            if recording.refusal is None or isinstance(error, FlattapeError):
                raise
            raise recording.refusal from error  # NumPy or the user's code has disguised it
        finally:
            if (recording.was_written or len(args) > 1) and recording.refusal is None:
                write_back(recording, traced, originals, args)
        if recording.refusal is not None:
            raise recording.refusal  # the user's code has swallowed it
        return read_result(recording, inputs, result, has_aux, is_native)
    except BaseException:
        borrowed.give_back(recording)
        recording.release()
        raise
    finally:
        running.reset(token)
        if borrowed.loans:
            borrowed.give_back(recording)
        recording.end()
        if is_outermost:
            lifting.forget()
        if borrowed.loans and recording.outer is not None:
            borrowed.check_none_escapes(recording.outer, loans_before)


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
    outer = recording.outer
    if outer is None or not outer.runs_user_code or not called_by_lifted_code():
        return native.record_call(function, recording, words, owners)
    # What the function leaves in a plain work array depends on the outer level's inputs.
    plain = [x for x in args if type(x) is np.ndarray and x.dtype == np.float64]
    plain = list(filter(borrowed.can_borrow, plain))
    try:
        return native.record_call(
            function, recording, words, owners | {id(x): outer for x in plain}
        )
    finally:
        for array in plain if recording.was_written else ():
            if Array(outer, array).is_active():
                borrowed.borrow(array, outer)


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
            words = rebuilt(value, items)
            owners[id(words)] = recording  # a new list, which the caller never sees
            return words
    return value
