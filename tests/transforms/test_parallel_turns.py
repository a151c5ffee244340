"""Shards that share something: they take turns if they write to it, and only then."""

import contextlib
import copy
import ctypes
import functools
import heapq
import itertools
import logging
import math
import os
import random
import re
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
from numba.extending import overload, register_jitable

import flattape as ft
from flattape.transforms.parallel.shard_call import call_of
from flattape.transforms.parallel.turns import must_take_turns
from flattape.transforms.parallel.writes.calls import written_by
from flattape.transforms.parallel.writes.libraries import RESHAPING, VIEWING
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


LIBC = ctypes.CDLL(None)
srand, rand = LIBC.srand, LIBC.rand
srand.argtypes, srand.restype, rand.argtypes = [ctypes.c_uint], None, []


@njit
def compiled_rand():
    return rand()


def stub(target):
    pass


@overload(stub)
def _(target):
    return lambda target: target.fill(0.0)


@register_jitable
def jitable(row):
    return row[0]


def in_c(shard, p):
    srand(int(shard[0]))
    pause()
    return p * rand()


def test_state_inside_c_code_gives_the_loops_result():
    expected = sum(in_c(shard, 1.0) for shard in SHARDS)
    with ThreadPoolExecutor(4) as pool:
        assert ft.grad(lambda p: ft.parallel_sum(in_c, SHARDS, p, executor=pool))(2.0) == expected


def test_a_file_that_was_edited_after_its_import(tmp_path):
    path, space = tmp_path / "edited.py", {"__name__": "edited", "WORK": WORK}
    path.write_text("def f(shard):\n    return WORK[0] + shard\n")
    exec(compile(path.read_text(), path, "exec"), space)
    assert not must_take_turns(call_of(space["f"], ()), SHARDS)
    exec(compile("def f(shard):\n    WORK[0] = shard\n", path, "exec"), space)
    assert must_take_turns(call_of(space["f"], ()), SHARDS)


class Negated:
    def __neg__(self):
        WORK[0] = 1.0


class Forwarding:
    def __init__(self, work):
        self.work = work

    def __setitem__(self, key, value):
        self.work[key] = value


class Single:
    def __new__(cls):
        return HOLDER


def through_a_store_method(shard):
    Forwarding(WORK)[0] = 1.0


def through_a_list_that_is_filled_later(shard):
    rows = list()  # noqa: C408
    for _ in range(2):
        for row in rows:
            fill(row)
        rows += [WORK]


def add_to(target):
    target += 1.0


def on_ordinary_numpy(shard):
    from scipy import special, stats

    assert len(shard) == 3
    rng = np.random.default_rng(int(shard[0]))
    total, peak = float(WORK[0]), max(WORK)
    total += min(DATA[0, 0], 1.0) + math.exp(total) + time.perf_counter()
    peak *= 2.0
    for i, j in itertools.product(range(3), range(3)):
        entry = DATA[i, j]
        entry += 1.0
    for made in (np.cumsum(DATA), np.zeros_like(DATA), np.clip(DATA, 0, 1), DATA.astype(float)):
        made += rng.normal(size=made.shape)
    x = np.linalg.solve(DATA, np.concatenate([WORK[:1], shard[1:]]))
    x -= np.einsum("ij,j->i", DATA, WORK) + special.expit(WORK) + np.add.reduce(DATA)
    x[:] = np.where(x > 0, WORK, np.interp(x, WORK, WORK)).dot(DATA) + SPARSE.T @ x
    return stats.norm.logpdf(WORK, x).sum() + ft.stats.norm.logpdf(x) + RECORD.work.mean()


NEGATED, RECORD = Negated(), Record(WORK)
MANY = [Holder(np.zeros(1)).own.sum for _ in range(20)] + [WORK.sort]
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
    lambda s: rand(),
    lambda s: compiled_rand(),
    njit(lambda s: stub(s[:0]) or compiled_fill(s[:0].copy(), 0.0)),
    lambda s: os.putenv("SHARD", str(s)),
    lambda s: (np.save("scratch", s), np.load("scratch.npy")),
    lambda s: eval("WORK.fill(0)"),
    lambda s: fill(globals()["WORK"]),
    lambda s: getattr(HOLDER, "re" + "set")(),
    lambda s: setattr(type(HOLDER), "count", 1),
    lambda s: -NEGATED,
    lambda s: fill(Single().own),
    lambda s: [method() for method in MANY],
    lambda s: np.clip(s, 0, 1, WORK),
    lambda s: (2.0 * s).cumsum(0, None, WORK),
    lambda s: np.sin(s, out=(WORK,)),
    lambda s: np.nan_to_num(WORK, copy=False),
    lambda s: np.random.default_rng(0).shuffle(WORK),
    lambda s: fill(WORK.astype(float, copy=False)),
    lambda s: fill(np.einsum("ii->i", DATA)),
    lambda s: fill(scipy.sparse.csr_array(SPARSE).data),
    lambda s: fill(copy.copy(HOLDER).work),
    lambda s: fill(SimpleNamespace(a=WORK).a),
    lambda s: [fill(x) for x in itertools.chain([WORK])],
    lambda s: add_to(WORK[slice(2)]),
    lambda s: add_to(WORK[:, np.newaxis]),
    through_a_store_method,
    through_a_list_that_is_filled_later,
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
    njit(lambda s: jitable(s) + np.linalg.norm(s) + math.exp(s[0])),
    on_ordinary_numpy,
    on_a_copy,
    on_numbers,
    on_what_is_synchronised,
    on_its_shard,
    recursive,
]


@pytest.mark.parametrize("f", WRITERS + READERS)
def test_writes_are_told_from_reads(f):
    shards = [(np.arange(3),), (np.arange(3),)]
    assert bool(written_by(f, shards[0])) == (f in [*WRITERS, on_its_shard])
    assert must_take_turns(call_of(lambda shard: f(shard[0]), ()), shards) == (f in WRITERS)


def test_a_write_to_a_shard_counts_if_another_has_the_same_memory():
    call, series = call_of(on_its_shard, ()), np.zeros((4, 4))
    assert not must_take_turns(call, list(series.T))
    assert must_take_turns(call, [series[:2], series[1:3]])
    call = call_of(lambda shard: fill(shard.work), ())
    assert not must_take_turns(call, [Record(np.zeros(2)), Record(np.zeros(2))])
    assert must_take_turns(call, [Record(series), Record(series)])
    assert must_take_turns(call, [Record(np.zeros(2)) for _ in range(20)] + [Record(WORK)] * 2)
    call = call_of(lambda shard: fill(shard, series[0, 0]), ())
    assert must_take_turns(call, list(series))


@pytest.mark.filterwarnings("ignore")
def test_every_function_of_numpy_that_returns_its_operand_is_known_to():
    skipped = re.compile("_.*|set.*|save.*|load.*|from.*|gen.*|show.*|test|info|memmap|dump|tofile")
    missed = set()
    for space in (np, np.linalg, np.lib.stride_tricks, np.ndarray):
        for name in [name for name in dir(space) if not skipped.fullmatch(name)]:
            for shape, rest in itertools.product(
                [(4,), (2, 2)], [(), (0,), (1,), (0, 1), (float,)]
            ):
                a = np.ones(shape)
                with contextlib.suppress(Exception):
                    found = getattr(space, name)(a, *rest)
                    parts = found if isinstance(found, list | tuple) else [found]
                    if any(isinstance(x, np.ndarray) and np.shares_memory(x, a) for x in parts):
                        missed.add(name)
    # The last two do so only when told to work in place.
    assert missed - VIEWING - RESHAPING <= {"byteswap", "nan_to_num"}
