"""Driving SciPy's integrators, with plain values."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flattape.errors import FlattapeError, SolverError, describe
from flattape.transforms.solvers.system import System, jacobian_of
from flattape.transforms.user_code import Function

METHODS = ("LSODA", "BDF", "Radau", "RK45", "RK23", "DOP853")
_IMPLICIT = METHODS[:3]
_MOST_COUPLED = 400  # unknowns
_MOST_IDLE = 100  # steps that leave the time as it was


class Stepping(NamedTuple):
    system: System
    method: str
    rtol: np.ndarray
    atol: np.ndarray  # for each of the user's unknowns

    def solution(self, slope: Function, y0: Any, ts: Any, values: np.ndarray) -> np.ndarray:
        """`slope` may be that of the sensitivities, which have further rows of unknowns."""
        from scipy import integrate  # a slow import

        def fun(t: float, y: np.ndarray) -> np.ndarray:
            return self.system.passive(slope(y, t))

        copies, ys = len(y0) // len(self.atol), np.tile(y0, (len(ts), 1))
        if not (np.isfinite(y0).all() and np.isfinite(fun(ts[0], y0)).all()):
            self._fail(ts[0], copies, "the start or its slope is not finite")
        order = ts if ts[-1] >= ts[0] else -ts
        done, idle = np.searchsorted(order, order[0], "right"), 0
        if done == len(ts):
            return ys
        is_implicit = self.method in _IMPLICIT
        options = self._jacobian_options(slope, y0, ts[0], values) if is_implicit else {}
        options |= {"rtol": float(self.rtol), "atol": np.tile(self.atol, copies)}
        solver = getattr(integrate, self.method)(fun, ts[0], y0.copy(), ts[-1], **options)
        while done < len(ts):
            try:
                message = solver.step()
            except UserWarning as warning:  # how LSODA gives its reason, if warnings are errors
                if not str(warning).startswith("lsoda"):
                    raise
                message = str(warning)
            idle = idle + 1 if solver.t == solver.t_old else 0
            if message or idle > _MOST_IDLE or not np.isfinite(solver.y).all():
                self._fail(solver.t, copies, message or "the solution blows up or is not a number")
            reached = np.searchsorted(order, solver.direction * solver.t, "right")
            if reached > done:
                ys[done:reached], done = solver.dense_output()(ts[done:reached]).T, reached
        return ys

    def _jacobian_options(self, slope: Function, y0: Any, t0: float, values: Any) -> dict[str, Any]:
        """Newton's method can do without the coupling between rows, in shorter steps.

        It must if they are too many, or if the user's function has no second derivative.
        """
        from scipy import sparse

        size, own_slope = len(self.atol), self.system(values)
        copies = len(y0) // size

        def jacobian(function: Function, t: float, y: np.ndarray) -> np.ndarray:
            matrix = self.system.passive(jacobian_of(function, y, t)[1])
            return np.where(np.isfinite(matrix), matrix, 0.0)

        def banded(t: float, y: np.ndarray) -> np.ndarray:
            bands, (rows, columns) = np.zeros((2 * size - 1, size)), np.indices((size, size))
            bands[size - 1 + rows - columns, columns] = jacobian(own_slope, t, y[:size])
            return np.tile(bands, copies)

        def block_diagonal(t: float, y: np.ndarray) -> Any:
            block = sparse.coo_array(jacobian(own_slope, t, y[:size]))
            return sparse.block_diag([block] * copies, "csc")

        if copies == 1 or (len(y0) <= _MOST_COUPLED and _has_jacobian(slope, y0, t0)):
            return {"jac": partial(jacobian, slope)}
        if self.method == "LSODA":
            return {"jac": banded, "lband": size - 1, "uband": size - 1}
        return {"jac": block_diagonal}

    def _fail(self, t: float, copies: int, reason: str) -> NoReturn:
        what = self.system.name if copies == 1 else f"the sensitivities of {self.system.name}"
        cause = f"odeint did not converge on {what} at t = {t:.6g}: {reason.rstrip('.')}."
        fix = "Check that the solution exists and is smooth there, or try another method."
        raise SolverError(describe(cause, fix))


def _has_jacobian(slope: Function, y: np.ndarray, t: float) -> bool:
    try:
        jacobian_of(slope, y, t)
    except FlattapeError:
        return False
    return True
