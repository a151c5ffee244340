"""Runs the functions whose results have no derivative, and refuses those that have no rule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flattape.eager.rules.refusals import REFUSED
from flattape.eager.rules.ties import (
    SIDES,
    log_signs,
    note_closeness,
    note_comparison,
    note_entries,
    note_order,
    note_zeros,
)
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    as_real,
    deliver,
    hides_traced,
    holds_traced,
    innermost,
    plain,
    shape_of,
    traced_within,
    words_of,
)
from flattape.eager.values.stand_in import Real
from flattape.eager.values.traced import Traced
from flattape.errors import NoRuleError, describe
from flattape.tape.recording import refused
from flattape.tape.ties import TieType

_OF_VALUES = (
    "all allclose any argmax argmin argpartition argsort argwhere array_equal array_equiv "
    "array2string array_repr array_str count_nonzero digitize equal flatnonzero greater "
    "greater_equal isclose iscomplex isfinite isin isinf isnan isneginf isposinf isreal less "
    "less_equal lexsort logical_and logical_not logical_or logical_xor nanargmax nanargmin nonzero "
    "not_equal searchsorted signbit min_scalar_type einsum_path"
)
_OF_SHAPE_AND_TYPE = (
    "can_cast common_type diag_indices_from iscomplexobj isrealobj ndim result_type shape size "
    "tril_indices_from triu_indices_from"
)


def _of_values(function: Callable[..., object], *args: object, **kwargs: Any) -> Any:
    """Call `function` on the plain values of its arguments."""
    if holds_traced(kwargs.get("out")) and "where" not in kwargs:
        out = kwargs.pop("out")
        return deliver(_of_values(function, *args, **kwargs), out)
    for target in traced_within([kwargs.get("out")]):
        target.lack_rule(
            f"the out argument of {_public_path_of(function)}", "Assign the result instead."
        )
    innermost(traced_within(args))  # values of unrelated tapes must not meet here either
    values, options = plain(args), {name: plain(value) for name, value in kwargs.items()}
    result = function(*values, **options)
    if function in SIDES and _are_real(values[:2]) and "where" not in kwargs:
        a, b = map(as_real, args[:2])
        x, y = values[:2] if a is args[0] and b is args[1] else plain((a, b))
        note_comparison(SIDES[function], a, b, x, y, np.asarray(result))
    elif function in _NOTICING and args and _are_real(values[:1]):
        _NOTICING[function](result, as_real(args[0]), *args[1:], **kwargs)
    return result


def _are_real(values: Sequence[object]) -> bool:
    return all(type(x) is float or np.asarray(x).dtype.kind in "biuf" for x in values)


def _if_close(
    result: np.ndarray,
    a: Real,
    b: Any = None,
    rtol: Any = 1e-5,
    atol: Any = 1e-8,
    *_: object,
    **__: object,
) -> None:
    if np.any(result) and _are_real([plain(b)]):
        b = as_real(b)
        is_close = np.broadcast_to(result, np.broadcast_shapes(shape_of(a), shape_of(b)))
        note_closeness(a, b, is_close, plain(atol) + plain(rtol) * np.abs(plain(b)))


def _if_ordered(
    only: int | None, default: int | None, result: object, a: Real, *args: Any, **kwargs: Any
) -> None:
    if isinstance(a, Traced):
        note_order(TieType.BRANCH, a, args[0] if args else kwargs.get("axis", default), only)


# By function: what notes its ties, given the result and the arguments.
_NOTICING: dict[Callable[..., object], Callable[..., None]] = {
    **dict.fromkeys((np.isclose, np.allclose), _if_close),
    **dict.fromkeys(
        (np.array_equal, np.array_equiv),
        lambda result, a, b=None, *_, **__: _if_close(result, a, b, 0.0, 0.0),
    ),
    **dict.fromkeys(
        (np.all, np.any, np.argwhere, np.count_nonzero, np.flatnonzero, np.nonzero, np.logical_not),
        lambda result, a, *_, **__: note_zeros(a),
    ),
    np.signbit: lambda result, a, *_, **__: log_signs(a),
    np.isin: lambda result, a, *_, invert=False, **__: note_entries(
        TieType.EQUALITY, np.asarray(result != invert), a
    ),
    np.argmax: partial(_if_ordered, 1, None),
    np.argmin: partial(_if_ordered, -1, None),
    np.argsort: partial(_if_ordered, None, -1),
}


def _of_shape_and_type(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Call `function` with an array of zeros for each traced argument."""

    def as_zeros(x: object) -> object:
        return np.broadcast_to(0.0, shape_of(x)) if isinstance(x, Traced) else x

    return function(*map(as_zeros, args), **{name: as_zeros(x) for name, x in kwargs.items()})


for _names, _rule in ((_OF_VALUES, _of_values), (_OF_SHAPE_AND_TYPE, _of_shape_and_type)):
    for _name in _names.split():
        _function = getattr(np, _name)
        rule(_function)(partial(_rule, _function))
        if type(_function) is np.ufunc:
            for _method in ("accumulate", "outer", "reduce", "reduceat"):
                rule((_function, _method))(partial(_rule, getattr(_function, _method)))


rule(np.linalg.matrix_rank)(partial(_of_values, np.linalg.matrix_rank))


def _of_memory(function: Callable[..., bool], *args: object, **kwargs: object) -> bool:
    return function(*map(words_of, args), **kwargs)


for _function in (np.shares_memory, np.may_share_memory):
    rule(_function)(partial(_of_memory, _function))


def without_rule(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Refuse a function that has no rule, or run it on read-only values if nothing is active."""
    found = list(traced_within([args, list(kwargs.values())]))
    if not found and hides_traced([args, kwargs]):  # NumPy saw it in an unusual sequence
        cause = f"A traced value reached {_public_path_of(function)}, which has no derivative rule."
        raise refused(NoRuleError(describe(cause, "Pass traced values in lists or arrays.")))
    for traced in found:
        if traced.is_active() or getattr(function, "__name__", "") == "at":
            traced.lack_rule(_public_path_of(function), REFUSED.get(function, ""))
    return function(*_read_only(args), **{name: _read_only(x) for name, x in kwargs.items()})


def _read_only(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read_only, value))
    return np.asarray(value) if isinstance(value, Traced) else value


def _public_path_of(function: Callable[..., object]) -> str:
    owner = getattr(function, "__self__", None)
    if type(owner) is np.ufunc:
        return f"{_public_path_of(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None)
    return f"{module}.{function.__name__}" if module else function.__name__
