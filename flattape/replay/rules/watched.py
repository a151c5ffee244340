"""Keeps in view the comparisons that NumPy makes within opaque steps whose results are not floats.

No tape sees those steps, so a derivative could not otherwise notice their ties.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flattape.replay.graph.tie_sites import Mark
from flattape.replay.rules.opaque_calls import call_opaque
from flattape.replay.rules.ufuncs import stopped, truth
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import as_tensor, current_trace, run_of, symbols_in
from flattape.replay.symbols.symbol import Function, rule

# From a function's result and arguments to the outcomes of the comparisons that it has made.
_Compare = Callable[..., list[Any]]


def _watched(function: Function, compare: _Compare, /, *args: Any, **kwargs: object) -> object:
    """Trace `function` as an opaque step, and have the trace watch its comparisons."""
    result, trace = call_opaque(function, args, kwargs), current_trace()
    if any(x.dtype == FLOAT64 for x in symbols_in(args[:2])) and (a := as_tensor(args[0])).size:
        for outcomes in compare(result, a, *args[1:], **kwargs):
            trace.watch(run_of(trace, outcomes)[0])
    return result


def _neighbours(order: Any, a: Any, axis: int | None = -1, *_: Any, **__: Any) -> list[Any]:
    a, axis = (a.reshape(-1), 0) if axis is None or not a.shape else (a, axis)
    ordered = np.moveaxis(np.take_along_axis(a, order, axis), axis, 0)
    with current_trace().marking(Mark.ORDER):
        return [ordered[1:] == ordered[:-1]]


def _peaks(sign: float, index: Any, a: Any, axis: Any = None, *_: Any, **__: Any) -> list[Any]:
    return [stopped(np.max(sign * a, axis))] if a.shape else []


def _gaps(
    result: Any, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *_: Any, **__: Any
) -> Any:
    return [np.equal(a, b), np.less_equal(abs(a - b), atol + rtol * np.abs(b))]


def _equalities(result: Any, a1: Any, a2: Any, *_: Any, **__: Any) -> list[Any]:
    return [np.equal(a1, a2)] if np.shape(a2) in (a1.shape, ()) else []


_COMPARES: dict[Function, _Compare] = {
    np.argsort: _neighbours,
    np.argmax: partial(_peaks, 1.0),
    np.argmin: partial(_peaks, -1.0),
    **dict.fromkeys((np.isclose, np.allclose), _gaps),
    **dict.fromkeys((np.array_equal, np.array_equiv), _equalities),
    **dict.fromkeys(
        (np.argwhere, np.count_nonzero, np.flatnonzero, np.nonzero),
        lambda result, a, *_, **__: [truth(a)],
    ),
}
for _function, _compare in _COMPARES.items():
    rule(_function)(partial(_watched, _function, _compare))
