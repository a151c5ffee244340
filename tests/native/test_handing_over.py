"""Compiled gradients have Python probe their ties, wherever they are called from."""

import math
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numba import float64, int64, njit, prange, typed
from numba.experimental import jitclass
from numpy.testing import assert_allclose

import flattape as ft
from flattape.native.runtime import requests
from tests.native.test_noticing import bisection

FEATURES = np.array([[1.0, 2.0], [-1.5, 0.5], [3.0, -1.0], [0.5, 1.0]])
LABELS = np.array([1.0, 0.0, 0.0, 1.0])
AT_ZERO = FEATURES.T @ (0.5 - LABELS)


@njit
def logistic(w, features, labels):
    total = 0.0
    for i in range(len(labels)):
        z = w[0] * features[i, 0] + w[1] * features[i, 1]
        total += max(z, 0.0) - z * labels[i] + math.log1p(math.exp(-abs(z)))
    return total


@njit
def exprel(x):
    return 1.0 if x == 0.0 else math.expm1(x) / x


@pytest.fixture
def requests_made(monkeypatch):
    made, handler = [], requests.handlers[requests.Request.PROBE]
    counting = {requests.Request.PROBE: lambda *args: made.append(1) or handler(*args)}
    monkeypatch.setattr(requests, "handlers", requests.handlers | counting)
    return made


def test_kinks_that_cancel_are_mended_unless_probing_is_off(requests_made):
    gradient = ft.value_and_grad(logistic)
    gradient(np.array([0.3, 0.1]), FEATURES, LABELS)
    assert not requests_made
    for _ in range(2):
        value, found = gradient(np.zeros(2), FEATURES, LABELS)
        assert_allclose([value, *found], [4 * math.log(2.0), *AT_ZERO], atol=1e-9)
    assert len(requests_made) == 2
    with ft.config(probe=False):
        assert_allclose(gradient(np.zeros(2), FEATURES, LABELS)[1], FEATURES.T @ (1.0 - LABELS))


def test_a_true_kink_keeps_its_convention_and_asks_once(requests_made):
    gradient = ft.grad(njit(lambda x: abs(x) + 2.0 * x))
    assert [gradient(0.0) for _ in range(3)] == [2.0] * 3
    assert len(requests_made) == 1


def test_a_search_that_drops_no_slope_is_probed_once_for_each_option(requests_made):
    @njit
    def cube_root(p, polishes):
        low, high = 0.0, 4.0
        for _ in range(30):
            x = (low + high) / 2
            low, high = (low, x) if x**3 > p else (x, high)
        return p + x - polishes * (x**3 - p) / (3 * x**2)

    for p in (5.0, 6.0, 7.0):
        assert_allclose(ft.grad(cube_root)(p, True), 1 + p ** (-2 / 3) / 3, 1e-8)
    assert len(requests_made) == 1
    with pytest.raises(ft.TieError):
        ft.grad(cube_root)(5.0, False)


def test_a_search_is_refused_on_its_line():
    with pytest.raises(ft.TieError, match=r"if middle\*\*3 < p"):
        ft.grad(bisection)(0.4, 1e-10)
    assert ft.grad(bisection)(0.4, 0.3) == 0.0  # a few true steps


def test_a_gradient_inside_compiled_code_is_mended():
    @njit
    def slopes(points):
        return np.array([ft.grad(exprel)(x) for x in points])

    assert_allclose(slopes(np.array([0.0, 1.0])), [0.5, 1.0], rtol=1e-7)
    with ft.config(probe=False):
        assert slopes(np.zeros(1)) == 0.0


@pytest.mark.slow
def test_lanes_and_threads_are_mended():
    @njit(parallel=True)
    def slopes(points):
        out = np.empty(len(points))
        for i in prange(len(points)):
            out[i] = ft.grad(exprel)(points[i])
        return out

    points, expected = np.tile([0.0, 1.0], 4), np.tile([0.5, 1.0], 4)
    assert_allclose(slopes(points), expected, rtol=1e-7)
    assert_allclose(ft.vmap(ft.grad(exprel))(points), expected, rtol=1e-7)


@pytest.mark.slow
def test_several_inputs_aux_and_writes():
    @njit
    def f(pair, work, matrix):
        work[0] = exprel(pair[0]) * pair[1][1]
        value = work[0] + 3.0 * exprel(matrix[0, 1])
        matrix[1, 0] += 1.0
        return value, 7

    work, matrix = np.zeros(1), np.zeros((2, 2), order="F")
    gradient = ft.grad(f, (2, 0), has_aux=True)
    (in_matrix, in_pair), aux = gradient((0.0, np.array([1.0, 4.0])), work, matrix)
    assert_allclose(in_matrix, [[0.0, 1.5], [0.0, 0.0]], rtol=1e-7)
    assert_allclose([in_pair[0], *in_pair[1]], [2.0, 0.0, 1.0], rtol=1e-7)
    assert (aux, work[0], matrix.tolist()) == (7, 4.0, [[0.0, 0.0], [1.0, 0.0]])


@pytest.mark.slow
def test_probes_see_the_same_draws_and_leave_no_trace():
    seed, draw = njit(lambda: np.random.seed(5)), njit(lambda: np.random.normal())
    gradient = ft.grad(njit(lambda x: np.random.normal() * exprel(x)))
    seed()
    first, second = draw(), draw()
    seed()
    assert_allclose([gradient(0.0), draw()], [0.5 * first, second], rtol=1e-7)


@pytest.mark.slow
def test_probes_leave_typed_containers_as_one_call_does():
    @jitclass([("calls", int64), ("totals", float64[:])])
    class Counter:
        def __init__(self):
            self.calls, self.totals = 0, np.zeros(1)

    @njit
    def logging(x, log, counter):
        log.append(len(log))
        counter.calls += 1
        counter.totals[0] += 1.0
        return exprel(x)

    log, counter = typed.List([0]), Counter()
    assert_allclose(ft.grad(logging)(0.0, log, counter), 0.5, rtol=1e-7)
    assert (list(log), counter.calls, counter.totals[0]) == ([0, 1], 1, 1.0)


@pytest.mark.slow
def test_ties_that_follow_the_input_are_probed_once(requests_made):
    @njit
    def drained(x):
        level = 0.0
        for inflow in x:
            level = max(level + inflow - min(5.0, level + inflow), 0.0)
        return level + x[0] * x[1]

    for x in np.random.default_rng(0).uniform(size=(3, 9)):
        assert_allclose(ft.grad(drained)(x), [x[1], x[0], *[0.0] * 7])
    assert len(requests_made) == 1


@pytest.mark.slow
def test_products_with_the_hessian():
    v = np.array([1.0, -2.0])
    product = ft.hvp(logistic)(np.zeros(2), v, FEATURES, LABELS)
    assert_allclose(product, FEATURES.T @ FEATURES @ v / 4.0, rtol=1e-6)
    # Only the slope of this `abs` is needed, and not its value.
    assert_allclose(ft.hvp(njit(lambda x: abs(x[0] * x[0]) + x[1]))(np.zeros(2), v), [2.0, 0.0])


@pytest.mark.slow
def test_an_inner_gradient_is_mended_also_in_a_twin_from_the_disk(tmp_path):
    script = """
        import math, flattape as ft
        from numba import njit

        @njit
        def inner(x, p):
            return p if x == 0.0 else p * math.expm1(p * x) / (p * x)

        @njit
        def outer(p):
            return ft.grad(inner)(0.0, p)

        print(*ft.value_and_grad(outer)(3.0))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    for _ in range(2):
        printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
        assert_allclose([float(x) for x in printed.split()], [4.5, 3.0], rtol=1e-6)


@njit
def grown(p, state):
    state[0] *= exprel(p[0]) * p[1]
    return state[0]


@pytest.mark.parametrize("f", [grown, lambda p, state: grown(p, state)], ids=["njit", "lifted"])
def test_probes_start_from_the_arrays_that_the_call_got(f):
    for _ in range(2):
        state = np.full(20_000, 3.0)
        assert_allclose(ft.grad(f)(np.array([0.0, 2.0]), state), [3, 3])
        assert state[0] == 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_generators_and_lists_end_as_after_one_call():
    @njit
    def f(x, rng, log):
        log.append(rng.normal())
        return exprel(x) * log[-1]

    rng, log, draws = np.random.default_rng(1), [0.0], np.random.default_rng(1).normal(size=2)
    assert_allclose(ft.grad(f)(0.0, rng, log), draws[0] / 2)
    assert (log, rng.normal()) == ([0.0, draws[0]], draws[1])


@pytest.mark.slow
def test_ties_within_a_compiled_checkpointed_loop_are_probed():
    step = njit(lambda i, x, p: x + exprel(p[0]) * p[1])
    f, x = njit(lambda p: ft.checkpointed_loop(step, 0.0, 3, p)), np.array([0.0, 1.0])
    assert_allclose(ft.grad(f)(x), [1.5, 3])
    assert_allclose(ft.hvp(f)(x, np.array([1.0, 0.0])), [1, 1.5], 1e-6)


def test_a_few_harmless_ties_do_not_excuse_many():
    features, labels = np.vstack([np.zeros((2, 2)), FEATURES]), np.r_[0.0, 0.0, LABELS]
    ft.grad(logistic)(np.array([0.1, 0.2]), features, labels)
    assert_allclose(ft.grad(logistic)(np.zeros(2), features, labels), AT_ZERO, atol=1e-12)
