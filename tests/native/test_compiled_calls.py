"""Python code that calls `@njit` functions with traced values."""

import functools
import math

import numpy as np
import pytest
from numba import float64, njit, stencil, typed, vectorize
from numba.experimental import jitclass

import flattape as ft
from tests.support.checks import check_function, close

X = np.array([0.5, -1.5, 2.0, 0.8])


@njit
def smooth(x, rate=0.5, shift=0.0):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = rate * out[i - 1] + math.sin(x[i] + shift)
    return out, out[-1] ** 2, len(x)


@njit
def step(state, rate, log):
    state[1:] += rate * state[:-1] ** 2
    log[0] += state[-1]
    return state[::2]


@njit("f8(f8[:], f8)")
def with_signature(x, scale):
    return scale * x[0] * x[1]


@vectorize
def logistic(a):
    return 1 / (1 + math.exp(-a))


@jitclass([("weights", float64[:]), ("last", float64)])
class Model:
    def __init__(self, weights):
        self.weights, self.last = weights, 0.0

    def score(self, x):
        return (self.weights * x * x).sum()

    @property
    def positives(self):
        return (self.weights > 0).sum()

    def remember(self, x):
        self.last = x[0]


MODEL = Model(np.arange(4.0))


def results_and_keywords(x):
    out, last, count = smooth(np.tanh(x), shift=x[1])
    return out * last * count + with_signature(x[::2], 2) + logistic(x) + MODEL.score(x)


def writes_to_traced_and_plain_arrays(x):
    state, log = x * 1.0, np.zeros(2)
    for _ in range(3):
        view = step(state, x[0], log)
        view[0] *= 0.5  # it is a view of the state
    plain = np.ones(4)
    step(plain[::-1].copy(), 0.1, log)
    step(plain, x[3], np.zeros(1))
    return state + plain * log[0]


def through_code_that_is_not_lifted(x):
    return functools.reduce(njit(lambda a, b: a * np.sin(b)), x) + np.sum(logistic(x))


@pytest.mark.slow
@pytest.mark.parametrize("f", [results_and_keywords, writes_to_traced_and_plain_arrays])
def test_in_every_mode(f):
    check_function(f, X)


def test_a_callback_of_the_standard_library():
    check_function(through_code_that_is_not_lifted, X, second_order=False)


def test_a_tape_block_records_natively_and_leaves_the_function_alone():
    before = [(list(f.signatures), set(vars(f))) for f in (smooth, with_signature)]
    for _ in range(2):
        with ft.Tape() as tape:
            x = tape.var(X)
            y = with_signature(x, x[2])
            assert (tape.n_nodes, tape.n_edges) == (6, 3)
            total = y + smooth(x, shift=0.0)[0][0] + logistic(x[3] - 0.8)
            tape.backward(total)
        close(tape.adjoint(x), [-3 + 1, 1, -0.75, 0.25])
    assert before == [(list(f.signatures), set(vars(f))) for f in (smooth, with_signature)]
    assert with_signature(X, 2) == -1.5


def test_the_callers_array_holds_values_afterwards():
    work = np.ones(4)
    close(ft.grad(lambda a: step(work, a, np.zeros(1)).sum())(0.5), 1.0)
    close(work, [1, 1.5, 1.5, 1.5])


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_a_list_that_the_function_changes():
    grow = njit(lambda items: items.append(items[0] * items[1]))

    def f(x):
        items = [x[0], x[1]]
        grow(items)
        return items[2]

    close(ft.grad(f)(X), [-1.5, 0.5, 0, 0])


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_a_list_keeps_its_identity():
    @njit
    def triple(source, target, plain):
        target[0] = plain[0] = 3 * source[0]
        return source[0], target

    def f(a):
        items, plain = [a], [0.0]
        first, same = triple(items, items, plain)
        same[0] *= a
        return first + items[0] + plain[0]

    assert ft.value_and_grad(f)(2.0) == (24.0, 18.0)


def test_a_stencil():
    difference = stencil(lambda a: a[1] * a[0])
    close(ft.grad(lambda x: difference(x)[0])(X), [-1.5, 0.5, 0, 0])


def test_values_left_where_python_would_lose_them():
    table = typed.Dict()
    table[0] = 0.0
    store = njit(lambda table, x: table.update({0: x[0]}))
    for f in (lambda x: MODEL.remember(x) or MODEL.last, lambda x: store(table, x) or table[0]):
        with pytest.raises(ft.LostDerivativeError, match=r"a (Model|Dict) holds traced values"):
            ft.grad(f)(X)
    assert MODEL.last == table[0] == 0.5
    work = np.ones(4)
    with pytest.raises(ft.LostDerivativeError, match="zeros_like"), ft.Tape() as tape:
        step(work, tape.var(0.5), np.zeros(1))
    close(work, [1, 1.5, 1.5, 1.5])


LARGE = np.zeros(200_000)
IN_A_TUPLE = typed.List([LARGE[:4]]), 1
count_in_tuple = njit(lambda pair: (pair[0][0] > 0).sum())
count_in_global = njit(lambda: (LARGE > 0).sum())


@pytest.mark.parametrize(
    "read",
    [
        lambda model, x: model.score(np.ones(4)),
        lambda model, x: model.score(x),
        lambda model, x: model.positives,
        lambda model, x: count_in_tuple(IN_A_TUPLE),
        lambda model, x: count_in_global(),
    ],
)
def test_a_borrowed_array_that_compiled_code_can_reach_is_not_read_as_nan(read):
    weights = LARGE[:4]
    model = Model(weights)

    def f(x):
        weights[0] = x[0]
        return read(model, x) * x[0]

    with pytest.raises(ft.LostDerivativeError):
        ft.grad(f)(X)
    assert weights[0] == 0.5


def test_an_exception_can_be_caught_and_the_recording_goes_on():
    @njit
    def root(a):
        if a < 0:
            raise ValueError("negative", a)
        return math.sqrt(a)

    def f(x):
        try:
            return root(x[1])
        except ValueError as error:
            return root(x[2] ** 2) * error.args[1]

    close(ft.grad(f)(X), [0, 0, -1.5, 0])
