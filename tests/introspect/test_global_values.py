"""A table that a checkpointed step reads may not change before the sweep, however large it is."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numba import njit, typed

import flattape as ft
from tests.support.checks import close

N = 400
TABLE = np.ones((N, N))
SPARSE = scipy.sparse.csr_array(TABLE)
FRAME = pd.DataFrame(np.ones((N, N)))
BY_NAME = {"first": np.ones((N, N))}
ROWS = [np.ones(N) for _ in range(N)]
NUMBERS = [1.0] * (N * N)
STRIDED = np.ones((N, 2 * N))[:, ::2]
NAME = "first"


@njit
def entry():
    return TABLE[-1, -7]


# How a step gets a matrix of ones, and the container and key of one of its entries.
TABLES = {
    "array": (lambda: TABLE, TABLE, (-1, -7)),
    "strided": (lambda: STRIDED, STRIDED, (-1, -7)),
    "sparse": (lambda: SPARSE, SPARSE.data, -7),
    "frame": (lambda: FRAME.to_numpy(), FRAME.iloc, (-1, -7)),
    "dict": (lambda: BY_NAME[NAME], BY_NAME["first"], (-1, -7)),
    "rows": (lambda: np.array(ROWS), ROWS[-1], -7),
    "numbers": (lambda: np.reshape(NUMBERS, (N, N)), NUMBERS, -7),
}


def check_change_is_refused(f, x, expected, table, key):
    close(ft.grad(f)(x), expected)
    _, back = ft.vjp(f, x)
    table[key] = 5.0
    try:
        with pytest.raises(ft.NotRepeatableError):
            back(1.0)
    finally:
        table[key] = 1.0


@pytest.mark.parametrize("name", TABLES)
def test_a_table_in_a_large_product_with_zeros(name):
    read, table, key = TABLES[name]

    def f(x):
        return np.sum(ft.checkpoint(lambda y: read() @ y)(x))

    check_change_is_refused(f, np.zeros(N), np.full(N, N), table, key)


@pytest.mark.slow
def test_a_global_table_that_compiled_code_multiplies_by_zero():
    step = njit(lambda i, s, p: s + p * entry() if i == 30 else s)
    check_change_is_refused(
        lambda p: ft.checkpointed_loop(step, 1.0, 50, p), 0.0, 1.0, TABLE, (-1, -7)
    )


@pytest.mark.slow
def test_a_long_typed_list_that_compiled_code_multiplies_by_zero():
    step, rates = njit(lambda i, s, p, rates: s + p * rates[i // 1000]), typed.List([1.0] * 1000)
    check_change_is_refused(
        lambda p: ft.checkpointed_loop(step, 1.0, 10**6, p, rates), 0.0, 1e6, rates, 999
    )
