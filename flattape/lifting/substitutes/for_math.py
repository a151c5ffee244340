"""Stands in for `math` and `statistics`, whose own functions still give the values and errors."""

import math
import operator
import statistics
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from flattape.eager.rules.elementwise import apply
from flattape.eager.rules.ties import note_closeness
from flattape.eager.values.operands import as_real, plain, with_value
from flattape.eager.values.stand_in import RealScalar
from flattape.eager.values.var import Var, python_rule
from flattape.lifting.bytecode.tables import PASSIVE, SHORTCUTS, Arguments, Callee
from flattape.lifting.hooks.calls import BY_CALLABLE, always, lifted
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.items import iterable
from flattape.lifting.hooks.operators import unary
from flattape.lifting.substitutes.for_builtins import as_float
from flattape.ops.op import Op
from flattape.ops.table import BY_FUNCTION, BY_NAME

Derivation = Callable[..., Any]  # computes a function with traced operations, perhaps less exactly
_PASSIVE = PASSIVE.types
__tracebackhide__ = True


def _number(value: object) -> object:
    """Convert an argument as `math` would, but keep it traced. Leave the rest for it to reject."""
    is_ready = type(value) in _PASSIVE or not hasattr(value, "__float__")
    return value if is_ready else as_float(value) if _may_be_traced(value) else value


def _may_be_traced(value: object) -> bool:
    return type(value).__module__ not in ("fractions", "decimal")


def _derived(function: Callee, derivation: Derivation, *args: object) -> object:
    """Return the value of `function`, with the derivatives of `derivation`."""
    exact = function(*plain(args))
    with np.errstate(all="ignore"):
        result = derivation(*args)
    if type(exact) is tuple:
        return with_value(result, exact[0]), exact[1]
    return with_value(result, exact)


def _of_numbers(
    function: Callee, derivation: Derivation | None, *args: object, **kwargs: object
) -> object:
    numbers = [_number(argument) for argument in args]
    if derivation is None or Var not in map(type, numbers):
        result = function(*plain(numbers), **{name: plain(x) for name, x in kwargs.items()})
        if function is math.isclose and result and Var in map(type, numbers):
            a, b = map(as_real, numbers)
            relative = plain(kwargs.get("rel_tol", 1e-9)) * max(map(abs, plain(numbers)))
            note_closeness(a, b, np.array(True), max(relative, plain(kwargs.get("abs_tol", 0.0))))
        return result
    return _derived(function, derivation, *numbers)


def _register(function: Callee, derivation: Derivation | None, row: Op | None = None) -> None:
    """Register a function of `math`. With no `derivation`, it is constant between jumps."""
    general = partial(_of_numbers, function, derivation)

    def choose(function: Callee, args: Arguments) -> Callee:
        if row and len(args) == len(row.operands) and type(args[0]) is Var:
            return general if args[0].recording.outer else python_rule(row, function, general)
        return function if _PASSIVE.issuperset(map(type, args)) else general

    BY_CALLABLE[function] = choose


def _log(x: Var | float, *base: Var | float) -> RealScalar:
    logs: list[Any] = [np.log(x) if type(x) is Var else math.log(x) for x in (x, *base)]
    return np.divide(*logs) if base else logs[0]


_DERIVATIONS: dict[str, Derivation] = {
    "log": _log,
    "hypot": lambda *sides: reduce(np.hypot, sides, 0.0),
    "modf": partial(apply, BY_NAME["fraction"]),
    "frexp": partial(apply, BY_NAME["mantissa"]),
    "fma": lambda x, y, z: x * y + z,
    "fmax": np.fmax,
    "fmin": np.fmin,
}
_STEPS = "isclose isfinite isinf isnan isnormal issubnormal signbit ulp"

for _name, _function in vars(math).items():
    if not callable(_function) or _name.startswith("_"):
        continue
    if _name != "pow":  # that name usually means the built-in one
        SHORTCUTS[_name] = _function, PASSIVE
    _row = BY_FUNCTION.get(_function)
    if _name in ("ceil", "floor", "trunc"):
        always(_function)(unary(f"__{_name}__", _function))
    elif _name in _STEPS.split():
        _register(_function, None)
    elif _name in _DERIVATIONS or _row:
        _register(_function, _DERIVATIONS.get(_name) or partial(apply, _row), _row)  # type: ignore[arg-type]


def _of_sequences(function: Callee, derivation: Derivation, *sequences: Iterable[object]) -> object:
    lists = [[_number(item) for item in iterable(sequence)] for sequence in sequences]
    if not any(Var in map(type, items) for items in lists):
        return function(*lists)
    return _derived(function, lambda *lists: derivation(*map(as_real, lists)), *lists)


always(math.fsum)(partial(_of_sequences, math.fsum, np.sum))
always(math.dist)(partial(_of_sequences, math.dist, lambda p, q: np.hypot.reduce(p - q, initial=0)))
if hasattr(math, "sumprod"):
    always(math.sumprod)(partial(_of_sequences, math.sumprod, np.dot))
always(math.prod)(lambda items, /, *, start=1: reduce(lifted(operator.mul), iterable(items), start))

# These work in exact fractions, which a traced value cannot give.
_STATISTICS: dict[Callee, Derivation] = {
    statistics.mean: np.mean,
    statistics.pvariance: np.var,
    statistics.pstdev: np.std,
    statistics.variance: partial(np.var, ddof=1),
    statistics.stdev: partial(np.std, ddof=1),
}


def _for_statistic(function: Callee, args: Arguments) -> Callee:
    if len(args) != 1:
        return handle_checked(function, args)
    return lambda data: _of_sequences(function, _STATISTICS[function], data)


BY_CALLABLE.enter(_STATISTICS, _for_statistic)
