"""Calls an `@njit` function with traced arguments, so that its twin writes onto the same tape."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.eager.values import borrowed
from flattape.eager.values.array import Array, wrap
from flattape.eager.values.callers import called_by_lifted_code
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_values, deliver, innermost, traced_within, words_of
from flattape.eager.values.stand_in import Real
from flattape.eager.values.traced import NUMBA_UFUNC
from flattape.eager.values.var import Var, scalar_from_word
from flattape.errors import ON_PURPOSE, NoRuleError, describe
from flattape.native.calls import call as native
from flattape.native.calls.restore_handles import Restorer
from flattape.native.calls.run import Owners, touched
from flattape.native.calls.typed_trees import rebuilt
from flattape.tape.interrupts import despite_interrupts
from flattape.tape.recording import Recording
from flattape.tape.words import pieces

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher
    from numba.np.ufunc.dufunc import DUFunc


def call_compiled(function: "Dispatcher", /, *args: object, **kwargs: object) -> Any:
    """Call an `@njit` function, through its twin if any argument is traced."""
    args = native.positional(function, args, kwargs) if kwargs else args
    recording = innermost(traced_within(args))
    if recording is None:
        return function(*args)
    arguments = Arguments(recording, args, reflects=True)
    try:
        result = record_lending(recording, recording, function, arguments.words, arguments.owners)
    finally:
        arguments.reflect()
    if recording.snapshots:
        for array in traced_within(touched(recording, args)):
            if type(array) is Array:
                array.check_no_snapshot()
    return arguments.as_traced(function.__name__, result)


@rule(NUMBA_UFUNC)
def _call_ufunc(ufunc: "DUFunc", *operands: object, out: Any = None, **options: object) -> Real:
    """Call a ufunc that `@vectorize` made, from an `@njit` function that has a twin."""
    if options:
        next(traced_within([operands, out])).lack_rule(
            f"{ufunc.__name__} with {next(iter(options))}="
        )
    inputs, out = operands[: ufunc.nin], out or operands[ufunc.nin :] or None
    inputs = tuple(np.asarray(x) if isinstance(x, list | tuple) else x for x in inputs)
    return deliver(call_compiled(native.caller_of(ufunc, ufunc.nin), *inputs), out)


class Arguments:
    """Converts a compiled call's arguments to words, and what it makes of them back again."""

    def __init__(
        self, recording: Recording, args: Iterable[object], reflects: bool = False
    ) -> None:
        """Convert `args`. With `reflects`, copy every list: the call may store handles in it."""
        self._recording, self._reflects = recording, reflects
        self.owners: Owners = {}
        self._lists: dict[int, tuple[Any, list[object]]] = {}  # each with its copy, by its id
        # Words and what they stand for, by the id of the words.
        self._given: dict[int, tuple[Any, object]] = {}
        self.words = tuple(map(self._as_words, args))

    def _as_words(self, value: Any) -> object:
        cls = type(value)
        if cls is Array or cls is Var:
            self._recording.meet(value.recording)
            return self._standing_for(value, words_of(value), value.recording)
        if id(value) in self._lists:
            return self._lists[id(value)][1]
        if isinstance(value, tuple | list):
            items = list(map(self._as_words, value))
            is_new = any(new is not old for new, old in zip(items, value, strict=True))
            if cls is list and (is_new or self._reflects):
                self._lists[id(value)] = value, items
                return self._standing_for(value, items, self._recording)
            return rebuilt(value, items) if is_new else value
        if cls is dict:  # on its way to being one of Numba's
            return {key: self._as_words(item) for key, item in value.items()}
        return value

    def _standing_for(self, value: object, words: object, owner: Recording) -> object:
        self.owners[id(words)], self._given[id(words)] = owner, (words, value)
        return words

    def reflect(self) -> None:
        """Show the caller what the function did to the copies of its lists, as Numba would."""
        for given, used in self._lists.values():
            given[:] = [self.as_traced("A compiled function", item) for item in used]

    def as_traced(self, name: str, result: object) -> Any:
        """Wrap the words in the result of the function `name`.

        A result without handles stays plain, unless it is a view of a traced argument.
        """
        recording = self._recording
        if id(result) in self._given:
            return self._given[id(result)][1]
        if type(result) is float:
            return result if result == result else scalar_from_word(recording, result).item()
        if type(result) is np.ndarray and result.dtype == np.float64:
            for words, given in self._given.values():
                if type(given) is Array and np.may_share_memory(words, result):
                    return Array(given.recording, result)
            array = Array(recording, result)
            return array if array.is_active() else result
        if isinstance(result, tuple | list):
            return rebuilt(result, [self.as_traced(name, item) for item in result])
        for level in recording.levels() if not isinstance(result, int | None) else ():
            restorer = Restorer(level)
            restorer.restore(result)
            if restorer.found_in is not None:
                what = getattr(result, "dtype", type(result).__name__)
                cause = f"{name} returned traced values as {what}, which Python cannot trace."
                fix = f"Return real numbers, arrays, or tuples or lists of them.\n{ON_PURPOSE}"
                raise recording.refuse(NoRuleError(describe(cause, fix)))
        return result


def record_lending(
    level: Recording,
    recording: Recording,
    function: "Dispatcher",
    words: tuple[object, ...],
    owners: Owners,
) -> Any:
    """Run `record_call`, and borrow the plain arrays in which it leaves handles of `level`."""
    lent = set()
    for array in _arrays_in(words) if called_by_lifted_code() else ():
        is_plain = id(array) not in owners or borrowed.borrower(array)
        if is_plain and array.dtype == np.float64 and borrowed.can_borrow(array):
            owners[id(array)] = level
            lent.add(id(array))
    try:
        return native.record_call(function, recording, words, owners, goes_on=level is recording)
    finally:
        if lent:
            try:
                _borrow_written(level, recording, words, lent)
            except BaseException:
                despite_interrupts(_borrow_written, level, recording, words, lent)
                raise


def _borrow_written(
    level: Recording, recording: Recording, words: tuple[object, ...], lent: set[int]
) -> None:
    for array in _arrays_in(touched(recording, words)):
        if id(array) in lent and any(Array(level, piece).is_active() for piece in pieces(array)):
            borrowed.borrow(array, level)


def _arrays_in(items: Iterable[object]) -> Iterator[np.ndarray]:
    for item in items:
        if type(item) is np.ndarray:
            yield item
        elif isinstance(item, tuple) or (
            type(item) is list and item and type(item[0]) is np.ndarray
        ):
            yield from _arrays_in(item)


def leaf_of_twin(recording: Recording, leaf: object) -> object:
    """Return a number or an array that a running twin has given to Python, traced if need be."""
    if type(leaf) is np.ndarray and leaf.dtype == np.float64:
        return Array(recording, leaf) if leaf.flags.writeable else as_values(recording, leaf)
    return wrap(recording, leaf) if type(leaf) is float else leaf
