"""Keeps track of the plain arrays into which lifted code has stored traced values.

A recording borrows such an array's memory: handles stand in it until the recording ends, when
their values take their place. Views therefore work as they always do. The price is that this
memory must reach no code but ours, which is what the hooks of lifted code see to.

Loans are keyed by the array that owns the memory, and end when that array is collected.
"""

import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flattape.eager.values.callers import called_by_lifted_code
from flattape.eager.values.stand_in import Words
from flattape.errors import ON_PURPOSE, LostDerivativeError, describe
from flattape.registry import Upcall
from flattape.tape.recording import STAGE_WIDTH, Recording
from flattape.tape.words import TAG_MASK, pieces

# Owners through which Python code cannot read the memory behind NumPy's back.
_SEALED_OWNERS = ("_MemInfo", "PyCapsule", "bytes")


class Loan(NamedTuple):
    """A borrowed array, held weakly where it owns its memory, and the recording that has it."""

    array: Callable[[], np.ndarray | None]
    recording: Recording  # the innermost whose handles it may hold
    addresses: range


loans: dict[int, Loan] = {}
loan_starts: dict[int, int] = {}  # the key of each loan, by its first address
# Raises if another thread could read an array that a recording has just borrowed.
check_other_threads: Upcall[Callable[[np.ndarray, Recording], None]] = Upcall("check_other_threads")
# Sets of types that need no hook. They include ndarray exactly while there is no loan.
sets_with_ndarray: list[set[type]] = []
_lock = threading.RLock()  # a loan can end, by garbage collection, while this is held


def root_of(array: np.ndarray) -> tuple[np.ndarray, object]:
    """Return the last array behind a view, and the owner of its memory if it has another."""
    owner: Any = array.base
    while owner is not None:
        if isinstance(owner, np.ndarray):
            array, owner = owner, owner.base
        elif type(owner) is memoryview:
            owner = owner.obj
        elif type(owner).__name__ == "DummyArray":  # from as_strided
            owner = owner.base
        else:
            break
    return array, owner


def borrower(array: np.ndarray) -> Recording | None:
    """Return the recording whose handles `array` may hold, or None if it is not borrowed."""
    loan = loans.get(id(array))
    if loan is None and array.base is not None:
        root, owner = root_of(array)
        loan = loans.get(id(root))
        if loan is None and owner is not None:
            for other in loans.copy().values():
                memory = other.array()
                if memory is not None and np.may_share_memory(memory, array):
                    return other.recording
    return loan and loan.recording


def borrowed_at(address: int, is_pointer: bool) -> np.ndarray | None:
    """Return the borrowed array that lies at `address`, if there is one.

    Unless the number `is_pointer`, a small one may be a count, and must be an array's very start.
    """
    if is_pointer or address >> 32 > 0:
        found = next((x for x in loans.copy().values() if address in x.addresses), None)
    else:
        found = loans.get(loan_starts.get(address, 0))
    return found and found.array()


def can_borrow(array: np.ndarray) -> bool:
    """Say whether `array` lies in float64 memory that Python can only read through NumPy."""
    root, owner = root_of(array)
    is_sealed = root.flags.owndata if owner is None else type(owner).__name__ in _SEALED_OWNERS
    return root.dtype == np.float64 and is_sealed


def borrow(array: np.ndarray, recording: Recording) -> Recording:
    """Let `array` hold the handles of `recording`, and return its innermost borrower."""
    root, owner = root_of(array)
    if not can_borrow(array):
        what = f"an array of {root.dtype}" if root.flags.owndata else "compiled code"
        what = what if owner is None else f"a {type(owner).__name__}"
        cause = f"A traced value cannot be stored in memory that belongs to {what}."
        fix = f"Store it in an ordinary float64 array, such as a copy.\n{ON_PURPOSE}"
        raise recording.refuse(LostDerivativeError(describe(cause, fix)))
    recording.check_live()
    key = id(root)
    with _lock:
        if known := loans.get(key):
            loans[key] = known._replace(recording=known.recording.meet(recording))
            return loans[key].recording
        # Memory with another owner can outlive the array, so then the loan keeps it.
        get = ref(root, lambda _: _end(key)) if owner is None else lambda: root
        addresses = range(*byte_bounds(root))
        for types in sets_with_ndarray:  # first, in case of an interrupt
            types.discard(np.ndarray)
        loans[key], loan_starts[addresses.start] = Loan(get, recording, addresses), key
    check_other_threads.call(root, recording)
    return recording


def _end(key: int) -> None:
    with _lock:
        if loan := loans.pop(key, None):
            loan_starts.pop(loan.addresses.start, None)
        if not loans:
            loan_starts.clear()
            for types in sets_with_ndarray:
                types.add(np.ndarray)


def _arrays_of(recording: Recording) -> list[np.ndarray]:
    found = [loan.array() for loan in loans.copy().values() if loan.recording is recording]
    return [array for array in found if array is not None]


def _restore(array: np.ndarray, recording: Recording) -> None:
    was_writeable = array.flags.writeable  # the user may have made it read-only since
    try:
        array.flags.writeable = True
        for piece in pieces(array):
            _restore_piece(piece, recording)
    finally:
        array.flags.writeable = was_writeable


def _restore_piece(array: np.ndarray, recording: Recording) -> None:
    """Replace handles with their values. The stage is read unflushed, to work after any error."""
    nodes = np.asarray(array.view(np.int64) - recording.tag)
    is_handle = (nodes > 0) & (nodes < recording.n_nodes)
    nodes = nodes[is_handle]
    is_staged = nodes >= recording.n_flushed
    values = recording.storage.values[np.where(is_staged, 0, nodes)]
    staged = [recording.stage[STAGE_WIDTH * i] for i in nodes[is_staged] - recording.n_flushed]
    values[is_staged] = [getattr(value, "word", value) for value in staged]
    array[is_handle] = values


def give_back(recording: Recording) -> None:
    """Replace the handles of `recording` with their values, which may be outer handles."""
    for array in _arrays_of(recording):
        _restore(array, recording)
        key = id(array)
        if recording.outer is None:
            _end(key)
        else:
            loans[key] = loans[key]._replace(recording=recording.outer)


def check_none_escapes(recording: Recording, before: set[int]) -> None:
    """Raise if code that is not lifted is about to see a borrowed array that is not in `before`."""

    def new_arrays() -> list[np.ndarray]:
        arrays = [array for level in recording.levels() for array in _arrays_of(level)]
        return [array for array in arrays if id(array) not in before]

    if called_by_lifted_code() or not new_arrays():
        return
    gc.collect()
    for array in new_arrays():
        for level in recording.levels():
            _restore(array, level)
        _end(id(array))
        cause = "Traced values were stored in a plain array that unlifted code can see."
        fix = "Make that array with np.zeros_like(x), or call this from a transform's function."
        recording.refuse(LostDerivativeError(describe(cause, fix)))
    if recording.refusal is not None:
        raise recording.refusal


def borrows_other_than(recording: Recording, arrays: Iterable[np.ndarray]) -> bool:
    """Say whether `recording` has borrowed any memory but that of `arrays`."""
    known = {id(root_of(array)[0]) for array in arrays}
    return any(id(array) not in known for array in _arrays_of(recording))


def check_no_stray_handle(recording: Recording, values: Words) -> None:
    """Raise if a result's values hold a handle, or a NaN that was computed from one."""
    if type(values) is float and values == values:
        return
    bits = np.asarray(values, np.float64).view(np.int64)
    if (bits & TAG_MASK == recording.tag).any():
        cause = "The result is NaN because code that was not lifted read an array of traced values."
        fix = "Look for an iterator or a pointer to that array, or for unfilled np.empty entries."
        raise LostDerivativeError(describe(cause, fix))
