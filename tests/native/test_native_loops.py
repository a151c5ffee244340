"""The loops that native recording shortens: pure ones, running sums and linear stencils."""

import contextvars
import math

import numpy as np
import pytest
from numba import njit

import flattape as ft
import workloads
from tests.support import loop_fuzzing
from tests.support.checks import close


def size_of_tape(f, x, *args):
    """Beyond the inputs."""
    with ft.Tape() as tape:
        f(tape.var(x), *args)
    return tape.n_nodes - 1 - np.size(x), tape.n_edges


def agrees_with_eager(f, *args, argnums=0):
    with np.errstate(all="ignore"):
        wanted = ft.grad(f.py_func, argnums)(*args)
    close(ft.grad(f, argnums)(*args), wanted, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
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
    for atoms in range(1, 8):
        with pytest.raises(ZeroDivisionError):
            ft.grad(f)(np.tile(x[: 3 * atoms], 2))
    agrees_with_eager(f, x[:36])


@njit
def misfit(x, y, scale):
    total = scale
    for i in range(len(x)):
        total += math.sqrt(x[i]) * y[i] / scale
    return total


@pytest.mark.parametrize("step", [1, -2])
def test_a_wide_sum_of_any_length_is_rounded_as_the_plain_one(step):
    for size in range(20):
        x, y = (2.0 + workloads.wave(size))[::step], workloads.wave(size, 0.3)[::step]
        assert ft.value_and_grad(misfit)(x, y, 0.7)[0] == misfit(x, y, 0.7)
        for argnums in ((0,), (1, 2)):
            found, wanted = (ft.grad(f, argnums)(x, y, 0.7) for f in (misfit, misfit.py_func))
            close(np.hstack(found), np.hstack(wanted))


def test_a_wide_sum_lays_its_edges_out_in_runs():
    with ft.Tape() as tape:
        misfit(tape.var(np.ones(4)), tape.var(np.ones(4)), 1.0)
    assert tape.expr_index.tolist() == [*range(1, 9)]


def test_one_odd_entry_in_any_lane_of_a_wide_sum():
    @njit
    def f(x, place, is_only_active):
        y = np.ones(len(x)) if is_only_active else x * x
        y[place] = x[0] if is_only_active else 0.0
        return misfit(y, y, 2.0) + misfit(y, np.arange(1.0 * len(x)), 2.0)

    for place in range(13):
        for is_only_active in (False, True):
            agrees_with_eager(f, 2.0 + workloads.wave(13), place, is_only_active)


def test_a_wide_sum_over_nodes_that_lie_as_its_words_do_or_otherwise():
    @njit
    def f(x, order, places):
        y, total = x[order], 0.0
        for i in places:
            total += y[i] * y[i] * y[len(y) - 1 - i]
        for i in range(len(y) // 3):
            total += y[3 * i] * y[len(y) - 1 - 2 * i]
        return total

    rng, straight = np.random.default_rng(0), np.arange(30)
    for order in (straight, 29 - straight, straight // 2, rng.permutation(30)):
        for places in (straight, 29 - straight, 0 * straight, rng.integers(30, size=41)):
            agrees_with_eager(f, workloads.wave(30), order, places)


def test_a_sum_that_data_ends_reads_no_further():
    @njit
    def f(x, places):
        total = 0.0
        for i in places:
            if x[i] < 0.0:
                break
            total += x[i] * x[i]
        return total

    close(ft.grad(f)(np.array([3.0, -1.0]), np.array([0, 1, *[2**40] * 9])), [6.0, 0.0])


def test_a_sum_that_an_error_ends_follows_no_further_index():
    @njit
    def f(x, places, counts):
        total = 0.0
        for i in range(len(x)):
            total += 1.0 / x[i] * counts[places[i]]
        return total

    with pytest.raises(ZeroDivisionError):
        ft.grad(f)(1.0 - np.arange(8.0), np.array([0, *[2**40] * 7]), np.arange(2))


def test_a_stencil_that_reads_what_it_writes():
    @njit
    def smooth(target, source):
        for i in range(len(target)):
            target[i] = 0.5 * source[i] + 0.25 * source[i + 1]

    @njit
    def f(x, start):
        y = 2.0 * x
        for _ in range(3):
            smooth(y[start : start + 30], y[7:])
        return np.sum(y * y)

    for start in range(16):
        agrees_with_eager(f, workloads.wave(50), start)


def test_a_stencil_over_a_break_in_the_nodes():
    @njit
    def f(x, place, is_active):
        y, out = 2.0 * x, np.zeros(len(x))
        z = np.ones(len(x))
        y[place], z[-place] = (x[0] if is_active else 1.0), x[1]
        for i in range(len(x) - 1):
            out[i] = y[i] - 3.0 * y[i + 1] + z[i]
        return np.sum(out * out)

    for place in range(20):
        for is_active in (False, True):
            agrees_with_eager(f, workloads.wave(20), place, is_active)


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


@pytest.mark.slow
def test_settings_that_outlive_their_block(shim):
    f = njit(lambda x: np.sum(np.square(np.diff(x))))
    gradient, x = ft.grad(f), workloads.wave(400_000)
    with ft.config(device="cuda"):
        context = contextvars.copy_context()
    close(context.run(njit(lambda x: gradient(x)), x), ft.grad(f.py_func)(x), atol=1e-12)


@njit("f8(f8[::1], i8)")
def product_from(x, i):
    return 1.0 if i == len(x) else x[i] * product_from(x, i + 1)


def test_a_recursion_with_a_signature():
    close(ft.grad(product_from)(np.array([2.0, 3.0]), 0), [3.0, 2.0])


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
