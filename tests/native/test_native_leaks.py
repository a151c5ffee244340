"""A twin that gives up frees what it has allocated, and nothing that is still in use."""

import gc
import math
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
from numba import float64, int64, njit, objmode, typed
from numba.experimental import jitclass

import flattape as ft
from tests.support.checks import close

N, MAX_BYTES = 100_000, 10**5
slow = pytest.mark.slow


def refuse(call, error=ft.TapeMemoryError):
    limit = ft.config(max_bytes=MAX_BYTES) if error is ft.TapeMemoryError else nullcontext()
    with pytest.raises(error), limit:
        call()


def check_no_leak(call, error=ft.TapeMemoryError):
    refuse(call, error)
    tracemalloc.start()
    try:
        for _ in range(5):
            refuse(call, error)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8 * N
    finally:
        tracemalloc.stop()


@njit
def filled(x, work):
    for i in range(1, len(work)):
        work[i] = math.sin(work[i - 1] * x)
    return work.sum()


@njit
def with_arrays(x, data):
    kept = np.ones(len(data), np.int64)
    return filled(x, data.copy()) * kept[-1] + data[0]


sized = njit(lambda x, start, n: with_arrays(x, np.full(n, start[0])))
inside = njit(lambda x, start, n: ft.grad(sized)(x, start, n))


@pytest.mark.parametrize(
    "derivative",
    [
        ft.grad(with_arrays),
        ft.grad(lambda x, data: 2 * with_arrays(x, data)),
        pytest.param(lambda x, data: ft.hvp(with_arrays)(x, 1.0, data), marks=slow),
        pytest.param(ft.hessian(with_arrays), marks=slow),
        pytest.param(lambda x, data: inside(x, np.ones(5), len(data)), marks=slow),
    ],
)
def test_work_arrays_and_arguments(derivative):
    before = derivative(0.9, np.ones(5))
    check_no_leak(lambda: derivative(0.9, np.ones(N)))
    assert derivative(0.9, np.ones(5)) == before


@jitclass([("work", float64[:]), ("counts", int64[:]), ("total", float64)])
class Model:
    def __init__(self, x, n):
        self.work = np.ones(n)
        self.total = filled(x, self.work)
        self.counts = np.zeros(n, np.int64)


@slow
@pytest.mark.parametrize("transform", [ft.grad, lambda f: lambda x: ft.hvp(f)(x, x)])
def test_containers_and_a_half_made_object(transform):
    @njit
    def f(x):
        rows, table, numbers = typed.List([x, np.ones(N)]), {1: np.ones(N)}, [1.0] * N
        both = [rows[1], table[1]]
        return Model(x[0], N).total + both[1][0] + numbers[-1] + rows[0][0] + table[1][0]

    check_no_leak(lambda: transform(f)(np.ones(2)))


def test_another_refusal():
    @njit
    def f(x, data):
        return np.float32(x[0]) * (2 * data).sum() * x[1] * data[0]

    check_no_leak(lambda: ft.grad(f)(np.ones(N), np.ones(N)), ft.LostDerivativeError)


@slow
def test_arguments_that_can_keep_nothing():
    @njit
    def f(x, members, name, generator, numbers):
        return filled(x, np.ones(N)) * len(members) * len(name) * generator.random() * numbers[0]

    members = typed.Set()
    members.add(1)
    check_no_leak(
        lambda: ft.grad(f)(0.9, members, "a", np.random.default_rng(0), typed.List([1.0]))
    )


def check_survives(arrays):
    """Freed memory would now be handed out again, and overwritten."""
    others = njit(lambda: [np.full(100, -1) for _ in range(50)])()
    assert len(arrays) > 1 and others
    for array in arrays:
        close(array, np.arange(100))


@slow
def test_what_an_argument_has_kept_stays():
    @njit
    def f(x, log, data):
        log.append(np.arange(100))
        log.append(data)
        return filled(x, np.ones(N))

    log = typed.List.empty_list(int64[::1])
    check_no_leak(lambda: ft.grad(f)(0.9, log, np.arange(100)))
    check_survives(log)


@slow
def test_what_a_field_a_dict_or_an_inner_list_has_kept_stays():
    @njit
    def in_a_field(x, model, table):
        model.counts = np.arange(100)
        table[len(table)] = np.arange(100)
        return filled(x, np.ones(N))

    model, table = Model(1.0, 2), typed.Dict.empty(int64, int64[::1])
    check_no_leak(lambda: ft.grad(in_a_field)(0.9, model, table))
    check_survives([model.counts, *table.values()])

    @njit
    def taken_out(x, lists):
        lists.pop().append(np.arange(100))
        return filled(x, np.ones(N))

    inner = typed.List([np.arange(100)])
    refuse(lambda: ft.grad(taken_out)(0.9, typed.List([inner])))
    check_survives(inner)


@jitclass([("model", Model.class_type.instance_type), ("unset", Model.class_type.instance_type)])
class Owner:
    def __init__(self, model):
        self.model = model


@slow
def test_an_object_within_an_object():
    @njit
    def f(x, owner):
        owner.model.counts = np.arange(100)
        owner.model = Model(1.0, 2)
        owner.model.counts = np.arange(100)
        return filled(x, np.ones(N))

    owner = Owner(first := Model(1.0, 2))
    check_no_leak(lambda: ft.grad(f)(0.9, owner))
    check_survives([first.counts, owner.model.counts])


LOG = []


def log(array):
    LOG.append(array)


@slow
def test_what_python_has_kept_stays():
    @njit
    def f(x, raises):
        counts = np.arange(100)
        if raises:
            raise ValueError(counts)
        with objmode():
            log(counts)
        return filled(x, np.ones(N))

    refuse(lambda: ft.grad(f)(0.9, False))
    with pytest.raises(ValueError) as caught:
        ft.grad(f)(0.9, True)
    check_survives([LOG.pop(), *caught.value.args])
