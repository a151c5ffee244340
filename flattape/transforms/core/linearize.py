"""Records one call of a function, eagerly or natively. All the transforms start here."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from flattape.config import current_settings
from flattape.eager.compiled import Arguments, record_lending
from flattape.eager.values import borrowed
from flattape.eager.values.nan_checks import new_recording
from flattape.eager.values.operands import plain, traced_within
from flattape.errors import FlattapeError
from flattape.lifting.bytecode.tables import forget
from flattape.lifting.hooks.calls import call
from flattape.lifting.hooks.views import traced_views
from flattape.native.calls import call as native
from flattape.native.calls.restore_handles import snapshot, values_only
from flattape.native.calls.run import Owners
from flattape.native.calls.typed_trees import has_typed, typed_like, untyped
from flattape.registry import Upcall
from flattape.tape.interrupts import despite_interrupts, raise_interrupt_behind
from flattape.tape.recording import Recording, running
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.inputs import add_inputs, write_back, write_back_typed
from flattape.transforms.core.leaves import Layout, flatten, unflatten
from flattape.transforms.core.results import Linearization, read_result
from flattape.transforms.core.sharing import check_containers
from flattape.transforms.core.user_code import Function
from flattape.transforms.transformed import Transformed

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher

transformed: WeakSet[Function] = WeakSet()  # the functions that transforms have made
pass_on_ties: Upcall[Callable[[Linearization], None]] = Upcall("pass_on_ties")


class Purpose(Enum):
    """What a call is recorded for, which decides who deals with its ties."""

    BLOCK = auto()  # the recording around it
    TRANSFORM = auto()  # the caller
    ALTERED_TEXT = auto()  # likewise; and traced values come out a little different as text


def linearize(
    function: Function,
    args: tuple[object, ...],
    argnums: Argnums,
    kwargs: dict[str, object] | None = None,
    has_aux: bool = False,
    purpose: Purpose = Purpose.BLOCK,
) -> Linearization:
    """Record a call on a new tape, whose inputs are the arguments that `argnums` chooses.

    The tape is held until the caller releases it, as by using the result in a `with` statement.
    """
    positions = argnums.positions(len(args))
    function = function.func if type(function) is Transformed else function
    if type(function) is MethodType:
        function, args, positions = _unbound(function, args, positions)
    typed = {i: args[i] for i in positions if has_typed(args[i])}
    given = [untyped(x) if i in typed else x for i, x in enumerate(args)] if typed else args
    chosen = given[positions[0]] if argnums.is_single else tuple([given[i] for i in positions])
    originals, structure = flatten(chosen)
    around, loans_before = running.get(), set(borrowed.loans)
    if around is None:
        forget()
    recording = new_recording(current_settings())
    has_failed = True
    if purpose is Purpose.ALTERED_TEXT:
        recording.margins.alters_text = True
    try:
        running.set(recording)
        traced, spans = add_inputs(recording, originals)
        tree = unflatten(structure, traced)
        arguments = _replaced(args, positions, [tree] if argnums.is_single else tree)
        is_native = native.is_compiled(function)
        try:
            if is_native:
                native.check_signatures(function, positions)
                result = _call_natively(function, recording, arguments, kwargs, positions, typed)
            else:
                result = _call_lifted(function, recording, arguments, kwargs)
        except Exception as error:
            _prepare_to_raise(recording, error)
            raise
        finally:
            if recording.refusal is None:
                for position in positions:
                    arguments[position] = None  # which leaves those that were not copied
                others = function, arguments, kwargs
                if structure is not None:
                    check_containers(chosen, originals, tree, traced, others)
                write_back(recording, traced, originals, others)
        if recording.refusal is not None:
            raise recording.refusal  # the user's code has swallowed it
        linear = read_result(recording, Layout(structure, spans), result, has_aux, is_native)
        has_failed = False
    finally:
        try:
            _leave(recording, around)
        except BaseException:
            despite_interrupts(_leave, recording, around)
            raise
        if has_failed:
            recording.release()
        if borrowed.loans and recording.outer is not None:
            borrowed.check_none_escapes(recording.outer, loans_before)
    if recording.outer is not None:
        recording.outer.margins.is_higher_order = True
    if purpose is Purpose.BLOCK and recording.has_ties():
        pass_on_ties.call(linear)
    return linear


def _unbound(
    method: MethodType, args: tuple[object, ...], positions: list[int]
) -> tuple[Function, tuple[object, ...], list[int]]:
    """Turn a jitclass's method into its `@njit` function, with the instance as an argument."""
    if function := native.method_behind(method, method.__self__):
        return function, (method.__self__, *args), [i + 1 for i in positions]
    return method, args, positions


def _replaced(
    args: tuple[object, ...], positions: list[int], trees: Iterable[object]
) -> list[object]:
    arguments = list(args)
    for position, tree in zip(positions, trees, strict=True):
        arguments[position] = tree
    return arguments


def _prepare_to_raise(recording: Recording, error: Exception) -> None:
    """Take traced values out of `error`, or raise what lies behind it."""
    raise_interrupt_behind(error)
    with suppress(AttributeError):  # it is frozen
        error.args = tuple(_without_trace(recording, item) for item in error.args)
    if recording.refusal is not None and not isinstance(error, FlattapeError):
        raise recording.refusal from error  # NumPy or the user's code has disguised it


def _leave(recording: Recording, around: Recording | None) -> None:
    running.set(around)
    if borrowed.loans:
        borrowed.give_back(recording)
    recording.end()
    if around is None:
        forget()


def _without_trace(recording: Recording, value: object) -> object:
    """Make an exception's argument plain if it is on `recording`, which it will outlive."""
    if any(traced.recording is recording for traced in traced_within([value])):
        with suppress(FlattapeError):
            return plain(value)
    return value


def _call_lifted(
    function: Function,
    recording: Recording,
    arguments: list[object],
    kwargs: dict[str, object] | None,
) -> object:
    recording.runs_user_code = type(function) is not FunctionType or function not in transformed
    return traced_views(call(function, *arguments, **kwargs or {}))


def _call_natively(
    function: "CPUDispatcher",
    recording: Recording,
    arguments: list[object],
    kwargs: dict[str, object] | None,
    positions: list[int],
    typed: dict[int, object],
) -> object:
    """Record an `@njit` call. `typed` has, by position, the inputs that hold Numba's containers."""
    args: Any = native.positional(function, tuple(arguments), kwargs) if kwargs else arguments
    converted = Arguments(recording, args)
    words: list[Any] = list(converted.words)
    owners = converted.owners
    for position, template in typed.items():
        words[position] = typed_like(template, words[position])
        owners[id(words[position])] = recording
    before = [untyped(template) for template in typed.values()]
    try:
        result = _record(function, recording, tuple(words), owners)
        if list(map(type, args)).count(list) > 1:  # they may be one, so writes to inputs must show
            for i in [i for i in positions if type(args[i]) is list and i not in typed]:
                args[i][:] = converted.as_traced(function.__name__, [*words[i]])
        return result
    finally:
        for (position, original), old in zip(typed.items(), before, strict=True):
            new = values_only(recording.levels(), snapshot(words[position]))
            write_back_typed(original, old, new, args)


def _record(
    function: "CPUDispatcher", recording: Recording, words: tuple[object, ...], owners: Owners
) -> object:
    outer = recording.outer
    if outer is None or not outer.runs_user_code:
        return native.record_call(function, recording, words, owners)
    # What the function leaves in a plain work array depends on the outer level's inputs.
    return record_lending(outer, recording, function, words, owners)
