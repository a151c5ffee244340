"""Defines `Var`, the traced scalar, whose operators are printed from the op table as inline code.

A `Var` keeps its value as the plain call would have it, a `float` or an `np.float64`, so that
division by zero, overflow and comparisons behave the same.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Number
from sys import _getframe
from typing import Any, NoReturn, final

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.noticing import (
    FINE_DIGITS,
    SIGN_OPERANDS,
    for_text,
    log_sign,
    note_bounds,
    note_row,
    note_scalars,
)
from flattape.eager.values.stand_in import Index, Order, Real, RealScalar
from flattape.eager.values.traced import LABELLED, Traced, has_labels
from flattape.native.calls.intercept import TYPEOF, class_for_numba
from flattape.ops.op import SMALLEST_NORMAL, Op, is_trivial
from flattape.ops.python_printer import FLOAT_NAMES, float_source, numpy_partials
from flattape.ops.table import BY_NAME
from flattape.tape.recording import STAGE_WIDTH, Recording
from flattape.tape.ties import TieType
from flattape.tape.words import from_bits, to_bits


@final
class Var(Traced):
    """A traced float64: a value and the node that holds it."""

    __slots__ = ("node", "primal")
    node: int
    # Under nesting, possibly a Var of an outer recording. It is not called `value`, because code
    # that unwraps quantities by that name would silently drop the derivative.
    primal: "float | Var"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        cls = self.primal.__class__
        return class_for_numba(cls) if _getframe(1).f_code is TYPEOF else cls

    @property
    def word(self) -> float:
        """Return the handle of the node."""
        return from_bits(self.recording.tag + self.node)

    def plain(self) -> float:
        if not self.recording.flush_at:
            self.recording.check_live()
        return self.primal.plain() if type(self.primal) is Var else self.primal

    def is_active(self) -> bool:
        return True

    def copy(self, order: Order = "C") -> "Var":
        return self

    def item(self, *index: int | tuple[int, ...]) -> "Var":
        """Return a `Var` for the same node that stands for a Python float."""
        primal = self.primal
        primal = primal.item() if type(primal) is Var else float(primal)
        return make_var(self.recording, self.node, primal)

    tolist = item
    base = None

    def is_integer(self) -> bool:
        if is_whole := self.plain().is_integer():
            note_scalars(TieType.EQUALITY, self, 0.0, 0)
        return is_whole

    def __floor__(self) -> int:
        return self._whole(BY_NAME["floor"], math.floor(self.plain()))

    def __ceil__(self) -> int:
        return self._whole(BY_NAME["ceil"], math.ceil(self.plain()))

    def __trunc__(self) -> int:
        return self.__floor__() if self.plain() >= 0 else self.__ceil__()

    __int__ = __trunc__

    def _whole(self, op: Op, rounded: int) -> int:
        if rounded == self.plain():
            note_row(op, (self,), rounded)
        return rounded

    def __round__(self, digits: int | None = None) -> float:
        return round(for_text(self) if (digits or 0) >= FINE_DIGITS else self.plain(), digits)

    def __hash__(self) -> NoReturn:
        self.lose(
            "A traced value cannot be a key: equal values may have different derivatives.",
            "Do not cache on it, or keep it in a set or as the key of a dict.",
        )

    def __getitem__(self, key: Index) -> Real:
        """Take the keys that a NumPy scalar takes: `[()]`, `[...]` and `[None]`."""
        return dispatch(np.reshape, (self, (1,)), {}).reshape(())[key]

    __iter__ = None

    def __repr__(self) -> str:
        number = self.primal
        while type(number) is Var:
            number = number.primal
        return f"Var({float(number)!r}{'' if self.recording.flush_at else ', tape ended'})"


def make_var(recording: Recording, node: int, value: float | Var) -> Var:
    var = Var()
    var.recording, var.node, var.primal = recording, node, value
    return var


def scalar_from_word(recording: Recording | None, word: float) -> Var | np.float64:
    """Return the `Var` that a word of `recording` stands for at any level, or the plain number."""
    if word != word:
        bits = to_bits(word)
        while recording is not None:
            node = bits - recording.tag
            if 0 < node < recording.n_nodes:
                return var_at(recording, node)
            recording = recording.outer
    return np.float64(word)


def var_at(recording: Recording, node: int) -> Var:
    """Return a `Var` for an existing node, whether it is staged or flushed."""
    staged = node - recording.n_flushed
    if staged >= 0:
        value = recording.stage[STAGE_WIDTH * staged]
        return make_var(recording, node, np.float64(value) if type(value) is float else value)
    value = recording.storage.values[node]
    if recording.outer is not None:
        value = scalar_from_word(recording.outer, value)
    return make_var(recording, node, value)


def stage_node(
    recording: Recording,
    value: Any,
    edges: Sequence[tuple[int, Real]],
    op: Op | None = None,
    operands: Sequence[Real] = (),
) -> Var:
    """Append a node with one or two edges. The printed methods do the same, inline."""
    entry = (value, *edges[0], *(edges[1] if len(edges) == 2 else (0, 0.0)))
    if recording.n_nodes >= recording.flush_at:
        recording.flush_before(entry, op, operands)
    var = make_var(recording, recording.n_nodes, value)
    recording.n_nodes += 1
    recording.stage += entry
    return var


_METHOD = """
def method(self{parameter}):
    recording = self.recording
    {mine} = self.primal
{branches}
    if recording.n_nodes >= recording.flush_at:
        recording.flush_before(entry, op, ({operands},))
    result = Var()
    result.recording = recording
    result.primal = out
    result.node = node = recording.n_nodes
    recording.n_nodes = node + 1
    recording.stage += entry
    {noticing}
    return result
"""
_UNARY = """\
    if {usable}:
{alone}
    else:
        return general(self)"""
_BINARY = """\
    cls = type(other)
    if cls is Var and other.recording is recording and {usable}:
        {theirs} = other.primal
{both}
    elif (cls is float or cls is int or cls is float64) and {usable}:
        {theirs} = other
{alone}
    else:
        return general({operands})"""


def _branch(op: Op, value: str, owners: dict[str, str], given: str) -> str:
    """Print the lines that set `out` and `entry`. `owners` names each active operand's `Var`.

    `given` lists the operands as the method got them.
    """
    trees = dict(zip(op.operands, op.trees, strict=True))
    edges = {name: tree for name in owners if (tree := trees[name]) is not None}
    lines = [f"out = {value}"]
    if op.name == "divide" and "y" in owners:  # the user's code may catch the error
        lines.insert(0, f"if not y: note_scalars(BOUND, {owners['y']}, 0.0, 1)")
    if not edges:
        lines += ["recording.check_live()", _noticing(op, given, "out"), "return out"]
    partials = [float_source(tree) for tree in edges.values()]
    result = "out"
    if not all(map(is_trivial, edges.values())):
        # Python's floats are faster than NumPy's and never warn; they raise instead.
        inputs, names, result = [*op.operands, "out"], [f"d{name}" for name in edges], "value"
        lines += ["value = out", "if type(out) is complex:", "    not_real(self)"]
        lines += [f"{name} = float({name})" for name in inputs]
        lines += ["try:", *(f"    {n} = {p}" for n, p in zip(names, partials, strict=True))]
        lines += ["except (ArithmeticError, ValueError):", f"    note_bounds(({given},))"]
        lines += [f"    d{n} = careful({op.operands.index(n)}, {', '.join(inputs)})" for n in edges]
        for i, (_, below) in op.quotients.items():
            if (n := op.operands[i]) in edges:  # the general path splits what has left the range
                has_left = f"not {SMALLEST_NORMAL} <= abs(d{n}) < inf and (d{n} or out) and {below}"
                lines += [f"if {has_left}:", f"    return silently({given})"]
        lines += ["out = value"]
        partials = names
    pairs = [
        f"{owners[name]}.node, {partial}" for name, partial in zip(edges, partials, strict=True)
    ]
    lines.append(f"entry = ({', '.join([result, *pairs, '0, 0.0'][:3])})")
    return "\n".join(" " * 8 + line for line in lines)


def _noticing(op: Op, given: str, result: str) -> str:
    lines = [f"log_sign(({given},)[{SIGN_OPERANDS[op.name]}])"] if op.name in SIGN_OPERANDS else []
    lines += [f"({op.ties_if}) and note_row(op, ({given},), {result})"] if op.ties_if else []
    return "; ".join(lines)


def not_real(var: Var) -> NoReturn:
    var.lack_rule("a power with a complex result", "Keep the base of a fractional power positive.")


def _print_method(
    op: Op, value: str, general: Callable[..., object], reflected: bool = False
) -> Callable[..., Any]:
    """Compile `op` as a method with `self` for x, or for y if `reflected`.

    `value` is the source of the result. Unusual operands go to `general`.
    """
    mine, theirs = ("y", "x") if reflected else ("x", "y")
    # Bare names and constants work for the values of an outer level too.
    usable = "True" if all(map(is_trivial, op.trees)) else "recording.outer is None"
    binary = len(op.operands) == 2
    given = ("other, self" if reflected else "self, other") if binary else "self"
    branches = (_BINARY if binary else _UNARY).format(
        usable=usable,
        theirs=theirs,
        alone=_branch(op, value, {mine: "self"}, given),
        both=binary and _branch(op, value, {mine: "self", theirs: "other"}, given),
        operands=given,
    )

    def careful(which: int, *inputs: float) -> float:
        with np.errstate(all="ignore"):
            return float(numpy_partials(op)[which](*inputs))  # type: ignore[misc]

    names: dict[str, Any] = dict(
        FLOAT_NAMES, __name__=__name__, Var=Var, float64=np.float64, numpy=op.numpy
    )
    names.update(op=op, general=general, careful=careful, not_real=not_real)
    names.update(note_scalars=note_scalars, BOUND=TieType.BOUND)
    names.update(note_row=note_row, note_bounds=note_bounds, log_sign=log_sign)
    names["silently"] = np.errstate(all="ignore")(general)  # the value has given its warnings
    source = _METHOD.format(
        parameter=", other" * binary,
        mine=mine,
        branches=branches,
        operands=", ".join(op.operands),
        noticing=_noticing(op, given, "result"),
    )
    exec(compile(source, f"<flattape {op.name}>", "exec"), names)
    return names["method"]


_OPERATORS = {
    "add": ("add", "x + y"),
    "sub": ("subtract", "x - y"),
    "mul": ("multiply", "x * y"),
    "truediv": ("divide", "x / y"),
    "pow": ("power", "x ** y"),
    "mod": ("remainder", "x % y"),
    "floordiv": ("floor_divide", "x // y"),
    "neg": ("negative", "-x"),
    "pos": ("positive", "+x"),
    "abs": ("absolute", "abs(x)"),
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
OPERATOR_UFUNCS = {name: BY_NAME[row].numpy for name, (row, _) in _OPERATORS.items()}


def through_ufunc(ufunc: Callable[..., object]) -> Callable[..., object]:
    """Return an operator that calls `ufunc`, or defers to the other operand where ndarray would."""

    def call(*operands: object) -> object:
        for operand in operands:
            if type(operand) not in usual_operands:
                if takes_over_operators(operand):
                    return NotImplemented
                if has_labels(operand):
                    return dispatch(LABELLED, (ufunc, *operands), {})
        return dispatch(ufunc, operands, {})

    return call


usual_operands: set[type] = {Var, float, int, np.float64, np.ndarray}


def takes_over_operators(operand: Any) -> bool:
    """Say whether an ndarray's operators would leave the work to those of `operand`."""
    if hasattr(type(operand), "__array_ufunc__"):
        return operand.__array_ufunc__ is None
    return getattr(operand, "__array_priority__", 0) > 0


def _var_operator(op: Op) -> Callable[..., object]:
    """Return the slow path of the operator of `Var` that computes `op`."""
    with_arrays = through_ufunc(op.numpy)

    def call(*operands: object) -> object:
        if all(type(x) in (Var, float, int, bool) for x in operands):
            return dispatch(op.python, operands, {})  # type: ignore[arg-type]  # an operator has one
        for x in operands:
            if not (hasattr(x, "__array__") or isinstance(x, Number | list | tuple | range)):
                return NotImplemented  # it may have an operator for numbers
        return with_arrays(*operands)

    return call


@cache
def python_rule(
    op: Op, function: Callable[..., float], general: Callable[..., object]
) -> Callable[..., RealScalar]:
    """Return the fast path of a call to one of `math`'s functions with a `Var` first."""
    method = _print_method(op, f"python({', '.join(op.operands)})", general)
    method.__globals__["python"] = function
    return method


@cache
def scalar_rule(
    op: Op, general: Callable[[Op, Sequence[ArrayLike]], Real], reflected: bool
) -> Callable[..., Real]:
    """Return the fast path of a NumPy call on scalars, which gives NumPy's value and type."""
    symbol = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}.get(op.name)
    value = f"float64(x) {symbol} y" if symbol else f"numpy({', '.join(op.operands)})"
    return _print_method(op, value, lambda *operands: general(op, operands), reflected)


_EXACT = 1 << 53


def _comparison(name: str) -> Callable[[Var, object], object]:
    compare, general = getattr(operator, name), through_ufunc(COMPARISONS[name])
    side = compare(1, 0) - compare(0, 1)  # the sign of the margins for which it is true

    def method(self: Var, other: Any) -> object:
        cls, recording, a = type(other), self.recording, self.primal
        if not recording.flush_at:
            return NotImplemented if other is None or cls is str else general(self, other)
        if cls is float or cls is np.float64 or (cls is int and -_EXACT < other < _EXACT):
            b, node = other, 0
        elif cls is Var and other.recording is recording:
            b, node = other.primal, other.node
        elif cls is int:
            return compare(a, other)
        else:
            return NotImplemented if other is None or cls is str else general(self, other)
        outcome = compare(a, b)
        if recording.outer is not None:
            a, b = self.plain(), b.plain() if type(b) is Var else b
        site = recording.margins[key := _getframe(1).f_lasti]
        site.count += 1
        if abs((a := float(a)) - (b := float(b))) <= site.bound:
            recording.margins.compare(key, self.node, node, a, b, side if outcome else -side)
        return outcome

    return method


for _name, (_row, _value) in _OPERATORS.items():
    _op, _general = BY_NAME[_row], _var_operator(BY_NAME[_row])
    setattr(Var, f"__{_name}__", _print_method(_op, _value, _general))
    if len(_op.operands) == 2:
        setattr(Var, f"__r{_name}__", _print_method(_op, _value, _general, reflected=True))
for _name in COMPARISONS:
    setattr(Var, f"__{_name}__", _comparison(_name))
