"""`Scalar`, the symbol for a number. It keeps the type that the plain call would have."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flattape.eager.values.var import COMPARISONS
from flattape.replay.graph.op_codes import CODES
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.symbols.forms import NUMBERS
from flattape.replay.symbols.symbol import OPERANDS, OPERATORS, UNARY, Symbol, apply
from flattape.replay.symbols.trace import NODE, Trace

_PYTHONS = frozenset({float, int, bool})
_EQUAL, _NOT_EQUAL, _SUBTRACT = CODES["equal"], CODES["not_equal"], CODES["subtract"]


class Scalar(Symbol):
    __slots__ = ("kind", "word")
    kind: type
    word: int
    shape = ()
    base = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(self.kind)

    def words(self) -> np.ndarray:
        return np.array(self.word)

    def is_constant(self) -> bool:
        return False

    def peek(self) -> Any:
        return self.kind(self.owner.values(np.array([self.word])).item())

    def concrete(self) -> Any:
        value, trace = self.peek(), self.owner
        trace.decisions.append((traced_line(), value))
        if value != value:
            trace.require_zero(trace.scalar(_EQUAL, self.word, self.word))
        else:
            trace.require_zero(trace.scalar(_NOT_EQUAL, self.word, trace.number(float(value))))
        return value

    def finite(self) -> "Scalar":
        """Itself, where Python would have raised rather than give inf or NaN."""
        self.owner.require_zero(self.owner.scalar(_SUBTRACT, self.word, self.word))
        return self

    def as_kind(self, kind: type) -> "Scalar":
        return scalar(self.owner, self.word, kind)

    def __bool__(self) -> bool:
        return bool(
            (self if self.kind in (bool, np.bool_) else apply(np.not_equal, self, 0)).concrete()
        )

    def __hash__(self) -> int:
        return hash(self._exactly())

    def item(self) -> "Scalar":
        return self.as_kind(type(self.dtype.type(0).item()))

    tolist = item

    def is_integer(self) -> Any:
        return (np.remainder(self, 1) == 0).item()

    def __floor__(self) -> int:
        return math.floor(apply(np.floor, self).concrete())

    def __ceil__(self) -> int:
        return math.ceil(apply(np.ceil, self).concrete())

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return (
            round(apply(np.rint, self).concrete()) if digits is None else apply(round, self, digits)
        )

    def __getitem__(self, key: Any) -> Any:
        return np.reshape(self, (1,)).reshape(())[key]

    __iter__ = None


def scalar(trace: Trace, word: int, kind: type) -> Any:
    """A constant comes as a plain number."""
    if word < NODE:
        return kind(trace.store.pool.item(word))
    symbol = Scalar()
    symbol.owner, symbol.word, symbol.kind = trace, word, kind
    return symbol


def _general(name: str, ufunc: np.ufunc, *operands: Any) -> Any:
    kinds = [operand.__class__ for operand in operands]
    if not OPERANDS.issuperset(kinds):
        if name in ("eq", "ne") and not {type(None), str}.intersection(kinds):
            raise Unreplayable("A traced value was compared with an object that is not a number.")
        return NotImplemented
    if kinds[0] in (list, tuple) or kinds[-1] in (list, tuple):
        is_repeat = name == "mul" and any(issubclass(kind, int | np.integer) for kind in kinds)
        if is_repeat or _PYTHONS.intersection(kinds):
            return NotImplemented
    if not _PYTHONS.issuperset(kinds):
        return apply(ufunc, *operands)
    if name in COMPARISONS:
        return apply(ufunc, *operands).as_kind(bool)
    if float not in kinds:
        plain = [x.concrete() if type(x) is Scalar else x for x in operands]
        return getattr(operator, f"__{name}__")(*plain)
    result = apply(ufunc, *operands).as_kind(float)
    return result.finite() if name in ("truediv", "pow", "mod", "floordiv") else result


def _operator(name: str, ufunc: np.ufunc, is_reflected: bool) -> Callable[[Scalar, Any], Any]:
    def general(self: Scalar, other: Any) -> Any:
        return _general(name, ufunc, *((other, self) if is_reflected else (self, other)))

    code = CODES.get(ufunc.__name__, 0)
    # The result's type, by those of the operands, where one operation on floats is all it takes.
    usual: dict[Any, dict[Any, Any]] = {kind: {} for kind in NUMBERS}
    usual[np.float64] = dict.fromkeys((float, int, np.float64), np.float64)
    usual[float][np.float64] = np.float64
    if name in ("add", "sub", "mul"):
        usual[float] |= {float: float, int: float}

    def method(self: Scalar, other: Any) -> Any:
        trace, given = self.owner, type(other)
        kind = usual[self.kind].get(other.kind if given is Scalar else given)
        word = trace.next_word
        if kind is None or word > trace.flush_at:
            return general(self, other)
        theirs = other.word if given is Scalar else trace.numbers.get(other) or trace.number(other)
        trace.stage += (code, theirs, self.word) if is_reflected else (code, self.word, theirs)
        trace.next_word = word + NODE
        result = Scalar()
        result.owner, result.word, result.kind = trace, word, kind
        return result

    return method if name in ("add", "sub", "mul", "truediv", "pow") else general


def _unary(name: str, ufunc: np.ufunc) -> Callable[[Scalar], Any]:
    def method(self: Scalar) -> Any:
        if name != "invert" and self.kind in (float, np.float64):
            return scalar(
                self.owner, self.owner.scalar(CODES[ufunc.__name__], self.word), self.kind
            )
        return _general(name, ufunc, self)

    return method


for _name, _ufunc in (OPERATORS | COMPARISONS).items():
    setattr(Scalar, f"__{_name}__", _operator(_name, _ufunc, False))
    if _name in OPERATORS:
        setattr(Scalar, f"__r{_name}__", _operator(_name, _ufunc, True))
for _name, _ufunc in UNARY.items():
    setattr(Scalar, f"__{_name}__", _unary(_name, _ufunc))
