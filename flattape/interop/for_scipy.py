"""Makes the arguments of `scipy.optimize.minimize` and `least_squares`, and constraints."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.stand_in import Real, RealArray
from flattape.errors import ArgumentError, NonScalarOutputError, describe
from flattape.interop.points import Points
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.derivatives import pulled_back, value_and_grad
from flattape.transforms.jacobians import hessian, matrix_of
from flattape.transforms.jitted import Jitted, is_compiled_within
from flattape.transforms.sweep import non_finite
from flattape.transforms.ties.settling import settled

if TYPE_CHECKING:
    from scipy.optimize import NonlinearConstraint

    from flattape.eager.blocks.zero_wins import Matrix

_FIRST_ORDER = ("bfgs", "cg", "l-bfgs-b", "slsqp", "tnc")
_SECOND_ORDER = {
    "dogleg": "hess",
    "newton-cg": "hessp",
    "trust-constr": "hess",
    "trust-exact": "hess",
    "trust-krylov": "hessp",
    "trust-ncg": "hessp",
}


class _Recorded:
    """A recorded call at one point, which keeps its tape until this object is collected."""

    def __init__(
        self, f: Function, has_aux: bool, x: np.ndarray, /, *args: object, **kwargs: object
    ) -> None:
        self.linear = settled(f, (x, *args), FIRST, kwargs, has_aux)
        weakref.finalize(self, self.linear.recording.release)
        non_finite.check_value(self.linear)


class _Objective:
    """The value and gradient of a function whose one number may be in an array, as SciPy allows."""

    def __init__(self, f: Function) -> None:
        self._unwrapping = value_and_grad(lambda *args: _only_entry(call_lifted(f, *args)))
        has_fast_path = is_compiled_within(f) or type(f) is Jitted
        self._both = value_and_grad(f) if has_fast_path else self._unwrapping

    def __call__(self, *args: object) -> tuple[Real, Real]:
        try:
            return call_lifted(self._both, *args)
        except NonScalarOutputError:
            if self._both is self._unwrapping:
                raise
        self._both = self._unwrapping
        return self(*args)


def _only_entry(result: object) -> object:
    """Return the entry of an array or a list that has just one, and anything else as it is."""
    if isinstance(result, np.ndarray) and result.ndim and result.size == 1:
        return result[(0,) * result.ndim]
    is_single = isinstance(result, list | tuple) and len(result) == 1
    return _only_entry(result[0]) if is_single else result  # type: ignore[index]


def for_minimize(f: Function, method: str | None = None, *, sparse: bool = False) -> dict[str, Any]:
    """Return keywords for `minimize(x0=..., **these)`: the method, `fun`, and its derivatives.

    `f(x, *args)` returns one number, perhaps in an array. Only the derivatives that `method` uses
    are included. With `sparse`, trust-constr gets a sparse Hessian.
    """
    check_callable("for_minimize", f)
    second = _SECOND_ORDER.get(_checked(method))
    if sparse and _checked(method) != "trust-constr":
        cause = f"The method {method!r} takes no sparse Hessian."
        raise ArgumentError(describe(cause, 'Pass method="trust-constr", or leave out sparse.'))
    both = _Objective(f)
    if second is None:
        pairs = Points(f, both)
        return {
            "method": method,
            "fun": lambda x, *args: pairs.at("fun", x, args, {})[0],
            "jac": lambda x, *args: pairs.at("jac", x, args, {})[1],
        }

    points = Points(f, lambda *args: _Recorded(lambda *a: both(*a)[::-1], True, *args))

    def hess(x: np.ndarray, *args: object) -> "Matrix":
        return matrix_of(points.at("hess", x, args, {}).linear, sparse)

    def hessp(x: np.ndarray, v: np.ndarray, *args: object) -> np.ndarray:
        return pulled_back(points.at(None, x, args, {}).linear, np.reshape(v, np.shape(x)))

    return {
        "method": method,
        "fun": lambda x, *args: points.at("fun", x, args, {}).linear.aux,
        "jac": lambda x, *args: points.at("jac", x, args, {}).linear.value.copy(),
        second: hess if second == "hess" else hessp,
    }


def for_least_squares(f: Function, *, sparse: bool = False) -> dict[str, Any]:
    """Return keywords for `least_squares(x0=..., **these)`, for an `f` that gives residuals."""
    check_callable("for_least_squares", f)
    points = Points(f, lambda *args, **kwargs: _Recorded(f, False, *args, **kwargs))

    def fun(x: np.ndarray, /, *args: object, **kwargs: object) -> np.ndarray:
        linear = points.at("fun", x, args, kwargs).linear
        return linear.outputs.pack(linear.value, "The result", "itself")[1]

    def jac(x: np.ndarray, /, *args: object, **kwargs: object) -> "Matrix":
        return matrix_of(points.at("jac", x, args, kwargs).linear, sparse)

    return {"fun": fun, "jac": jac}


def constraint(
    f: Function,
    lower: ArrayLike,
    upper: ArrayLike,
    method: str | None = None,
    *,
    sparse: bool = False,
) -> "NonlinearConstraint":
    """Return SciPy's constraint `lower <= f(x) <= upper`, with the derivatives `method` uses."""
    from scipy.optimize import NonlinearConstraint

    check_callable("constraint", f)

    def weighted(x: RealArray, weights: np.ndarray) -> Real:
        result = call_lifted(f, x)
        parts = result if isinstance(result, tuple | list) else [result]
        return np.concatenate([np.ravel(part) for part in parts]) @ weights

    options = for_least_squares(f, sparse=sparse)
    if _checked(method) == "trust-constr":
        options["hess"] = hessian(weighted, sparse=sparse)
    return NonlinearConstraint(lb=lower, ub=upper, **options)


def _checked(method: str | None) -> str:
    """Return a method's name in lower case, or raise if it is not one that uses derivatives."""
    name = "bfgs" if method is None else str(method).lower()
    if name not in (*_FIRST_ORDER, *_SECOND_ORDER):
        fix = f"Pass one that uses derivatives: {', '.join([*_FIRST_ORDER, *_SECOND_ORDER])}."
        raise ArgumentError(describe(f"method cannot be {method!r}.", fix))
    return name
