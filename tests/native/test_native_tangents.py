"""`hvp` of compiled code, whose inner level carries tangents, against eager recording."""

import math

import numpy as np
import pytest
from numba import njit

import flattape as ft
import workloads
from rivals import problems
from tests.support.checks import close


def agrees_with_eager(f, x, *args):
    v = workloads.wave(x.size, 3.0)
    with np.errstate(all="ignore"):
        wanted = ft.hvp(f.py_func)(x.copy(), v, *args)
    close(ft.hvp(f)(x.copy(), v, *args), wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["garch", "lennard_jones", "advection", "determinant"])
def test_workloads(name):
    _, f, x, args = problems.problem(name, is_small=True)
    agrees_with_eager(f, x, *args)


def test_what_is_passive_or_zero_spoils_nothing():
    @njit
    def f(x, data):
        return x[0] ** data[0] + x[1] * x[0] * math.sqrt(data[1]) + x[1] * math.sqrt(x[2] * data[1])

    agrees_with_eager(f, np.array([-2.0, 3.0, 4.0]), np.array([3.0, 0.0]))


@njit
def rotated(x, work):
    for i in range(len(x)):
        work[i] = x[i - 1] if i % 3 else math.sin(x[i]) * x[i - 1]
    x[0] = 2.0 * work[0]
    return np.sum(work * x * x)


@pytest.mark.parametrize("size", [5, 4095, 4096, 30_000])
def test_values_in_memory_however_the_tape_grows(size):
    x, work, v = workloads.wave(size), np.zeros(size), workloads.wave(size, 3.0)
    plain_x, plain_work = x.copy(), work.copy()
    rotated(plain_x, plain_work)
    wanted = ft.jvp(lambda x: ft.grad(rotated)(x, np.zeros(size)), (x.copy(),), (v,))[1]
    close(ft.hvp(rotated)(x, v, work), wanted, rtol=1e-9, atol=1e-12)
    close(x, plain_x)
    close(work, plain_work)


def test_a_result_that_is_an_input_or_a_constant():
    @njit
    def f(x, way):
        return x[1] if way == 0 else 2.0 if way == 1 else x[0] * x[1]

    for way in range(3):
        agrees_with_eager(f, np.array([2.0, 3.0]), way)


def test_a_full_tape_is_an_error_and_the_next_call_works():
    x = workloads.wave(30_000)
    with ft.config(max_bytes=10**6), pytest.raises(ft.TapeMemoryError):
        ft.hvp(rotated)(x.copy(), x, np.zeros(len(x)))
    agrees_with_eager(rotated, x[:9], np.zeros(9))


def test_a_carried_value_that_only_steers_gets_no_nodes():
    @njit
    def f(x):
        drift, out = 0.0, np.zeros(len(x))
        for i in range(len(x)):
            drift = 0.5 * drift + x[i] * x[i]
            out[i] = x[i] if drift > 0.6 else 0.0
        return out[-1]

    with ft.Tape() as tape:
        f(tape.var(np.ones(9)))
    assert tape.n_edges == 0
