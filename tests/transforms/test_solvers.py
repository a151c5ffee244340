"""`root` and `odeint`."""

import dataclasses
import math

import numpy as np
import pytest
from numba import float64, njit, types
from numba.experimental import jitclass
from scipy import integrate, interpolate, linalg

import flattape as ft
from flattape.transforms.solvers import stepping
from tests.support.checks import both_recorders, check_function, close


def kepler(anomaly, mean, eccentricity):
    return anomaly - eccentricity * math.sin(anomaly) - mean


def circle_and_curve(x, p):
    return np.array([x[0] ** 2 + x[1] ** 2 - p[0], x[1] - p[1] * np.exp(p[2] * x[0])])


@both_recorders
def test_a_root_has_the_implicit_derivative(jit):
    f = jit(kepler)
    anomaly = ft.root(f, 1.0, 0.8, 0.3)
    assert abs(kepler(anomaly, 0.8, 0.3)) < 1e-15
    value, slopes = ft.value_and_grad(lambda m, e: ft.root(f, m, m, e), (0, 1))(0.8, 0.3)
    close(value, anomaly, rtol=1e-15)
    close(slopes, np.array([1.0, math.sin(anomaly)]) / (1 - 0.3 * math.cos(anomaly)))


@both_recorders
def test_a_system_in_every_sweep_and_to_second_order(jit):
    f = jit(circle_and_curve)
    check_function(lambda p: ft.root(f, [1.0, 1.0], p), np.array([4.0, 0.5, 0.3]))


@pytest.mark.parametrize("method", ["hybr", "lm", "broyden1", "krylov", "df-sane"])
def test_each_method_gives_the_same_derivative(method):
    slope = ft.grad(lambda a: ft.root(lambda x, a: x**3 + x - a, 0.9, a, method=method))(2.0)
    close(slope, 0.25)


def test_a_root_to_third_order_through_a_closure():
    def cube_root(a):
        return ft.root(lambda x: x**3 - a, 1.0)

    close(ft.grad(ft.grad(ft.grad(cube_root)))(8.0), 10 / 27 * 8.0 ** (-8 / 3), rtol=1e-11)


def test_a_root_of_a_gradient_inside_a_root():
    def best(a):  # minimises exp(x) - a x
        return ft.root(ft.grad(lambda x, a: np.exp(x) - a * x), 0.0, a)

    close(ft.grad(lambda b: ft.root(lambda a: best(a) - b, 1.0))(0.7), math.exp(0.7), rtol=1e-11)


def test_unknowns_and_parameters_may_be_pytrees_and_objects():
    @dataclasses.dataclass
    class Market:
        supply: float
        label: str = "wheat"

    def excess(x, market, powers):
        return {"price": x["price"] * x["sold"] - powers[0], "sold": x["sold"] - market.supply}

    def price(supply, spent):
        return ft.root(excess, {"price": 1.0, "sold": np.array(1.0)}, Market(supply), [spent, None])

    close(ft.grad(lambda *a: price(*a)["price"], (0, 1))(2.0, 6.0), (-1.5, 0.5))


def test_what_a_solver_has_read_may_change_before_the_sweep():
    def total(a):
        weights, found = np.ones(1), 0.0
        for k in (1.0, 2.0, 3.0):
            weights[0] = 10 * k
            found += ft.root(lambda x: x * k * weights[0] - a, 0.0)  # noqa: B023
        return found

    close(ft.grad(total)(1.0), 0.1 * (1 + 1 / 4 + 1 / 9))


def test_passive_parameters_may_change_when_only_the_start_is_traced():
    def chained(y):
        rate = np.empty(1)
        for rate[0] in (1.0, 1.0001):
            y = ft.odeint(lambda y, t: -rate[0] * y, y, [0.0, 1.0])[1]
        return y

    close(ft.grad(chained)(1.0), math.exp(-2.0001), rtol=1e-7)


def decay(y, t, rate):
    return -rate * y


@pytest.mark.parametrize(
    "solve",
    [lambda p: ft.root(kepler, 1.0, p, 0.3), lambda p: ft.odeint(decay, 1.0, [0, 5], p)[1]],
    ids=["root", "odeint"],
)
def test_the_tape_holds_one_block_and_no_iterations(solve):
    with ft.Tape() as tape:
        p = tape.var(0.8)
        tape.backward(solve(p))
    assert (tape.n_blocks, tape.n_edges) == (1, 0) and tape.n_nodes <= 4
    close(tape.adjoint(p), ft.grad(solve)(0.8))


@pytest.mark.parametrize("method", ["hybr", "lm"])
@pytest.mark.parametrize(
    ("f", "x0", "words"),
    [
        (lambda x, p: x * x + p, 1.0, "converge"),
        (lambda x, p: x * x + p, 0.0, "did not converge"),
        (lambda x, p: x[0] + x[1] - np.array([p, 2.0]), np.zeros(2), "did not converge"),
        (lambda x, p: np.exp(x) * p, 1.0, "converge"),
        (lambda x, p: x * x + (p - 1), 0.0, "singular"),
        (lambda x, p: x * x + (p - 1), 1.0, "singular"),
        (lambda x, p: (x - p) ** 2, 3.0, "singular"),
        (lambda x, p: x * x - 2 * p * x + 1, 3.0, "singular"),
        (lambda x, p: x**3 - 3 * x**2 + 3 * x - p, 3.0, "singular"),
        (lambda x, p: np.array([1.0, 2.0]) * (x[0] + x[1] - p), np.zeros(2), "singular"),
        (lambda x, p: x * np.nan, 1.0, "converge"),
    ],
)
def test_no_root_or_a_singular_one_raises(f, x0, words, method):
    with pytest.raises(ft.SolverError, match=words) as caught:
        ft.grad(lambda p: np.sum(ft.root(f, x0, p, method=method)))(1.0)
    assert __file__ in str(caught.value)
    close(ft.grad(lambda p: ft.root(kepler, 1.0, p, 0.0))(0.5), 1.0)


@pytest.mark.parametrize("method", ["broyden1", "broyden2", "anderson", "krylov", "df-sane"])
@pytest.mark.parametrize("f", [lambda x: x * x + 1.0, lambda x: x * np.nan, lambda x: 0 * x + 1.0])
def test_a_method_that_breaks_down_raises_a_solver_error(f, method):
    with pytest.raises(ft.SolverError, match="did not converge") as caught:
        ft.root(f, 0.0, method=method)
    assert "bug" not in str(caught.value)


def test_newtons_method_goes_on_where_krylovs_breaks_down():
    slope = ft.grad(lambda p: ft.root(lambda x: 1e12 * (x * x - p), 1.0, method="krylov"))
    close(slope(4.0), 0.25)


@pytest.mark.parametrize("method", ["hybr", "krylov"])
def test_an_exception_of_the_equations_is_passed_on(method):
    def f(x):
        if x > 1.5:
            raise ValueError("too far")
        return x - 2.0

    with pytest.raises(ValueError, match="too far"):
        ft.root(f, 1.0, method=method)


def test_bad_scales_and_roots_at_zero_are_not_singular():
    def scaled(x, p):
        return np.array([1e-20 * (x[0] - 1e12 * p), 1e20 * (x[1] - 1e-12 * p)])

    close(ft.jacobian(lambda p: ft.root(scaled, [1e11, 1e-11], p))(2.0), [1e12, 1e-12])
    close(ft.grad(lambda p: ft.root(lambda x, p: np.sin(x) - p, 0.5, p))(0.0), 1.0)
    day = 2_460_000.0
    close(ft.grad(lambda p: ft.root(lambda t: np.sin(t - day) - p, day + 0.4))(0.6), 1.25, 1e-8)


def test_unknowns_of_different_sizes_are_each_checked():
    with pytest.raises(ft.SolverError, match="converge"):
        ft.root(lambda x: np.array([x[0] - 1e9, x[1] ** 2 + 1e-4]), [1e9, 1.0])
    close(ft.root(lambda t: np.sin(20 * (t - 2.46e6)) - 0.5, 2.46e6) - 2.46e6, np.pi / 120, 1e-7)


class Cached:
    def __init__(self, energy):
        self.energy, self.memo, self.work = energy, {}, np.zeros(1)

    def slope(self, y, t=0.0):
        if "rate" not in self.memo:
            self.memo["rate"] = np.exp(-self.energy)
        self.flux = self.work[0] = self.memo["rate"] * y
        return 1.0 - self.flux


def test_what_the_function_stores_keeps_its_derivative():
    def twice(energy):
        model = Cached(energy)
        steady = ft.root(model.slope, 1.0)
        return steady * ft.root(model.slope, 1.0) + model.memo["rate"] + model.work[0]

    def last_flux(energy):
        model = Cached(energy)
        ft.odeint(model.slope, 0.0, [0.0, 1.0])
        return model.flux

    close(ft.grad(twice)(0.5), 2 * math.exp(1.0) - math.exp(-0.5))
    close(ft.hessian(twice)(0.5), 4 * math.exp(1.0) + math.exp(-0.5))
    close(ft.grad(last_flux)(0.5), ft.grad(lambda e: 1 - np.exp(-np.exp(-e)))(0.5), rtol=1e-7)
    assert type(last_flux(0.5)) is np.float64


def test_outside_a_transform_the_function_needs_no_derivative():
    spline = interpolate.CubicSpline([0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 4.0, 9.0])
    close(ft.root(lambda x: spline(x) - 2.0, 1.0), math.sqrt(2.0))
    close(ft.odeint(lambda y, t: -spline(y), 1.0, [0, 1], method="BDF")[1], 0.5, rtol=1e-6)
    with pytest.raises(ft.NoRuleError):
        ft.grad(lambda p: ft.root(lambda x: spline(x) - p, 1.0))(2.0)


@pytest.mark.parametrize("times", [97, 2])
def test_sensitivities_do_not_step_over_a_pulse(times):
    def level(rate, max_step=None):
        def slope(y, t):
            return (200.0 if 12.0 <= t < 12.5 else 0.0) - rate * y

        return ft.odeint(slope, 10.0, np.linspace(0, 24, times), max_step=max_step)[-1]

    def exact(k):
        return 10 * np.exp(-24 * k) + 200 / k * (np.exp(-11.5 * k) - np.exp(-12 * k))

    found = ft.value_and_grad(level)(0.02, None if times > 2 else 0.25)
    close(found, ft.value_and_grad(exact)(0.02), rtol=1e-6)


def test_sensitivities_that_miss_what_the_solution_found_take_shorter_steps():
    def level(rate):
        def slope(y, t):
            return 100.0 * math.exp(-(((t - centre) / 0.1) ** 2)) - rate * y

        return ft.odeint(slope, 10.0, [0.0, 24.0], method="RK45")[1]

    found = 0
    for centre in np.linspace(5.0, 20.0, 16):
        if (value := level(0.01)) > 10.0:  # the solution itself has met the pulse
            found += 1
            rest = 10 * math.exp(-0.24)
            close(ft.grad(level)(0.01), -24 * rest - (24 - centre) * (value - rest), rtol=1e-4)
    assert found


def test_a_switch_at_the_end_of_an_interval():
    def drained(switch):
        def slope(y, t):
            return (1.0 if t < switch else 0.0) - y

        return ft.odeint(slope, ft.odeint(slope, 0.0, [0.0, switch])[1], [switch, 2.0])[1]

    close(ft.grad(drained)(1.0), math.exp(-1.0), rtol=1e-6)


def test_a_slope_that_keeps_jumping_raises():
    with pytest.raises(ft.SolverError, match="too short"):
        ft.odeint(lambda y, t: -np.sign(y), 1.0, [0.0, 2.0])


def test_a_function_may_catch_a_solvers_failure():
    def fallback(p):
        try:
            return ft.root(lambda x: x * x + p, 1.0)
        except ft.SolverError:
            return 3.0 * p

    assert ft.grad(fallback)(1.0) == 3.0


HIDDEN = {"rate": 1.0}


@pytest.mark.parametrize(
    "solve",
    [
        lambda p: ft.root(lambda x, p: x * HIDDEN["rate"] - p, 1.0, p),
        lambda p: ft.odeint(lambda y, t, p: -p * HIDDEN["rate"] * y, 1.0, [0, 1], p)[1],
    ],
    ids=["root", "odeint"],
)
def test_a_global_that_is_traced_or_changes_raises(solve, monkeypatch):
    def through_global(p):
        monkeypatch.setitem(HIDDEN, "rate", p)
        return solve(p)

    pullback = ft.vjp(solve, 2.0)[1]
    monkeypatch.setitem(HIDDEN, "rate", 3.0)
    with pytest.raises(ft.NotRepeatableError):
        pullback(1.0)
    with pytest.raises(ft.LostDerivativeError, match="pass it as an argument"):
        ft.grad(through_global)(2.0)


def robertson(y, t, k):
    slow, fast = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] * y[1]
    return np.array([-slow, slow - fast, fast])


def lotka_volterra(y, t, p):
    return np.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def by_scipy(f, y0, ts, p, method):
    options = {"method": method, "t_eval": ts, "rtol": 1e-12, "atol": 1e-18}
    return integrate.solve_ivp(lambda t, y: f(y, t, p), ts[[0, -1]], y0, **options).y.T


def by_wide_differences(f, x, h=1e-2):
    """Of sixth order, so that the step can be far above the solver's error."""
    weights = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}
    steps = h * np.diag(x)
    sums = [sum(w * (f(x + k * v) - f(x - k * v)) for k, w in weights.items()) for v in steps]
    return np.stack(sums, axis=-1) / (h * x)


RATES, LONG_TIMES = np.array([0.04, 3e7, 1e4]), np.array([0.0, 0.4, 40.0, 4e3, 4e5])


@pytest.fixture(scope="module")
def robertson_differences():
    return by_wide_differences(
        lambda k: by_scipy(robertson, [1, 0, 0], LONG_TIMES, k, "LSODA"), RATES
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("jit", "method"), [(njit, "LSODA"), (lambda f: f, "LSODA"), (njit, "BDF")]
)
def test_robertsons_stiff_kinetics(jit, method, robertson_differences):
    f, atol = jit(robertson), [1e-12, 1e-16, 1e-12]
    jacobian = ft.jacobian(
        lambda k: ft.odeint(f, [1, 0, 0], LONG_TIMES, k, atol=atol, method=method)
    )
    close(jacobian(RATES), robertson_differences, rtol=1e-6, atol=1e-30)


@pytest.mark.slow
@both_recorders
def test_a_lotka_volterra_fit(jit):
    f, ts = jit(lotka_volterra), np.linspace(0.0, 10.0, 21)
    data = by_scipy(lotka_volterra, [1.0, 1.0], ts, [1.5, 1.0, 1.0, 3.0], "DOP853")
    x = np.array([1.3, 0.9, 1.1, 2.8, 1.2, 0.8])

    def misfit(solve):
        return lambda x: np.sum((solve(x[4:], x[:4]) - data) ** 2)

    exact = misfit(lambda y0, p: by_scipy(lotka_volterra, y0, ts, p, "DOP853"))
    value, gradient = ft.value_and_grad(misfit(lambda y0, p: ft.odeint(f, y0, ts, p)))(x)
    close(value, exact(x), rtol=1e-6)
    close(gradient, by_wide_differences(exact, x, h=1e-3), rtol=1e-6)


@pytest.mark.parametrize("method", ["LSODA", "BDF", "Radau", "RK45", "DOP853"])
def test_derivatives_in_the_start_the_times_and_the_parameters(method):
    def solved(x):
        return ft.odeint(lambda y, t: -x[1] * t * y, x[0], x[2:], method=method)

    def exact(x):
        return x[0] * np.exp(-0.5 * x[1] * (x[2:] ** 2 - x[2] ** 2))

    x = np.array([2.0, 0.7, 1.5, 1.0, 1.0, 0.25])  # backwards, with a time twice
    close(solved(x), exact(x), rtol=1e-7)
    close(ft.jacobian(solved)(x), ft.jacobian(exact)(x), rtol=1e-6, atol=1e-8)
    close(ft.jvp(solved, (x,), (x,))[1], ft.jacobian(exact)(x) @ x, rtol=1e-6)


def test_a_solution_to_third_order():
    def solved(x):
        return ft.odeint(decay, x[0], [0.0, x[2]], x[1], method="DOP853")[1]

    x = np.array([2.0, 0.7, 1.5])
    close(ft.hessian(solved)(x), ft.hessian(lambda x: x[0] * np.exp(-x[1] * x[2]))(x), 1e-7, 1e-9)
    close(ft.hvp(solved)(x, x), ft.hessian(solved)(x) @ x, rtol=1e-7)
    third = ft.grad(ft.grad(ft.grad(lambda rate: solved([2.0, rate, 1.5]))))(0.7)
    close(third, -2.0 * 1.5**3 * math.exp(-1.05), rtol=1e-7)


@pytest.mark.parametrize("method", ["LSODA", "BDF"])
@pytest.mark.parametrize("most_coupled", [400, 0])
def test_a_stiff_system_of_many_unknowns(method, most_coupled, monkeypatch):
    monkeypatch.setattr(stepping, "_MOST_COUPLED", most_coupled)
    size = 30
    matrix = size**2 * (np.eye(size, k=1) + 0.9 * np.eye(size, k=-1) - 2 * np.eye(size))
    matrix[0, 0] = -1e7
    y0 = np.linspace(0.0, 1.0, size)

    def solved(p):
        return ft.odeint(lambda y, t: p[0] * matrix @ y - p[1] * y, y0, [0, 0.1], method=method)[1]

    flow = linalg.expm(0.1 * (matrix - 2.0 * np.eye(size)))
    exact = 0.1 * flow @ np.stack([matrix @ y0, -y0], axis=1)
    close(ft.jacobian(solved)(np.array([1.0, 2.0])), exact, rtol=1e-6)


def test_a_slope_that_has_only_a_first_derivative():
    spline = interpolate.CubicSpline([0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 4.0, 9.0])
    square = ft.custom_vjp(lambda y: float(spline(y)))
    square.defvjp(lambda y: (square(y), y), lambda y, g: (g * spline(y, 1),))

    def final(rate):
        return ft.odeint(lambda y, t: -rate * square(y), 1.0, [0.0, 1.0], method="BDF")[1]

    close(ft.grad(final)(1.0), -0.25, rtol=1e-6)


@njit
def two_decays(y, t, a, b, pair):
    return -a * pair[0] * y[0], -b[1] * y[1] - pair[1] * y[1]


@pytest.mark.parametrize("is_repeated", [False, True])
def test_compiled_equations_with_several_parameters(is_repeated):
    def solved(x, solve):
        a = x[0]
        return solve(a, x[1:], (a if is_repeated else 2.0, 0.5))

    def exact(a, b, pair):
        return np.exp([-a * pair[0], -b[1] - pair[1]])

    def by_odeint(*params):
        return ft.odeint(two_decays, np.ones(2), [0, 1], *params)[1]

    x, jacobian = np.array([0.3, 5.0, 0.9]), ft.jacobian(solved)
    close(jacobian(x, by_odeint), jacobian(x, exact), rtol=1e-7)


def test_a_state_may_be_a_pytree():
    def swing(y, t, stiffness):
        return {"x": y["v"], "v": -stiffness * y["x"]}

    def path(stiffness):
        return ft.odeint(swing, {"x": np.ones(2), "v": np.zeros(2)}, [0.0, 0.5, 1.0], stiffness)

    assert path(4.0)["x"].shape == (3, 2)
    close(ft.grad(lambda k: path(k)["x"][2, 0])(4.0), -math.sin(2.0) / 4, rtol=1e-7)


@pytest.mark.parametrize("method", ["LSODA", "RK45"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_solution_that_blows_up_raises(method):
    with pytest.raises(ft.SolverError, match=r"at t = (1|0\.99)"):
        ft.grad(lambda p: ft.odeint(lambda y, t: p * y * y, 1.0, [0, 2], method=method)[1])(1.0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ft.root(3.0, 1.0), ft.InputTypeError, "needs a function"),
        (lambda: ft.root(np.sin, 1.0, method="newton"), ft.ArgumentError, "hybr"),
        (lambda: ft.root(np.sin, 1.0, tol=-1), ft.ArgumentError, "tol"),
        (lambda: ft.root(np.sin, np.empty(0)), ft.ArgumentError, "empty"),
        (lambda: ft.root(np.sin, 1j), ft.InputTypeError, "x0 is complex"),
        (lambda: ft.root(lambda x: x[:1], np.ones(2)), ft.OutputTypeError, r"shape \(1,\)"),
        (lambda: ft.root(lambda x: None, 1.0), ft.OutputTypeError, "NoneType"),
        (lambda: ft.root(lambda x: {}[x], 1.0), KeyError, "1.0"),
        (lambda: ft.odeint(decay, 1.0, [0, 2, 1], 1.0), ft.ArgumentError, "order"),
        (lambda: ft.odeint(decay, 1.0, 2.0, 1.0), ft.ArgumentError, "vector"),
        (lambda: ft.odeint(decay, 1.0, [0, 1], 1.0, atol=[1, 1]), ft.ArgumentError, "atol"),
        (lambda: ft.odeint(decay, np.nan, [0, 1], 1.0), ft.SolverError, "not finite"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_roots_in_a_row_may_write_to_what_their_class_holds():
    class Work:
        time, buffer = 0.0, np.zeros(2)

    def residual(x, k, t):
        Work.time = t
        Work.buffer[:] = t
        return x - k * (1.0 + Work.time + Work.buffer.sum())

    def f(k):
        for t in (0.0, 1.0, 2.0):  # the first writes what is there already
            k = ft.root(residual, 1.0, k, t)
        return k

    close(ft.grad(f)(2.0), 28.0)


@pytest.mark.slow
def test_a_jitclass_with_an_unset_field_is_not_read():
    @jitclass([("gain", float64), ("history", types.ListType(float64))])
    class Plant:
        def __init__(self, gain):
            self.gain = gain

    plant = Plant(2.0)
    close(ft.grad(lambda k: ft.root(lambda x, k: x - k * plant.gain, 1.0, k))(3.0), 2.0)
