"""What compiled code can do under `grad`."""

import array
import math

import numpy as np
import pytest
from numba import njit, prange, typed
from numba.core.errors import TypingError

import flattape as ft
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.linearize import linearize
from tests.support.checks import by_differences, check_function, close, directional
from workloads import WORKLOADS

X = np.array([0.5, -1.5, 2.0, 0.8])


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark_workloads(name):
    f, x, args = WORKLOADS[name]
    v = np.sin(3.0 * np.arange(1, x.size + 1))
    value, gradient = ft.value_and_grad(f)(x, *args)
    assert value == f(x, *args)
    close(gradient @ v, directional(lambda x: f(x, *args), x, v, 1e-5), rtol=1e-6)
    curvature = directional(lambda x: ft.grad(f)(x, *args), x, v, 1e-5)
    close(ft.hvp(f)(x, v, *args), curvature, rtol=0, atol=1e-7 * abs(curvature).max())


def test_an_expression_is_one_node():
    f = njit(lambda x, c: np.sin(x[0] * x[1]) * x[0] + c * math.exp(x[2]) / (1 + x[1] ** 2))
    recording = linearize(f, (X, 2.0), Argnums(0)).recording
    assert (recording.n_nodes - 1 - X.size, recording.n_edges) == (1, 3)
    recording.release()


@njit("float64(float64[:], float64)")
def with_signature(x, scale):
    return scale * x[0] * x[1]


@njit(inline="always", fastmath=True)
def inlined(a, b=2.0):
    return a * b, a / b


@njit
def power(a, n):
    return 1.0 if n == 0 else a * power(a, n - 1)


@njit
def even(a, n):
    if n == 0:
        return a
    return odd(a * a, n - 1)


@njit
def odd(a, n):
    if n == 0:
        return -a
    return even(math.sin(a), n - 1)


@njit
def squares(x):
    for value in x:
        yield value * value


@njit
def applied(g, a):
    return g(a, 3)


def helpers(x):
    a, b = inlined(x[0], b=x[1])
    total = with_signature(x[::2], 2) + a * b + applied(power, x[2]) + even(x[3], 3)
    for square in squares(x):
        total += square
    return total


def array_expressions(x):
    m = np.outer(x, np.exp(-x * x))
    m += m.T * np.where(x > 0, x, 2.0) % 0.77
    return np.cumsum(np.sort(m.sum(axis=0))) * np.max(m) / np.std(x) + np.abs(x[::-1]) ** 1.5


def containers(x):
    items, table = [x[0], 2.0], {1: x[1] * x[2]}
    items.append(table[1] * x[3])
    z = (x[0] + 1j * x[1]) * (x[2] - 2j)
    mantissa, exponent = math.frexp(x[3])
    return items[0] * items[2] + abs(z) + z.real + math.ldexp(mantissa, exponent + 1)


def seeded_noise(x):
    np.random.seed(1)
    return np.sum(np.random.normal(x[0], x[2], 3) ** 2)


def caught_exception(x):
    try:
        return x[0] / (x[1] - x[1])
    except Exception:
        return x[2] ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [helpers, array_expressions, containers, seeded_noise, caught_exception]
)
def test_language_features(f):
    check_function(njit(f), X, second_order=f is helpers)


@pytest.mark.parametrize("options", [{"parallel": True}, {"fastmath": True}, {"debug": True}])
def test_compilation_options(options):
    @njit(**options)
    def f(x):
        total = 0.0
        for i in prange(x.size):
            total += x[i] * x[0] if x[i] == 2.0 else x[i]
        return total

    close(ft.grad(f)(X), [3, 1, 0.5, 1])


def test_functions_as_arguments_and_explicit_signatures():
    close(ft.grad(applied, 1)(power, 2.0), 12.0)
    close(ft.grad(with_signature)(X, 2), [-3, 1, 0, 0])
    with pytest.raises(TypeError, match="No matching definition"):
        ft.grad(with_signature)(np.ones((2, 2)), 2.0)


def test_the_users_function_is_left_alone():
    f = njit(lambda x: power(x[0], 2))
    ft.grad(f)(X)
    assert f.signatures == []
    assert f(X) == 0.25


def test_code_that_numba_rejects_fails_in_numbas_words():
    with pytest.raises(TypingError, match="no_such_attribute"):
        ft.grad(njit(lambda x: x.no_such_attribute))(X)


def test_arguments_that_do_not_fit_the_function():
    with pytest.raises(TypeError, match="missing a required argument"):
        ft.grad(power)(1.0)
    with pytest.raises(TypeError, match="too many"):
        ft.grad(with_signature, 2)(X, 1.0, 1.0)
    with pytest.raises(ft.InputTypeError, match="Argument 0 of power is a dict"):
        ft.grad(power)({"a": 1.0}, 2)


@njit
def uses_workspace(x, work, limit):
    for i in range(x.size):
        work[i] = x[i] * x[i]
        if x[i] > limit:
            raise ValueError("too large", x[i])
    return work


def test_work_arrays_hold_plain_numbers_afterwards():
    work = np.zeros(8)
    close(ft.jacobian(uses_workspace)(X, work[::2], 9.0), np.diag(2 * X))
    close(work[::2], X * X)
    f, work = njit(lambda x, work: np.sum(uses_workspace(x, work, 9.0) * x)), np.zeros(4)
    close(ft.hvp(f)(X, np.ones(4), work), 6 * X)
    close(work, X * X)


def test_exceptions_arrive_unchanged_and_leave_no_handles():
    work = np.zeros(4)
    with pytest.raises(ValueError, match="too large") as caught:
        ft.jacobian(uses_workspace)(X, work, 1.0)
    assert caught.value.args == ("too large", 2.0)
    close(work, [0.25, 2.25, 4.0, 0.0])
    with pytest.raises(ZeroDivisionError):
        ft.grad(njit(lambda x: 1.0 / x))(0.0)
    with pytest.raises(ValueError, match=r"broadcast|Sizes"):
        ft.grad(njit(lambda x: np.sum(x + x[1:])))(X)


def test_containers_hold_plain_numbers_afterwards():
    @njit
    def f(x, items, table, pair, records):
        items[0] = table[1] = pair[1][0] = records[0].a = x[0] * x[1]
        pair[0][0] = 1j * items[0]
        return items[0] + table[1]

    items, table = typed.List([0.0]), typed.Dict()
    table[1] = 0.0
    pair, records = (np.zeros(1, complex), np.zeros(1)), np.zeros(1, [("n", "i8"), ("a", "f8")])
    close(ft.grad(f)(X, items, table, pair, records), [-3, 1, 0, 0])
    assert [items[0], table[1], pair[0][0].imag, pair[1][0], records["a"][0]] == [-0.75] * 5


def test_a_traced_work_array_keeps_its_outer_derivative():
    f = njit(lambda x, work: np.sum(uses_workspace(x, work, 9.0)))

    def outer(x, work):
        work = np.zeros_like(x) if work is None else work
        return np.sum(ft.grad(f)(x, work) * work)

    close(ft.grad(outer)(X, None), by_differences(lambda x: outer(x, None), X), rtol=1e-8)
    work = np.zeros(4)
    close(ft.grad(outer)(X, work), ft.grad(outer)(X, None))
    assert np.isfinite(work).all()
    with pytest.raises(ft.LostDerivativeError, match="plain array"):
        ft.grad(outer)(X, np.frombuffer(bytearray(32)))


def test_print_shows_values(capsys):
    @njit
    def f(x):
        print("at", x[0] * 2, x[:2], [x[1]], x[2] if x[0] else None)
        return x[0]

    close(ft.grad(f)(X), [1, 0, 0, 0])
    assert capsys.readouterr().out == "at 1.0 [ 0.5 -1.5] [-1.5] 2.0\n"


def test_unsigned_operands():
    f = njit(lambda a, d: np.power(a, d[0]) + np.arctan2(a - 1, d[0]))
    close(ft.grad(f)(1.0, np.array([200], np.uint8)), 200 + 1 / 200)


def test_buffers_and_arrays_taken_out_of_containers_are_restored():
    @njit
    def f(x, buffer, arrays):
        taken = arrays.pop()
        buffer[0] = taken[0] = x * x
        return buffer[0] + taken[0]

    buffer, work = array.array("d", [0.0]), np.zeros(1)
    assert ft.grad(f)(3.0, buffer, typed.List([work])) == 12.0
    assert (buffer[0], work[0]) == (9.0, 9.0)


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_a_list_of_outer_values():
    assert ft.grad(lambda a: ft.grad(njit(lambda x, p: x * p[0]))(2.0, [a]))(1.0) == 1.0


class Described(Exception):
    def __init__(self, value):
        super().__init__(f"value {value}")


def test_an_exceptions_constructor_sees_values():
    @njit
    def f(x):
        raise Described(x * 2)

    with pytest.raises(Described, match=r"value 2\.0"):
        ft.grad(f)(1.0)


def test_signalling_nans_in_data_are_just_nans():
    missing = np.array([0x7FF00000000007A2, 0x3FF0000000000000]).view(np.float64)  # R's NA, and 1
    f = njit(lambda x, data: np.nansum(data * x[0]))
    close(ft.grad(f)(X, missing), [1, 0, 0, 0])
