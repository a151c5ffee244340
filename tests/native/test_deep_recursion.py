"""A recursion that is too deep for a twin raises, and does not overflow the stack."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numba import njit

import flattape as ft
from tests.support.checks import close

ENDLESS = 10**9


@njit
def annuity(discount, periods):
    if periods == 0:
        return 1.0
    return 1.0 + discount * annuity(discount, periods - 1)


def on_a_thread(stack_bytes, call, *args):
    before = threading.stack_size(stack_bytes)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call, *args).result()
    finally:
        threading.stack_size(before)


def check_refused(call, *args):
    with pytest.raises(ft.TapeMemoryError, match=r"too deep(.|\n)*threading\.stack_size") as caught:
        on_a_thread(2**20, call, *args)
    assert __file__ in str(caught.value)


@pytest.mark.parametrize(
    ("derivative", "expected"),
    [
        (ft.grad(annuity), 4.0),
        (ft.grad(lambda x, n: 2 * annuity(x, n)), 8.0),
        pytest.param(lambda x, n: ft.hvp(annuity)(x, 1.0, n), 16.0, marks=pytest.mark.slow),
        pytest.param(ft.hessian(annuity), 16.0, marks=pytest.mark.slow),
        pytest.param(njit(lambda x, n: ft.grad(annuity)(x, n)), 4.0, marks=pytest.mark.slow),
    ],
)
def test_each_thread_has_its_own_depth(derivative, expected):
    close(derivative(0.5, 100), expected)
    close(on_a_thread(2**27, derivative, 0.5, 100_000), expected)
    check_refused(derivative, 0.5, 100_000)
    close(on_a_thread(2**20, derivative, 0.5, 500), expected)


def test_the_main_thread_and_the_line():
    resource = pytest.importorskip("resource")
    if not 0 < resource.getrlimit(resource.RLIMIT_STACK)[0] <= 2**28:
        pytest.skip("this stack could take all the memory")
    with pytest.raises(ft.TapeMemoryError, match=r"discount \* annuity"):
        ft.grad(annuity)(0.5, ENDLESS)


@njit
def even(x, n):
    if n == 0:
        return x
    return math.sin(odd(x, n - 1))


@njit
def odd(x, n):
    if n == 0:
        return x
    return math.cos(even(x, n - 1))


@njit
def hashed(n):
    return 1 if n == 0 else (hashed(n - 1) * 31) % 1009


@pytest.mark.parametrize("f", [even, njit(lambda x, n: x * hashed(n))], ids=["mutual", "integer"])
def test_other_recursions(f):
    check_refused(ft.grad(f), 0.5, ENDLESS)
