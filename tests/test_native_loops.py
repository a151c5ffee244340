"""The loops that native recording shortens: pure ones, running sums and linear stencils."""

import contextvars
import math

import numpy as np
import pytest
from numba import njit

import flattape as ft
import loop_fuzzing
import workloads
from support import close


def size_of_tape(f, x, *args):
    """Beyond the inputs."""
    with ft.Tape() as tape:
        f(tape.var(x), *args)
    return tape.n_nodes - 1 - np.size(x), tape.n_edges


def agrees_with_eager(f, *args, argnums=0):
    with np.errstate(all="ignore"):
        wanted = ft.grad(f.py_func, argnums)(*args)
    close(ft.grad(f, argnums)(*args), wanted, rtol=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_random_loops(seed):
    loop_fuzzing.check(loop_fuzzing.generate(seed), second_order=seed == 1)


@pytest.mark.parametrize("name", ["garch", "predator_prey"])
def test_a_recurrence_in_a_few_parameters_is_one_node(name):
    f, x, args = workloads.WORKLOADS[name]
    assert size_of_tape(f, x, *args) == (1, 4)


@njit
def smoothed(p, data):
    level, total = p[1], 0.0
    for y in data:
        level = p[0] * level + y
        total += math.sqrt(abs(level))
    return total + level


def test_active_data_late_in_a_loop():
    def last_is_active(p, f):
        return f(p, np.append(np.ones(9), p[0]))

    p = np.array([0.5, 2.0])
    close(ft.grad(last_is_active)(p, smoothed), ft.grad(last_is_active)(p, smoothed.py_func))


def test_zero_wins():
    @njit
    def f(p, data):
        level = p[0]
        for y in data:
            level = math.sqrt(level) * y + p[1] * y
        return level

    @njit
    def summed(x):
        total = 0.0
        for i in range(1, len(x)):
            total += math.sqrt(x[i]) * x[i - 1]
        return total

    agrees_with_eager(f, np.array([0.0, 3.0]), np.array([0.0, 2.0, 1.0]))
    agrees_with_eager(summed, np.array([1.0, 2.0, 0.0, 0.0, 3.0]))


def test_a_slope_that_overflows_only_forwards():
    @njit
    def f(x, factors):
        for factor in factors:
            x = math.sin(x * factor)
        return x

    close(ft.grad(f)(0.0, np.array([1e200, 1e200, 1e-200, 1e-100])), 1e100)


def test_a_first_state_is_forgotten_but_a_tiny_one_is_not():
    agrees_with_eager(smoothed, np.array([0.8, 2.0]), np.ones(5000))

    @njit
    def f(x, factors):
        for factor in factors:
            x = x * factor
        return x

    close(ft.grad(f)(1.0, np.array([1e-160, 1e-150, 1e200])), 1e-110, rtol=1e-9)


def test_what_a_loop_leaves_passive_stays_so():
    @njit
    def f(x, n):
        level = 1.0
        for i in range(n):
            level = 0.5 * level + (x if i == 5 else 1.0)
        return x * np.float32(level)

    assert ft.grad(f)(3.0, 3) == 1.875
    with pytest.raises(ft.LostDerivativeError):
        ft.grad(f)(3.0, 7)


def test_a_running_sum_is_one_node_however_the_tape_grows():
    @njit
    def f(x, scale):
        total = 0.0
        for y in x:
            total += scale * y * y
        return total

    x = workloads.wave(300_000)
    with ft.config(max_bytes=40 * len(x)):
        assert size_of_tape(f, x, 2.0) == (1, len(x))
        slopes = ft.grad(f, (0, 1))(x, 2.0)
    close(slopes[0], 4.0 * x)
    close(slopes[1], x @ x)
    with ft.config(max_bytes=25 * len(x)), pytest.raises(ft.TapeMemoryError):
        ft.grad(f)(x, 2.0)


def test_an_error_within_a_loop():
    f, x, _ = workloads.WORKLOADS["lennard_jones"]
    with pytest.raises(ZeroDivisionError):
        ft.grad(f)(np.tile(x[:6], 2))
    agrees_with_eager(f, x[:12])


@njit
def stencil(x, factors):
    y = x.copy()
    for factor in factors:
        for i in range(1, len(x)):
            y[i] = factor * y[i - 1] + x[i]
    return y[-1] + 0.0 * y[-2]


@pytest.mark.parametrize("factors", [[0.5, 2.0], [0.0], [np.inf]])
def test_repeated_nodes(factors):
    agrees_with_eager(stencil, 2.0 + workloads.wave(40), np.array(factors))


def test_a_stencil_beside_a_block():
    @njit
    def f(x, matrix):
        return np.sum((matrix @ (x[1:] - 2.0 * x[:-1]).reshape(40, 40)) ** 2)

    agrees_with_eager(f, workloads.wave(1601), workloads.wave(1600, 0.3).reshape(40, 40))


def test_settings_that_outlive_their_block(shim):
    f = njit(lambda x: np.sum(np.square(np.diff(x))))
    gradient, x = ft.grad(f), workloads.wave(400_000)
    with ft.config(device="cuda"):
        context = contextvars.copy_context()
    close(context.run(njit(lambda x: gradient(x)), x), ft.grad(f.py_func)(x), atol=1e-12)


def test_a_recursion_leaves_the_counts_of_references_as_they_were():
    @njit
    def rest(x, i):
        return 0.0 if i == len(x) else x[i] - x[i] * rest(x, i + 1) * rest(x, i + 1)

    @njit
    def f(x):
        y = 0.5 * x
        return rest(y, 0) + np.sum(x * 3.0) + y[0]

    close(ft.grad(f)(np.array([1.0, 2.0])), [3.5, 2.5])


def test_the_tape_fills_up_at_every_place_in_turn():
    @njit
    def f(x):
        total = 0.0
        for _ in range(3):
            total += np.sum(x) * np.sum(np.sin(0.5 * x))
        return total

    def record(x, max_bytes):
        with ft.Tape(max_bytes=max_bytes) as tape:
            f(tape.var(x))
        assert tape.nbytes <= max_bytes
        return tape.nbytes

    x = workloads.wave(30)
    needed = record(x, 10**6)
    for max_bytes in range(needed - 3000, needed, 7):
        with pytest.raises(ft.TapeMemoryError):
            record(x, max_bytes)
    for size in range(900, 3000, 97):
        agrees_with_eager(f, workloads.wave(size))
