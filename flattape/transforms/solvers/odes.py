"""`odeint`, differentiated by the forward sensitivity equations.

Those are solved by the same block, when a sweep first needs them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.eager.array import wrap
from flattape.eager.kind import Call, Kind
from flattape.eager.linalg.common import times
from flattape.eager.operands import as_real, holds_traced, innermost, plain, words_of
from flattape.eager.products import product
from flattape.errors import ArgumentError, describe
from flattape.transforms.frames import agree
from flattape.transforms.leaves import real_leaf
from flattape.transforms.solvers.sensitivities import with_sensitivities
from flattape.transforms.solvers.stepping import METHODS, Stepping
from flattape.transforms.solvers.system import Equations, System, check_method, tolerance
from flattape.transforms.user_code import Function, check_callable


def odeint(
    f: Function,
    y0: Any,
    ts: Any,
    *params: Any,
    rtol: float = 1e-9,
    atol: Any = 1e-12,
    method: str = "LSODA",
) -> Any:
    """The solution of `dy/dt = f(y, t, *params)` at the times `ts`, from `y0` at `ts[0]`.

    `y0` is a number, an array or a pytree, and each leaf of the result has a leading axis for time.
    `method` is one of `scipy.integrate.solve_ivp`'s. Raises `SolverError` if the solver fails.
    """
    check_callable("odeint", f)
    check_method(method, METHODS)
    ts = real_leaf(as_real(ts) if holds_traced(ts) else ts, "ts")
    _check_times(np.asarray(plain(ts)))
    system = System(f, y0, params, "y0")
    tolerances = tolerance("rtol", rtol), tolerance("atol", atol, system.start.shape)
    flow = _Flow(system, system, Stepping(system, method, *tolerances))
    ys = flow.solve(system.start, ts, system.captures.values)
    system.captures.end_first_run()
    return system.unpacked(ys)


def _check_times(ts: np.ndarray) -> None:
    if ts.ndim == 1 and len(ts) and np.isfinite(ts).all():
        gaps = np.diff(ts)
        if (gaps >= 0).all() or (gaps <= 0).all():
            return
    cause = "ts must be a vector of finite times, all in rising or all in falling order."
    raise ArgumentError(
        describe(cause, "Call odeint(f, y0, ts, *params), with the start in ts[0].")
    )


class _Flow(Kind):
    cores = None

    def __init__(self, system: System, equations: Equations, stepping: Stepping) -> None:
        super().__init__(self._integrate)
        self._system, self._equations, self._stepping = system, equations, stepping
        self._known: Any = None  # the plain sensitivities, for further sweeps

    def solve(self, y0: Any, ts: Any, values: Any) -> Any:
        # Only the entries that are handles need a row.
        self._of_y0, self._of_values = (np.flatnonzero(np.isnan(words_of(x))) for x in (y0, values))
        self._moves_in_time = holds_traced(ts)
        return self(y0, ts, values)

    def pullback(self, call: Call, /, *cotangents: Any) -> Sequence[Any]:
        (cotangent,), (y0, _, values) = cotangents, call.operands
        sensitivities, slopes = self._derivatives(call)
        rows, count = product(sensitivities, cotangent.reshape(-1)), len(self._of_y0)
        of_ts = None
        if self._moves_in_time:
            of_ts = np.sum(times(cotangent, slopes), axis=1)
            of_ts = np.concatenate([of_ts[:1] + rows[-1], of_ts[1:]])
        of_y0 = _spread(rows[:count], self._of_y0, y0.size)
        return [of_y0, of_ts, _spread(rows[count:], self._of_values, values.size)]

    def pushforward(self, call: Call, /, *tangents: Any) -> Sequence[Any]:
        pairs = zip(tangents, call.operands, strict=True)
        of_y0, of_ts, of_values = (np.zeros(x.shape) if d is None else d for d, x in pairs)
        sensitivities, slopes = self._derivatives(call)
        rows = [of_y0[self._of_y0], of_values[self._of_values], of_ts[: self._moves_in_time]]
        change = product(np.concatenate(rows), sensitivities).reshape(call.results[0].shape)
        return [change + times(of_ts[:, None], slopes) if self._moves_in_time else change]

    def _integrate(self, y0: np.ndarray, ts: np.ndarray, values: np.ndarray) -> np.ndarray:
        ys = self._stepping.solution(self._equations(values), y0, ts, values)
        self._ends = self._slopes_at_ends(ys, ts, values)
        return ys

    def _slopes_at_ends(self, ys: np.ndarray, ts: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Of the user's own equations: enough to see whether they are still the same."""
        system = self._system
        slope, size = system(values), system.start.size
        return np.array([system.passive(slope(ys[i, :size], ts[i])) for i in (0, -1)])

    def _derivatives(self, call: Call) -> tuple[Any, Any]:
        """The flat solution's derivative in each active input, as rows; and its slopes in time."""
        is_plain = not holds_traced(call.operands)
        if is_plain and self._known is not None:
            return self._known
        (y0, ts, values), (ys,) = call.operands, call.results
        with self._system.captures.rewound():
            if not agree(self._slopes_at_ends(*plain([ys, ts, values])), self._ends):
                self._system.captures.fail_as_unrepeatable()
            slope, slopes = self._equations(values), None
            if self._moves_in_time:
                slopes = np.stack([slope(y, t) for y, t in zip(ys, ts, strict=True)])
            # Rows are relative to large inputs, which keeps them clear of atol.
            inputs = [plain(y0)[self._of_y0], plain(values)[self._of_values]]
            scale = np.maximum(np.abs(np.concatenate([*inputs, [1.0] * self._moves_in_time])), 1.0)
            seeds = np.zeros((len(scale), y0.size + values.size))
            columns = np.concatenate([self._of_y0, y0.size + self._of_values])
            seeds[np.arange(len(columns)), columns] = scale[: len(columns)]
            start = [y0, seeds[: len(columns), : y0.size].ravel()]
            start += [] if slopes is None else [-slopes[0]]
            larger = with_sensitivities(self._equations, y0.size, seeds[:, y0.size :])
            flow = _Flow(self._system, larger, self._stepping)
            rows = flow.solve(np.concatenate(start), ts, values).reshape(len(ts), -1, y0.size)
        found = np.swapaxes(rows[:, 1:], 0, 1).reshape(len(scale), ys.size) / scale[:, None], slopes
        if is_plain:
            self._known = found
        return found


def _spread(rows: Any, positions: np.ndarray, size: int) -> Any:
    words = np.zeros(size)
    words[positions] = words_of(rows)[: len(positions)]
    return wrap(innermost([rows]), words)
