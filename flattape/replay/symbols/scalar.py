"""Defines `Scalar`, the symbol for a number."""

import math
import operator
from collections.abc import Callable
from types import NotImplementedType
from typing import Any, final

import numpy as np

from flattape.eager.values.stand_in import Index
from flattape.eager.values.var import COMPARISONS
from flattape.replay.graph.graph import Number
from flattape.replay.graph.op_codes import CODES
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.symbols.forms import NUMBERS
from flattape.replay.symbols.symbol import OPERANDS, OPERATORS, UNARY, Symbol, apply
from flattape.replay.symbols.trace import NODE, Trace

_PYTHONS = frozenset({float, int, bool})
_EQUAL, _NOT_EQUAL, _SUBTRACT = CODES["equal"], CODES["not_equal"], CODES["subtract"]


@final
class Scalar(Symbol):
    """One word of a trace, which poses as the class that the plain call's number would have."""

    __slots__ = ("cls", "word")
    cls: type
    word: int
    shape = ()
    base = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.cls

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(self.cls)

    def words(self) -> np.ndarray:
        return np.array(self.word)

    def is_constant(self) -> bool:
        return False

    def peek(self) -> Number:
        return self.cls(self.owner.values(np.array([self.word])).item())

    def concrete(self) -> Number:
        value, trace = self.peek(), self.owner
        trace.decisions.append((traced_line(), value))
        if value != value:
            trace.require_zero(trace.scalar(_EQUAL, self.word, self.word))
        elif issubclass(self.cls, float):  # it loses its derivative, as if by `==`
            edges = self.word, 1, trace.number(float(value)), 1
            trace.require_zero(trace.add(_NOT_EQUAL, 1, edges, trace.marked()))
        else:
            trace.require_zero(trace.scalar(_NOT_EQUAL, self.word, trace.number(float(value))))
        return value

    def finite(self) -> "Scalar":
        """Guard against inf and NaN, where Python would have raised instead, and return `self`."""
        self.owner.require_zero(self.owner.scalar(_SUBTRACT, self.word, self.word))
        return self

    def as_class(self, cls: type) -> "Scalar":
        """Return the same word as a number of another class."""
        return scalar(self.owner, self.word, cls)

    def __bool__(self) -> bool:
        return bool(
            (self if self.cls in (bool, np.bool_) else apply(np.not_equal, self, 0)).concrete()
        )

    def __hash__(self) -> int:
        return hash(self._exactly())

    def item(self) -> "Scalar":
        return self.as_class(type(self.dtype.type(0).item()))

    tolist = item

    def is_integer(self) -> "Scalar":
        return (np.remainder(self, 1) == 0).item()

    def __floor__(self) -> int:
        return math.floor(apply(np.floor, self).concrete())

    def __ceil__(self) -> int:
        return math.ceil(apply(np.ceil, self).concrete())

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, digits: int | None = None) -> "Scalar | Number":
        return (
            round(apply(np.rint, self).concrete()) if digits is None else apply(round, self, digits)
        )

    def __getitem__(self, key: Index) -> "Symbol":
        return np.reshape(self, (1,)).reshape(())[key]

    __iter__ = None


def scalar(trace: Trace, word: int, cls: type) -> Any:
    """Return the symbol for a word, or a plain number of class `cls` if the word is a constant."""
    if word < NODE:
        return cls(trace.store.pool.item(word))
    symbol = Scalar()
    symbol.owner, symbol.word, symbol.cls = trace, word, cls
    return symbol


def _general(name: str, ufunc: np.ufunc, *operands: Any) -> "Symbol | Number | NotImplementedType":
    """Apply an operator to a scalar, with the result's class and the errors of the plain call."""
    classes = [operand.__class__ for operand in operands]
    if not OPERANDS.issuperset(classes):
        if name in ("eq", "ne") and not {type(None), str}.intersection(classes):
            raise Unreplayable("A traced value was compared with an object that is not a number.")
        return NotImplemented
    if classes[0] in (list, tuple) or classes[-1] in (list, tuple):
        is_repeat = name == "mul" and any(issubclass(cls, int | np.integer) for cls in classes)
        if is_repeat or _PYTHONS.intersection(classes):
            return NotImplemented
    if not _PYTHONS.issuperset(classes):
        return apply(ufunc, *operands)
    if name in COMPARISONS:
        return apply(ufunc, *operands).as_class(bool)
    if float not in classes:
        plain = [x.concrete() if type(x) is Scalar else x for x in operands]
        return getattr(operator, f"__{name}__")(*plain)
    result = apply(ufunc, *operands).as_class(float)
    return result.finite() if name in ("truediv", "pow", "mod", "floordiv") else result


def _operator(name: str, ufunc: np.ufunc, is_reflected: bool) -> Callable[[Scalar, object], object]:
    """Make the method for a binary operator. Arithmetic on floats stages its node inline."""

    def general(self: Scalar, other: object) -> object:
        return _general(name, ufunc, *((other, self) if is_reflected else (self, other)))

    code = CODES.get(ufunc.__name__, 0)
    # The result's type, by those of the operands, where one operation on floats is all it takes.
    usual: dict[type, dict[type, type]] = {cls: {} for cls in NUMBERS}
    usual[np.float64] = dict.fromkeys((float, int, np.float64), np.float64)
    usual[float][np.float64] = np.float64
    if name in ("add", "sub", "mul"):
        usual[float] |= {float: float, int: float}

    def method(self: Scalar, other: Any) -> object:
        trace, given = self.owner, type(other)
        cls = usual[self.cls].get(other.cls if given is Scalar else given)
        word = trace.next_word
        if cls is None or word > trace.flush_at:
            return general(self, other)
        theirs = other.word if given is Scalar else trace.numbers.get(other) or trace.number(other)
        trace.stage += (code, theirs, self.word) if is_reflected else (code, self.word, theirs)
        trace.next_word = word + NODE
        result = Scalar()
        result.owner, result.word, result.cls = trace, word, cls
        return result

    return method if name in ("add", "sub", "mul", "truediv", "pow") else general


def _unary(name: str, ufunc: np.ufunc) -> Callable[[Scalar], object]:
    def method(self: Scalar) -> object:
        if name != "invert" and self.cls in (float, np.float64):
            return scalar(self.owner, self.owner.scalar(CODES[ufunc.__name__], self.word), self.cls)
        return _general(name, ufunc, self)

    return method


for _name, _ufunc in (OPERATORS | COMPARISONS).items():
    setattr(Scalar, f"__{_name}__", _operator(_name, _ufunc, False))
    if _name in OPERATORS:
        setattr(Scalar, f"__r{_name}__", _operator(_name, _ufunc, True))
for _name, _ufunc in UNARY.items():
    setattr(Scalar, f"__{_name}__", _unary(_name, _ufunc))
