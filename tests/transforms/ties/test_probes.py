"""When a function runs again, how often, and that it leaves no trace."""

import itertools
import math
import random
import threading
import tracemalloc
import types
import warnings

import numpy as np
import pytest
from scipy import special

import flattape as ft

FEATURES = np.random.default_rng(0).normal(size=(200, 5))
STEPS = 0


def softplus(x):
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


def runs_of(f, *args):
    """Count the calls that one gradient makes, with a counter that no probe can wind back."""
    counter = itertools.count()
    ft.grad(lambda *args: (next(counter), f(*args))[1])(*args)
    return next(counter)


def newton(p, x=30.0):
    while abs(x * x - p) > 1e-12:
        x -= (x * x - p) / (2 * x)
    return x


def series(x):
    total, term, k = 1.0, 1.0, 0
    while abs(term) > 1e-17:
        k += 1
        term *= x / k
        total += term
    return total


def fixed_point(p, x=0.0):
    while abs(p * math.cos(x) - x) > 1e-10:
        x = p * math.cos(x)
    return x


@pytest.mark.parametrize(
    "f",
    [
        softplus,
        newton,
        series,
        fixed_point,
        lambda p: np.sum(np.maximum(p * FEATURES - 0.1, 0.0)),
        lambda p: np.sum(np.sqrt((p * FEATURES[:, :1] - p * FEATURES[:, 0]) ** 2)),
        lambda p: sum(max(p * 0.0, 0.0) for _ in range(9)),
        lambda p: abs(p - 0.9) + np.clip(2 * p, 0.0, 1.0),
    ],
)
def test_without_a_suspect_a_function_runs_once(f):
    assert runs_of(f, 0.9) == 1


@pytest.mark.parametrize(
    "relu", [lambda z: np.maximum(z, 0), lambda z: z * (z > 0), lambda z: np.clip(z, 0, None)]
)
def test_a_network_that_starts_at_zero_runs_once(relu):
    def loss(layers):
        hidden = FEATURES
        for weights, biases in layers[:-1]:
            hidden = relu(hidden @ weights + biases)
        logits = hidden @ layers[-1][0] + layers[-1][1]
        logits = logits - logits.max(axis=1, keepdims=True)
        return np.sum(np.log(np.exp(logits).sum(axis=1)) - logits[:, 0])

    hidden = [(np.random.default_rng(i).normal(size=(5, 5)), np.zeros(5)) for i in range(3)]
    assert runs_of(loss, [*hidden, (np.zeros((5, 3)), np.zeros(3))]) == 1


def test_newton_in_a_very_sensitive_input_runs_once():
    def anomalies(period):
        mean = 2 * np.pi * np.linspace(100.0, 9000.0, 60) / period % (2 * np.pi)
        x, todo = mean + 0.25 * np.sign(np.sin(mean)), np.ones(60, bool)
        while todo.any():
            x[todo] -= (x - 0.3 * np.sin(x) - mean)[todo] / (1 - 0.3 * np.cos(x[todo]))
            todo = np.abs(x - 0.3 * np.sin(x) - mean) > 1e-13
        return np.sum(np.cos(x))

    assert {runs_of(anomalies, period) for period in np.linspace(11.03, 12.01, 20)} == {1}


def test_probes_are_few_and_can_be_turned_off():
    assert runs_of(lambda w: softplus(w[0]) + w[1], np.zeros(2)) <= 7
    with ft.config(probe=False):
        assert runs_of(softplus, 0.0) == 1
        assert ft.grad(softplus)(0.0) == 1
    with pytest.raises(ft.ArgumentError, match="probe cannot be 'no'"), ft.config(probe="no"):
        pass


def test_probes_start_where_the_call_did_and_leave_what_it_left():
    log, model, start = [], types.SimpleNamespace(gain=2.0), STEPS

    def f(x, work):
        global STEPS
        STEPS += 1
        log.append("ran")
        model.gain *= 3
        work += 1.0
        result = model.gain * work[0] * softplus(x[0])
        x += 5.0
        return result

    x, work = np.zeros(1), np.ones(2)
    assert ft.grad(f)(x, work) == pytest.approx([6.0])
    assert (log, model.gain, STEPS - start) == (["ran"], 6.0, 1)
    assert (x.tolist(), work.tolist()) == ([5.0], [2.0, 2.0])


@pytest.mark.parametrize("source", ["argument", "numpy", "random"])
def test_probes_see_the_same_draws(source):
    def draw(rng):
        return {"argument": rng.normal, "numpy": np.random.normal, "random": random.random}[
            source
        ]()

    def seeded():
        np.random.seed(1)
        random.seed(1)
        return np.random.default_rng(1)

    rng, points = seeded(), (1.0, 0.0, 2.0, 0.0, 0.0)
    gradient = ft.grad(lambda w, rng: softplus(w * draw(rng)))
    found = [gradient(w, rng) for w in points]
    rng = seeded()
    assert found == pytest.approx([(c := draw(rng)) * special.expit(c * w) for w in points])


def test_a_solver_that_keeps_its_last_solution():
    class Solver:
        x = 0.2

        def __call__(self, p):
            self.x = ft.stop_gradient(root := fixed_point(p, self.x))
            return root

    gradient = ft.grad(Solver())
    assert [gradient(0.9) for _ in range(3)] == pytest.approx([0.4887132] * 3, rel=1e-5)


def test_classes_sets_and_other_threads_lose_nothing():
    class Model:
        calls = 0

    seen, log, turn, done = set(), [], threading.Semaphore(0), threading.Semaphore(0)

    def f(w):
        Model.calls += 1
        seen.add(len(seen))
        turn.release()
        done.acquire()
        return softplus(w) + 0 * len(log)

    def write():
        while turn.acquire() and not ended:
            log.append(next(counter))
            done.release()

    ended = False
    counter, thread = itertools.count(), threading.Thread(target=write, daemon=True)
    thread.start()
    assert ft.grad(f)(0.0) == pytest.approx(0.5)
    ended = True
    turn.release()
    thread.join()
    assert (Model.calls, seen, log) == (1, {0}, list(range(next(counter))))


def test_state_that_was_not_saved_is_refused_if_it_matters():
    state = np.ones(20_000)

    def f(w):
        state[:] += 1
        return state[0] * w if w else 0.0

    with pytest.raises(ft.NotRepeatableError):
        ft.grad(f)(0.0)
    assert state[0] == 2


def test_a_function_that_cannot_be_repeated_is_refused():
    counter = itertools.count(1)
    with pytest.raises(ft.NotRepeatableError, match="probe=False"):
        ft.grad(lambda w: w * next(counter) if w else 0.0 * next(counter))(0.0)


def test_what_a_probe_raises_or_warns_is_not_the_users():
    def f(x):
        if x < 0:
            raise ValueError("negative")
        if x > 0:
            warnings.warn("positive", stacklevel=1)
        return 3 * x if x else 0.0

    def only_here(x):
        assert x == 2
        return x * x

    with warnings.catch_warnings(action="error"):
        assert ft.grad(f)(0.0) == pytest.approx(3)
        assert ft.grad(only_here)(2.0) == 4


def test_notes_are_bounded():
    def peak(count):
        def f(x):
            for _ in range(count):
                if x < 0.0:
                    return -x
            return x

        tracemalloc.start()
        ft.grad(f)(0.0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(10_000) * 1.2 > peak(60_000)
