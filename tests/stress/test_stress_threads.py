"""Sixteen threads that share function objects, and mix all the transforms from a cold start."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape import threads
from flattape.eager.values.borrowed import loans
from flattape.native.api import gradient_entry
from flattape.native.runtime import requests
from flattape.tape.words import tags_in_use
from tests.support.checks import close, same
from tests.support.stress import finish, rosenbrock, rosenbrock_gradient, rosenbrock_loop, start

THREADS = 16
MATRIX = np.random.default_rng(0).normal(size=(40, 6))


class Model:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.scale

    def __call__(self, x):
        work = np.zeros(len(x))
        for i in range(len(x)):
            work[i] = self.doubled * x[i] * x[i - 1]
        return np.sum(np.diff(work) ** 2) + np.median(work) + np.trapezoid(work)


def with_blocks(x):
    a = MATRIX * x
    return np.linalg.slogdet(a @ a.T + np.eye(40))[1]


def branches(x):
    return np.sum(np.sin(x)) if x[0] > x[1] else np.prod(x)


def step(i, y, x):
    return np.sin(y) * x


def solves(x):
    times = np.array([0.0, 0.1])
    y = ft.root(lambda y, p: y + y**3 - p, np.zeros(6), x)
    return np.sum(ft.odeint(lambda y, t, p: -p * y, y, times, x)[-1])


def expect(error, call, *args):
    with pytest.raises(error):
        call(*args)


def limited(g, x):
    with ft.config(max_bytes=150):
        expect(ft.TapeMemoryError, g, x)


def configured(g, x, **options):
    with ft.config(**options):
        return g(x)


def on_a_tape(x):
    with ft.Tape() as tape:
        y = tape.var(x)
        tape.backward(rosenbrock(y))
        return tape.adjoint(y)


def python_jobs():
    """Functions of a point. Nothing has been traced for them yet."""
    cube = ft.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x * x * g,))
    gradient, jitted = ft.grad(rosenbrock), ft.jit(rosenbrock)
    return [
        gradient,
        on_a_tape,
        ft.value_and_grad(rosenbrock_loop),
        ft.grad(Model()),
        ft.grad(with_blocks),
        ft.jacobian(np.cumprod),
        ft.grad(lambda x: np.sum(cube(x))),
        lambda x: ft.jvp(rosenbrock, (x,), (x,)),
        ft.vjp(np.cumprod, MATRIX[0])[1],
        ft.jit(gradient),
        ft.jit(ft.grad(branches)),
        ft.grad(lambda x: jitted(x) ** 2),
        lambda x, g=ft.vmap(gradient): g(MATRIX[:3] * x),  # noqa: B008
        ft.hessian(Model()),
        partial(limited, gradient),
        partial(expect, ft.NoRuleError, ft.grad(lambda x: np.fft.rfft(x)[0].real)),
    ]


def all_jobs():
    """Nothing has been compiled for them yet."""
    compiled, compiled_step = njit(rosenbrock_loop), njit(step)
    gradient = ft.grad(compiled)
    sparse = ft.hessian(rosenbrock, sparse=True)

    def shard(row, p):
        return np.sum(np.sin(row * p))

    return [
        *python_jobs(),
        gradient,
        njit(lambda x: gradient(x) * 2),
        ft.hessian(compiled),
        ft.grad(lambda x: compiled(x * x)),
        lambda x, product=ft.hvp(compiled): product(x, x),  # noqa: B008
        lambda x: ft.hvp(with_blocks)(x, x),
        lambda x: ft.vmap(gradient)(MATRIX * x),
        lambda x: sparse(x).toarray(),
        ft.jit(ft.hessian(rosenbrock)),
        partial(limited, gradient),
        partial(configured, gradient, index_dtype=np.int64),
        partial(configured, gradient, debug_nans=True),
        partial(configured, ft.grad(Model()), debug_nans=True),
        ft.grad(solves),
        ft.grad(lambda x: np.sum(ft.checkpointed_loop(step, x, 5, x))),
        ft.grad(lambda x: np.sum(ft.checkpointed_loop(compiled_step, x, 5, x))),
        ft.grad(lambda x: ft.checkpoint(rosenbrock)(x) ** 2),
        ft.grad(lambda x: ft.parallel_sum(shard, list(MATRIX[:4]), x)),
        ft.grad(lambda x: ft.stats.norm_logpdf(MATRIX[1], x, 2.0)),
    ]


def race(jobs, rounds):
    """The threads go first, and one thread then makes the same calls."""
    points = np.random.default_rng(1).uniform(0.5, 1.5, (THREADS, 6))
    barrier = threading.Barrier(THREADS, timeout=600)

    def work(number):
        rng = np.random.default_rng(number // 4)  # four meet in each cold call
        barrier.wait()
        order = np.concatenate([rng.permutation(len(jobs)) for _ in range(rounds)])
        return [(i, jobs[i](points[number].copy())) for i in order]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            results = list(pool.map(work, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    assert not (loans or requests.recordings)
    for point, found in zip(points, results, strict=True):
        expected = [job(point.copy()) for job in jobs]
        close(expected[0], rosenbrock_gradient(point))
        for i, result in found:
            same(result, expected[i])


def test_python_functions():
    race(python_jobs(), 2)


def test_a_first_compiled_product_in_several_threads(monkeypatch):
    def slowly(function):  # so that all arrive before the first is done
        time.sleep(0.2)
        return njit(function)

    monkeypatch.setattr(gradient_entry, "njit", slowly)
    product, x = ft.hvp(njit(lambda x: x[0] ** 2 * x[1])), np.array([2.0, 3.0])
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(product, [x] * 4, [x] * 4):
            same(found, np.array([24.0, 8.0]))


def start_the_pool_from_all_at_once():
    together = threading.Barrier(THREADS)

    def first_call(_):
        together.wait()
        return threads.each(abs, [-1, -2, -3])

    with ThreadPoolExecutor(THREADS) as callers:
        assert [*callers.map(first_call, range(THREADS))] == [[1, 2, 3]] * THREADS
    assert sum(x.name.startswith("flattape_") for x in threading.enumerate()) == 2


def test_first_calls_at_once_start_one_pool():
    finish(start(start_the_pool_from_all_at_once, NUMBA_NUM_THREADS="2"))


class EmptyError(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [EmptyError, StopIteration])
@pytest.mark.parametrize("failing", [0, 1])
def test_the_pool_loses_no_error(kind, failing):
    def job(item):
        if item == failing:
            raise kind

    with pytest.raises(kind):
        threads.each(job, [0, 1, 2])


def race_from_cold():
    warnings.simplefilter("error", ft.ReplayWarning)
    race(all_jobs(), 10)
    for _ in range(10):
        race(python_jobs(), 2)
    assert not tags_in_use


@pytest.mark.long
def test_everything_from_a_cold_start(tmp_path):
    """In a new process, so that they also race to import, to lift and to load the kernels."""
    finish(start(race_from_cold, FLATTAPE_CACHE_DIR=str(tmp_path)))
