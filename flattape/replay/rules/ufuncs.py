"""Traces elementwise operations on float64, truths and exact int64, and declines the rest."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.ops.table import OPS
from flattape.replay.graph.op_codes import CODES, Code
from flattape.replay.graph.tie_sites import Mark
from flattape.replay.symbols.forms import EXACT, FLOAT64
from flattape.replay.symbols.operands import (
    Operand,
    RuleResult,
    as_operand,
    as_tensor,
    current_trace,
    elementwise,
    run_of,
)
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Function, rule
from flattape.replay.symbols.tensor import Tensor, from_run, laid_out_like
from flattape_kernels.cpu.replay import graph as g

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_ON_INTEGERS = {np.add, np.subtract, np.multiply, np.negative, np.maximum, np.minimum, np.absolute}
_POWERS = {2: "square", 0.5: "sqrt"}
_ON_TRUTHS: dict[np.ufunc, Code] = {
    **dict.fromkeys((np.logical_and, np.bitwise_and, np.multiply, np.minimum), g.MINIMUM),
    **dict.fromkeys((np.logical_or, np.bitwise_or, np.add, np.maximum), g.MAXIMUM),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor), g.NOT_EQUAL),
}


@cache
def _loop_types(ufunc: np.ufunc, given: tuple[np.dtype | type, ...]) -> tuple[np.dtype, ...]:
    return ufunc.resolve_dtypes((*given, None))


def loop_types(ufunc: np.ufunc, operands: Iterable[Any]) -> tuple[np.dtype, ...]:
    """Return the dtypes of the operands and the result in the ufunc's loop, with NumPy's errors."""
    given = []
    for operand in operands:
        cls = operand.__class__
        given.append(cls if cls in (float, int) else BOOL if cls is bool else operand.dtype)
    return _loop_types(ufunc, tuple(given))


def in_layout_of(operands: Sequence[object], result: Any) -> Any:
    """Give a result the memory layout that a ufunc would choose for these operands."""
    arrays = [x for x in operands if type(x) is Tensor and len(x.shape) > 1]
    if all(x.is_in_c_order() for x in arrays) or 0 in result.shape:
        return result
    template = np.nditer([None, *(x.words() for x in operands if type(x) is Tensor)]).operands[0]
    return laid_out_like(template, result)


def _arithmetic(ufunc: np.ufunc, code: int, *operands: Any, **options: object) -> RuleResult:
    """Trace a ufunc as the node `code`. An integer result is guarded to stay exact as a float."""
    if options:
        return NotImplemented
    first, last = operands[0], operands[-1]
    if type(first) is type(last) is Tensor and first.shape == last.shape and len(operands) < 3:
        x, y, size = first.run(), last.run(), first.size
        if first.dtype is last.dtype is FLOAT64 and x and y and first.shape and size and code:
            edges = (x, size, y, size)[: 2 * len(operands)]  # the usual case, with little Python
            return from_run(first.owner, first.owner.add(code, size, edges), FLOAT64, first.shape)
    operands = tuple(map(as_operand, operands))
    types = set(loop_types(ufunc, operands))
    if types == {FLOAT64}:
        if ufunc is np.power and type(operands[1]) in (int, float) and operands[1] in _POWERS:
            code, operands = CODES[_POWERS[operands[1]]], operands[:1]  # as NumPy does
        return in_layout_of(operands, elementwise(code, FLOAT64, *operands))
    if types == {BOOL} and ufunc in _ON_TRUTHS:
        return in_layout_of(operands, elementwise(_ON_TRUTHS[ufunc], BOOL, *operands))
    if types != {INT64} or ufunc not in _ON_INTEGERS:
        return NotImplemented
    result = elementwise(code, INT64, *operands)
    if code == g.MULTIPLY or code == g.NEGATIVE:
        result = elementwise(g.ADD, INT64, result, 0)  # an integer's zero has no sign
    require_none(elementwise(g.LESS_EQUAL, BOOL, EXACT, elementwise(g.ABSOLUTE, INT64, result)))
    return in_layout_of(operands, result)


def require_none(truths: Tensor | Scalar | np.bool_) -> None:
    """Add a guard that all of `truths` are false."""
    trace = current_trace()
    if truths.size:
        trace.require_zero(*run_of(trace, truths))


def _comparison(
    ufunc: np.ufunc, code: Code, is_swapped: bool, x: ArrayLike, y: ArrayLike, **options: object
) -> RuleResult:
    operands = as_operand(x), as_operand(y)
    if options or loop_types(ufunc, operands)[0] in (np.float32, np.float16):
        return NotImplemented
    return in_layout_of(operands, compared(code, *operands[:: -1 if is_swapped else 1]))


def compared(code: Code, x: Operand, y: Operand) -> Any:
    """Add a comparison that is marked as the user's, so that a derivative tests it for ties."""
    return elementwise(code, BOOL, x, y, p=current_trace().marked())


def truth(value: ArrayLike) -> Operand:
    """Convert a value to truths, as `value != 0` does."""
    value = as_operand(value)
    is_truth = value.__class__ is bool or getattr(value, "dtype", None) == BOOL
    return value if is_truth else compared(g.NOT_EQUAL, value, 0)


def _logical(ufunc: np.ufunc, x: ArrayLike, y: ArrayLike, **options: object) -> RuleResult:
    return _arithmetic(ufunc, 0, truth(x), truth(y), **options)


def _outer(ufunc: np.ufunc, x: ArrayLike, y: ArrayLike, **options: object) -> RuleResult:
    x, y = as_tensor(x), as_tensor(y)
    return NotImplemented if options else ufunc(x.reshape(x.shape + (1,) * y.ndim), y)


_ufunc: np.ufunc
for _op in OPS:
    for _function in _op.functions:
        if type(_function) is np.ufunc and _function.nout == 1 and _function is not np.ldexp:
            rule(_function)(partial(_arithmetic, _function, CODES[_op.name]))
            rule(_function.outer)(partial(_outer, _function))
for _ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
    rule(_ufunc)(partial(_arithmetic, _ufunc, 0))
for _ufunc in (np.logical_and, np.logical_or, np.logical_xor):
    rule(_ufunc)(partial(_logical, _ufunc))
for _ufunc, _code in {np.less: g.LESS, np.less_equal: g.LESS_EQUAL, np.equal: g.EQUAL}.items():
    rule(_ufunc)(partial(_comparison, _ufunc, _code, False))
rule(np.not_equal)(partial(_comparison, np.not_equal, g.NOT_EQUAL, False))
rule(np.greater)(partial(_comparison, np.greater, g.LESS, True))
rule(np.greater_equal)(partial(_comparison, np.greater_equal, g.LESS_EQUAL, True))


def _of_one(formula: Callable[[Any], object]) -> Function:
    """Make the rule for a ufunc of one operand from a formula in other ufuncs."""
    return lambda x, **options: NotImplemented if options else formula(as_operand(x))


def _without_ties(formula: Callable[[Any], object], x: Operand) -> object:
    with current_trace().marking(Mark.NONE):
        return formula(x)


rule(np.logical_not)(_of_one(lambda x: np.equal(x, 0)))
rule(np.invert)(_of_one(lambda x: np.equal(x, 0) if x.dtype == BOOL else NotImplemented))
rule(np.isnan)(_of_one(partial(_without_ties, lambda x: np.not_equal(x, x))))
rule(np.isinf)(_of_one(partial(_without_ties, lambda x: np.equal(np.absolute(x), np.inf))))
rule(np.isfinite)(_of_one(partial(_without_ties, lambda x: np.less(np.absolute(x), np.inf))))


@rule(np.where)
def where(condition: ArrayLike, *choices: ArrayLike) -> RuleResult:
    if len(choices) != 2:
        return NotImplemented
    operands = truth(condition), *map(as_operand, choices)
    samples = [x.dtype if type(x) is Tensor else x.__class__(0) for x in operands[1:]]
    dtype = np.result_type(*samples)
    if dtype not in (FLOAT64, INT64, BOOL):
        return NotImplemented
    result = elementwise(g.SELECT, dtype, *operands)
    return in_layout_of(operands, result) if type(result) is Tensor else result[...]


def stopped(value: Tensor | Scalar) -> Tensor | Scalar:
    """Return a symbol with the same value, and no derivative."""
    result = elementwise(g.STOP, value.dtype, value)
    if type(value) is Tensor:
        return in_layout_of([value], result if value.shape else result[...])
    return result.as_class(value.cls)
