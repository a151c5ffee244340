"""Has the steps that all rules share: checking operands, opening them, and appending results."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real as RealNumber
from types import ModuleType
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.device import is_on_device
from flattape.eager.values.array import SET_ITEM, Array, Flat, wrap
from flattape.eager.values.borrowed import borrow, borrower, loans
from flattape.eager.values.callers import called_by_lifted_code, note_if_unlifted
from flattape.eager.values.dispatch import rule
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.stand_in import (
    ArrayOperand,
    Index,
    Real,
    RealArray,
    RealScalar,
    Shape,
)
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var, stage_node
from flattape.errors import FlattapeError, InputTypeError, describe
from flattape.tape.recording import Recording, refused
from flattape_kernels.cpu.append import append_rows
from flattape_kernels.cpu.words import run_start

NO_NODES = np.empty(0, np.int64)
SEQUENCES = (list, tuple, deque)
Out = RealArray | tuple[RealArray | None, ...] | None  # an `out` argument; a ufunc's is a tuple
# Types that stand for a traced array, and how to get it.
array_behind: dict[type, Callable[[Any], Any]] = {Flat: Flat.copy}
symbol_types: set[type] = set()  # those of `jit`, which borrows the rules that only call NumPy


def traced_within(items: Iterable[Any]) -> Iterator[Traced]:
    """Yield the traced values among `items`, and those inside sequences and arrays of objects."""
    for item in items:
        cls = type(item)
        if cls is Array or cls is Var:
            yield item
        elif isinstance(item, SEQUENCES):
            yield from traced_within(item)
        elif cls in array_behind:
            yield array_behind[cls](item)
        elif cls is np.ndarray and item.dtype.kind == "O":
            yield from traced_within(item.flat)


def holds_traced(value: object) -> bool:
    return next(traced_within([value]), None) is not None


def hides_traced(value: object) -> bool:
    """Say whether traced values can be reached through an object that is not itself traced."""
    pending: list[Any] = [value]
    seen = set()
    while pending and not isinstance(value, Traced):
        item = pending.pop()
        if isinstance(item, Traced):
            return True
        if id(item) not in seen and not callable(item) and not isinstance(item, ModuleType):
            seen.add(id(item))
            is_object_array = isinstance(item, np.ndarray) and item.dtype == object
            pending += item.ravel().tolist() if is_object_array else gc.get_referents(item)
    return False


def innermost(operands: Iterable[Any]) -> Recording | None:
    """Return the recording on which an operation on `operands` belongs; None if none is traced.

    Recordings that meet here for the first time are nested.
    """
    found = None
    for operand in operands:
        cls = type(operand)
        if cls is Array or cls is Var:
            found = operand.recording if found is None else found.meet(operand.recording)
    return found


@overload
def as_real(operand: ArrayOperand) -> RealArray: ...
@overload
def as_real(operand: object) -> Real: ...
def as_real(operand: Any) -> Real:
    """Convert an operand to what rules compute with: a stand-in, a float or a float64 array.

    A sequence that holds traced values becomes one `Array`.
    """
    cls = type(operand)
    if cls is Array or cls is Var or cls is float or cls is np.float64:
        return operand
    if cls is int:
        return float(operand)
    if cls in symbol_types:
        return operand
    recording = None
    if cls is not np.ndarray or operand.dtype.kind == "O":
        recording = innermost(traced_within([operand]))
    try:
        words = operand if recording is None else words_within(operand)
        array = real_array(words, "An operand of a traced value")
    except InputTypeError as error:
        raise refused(error) from None
    if recording is not None:
        return Array(recording, array)
    return array if array.ndim or cls is np.ndarray else array[()]


def words_within(value: Any) -> Any:
    """Turn nested sequences of traced values into nested lists of words, for NumPy to convert."""
    cls = type(value)
    if isinstance(value, SEQUENCES):
        return [words_within(item) for item in value]
    if cls is np.ndarray and value.dtype.kind == "O":
        return words_within(value.tolist())
    return words_of(array_behind[cls](value) if cls in array_behind else value)


def real_array(value: Any, role: str, error: type[FlattapeError] = InputTypeError) -> np.ndarray:
    """Return a plain `value` as a float64 array, without a copy if it is one already.

    Raise `error` if the value is not real. Its message calls the value `role`.
    """
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        cause = f"{role} is a {type(value).__name__}, whose own rules flattape does not follow."
        raise error(describe(cause, "Pass an ordinary array."))
    if is_on_device(value):
        cause = f"{role} is a CuPy array, which a tape cannot hold."
        raise error(describe(cause, "Call the transform within jit, or pass array.get()."))
    is_python_number = isinstance(value, RealNumber) and not isinstance(value, np.generic)
    array = np.asarray(float(value) if is_python_number else value)
    if array.dtype.kind in "biuf" and not isinstance(value, bytearray):
        return array.astype(np.float64, copy=False)
    if array.dtype.kind == "c":
        what, fix = "complex", "Work with the real and imaginary parts separately."
    else:
        what = f"an array of {array.dtype}" if array.ndim else f"of type {type(value).__name__}"
        fix = "Use floats, integers or arrays of them, alone or in dicts, lists or named tuples."
    raise error(describe(f"{role} is {what}, but must be real.", fix))


@overload
def words_of(operand: RealArray) -> np.ndarray: ...
@overload
def words_of(operand: float) -> float: ...
@overload
def words_of(operand: object) -> Any: ...
def words_of(operand: object) -> object:
    """Return the words of a traced value. Anything else is returned as it is."""
    if type(operand) is Var:
        operand.recording.check_live()
        return operand.word
    return operand.words if type(operand) is Array else operand


def as_values(level: Recording | None, words: np.ndarray) -> RealArray:
    """Return what words of `level` stand for. Without a NaN among them, they stay a plain array."""
    return words if level is None or not np.isnan(words).any() else Array(level, words)


@overload
def plain(value: RealArray) -> np.ndarray: ...
@overload
def plain(value: object) -> Any: ...
def plain(value: Any) -> object:
    """Return `value` with its derivatives dropped, also inside lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) in array_behind:
        return array_behind[type(value)](value).plain()
    return value.plain() if isinstance(value, Traced) else value


def shape_of(operand: object) -> Shape:
    return getattr(operand, "shape", ())


class Opened(NamedTuple):
    """An operand, split into the values and the nodes that one recording sees."""

    value: Any  # a `Real`: plain, or traced by an outer recording; may be a view of the tape
    active: int = 0  # how many entries have a node
    start: int = 0  # if not 0, the entries are consecutive nodes from here, in C order
    scattered: np.ndarray = NO_NODES  # otherwise each entry's node

    def nodes(self) -> np.ndarray:
        """Return each entry's node, or 0 where it is passive."""
        shape = shape_of(self.value)
        if self.start:
            return np.arange(self.start, self.start + self.active).reshape(shape)
        return self.scattered if self.active else np.zeros(shape, np.int64)


def start_of_words(words: np.ndarray, recording: Recording) -> int:
    """Return the first node if the words are consecutive handles in C order, and otherwise 0."""
    if not words.flags.carray:
        return 0
    return run_start(words if words.ndim == 1 else words.ravel(), recording.tag, recording.n_nodes)


def open_operand(recording: Recording, operand: Any) -> Opened:
    """Split what `as_real` returned into values and nodes. The stage must be empty."""
    cls = type(operand)
    if (cls is not Array and cls is not Var) or operand.recording is not recording:
        return Opened(operand)
    if cls is Var:
        return Opened(operand.primal, 1, operand.node)
    start, shape, outer = operand.start, operand.shape, recording.outer
    if not start:
        words = operand.words
        start = start_of_words(words, recording)
    if start:
        size = operand.size
        values = recording.storage.values[start : start + size]
        return Opened(
            wrap(outer, values if len(shape) == 1 else values.reshape(shape)), size, start
        )
    if words.size and 0 in words.strides:  # a broadcast: open each word once
        distinct = words[tuple(slice(None if stride else 1) for stride in words.strides)]
        values, nodes, active = recording.open(distinct)
        values, nodes = np.broadcast_to(values, shape), np.broadcast_to(nodes, shape)
        active *= words.size // distinct.size
    else:
        values, nodes, active = recording.open(words)
        values = in_order_of(words, values)
    return Opened(wrap(outer, values), active, 0, nodes)


def dense(array: Any) -> np.ndarray:
    """Return `array` in C order and writeable, the one layout that the kernels are compiled for."""
    array = np.asarray(array)
    return array if array.flags.carray else array.copy()


def as_result(recording: Recording, words: np.ndarray, like: Real) -> Real:
    """Wrap flat `words` in the shape and layout of the value `like`, which may be a scalar."""
    if not isinstance(like, np.ndarray):
        return wrap(recording, words[0])
    return wrap(recording, in_order_of(words_of(like), words.reshape(like.shape)))


def append_nodes(recording: Recording, value: Real, nodes: np.ndarray, partials: Real) -> Real:
    """Append a node for each entry of `value`, and return them as a traced value.

    An entry's edges are its row of `nodes`, where 0 is none, and of the broadcast `partials`.
    """
    results = np.array(words_of(value), order="C").reshape(-1)
    recording.reserve(len(nodes), int(np.count_nonzero(nodes)))
    slopes = np.asarray(words_of(partials))
    slopes = slopes.reshape(1, 1) if slopes.size == 1 else np.broadcast_to(slopes, nodes.shape)
    recording.advance(
        *append_rows(*recording.cursor(), recording.tag, results, dense(nodes), dense(slopes))
    )
    return as_result(recording, results, value)


@overload
def with_value(composed: Real, value: RealArray) -> RealArray: ...
@overload
def with_value(composed: Real, value: float) -> RealScalar: ...
def with_value(composed: Any, value: Any) -> Real:
    """Give the plain function's `value` the derivatives of `composed`, a formula that equals it."""
    recording = innermost([composed])
    if recording is None:
        return value
    if not isinstance(value, np.ndarray):
        scalar = composed if type(composed) is Var else composed.reshape(())[()]
        if type(scalar) is not Var:
            return value
        return stage_node(scalar.recording, with_value(scalar.primal, value), [(scalar.node, 1.0)])
    recording.flush()
    fit: Callable[..., RealArray] = np.reshape if composed.size == value.size else np.broadcast_to
    operand = open_operand(recording, fit(composed, value.shape))
    nodes = operand.nodes().reshape(-1, 1)
    return append_nodes(recording, with_value(operand.value, value), nodes, 1.0)


def check_holds_floats(array: object, value: object) -> None:
    """Raise if converting `value` to the type of `array` would drop a derivative."""
    for traced in traced_within([value]):
        if not holds_traced(array) and traced.is_active():
            _check_storage(np.asarray(array), traced)


def _check_storage(array: np.ndarray, value: Traced) -> None:
    if array.dtype != np.float64 or type(array) is not np.ndarray:
        what = array.dtype if type(array) is np.ndarray else type(array).__name__
        value.lose(
            f"Storing a traced value in an array of type {what} would drop its derivative.",
            "Make the array an ordinary one of float64. To round on purpose, use int(x).",
        )


def _as_target(array: np.ndarray, value: Traced) -> Array:
    """Borrow a plain array so that it can hold `value`, or raise if that is not safe."""
    _check_storage(array, value)
    if not called_by_lifted_code():
        value.lose(
            "Storing a traced value in a plain array would drop its derivative."
            + note_if_unlifted(),
            "Make the array with np.zeros_like(x, shape=...), or write a = a + b for a += b.",
        )
    if not array.flags.writeable:
        array[...] = 0.0  # NumPy's own error
    return Array(borrow(array, value.recording), array)


@rule(SET_ITEM)
def store(target: Any, key: Index, value: ArrayLike) -> None:
    """Do `target[key] = value`, where either side may be traced."""
    value = as_real(value)
    if type(target) is not Array:
        if not isinstance(value, Traced) or target.dtype == bool or not value.is_active():
            target[key] = plain(value)
            return
        target = _as_target(target, value)
    recording = target.recording
    if isinstance(value, Traced) and value.recording is not recording:
        if loans and borrower(target.words):
            target.recording = recording = borrow(target.words, value.recording)
        recording.admit(value.recording)
    if recording.snapshots:
        target.check_no_snapshot()
    recording.was_written = target.was_stored_to = True
    target.words[key] = words_of(value)


def deliver(result: Real | Sequence[RealArray], out: Out) -> Any:
    """Return `result`, or store it in a function's `out` argument and return that."""
    if type(out) is tuple:
        (out,) = out
    if out is None:
        return result
    if shape_of(out) != shape_of(result):
        raise ValueError(f"out has shape {shape_of(out)}, but the result has {shape_of(result)}")
    store(out, ..., result)
    return out


def require_float64(operands: Iterable[object], dtype: DTypeLike | None) -> None:
    """Raise unless a function's `dtype` argument is float64 or left out."""
    if dtype not in (None, np.dtypes.Float64DType) and np.dtype(dtype) != np.float64:
        next(traced_within(operands)).lose(
            f"Computing in {np.dtype(dtype)} would drop a derivative.", "Leave out dtype."
        )
