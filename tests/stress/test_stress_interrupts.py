"""Ctrl-C at any moment: no array keeps a handle, and the next call is right."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape import threads
from flattape.eager.values.borrowed import loans
from flattape.lifting.bytecode.tables import tracer
from flattape.native.runtime import requests
from flattape.tape.recording import running
from flattape.tape.storage import Storage
from flattape.tape.words import tags_in_use
from tests.support.checks import same

X = np.array([0.5, -1.25, 2.0])
MATRIX = np.random.default_rng(0).normal(size=(40, 3))


@pytest.fixture(autouse=True)
def tidy(monkeypatch):
    """An interrupt can cost a tag, cut short a `with np.errstate`, or be dropped by a finalizer."""
    before, report = set(tags_in_use), sys.unraisablehook
    monkeypatch.setattr(
        sys, "unraisablehook", lambda x: x.exc_type is KeyboardInterrupt or report(x)
    )
    with np.errstate():
        yield
    for tag in set(tags_in_use) - before:
        tags_in_use.pop(tag, None)


def interrupted(call, moment):
    """Interrupt where Python looks for signals: on entering a function, or after a built-in.

    Returns the count of such moments that passed, and the result or the exception.
    """
    count = 0

    def watch(frame, event, arg):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__:
            count += 1
            if count == moment:
                raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        result = call()
    except (KeyboardInterrupt, ZeroDivisionError) as error:
        result = error  # its traceback stays alive, as at a prompt
    finally:
        sys.setprofile(None)
    return count, result


def stores(x, work):
    for i in range(3):
        work[i] = np.sin(x[i]) * x[i - 1]
    work[3:] = x * work[:3]
    return np.sum(work * work)


@njit
def compiled_stores(x, work):
    for i in range(3):
        work[i + 1] = work[i] * x[i] + x[i - 1]
    return work[3] * work[1]


def calls_compiled(x, work):
    return compiled_stores(x * 2, work) + work[0] * x[1]


def fails(x, work):
    return stores(x, work) + 1 // 0


def with_blocks(x, work):
    work[:3] = np.tanh(MATRIX @ np.outer(x, MATRIX[:, 0]) @ MATRIX)[0]
    return np.sum(np.diff(work) ** 2)


def in_a_loop(x, work):
    work[:3] = ft.checkpointed_loop(lambda i, y: np.sin(y) * x, x, 2)
    return np.sum(work)


def pure(x, work):
    return np.sum(np.sin(x) * x) * (x[0] if x[1] < 0 else x[2]) + work[0]


def on_a_tape(x, work):
    with ft.Tape() as tape:
        y = tape.var(x)
        tape.backward(np.sum(y * y) * y[0])
        return tape.adjoint(y)


def summed(x, work):
    work[0] = ft.parallel_sum(lambda row, p: np.sum(np.sin(row * p)), list(MATRIX[:2]), x)
    return work[0]


def two_paths(x, work, g=ft.jit(ft.grad(pure))):  # noqa: B008
    return g(x, work), g(-x, work)


CALLS = {
    "eager": ft.grad(stores),
    "failing": ft.grad(fails),
    "blocks": ft.grad(with_blocks),
    "nested": ft.hessian(stores),
    "native": ft.jacobian(compiled_stores),
    "compiled within": ft.grad(calls_compiled),
    "checkpoints": ft.grad(in_a_loop),
    "tape": on_a_tape,
    "tracing": lambda *args: ft.jit(ft.grad(pure))(*args),
    "replay": two_paths,
}
SLOW_CALLS = {
    "native twice": ft.hessian(compiled_stores),
    "compiled gradient within": ft.grad(lambda x, work: ft.grad(compiled_stores)(x, work)[0]),
    "vmap": lambda x, work: ft.vmap(ft.grad(pure), (0, None))(np.stack([x, -x]), work),
    "replay within": ft.grad(lambda x, work, f=ft.jit(pure): f(x, work) ** 2),  # noqa: B008
    "root": ft.grad(lambda x, work: ft.root(lambda y, p: y + y**3 - p, np.zeros(3), x)[0]),
    "shards": ft.grad(summed),
}


def check_all_is_well(call, work, expected):
    assert not np.isnan(work).any()
    assert (running.get(), tracer.get(), loans, requests.recordings) == (None, None, {}, {})
    if not isinstance(expected, Exception):
        same(call(X, np.ones(6)), expected)


def moments_of(call, most):
    """All of them, or a sample. The last ones, where things are put back, are the tender ones."""
    for _ in range(3):
        count, expected = interrupted(call, 0)
    chosen = np.random.default_rng(0).permutation(count)[:most] + 1
    return sorted({*chosen.tolist(), *range(max(1, count - most), count + 1)}), expected


def check_interrupts(call, most):
    moments, expected = moments_of(lambda: call(X, np.ones(6)), most)
    for moment in moments:
        x, work = X.copy(), np.ones(6)
        _, result = interrupted(partial(call, x, work), moment)
        try:
            same(x, X)
            check_all_is_well(call, work, expected)
            if not isinstance(result, BaseException):
                same(result, expected)
        except Exception as error:
            raise error from result if isinstance(result, BaseException) else None


@pytest.mark.parametrize("name", CALLS)
def test_seeded_moments(name):
    check_interrupts(CALLS[name], 15 if name in ("tracing", "checkpoints") else 40)


@pytest.mark.long
@pytest.mark.parametrize("name", CALLS | SLOW_CALLS)
def test_many_more_moments(name):
    check_interrupts((CALLS | SLOW_CALLS)[name], 300)


def test_while_a_tape_grows():
    for moment in range(1, 30):
        storage = Storage(4)
        interrupted(partial(storage.grow, (1, 0), (9000, 9000), (10**6, 10**6)), moment)
        arrays = storage.values, storage.first_edge, storage.expr_index, storage.partial
        assert list(storage.header[:4]) == [array.ctypes.data for array in arrays]


def test_an_interrupt_that_numba_disguises():
    """It calls Python to return an array, and raises `SystemError` if that is interrupted."""

    def watch(frame, event, arg):
        if event == "call" and frame.f_code.co_name == "_numba_unpickle":
            raise KeyboardInterrupt

    g = ft.grad(compiled_stores)
    for call in (g, CALLS["tracing"]):
        call(X, np.ones(6))
        with pytest.raises(KeyboardInterrupt):
            try:
                sys.setprofile(watch)
                call(X, np.ones(6))
            finally:
                sys.setprofile(None)


def test_other_threads_can_still_trace():
    g = ft.jit(ft.grad(pure))
    call = partial(two_paths, X, np.ones(6), g)
    for moment in moments_of(call, 200)[0]:
        interrupted(call, moment)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(g.cache.lock.acquire, blocking=False).result()


def test_the_threads_stop_working_and_stay_usable():
    running = set()

    def square(item):
        running.add(item)
        time.sleep(0.002 * item)
        running.remove(item)
        return item * item

    call = partial(threads.each, square, range(3))
    for moment in moments_of(call, 1000)[0]:
        interrupted(call, moment)
        assert running <= {0}  # the caller's own item
        assert call() == [0, 1, 4]


def stops_early(x, work, caught):
    y = x * x[0]
    try:
        work[:3] = np.exp(x) * np.sin(x[1]) / x[2] ** y[0] + (MATRIX @ np.outer(x, MATRIX))[0, :3]
        compiled_stores(x, work)
    except KeyboardInterrupt:
        caught.append(True)
    work[:] = 0.0
    work[0] = np.cos(y[1]) * x[2]
    return np.sum(y * y) + work[0]


@pytest.mark.parametrize(
    ("transform", "most"), [(ft.grad, 150), pytest.param(ft.hessian, 500, marks=pytest.mark.long)]
)
def test_a_function_that_catches_the_interrupt_and_goes_on(transform, most):
    g, caught = transform(stops_early), []
    moments, expected = moments_of(lambda: g(X, np.ones(6), caught), most)
    for moment in moments:
        _, result = interrupted(lambda: g(X, np.ones(6), caught), moment)
        if not isinstance(result, KeyboardInterrupt):
            same(result, expected)
    assert len(caught) > 30


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.parametrize("count", [10, pytest.param(1000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["eager", "nested", "native", "compiled within", "tracing"])
def test_real_signals(name, count):
    call = CALLS[name]
    expected = call(X, np.ones(6))
    sent = []

    def press(*_):
        sent.append(True)
        signal.raise_signal(signal.SIGINT)

    on_int = signal.signal(signal.SIGINT, signal.default_int_handler)
    on_alarm = signal.signal(signal.SIGALRM, press)
    try:
        for delay in np.random.default_rng(1).uniform(1e-5, 3e-3, count):
            work = np.ones(6)
            sent.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not sent:
                    work[:] = 1.0
                    call(X, work)
            except KeyboardInterrupt:
                pass
            check_all_is_well(call, work, expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, on_alarm)
        signal.signal(signal.SIGINT, on_int)
