"""Huge tapes, and running into `max_bytes`, the index type and the system's own limit."""

import gc
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape.tape import recording
from tests.support.checks import close
from tests.support.stress import (
    X,
    check_the_next_call,
    finish,
    rosenbrock,
    rosenbrock_gradient,
    start,
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def diffuse(q, work, steps):
    """Each step stores two edges for each entry, and keeps the sum."""
    for i in range(len(q)):
        work[0, i] = q[i]
    for step in range(steps):
        old = step % 2
        for i in range(len(q)):
            work[1 - old, i] = 0.75 * work[old, i] + 0.25 * work[old, (i or len(q)) - 1]
    total = 0.0
    for i in range(len(q)):
        total += work[steps % 2, i] * work[steps % 2, i]
    return total


def diffuse_arrays(q, work, steps):
    work[0] = q
    for step in range(steps):
        work[1 - step % 2] = 0.75 * work[step % 2] + 0.25 * np.roll(work[step % 2], 1)
    return np.sum(work[steps % 2] ** 2)


def diffuse_purely(q, work, steps):
    for _ in range(steps):
        q = 0.75 * q + 0.25 * np.roll(q, 1)
    return np.sum(q * q)


def diffusion_gradient(q, steps):
    gain = np.abs(0.75 + 0.25 * np.exp(2j * np.pi * np.fft.fftfreq(len(q)))) ** (2 * steps)
    return 2 * np.fft.ifft(gain * np.fft.fft(q)).real


compiled = njit(diffuse)
GRADIENTS = {
    "scalars": lambda: ft.grad(diffuse),
    "arrays": lambda: ft.grad(diffuse_arrays),
    "native": lambda: ft.grad(compiled),
    "native within": lambda: ft.grad(lambda q, work, steps: compiled(q * 1.0, work, steps)),
    "nested": lambda: lambda q, *args: ft.hvp(diffuse_arrays)(q, q, *args),  # it is quadratic
    "jit": lambda: ft.jit(ft.grad(diffuse_purely)),
}


def check_error(error, *words):
    assert Path(__file__).name in str(error)
    assert all(word in str(error) for word in words), error


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize("name", GRADIENTS)
def test_max_bytes_at_any_point(name):
    rng = np.random.default_rng(0)
    q, outcomes = rng.normal(size=50), set()
    for limit in np.exp(rng.uniform(np.log(100), np.log(1e6), 12 if name == "jit" else 40)):
        given, work = q.copy(), np.zeros((2, 50))
        try:
            with ft.config(max_bytes=int(limit)):
                close(GRADIENTS[name]()(given, work, 9), diffusion_gradient(q, 9), atol=1e-13)
            outcomes.add("fits")
        except ft.TapeMemoryError as error:
            check_error(error, f"max_bytes={int(limit):,}", "config(")
            outcomes.add("fails")
        assert np.array_equal(given, q) and np.isfinite(work).all()
    assert len(outcomes) == 2


@pytest.mark.parametrize("name", [name for name in GRADIENTS if name != "jit"])
def test_index_overflow_at_any_point(name, monkeypatch):
    q = np.random.default_rng(0).normal(size=50)
    for largest in np.random.default_rng(1).integers(10, 900, 10):
        monkeypatch.setattr(recording, "largest_index", lambda _, largest=int(largest): largest)
        work = np.zeros((2, 50))
        with ft.config(max_bytes=10**9), pytest.raises(ft.IndexOverflowError) as caught:
            GRADIENTS[name]()(q, work, 9)
        check_error(caught.value, "index_dtype=np.int64")
        assert np.isfinite(work).all()
    monkeypatch.undo()
    close(GRADIENTS[name]()(q, work, 9), diffusion_gradient(q, 9), atol=1e-13)


def huge_tape():
    q, steps = np.random.default_rng(0).normal(size=10_000), 10_000
    work = np.zeros((2, len(q)))
    with ft.Tape(max_bytes=6 * 10**9) as tape:
        x = tape.var(q)
        tape.backward(compiled(x, np.zeros_like(x, shape=work.shape), steps))
        close(tape.adjoint(x), diffusion_gradient(q, steps), atol=1e-11)
    assert tape.n_edges >= 2 * 10**8 and tape.first_edge[-1] == tape.n_edges
    print(tape)
    del tape, x


def huge_gradient():
    q, steps = np.random.default_rng(0).normal(size=10_000), 10_000
    work, plain = np.zeros((2, 2, len(q)))
    close(ft.grad(compiled)(q, work, steps), diffusion_gradient(q, steps), atol=1e-11)
    compiled(q, plain, steps)
    close(work, plain, atol=1e-14)


@pytest.mark.long
@pytest.mark.parametrize("job", [huge_tape, huge_gradient])
def test_two_hundred_million_edges(job):
    """In a child, because the pool keeps the memory."""
    print(*finish(start(job)))


@contextmanager
def room_for(size):
    """Cap the address space, as `ulimit -v` does."""
    import resource

    gc.collect()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + int(size), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def runaway(name):
    """The default limit, or the system itself, stops a loop that would never end."""
    warnings.simplefilter("ignore", ft.ReplayWarning)
    g, q = GRADIENTS[name](), np.random.default_rng(0).normal(size=2000)
    g(q, np.zeros((2, len(q))), 9)
    check_the_next_call()
    for room in (30e6, 50e6) if name in ("scalars", "jit") else (30e6, 100e6, 300e6, 1.2e9):
        work = np.zeros((2, len(q)))
        with room_for(room):
            with pytest.raises(ft.TapeMemoryError) as caught:
                g(q, work, 10**9)
            check_error(caught.value, "max_bytes")
            assert np.isfinite(work).all()
            del caught
            close(g(q, work, 9), diffusion_gradient(q, 9), atol=1e-13)
            check_the_next_call()


def squeezed(name):
    """Memory runs out at any stage: the inputs, the work array, the tape or the sweep."""
    warnings.simplefilter("ignore", ft.ReplayWarning)
    rng = np.random.default_rng(0)
    q, outcomes = rng.normal(size=1_000_000), []
    expected = diffusion_gradient(q, 2)
    for _ in range(2):
        GRADIENTS[name]()(X, np.zeros((2, 4)), 2)
    for room in np.geomspace(10e6, 3e9, 25):
        work, gradient = np.zeros((2, len(q))), None
        with room_for(room):
            try:
                gradient = GRADIENTS[name]()(q, work, 2)
            except MemoryError as error:
                outcomes.append(type(error).__name__)
                # NumPy's own error is right for an array, but not for the tape.
                place = pytest.ExceptionInfo.from_exception(error).traceback[-1].path
                assert isinstance(error, ft.TapeMemoryError) or Path(place).name != "storage.py"
        assert np.isfinite(work).all()
        close(ft.grad(rosenbrock)(X), rosenbrock_gradient(X))
        if gradient is not None:
            close(gradient, expected, atol=1e-12)
            break
    print(outcomes)
    assert outcomes and gradient is not None


def no_room_to_restore():
    """The work array is far larger than the memory that is left."""
    work = np.zeros((2, 10_000_000))
    for name in ("scalars", "native", "native within"):
        for g in (GRADIENTS[name](), *[ft.jacobian(compiled)] * (name == "native")):
            for _ in range(2):
                g(X, np.zeros((2, 4)), 3)
            with room_for(30e6):
                close(g(X, work, 3), diffusion_gradient(X, 3))
            assert np.isfinite(work).all()


def no_room_to_sweep():
    with ft.Tape() as tape:
        x = tape.var(np.ones(10_000_000))
        y = x[0] * x[1]
    with room_for(30e6), pytest.raises(ft.TapeMemoryError) as caught:
        tape.backward(y)
    check_error(caught.value, "no memory")
    tape.backward(y)
    assert tape.adjoints[1:4].tolist() == [1, 1, 0]


@on_linux
@pytest.mark.long
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_runaway_loop_in_a_capped_process(name):
    finish(start(runaway, name))


@on_linux
@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in GRADIENTS if name != "scalars"])
def test_any_cap(name):
    print(*finish(start(squeezed, name)))


@on_linux
@pytest.mark.long
@pytest.mark.parametrize("job", [no_room_to_restore, no_room_to_sweep])
def test_the_cap_after_recording(job):
    finish(start(job))
