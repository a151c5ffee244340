"""Gradients that are taken inside `@njit` code."""

import math
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numba import njit, prange
from numba.core.errors import NumbaWarning, TypingError

import flattape as ft
from flattape.native.runtime import slots
from tests.support.checks import by_differences, close

X = np.array([0.5, -1.5, 2.0, 0.8])


@njit
def bowl(x, centre, scale=2.0):
    if x[0] > 100:
        raise ValueError("far out", x[0])
    return scale * np.sum((x - centre) ** 2) + np.sum(np.exp(0 * x))


gradient_of_bowl = ft.grad(bowl)


@njit
def descend(gradient, x, centre):
    for _ in range(200):
        x = x - 0.1 * gradient(x, centre)
    return x


def test_an_optimiser_runs_without_python():
    close(descend(gradient_of_bowl, np.zeros(4), X), X)
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
    descend(gradient_of_bowl, np.zeros(4), X)
    sys.setprofile(None)
    assert not [name for name in calls if "flattape" in name and name != __file__]
    assert bowl(X, X) == 4.0  # its plain compilation is as it was


def test_made_inside_with_options():
    @njit
    def with_aux(a, pair, n):
        return a * pair[0] * pair[1].sum() * n, (a * a, pair[1] * a)

    @njit
    def caller(x):
        (value, aux), gradients = ft.value_and_grad(with_aux, (1, 0), True)(3, (x[0], x[::2]), 2)
        return value, aux, gradients, ft.grad(bowl, argnums=1)(x, x.astype(np.float32) * 0, scale=1)

    value, aux, ((of_first, of_array), of_a), of_centre = caller(X)
    assert (value, aux[0], of_first, of_a) == (7.5, 9.0, 15.0, 2.5)
    close([aux[1], of_array], [[1.5, 6], [3, 3]])
    assert of_centre.dtype == np.float32
    close(of_centre, -2 * X, rtol=1e-6)


def test_writes_reach_the_callers_arrays_as_values():
    @njit
    def f(x, work):
        work[:] = x * x
        x[0] = work[1]
        return work.sum()

    g = ft.grad(f)
    for call in (g, njit(lambda x, work: g(x, work))):
        x, work = X.copy(), np.zeros(4)
        close(call(x, work), 2 * X)
        close([x, work], [[2.25, *X[1:]], X * X])
        with pytest.raises(ft.ArgumentError, match="two of its arguments share"):
            call(x, x)


def test_exceptions_and_refusals_give_the_tape_back():
    narrow = ft.grad(njit(lambda a: float(np.float32(a))))

    @njit
    def forgiving(x):
        failures = 0
        for _ in range(1000):  # more than there are slots
            try:
                gradient_of_bowl(x + 200, x)
            except Exception:
                failures += 1
        return failures

    assert forgiving(X) == 1000
    with pytest.raises(ValueError) as caught:
        descend(gradient_of_bowl, X + 200, X)
    assert caught.value.args == ("far out", 200.5)
    with pytest.raises(ft.LostDerivativeError, match="float32"):
        njit(lambda a: narrow(a))(1.0)
    assert not slots._table[:, slots.OWNER].any()


def test_an_exception_frees_the_copy_of_the_argument():
    x = np.full(100_000, 200.0)
    tracemalloc.start()
    for _ in range(20):
        with pytest.raises(ValueError, match="far out"):
            gradient_of_bowl(x, 0.0)
        if _ == 0:
            after_one = tracemalloc.get_traced_memory()[0]
    growth = tracemalloc.get_traced_memory()[0] - after_one
    tracemalloc.stop()
    assert growth < x.nbytes


def test_max_bytes_holds_inside_compiled_code():
    x = np.zeros(100_000)
    close(descend(gradient_of_bowl, x, x), x)
    with ft.config(max_bytes=100_000), pytest.raises(ft.TapeMemoryError, match="max_bytes=100,000"):
        descend(gradient_of_bowl, x, x)
    close(descend(gradient_of_bowl, x[:4], X), X)


@pytest.mark.slow
def test_threads_and_prange():
    @njit(parallel=True)
    def rows(points):
        out = np.empty_like(points)
        for i in prange(len(points)):
            out[i] = gradient_of_bowl(points[i], 1.0)
        return out

    points = np.random.default_rng(0).normal(size=(200, 5000))
    close(rows(points), 4 * (points - 1))
    wrong = []

    def work(point):
        wrong.extend(not np.array_equal(gradient_of_bowl(point, 0.0), 4 * point) for _ in range(99))

    threads = [threading.Thread(target=work, args=(point,)) for point in points[:8]]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(wrong) == 8 * 99 and not any(wrong)


def test_a_refusal_inside_prange_is_at_least_printed(capfd):
    g = ft.grad(njit(lambda a: float(np.float32(a))))

    @njit(parallel=True)
    def slopes(out):
        for i in prange(len(out)):
            out[i] = g(1.0) if i == len(out) - 1 else 0.0

    try:
        slopes(np.zeros(100))
    except Exception as error:  # the calling thread happened to run that part
        print(error.__cause__ or error, file=sys.stderr)
    assert "Narrowing a traced value to float32" in capfd.readouterr().err


def test_blocks_inside_compiled_code():
    g = ft.grad(njit(lambda a: np.sum((a @ a) ** 2)))
    a = np.random.default_rng(0).normal(size=(40, 40))
    close(njit(lambda a: g(a))(a), 2 * (a @ a @ a.T + a.T @ a @ a), rtol=1e-9)
    outer = njit(lambda a: np.sum(g(a) * a))  # four times the function
    close(ft.grad(outer)(a), 4 * g(a), rtol=1e-9)


@pytest.mark.slow
def test_differentiating_through_a_compiled_gradient():
    @njit
    def energy(position, stiffness):
        return np.sum(stiffness * position**4) + math.cos(position[0] * position[1])

    force = ft.grad(energy)

    @njit
    def trajectory(x):
        position = x[:2].copy()
        for _ in range(5):
            position -= 0.01 * force(position, x[2:])
        return energy(position, x[2:])

    close(ft.grad(trajectory)(X), by_differences(trajectory, X), rtol=1e-7)
    second = ft.grad(ft.grad(njit(lambda a: a**5)))
    third = njit(lambda a: second(a))
    assert (third(2.0), ft.grad(third)(2.0)) == (160.0, 240.0)


def test_a_refusal_outside_frees_the_tape_inside():
    inner = ft.grad(njit(lambda a, b: a * np.float32(b)))
    with pytest.raises(ft.LostDerivativeError, match="float32"):
        ft.grad(njit(lambda b: inner(1.0, b)))(2.0)
    assert not slots._table[:, slots.OWNER].any()


@pytest.mark.parametrize(
    ("g", "text"),
    [
        (ft.grad(lambda x: x[0]), "put @njit on"),
        (ft.grad(njit(lambda x: x)), "needs one number"),
        (ft.grad(njit(lambda x: x[0]), 1), "argnums=1"),
        (ft.grad(njit(lambda x: x[0]), has_aux=True), "a pair"),
    ],
)
def test_mistakes_are_named_when_the_caller_is_compiled(g, text):
    with pytest.raises(TypingError, match=text):
        njit(lambda x: g(x))(X)


def cached_caller(x):
    return gradient_of_bowl(x, 0.0)


def test_numba_does_not_cache_a_caller_whose_twin_could_go_stale():
    with pytest.warns(NumbaWarning, match="Cannot cache"):
        close(njit(cache=True)(cached_caller)(X), 4 * X)
