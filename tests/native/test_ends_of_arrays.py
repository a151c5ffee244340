"""Vector elements read no page that the plain loop would not read."""

import subprocess
import sys

import numpy as np
import pytest
from numba import njit

import flattape as ft
from tests.support.checks import close

# In each loop only an exception keeps the index inside an array that ends at a protected page.
SCRIPT = """
import ctypes, mmap, numpy as np, pytest, flattape as ft
from numba import njit

size = mmap.PAGESIZE
memory = mmap.mmap(-1, 3 * size)
pages = np.frombuffer(memory).reshape(3, -1)
for page in pages[::2]:
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), size, 0) == 0

@njit
def divides(x, y):
    total = 0.0
    for i in range(len(x)):
        total += x[i] / y[i]
    return total

@njit
def asserts(x, y):
    out = np.zeros(len(x))
    for i in range(len(x)):
        if y[i] == 0.0:
            raise ZeroDivisionError
        out[i] = x[i] + y[i]
    return out[0]

for length in range(12, 20):
    for y in (pages[1][-length:], pages[1][:length][::-1], pages[1][1 - 2 * length :: 2]):
        y[:], y[-1] = 1.0, 0.0
        for f in (divides, asserts) if y.flags.c_contiguous else (divides,):
            for call in (f, ft.grad(f)):
                with pytest.raises(ZeroDivisionError):
                    call(np.ones(40), y)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_an_array_that_ends_at_a_protected_page():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=200).returncode == 0


def test_quotients_across_pages():
    @njit
    def f(x, y):
        total = 0.0
        for i in range(len(x)):
            total += x[i] / y[i]
        return total

    x, y = np.random.default_rng(0).uniform(1, 2, (2, 2001))
    value, (in_x, in_y) = ft.value_and_grad(f, (0, 1))(x, y)
    assert value == f(x, y)
    close(in_x, 1 / y)
    close(in_y, -x / y**2)
