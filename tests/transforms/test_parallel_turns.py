"""Shards that share something: they take turns if they write to it, and only then."""

import contextlib
import ctypes
import functools
import heapq
import logging
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from numba import njit

import flattape as ft
from flattape.transforms.parallel.shard_call import call_of
from flattape.transforms.parallel.turns import must_take_turns
from flattape.transforms.parallel.writes.calls import written_by
from tests.support.checks import close

WORK, LARGE, DATA = np.zeros(3), np.zeros(50_000), np.arange(9.0).reshape(3, 3)
STACK, TABLE, STATE = [], {"work": np.zeros(3), "scale": 2.0}, SimpleNamespace(value=0.0)
SPARSE, FRAME = scipy.sparse.csr_array(DATA), pd.DataFrame({"a": [1.0, 2.0, 3.0]})
LOCAL, LOGGER, GENERATOR = threading.local(), logging.getLogger(__name__), np.random.default_rng(0)
SHARDS = [np.full(3, value) for value in (1.0, 2.0, 3.0, 4.0)]
current = None


def pause():
    time.sleep(0.005)


def in_a_global(shard, p):
    WORK[:] = shard
    pause()
    return p * WORK.sum()


def in_a_large_array(shard, p):
    part = LARGE[1001:1004]
    np.multiply(shard, 1.0, out=part)
    pause()
    return p * part.sum()


def cleared_afterwards(shard, p):
    STACK.extend(shard)
    pause()
    found = p * sum(STACK)
    STACK.clear()
    return found


def rebinding(shard, p):
    global current
    current = shard
    pause()
    return p * current.sum()


def returned(shard, p):
    def load():
        return TABLE.update(loaded=shard)

    load()
    pause()
    return p * TABLE["loaded"].sum()


class Solver:
    def load(self, shard):
        self.shard = shard

    def __call__(self, shard, p):
        self.load(shard)
        pause()
        return p * self.shard.sum()


@pytest.mark.parametrize(
    "f", [in_a_global, in_a_large_array, cleared_afterwards, rebinding, returned, Solver()]
)
def test_scratch_space_gives_the_loops_result(f):
    with ThreadPoolExecutor(4) as pool:
        for executor in (pool, None):

            def total(p, executor=executor):
                return ft.parallel_sum(f, SHARDS, p, executor=executor) ** 2

            close([total(2.0), ft.grad(total)(2.0), ft.hessian(total)(2.0)], [3600, 3600, 1800])


def test_a_parameter_that_ends_as_it_began():
    def f(shard, p, work):
        work += shard
        pause()
        found = p * work.sum()
        work -= shard
        return found

    with ThreadPoolExecutor(4) as pool:
        assert (
            ft.grad(lambda p: ft.parallel_sum(f, SHARDS, p, np.zeros(3), executor=pool))(2.0) == 30
        )


def test_shards_that_read_and_log_run_at_the_same_time():
    barrier, log = threading.Barrier(2, timeout=60), []

    def f(shard, p):
        log.append(shard)
        barrier.wait()
        return p * np.sum(DATA[0] * shard)

    with ThreadPoolExecutor(2) as pool:
        assert ft.grad(lambda p: ft.parallel_sum(f, SHARDS, p, executor=pool))(2.0) == 30.0
    assert len(log) == 4


def fill(target, value=1.0):
    target[...] = value


@njit
def compiled_fill(target, value):
    for i in range(len(target)):
        target[i] = value


@njit
def compiled_steps(shard, start):
    state, total = start, 0.0
    rate, _, _ = start
    for y in shard:
        state = state * y
        compiled_fill(state, y)
        rate *= 2.0
        total += state[0] * rate
    return total


@njit
def compiled_draws(shard, seeds):
    np.random.seed(seeds[shard[0]])
    return np.random.normal() + random.random()


@functools.cache
def buffer(size):
    return np.zeros(size)


@contextlib.contextmanager
def borrowed_work():
    yield WORK


class Holder:
    def __init__(self, work):
        self.work, self.own = work, np.zeros(3)

    @property
    def head(self):
        return self.work[:1]

    def reset(self):
        self.work.fill(0.0)


class Child(Holder):
    def reset(self):
        super().reset()


@dataclass
class Record:
    work: object


class Options(dict):
    def __getattr__(self, name):
        return self[name]


class Pair(NamedTuple):
    work: object
    data: object


def through_with(shard):
    with borrowed_work() as work:
        work[0] = 1.0


def through_a_nested_function(shard):
    def inner(rows):
        for _, row in enumerate(rows):
            row += 1.0

    inner(DATA)


def through_a_later_turn(shard):
    a = b = np.zeros(3)
    for _ in range(3):
        a[0] = 1.0
        a, b = b, WORK


def through_an_import(shard):
    from tests.support import sharded

    sharded.POINT[0] = 0.3


def by_copyto(shard):
    np.copyto(WORK, shard)


def by_setattr(shard):
    setattr(STATE, "value", shard)  # noqa: B010


def by_heappush(shard):
    heapq.heappush(STACK, 1.0)


def on_a_copy(shard, work=WORK):
    work = work.copy()
    work += shard
    rows = DATA[shard]
    rows -= 1.0
    np.copyto(work, DATA[0])
    np.add(WORK, 1.0, out=work)
    terms = [WORK]
    terms.append(DATA)


def on_numbers(shard):
    total, scale = WORK[0], TABLE["scale"]
    for row in DATA:
        total += row[1]
        scale *= 2.0


def on_what_is_synchronised(shard):
    LOCAL.work = shard
    LOGGER.debug("%s", WORK)
    print(WORK)


def on_its_shard(shard):
    shard -= 1.0


def recursive(shard, depth=3):
    return recursive(DATA, depth - 1) if depth else shard


HOLDER, CHILD, PAIR = Holder(WORK), Child(WORK), Pair(WORK, 1.0)
OPTIONS, MEMSET = Options(work=WORK), ctypes.CDLL(None).memset
WRITERS = [
    lambda s: fill(TABLE["work"]),
    lambda s: fill(value=0.0, target=TABLE.get("work").reshape(3, 1).T),
    lambda s: fill(*[np.asarray(WORK)]),
    lambda s: functools.partial(fill, WORK)(),
    lambda s: list(map(fill, [WORK])),
    lambda s: ft.checkpoint(fill)(WORK),
    lambda s: compiled_fill(WORK, 1.0),
    lambda s: np.sin(s, WORK),
    lambda s: (2.0 * s).cumsum(out=WORK),
    lambda s: np.dot(DATA, s, WORK),
    lambda s: scipy.linalg.solve(DATA, s, overwrite_a=True),
    lambda s: scipy.linalg.blas.daxpy(s, WORK),
    lambda s: MEMSET(WORK.ctypes.data, 0, 8),
    lambda s: fill(buffer(3)),
    lambda s: fill(HOLDER.head),
    lambda s: CHILD.reset(),
    lambda s: Holder(WORK).reset(),
    lambda s: fill(Record(WORK).work),
    lambda s: fill(PAIR.work),
    lambda s: fill(OPTIONS.work),
    lambda s: fill(FRAME.loc),
    lambda s: (STACK.append(s), STACK[-1]),
    lambda s: TABLE.setdefault("last", s),
    lambda s: GENERATOR.normal(),
    through_with,
    through_a_nested_function,
    through_a_later_turn,
    through_an_import,
    by_copyto,
    by_setattr,
    by_heappush,
    eval("lambda s: 0.0"),
]
READERS = [
    lambda s: fill(WORK * s),
    lambda s: fill(np.array(WORK)),
    lambda s: fill(Holder(WORK).own),
    lambda s: fill(Pair(WORK, s + 1).data),
    lambda s: fill(SPARSE @ s),
    lambda s: FRAME["a"].to_numpy() @ SPARSE.dot(s),
    lambda s: scipy.linalg.solve(DATA, s),
    lambda s: np.random.default_rng(0).normal() * HOLDER.head,
    lambda s: compiled_steps(s, WORK),
    lambda s: compiled_draws(s, WORK),
    lambda s: ft.odeint(lambda t, y, k: -k * y, WORK, DATA[0], s),
    on_a_copy,
    on_numbers,
    on_what_is_synchronised,
    on_its_shard,
    recursive,
]


@pytest.mark.parametrize("f", WRITERS + READERS)
def test_writes_are_told_from_reads(f):
    shards = [(np.arange(3),), (np.arange(3),)]
    assert bool(written_by(f, shards[0], ())) == (f in [*WRITERS, on_its_shard])
    assert must_take_turns(call_of(lambda shard: f(shard[0]), ()), shards) == (f in WRITERS)


def test_a_write_to_a_shard_counts_if_another_has_the_same_memory():
    call, series = call_of(on_its_shard, ()), np.zeros((4, 4))
    assert not must_take_turns(call, list(series.T))
    assert must_take_turns(call, [series[:2], series[1:3]])
    call = call_of(lambda shard: fill(shard.work), ())
    assert not must_take_turns(call, [Record(np.zeros(2)), Record(np.zeros(2))])
    assert must_take_turns(call, [Record(series), Record(series)])
