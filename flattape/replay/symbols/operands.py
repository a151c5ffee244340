"""The steps that the rules for symbols share."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flattape.lifting.bytecode.tables import tracer
from flattape.replay.graph.graph import Run
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.classify import is_atom
from flattape.replay.symbols.forms import NUMBERS, Form, form_of, is_exact
from flattape.replay.symbols.scalar import Scalar, scalar
from flattape.replay.symbols.symbol import Symbol
from flattape.replay.symbols.tensor import Tensor, from_run, from_values, from_words
from flattape.replay.symbols.trace import Trace

SEQUENCES = (list, tuple, range)


def current_trace() -> Trace:
    return tracer.get().trace


def symbols_in(items: Iterable[Any]) -> Iterator[Symbol]:
    for item in items:
        kind = type(item)
        if kind is Scalar or kind is Tensor:
            yield item
        elif issubclass(kind, list | tuple):
            yield from symbols_in(item)


def as_operand(value: Any) -> Any:
    """A symbol or a plain number."""
    kind = type(value)
    return value if kind is Tensor or kind is Scalar or kind in NUMBERS else as_tensor(value)


def as_tensor(value: Any) -> Tensor:
    """`np.asarray`."""
    if type(value) is Tensor:
        return value
    trace = current_trace()
    if next(symbols_in([value]), None) is None:
        _check_plain([value])
        array = np.array(value)
        if form_of(array) is None:
            raise Unreplayable(f"It works with an array of {array.dtype}.")
        return from_values(trace, array)
    dtypes: set[Any] = set()

    def words_in(item: Any) -> Any:
        if issubclass(type(item), SEQUENCES):
            return [words_in(part) for part in item]
        item = as_operand(item)
        dtypes.add(item.dtype if type(item) is Tensor else item.__class__)
        return item.words() if type(item) is Tensor else word_of(trace, item)

    words = np.array(words_in(value), np.int64)
    return from_words(trace, words, np.result_type(*dtypes))


def _check_plain(items: Iterable[Any]) -> None:
    """NumPy would read any other object by calls that nothing watches."""
    for item in items:
        if issubclass(type(item), list | tuple):
            _check_plain(item)
        elif not (is_atom(item) or type(item) is np.ndarray):
            raise Unreplayable(f"It makes an array of a {item.__class__.__name__}.")


def word_of(trace: Trace, number: Any) -> int:
    if type(number) is Scalar:
        return number.word
    if not is_exact(number):
        raise Unreplayable("It works with integers of more than 53 bits.")
    return trace.number(float(number))


def broadcast(trace: Trace, value: Any, shape: tuple[int, ...], size: int) -> int:
    """The operand for what `as_operand` gave. Its user must be added next."""
    if type(value) is not Tensor:
        return trace.filled(word_of(trace, value), size)
    if value.shape == shape and (run := value.run()) is not None:
        return run
    return trace.view(np.broadcast_to(value.words(), shape))


def run_of(trace: Trace, value: Any) -> Run:
    """Where the floats of a symbol or a number lie, in C order."""
    if type(value) is not Tensor:
        return word_of(trace, value), 1
    size = value.size
    run = value.run() if size else 0
    return trace.run_of(value.words()) if run is None else run, size


def symbol_at(trace: Trace, word: int, form: Form) -> Any:
    if form.kind is not np.ndarray:
        return scalar(trace, word, form.kind)
    if 0 in form.shape:
        return from_values(trace, np.empty(form.shape, form.dtype))
    return from_run(trace, word, form.dtype, form.shape)


def result_at(trace: Trace, word: int, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
    """NumPy gives a scalar in place of an array without axes."""
    return from_run(trace, word, dtype, shape) if shape else scalar(trace, word, dtype.type)


def concrete(value: Any) -> Any:
    """With the values of any symbols, guarded: for an index, a shape or an option."""
    if isinstance(value, Symbol):
        return value._exactly()
    if type(value) is slice:
        return slice(*concrete((value.start, value.stop, value.step)))
    return type(value)(map(concrete, value)) if type(value) in (list, tuple) else value


def elementwise(code: Any, dtype: np.dtype, *operands: Any) -> Any:
    """One operation of the machine, on what `as_operand` gave."""
    trace = current_trace()
    shapes = {x.shape for x in operands if type(x) is Tensor}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else ()
    size = math.prod(shape)
    if not size:
        return from_values(trace, np.empty(shape, dtype))
    edges: list[int] = []
    for operand in operands:
        edges += broadcast(trace, operand, shape, size), size
    return result_at(trace, trace.add(code, size, edges), dtype, shape)
