"""Converts operands and builds results, as all the rules for symbols do."""

import math
from collections.abc import Iterable, Iterator, Sequence
from types import NotImplementedType
from typing import Any

import numpy as np

from flattape.eager.values.stand_in import Shape
from flattape.lifting.bytecode.tables import live_tracer
from flattape.replay.graph.graph import Number, Run
from flattape.replay.graph.op_codes import Code
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.classify import is_atom
from flattape.replay.symbols.forms import NUMBERS, Form, form_of, is_exact
from flattape.replay.symbols.scalar import Scalar, scalar
from flattape.replay.symbols.symbol import Symbol
from flattape.replay.symbols.tensor import Tensor, from_run, from_values, from_words
from flattape.replay.symbols.trace import Trace

SEQUENCES = (list, tuple, range)
Operand = Tensor | Scalar | Number  # a constant number is plain, and a constant array a tensor
RuleResult = Operand | NotImplementedType  # with the latter a rule declines


def current_trace() -> Trace:
    return live_tracer.get().trace


def symbols_in(items: Iterable[Any]) -> Iterator[Scalar | Tensor]:
    """Yield the symbols among `items`, and within their lists and tuples."""
    for item in items:
        cls = type(item)
        if cls is Scalar or cls is Tensor:
            yield item
        elif issubclass(cls, list | tuple):
            yield from symbols_in(item)


def as_operand(value: Any) -> Operand:
    """Return a symbol or a plain number as it is, and convert anything else to a tensor."""
    cls = type(value)
    return value if cls is Tensor or cls is Scalar or cls in NUMBERS else as_tensor(value)


def as_tensor(value: object) -> Tensor:
    """Convert a value to a tensor, as `np.asarray` converts it to an array."""
    if type(value) is Tensor:
        return value
    trace = current_trace()
    if next(symbols_in([value]), None) is None:
        _check_plain([value])
        array = np.array(value)
        if form_of(array) is None:
            raise Unreplayable(f"It works with an array of {array.dtype}.")
        return from_values(trace, array)
    dtypes: set[np.dtype | type] = set()

    def words_in(item: Any) -> object:
        if issubclass(type(item), SEQUENCES):
            return [words_in(part) for part in item]
        item = as_operand(item)
        dtypes.add(item.dtype if type(item) is Tensor else item.__class__)
        return item.words() if type(item) is Tensor else word_of(trace, item)

    words = np.array(words_in(value), np.int64)
    return from_words(trace, words, np.result_type(*dtypes))


def _check_plain(items: Iterable[Any]) -> None:
    """Refuse all but atoms and arrays: NumPy would read other objects by calls with no guards."""
    for item in items:
        if issubclass(type(item), list | tuple):
            _check_plain(item)
        elif not (is_atom(item) or type(item) is np.ndarray):
            raise Unreplayable(f"It makes an array of a {item.__class__.__name__}.")


def word_of(trace: Trace, number: Scalar | Number) -> int:
    if type(number) is Scalar:
        return number.word
    if not is_exact(number):
        raise Unreplayable("It works with integers of more than 53 bits.")
    return trace.number(float(number))


def broadcast(trace: Trace, value: Operand, shape: Shape, size: int) -> int:
    """Return the word of an operand that reads `value` in `shape`. Its user must be added next."""
    if type(value) is not Tensor:
        return trace.filled(word_of(trace, value), size)
    if value.shape == shape and (run := value.run()) is not None:
        return run
    return trace.view(np.broadcast_to(value.words(), shape))


def run_of(trace: Trace, value: Operand) -> Run:
    """Return where the floats of a symbol or a number lie in C order, copied there if need be."""
    if type(value) is not Tensor:
        return word_of(trace, value), 1
    size = value.size
    run = value.run() if size else 0
    return trace.run_of(value.words()) if run is None else run, size


def symbol_at(trace: Trace, word: int, form: Form) -> Operand:
    """Return the symbol of this form whose floats lie from `word` on."""
    if form.cls is not np.ndarray:
        return scalar(trace, word, form.cls)
    if 0 in form.shape:
        return from_values(trace, np.empty(form.shape, form.dtype))
    return from_run(trace, word, form.dtype, form.shape)


def result_at(trace: Trace, word: int, dtype: np.dtype, shape: Shape) -> Any:
    """Return the tensor at `word`, or a scalar if it has no axes, as NumPy does."""
    return from_run(trace, word, dtype, shape) if shape else scalar(trace, word, dtype.type)


def concrete(value: Any) -> Any:
    """Replace the symbols in an index, a shape or an option with their values, under guards."""
    if isinstance(value, Symbol):
        return value._exactly()
    if type(value) is slice:
        return slice(*concrete((value.start, value.stop, value.step)))
    return type(value)(map(concrete, value)) if type(value) in (list, tuple) else value


def elementwise(
    code: Code, dtype: np.dtype, *operands: Operand, p: Sequence[int] = (0,) * 4
) -> Any:
    """Add one elementwise node on operands that are broadcast together, and return its symbol."""
    trace = current_trace()
    shapes = {x.shape for x in operands if type(x) is Tensor}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else ()
    size = math.prod(shape)
    if not size:
        return from_values(trace, np.empty(shape, dtype))
    edges: list[int] = []
    for operand in operands:
        edges += broadcast(trace, operand, shape, size), size
    return result_at(trace, trace.add(code, size, edges, p), dtype, shape)
