"""Calling an `@njit` function with traced arguments: its twin writes onto the same tape."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flattape.eager import borrowed
from flattape.eager.array import Array
from flattape.eager.callers import called_by_lifted_code
from flattape.eager.dispatch import rule
from flattape.eager.operands import deliver, innermost, traced_within, words_of
from flattape.eager.traced import NUMBA_UFUNC
from flattape.eager.var import Var, scalar_from_word
from flattape.errors import ON_PURPOSE, NoRuleError, describe
from flattape.native import call as native
from flattape.native import intercept
from flattape.native.leftovers import Restorer, rebuilt
from flattape.native.run import FLAT_TYPES, Owners, touched
from flattape.tape.recording import Recording


def call_compiled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = native.positional(function, args, kwargs) if kwargs else args
    recording = innermost(traced_within(args))
    return function(*args) if recording is None else call_on(recording, function, args)


intercept.recorders.append(call_compiled)


@rule(NUMBA_UFUNC)
def _call_ufunc(ufunc: Any, *operands: Any, out: Any = None, **options: Any) -> Any:
    if options:
        next(traced_within([operands, out])).lack_rule(
            f"{ufunc.__name__} with {next(iter(options))}="
        )
    inputs, out = operands[: ufunc.nin], out or operands[ufunc.nin :] or None
    inputs = tuple(np.asarray(x) if isinstance(x, list | tuple) else x for x in inputs)
    return deliver(call_compiled(native.caller_of(ufunc, ufunc.nin), *inputs), out)


def call_on(recording: Recording, function: Any, args: tuple[Any, ...]) -> Any:
    owners: Owners = {}
    words = tuple([as_words(recording, owners, argument) for argument in args])
    try:
        result = record_lending(recording, recording, function, words, owners)
    finally:
        if not FLAT_TYPES.issuperset(map(type, words)):
            _reflect(recording, args, words)
    traced = [x for x in traced_within(args) if type(x) is Array]
    if recording.snapshots:
        for array in traced_within(touched(recording, args)):
            if type(array) is Array:
                array.check_no_snapshot()
    return _as_traced(recording, function.__name__, traced, result)


def as_words(recording: Recording, owners: Owners, value: Any) -> Any:
    kind = type(value)
    if kind is Array or kind is Var:
        recording.meet(value.recording)
        words = words_of(value)
        owners[id(words)] = value.recording
        return words
    if isinstance(value, tuple | list):
        items = [as_words(recording, owners, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            words = rebuilt(value, items)
            owners[id(words)] = recording  # a new list, which the caller never sees
            return words
    if kind is dict:  # on its way to being one of Numba's
        return {key: as_words(recording, owners, item) for key, item in value.items()}
    return value


def record_lending(
    level: Recording, recording: Recording, function: Any, words: tuple[Any, ...], owners: Owners
) -> Any:
    """`record_call`, which may leave the handles of `level` in plain arrays. It borrows those."""
    lent = set()
    for array in _arrays_in(words) if called_by_lifted_code() else ():
        is_plain = id(array) not in owners or borrowed.borrower(array)
        if is_plain and array.dtype == np.float64 and borrowed.can_borrow(array):
            owners[id(array)] = level
            lent.add(id(array))
    try:
        return native.record_call(function, recording, words, owners, goes_on=level is recording)
    finally:
        for array in _arrays_in(touched(recording, words)) if lent else ():
            if id(array) in lent and Array(level, array).is_active():
                borrowed.borrow(array, level)


def _arrays_in(items: Any) -> Iterator[np.ndarray]:
    for item in items:
        if type(item) is np.ndarray:
            yield item
        elif isinstance(item, tuple) or (
            type(item) is list and item and type(item[0]) is np.ndarray
        ):
            yield from _arrays_in(item)


def _reflect(recording: Recording, args: Any, words: Any) -> None:
    """Numba shows the caller what a function did to a list. Here it did that to a copy."""
    for given, used in zip(args, words, strict=True):
        if isinstance(given, tuple) and used is not given:
            _reflect(recording, given, used)
        elif type(given) is list and used is not given:
            known = {id(words_of(x)): x for x in given if isinstance(x, np.ndarray)}
            given[:] = [
                known.get(id(x)) if id(x) in known else _as_traced(recording, "", [], x)
                for x in used
            ]


def _as_traced(recording: Recording, name: str, traced: list[Array], result: Any) -> Any:
    """A result without handles stays plain, unless it is a view of a traced argument."""
    if type(result) is float:
        return result if result == result else scalar_from_word(recording, result).item()
    if type(result) is np.ndarray and result.dtype == np.float64:
        for array in traced:
            if np.may_share_memory(array.words, result):
                return array if array.words is result else Array(array.recording, result)
        array = Array(recording, result)
        return array if array.is_active() else result
    if isinstance(result, tuple | list):
        return rebuilt(result, [_as_traced(recording, name, traced, item) for item in result])
    for level in recording.levels() if type(result) not in FLAT_TYPES - {np.ndarray} else ():
        restorer = Restorer(level)
        restorer.restore(result)
        if restorer.found_in is not None:
            kind = getattr(result, "dtype", type(result).__name__)
            cause = f"{name} returned traced values as {kind}, which has no traced form in Python."
            fix = f"Return real numbers, arrays, or tuples or lists of them.\n{ON_PURPOSE}"
            raise recording.refuse(NoRuleError(describe(cause, fix)))
    return result
