"""Defines `root`, which is differentiated by the implicit function theorem."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.linalg.common import EPSILON
from flattape.eager.rules.products import product
from flattape.eager.values.announcements import announcing
from flattape.eager.values.operands import holds_traced, plain
from flattape.eager.values.stand_in import RealArray
from flattape.errors import SolverError, describe
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.derivatives import pulled_back, pushed_forward
from flattape.transforms.solvers.system import System, check_method, jacobian_of, tolerance

_WITH_JACOBIAN = ("hybr", "lm")
_WITHOUT = ("broyden1", "broyden2", "anderson", "krylov", "df-sane")
_NEWTON_STEPS = 8
_WORST_CONDITION = 1e14
_SAME = 1e-9  # roots that differ by no more than this
_FAR, _NEAR = 1e-7, 1e-11  # beyond and within the distance that rounding moves a double root

_Plain = Callable[[np.ndarray], np.ndarray]
_Linearized = Callable[[np.ndarray], Sequence[np.ndarray]]  # gives the residual and its Jacobian


def root(
    f: Function, x0: object, *params: object, tol: float | None = None, method: str = "hybr"
) -> Any:
    """Return the `x` near `x0` at which `f(x, *params)` is zero, by `scipy.optimize.root`.

    `x0` is a number, an array or a pytree, and the result of `f` is like it. `tol` is relative to
    `x`. Raises `SolverError` if no root is found, or if the Jacobian there is singular.
    """
    check_callable("root", f)
    check_method(method, _WITH_JACOBIAN + _WITHOUT)
    system = System(f, x0, params, "x0")
    tol = EPSILON**0.5 if tol is None else float(tolerance("tol", tol))
    system.try_out()
    with announcing("root", (x0, *params)):
        x = _Root(system, tol, method)(system.captures.values)
    system.finish(x)
    return system.unpacked(x)


class _Found(NamedTuple):
    """Where SciPy's search has ended."""

    x: np.ndarray
    residual: np.ndarray
    complaint: str  # empty if SciPy reports success


class _Iterate(NamedTuple):
    """One point of Newton's method."""

    x: np.ndarray
    jacobian: np.ndarray
    inverse: np.ndarray
    step: np.ndarray  # Newton's, which estimates the error


class _Root(BlockOp):
    """The block of a root, whose one operand is the parameters' flat values."""

    cores = None
    _inverse: np.ndarray  # of the Jacobian at the root
    _error: np.ndarray  # a bound on the error of the root

    def __init__(self, system: System, tol: float, method: str) -> None:
        super().__init__(self._solve)
        self._system, self._tol, self._method = system, tol, method

    def pullback(self, call: Call, /, *cotangents: RealArray) -> Derivatives:
        with self._system.captures.rewound():
            weights = self._undo_jacobian(call, cotangents[0], transposed=True)
            return [-self._in_parameters(call, pulled_back, weights)]

    def pushforward(self, call: Call, /, *tangents: RealArray) -> Derivatives:
        with self._system.captures.rewound():
            change = self._in_parameters(call, pushed_forward, tangents[0])
            return [-self._undo_jacobian(call, change, transposed=False)]

    def _undo_jacobian(self, call: Call, vector: RealArray, transposed: bool) -> RealArray:
        """Solve a linear system with the Jacobian in `x` at the root, or with its transpose."""
        (values,), (x,) = call.operands, call.results
        if not holds_traced(values):
            return product(self._inverse.T if transposed else self._inverse, vector)
        jacobian = jacobian_of(self._system(values), x)[1]
        return np.linalg.solve(jacobian.T if transposed else jacobian, vector)

    def _in_parameters(self, call: Call, sweep: Function, seed: RealArray) -> RealArray:
        """Record the residual at the root as a function of the parameters, and `sweep` it."""
        (values,), (x,) = call.operands, call.results
        with linearize(lambda values: self._system(values)(x), (values,), FIRST) as linear:
            if not (np.abs(self._inverse @ plain(linear.value)) <= self._error).all():
                self._system.captures.fail_as_unrepeatable()
            return sweep(linear, seed)

    def _solve(self, values: np.ndarray) -> np.ndarray:
        from scipy import optimize  # a slow import

        system, start = self._system, plain(self._system.start)
        equations, recorded = system(values, is_recorded=False), system(values)

        def residual(x: np.ndarray) -> np.ndarray:
            return system.passive(equations(x))

        def linearized_at(x: np.ndarray) -> list[np.ndarray]:
            if system.is_recordable:
                return list(map(system.passive, jacobian_of(recorded, x)))
            # Nothing is traced, so this only steers the search.
            return [residual(x), np.reshape(optimize.approx_fprime(x, residual), (len(x), -1))]

        found = _search(residual, lambda x: linearized_at(x)[1], start, self._method, self._tol)
        # SciPy's verdict is not enough: it may stop at a minimum, or doubt an exact root.
        last = _polished(linearized_at, found.x)
        scale = np.maximum(np.abs((last or found).x), np.where(start == 0, 1.0, np.abs(start)))
        if last is None:
            with np.errstate(all="ignore"):
                allowed = np.abs(linearized_at(found.x)[1]) @ (self._tol * scale)
            self._fail(found, is_singular=(np.abs(found.residual) <= np.fmax(allowed, 0.0)).all())
        rounding = 100 * EPSILON * np.abs(last.inverse) @ (np.abs(last.jacobian) @ np.abs(last.x))
        self._error = 10 * np.abs(last.step) + rounding + EPSILON * scale + _SAME * np.abs(last.x)
        if not (np.abs(last.step) <= self._tol * scale + rounding).all():
            self._fail(found, is_singular=False)
        if _is_multiple(linearized_at, last):
            self._fail(found, is_singular=True)
        self._inverse, self.saved_bytes = last.inverse, last.inverse.nbytes
        residual(last.x)  # for the work arrays of `f`, which are then as at the root
        return last.x

    def _fail(self, found: _Found, is_singular: bool | np.bool_) -> NoReturn:
        name, residual = self._system.name, np.max(np.abs(found.residual))
        if is_singular:
            cause = (
                f"The Jacobian of {name} is singular or not finite where root converged, with a "
                f"residual of {residual:.2g}. A root there has no derivative."
            )
            fix = "Remove redundant equations and unknowns, or start near a simple root."
        else:
            cause = f"root did not converge on {name}: the residual is {residual:.2g}."
            cause += found.complaint and f" SciPy says: {' '.join(found.complaint.split())}"
            fix = (
                "Check that there is a root and that it is not singular, or try another x0 or tol."
            )
        raise SolverError(describe(cause, fix))


def _search(
    residual: _Plain, jacobian: _Plain, start: np.ndarray, method: str, tol: float
) -> _Found:
    """Run SciPy's solver. If its own arithmetic breaks down, return the best point that it tried.

    An exception of the user's function is passed on.
    """
    from scipy import optimize

    best = _Found(start, np.full(len(start), np.inf), "")
    is_in_scipy = True

    def watched(function: _Plain, x: np.ndarray) -> np.ndarray:
        nonlocal best, is_in_scipy
        is_in_scipy = False
        result = function(x)
        is_in_scipy = True
        if function is residual and np.abs(result).max() < np.abs(best.residual).max():
            best = _Found(x.copy(), result.copy(), "")
        return result

    try:
        jac = partial(watched, jacobian) if method in _WITH_JACOBIAN else None
        found = optimize.root(partial(watched, residual), start, method=method, jac=jac, tol=tol)
    except (ValueError, ArithmeticError, RuntimeWarning) as error:
        if not is_in_scipy:
            raise
        # The first sentence only: Krylov's goes on to blame a bug.
        return best._replace(complaint=str(error).partition(". ")[0].rstrip(".") + ".")
    return _Found(found.x, found.fun, "" if found.success else found.message)


def _polished(linearized_at: _Linearized, x: np.ndarray) -> _Iterate | None:
    """Take Newton's steps while they gain, or return None if the first Jacobian is singular."""
    last = None
    for _ in range(_NEWTON_STEPS):
        residual, jacobian = linearized_at(x)
        if (inverse := _inverse(jacobian)) is None:
            return None if last is None or not residual.any() else last
        with np.errstate(all="ignore"):
            step = inverse @ residual
        if last is not None and not np.abs(step).max() < np.abs(last.step).max():
            break
        last = _Iterate(x, jacobian, inverse, step)
        if not (np.abs(step) > EPSILON * np.abs(x)).any():
            break
        x = x - step
    return last


@np.errstate(all="ignore")
def _inverse(matrix: np.ndarray) -> np.ndarray | None:
    """Invert `matrix`, or return None if it is singular in any units of its rows and columns."""
    rows = np.abs(matrix).max(axis=1, keepdims=True)
    columns = np.abs(matrix / rows).max(axis=0, keepdims=True)
    scaled = matrix / rows / columns
    try:
        inverse = np.linalg.inv(scaled)
    except np.linalg.LinAlgError:
        return None
    condition = np.linalg.norm(scaled, 1) * np.linalg.norm(inverse, 1)
    return inverse / rows.T / columns.T if condition < _WORST_CONDITION else None


def _is_multiple(linearized_at: _Linearized, last: _Iterate) -> bool | np.bool_:
    """Say whether the root is multiple, though rounding leaves its Jacobian not quite singular.

    Such a Jacobian changes by much of itself nearby, and Newton's method cannot find its way back.
    """

    def nudge(size: float) -> np.ndarray:
        length = size * np.abs(last.x) + 2 * np.abs(last.step)
        return np.copysign(length * np.linspace(1.0, 0.5, len(length)), last.x)

    with np.errstate(all="ignore"):
        change = last.inverse @ (linearized_at(last.x + nudge(_FAR))[1] - last.jacobian)
        if not np.abs(np.diag(change)).max() > 1e-3:
            return False
        back = _polished(linearized_at, last.x + nudge(_NEAR))
    return back is None or np.abs(back.x - last.x).max() > 1e-3 * np.abs(nudge(_NEAR)).max()
