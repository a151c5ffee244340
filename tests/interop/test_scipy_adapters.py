import sys
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
from numba.typed import List
from scipy import optimize
from scipy.sparse import csr_array

import flattape as ft
from flattape.interop import constraint, for_least_squares, for_minimize
from tests.support.checks import both_recorders, close

METHODS = [None, "BFGS", "CG", "L-BFGS-B", "SLSQP", "TNC", "Newton-CG", "dogleg"]
METHODS += ["trust-constr", "trust-exact", "trust-krylov", "trust-ncg"]
TIMES = np.linspace(0.0, 2.0, 9)


def bowl(x, centre):
    return np.sum(np.cosh(x - centre)) + (x[0] - x[1] - centre[0] + centre[1]) ** 2


def residuals(p, data, weight=1.0):
    return weight * (p[0] * np.exp(-p[1] * TIMES) - data)


@pytest.mark.parametrize("method", METHODS)
def test_minimize_records_each_point_once(method):
    points, centre = [], np.array([1.0, -2.0, 0.5])

    def f(x, centre):
        points.append(ft.stop_gradient(x).tobytes())
        return bowl(x, centre)

    fit = optimize.minimize(x0=np.zeros(3), args=(centre,), tol=1e-9, **for_minimize(f, method))
    close(fit.x, centre, rtol=1e-4)
    assert len(points) == len(set(points)) or method == "TNC"  # which asks twice at its ends
    assert len(points) <= len(set(points)) + 2


@both_recorders
def test_each_keyword_is_exact(jit):
    def rosenbrock(x):
        return np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)

    f, x, v = jit(rosenbrock), np.array([0.3, -1.2, 0.8, 2.0]), np.arange(4.0)
    for method in ("BFGS", "trust-exact"):
        close(for_minimize(f, method)["fun"](x), optimize.rosen(x))
        close(for_minimize(f, method)["jac"](x), optimize.rosen_der(x))
    close(for_minimize(f, "trust-exact")["hess"](x), optimize.rosen_hess(x))
    close(for_minimize(f, "trust-ncg")["hessp"](x, v), optimize.rosen_hess_prod(x, v))
    matrix = for_minimize(f, "trust-constr", sparse=True)["hess"](x)
    assert matrix.nnz == 10
    close(matrix.toarray(), optimize.rosen_hess(x))


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg"])
def test_data_that_changes_between_runs_is_seen(method):
    centre = np.array([1.0, 2.0])
    options = for_minimize(lambda x: bowl(x, centre), method)
    first = optimize.minimize(x0=np.zeros(2), **options)
    centre += 1.0
    close(optimize.minimize(x0=first.x, **options).x, [2.0, 3.0], rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "sparse"), [("trf", False), ("trf", True), ("lm", False), ("dogbox", False)]
)
def test_least_squares(method, sparse):
    calls = []

    def f(p, *args, **kwargs):
        calls.append(None)
        return residuals(p, *args, **kwargs)

    data, options = 3.0 * np.exp(-0.7 * TIMES), for_least_squares(f, sparse=sparse)
    fit = optimize.least_squares(
        x0=[1.0, 0.1], args=(data,), kwargs={"weight": 2.0}, method=method, **options
    )
    close(fit.x, [3.0, 0.7], rtol=1e-6)
    assert len(calls) <= fit.nfev + 3 * (method == "lm")  # MINPACK's wrapper asks before it starts


@pytest.mark.parametrize(
    ("method", "sparse"), [("SLSQP", False), ("trust-constr", False), ("trust-constr", True)]
)
def test_constraints(method, sparse):
    circle = constraint(lambda x: x @ x, 2.0, 2.0, method, sparse=sparse)
    above = constraint(
        lambda x: [x[0] + 5.0, x[1] ** 3], [0.0, -100.0], np.inf, method, sparse=sparse
    )
    options = for_minimize(lambda x: np.exp(x[0] + x[1]), method, sparse=sparse)
    fit = optimize.minimize(x0=[0.5, -1.5], constraints=[circle, above], tol=1e-10, **options)
    close(fit.x, [-1.0, -1.0], rtol=1e-4)


def test_bad_input():
    with pytest.raises(ft.ArgumentError, match="Pass one that uses derivatives"):
        for_minimize(bowl, "Nelder-Mead")
    with pytest.raises(ft.ArgumentError, match="trust-constr"):
        for_minimize(bowl, "BFGS", sparse=True)
    with pytest.raises(ft.NonScalarOutputError):
        optimize.minimize(x0=np.ones(2), **for_minimize(np.sin))


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_missing_library_is_named(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ft.VersionError, match=f"pip install {library}"):
        getattr(ft.interop, f"to_{library}")(bowl)


SETTINGS = {"weight": 1.0}


class Model:
    weight = 1.0


def places(folder):
    """Yield pairs of functions, which get and set a weight that is kept in some place."""
    large, options, model, frame = np.ones(30_000), Namespace(), Model(), pd.DataFrame({"w": [1.0]})
    matrix, typed, flags, cell = csr_array([[1.0]]), List([1.0]), set(), 1.0

    def rebind(new):
        nonlocal cell
        cell = new

    yield lambda: large[12_345], lambda new: large.__setitem__(12_345, new)
    yield lambda: options.weight, lambda new: setattr(options, "weight", new)
    yield lambda: model.weight, lambda new: setattr(Model, "weight", new)
    yield lambda: SETTINGS["weight"], lambda new: SETTINGS.update(weight=new)
    yield lambda: frame["w"].to_numpy()[0], lambda new: frame.iloc.__setitem__((0, 0), new)
    yield lambda: matrix.toarray()[0, 0], lambda new: matrix.data.fill(new)
    yield lambda: typed[0], lambda new: typed.__setitem__(0, new)
    yield lambda: max(flags), flags.add
    yield lambda: cell, rebind
    yield lambda: np.load(folder / "w.npy"), lambda new: np.save(folder / "w.npy", new)


def test_a_remembered_point_follows_its_data(tmp_path):
    x, v = np.array([0.5, 1.5]), np.array([1.0, -1.0])
    for get, put in places(tmp_path):
        put(1.0)
        first, second = (
            for_minimize(lambda x, get=get: get() * np.sum(x**3), method)
            for method in ("BFGS", "trust-ncg")
        )
        fit = for_least_squares(lambda x, get: get() * x**2)
        first["fun"](x), second["hessp"](x, v), fit["fun"](x, get=get)
        put(3.0)
        close(first["jac"](x), 9.0 * x**2)
        close(second["hessp"](x, v), 18.0 * x * v)
        close(fit["jac"](x, get=get), np.diag(6.0 * x))


def test_calls_of_ones_own_share_a_recording_while_the_data_stays():
    calls, frame, matrix = [], pd.DataFrame({"w": [1.0, 2.0]}), csr_array(np.eye(2))

    def f(x, model):
        calls.append(None)
        return model.weight * np.sum(frame["w"].to_numpy() * (matrix @ x) ** 3)

    options, x, model = for_minimize(f, "trust-ncg"), np.ones(2), Model()
    options["fun"](x, model), options["jac"](x, model), options["hessp"](x, x, model)
    options["fun"](2.0 * x, model), options["hessp"](x, -x, model)
    assert len(calls) == 2


@pytest.mark.parametrize("method", ["trust-ncg", "SLSQP"])
def test_a_callback_may_change_the_data(method):
    def path(options):
        def callback(x):
            points.append(x.copy())
            centre[:] = 1.0 + 0.5 ** len(points)

        points, centre[:] = [], 2.0
        optimize.minimize(x0=np.zeros(2), callback=callback, options={"maxiter": 4}, **options)
        return points

    def f(x):
        return bowl(x, centre)

    centre = np.zeros(2)
    afresh = {"method": method, "fun": f, "jac": ft.grad(f)}
    afresh |= {"hessp": ft.hvp(f)} if method == "trust-ncg" else {}
    close(path(for_minimize(f, method)), path(afresh), rtol=1e-9)


def test_a_call_after_a_run_sees_new_data():
    centre = np.array([1.0, 2.0])
    options = for_minimize(lambda x: bowl(x, centre), "trust-ncg")
    x = optimize.minimize(x0=np.zeros(2), **options).x
    centre += 1.0
    close(options["hessp"](x, x), ft.hvp(bowl)(x, x, centre))


@both_recorders
@pytest.mark.parametrize("method", ["BFGS", "trust-exact"])
def test_an_objective_may_return_an_array_with_one_entry(jit, method):
    f = jit(lambda x: (x - 3.0) ** 2)
    close(optimize.minimize(x0=[0.0], **for_minimize(f, method)).x, [3.0], rtol=1e-6)
