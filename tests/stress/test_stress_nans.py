"""Data that looks like handles: signalling NaNs, and the handles of tapes that have ended."""

import numpy as np
import pytest
from numba import njit

import flattape as ft
from tests.support.checks import close

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # as in the plain call
X = np.array([0.5, -1.25, 2.0, 0.75])
R_NA = 0x7FF00000000007A2


def floats(*bits):
    return np.array(bits, np.uint64).view(np.float64)


def stale_handles():
    with ft.Tape() as tape:
        return tape.var(X).words[:3].copy()


ODD = {
    "R's NA": lambda: floats(R_NA, R_NA | 1 << 63, R_NA | 1 << 51),
    "extremes": lambda: floats(0x7FF0000000000001, 0x7FF7FFFFFFFFFFFF, 0xFFFFFFFFFFFFFFFF),
    "C's and Fortran's": lambda: floats(0x7FF4000000000000, 0x7FF4000000000001, 0xFFF4 << 48),
    "stale": stale_handles,
}


def skips(x, data, work):
    total = 0.0
    for i in range(len(data)):
        work[i] = data[i]
        if not np.isnan(work[i]):
            work[i] *= x[i % 4] * x[0]
            total += work[i]
    return total


def masks(x, data, work):
    work[:] = data
    work[3:] *= x[np.arange(3, 8) % 4] * x[0]
    return np.nansum(work)


def selects(x, data, work):
    return np.sum(np.where(np.isnan(data), 0.0, data * np.tile(x, 2) * x[0]))


compiled = njit(skips)
TRANSFORMS = {
    "scalars": ft.grad(skips),
    "arrays": ft.grad(masks),
    "where": ft.grad(selects),
    "native": ft.grad(compiled),
    "native within": ft.grad(lambda x, *args: compiled(x * 1.0, *args)),
    "nested": lambda x, *args: ft.hvp(masks)(x, x, *args),  # it is quadratic
    "jit": ft.jit(ft.grad(selects)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_they_are_nans_and_keep_their_bits(name):
    for odd in ODD.values():
        data, work = np.append(odd(), [1.0, 2.0, 3.0, 4.0, 5.0]), np.zeros(8)
        before = data.tobytes()
        close(TRANSFORMS[name](X, data, work), [10.75, 1.5, 2.0, 3.0])
        assert data.tobytes() == before
        assert name in ("where", "jit") or work[:3].tobytes() == data[:3].tobytes()


@pytest.mark.parametrize("name", ODD)
def test_as_inputs_and_results(name):
    x = np.append(ODD[name](), 3.0)
    value, gradient = ft.value_and_grad(lambda x: np.nansum(x * 2.0))(x)
    assert (value, gradient.tolist()) == (6.0, [0, 0, 0, 2])
    assert ft.hessian(lambda x: x[3] ** 2)(x).ravel().tolist() == [0] * 15 + [2]
    value, gradient = ft.value_and_grad(lambda y: x[1] + y)(1.0)
    assert np.isnan(value) and gradient == 1.0


def test_leftovers_of_this_very_tape_in_an_empty_array():
    """NumPy hands out again the memory of an array of handles that has just been freed."""

    def f(x):
        for _ in range(5):
            (x * x)[::-1].copy()
            scratch = np.empty(4)
            scratch[:2] = 1.0, 2.0
            x = x * float(np.sort(scratch[:2])[0]) + np.linalg.norm(scratch[:2])
            half = np.empty(4)
            half[:2] = x[:2]
        return np.sum(half[:2] * x[2:])

    close(ft.grad(f)(X), np.roll(X, 2) + 5 * 5**0.5)


@pytest.mark.parametrize("name", [name for name in ODD if name != "stale"])
def test_no_tag_of_a_compiled_gradient_is_a_well_known_nan(name):
    data = np.append(ODD[name](), [1.0, 2.0, 3.0, 4.0, 5.0])
    for _ in range(300):  # a slot takes its tags in turn
        work = np.zeros(8)
        close(TRANSFORMS["native"](X, data, work), [10.75, 1.5, 2.0, 3.0])
        assert work[:3].tobytes() == data[:3].tobytes()
