"""Defines `odeint`, which is differentiated by the forward sensitivity equations.

Those are solved by the same block, when a sweep first needs them.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.linalg.common import times
from flattape.eager.rules.products import product
from flattape.eager.values.announcements import announcing
from flattape.eager.values.array import wrap
from flattape.eager.values.operands import as_real, holds_traced, innermost, plain, words_of
from flattape.eager.values.stand_in import RealArray
from flattape.errors import ArgumentError, describe
from flattape.tape.recording import Recording
from flattape.transforms.core.leaves import real_leaf
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.solvers.sensitivities import with_sensitivities
from flattape.transforms.solvers.stepping import METHODS, Stepping
from flattape.transforms.solvers.system import Equations, System, check_method, tolerance

_MOST_FORCED = 1000  # steps


def odeint(
    f: Function,
    y0: object,
    ts: Any,
    *params: object,
    rtol: float = 1e-9,
    atol: ArrayLike = 1e-12,
    method: str = "LSODA",
    max_step: float | None = None,
) -> Any:
    """Solve `dy/dt = f(y, t, *params)` from `y0` at `ts[0]`, and return `y` at the times `ts`.

    `y0` is a number, an array or a pytree, and each leaf of the result has a leading axis for time.
    `method` is one of `scipy.integrate.solve_ivp`'s. Raises `SolverError` if the solver fails.
    """
    check_callable("odeint", f)
    check_method(method, METHODS)
    ts = real_leaf(as_real(ts) if holds_traced(ts) else ts, "ts")
    _check_times(np.asarray(plain(ts)))
    if max_step is None:  # a pulse that the times resolve must not be stepped over
        max_step = (
            np.abs(np.diff(plain(ts))).max(initial=np.ptp(plain(ts)) / _MOST_FORCED) or np.inf
        )
    system = System(f, y0, params, "y0", ts)
    tolerances = tolerance("rtol", rtol), tolerance("atol", atol, system.start.shape)
    stepping = Stepping(system, method, *tolerances, float(tolerance("max_step", max_step)))
    system.try_out(plain(ts)[0])
    with announcing("odeint", (y0, ts, *params)):
        ys = _solve(system, stepping, system.start, ts, system.captures.values)
    system.finish(ys[-1], ts[-1])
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


def _solve(
    equations: Equations, stepping: Stepping, y0: RealArray, ts: RealArray, values: RealArray
) -> RealArray:
    """Solve `equations` as one block, and return a row of unknowns for each time."""
    of_y0, of_values = (np.flatnonzero(np.isnan(words_of(x))) for x in (y0, values))
    return _Flow(equations, stepping, _Active(of_y0, of_values, holds_traced(ts)))(y0, ts, values)


class _Active(NamedTuple):
    """The inputs that have a row of sensitivities: the entries that are handles, and `ts[0]`."""

    y0: np.ndarray
    values: np.ndarray
    has_ts: bool


class _Flow(BlockOp):
    """The block of a solution, whose operands are `y0`, `ts` and the parameters' flat values."""

    cores = None

    def __init__(self, equations: Equations, stepping: Stepping, active: _Active) -> None:
        super().__init__(partial(stepping.solution, equations))
        self._system, self._equations, self._stepping = stepping.system, equations, stepping
        self._active = active
        # Derivatives are kept for further sweeps, by the level that traces them.
        self._known: dict[Recording | None, tuple[RealArray, Any]] = {}

    def pullback(self, call: Call, /, *cotangents: Any) -> Derivatives:
        (cotangent,), (y0, _, values), active = cotangents, call.operands, self._active
        sensitivities, slopes = self._derivatives(call)
        rows, of_ts = product(sensitivities, cotangent.reshape(-1)), None
        if active.has_ts:
            of_ts = np.sum(times(cotangent, slopes), axis=1)
            of_ts = np.concatenate([of_ts[:1] + rows[-1], of_ts[1:]])
        of_values = _spread(rows[len(active.y0) :], active.values, values.size)
        return [_spread(rows, active.y0, y0.size), of_ts, of_values]

    def pushforward(self, call: Call, /, *tangents: RealArray | None) -> Derivatives:
        pairs, active = zip(tangents, call.operands, strict=True), self._active
        of_y0, of_ts, of_values = (np.zeros(x.shape) if d is None else d for d, x in pairs)
        sensitivities, slopes = self._derivatives(call)
        rows = np.concatenate([of_y0[active.y0], of_values[active.values], of_ts[:1]])
        change = product(rows[: len(sensitivities)], sensitivities).reshape(call.results[0].shape)
        return [change + times(of_ts[:, None], slopes) if active.has_ts else change]

    def _derivatives(self, call: Call) -> tuple[RealArray, Any]:
        """Return the flat solution's derivative in each active input, as rows, and its slopes.

        The slopes are those in time, and are None unless `ts` is active.
        """
        level = innermost(call.operands)
        if level not in self._known:
            with self._system.captures.rewound():
                slopes = self._slopes(call) if self._active.has_ts else None
                self._known[level] = self._sensitivities(call, slopes), slopes
        return self._known[level]

    def _slopes(self, call: Call) -> RealArray:
        """Return `dy/dt` at each time from the side that was solved, as `f` may switch there."""
        (_, ts, values), (ys,) = call.operands, call.results
        slope, at = self._equations(values), plain(ts)
        inside = ts + (np.nextafter(at, np.append(at[-1], at[:-1])) - at)
        return np.stack([slope(y, t) for y, t in zip(ys, inside, strict=True)])

    def _sensitivities(self, call: Call, slopes: Any) -> RealArray:
        """Solve the sensitivity equations, and return a row for each active input."""
        (y0, ts, values), (ys,), active = call.operands, call.results, self._active
        columns = np.concatenate([active.y0, y0.size + active.values])
        # Rows are relative to large inputs, which keeps them clear of atol.
        scale = np.maximum(np.abs(np.concatenate(plain([y0, values]))[columns]), 1.0)
        seeds = np.zeros((len(columns) + active.has_ts, y0.size + values.size))
        seeds[np.arange(len(columns)), columns] = scale
        start = [y0, seeds[: len(columns), : y0.size].ravel()]
        if active.has_ts:
            start, scale = [*start, -slopes[0]], np.append(scale, 1.0)
        larger = with_sensitivities(self._equations, y0.size, seeds[:, y0.size :])
        stepping = self._stepping._replace(
            expected=np.array(plain(ys)[:, : self._system.start.size])
        )
        rows = _solve(larger, stepping, np.concatenate(start), ts, values)
        rows = np.swapaxes(rows.reshape(len(ts), -1, y0.size)[:, 1:], 0, 1)
        return rows.reshape(len(scale), ys.size) / scale[:, None]


def _spread(rows: RealArray, positions: np.ndarray, size: int) -> RealArray:
    """Return `size` zeros, with the leading entries of `rows` at `positions`."""
    words = np.zeros(size)
    words[positions] = words_of(rows)[: len(positions)]
    return wrap(innermost([rows]), words)
