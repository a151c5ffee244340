"""Very many calls, also failing ones, in flat memory."""

import gc
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape.eager.values.borrowed import loans
from flattape.native.runtime import requests, slots
from flattape.tape.words import tags_in_use
from tests.support.stress import X, compiled_rosenbrock, finish, rosenbrock, rosenbrock_loop, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
WORK, MATRIX = np.zeros(4), np.random.default_rng(0).normal(size=(40, 4))


def stores(x, work):
    work[:] = x * x
    return np.sum(np.tanh(MATRIX @ np.outer(work, MATRIX[:, 0])))


def raises(x, work):
    work[0] = x[0] * x[1]
    if work[0] < 0:
        raise ValueError("negative")
    return work[0]


def narrows(x):
    return float(np.float32(x[0])) * x[1]


def limited(g, x):
    with ft.config(max_bytes=150):
        g(x)


def failing(error, call, *args):
    def fail():
        with suppress(error):
            call(*args)
            pytest.fail("it did not raise")

    return fail


compiled_gradient = ft.grad(compiled_rosenbrock)
CALLS = {
    "eager scalars": partial(ft.grad(rosenbrock_loop), X),
    "eager arrays": partial(ft.grad(rosenbrock), X),
    "eager, borrowing": partial(ft.grad(stores), X, WORK),
    "eager, new closures": lambda: ft.grad(lambda x: x[0] * x[1])(X),
    "native": partial(compiled_gradient, X),
    "native, new transforms": lambda: ft.grad(compiled_rosenbrock)(X),
    "native, pullback": lambda: ft.vjp(compiled_rosenbrock, X)[1](1.0),
    "native, nested": partial(ft.hvp(compiled_rosenbrock), X, X),
    "jit": partial(ft.jit(ft.grad(rosenbrock)), X),
    "eager, raising": failing(ValueError, ft.grad(raises), X, WORK),
    "eager, refused": failing(ft.NoRuleError, ft.grad(lambda x: np.fft.rfft(x)[0].real), X),
    "eager, limited": failing(ft.TapeMemoryError, limited, ft.grad(rosenbrock), X),
    "native, raising": failing(ValueError, ft.grad(njit(raises)), X, WORK),
    "native, raising in jacobian": failing(ValueError, ft.jacobian(njit(raises)), X, WORK),
    "native, refused": failing(ft.LostDerivativeError, ft.grad(njit(narrows)), X),
    "native, refused in jacobian": failing(ft.LostDerivativeError, ft.jacobian(njit(narrows)), X),
    "native, limited": failing(ft.TapeMemoryError, limited, compiled_gradient, X),
    "jit, raising": failing(ValueError, ft.jit(ft.grad(raises)), X, WORK),
}


def resident_bytes():
    gc.collect()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])


def repeat(name):
    call = CALLS[name]
    for _ in range(3000):
        call()
    before = resident_bytes()
    for _ in range(100_000):
        call()
    growth = resident_bytes() - before
    print(f"{name}: {growth:,} bytes")
    assert growth < 1_000_000  # the smallest allocation in each call would make 1,600,000
    assert not (tags_in_use or loans or requests.recordings or slots._table[:, slots.OWNER].any())


@pytest.mark.parametrize("transform", [ft.grad, ft.jacobian])
def test_an_exception_leaves_no_reference_to_the_arguments(transform):
    work = np.zeros(4)
    fail, count = failing(ValueError, transform(njit(raises)), X, work), sys.getrefcount(work)
    for _ in range(5):
        fail()
    assert sys.getrefcount(work) == count


@pytest.mark.long
@pytest.mark.parametrize("name", CALLS)
def test_a_hundred_thousand_calls(name):
    """In a new process, which has no freed memory to hide a leak in."""
    print(*finish(start(repeat, name)))
