"""`Tape`, and the memory behind every recording."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape.config import Settings
from flattape.tape import memory, recording, words
from tests.support.checks import both_recorders, close

both_widths = pytest.mark.parametrize("index_dtype", [np.int32, np.int64])


def long_sum(x, n):
    total = 0.0
    for i in range(n):
        total = 0.5 * total + np.sin(x[i % 2]) * x[1]
        if total > 100.0:
            break
    return total


X = np.array([0.3, 0.7])
LONG_SUM_GRADIENT = ft.grad(long_sum)(X, 200)  # it has converged by then


@both_widths
def test_the_five_arrays(index_dtype):
    with ft.Tape(index_dtype) as t:
        x, y = t.var(2.0), t.var(5.0)
        z = x * y + 1.0
        t.backward(z)
    assert (t.n_nodes, t.n_edges, t.adjoint(x), t.adjoint(y)) == (5, 3, 5.0, 2.0)
    assert t.values.tolist() == [0, 2, 5, 10, 11]
    assert t.adjoints.tolist() == [0, 5, 2, 1, 1]
    assert t.first_edge.tolist() == [0, 0, 0, 0, 2, 3]
    assert (t.expr_index.tolist(), t.partial.tolist()) == ([1, 2, 3], [5, 2, 1])
    assert t.first_edge.dtype == t.expr_index.dtype == index_dtype
    with pytest.raises(ValueError, match="read-only"):
        t.values[1] = 0.0


@pytest.mark.parametrize(("index_dtype", "node", "edge"), [(np.int32, 20, 12), (np.int64, 24, 16)])
@pytest.mark.parametrize("n", [1, 2, 5000])
def test_nbytes_follows_the_formula(index_dtype, node, edge, n):
    with ft.Tape(index_dtype=index_dtype) as t:
        x = t.var(np.ones(n))
        before = t.nbytes
        np.sum(x)
        assert (before, t.nbytes - before) == ((n + 1) * node, node + edge * n)


def test_backward_resets_the_adjoints_and_recording_can_go_on():
    with ft.Tape() as t:
        x = t.var([1.0, 2.0])
        assert t.adjoint(x).tolist() == [0, 0]
        t.backward(x[0] * x[1])
        t.backward(np.sum(x * x))
        later = np.sum(np.tile(x, 5000) * 3.0)
        assert (t.adjoint(x).tolist(), t.adjoint(later), t.adjoint(4.0)) == ([2, 4], 0, 0)
    t.backward(later)
    assert t.adjoint(x).tolist() == [15000, 15000]


def test_views_and_pullbacks_keep_their_memory():
    with ft.Tape() as t:
        t.var([1.0, 2.0])
    values = t.values
    pullback = ft.vjp(lambda x: x * x, X)[1]
    del t
    gc.collect()
    for _ in range(3):
        ft.grad(long_sum)(5 * X, 50)
    assert values.tolist() == [0, 1, 2]
    close(pullback(np.ones(2))[0], 2 * X)


def in_new_thread(f):
    results = []
    thread = threading.Thread(target=lambda: results.append(f()))
    thread.start()
    thread.join()
    return results[0]


@both_recorders
@both_widths
def test_growth_from_an_empty_pool(jit, index_dtype):
    def run():
        with ft.config(index_dtype=index_dtype):
            return ft.grad(f)(X, 20_000), ft.hvp(f)(X, X, 5000)

    f = jit(long_sum)
    gradient, product = in_new_thread(run)
    close(gradient, LONG_SUM_GRADIENT)
    close(product, ft.hvp(long_sum)(X, X, 200))


def test_a_warm_gradient_allocates_no_tape():
    g = ft.grad(njit(long_sum))
    g(X, 200_000)
    tracemalloc.start()
    g(X, 200_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


def test_tags_are_new_and_never_shared(monkeypatch):
    monkeypatch.setattr(words, "TAG_COUNT", 5)
    held = recording.Recording(Settings())
    tags = []
    for _ in range(12):
        other = recording.Recording(Settings())
        tags.append(other.tag)
        other.release()
    held.release()
    assert held.tag not in tags
    assert all(a != b for a, b in zip(tags, tags[1:], strict=False))  # noqa: RUF007


@both_recorders
def test_max_bytes(jit):
    g = ft.grad(jit(long_sum))
    g(X, 20_000)  # the pool now holds more than the limit
    with ft.config(max_bytes=100_000):
        close(g(X, 200), LONG_SUM_GRADIENT)
        with pytest.raises(ft.TapeMemoryError, match=r"max_bytes=100,000") as caught:
            g(X, 20_000)
        with pytest.raises(ft.TapeMemoryError):
            ft.hvp(jit(long_sum))(X, X, 600)
    assert isinstance(caught.value, MemoryError)
    close(g(X, 20_000), LONG_SUM_GRADIENT)


def test_a_runaway_tape_is_not_pooled():
    def run():
        tracemalloc.start()
        with ft.config(max_bytes=10**7), pytest.raises(ft.TapeMemoryError):
            ft.grad(lambda x: [x * x for _ in range(1000)])(np.ones(1000))
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held

    run()  # compiles the kernels
    assert in_new_thread(run) < 10**6


def test_max_bytes_is_exact():
    def record(max_bytes):
        with ft.Tape(max_bytes=max_bytes) as t:
            x = t.var(np.ones(10))
            np.sum(x * x) * 2.0 + x[0]
        return t.nbytes

    needed = record(None)
    assert record(needed) == needed
    with pytest.raises(ft.TapeMemoryError):
        record(needed - 1)


def test_the_default_limit_is_half_the_available_memory(monkeypatch):
    assert 2**28 < memory.available_bytes() < 2**50
    monkeypatch.setattr(memory, "_resource_limits", lambda: [2_000_000])

    def run():
        with pytest.raises(ft.TapeMemoryError, match=r"max_bytes=1,000,000 \(half") as caught:
            ft.grad(np.sum)(np.ones(100_000))
        return caught.value

    assert isinstance(in_new_thread(run), MemoryError)


def test_index_overflow_is_noticed_before_any_allocation():
    with pytest.raises(ft.IndexOverflowError, match="index_dtype"):
        ft.grad(lambda x: np.sum(np.broadcast_to(x, (2**31,))))(1.0)
    with pytest.raises(ft.IndexOverflowError, match="index_dtype"):
        ft.grad(lambda x: np.sum(x[:, None] * x))(np.ones(50_000))


@both_recorders
def test_index_overflow_in_a_loop(jit, monkeypatch):
    monkeypatch.setattr(recording, "largest_index", lambda width: 9000 if width == 4 else 2**62)
    g = ft.grad(jit(long_sum))

    def run():
        overflow = pytest.raises(ft.IndexOverflowError, match=r"index_dtype=np\.int64")
        with ft.config(index_dtype=np.int32), overflow:  # on this thread's own, new tape
            g(X, 10_000)
        with ft.config(index_dtype=np.int64):
            return g(X, 10_000)

    close(in_new_thread(run), LONG_SUM_GRADIENT)


def test_config_nests_and_belongs_to_one_thread():
    def width():
        return ft.Tape().first_edge.dtype

    with ft.config(index_dtype=np.int64), ft.config(max_bytes=1e6):
        assert (width(), in_new_thread(width)) == (np.int64, np.int32)
    assert width() == np.int32
