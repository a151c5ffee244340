"""Drives SciPy's integrators, with plain values."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
import scipy

from flattape.errors import FlattapeError, SolverError, describe
from flattape.transforms.closures.skeletons import agree
from flattape.transforms.solvers.system import Equations, Evaluator, System, jacobian_of

if TYPE_CHECKING:
    from scipy.sparse import csc_array

METHODS = ("LSODA", "BDF", "Radau", "RK45", "RK23", "DOP853")
_IMPLICIT = METHODS[:3]
_MOST_COUPLED = 400  # unknowns
_PATIENCE = 10_000  # steps, within which the time must get somewhere
_PADS_BANDS = np.lib.NumpyVersion(scipy.__version__) < "1.16.0"  # LSODA then wants spare rows


class Stepping(NamedTuple):
    """The settings of one `odeint`, for its own system and for that of its sensitivities."""

    system: System
    method: str
    rtol: np.ndarray
    atol: np.ndarray  # for each of the user's unknowns
    max_step: float
    expected: np.ndarray | None = None  # the solution, if its sensitivities are being solved for

    def solution(
        self, equations: Equations, y0: np.ndarray, ts: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Integrate `equations`, and return a row of unknowns for each time.

        Sensitivities take steps of their own, which shorten until they give the `expected` values.
        """
        ys, expected = self._solved(equations, y0, ts, values), self.expected
        if expected is None:
            return ys
        size, stepping = len(self.atol), self
        slack = 10 * np.sqrt(self.rtol) * np.abs(expected).max(axis=0) + 1000 * self.atol
        for parts in (30, 300, 3000, None):
            if (np.abs(ys[:, :size] - expected) <= slack).all():
                return ys
            if stepping is self and not agree(
                self._solved(self.system, y0[:size], ts, values), expected
            ):
                self.system.captures.fail_as_unrepeatable()
            if parts:
                stepping = self._replace(max_step=min(self.max_step, np.ptp(ts) / parts))
                ys = stepping._solved(equations, y0, ts, values)
        self._fail(ts[-1], 2, "other steps give another solution, as with chaos or a missed pulse")

    def _solved(
        self, equations: Equations, y0: np.ndarray, ts: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        from scipy import integrate  # a slow import

        is_own = equations is self.system
        slope = self.system(values, is_recorded=False) if is_own else equations(values)

        def fun(t: float, y: np.ndarray) -> np.ndarray:
            return self.system.passive(slope(y, t))

        copies, ys = len(y0) // len(self.atol), np.tile(y0, (len(ts), 1))
        if not (np.isfinite(y0).all() and np.isfinite(fun(ts[0], y0)).all()):
            self._fail(ts[0], copies, "the start or its slope is not finite")
        order = ts if ts[-1] >= ts[0] else -ts
        done, steps, earlier = np.searchsorted(order, order[0], "right"), 0, ts[0]
        if done == len(ts):
            return ys
        options: dict[str, object] = {"rtol": float(self.rtol), "atol": np.tile(self.atol, copies)}
        options["max_step"] = self.max_step
        if self.method in _IMPLICIT and self.system.is_recordable:
            options |= self._jacobian_options(equations(values), y0, ts[0], values)
        solver = getattr(integrate, self.method)(fun, ts[0], y0.copy(), ts[-1], **options)
        while done < len(ts):
            try:
                message = solver.step()
            except UserWarning as warning:  # how LSODA gives its reason, if warnings are errors
                if not str(warning).startswith("lsoda"):
                    raise
                message = str(warning)
            if (steps := steps + 1) % _PATIENCE == 0:
                if abs(solver.t - earlier) <= min(abs(earlier - ts[0]) * 2, 1e-6 * np.ptp(ts)):
                    message = "the steps have become too short, as where the slope keeps jumping"
                earlier = solver.t
            if message or not np.isfinite(solver.y).all():
                self._fail(solver.t, copies, message or "the solution blows up or is not a number")
            reached = np.searchsorted(order, solver.direction * solver.t, "right")
            if reached > done:
                ys[done:reached], done = solver.dense_output()(ts[done:reached]).T, reached
        return ys

    def _jacobian_options(
        self, slope: Evaluator, y0: np.ndarray, t0: float, values: np.ndarray
    ) -> dict[str, object]:
        """Return the options that give an implicit solver its Jacobian.

        Newton's method can do without the coupling between rows, in shorter steps. It must if they
        are too many, or if the user's function has no second derivative.
        """
        from scipy import sparse

        size, own_slope = len(self.atol), self.system(values)
        copies = len(y0) // size

        def jacobian(function: Evaluator, t: float, y: np.ndarray) -> np.ndarray:
            matrix = self.system.passive(jacobian_of(function, y, t)[1])
            return np.where(np.isfinite(matrix), matrix, 0.0)

        def banded(t: float, y: np.ndarray) -> np.ndarray:
            bands = np.zeros((2 * size - 1 + (size - 1 if _PADS_BANDS else 0), size))
            rows, columns = np.indices((size, size))
            bands[size - 1 + rows - columns, columns] = jacobian(own_slope, t, y[:size])
            return np.tile(bands, copies)

        def uncoupled(t: float, y: np.ndarray) -> "csc_array":
            own = sparse.coo_array(jacobian(own_slope, t, y[:size]))
            return sparse.block_diag([own] * copies, "csc")

        if copies == 1 or (len(y0) <= _MOST_COUPLED and _has_jacobian(slope, y0, t0)):
            return {"jac": partial(jacobian, slope)}
        if self.method == "LSODA":
            return {"jac": banded, "lband": size - 1, "uband": size - 1}
        return {"jac": uncoupled}

    def _fail(self, t: float, copies: int, reason: str) -> NoReturn:
        what = self.system.name if copies == 1 else f"the sensitivities of {self.system.name}"
        cause = f"odeint did not converge on {what} at t = {t:.6g}: {reason.rstrip('.')}."
        fix = "Check that the solution exists and is smooth, or change max_step, rtol or method."
        raise SolverError(describe(cause, fix))


def _has_jacobian(slope: Evaluator, y: np.ndarray, t: float) -> bool:
    try:
        jacobian_of(slope, y, t)
    except FlattapeError:
        return False
    return True
